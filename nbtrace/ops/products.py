"""The matrix product, over groups of axes so that no operand has to be reshaped (and copied)."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, Primitive, shape_of
from nbtrace.core.rules import Batching, Bilinear, Elements, Fold, Scalars
from nbtrace.ir.dims import Shape
from nbtrace.ir.loops import require
from nbtrace.ir.types import Type
from nbtrace.ops.sampling import draw
from nbtrace.ops.shapes import transposed

Labels = Sequence[Hashable]


def axis_groups(left: Shape, right: Shape, batch: int, depth: int) -> tuple[Shape, ...]:
    """The sizes of a product's batch, row, column and depth axes."""
    split = len(left) - depth
    return left[:batch], left[batch:split], right[batch + depth :], left[split:]


def _matmul_type(left: Type, right: Type, *, batch: int, depth: int) -> Type:
    batches, rows, columns, depths = axis_groups(left.shape, right.shape, batch, depth)
    require(right == left.with_shape(batches + depths + columns), "the operands do not fit")
    return left.with_shape(batches + rows + columns)


def _matmul(left: np.ndarray, right: np.ndarray, *, batch: int, depth: int) -> np.ndarray:
    if not batch and depth == 1 and left.ndim <= 2 and right.ndim <= 2:
        return left @ right
    groups: tuple = axis_groups(left.shape, right.shape, batch, depth)
    b, m, n, k = map(math.prod, groups)
    product = np.matmul if depth else np.multiply
    return product(left.reshape(b, m, k), right.reshape(b, k, n)).reshape(sum(groups[:3], ()))


def _matmul_term(
    scalars: Scalars, index: Shape, left: Elements, right: Elements, *, batch: int, depth: int
) -> tuple[Shape, Any]:
    """The index runs over the axes of `left`, and then over the columns."""
    split = len(left.shape)
    kept, depths, columns = index[: split - depth], index[split - depth : split], index[split:]
    factors = left[index[:split]], right[index[:batch] + depths + columns]
    return kept + columns, scalars.apply("multiply", *factors)


def matmul_labels(left: Shape, right: Shape, batch: int, depth: int) -> tuple[list[Hashable], ...]:
    """Labels for `contract`: those of the left operand, the right one and the result."""
    b, k = [*range(batch)], [*range(len(left) - depth, len(left))]
    m, n = range(batch, len(left) - depth), range(len(left), len(left) + len(right) - batch - depth)
    return [*b, *m, *k], [*b, *k, *n], [*b, *m, *n]


def each_product(
    flags: Sequence[bool],
    left: Array,
    right: Array,
    *,
    summed: bool = False,
    product: Callable[..., Array] | None = None,
    **attrs: int,
) -> Array:
    """The products along the flagged operands' first axis, stacked or else `summed`."""
    a, b = (shape_of(x)[flag:] for x, flag in zip((left, right), flags, strict=True))
    of_left, of_right, of_result = (
        ["each"] * flag + labels
        for flag, labels in zip([*flags, not summed], matmul_labels(a, b, **attrs), strict=True)
    )
    if not (flags[0] or product):  # so that the result lies in memory as it is wanted
        return contract(right, of_right, left, of_left, of_result)
    return contract(left, of_left, right, of_right, of_result, product)


# [batch..., rows..., depth...] by [batch..., depth..., columns...]. The attributes count axes.
# Without depth nothing is added, not even to 0.0, so a product of -0.0 stays that.
matmul = Primitive(
    "matmul",
    infer=_matmul_type,
    evaluate=_matmul,
    derivative=Bilinear(),
    lowering=Fold(
        "add",
        domain=lambda left, right, *, batch, depth: left.shape + right.shape[batch + depth :],
        rule=_matmul_term,
    ),
    batching=Batching(each_product, selective=True),
    samples=lambda rng: [
        ([draw(rng, *a, dtype=dtype), draw(rng, *b, dtype=dtype)], {"batch": batch, "depth": depth})
        for a, b, batch, depth in [
            ((13, 9), (9, 19), 0, 1),
            ((2, 3, 4, 2, 5), (2, 2, 5, 11), 1, 2),
            ((7, 9), (9,), 0, 1),
            ((3,), (5,), 0, 0),
        ]
        for dtype in (np.float64, np.float32, np.int32, bool)
    ],
)


def contract(
    left: Array,
    left_labels: Labels,
    right: Array,
    right_labels: Labels,
    labels: Labels,
    product: Callable[..., Array] | None = None,
) -> Array:
    """A two-operand einsum, in which each label is in two or three of the lists, once in each.

    `product` takes the place of `matmul`.
    """
    *axes, batch, depth = _arrangement((*left_labels,), (*right_labels,), (*labels,))
    factors = transposed(left, axes[0]), transposed(right, axes[1])
    return transposed((product or matmul)(*factors, batch=batch, depth=depth), axes[2])


@functools.lru_cache(256)
def _arrangement(left: Labels, right: Labels, result: Labels) -> tuple[Any, ...]:
    """How to transpose the operands and the result of a `matmul`, and its two attributes."""
    shared = [label for label in left if label in right]
    batch = [label for label in shared if label in result]
    depth = [label for label in right if label in shared and label not in result]
    rows = [label for label in left if label not in shared]
    columns = [label for label in right if label not in shared]
    return (
        [*map(left.index, batch + rows + depth)],
        [*map(right.index, batch + depth + columns)],
        [*map((batch + rows + columns).index, result)],
        len(batch),
        len(depth),
    )


def arranged(x: Array, labels: Labels, wanted: Labels) -> Array:
    return transposed(x, [labels.index(label) for label in wanted])
