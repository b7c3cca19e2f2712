"""One trace's whole view of the outside, and at its end the stores that each call must repeat."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, type_of
from nbtrace.core.staging import stage
from nbtrace.frontend.arrays import ArrayTracer
from nbtrace.frontend.columns import frames
from nbtrace.frontend.columns.held import Held
from nbtrace.frontend.columns.series import Column
from nbtrace.frontend.context import eagerly
from nbtrace.frontend.conversion import Packing, form_of, lift
from nbtrace.frontend.dispatch import is_labelled
from nbtrace.frontend.entries import looks_long
from nbtrace.frontend.numbers import Number
from nbtrace.frontend.outside import draws, lists
from nbtrace.frontend.outside.hooks import Hooks
from nbtrace.frontend.outside.host import ancestry
from nbtrace.frontend.outside.mirrors import (
    BY_VALUE,
    CODE,
    MISSING,
    NUMBERS,
    Again,
    Choices,
    Known,
    child_label,
    is_plain_object,
    items_of,
)
from nbtrace.frontend.outside.reads import IfPresent, Reads, Recalled, Repeated
from nbtrace.frontend.outside.stores import ATTRIBUTE, CONTENTS, ITEM, Store, overwrite, unless_kept
from nbtrace.frontend.outside.views import slots_of_views
from nbtrace.frontend.outside.watch import Watch, cell_contents
from nbtrace.frontend.python.texts import looked_at
from nbtrace.frontend.python.unavailable import available
from nbtrace.frontend.tensor import Tensor, presence_of
from nbtrace.frontend.tracer import Form, Tracer
from nbtrace.ir import Value
from nbtrace.ops.effects import host_call
from nbtrace.runtime.call import Program, Stats, call
from nbtrace.runtime.compiler import Options
from nbtrace.runtime.exchange import is_foreign

_KEEP_OUTSIDE = "Return the value, and store it outside the function."


class Outside(Hooks):
    """
    Attributes:
        scratch: The state of each outside `GradManager` during the trace.
        placeholders: The texts that have stood for values which are not known.
        origins: For some inputs of inner graphs, the outer values that they are.
    """

    def __init__(self, reads: Reads, choices: Choices, options: Options) -> None:
        super().__init__(reads, choices)
        self.options = options
        self.placeholders: set[str] = set()
        self.scratch: dict[Any, Any] = {}
        self.origins: dict[Value, Array] = {}

    def admit(self, slot: int, varies: bool = False) -> Any:
        thing = self.reads.values[slot]
        is_pandas = type(thing) is Held or (is_labelled(thing) and pytree.split(thing) is None)
        if not (is_pandas or looks_long(thing)):
            return super().admit(slot, varies)
        if not self.is_alias(slot):
            view = frames.stand_in(slot) if is_pandas else lists.mirror_of(self, slot, varies)
            if view is None:
                return super().admit(slot, varies)
            self.known[id(thing)] = Known(thing, slot, view)
        return self.known[id(thing)].view

    def mirror(self, slot: int, admit_child: Callable[[int], Any], labels: Any = None) -> Any:
        mirror = super().mirror(slot, admit_child, labels)
        if type(mirror) is Column:
            self.containers.pop()  # none of its entries can be replaced
            mirror.cell.protected_as = "a Series from outside"
        return mirror

    def require(self, label: str, reader: Callable[[], Any]) -> None:
        """Later calls must find what `reader` gives now."""
        slot = self.reads.add(label, reader)
        self.reads.guard(slot, functools.partial(operator.eq, self.reads.values[slot]))

    def derived(self, thing: Any, name: str, function: Callable[[Any], Any]) -> Any:
        """A function of an outside object, which each call computes anew."""
        slot = self.slot_of(thing)
        with eagerly():
            result = self.reads.add(f"{name}({self.reads.labels[slot]})", function, slot)
        return list(self.admit(result))

    def freeze(self, values: Sequence[Array]) -> None:
        """Python needs these values. If they follow from captured arrays alone, freeze those."""
        captured = {
            array.value: array.slot
            for array in self.arrays
            if type(self.reads.values[array.slot]) is np.ndarray
        }
        labels = set()
        for value in ancestry(values, stop=lambda _: False):
            if value.node is None and captured.get(value) in self.input_slots:
                labels.add(self.reads.labels[captured[value]])
            elif value.node is None or value.node.op is host_call:
                return
        if labels and labels.isdisjoint(self.choices.unfreezable):
            self.choices.frozen |= labels
            raise Again

    def within_budget(
        self, function: Callable[..., Sequence[Array]]
    ) -> Callable[..., Sequence[Array]]:
        """Under a memory budget, a gradient inside the trace is split as a compiled call's is."""
        if self.options.memory_budget is None:
            return function

        def run(*values: Array) -> Sequence[Array]:
            graph, captured = stage(
                "gradient", function, [Value(type_of(value)) for value in values]
            )
            return call(*values, *captured, program=Program(graph, self.options, Stats()), sizes={})

        return run

    @contextmanager
    def without_stores(self, region: str) -> Iterator[None]:
        """Around an inner graph, which may run many times or later, but is traced once and now."""

        def pending() -> dict[Store, Any]:
            return dict([*self._container_stores(), *self._variable_stores()])

        before = pending()
        yield
        for store, value in pending().items():
            if before.get(store, MISSING) is not value:
                cause = f"{region} stores to `{store.label}`, which cannot be compiled."
                raise unsupported(cause, "Return the value from it, and store it afterwards.")

    def holders(self) -> Iterator[tuple[Any, str, Any]]:
        """All that holds outside state for this trace, with a name and with what it first held."""
        yield self.stored, "", self.first_read
        yield from ((namespace, "", namespace.first) for namespace in self.namespaces.values())
        for slot, cell, first in self.cells.values():
            yield cell, self.reads.labels[slot], {"cell_contents": first}
        for slot, mirror, keys, items in self.containers:
            if not isinstance(mirror, tuple | frozenset):
                first = items if keys is None else dict(zip(keys, items, strict=True))
                yield mirror, self.reads.labels[slot], first

    # The end of the trace

    def undo(self) -> None:
        """Take back whatever code that the trace could not follow has changed."""
        self.undo_unseen_draws()
        for watch in self.watches + self.write_watches:
            watch.restore()

    def pack(self, result: Any, stored: list[Any]) -> tuple[list[Array], Packing]:
        """The graph's outputs, and how each call builds its result and its stores' values of them.

        Returned ndarrays are fresh. Otherwise, what is one object here is one object there.
        """
        leaves, structure = pytree.flatten((result, stored))
        _look_at_keys(structure)
        count = len(pytree.flatten(result)[0])
        things = [known.thing for known in self.known.values()]
        has_tensors = any(isinstance(thing, Tensor) or is_foreign(thing) for thing in things)
        outside = {id(known.view): known.slot for known in self.known.values()}
        views = slots_of_views(self, leaves[count:], outside)
        outputs: list[Array] = []
        slots: list[Any] = []
        first: dict[int, int] = {}
        for position, leaf in enumerate(leaves):
            is_array, is_result = isinstance(leaf, Tracer | np.ndarray), position < count
            is_fresh = is_result and is_array and not isinstance(leaf, Tensor | Number)
            slot = leaf.slot if isinstance(leaf, Number) else outside.get(id(leaf))
            if type(leaf) is Held:
                slots.append(leaf if (own := leaf.derived(Held).slot) is None else Recalled(own))
            elif slot is not None and not is_fresh:
                slots.append(Recalled(slot))
            elif id(leaf) in views and not is_result:
                slots.append(Recalled(views[id(leaf)]))
            elif id(leaf) in first and not is_fresh:
                slots.append(Repeated(first[id(leaf)]))
            elif (presence := presence_of(leaf)) is not None:
                slots.append(IfPresent())
                outputs += [lift(leaf), presence]
                first[id(leaf)] = position
            elif is_array:
                slots.append(Form.TENSOR if is_fresh and has_tensors else form_of(leaf))
                outputs.append(lift(leaf))
                if slots[-1] is form_of(leaf):
                    first[id(leaf)] = position
            elif isinstance(leaf, (*BY_VALUE, *NUMBERS, slice)) or (
                isinstance(leaf, CODE) and not _is_local(leaf)
            ):
                slots.append(looked_at(leaf))
            else:
                available(leaf)
                verb = "returns" if is_result else "stores"
                raise unsupported(
                    f"this function {verb} a {type(leaf).__name__}, which cannot be compiled.",
                    "Use arrays and numbers, in tuples, lists, dicts, namedtuples or dataclasses.",
                )
        return outputs, Packing(structure, slots)

    def stores(self) -> list[tuple[Store, Any]]:
        """What the function has changed outside, with the new values."""
        if changed := next(
            filter(None, (w.change() or w.drawn_from() for w in self.watches + self.write_watches)),
            None,
        ):
            cause = f"`{changed}` is changed or drawn from by code that the trace cannot follow."
            raise unsupported(cause, "Do that in a function that has a source file, or outside.")
        if self.undo_unseen_draws():
            raise draws.unseen()
        for label, row, first in self.copied_rows:
            if len(row) != len(first) or any(map(operator.is_not, row, first)):
                raise unsupported(f"this function changes a row of `{label}`.", _KEEP_OUTSIDE)
        replacing = [*self._container_stores(), *self._variable_stores()]
        found = [*self._array_stores(), *((self._exact(*pair), pair[1]) for pair in replacing)]
        # A number that is read and then changed would be another constant in the next call.
        stored = {x for store, _ in found for x in (store.label, self.reads.labels[store.owner])}
        moved = stored & self.static_numbers - self.choices.varying
        if moved and self.choices.numbers_may_vary:
            self.choices.varying |= moved
            raise Again
        self.watches += [Watch(self.foreign, takes="all")] if self.foreign else []
        for store, _ in found:
            if any(
                watch.covers(self.reads.values[store.owner], store.key) for watch in self.watches
            ):
                cause = f"`{store.label}` is stored, and read by code that the trace cannot follow."
                raise unsupported(cause, _KEEP_OUTSIDE)
        if any(state.recording for state in self.scratch.values()):
            cause = "this function leaves a manager recording, which cannot be compiled."
            raise unsupported(cause, "Begin to record outside it.")
        self._guard_against_overlap([store for store, _ in found])
        return found

    def _exact(self, store: Store, value: Any) -> Store:
        """A branch gives a new array, where the plain function has an outside one on some paths."""
        roots = [x.root for x in pytree.flatten(value)[0] if issubclass(type(x), ArrayTracer)]
        maybe = {id(other) for root in roots for other in root.maybe_same}
        others = [self.reads.values[own.slot] for own in self.arrays if id(own.tracer) in maybe]
        if not others:
            return store
        with suppress(LookupError, AttributeError):
            old = store.read(self.reads.values[store.owner], store.key)
            if not isinstance(old, Tensor) and all(x is old for x in others):
                return store._replace(write=functools.partial(unless_kept, store))
        cause = f"on some paths only, `{store.label}` becomes an array that has another name."
        raise unsupported(cause, "Store a copy of it.")

    def _array_stores(self) -> Iterator[tuple[Store, Any]]:
        for slot, tracer, value in self.arrays:
            if tracer.value is not value:
                if is_foreign(array := self.reads.values[slot]):
                    cause = (
                        f"this function writes to `{self.reads.labels[slot]}`, another library's."
                    )
                    raise unsupported(cause, "Pass a Tensor, or return the new value.")
                if not isinstance(array, Tracer):
                    if not array.flags.writeable:
                        raise ValueError(located("assignment destination is read-only"))
                    self.reads.guard(slot, lambda now: now.flags.writeable)
                elif isinstance(array, Tensor):
                    # An attached tensor is a leaf again after a write. No graph can say that.
                    is_free = self.reads.add(
                        self.reads.labels[slot], lambda t: not t.recordings, slot
                    )
                    if not self.pinned(is_free):
                        label = self.reads.labels[slot]
                        cause = f"this function writes to `{label}`, which a manager is following."
                        raise unsupported(cause, "Write to it outside the function.")
                label, before = self.reads.labels[slot], None
                if not (isinstance(array, Tracer) or tracer.is_overwritten):
                    copy = functools.partial(np.array, dtype=tracer.dtype, order="C")
                    before = Recalled(self.reads.add(label, copy, slot))
                yield Store(*CONTENTS, slot, before, label), tracer.copy()

    def _container_stores(self) -> Iterator[tuple[Store, Any]]:
        for slot, mirror, keys, before in self.containers:
            label, (details, now) = self.reads.labels[slot], items_of(mirror)
            new_keys = details[0] if details else range(len(now))
            old = dict(zip(keys or range(len(before)), before, strict=True))
            changed = [
                (i, k, v)
                for i, (k, v) in enumerate(zip(new_keys, now, strict=True))
                if old.get(k, MISSING) is not v
            ]
            keeps_places = list(new_keys)[: len(old)] == list(old) and (
                details or len(now) == len(old)
            )
            if not keeps_places or (changed and not details and type(mirror) is not list):
                raise unsupported(
                    f"this function changes `{label}`, other than by replacing an entry.",
                    _KEEP_OUTSIDE,
                )
            if changed and self.copied_rows and type(mirror) is list:
                raise unsupported(f"`{label}` may be a row of another list.", _KEEP_OUTSIDE)
            access = ITEM if isinstance(mirror, list | dict) else ATTRIBUTE
            for position, key, value in changed:
                yield Store(*access, slot, looked_at(key), child_label(label, position, key)), value

    def _variable_stores(self) -> Iterator[tuple[Store, Any]]:
        for (slot, name), value in self.stored.items():
            label = f"{self.reads.labels[slot]}.{name.removeprefix('_stored_')}"
            if self.first_read.get((slot, name), MISSING) is not value:
                yield Store(*ATTRIBUTE, slot, name, label), value
        for namespace in self.namespaces.values():
            for name, value in namespace.items():
                if namespace.first.get(name, MISSING) is not value and not name.startswith("__"):
                    yield Store(*ITEM, namespace.slot, name, name), value
        for slot, cell, first in self.cells.values():
            if (value := cell_contents(cell, first)) is not first:
                yield Store(*ATTRIBUTE, slot, "cell_contents", self.reads.labels[slot]), value

    def _guard_against_overlap(self, stores: Sequence[Store]) -> None:
        """The trace took different objects to be independent. Later calls must keep them so."""
        written = [store.owner for store in stores if store.write is overwrite]
        # Without stores only `is` can tell.
        matters = _can_be_stored_in if stores else _has_identity
        others = [known.slot for known in self.known.values() if matters(known.thing)]
        if len(others) < 2:
            return
        order = [*written, *sorted(set(others) - set(written))]
        with eagerly():
            slot = self.reads.add(
                "the aliasing", functools.partial(_are_apart, len(written)), *order
            )
        if not self.reads.values[slot]:
            cause = (
                "this function writes to an array that shares memory with another of its inputs."
            )
            raise unsupported(cause, "Pass a copy of one of them.")
        self.reads.guard(slot, bool)


