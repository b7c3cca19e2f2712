"""Bind a size that the program has computed, and move arrays of such sizes across boundaries."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from nbtrace.core.errors import refuse_ragged
from nbtrace.core.primitive import Array, Primitive, shape_of
from nbtrace.core.rooms import Room, Rooms, roomy_shape
from nbtrace.core.rules import Batching, Elements, Fold, Linear, Scalars, View
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Expr, Shape, Variable
from nbtrace.ir.loops import require
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops.effects import in_room
from nbtrace.ops.sampling import draw
from nbtrace.ops.shapes import reshaped


def _binding_type(count: Type, *, symbol: Expr) -> list[Type]:
    require(count == Type(INDEX), "a size must be one int64")
    return []


# From here to the end of its graph, `symbol` equals the operand, which must not be negative.
bind_size = Primitive(
    "bind_size",
    binds=("symbol",),
    declares="symbol",
    infer=_binding_type,
    evaluate=lambda count, *, symbol: [],
    batching=Batching(refuse_ragged),
    samples=lambda rng: [([np.array(3)], {"symbol": dims.late_symbol(9)})],
    variadic=True,
)


def size_from(count: Array, most: Dim = dims.UNBOUNDED, typical: int = dims.NOMINAL_SIZE) -> Expr:
    """A new symbol with this value."""
    bind_size(count, symbol=(symbol := dims.late_symbol(most, typical)))
    return symbol


def _check_sizes(*, nonnegative: int, error: type[Exception], message: str) -> list[Array]:
    if nonnegative < 0:
        raise error(message)
    return []


# Raises `error` unless something holds that later nodes assume of their sizes.
check_sizes = Primitive(
    "check_sizes",
    effect=True,
    declares="nonnegative",
    infer=lambda *, nonnegative, error, message: [],
    evaluate=_check_sizes,
    samples=lambda rng: [([], {"nonnegative": 0, "error": ValueError, "message": "never"})],
    variadic=True,
)


def _with_shape(x: Type, *, shape: Shape, **_: Any) -> Type:
    require(len(x.shape) == len(shape), "the ranks differ")
    return x.with_shape(shape)


def _each(primitive: Callable[[], Primitive]) -> Batching:
    def rule(x: Array, *, shape: Shape, **attrs: Rooms) -> Array:
        rooms = {name: (None, *own) for name, own in attrs.items()}
        return primitive()(x, shape=(shape_of(x)[0], *shape), **rooms)

    return Batching(rule)


# The same array, under other names for its sizes. A `check_sizes` has found them to be equal.
resize: Primitive = Primitive(
    "resize",
    infer=_with_shape,
    evaluate=lambda x, *, shape: x,
    derivative=Linear(lambda cotangent, _, x, *, shape: resize(cotangent, shape=shape_of(x))),
    lowering=View(lambda index, _, *, shape: index),
    batching=_each(lambda: resize),
    samples=lambda rng: [([draw(rng, 5, 9)], {"shape": (5, 9)})],
)


# Puts an array in the first corner of a larger one, whose other elements may be anything. So it
# takes no longer for a large room. Where it does not fit in one of its `rooms`, that grows.
stow: Primitive = Primitive(
    "stow",
    infer=_with_shape,
    evaluate=in_room,
    derivative=Linear(lambda cotangent, _, x, **attrs: unstow(cotangent, shape=shape_of(x))),
    lowering=Fold(
        None, domain=lambda x, **attrs: x.shape, rule=lambda _, at, x, **attrs: (at, x[at])
    ),
    batching=_each(lambda: stow),
    samples=lambda rng: [([draw(rng, 5, 9)], {"shape": (5, 9)})],
)

# Takes that corner out again.
unstow: Primitive = Primitive(
    "unstow",
    infer=_with_shape,
    evaluate=lambda x, *, shape: x[tuple(map(slice, shape))],
    derivative=Linear(lambda cotangent, _, x, *, shape: stow(cotangent, shape=shape_of(x))),
    lowering=View(lambda index, _, *, shape: index),
    batching=_each(lambda: unstow),
    samples=lambda rng: [([draw(rng, 5, 9)], {"shape": (5, 9)})],
)


def _pack(x: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    *rows, _ = shape
    return in_room(x.reshape(*rows, math.prod(x.shape[len(rows) :])), shape=shape)


def _pack_element(_: Scalars, at: Shape, x: Elements, *, shape: Shape) -> tuple[Shape, Any]:
    rows = len(shape) - 1
    return (*at[:rows], dims.flat_index(at[rows:], x.shape[rows:])), x[at]


def _pack_transpose(cotangent: Array, _: int, x: Array, *, shape: Shape) -> Array:
    *rows, _room = shape
    own = unstow(cotangent, shape=(*rows, dims.product(shape_of(x)[len(rows) :])))
    return reshaped(own, shape_of(x))


# As `stow`, but the result's last axis takes all the remaining ones, with no gaps between rows.
pack: Primitive = Primitive(
    "pack",
    infer=lambda x, *, shape: x.with_shape(shape),
    evaluate=_pack,
    derivative=Linear(_pack_transpose),
    lowering=Fold(None, domain=lambda x, **attrs: x.shape, rule=_pack_element, in_any_order=True),
    batching=_each(lambda: pack),
    samples=lambda rng: [([draw(rng, 2, 5, 9)], {"shape": (2, 45)})],
)


def rooms_for(shape: Shape, inner: Collection[Variable]) -> Rooms:
    """New ones, for the axes whose sizes mention one of these symbols."""
    return tuple(None if dims.symbols(size).isdisjoint(inner) else Room(size) for size in shape)


def stowing(shape: Shape, rooms: Rooms) -> dict[str, Any]:
    """The attributes of `stow` for an array of this shape."""
    return {"shape": roomy_shape(shape, rooms), "rooms": rooms}
