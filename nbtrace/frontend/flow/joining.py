"""One type for a variable's values on different paths, and which of them share memory."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import attributed_to, unsupported, user_location
from nbtrace.core.primitive import Array, Interpreter, type_of
from nbtrace.core.rooms import Room
from nbtrace.frontend.guards.objects import BY_VALUE, MISSING, contents_of, has_contents
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import active_trace, current_trace
from nbtrace.frontend.tracers.numbers import PYTHON_NUMBERS, Number
from nbtrace.frontend.tracers.sizes import rooms_of, stowed, taken_out
from nbtrace.frontend.tracers.tensor import Tensor, presence_of
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.unavailable import Maybe, Unavailable
from nbtrace.frontend.tracers.values import form_of, lift, shown
from nbtrace.ir import dims, guards
from nbtrace.ir.dims import Dim, Expr
from nbtrace.ir.types import BOOL, INDEX, Type
from nbtrace.ops.elementwise import as_dtype
from nbtrace.ops.reductions import broadcast_to
from nbtrace.ops.sources import filled


class Slot(NamedTuple):
    """In a layout, in place of a leaf that differs from path to path.

    One that `is_optional` is a gradient that may be absent. Its `presence` takes a further slot.
    So does each size that differs too, whose axis has a room in the `type`.
    """

    type: Type
    form: Form
    is_optional: bool = False

    def __str__(self) -> str:
        pairs = zip(self.type.shape, self.rooms, strict=True)
        sizes = (dims.late_symbol(0) if room else size for size, room in pairs)
        return f"{self.type.dtype} of shape {shown(sizes)}"

    @property
    def rooms(self) -> tuple[Room | None, ...]:
        return rooms_of(self.type.shape)

    def fitted(self, value: Array | None) -> tuple[Array, list[Array]]:
        """As this slot holds it, and its sizes along the rooms. None gives zeros, or nothing."""
        own = self.type.shape if value is None else type_of(value).shape
        sizes = zip(self.type.shape, self.rooms, own or self.type.shape, strict=True)
        shape = tuple((0 if value is None or not own else n) if room else x for x, room, n in sizes)
        if value is None:
            return stowed(filled(self.type.with_shape(shape), 0), self.rooms)
        return stowed(broadcast_to(as_dtype(value, self.type.dtype), shape), self.rooms)


class Absence(NamedTuple):
    is_none: bool  # or else it may be unassigned


class Layout(NamedTuple):
    """What a variable holds: a container with slots, and with leaves that are always the same.

    If it has an `absence`, it is that of a `Maybe`, whose presence takes the last slot.
    """

    structure: pytree.Structure
    leaves: list[Any]
    absence: Absence | None = None

    @property
    def slots(self) -> list[Slot]:
        own = [leaf for leaf in self.leaves if type(leaf) is Slot]
        sizes = [Slot(Type(INDEX), Form.SCALAR) for slot in own for room in slot.rooms if room]
        flags = sum(slot.is_optional for slot in own) + bool(self.absence)
        return own + sizes + [Slot(Type(BOOL), Form.SCALAR)] * flags

    def varying(self, thing: Any) -> list[Any]:
        """The leaves of a thing that fill the slots."""
        if self.absence and _is_absent(thing):
            return []
        own = pytree.leaves_like(self.structure, _value(thing)) or []
        return [x for x, leaf in zip(own, self.leaves, strict=True) if type(leaf) is Slot]

    def values(self, thing: Any) -> list[Array]:
        """For the slots; zeros, if there is no such thing."""
        own = [leaf for leaf in self.leaves if type(leaf) is Slot]
        is_there = not (is_unbound(thing) or (self.absence and thing is None))
        given: Any = self.varying(thing) if is_there else [None] * len(own)
        pairs = list(zip(given, own, strict=True))
        fitted = [slot.fitted(None if x is None else lift(x)) for x, slot in pairs]
        flags = [presence_of(x) for x, slot in pairs if slot.is_optional]
        flags += [thing.presence if type(thing) is Maybe else None] * bool(self.absence)
        return [
            *(value for value, _ in fitted),
            *(size for _, sizes in fitted for size in sizes),
            *(filled(Type(BOOL), is_there) if x is None else x for x in flags),
        ]

    def built(self, values: Iterable[Array]) -> Any:
        rest = iter(values)
        own = iter([next(rest) for leaf in self.leaves if type(leaf) is Slot])
        leaves = [
            _holding(taken_out(next(own), rest), x.form) if type(x) is Slot else x
            for x in self.leaves
        ]
        for leaf, slot in zip(leaves, self.leaves, strict=True):
            if type(slot) is Slot and slot.is_optional:
                leaf.presence = next(rest)
        thing = pytree.unflatten(self.structure, leaves)
        return Maybe(thing, next(rest), self.absence.is_none) if self.absence else thing


def _holding(value: Array, form: Form) -> Any:
    if form is Form.WEAK:
        return Number(value)
    return Tensor(value, is_scalar=True) if form is Form.TENSOR else ArrayTracer(value, form)


def is_unbound(thing: Any) -> bool:
    return thing is MISSING or type(thing) is Unavailable


def _is_absent(thing: Any) -> bool:
    return thing is None or is_unbound(thing)


def _value(thing: Any) -> Any:
    return thing.value if type(thing) is Maybe else thing


def optional(*things: Any) -> Layout | None:
    """The layout of a `Maybe` for all these, if only some have values and the trace allows it."""
    absent, values = [x for x in things if _is_absent(x)], [x for x in things if not _is_absent(x)]
    maybes = [x for x in values if type(x) is Maybe]
    if not values or not (absent or maybes) or not (trace := current_trace()):
        return None
    trace.choices.has_absent = True
    if not trace.choices.joins_absent:
        return None
    layout = functools.reduce(joined, map(_value, values), layout_of(_value(values[0]), True))
    is_none = all(x is None for x in absent) and all(x.is_else_none for x in maybes)
    return layout._replace(absence=Absence(is_none))


def _is_numeric(leaf: Any) -> bool:
    return issubclass(type(leaf), (Tracer, np.ndarray, np.number, np.bool_, *PYTHON_NUMBERS))


def _slot(leaf: Any) -> Any:
    if not _is_numeric(leaf):
        return leaf
    type = leaf.type if isinstance(leaf, Tracer) else type_of(lift(leaf))
    return Slot(type, form_of(leaf), presence_of(leaf) is not None)


def layout_of(thing: Any, all_vary: bool = False) -> Layout:
    leaves, structure = pytree.flatten(thing)
    return Layout(structure, [*map(_slot, leaves)] if all_vary else leaves)


class Mismatch(Exception):
    """With a description of each of the two things."""


def joined(layout: Layout, thing: Any) -> Layout:
    """The layout that holds this thing too."""
    if layout.absence:
        is_none = thing.is_else_none if type(thing) is Maybe else not is_unbound(thing)
        own = layout if _is_absent(thing) else joined(layout._replace(absence=None), _value(thing))
        return own._replace(absence=Absence(layout.absence.is_none and is_none))
    leaves = pytree.leaves_like(layout.structure, thing)
    if leaves is None:
        raise Mismatch("one kind of object", "another")
    if _keys(layout.structure) != _keys(pytree.flatten(thing)[1]):
        raise Mismatch("a dict with its keys in one order", "in another")
    return Layout(layout.structure, [*map(_joined_leaf, layout.leaves, leaves)])


def _keys(structure: pytree.Structure) -> Any:
    if structure is None:
        return None
    kind, details, children = structure
    return details[0] if issubclass(kind, dict) else None, [*map(_keys, children)]


def with_rooms(layout: Layout, is_inner: Callable[[Dim], bool]) -> Layout:
    """For the sizes that mean nothing where the paths meet."""

    def roomy(slot: Slot) -> Slot:
        shape = (dims.from_variable(Room(x)) if is_inner(x) else x for x in slot.type.shape)
        return slot._replace(type=slot.type.with_shape(tuple(shape)))

    return layout._replace(leaves=[roomy(x) if type(x) is Slot else x for x in layout.leaves])


def is_unbound_size(size: Dim, outside: bool = False) -> bool:
    """Whether it is late, and has no value here; or none `outside` the innermost region."""
    own = (x for x in dims.symbols(size) if x.is_late)
    return not all(active_trace().late.is_bound(x, outside) for x in own)


def steady(layout: Layout, thing: Any, index: Expr | None) -> Layout:
    """As `joined`, for what a step of a loop leaves. Its sizes may be the step's own."""
    if is_unbound(thing) and not layout.absence:
        raise Mismatch("assigned", "not on every path")
    layout = with_rooms(joined(layout, thing), lambda size: is_unbound_size(size, outside=True))
    sizes = dims.symbols(*(size for slot in layout.slots for size in slot.type.shape))
    if index is None or not index.symbols <= sizes:
        return layout
    if not _may_join_sizes():
        raise Mismatch("of one size", "of another")
    return with_rooms(layout, lambda size: index.symbols <= dims.symbols(size))


