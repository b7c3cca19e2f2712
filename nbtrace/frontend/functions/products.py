"""`matmul`, `dot`, `einsum` and their kin, all as sums over labelled axes."""

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.frontend.conversion import (
    broadcast_shapes,
    lift,
    shown,
    supported_dtype,
    wrap,
    wrap_view,
)
from nbtrace.frontend.dispatch import implements
from nbtrace.frontend.tracer import Form
from nbtrace.ir import dims, guards
from nbtrace.ir.dims import Dim
from nbtrace.ops.elementwise import as_dtype
from nbtrace.ops.indexing import gather
from nbtrace.ops.products import Labels, arranged, contract
from nbtrace.ops.reductions import sum_, without
from nbtrace.ops.shapes import reshaped, transposed
from nbtrace.ops.sources import iota


class _Factor(NamedTuple):
    value: Array
    labels: Labels


def _sum_of_products(factors: Sequence[_Factor], labels: Labels) -> Array:
    """Axes with one label broadcast together, and those not in `labels` are summed over."""
    dtype = supported_dtype(np.result_type(*(type_of(f.value).dtype for f in factors)))
    factors = [_diagonals(_Factor(as_dtype(f.value, dtype), f.labels)) for f in factors]
    sizes: dict[Hashable, Dim] = {}
    for factor in factors:
        for label, size in zip(factor.labels, shape_of(factor.value), strict=True):
            (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (size,))
    factors = [_without_broadcast_axes(factor, sizes) for factor in factors]

    def lasting(*used: int) -> set[Hashable]:
        """The labels that the result, or a factor other than those used, still needs."""
        return set(labels).union(*(f.labels for i, f in enumerate(factors) if i not in used))

    def product_labels(pair: tuple[int, int]) -> list[Hashable]:
        both = dict.fromkeys(label for i in pair for label in factors[i].labels)
        return [label for label in both if label in lasting(*pair)]

    for i, factor in enumerate(factors):
        alone = tuple(axis for axis, label in enumerate(factor.labels) if label not in lasting(i))
        if alone:
            factors[i] = _Factor(sum_(factor.value, axes=alone), without(factor.labels, alone))
    while len(factors) > 1:
        pair = min(
            itertools.combinations(range(len(factors)), 2),
            key=lambda pair: dims.estimate(dims.product(sizes[x] for x in product_labels(pair))),
        )
        kept = product_labels(pair)
        left, right = (factors[i] for i in pair)
        product = contract(left.value, left.labels, right.value, right.labels, kept)
        factors = [*without(factors, pair), _Factor(product, kept)]
    return arranged(factors[0].value, factors[0].labels, labels)


def _diagonals(factor: _Factor) -> _Factor:
    x, labels = factor
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        axes = tuple(axis for axis, other in enumerate(labels) if other == label)
        size = shape_of(x)[axes[0]]
        if not all(guards.equal(shape_of(x)[axis], size) for axis in axes):
            raise ValueError(located(f"the axes that share the subscript {label!r} differ in size"))
        moved = transposed(x, [*axes, *without(range(len(labels)), axes)])
        x, labels = (
            gather(moved, *[iota(shape=(size,))] * len(axes)),
            [label, *without(labels, axes)],
        )
    return _Factor(x, labels)


def _without_broadcast_axes(factor: _Factor, sizes: dict[Hashable, Dim]) -> _Factor:
    shape = shape_of(factor.value)
    axes = tuple(axis for axis, label in enumerate(factor.labels) if shape[axis] != sizes[label])
    return _Factor(reshaped(factor.value, without(shape, axes)), without(factor.labels, axes))


def _aligned(name: str, x: Array, y: Array, axis: int) -> None:
    if not guards.equal(shape_of(x)[-1], shape_of(y)[axis]):
        shapes = f"{shown(shape_of(x))} and {shown(shape_of(y))}"
        raise ValueError(located(f"{name}: shapes {shapes} are not aligned"))


@implements(np.matmul)
def matmul(a: Any, b: Any, out: None = None) -> Any:
    x, y = lift(a), lift(b)
    left, right = len(shape_of(x)), len(shape_of(y))
    if not left or not right:
        raise ValueError(located("matmul: an operand does not have enough dimensions"))
    _aligned("matmul", x, y, -min(right, 2))
    batch = [[*range(-rank, -2)] for rank in (left, right, max(left, right))]
    rows, columns = ["row"] * (left > 1), ["column"] * (right > 1)
    factors = _Factor(x, [*batch[0], *rows, "depth"]), _Factor(y, [*batch[1], "depth", *columns])
    return wrap(_sum_of_products(factors, [*batch[2], *rows, *columns]))


@implements(np.dot)
def dot(a: Any, b: Any, out: None = None) -> Any:
    x, y = lift(a), lift(b)
    left, right = [*range(len(shape_of(x)))], [*range(-len(shape_of(y)), 0)]
    labels = left + right
    if left and right:
        axis = -min(len(right), 2)
        _aligned("dot", x, y, axis)
        labels = [label for label in labels if label not in (left[-1], axis)]
        right[axis] = left[-1]
    return wrap(_sum_of_products([_Factor(x, left), _Factor(y, right)], labels))


@implements(np.outer)
def outer(a: Any, b: Any, out: None = None) -> Any:
    x, y = (reshaped(value, (type_of(value).size,)) for value in map(lift, (a, b)))
    return wrap(_sum_of_products([_Factor(x, "i"), _Factor(y, "j")], "ij"))


def _parse(text: str, rank: int | None, widest: int = 0) -> list[Hashable]:
    """Letters label their axes, and negative numbers those of an ellipsis, from its end."""
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
        raise ValueError(located(f"invalid einsum subscripts {text!r}"))
    before, ellipsis, after = text.partition("...")
    count = widest if rank is None else rank - len(before + after)
    if count < 0 or (count and not ellipsis):
        raise ValueError(located(f"the einsum subscripts {text!r} do not fit the dimensions"))
    return [*before, *range(-count, 0), *after]


@implements(np.einsum)
def einsum(subscripts: Any, *operands: Any, out: None = None, optimize: Any = False) -> Any:
    """`optimize` chooses an order of summation, which is the compiler's to choose in any case."""
    if not isinstance(subscripts, str):
        cause = "np.einsum with lists of axes cannot be traced."
        raise unsupported(cause, "Give the subscripts as a string, such as 'ij,jk->ik'.")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(inputs.split(",")) != len(operands):
        raise ValueError(located("einsum needs subscripts for each operand"))
    values = zip(map(lift, operands), inputs.split(","), strict=True)
    factors = [_Factor(x, _parse(text, len(shape_of(x)))) for x, text in values]
    counts = Counter(label for factor in factors for label in factor.labels)
    if not arrow:
        output = "..." + "".join(
            sorted(x for x, n in counts.items() if isinstance(x, str) and n == 1)
        )
    labels = _parse(output, None, widest=sum(isinstance(label, int) for label in counts))
    if len(set(labels)) < len(labels) or not set(labels) <= set(counts):
        raise ValueError(located("each output subscript must be unique, and appear in an input"))
    if len(operands) == 1 and len(labels) == len(counts):
        own = factors[0].labels
        return wrap_view(
            operands[0], lambda x: _sum_of_products([_Factor(x, own)], labels), Form.SCALAR
        )
    return wrap(_sum_of_products(factors, labels))
