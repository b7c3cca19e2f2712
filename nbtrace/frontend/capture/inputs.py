"""Let a trace see outside values, while it records how a later call finds them again.

An array becomes an input, and a number too once it has changed. A container becomes a mirror with
such things in it. An object stays itself, and its attributes are read through `objects.py`. What
only the running program may touch, such as a file or an iterator, becomes a handle.
"""

import functools
import operator
import random
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.packages import is_users
from nbtrace.core.primitive import CUDA, Array, device_of, innermost, interpreting
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.examples import ancestry
from nbtrace.frontend.calls.proxies import proxy
from nbtrace.frontend.calls.resolver import is_convertible, is_function, is_singleton
from nbtrace.frontend.calls.results import Handle
from nbtrace.frontend.capture import lists
from nbtrace.frontend.capture.dicts import DictMirror
from nbtrace.frontend.guards.choices import Retrace
from nbtrace.frontend.guards.journal import unbound
from nbtrace.frontend.guards.objects import BY_VALUE, MISSING, NUMBERS, is_ours, is_plain_object
from nbtrace.frontend.guards.sources import Equals, Matches, Source, child_label, same_contents
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import SharedArray, Trace, eagerly
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.dispatch import LibraryTracer, one_device, plugin_of
from nbtrace.frontend.tracers.held import Held
from nbtrace.frontend.tracers.long_lists import looks_long
from nbtrace.frontend.tracers.numbers import PYTHON_NUMBERS, Number
from nbtrace.frontend.tracers.tensor import Tensor
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.transforms.pickling import Transformed
from nbtrace.ir import Value
from nbtrace.ir.scopes import setting
from nbtrace.ir.types import DTYPE_NAMES, INDEX, Type
from nbtrace.ops.effects import host_call
from nbtrace.runtime.exchange import foreign_type, is_foreign

_ONLY_AT_RUN_TIME = (
    Iterator,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    random.Random,
)


class Known(NamedTuple):
    """An outside object, and what traced code sees of it."""

    thing: Any
    source: Source
    view: Any


class Input(NamedTuple):
    """An outside array, and the tracer that may have been written since it held `value`."""

    source: Source
    tracer: ArrayTracer
    value: Value


class Container(NamedTuple):
    """A mirror, with the keys and the items that it had at first."""

    source: Source
    mirror: Any
    keys: Any
    items: list[Any]


def items_of(container: Any) -> tuple[Any, list[Any]]:
    parts = pytree.split(container)
    return (None, list(container)) if parts is None else (parts[0], list(parts[1]))


def _layout_of_container(container: Any) -> tuple[Any, ...]:
    details, items = items_of(container)
    return type(container), details, len(items)


def _listed(container: Any) -> list[Any]:
    return items_of(container)[1]