def _may_join_sizes() -> bool:
    """Fixed sizes that differ are a last resort: most belong to variables that are not used."""
    if trace := current_trace():
        trace.choices.has_other_sizes = True
    return bool(trace and trace.choices.joins_sizes)


def _joined_size(first: Dim, second: Dim) -> Dim | None:
    if rooms := [size for size in (first, second) if any(rooms_of((size,)))]:
        return rooms[0]
    if first == second or (
        not guards.is_late(first, second) and guards.decide(first - second, "==")
    ):
        return first
    is_possible = guards.is_late(first, second) or _may_join_sizes()
    return dims.from_variable(Room(max(first, second, key=dims.estimate))) if is_possible else None


def is_same(first: Any, second: Any) -> bool:
    is_plain = type(first) is type(second) and issubclass(
        type(first), (*BY_VALUE, *PYTHON_NUMBERS, Slot)
    )
    return first is second or (is_plain and pytree.typed_key(first) == pytree.typed_key(second))


def _joined_leaf(first: Any, second: Any) -> Any:
    """A Python number takes the other side's type."""
    if is_same(first, second):
        return first
    a, b = slots = _slot(first), _slot(second)
    if type(a) is Slot and type(b) is Slot:
        a, b = (b, a) if a.form is Form.WEAK else (a, b)
        dtype = np.result_type(a.type.dtype, b.type.dtype)
        if b.form is Form.WEAK:
            fits = a.form is not Form.WEAK and np.can_cast(b.type.dtype, a.type.dtype, "same_kind")
            fits |= a.type.dtype.kind == "u" and b.type.dtype.kind == "i"
            if a.form is not Form.WEAK and b.type.is_complex:
                dtype = np.result_type(a.type.dtype, 1j)
            if any(a.rooms) or any(map(is_unbound_size, a.type.shape)):
                raise Mismatch("a number", "an array")
            return a if fits else Slot(Type(dtype, a.type.shape), a.form)
        is_alike = a.type.dtype == b.type.dtype and len(a.type.shape) == len(b.type.shape)
        shape: Any = is_alike and tuple(map(_joined_size, a.type.shape, b.type.shape))
        if is_alike and None not in shape:
            either = (b if b.form is Form.TENSOR else a)._replace(type=a.type.with_shape(shape))
            return either._replace(is_optional=a.is_optional or b.is_optional)
    one, other = (str(x) if type(x) is Slot else f"a {type(x).__name__}" for x in slots)
    raise Mismatch(one, other if other != one else f"a different {type(second).__name__}")


