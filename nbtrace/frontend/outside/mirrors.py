"""Let a trace see outside values, while it records how a later call finds them again.

An array becomes an input, and a number too once it has changed. A container becomes a mirror with
such things in it. An object stays itself, but its attributes are read through `get` and stored in
an overlay. So a trace changes nothing outside, and what it would have changed is known at its end.
"""

import dataclasses
import enum
import functools
import io
import operator
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import printable, unsupported
from nbtrace.core.packages import is_users, package_of
from nbtrace.core.primitive import CUDA, current_interpreter, device_of, interpreting, on_host
from nbtrace.core.staging import Stage
from nbtrace.frontend.arrays import ArrayTracer
from nbtrace.frontend.context import Stateful, eagerly
from nbtrace.frontend.conversion import lift
from nbtrace.frontend.dispatch import one_device
from nbtrace.frontend.numbers import PYTHON_NUMBERS, Number
from nbtrace.frontend.outside.generators import GENERATORS, states_of
from nbtrace.frontend.outside.reads import Reads
from nbtrace.frontend.outside.watch import Watch, cell_contents, is_jitted, same_contents
from nbtrace.frontend.tensor import Tensor
from nbtrace.frontend.tracer import Form, Tracer
from nbtrace.ir import Value, dims
from nbtrace.ir.types import DTYPE_NAMES, Type
from nbtrace.runtime.exchange import foreign_type, is_foreign

BY_VALUE = (type(None), bool, complex, str, bytes, range, np.dtype, enum.Enum, type(...))
NUMBERS = (int, float, np.number, np.bool_)
CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, np.ufunc)

# Special methods that the hooks handle, or that cannot affect a result. Python calls any other
# without the trace seeing it, so an object that has one is watched instead.
_HARMLESS = frozenset(
    f"__{name}__"
    for name in "new init post_init call repr str hash getattr setattr del init_subclass".split()  # noqa: SIM905
)

# The standard library's classes whose instances only hold attributes. The last is `threading`'s.
_NAMESPACES = ("SimpleNamespace", "Namespace", "_local")

MISSING = object()


@dataclasses.dataclass
class Choices:
    """By label: how one attempt to trace treats outside values."""

    varying: set[str]  # numbers that are inputs
    unfreezable: set[str]  # arrays that change too often to be constants
    frozen: set[str] = dataclasses.field(default_factory=set)  # arrays whose values Python needs
    numbers_may_vary: bool = True
    capture_as_const: bool = False
    # How each loop that could not be staged is treated, beside the loops around it.
    loops: dict[Any, tuple[int, tuple[Any, ...]]] = dataclasses.field(default_factory=dict)
    # Whether `t.grad is None` has depended on values; and whether it is then taken to be false.
    tests_gradients: bool = False
    assumes_gradients: bool = False
    is_literal: bool = False  # the last resort: loops unroll, and NumPy's arrays stay plain


class Again(BaseException):
    """The choices have changed, so trace again. User code must not catch it, hence its base."""


class Known(NamedTuple):
    thing: Any
    slot: int
    view: Any


class Input(NamedTuple):
    """An outside array, and the tracer that may have been written since it held `value`."""

    slot: int
    tracer: ArrayTracer
    value: Value


class Container(NamedTuple):
    slot: int
    mirror: Any
    keys: Any
    items: list[Any]


def items_of(container: Any) -> tuple[Any, list[Any]]:
    parts = pytree.split(container)
    return (None, list(container)) if parts is None else (parts[0], list(parts[1]))


def child_label(label: str, position: int, key: Any) -> str:
    return f"{label}.{printable(key)}" if isinstance(key, str) else f"{label}[{position}]"


def is_plain_object(kind: type) -> bool:
    return is_users(kind.__module__) or kind.__name__ in _NAMESPACES


