"""One type for a variable's values on different paths, and which of them share memory."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.primitive import Array, Interpreter, type_of
from nbtrace.frontend.guards.objects import BY_VALUE, MISSING
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.numbers import PYTHON_NUMBERS, Number
from nbtrace.frontend.tracers.tensor import Tensor, presence_of
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.unavailable import Unavailable
from nbtrace.frontend.tracers.values import form_of, lift, shown
from nbtrace.ir import dims, guards
from nbtrace.ir.dims import Expr
from nbtrace.ir.types import BOOL, Type
from nbtrace.ops.elementwise import as_dtype
from nbtrace.ops.reductions import broadcast_to
from nbtrace.ops.sources import filled


class Slot(NamedTuple):
    """In a layout, in place of a leaf that differs from path to path.

    One that `is_optional` is a gradient that may be absent. Its `presence` takes a further slot.
    """

    type: Type
    form: Form
    is_optional: bool = False

    def __str__(self) -> str:
        return f"{self.type.dtype} of shape {shown(self.type.shape)}"


class Layout(NamedTuple):
    """What a variable holds: a container with slots, and with leaves that are always the same."""

    structure: pytree.Structure
    leaves: list[Any]

    @property
    def slots(self) -> list[Slot]:
        own = [leaf for leaf in self.leaves if type(leaf) is Slot]
        return own + [Slot(Type(BOOL), Form.SCALAR) for slot in own if slot.is_optional]

    def varying(self, thing: Any) -> list[Any]:
        """The leaves of a thing that fill the slots."""
        own = pytree.leaves_like(self.structure, thing) or []
        return [x for x, leaf in zip(own, self.leaves, strict=True) if type(leaf) is Slot]

    def values(self, thing: Any) -> list[Array]:
        """For the slots; zeros, if there is no such thing."""
        if is_unbound(thing):
            return [filled(slot.type, 0) for slot in self.slots]
        pairs = list(zip(self.varying(thing), self.slots, strict=False))
        flags = [presence_of(x) for x, slot in pairs if slot.is_optional]
        return [
            *(broadcast_to(as_dtype(lift(x), s.type.dtype), s.type.shape) for x, s in pairs),
            *(filled(Type(BOOL), True) if flag is None else flag for flag in flags),
        ]

    def built(self, values: Iterable[Array]) -> Any:
        rest = iter(values)
        leaves = [_holding(next(rest), x.form) if type(x) is Slot else x for x in self.leaves]
        for leaf, slot in zip(leaves, self.leaves, strict=True):
            if type(slot) is Slot and slot.is_optional:
                leaf.presence = next(rest)
        return pytree.unflatten(self.structure, leaves)


def _holding(value: Array, form: Form) -> Any:
    if form is Form.WEAK:
        return Number(value)
    return Tensor(value, is_scalar=True) if form is Form.TENSOR else ArrayTracer(value, form)


def is_unbound(thing: Any) -> bool:
    return thing is MISSING or type(thing) is Unavailable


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


def steady(layout: Layout, thing: Any, index: Expr | None) -> Layout:
    """As `joined`, for what a step of a loop leaves. Its sizes must not follow the index."""
    if is_unbound(thing):
        raise Mismatch("assigned", "not on every path")
    layout = joined(layout, thing)
    sizes = dims.symbols(*(size for slot in layout.slots for size in slot.type.shape))
    if index is not None and index.symbols <= sizes:
        raise Mismatch("of one size", "of another")
    return layout


def is_same(first: Any, second: Any) -> bool:
    is_plain = type(first) is type(second) and issubclass(
        type(first), (*BY_VALUE, int, float, Slot)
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
            return a if fits else Slot(Type(dtype, a.type.shape), a.form)
        pairs = itertools.zip_longest(a.type.shape, b.type.shape, fillvalue=-1)
        if a.type.dtype == b.type.dtype and all(guards.decide(x - y, "==") for x, y in pairs):
            either = b if b.form is Form.TENSOR else a
            return either._replace(is_optional=a.is_optional or b.is_optional)
    one, other = (str(x) if type(x) is Slot else f"a {type(x).__name__}" for x in slots)
    raise Mismatch(one, other if other != one else f"a different {type(second).__name__}")


class Aliases:
    """Which arrays may share memory, with each other or with outer ones, on some path.

    Where paths meet, each gets a cell of its own. A write to one then makes the others unreadable.
    """

    def __init__(self) -> None:
        self.pairs: set[tuple[Hashable, Hashable]] = set()
        self.outer: dict[tuple[Hashable, int], ArrayTracer] = {}

    def __len__(self) -> int:
        return len(self.pairs) + len(self.outer)

    def note(self, arrays: Mapping[Hashable, Any], inside: Interpreter | None) -> None:
        """What was made in the scope `inside` does not outlive it."""
        owners: dict[int, list[Hashable]] = {}
        roots = {key: x.root for key, x in arrays.items() if _is_mutable(x)}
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


def _is_mutable(x: Any) -> bool:
    return issubclass(type(x), ArrayTracer) and not x.is_scalar


def by_slot(key: Hashable, layout: Layout, thing: Any) -> dict[Hashable, Any]:
    leaves = [] if is_unbound(thing) else layout.varying(thing)
    return {(key, position): leaf for position, leaf in enumerate(leaves)}
