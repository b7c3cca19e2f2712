"""Sliding windows, and their transpose, which adds overlapping windows back together."""

import numpy as np

from nbtrace.core.primitive import Primitive, shape_of
from nbtrace.core.rules import Batching, Fold, Linear, View
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.types import Type
from nbtrace.ops.sampling import draw
from nbtrace.ops.shapes import shifted

Axes = tuple[int, ...]


def _grown(entries: Shape, axes: Axes, amounts: Shape) -> Shape:
    grown: list[Dim] = list(entries)
    for axis, amount in zip(axes, amounts, strict=True):
        grown[axis] += amount
    return tuple(grown)


def _source(index: Shape, axes: Axes) -> Shape:
    """An index of windows has the window's position, and then the offsets within it."""
    return _grown(index[: -len(axes)], axes, index[-len(axes) :])


windows: Primitive = Primitive(
    "windows",
    infer=lambda x, *, sizes, axes: x.with_shape(
        _grown(x.shape, axes, tuple(1 - size for size in sizes)) + sizes
    ),
    evaluate=lambda x, *, sizes, axes: np.lib.stride_tricks.sliding_window_view(x, sizes, axes),
    derivative=Linear(lambda cotangent, _, x, *, sizes, axes: overlap_add(cotangent, axes=axes)),
    lowering=View(lambda index, _, *, sizes, axes: _source(index, axes)),
    batching=Batching(lambda x, *, sizes, axes: windows(x, sizes=sizes, axes=shifted(axes))),
    samples=lambda rng: [
        ([draw(rng, 6, 11)], {"sizes": (2, 5), "axes": (0, 1)}),
        ([draw(rng, 19)], {"sizes": (3, 2), "axes": (0, 0)}),
    ],
)


def _overlap_add_type(x: Type, *, axes: Axes) -> Type:
    overhangs = tuple(size - 1 for size in x.shape[-len(axes) :])
    return x.with_shape(_grown(x.shape[: -len(axes)], axes, overhangs))


def _overlap_add(x: np.ndarray, *, axes: Axes) -> np.ndarray:
    shape: tuple = _overlap_add_type(Type(x.dtype, x.shape), axes=axes).shape
    result = np.zeros(shape, x.dtype)
    for offsets in np.ndindex(x.shape[-len(axes) :]):
        starts = _grown((0,) * len(shape), axes, offsets)
        place = (slice(start, start + n) for start, n in zip(starts, x.shape, strict=False))
        result[tuple(place)] += x[(..., *offsets)]
    return result


overlap_add: Primitive = Primitive(
    "overlap_add",
    infer=_overlap_add_type,
    evaluate=_overlap_add,
    derivative=Linear(
        lambda cotangent, _, x, *, axes: windows(
            cotangent, sizes=shape_of(x)[-len(axes) :], axes=axes
        )
    ),
    lowering=Fold(
        "add",
        domain=lambda x, *, axes: x.shape,
        rule=lambda scalars, index, x, *, axes: (_source(index, axes), x[index]),
    ),
    batching=Batching(lambda x, *, axes: overlap_add(x, axes=shifted(axes))),
    samples=lambda rng: [
        ([draw(rng, 5, 7, 2, 5)], {"axes": (0, 1)}),
        ([draw(rng, 16, 3, 2)], {"axes": (0, 0)}),
    ],
)