class Mirrors:
    def __init__(self, reads: Reads, choices: Choices) -> None:
        stage = current_interpreter()
        assert isinstance(stage, Stage)
        self.reads, self.choices, self.stage, self.token = reads, choices, stage, object()
        self.known: dict[int, Known] = {}
        self.input_slots: list[int] = []  # of the graph's inputs that are no arguments
        self.examples: dict[Value, Any] = {}
        self.arrays: list[Input] = []
        self.containers: list[Container] = []
        self.static_numbers: set[str] = set()  # the labels of numbers, and of long lists of them
        self.watches: list[Watch] = []
        self.write_watches: list[Watch] = []  # for the time of the trace alone
        self.foreign: list[tuple[str, Any]] = []
        self.generator_states: dict[int, tuple[Any, Any]] = {}  # as they were first met
        self.has_varying_numbers = False
        # The rows of long lists, which have no slots: a label, the mirror and its first items.
        self.copied_rows: list[tuple[str, Any, Any]] = []
        self.device: str | None = None  # of the tensors that the function has met
        self.asks_for_cuda = False  # whether a traced function that it calls does
        self._stand_ins: dict[int, Tensor] = {}
        self._entered: set[int] = set()
        self.pinned_slots: set[int] = set()

    def is_outside(self, thing: Any) -> bool:
        return id(thing) in self.known and self.known[id(thing)].view is thing

    def is_outside_object(self, thing: Any) -> bool:
        """Whether it is the real one, and no mirror."""
        return id(thing) in self.known

    def slot_of(self, thing: Any, label: str = "") -> int:
        """Of an object that is known, or that is from now on known by its identity."""
        if id(thing) not in self.known:
            self.admit(self.reads.constant(label or type(thing).__name__, thing))
        return self.known[id(thing)].slot

    def hold(self, thing: Any) -> None:
        """Know an object by its identity, whatever other way leads to it too."""
        self.admit(self.reads.constant(type(thing).__name__, thing))

    def original(self, view: Any) -> Any:
        """The outside object behind what the trace sees. Later calls must have that very one."""
        known = next((known for known in self.known.values() if known.view is view), None)
        if known:
            self.reads.guard_identity(known.slot)
        return known.thing if known else view

    def admit(self, slot: int, varies: bool = False) -> Any:
        """What the traced code gets in place of a slot's value."""
        thing, reads = self.reads.values[slot], self.reads
        if (
            isinstance(thing, Tracer)
            and thing.interpreter.stage
            and thing.interpreter.stage.is_active
        ):
            return thing  # the trace's own, which reached an outside object by some other way
        if issubclass(type(thing), BY_VALUE) or thing is MISSING:
            self.pinned(slot)
            return thing
        if issubclass(type(thing), NUMBERS):
            return self.number(slot, varies)
        if self.is_alias(slot):
            return self.known[id(thing)].view
        if isinstance(thing, GENERATORS):
            self.meet_generator(thing)
        if isinstance(thing, Tracer) or type(thing) in (np.ndarray, np.memmap) or is_foreign(thing):
            view = self.array(slot)
        elif _is_container(thing):
            parts = pytree.split(thing)
            layout = type(thing), parts and parts[0], len(items_of(thing)[1])
            reads.guard(slot, lambda x: (type(x), items_of(x)[0], len(items_of(x)[1])) == layout)
            view = self.mirror(slot, lambda child: self.admit(child, varies))
        else:
            self.known[id(thing)] = Known(thing, slot, thing)
            view = self._object(slot)
        self.known[id(thing)] = Known(thing, slot, view)
        return view

    def is_alias(self, slot: int) -> bool:
        """Whether this is an object that the trace has met before; if so it must stay so."""
        earlier = self.known.get(id(self.reads.values[slot]))
        if earlier:
            same = self.reads.add(self.reads.labels[slot], operator.is_, slot, earlier.slot)
            self.reads.guard_identity(same)
        return bool(earlier)

    def pinned(self, slot: int) -> Any:
        """A slot's value, which later calls must share."""
        key = pytree.typed_key(self.reads.values[slot])
        self.pinned_slots.add(slot)
        self.reads.guard(slot, lambda now: pytree.typed_key(now) == key, self.reads.values[slot])
        return self.reads.values[slot]

    def _guard_type(self, slot: int) -> None:
        self.reads.guard_identity(self.reads.add(self.reads.labels[slot], type, slot))

    # Numbers

    def number(self, slot: int, varies: bool = False) -> Any:
        number, label = self.reads.values[slot], self.reads.labels[slot]
        is_input = type(number) in (int, float) or getattr(number, "dtype", None) in DTYPE_NAMES
        if not (
            is_input and self.choices.numbers_may_vary and (varies or label in self.choices.varying)
        ):
            self.static_numbers.add(label)
            return self.pinned(slot)
        self._guard_type(slot)
        self.has_varying_numbers = True
        with interpreting(self.stage):
            if not isinstance(number, np.generic):
                return Number(None, slot)
            scalar = ArrayTracer(self.number_input(slot), Form.SCALAR)
        scalar.slot = None if scalar.type.is_float else slot
        return scalar

    def number_input(self, slot: int) -> Value:
        dtype = np.dtype(type(self.reads.values[slot]))
        array = self.reads.add(
            self.reads.labels[slot], functools.partial(np.asarray, dtype=dtype), slot
        )
        return self._input(array, Type(dtype))

    def computed(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """An operator among numbers that each call knows before it runs. Python applies it."""
        if self.stage.tally:
            self.stage.tally.add(1)
        sources = [
            x.slot if isinstance(x, Number) else self.reads.constant("", x) for x in operands
        ]
        label = next(self.reads.labels[x.slot] for x in operands if isinstance(x, Number))  # type: ignore[index]
        slot = self.reads.add(label, function, *sources)  # type: ignore[arg-type]
        is_fixed = all(x.slot in self.pinned_slots for x in operands if isinstance(x, Number))
        if is_fixed or type(self.reads.values[slot]) not in PYTHON_NUMBERS:
            return self.pinned(slot)
        self._guard_type(slot)
        with interpreting(self.stage):
            return Number(None, slot)

    # Arrays

    def _input(self, slot: int, type: Type) -> Value:
        value = Value(type, name=self.reads.labels[slot])
        self.stage.add_input(value)
        self.input_slots.append(slot)
        self.examples[value] = self.reads.values[slot]
        return value

    def array(self, slot: int) -> Any:
        array, label = self.reads.values[slot], self.reads.labels[slot]
        with eagerly():
            kind, layout = type(array), _layout(array)
        dtype = layout[0].newbyteorder("=")
        is_frozen = self.choices.capture_as_const or label in self.choices.frozen
        if kind in (np.ndarray, np.memmap) and (is_frozen or dtype not in DTYPE_NAMES):
            snapshot = array.copy(order="K")
            snapshot.flags.writeable = False
            if array.dtype == object:
                self.watch([(label, array)], takes="all")
            if not self.choices.capture_as_const:
                self._guard_type(slot)
                self.reads.guard(slot, lambda now: same_contents(now, snapshot))
            return snapshot
        self.reads.guard(slot, lambda now: type(now) is kind and _layout(now) == layout)
        if kind is Tensor:
            return array  # it gets its input when its value is first used
        return self.holder(slot, self._input(slot, Type(dtype, layout[1])))

    def holder(self, slot: int, value: Value) -> Any:
        """What stands for the array in a slot, whose value is the graph's input `value`."""
        array = self.reads.values[slot]
        form = array.form if isinstance(array, Tracer) else Form.ARRAY
        self.device = one_device(self.device, _device(array))
        with interpreting(self.stage):
            if form is Form.WEAK:
                return Number(value)
            tracer = Tensor(value) if form is Form.TENSOR else ArrayTracer(value, form)
        self.arrays.append(Input(slot, tracer, value))
        if not isinstance(tracer, Tensor):
            return tracer
        self._stand_ins[id(array)] = tracer
        return array

    def stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins:
            slot = self.slot_of(tensor, "a tensor")
            with eagerly():
                tensor._check_alive()
                type = tensor.type
            self.holder(slot, self._input(slot, type))
        return self._stand_ins[id(tensor)]

    def example(self, value: Value) -> np.ndarray | None:
        """What an input of the graph is in the call that is being traced."""
        if value not in self.examples:
            return None
        with eagerly():
            thing = self.examples[value]
            known = lift(thing) if isinstance(thing, Tracer) or is_foreign(thing) else thing
            known = on_host(known)
            if isinstance(known, Value):  # an entry of a batch
                return np.ones([*map(dims.estimate, known.type.shape)], value.type.dtype)
            return np.asarray(known, value.type.dtype)

    # Containers and objects

    def mirror(self, slot: int, admit_child: Callable[[int], Any], labels: Any = None) -> Any:
        container, label = self.reads.values[slot], self.reads.labels[slot]
        if id(container) in self._entered:
            raise unsupported(
                f"`{label}` contains itself.", "Keep the cycle out of the function's reach."
            )
        self._entered.add(id(container))
        details, items = items_of(container)
        keys = details[0] if details else range(len(items))
        for key in keys:
            if not isinstance(key, (*BY_VALUE, *NUMBERS, tuple)):
                self.hold(key)
        listed = self.reads.add(label, lambda x: items_of(x)[1], slot)
        labels = labels or [child_label(label, *pair) for pair in enumerate(keys)]
        views = [
            admit_child(self.reads.add(labels[i], operator.itemgetter(i), listed))
            for i in range(len(items))
        ]
        self._entered.remove(id(container))
        if pytree.split(container) is None:
            mirror = (
                deque(views, container.maxlen)
                if type(container) is deque
                else type(container)(views)
            )
        else:
            mirror = pytree.unflatten((type(container), details, (None,) * len(views)), views)
        self.containers.append(Container(slot, mirror, details and details[0], items_of(mirror)[1]))
        return mirror

    def _part(self, slot: int, name: str) -> Any:
        label = "self" if name == "__self__" else self.reads.labels[slot]
        return self.admit(self.reads.add(label, operator.attrgetter(name), slot))

    def _object(self, slot: int) -> Any:
        thing, label = self.reads.values[slot], self.reads.labels[slot]
        kind, owner = type(thing), getattr(type(thing), "__self__", None) and thing.__self__
        if kind is types.MethodType:
            return types.MethodType(self._part(slot, "__func__"), self._part(slot, "__self__"))
        if kind is types.BuiltinMethodType and not isinstance(owner, types.ModuleType | None):
            return getattr(self._part(slot, "__self__"), self._part(slot, "__name__"))
        if kind is functools.partial:
            return kind(
                self._part(slot, "func"), *self._part(slot, "args"), **self._part(slot, "keywords")
            )
        if kind is slice:
            return slice(*(self._part(slot, name) for name in ("start", "stop", "step")))
        if isinstance(thing, GENERATORS) or (is_plain_object(kind) and not isinstance(thing, type)):
            self._guard_type(slot)
            if not isinstance(thing, GENERATORS) and has_unseen_methods(kind):
                self.watch([(label, thing)], ignoring=_HARMLESS)
            return thing
        self.reads.guard_identity(slot)
        if is_ours(thing):
            if "__wrapped__" in getattr(thing, "__dict__", ()):
                self.slot_of(thing.__wrapped__, label)
        elif isinstance(thing, Iterator) and not isinstance(thing, io.IOBase):
            cause = f"`{label}` is an iterator, which a compiled call would not advance."
            raise unsupported(cause, "Take its next item outside, and pass that as an argument.")
        elif _may_hide_state(thing):
            self.hand_over(slot)
        return thing

    def hand_over(self, slot: int) -> None:
        """A library may read all of this object. It must not change what is public."""
        root = self.reads.labels[slot], self.reads.values[slot]
        if not any(thing is root[1] for _, thing in self.foreign):
            self.reads.guard_identity(slot)
            self.foreign.append(root)
            self.write_watches.append(Watch([root], takes="public"))
            for generator in Watch([root], takes="all").generators:
                self.meet_generator(generator)

    def meet_generator(self, generator: Any) -> None:
        if id(generator) not in self.generator_states:
            self.generator_states[id(generator)] = states_of([generator])[0]

    def watch(self, roots: list[tuple[str, Any]], **options: Any) -> None:
        """For what code will read that the trace cannot follow. Any change means a new trace."""
        watch = Watch(roots, **options)
        self.watches.append(watch)
        for label, thing in watch.objects:
            self.reads.guard_identity(self.slot_of(thing, label))


def is_ours(thing: Any) -> bool:
    if isinstance(thing, types.FunctionType):
        return package_of(thing.__globals__.get("__name__")) == "nbtrace"
    kind = thing if isinstance(thing, type) else type(thing)
    return issubclass(kind, Stateful) or package_of(kind.__module__) == "nbtrace"


def wraps_users_function(thing: Any) -> bool:
    """Whether it is a decorator's function that holds the decorated one in its closure."""
    if type(thing) is not types.FunctionType or not hasattr(thing, "__wrapped__"):
        return False
    is_held = any(cell_contents(cell) is thing.__wrapped__ for cell in thing.__closure__ or ())
    return is_held and is_users(thing.__module__)


def _may_hide_state(thing: Any) -> bool:
    """Whether it is a library's object, or a library's wrapper around a function."""
    if isinstance(thing, types.FunctionType):
        is_followed = is_users(thing.__globals__.get("__name__")) or wraps_users_function(thing)
        return bool(thing.__closure__) and not is_followed
    return not (isinstance(thing, (*CODE, np.vectorize)) or is_jitted(thing))


def _is_container(thing: Any) -> bool:
    is_flat = type(thing) in (set, frozenset, deque)
    return is_flat or (pytree.split(thing) is not None and not is_ours(thing))


def _device(array: Any) -> str | None:
    """Only a Tensor insists on the CPU."""
    if not isinstance(array, Tracer):
        return CUDA if is_foreign(array) else None
    device = device_of(array._value)
    return device if device == CUDA or array.form is Form.TENSOR else None


def _layout(array: Any) -> tuple[Any, ...]:
    if isinstance(array, Tracer):
        return array.type.dtype, array.type.shape, array.form, _device(array)
    return (array.dtype, array.shape) if isinstance(array, np.ndarray) else foreign_type(array)


def has_unseen_methods(kind: type) -> bool:
    bases = [base for base in kind.__mro__ if is_users(base.__module__)]
    members = [(name, member) for base in bases for name, member in vars(base).items()]
    specials = {name for name, member in members if name.startswith("__") and callable(member)}
    return bool(specials - _HARMLESS) or issubclass(kind, list | dict | tuple | set)