class TraceInputs:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._recorder, self._choices = trace, trace.recorder, trace.choices
        self.known: dict[int, Known] = {}  # by the identity of the thing
        self._views: dict[int, Known] = {}  # and by that of its view
        self.sources: list[Source] = []  # of the graph's inputs that are no arguments
        self.arrays: list[Input] = []
        self.containers: list[Container] = []
        self.dicts: list[DictMirror] = []
        self.specialised: set[Source] = set()
        self.static_numbers: set[str] = set()  # the labels of numbers, and of long lists of them
        self.has_varying_numbers = False
        # The rows of long lists, which have no sources: a label, the mirror and its first items.
        self.copied_rows: list[tuple[str, Any, Any]] = []
        self._tensors: dict[int, Tensor] = {}
        self._entered: set[int] = set()
        self._of_arguments: set[Value] = set()  # found not to follow from outside arrays alone

    # Which objects are outside

    def know(self, source: Source, view: Any) -> Any:
        thing = self._recorder.values[source]
        self.known[id(thing)] = self._views[id(view)] = Known(thing, source, view)
        return view

    def is_outside(self, view: Any) -> bool:
        return id(view) in self._views

    def is_itself(self, thing: Any) -> bool:
        """Whether it is an outside object that traced code holds as it is."""
        return id(thing) in self.known and self.known[id(thing)].view is thing

    def thing_of(self, view: Any) -> Any:
        return self._views[id(view)].thing

    def view_of(self, thing: Any) -> Any:
        return self.known[id(thing)].view if id(thing) in self.known else thing

    def source_of(self, view: Any, label: str = "") -> Source:
        """An object that the trace has not met is from now on known by its identity."""
        if not (known := self._views.get(id(view)) or self.known.get(id(view))):
            self.wrap(source := self._recorder.constant(label or type(view).__name__, view))
            return source
        return known.source

    def original(self, view: Any) -> Any:
        """The outside object behind what the trace sees. Later calls must have that very one."""
        if known := self._views.get(id(view)):
            self._recorder.guard_identity(known.source)
        return known.thing if known else view

    def is_alias(self, source: Source) -> bool:
        """Whether this is an object that the trace has met before; if so it must stay so."""
        earlier = self.known.get(id(self._recorder.values[source]))
        if earlier and earlier.source is not source:
            same = self._recorder.call(source.label, operator.is_, source, earlier.source)
            self._recorder.guard_identity(same)
        return bool(earlier)

    def hand_over(self, view: Any) -> None:
        """Unknown code may change this object, so from now on only the program may use it."""
        known = self._views[id(view)]
        if deferred(view) or not self._can_hand_over(known.thing):
            return
        is_used = view is not known.thing or self._recorder.was_read(known.source)
        is_used |= any(owner is known.source for owner, _ in self._trace.objects.stored)
        if not is_used:
            self.know(known.source, self.handle(known.source))
        elif known.source.label not in self._choices.at_run_time:
            self._choices.at_run_time.add(known.source.label)
            raise Retrace

    @staticmethod
    def _can_hand_over(thing: Any) -> bool:
        is_fixed = isinstance(thing, tuple | np.ndarray | types.MethodType | functools.partial)
        return not (is_fixed or is_ours(thing) or is_function(thing) or is_singleton(thing))

    def is_left_to_run_time(self, source: Source) -> bool:
        thing = self._recorder.values[source]
        is_stream = isinstance(thing, _ONLY_AT_RUN_TIME) and not is_users(type(thing).__module__)
        return is_stream or (
            source.label in self._choices.at_run_time and self._can_hand_over(thing)
        )

    def handle(self, source: Source) -> Any:
        kind = self._recorder.guard_on(source, type)
        if issubclass(kind, list | dict | set | deque) or is_plain_object(kind):
            self._trace.effects.handed_over.append(source)
        return proxy(hooks, Handle(self._recorder.values[source], source.label, source, []))

    # From a source to what traced code sees

    def wrap(self, source: Source, varies: bool = False) -> Any:
        """If it `varies`, numbers in it are inputs from the first trace on."""
        thing = self._recorder.values[source]
        kind = type(thing)
        if issubclass(kind, Tracer) and (own := thing.interpreter.stage) and own.is_active:
            return thing  # the trace's own, which reached an outside object by some other way
        if issubclass(kind, BY_VALUE) or thing is MISSING or thing is NotImplemented:
            return self.specialise(source)
        if issubclass(kind, NUMBERS):
            return self.number(source, varies)
        if kind is Held:
            self._recorder.guard_on(source, type)
            return Held(thing, source).derived(operator.attrgetter("thing"))
        if self.is_alias(source):
            return self.known[id(thing)].view
        if self.is_left_to_run_time(source):
            return self.know(source, self.handle(source))
        plugin = plugin_of(thing)
        view = plugin.wrap_input(source) if plugin else None
        if view is None and looks_long(thing):
            view = self._long_list(source, varies)
        if view is not None:
            return self.know(source, view)
        if (
            issubclass(kind, Tracer)
            or kind in (np.ndarray, np.memmap, np.recarray)
            or is_foreign(thing)
        ):
            return self.know(source, self.array(source))
        if kind in (dict, defaultdict) and not varies:
            self._recorder.guard_on(source, type)
            self.dicts.append(mirror := DictMirror(self._trace, source))
            return self.know(source, mirror)
        if _is_container(thing):
            self._recorder.guard_on(source, _layout_of_container)
            return self.know(source, self.mirror(source, lambda child: self.wrap(child, varies)))
        self.know(source, thing)
        return self.know(source, self._object(source))

    def specialise(self, source: Source) -> Any:
        """A source's value, which later calls must share."""
        self.specialised.add(source)
        self._recorder.guard(source, Equals(value := self._recorder.values[source]))
        return value

    # Numbers

    def number(self, source: Source, varies: bool = False) -> Any:
        number = self._recorder.values[source]
        is_input = (
            type(number) in (int, float, complex) or getattr(number, "dtype", None) in DTYPE_NAMES
        )
        varies = varies or source.label in self._choices.varying
        if not (is_input and varies and self._choices.numbers_may_vary):
            self.static_numbers.add(source.label)
            return self.specialise(source)
        self._recorder.guard_on(source, type)
        self.has_varying_numbers = True
        with interpreting(self._trace.stage):
            if not isinstance(number, np.generic):
                return Number(None, source)
            scalar = ArrayTracer(self.number_input(source), Form.SCALAR)
        scalar.source = None if scalar.type.is_inexact else source
        return scalar

    def number_input(self, source: Source) -> Value:
        dtype = np.dtype(type(self._recorder.values[source]))
        # Guards are tested after this, so it must not warn of a number of another type.
        array = self._recorder.call(
            source.label, _as_int64 if dtype == INDEX else np.asarray, source
        )
        return self._input(array, Type(dtype))

    def computed(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """An operator among numbers that each call knows before it runs. Python applies it."""
        if tally := self._trace.stage.tally:
            tally.add(1)
        own = [x.source for x in operands if isinstance(x, Number) and x.source]
        sources = [getattr(x, "source", None) or self._recorder.constant("", x) for x in operands]
        source = self._recorder.call(own[0].label, function, *sources)
        if (
            self.specialised.issuperset(own)
            or type(self._recorder.values[source]) not in PYTHON_NUMBERS
        ):
            return self.specialise(source)
        self._recorder.guard_on(source, type)
        with interpreting(self._trace.stage):
            return Number(None, source)

    # Arrays

    def _input(self, source: Source, type: Type) -> Value:
        self._trace.stage.add_input(value := Value(type, name=source.label))
        self.sources.append(source)
        self._trace.examples[value] = self._recorder.values[source]
        return value

    def array(self, source: Source) -> Any:
        array = self._recorder.values[source]
        is_plain = issubclass(type(array), np.ndarray)
        is_frozen = self._choices.capture_as_const or source.label in self._choices.frozen
        if is_plain and (is_frozen or array.dtype.newbyteorder("=") not in DTYPE_NAMES):
            return self._frozen(source)
        with eagerly():
            _, dtype, shape, *_ = self._recorder.guard_on(source, _layout)
        if type(array) is Tensor:
            return array  # it gets its input when its value is first used
        return self.holder(source, self._input(source, Type(dtype.newbyteorder("="), shape)))

    def _frozen(self, source: Source) -> np.ndarray:
        array = self._recorder.values[source]
        snapshot = array.copy(order="K")
        if not self._choices.capture_as_const:
            self._recorder.guard_on(source, type)
            self._recorder.guard(source, Matches(same_contents, array.copy(order="K")))
        if array.dtype == object:
            for index in np.ndindex(array.shape):
                item = self._recorder.call(
                    f"{source.label}{list(index)}", operator.itemgetter(index), source
                )
                snapshot[index] = self.wrap(item)
        snapshot.flags.writeable = False
        return snapshot

    def freeze(self, values: Sequence[Array], only_steady: bool = False) -> None:
        """Python needs these values. If only outside arrays lead to them, make those constants.

        Where the trace can do without, it asks `only_steady`: for arrays that have never changed.
        """
        trace, outside = self._trace, set(self.sources)
        labels = {
            x.value: x.source.label
            for x in self.arrays
            if x.source in outside and type(self._recorder.values[x.source]) is np.ndarray
        }
        labels |= {} if only_steady else trace.effects.labels
        found = set()
        for x in ancestry(values, lambda x: x in labels or x in self._of_arguments):
            if x in labels:
                found.add(labels[x])
            elif x in self._of_arguments or not x.node or x.node.op is host_call:
                self._of_arguments.update(map(innermost, values if only_steady else ()))
                return
        changing = self._choices.unfreezable | (self._choices.varying if only_steady else set())
        if found and found.isdisjoint(changing | self._choices.frozen):
            self._choices.frozen |= found
            raise Retrace

    def holder(self, source: Source, value: Value) -> Any:
        """What stands for an outside array, whose value is the graph's input `value`."""
        array = self._recorder.values[source]
        form = array.form if isinstance(array, Tracer) else Form.ARRAY
        self._trace.device = one_device(self._trace.device, _device(array))
        with interpreting(self._trace.stage):
            if form is Form.WEAK:
                return Number(value)
            tracer = Tensor(value) if form is Form.TENSOR else ArrayTracer(value, form)
        self.arrays.append(Input(source, tracer, value))
        if issubclass(type(array), np.ndarray):
            self._trace.effects.arrays.append(SharedArray(source.label, array, tracer))
        if not isinstance(tracer, Tensor):
            return tracer
        self._tensors[id(array)] = tracer
        return array

    def strides_of(self, array: Any) -> tuple[int, ...] | None:
        """Those of the outside ndarray that this tracer is, which later calls must share."""
        source = next((own.source for own in self.arrays if own.tracer is array), None)
        if source is None or type(self._recorder.values[source]) is not np.ndarray:
            return None
        return self._recorder.guard_on(source, operator.attrgetter("strides"))

    def tracer_of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._tensors:
            source = self.source_of(tensor, "a tensor")
            with eagerly():
                tensor._check_alive()
                type = tensor.type
            self.holder(source, self._input(source, type))
        return self._tensors[id(tensor)]

    # Containers and objects

    def mirror(
        self, source: Source, wrap_child: Callable[[Source], Any], labels: Any = None
    ) -> Any:
        container, label = self._recorder.values[source], source.label
        if id(container) in self._entered:
            raise unsupported(
                f"`{label}` contains itself.", "Keep the cycle out of the function's reach."
            )
        self._entered.add(id(container))
        with setting(pytree.field_reader, None):
            details, items = items_of(container)
            listed = self._recorder.call(label, _listed, source)
        keys = details[0] if details else range(len(items))
        for key in keys:
            if not isinstance(key, (*BY_VALUE, *NUMBERS, tuple)):
                self.wrap(self._recorder.constant(type(key).__name__, key))
        labels = labels or [
            child_label(label, key if isinstance(key, str) else i) for i, key in enumerate(keys)
        ]
        views = [
            wrap_child(self._recorder.call(labels[i], operator.itemgetter(i), listed))
            for i in range(len(items))
        ]
        self._entered.remove(id(container))
        if type(container) in (set, frozenset, deque):
            mirror = (
                deque(views, container.maxlen)
                if type(container) is deque
                else type(container)(views)
            )
        else:
            mirror = pytree.unflatten((type(container), details, (None,) * len(views)), views)
        if isinstance(mirror, LibraryTracer):
            mirror.as_outside()  # none of its parts can be replaced
        elif not isinstance(mirror, np.ndarray):
            self.containers.append(
                Container(source, mirror, details and details[0], _listed(mirror))
            )
        return mirror

    def _long_list(self, source: Source, varies: bool) -> list[Any] | None:
        if (mirror := lists.mirror_of(self._trace, source, varies)) is None:
            return None
        items, label = mirror.items, source.label
        if mirror.is_input:
            self.has_varying_numbers = True
        else:
            self.static_numbers.add(label)
        # Rows have no sources to store into. If one is changed, the last resort gives them some.
        self.copied_rows += [(label, row, tuple(row)) for row in items if type(row) is list]
        self.containers.append(Container(source, items, None, list(items)))
        return items

    def _part(self, source: Source, name: str) -> Any:
        return self.wrap(
            self._recorder.attr("self" if name == "__self__" else source.label, source, name)
        )

    def _object(self, source: Source) -> Any:
        thing = self._recorder.values[source]
        kind, part = type(thing), functools.partial(self._part, source)
        if kind is types.MethodType:
            return types.MethodType(part("__func__"), part("__self__"))
        if kind is types.BuiltinMethodType and unbound(thing)[1]:
            self._recorder.guard_on(source, operator.attrgetter("__qualname__"))
            return types.MethodType(unbound(thing)[0], part("__self__"))
        if kind is functools.partial:
            return kind(part("func"), *part("args"), **part("keywords"))
        if kind is slice:
            return slice(*map(part, ("start", "stop", "step")))
        has_changed = source.label in self._choices.varying
        if has_changed and is_convertible(thing):  # a lambda, say, that is made anew for each call
            for name in ("__code__", "__globals__"):
                self._recorder.guard_identity(self._recorder.attr(source.label, source, name))
        elif has_changed and kind is Transformed:
            return self._recorder.guard_on(source, operator.attrgetter("_recipe")).apply(
                part("__wrapped__")
            )
        elif (
            is_function(thing)
            or is_ours(thing)
            or is_singleton(thing)
            or kind in (object, property, functools.cached_property)
        ):
            self._recorder.guard_identity(source)
            if is_ours(thing) and "__wrapped__" in getattr(thing, "__dict__", ()):
                self.source_of(thing.__wrapped__, source.label)
        else:
            self._recorder.guard_on(source, type)
        return thing


def _is_container(thing: Any) -> bool:
    """A dataclass is read as any object is, one attribute at a time."""
    if type(thing) in (set, frozenset, deque):
        return True
    is_object = hasattr(type(thing), "__dataclass_fields__") or is_ours(thing)
    return not is_object and pytree.split(thing) is not None


def _device(array: Any) -> str | None:
    """Only a Tensor insists on the CPU."""
    if not isinstance(array, Tracer):
        return CUDA if is_foreign(array) else None
    device = device_of(array._value)
    return device if device == CUDA or array.form is Form.TENSOR else None


def _layout(array: Any) -> tuple[Any, ...]:
    if (kind := type(array)) is np.ndarray or kind is np.memmap:
        return kind, array.dtype, array.shape
    if isinstance(array, Tracer):
        return kind, array.type.dtype, array.type.shape, array.form, _device(array)
    return kind, *foreign_type(array)


def _as_int64(number: Any) -> np.ndarray:
    return np.asarray(operator.index(number), INDEX)