_PLAIN = "a plain array that a compiled loop or branch passes on"


class Aliases:
    """Which arrays may share memory, with each other or with outer ones, on some path.

    Where paths meet, each gets a cell of its own. A write to one then makes the others unreadable.
    A plain ndarray cannot be made so, and so neither it nor what may be it can be written.
    """

    def __init__(self) -> None:
        self.pairs: set[tuple[Hashable, Hashable]] = set()
        self.outer: dict[tuple[Hashable, int], ArrayTracer] = {}
        self._plain: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self.pairs) + len(self.outer) + len(self._plain)

    def note(self, arrays: Mapping[Hashable, Any], inside: Interpreter | None) -> None:
        """What was made in the scope `inside` does not outlive it."""
        owners: dict[int, list[Hashable]] = {}
        roots = {key: x.root for key, x in arrays.items() if _is_mutable(x)}
        for key, x in arrays.items():
            if type(x) is np.ndarray and x.flags.writeable:
                self._plain.add(key)
                _refuse_later_writes(x)
        self._plain.update(key for key, root in roots.items() if root.protected_as == _PLAIN)
        for key, root in roots.items():
            owners.setdefault(id(root), []).append(key)
        for key, root in roots.items():
            for other in (root, *root.maybe_same):
                self.pairs.update((key, own) for own in owners.get(id(other), ()) if own != key)
                scope = other.interpreter.scope
                if scope is None or (scope.is_active and scope is not inside):
                    self.outer[key, id(other)] = other

    def link(self, arrays: Mapping[Hashable, Any]) -> None:
        pairs: list[Sequence[Any]] = [(arrays.get(a), arrays.get(b)) for a, b in self.pairs]
        pairs += [(arrays.get(key), other) for (key, _), other in self.outer.items()]
        for first, second in pairs:
            if _is_mutable(first) and _is_mutable(second):
                first.root.may_be(second.root)
        for x in filter(_is_mutable, map(arrays.get, self._plain)):
            x.root.protected_as = _PLAIN  # type: ignore[union-attr]


def _refuse_later_writes(plain: np.ndarray) -> None:
    before, location = contents_of(plain), user_location()

    def check() -> None:
        if not has_contents(plain, before):
            with attributed_to(location):
                cause = "a plain array is written after this loop or branch has passed it on."
                raise unsupported(cause, "Give the loop or the branch a copy.")

    if trace := current_trace():
        trace.effects.at_end.append(check)


def _is_mutable(x: Any) -> bool:
    return issubclass(type(x), ArrayTracer) and not x.is_scalar


def by_slot(key: Hashable, layout: Layout, thing: Any) -> dict[Hashable, Any]:
    leaves = [] if is_unbound(thing) else layout.varying(thing)
    return {(key, position): leaf for position, leaf in enumerate(leaves)}