def _look_at_keys(structure: pytree.Structure) -> None:
    stack = [structure]
    while stack:
        if found := stack.pop():
            kind, details, children = found
            stack += children
            for key in details[0] if details and issubclass(kind, dict) else ():
                looked_at(key)


def _is_local(code: Any) -> bool:
    return type(getattr(code, "__globals__", {})) is not dict


def _has_identity(thing: Any) -> bool:
    is_object = is_plain_object(type(thing)) and not isinstance(thing, (*CODE, tuple))
    return is_object or isinstance(thing, Tensor | np.ndarray)


def _can_be_stored_in(thing: Any) -> bool:
    return not (isinstance(thing, (*CODE, tuple, slice)) or hasattr(type(thing), "__self__"))


def _are_apart(written: int, *things: Any) -> bool:
    """All are different objects, and the first few share no memory with any other."""
    if len(set(map(id, things))) < len(things):
        return False
    if not written:
        return True
    roots = [x.root if isinstance(x, ArrayTracer) and x.viewing else x for x in things]
    if any(map(operator.is_not, roots, things)):
        counts = Counter(map(id, roots))
        if any(counts[id(root)] > 1 for root in roots[:written]):
            return False
    arrays = [x for x in things if type(x) in (np.ndarray, np.memmap)]
    pairs = ((x, y) for x in things[:written] if type(x) in (np.ndarray, np.memmap) for y in arrays)
    return not any(x is not y and np.shares_memory(x, y) for x, y in pairs)
