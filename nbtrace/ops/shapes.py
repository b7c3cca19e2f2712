"""The same elements in another shape or order."""

from collections.abc import Iterator, Sequence

import numpy as np

from nbtrace.core.primitive import Array, Primitive, shape_of
from nbtrace.core.rules import Batching, Linear, View
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.loops import require
from nbtrace.ir.types import Type
from nbtrace.ops.sampling import draw


def _runs(before: Shape, after: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Pair up runs of axes that hold the same elements on each side, leaving out sizes of 1."""
    old, new = ([a for a, size in enumerate(shape) if size != 1] for shape in (before, after))

    def leading(shape: Shape, axes: list[int]) -> list[Dim]:
        return [dims.product(shape[a] for a in axes[: n + 1]) for n in range(len(axes))]

    while old and new:
        theirs = leading(after, new)
        ends = ((i, theirs.index(s)) for i, s in enumerate(leading(before, old)) if s in theirs)
        i, j = next(ends, (len(old), len(new)))
        yield old[: i + 1], new[: j + 1]
        old, new = old[i + 1 :], new[j + 1 :]


def merges_axes(before: Shape, after: Shape) -> bool:
    """Whether a reshape needs division to find an element, unless its operand is contiguous."""
    return any(len(old) > 1 for old, _ in _runs(before, after))


def _reshape_index(index: Shape, before: Shape, *, shape: Shape) -> Shape:
    source: list[Dim] = [0] * len(before)
    for old, new in _runs(before, shape):
        position = dims.flat_index((index[a] for a in new), (shape[a] for a in new))
        entries = dims.unravel(position, tuple(before[a] for a in old))
        for axis, entry in zip(old, entries, strict=True):
            source[axis] = entry
    return tuple(source)


def _reshape_type(x: Type, *, shape: Shape) -> Type:
    require(x.size == dims.product(shape), "the sizes differ")
    return x.with_shape(shape)


reshape = Primitive(
    "reshape",
    infer=_reshape_type,
    evaluate=lambda x, *, shape: x.reshape(shape),
    derivative=Linear(lambda cotangent, _, x, *, shape: reshaped(cotangent, shape_of(x))),
    lowering=View(_reshape_index),
    batching=Batching(lambda x, *, shape: reshaped(x, shape_of(x)[:1] + shape)),
    samples=lambda rng: [
        ([draw(rng, 6, 1, 10)], {"shape": shape}) for shape in [(60,), (2, 3, 10, 1), (4, 15)]
    ],
)


def reshaped(x: Array, shape: Sequence[Dim]) -> Array:
    return x if shape_of(x) == tuple(shape) else reshape(x, shape=tuple(shape))


def _transpose_type(x: Type, *, axes: tuple[int, ...]) -> Type:
    require(sorted(axes) == list(range(len(x.shape))), "the axes are no permutation")
    return x.with_shape(tuple(x.shape[axis] for axis in axes))


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes this one."""
    return tuple(axes.index(axis) for axis in range(len(axes)))


transpose = Primitive(
    "transpose",
    infer=_transpose_type,
    evaluate=np.transpose,
    derivative=Linear(lambda cotangent, _, x, *, axes: untransposed(cotangent, axes)),
    lowering=View(lambda index, _, *, axes: tuple(index[axis] for axis in inverse(axes))),
    batching=Batching(lambda x, *, axes: transposed(x, (0, *shifted(axes)))),
    samples=lambda rng: [([draw(rng, 5, 2, 9)], {"axes": (2, 0, 1)})],
)


def transposed(x: Array, axes: Sequence[int]) -> Array:
    return x if list(axes) == sorted(axes) else transpose(x, axes=tuple(axes))


def untransposed(x: Array, axes: Sequence[int]) -> Array:
    return transposed(x, inverse(axes))


# The same value, as one that no pass can see through. What a backward pass recomputes starts from
# barriers, so that it is not merged with the forward's own work again.
barrier: Primitive = Primitive(
    "barrier",
    infer=lambda x: x,
    evaluate=lambda x: x,
    derivative=Linear(lambda cotangent, _, x: cotangent),
    lowering=View(lambda index, _: index),
    batching=Batching(lambda x: barrier(x)),
    samples=lambda rng: [([draw(rng, 5, 9)], {})],
)


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    """The same axes, once there is a new first one."""
    return tuple(axis + 1 for axis in axes)


def replaced(entries: Shape, axis: int, entry: Dim) -> Shape:
    """A shape or an index with one entry changed."""
    return (*entries[:axis], entry, *entries[axis + 1 :])
