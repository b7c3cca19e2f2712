"""Reductions, and broadcasting, which is the transpose of a sum."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, Primitive, shape_of, type_of
from nbtrace.core.rules import Batching, Derivative, Fold, Linear, Slope, View, Weights
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.loops import identity, require
from nbtrace.ir.types import Type
from nbtrace.ops.cumulative import products_before
from nbtrace.ops.elementwise import cast, divide, equal, factor_slope, multiply
from nbtrace.ops.sampling import draw
from nbtrace.ops.shapes import reshaped, shifted, transposed, untransposed
from nbtrace.ops.slicing import flipped
from nbtrace.ops.sources import filled, uniform
from nbtrace.ops.terms import term

Axes = tuple[int, ...]


def without(entries: Sequence[Any], axes: Axes) -> tuple[Any, ...]:
    return tuple(entry for axis, entry in enumerate(entries) if axis not in axes)


def _broadcast_type(x: Type, *, shape: Shape) -> Type:
    fits = all(old in (1, new) for old, new in zip(x.shape[::-1], shape[::-1], strict=False))
    require(fits and len(x.shape) <= len(shape), "the shape does not broadcast")
    return x.with_shape(shape)


def _broadcast(x: np.ndarray, *, shape: Any) -> np.ndarray:
    """As `np.broadcast_to`, which takes several times as long."""
    if not x.ndim:
        return uniform(x[()], shape)
    if not x.flags.c_contiguous or not x.size:
        return np.broadcast_to(x, shape)
    strides = [0] * len(shape)
    for axis in range(-x.ndim, 0):
        strides[axis] = x.strides[axis] if x.shape[axis] > 1 else 0
    view = np.ndarray(shape, x.dtype, x, 0, strides)
    view.setflags(write=False)
    return view


def _broadcast_index(index: Shape, before: Shape, *, shape: Shape) -> Shape:
    trailing = index[len(index) - len(before) :]
    return tuple(0 if size == 1 else i for i, size in zip(trailing, before, strict=True))


def with_rank(shape: Shape, rank: int) -> Shape:
    """With a leading 1 for each axis that broadcasting to this rank would add."""
    return (1,) * (rank - len(shape)) + shape


def _unbroadcast(x: Array, shape: Shape) -> Array:
    padded = with_rank(shape, len(shape_of(x)))
    axes = tuple(axis for axis, size in enumerate(shape_of(x)) if size != padded[axis])
    return reshaped(sum_(x, axes=axes) if axes else x, shape)


def _broadcast_each(x: Array, *, shape: Shape) -> Array:
    size, *own = shape_of(x)
    return broadcast_to(reshaped(x, (size, *[1] * (len(shape) - len(own)), *own)), (size, *shape))


broadcast = Primitive(
    "broadcast",
    infer=_broadcast_type,
    evaluate=_broadcast,
    derivative=Linear(lambda cotangent, _, x, *, shape: _unbroadcast(cotangent, shape_of(x))),
    lowering=View(_broadcast_index),
    batching=Batching(_broadcast_each),
    samples=lambda rng: [([draw(rng, 5, 1)], {"shape": (2, 5, 9)}), ([draw(rng)], {"shape": (9,)})],
)


def broadcast_to(x: Array, shape: Sequence[Dim]) -> Array:
    return x if shape_of(x) == tuple(shape) else broadcast(x, shape=tuple(shape))


def kept_shape(shape: Shape, axes: Axes) -> Shape:
    """The shape of a reduction's result with `keepdims`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def spread(reduced: Array, axes: Axes, shape: Shape) -> Array:
    """Repeat a reduction's result along the axes that it removed."""
    if shape_of(reduced):
        reduced = reshaped(reduced, kept_shape(shape, axes))
    return broadcast_to(reduced, shape)


def _reduction(name: str, ufunc: np.ufunc, derivative: Derivative) -> Primitive:
    """The result has the operand's dtype, so the sum of bools is whether any is true."""

    def infer(x: Type, *, axes: Axes) -> Type:
        require(not x.is_complex or name in ("sum", "prod"), "complex numbers have no order")
        require(list(axes) == sorted(set(axes) & set(range(len(x.shape)))), "the axes are invalid")
        return x.with_shape(without(x.shape, axes))

    def evaluate(x: np.ndarray, *, axes: Axes) -> np.ndarray:
        if x.size:
            return ufunc.reduce(x, axes, x.dtype)
        return ufunc.reduce(x, axes, x.dtype, initial=identity(ufunc.__name__, x.dtype))

    reduction: Primitive = Primitive(
        name,
        infer=infer,
        evaluate=evaluate,
        derivative=derivative,
        lowering=Fold(
            ufunc.__name__,
            domain=lambda x, *, axes: x.shape,
            rule=lambda scalars, index, x, *, axes: (without(index, axes), x[index]),
        ),
        batching=Batching(lambda x, *, axes: reduction(x, axes=shifted(axes))),
        samples=lambda rng: [
            ([draw(rng, 5, 3, 7, dtype=dtype, between=(-1.5, 1.5))], {"axes": axes})
            for axes in [(0,), (1,), (2,), (0, 2)]
            for dtype in (np.float64, np.float32, np.int16, np.uint64, bool)
        ],
    )
    return reduction


def _shared_by_ties(x: Array, result: Array, axes: Axes) -> Slope:
    """Where the result is NaN nothing equals it, and the weights are 0 / 0 = NaN."""
    type = type_of(x)
    chosen = cast(equal(x, spread(result, axes, type.shape)), dtype=type.dtype)
    share = divide(filled(type_of(result), 1), sum_(chosen, axes=axes))
    return Slope(term(multiply(chosen, spread(share, axes, type.shape))), flat=True, level=True)


def _product_of_others(x: Array, result: Array, axes: Axes) -> Slope:
    """Dividing the result by each element would fail at zeros, in every order of derivative."""
    order = (*without(range(len(shape_of(x))), axes), *axes)
    moved = transposed(x, order)
    last = len(order) - len(axes)
    rows = reshaped(moved, (*shape_of(moved)[:last], dims.product(shape_of(moved)[last:])))
    if shape_of(rows)[last] == 0:
        return Slope(term(x))
    after = flipped(products_before(flipped(rows, last), last), last)
    others = multiply(products_before(rows, last), after)
    return factor_slope(term(x), term(untransposed(reshaped(others, shape_of(moved)), order)))


sum_: Primitive = _reduction(
    "sum", np.add, Linear(lambda cotangent, _, x, *, axes: spread(cotangent, axes, shape_of(x)))
)
prod = _reduction("prod", np.multiply, Weights(_product_of_others))
max_ = _reduction("max", np.maximum, Weights(_shared_by_ties))
min_ = _reduction("min", np.minimum, Weights(_shared_by_ties))
