"""`matmul`, `dot`, `einsum` and their kin, all as sums over labelled axes."""

import itertools
import re
import string
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.frontend.overloads.numpy.composite import Arr, composite
from nbtrace.frontend.overloads.numpy.table import implements
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.values import (
    as_array,
    broadcast_shapes,
    lift,
    shown,
    supported_dtype,
    wrap,
    wrap_view,
)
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


def _sum_of_products(factors: Sequence[_Factor], labels: Labels, from_zero: bool = True) -> Array:
    """Axes with one label broadcast together, and those not in `labels` are summed over.

    NumPy starts even a sum of one term `from_zero`, which turns -0.0 into 0.0.
    """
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
        if {*left.labels, *right.labels} == {*kept} and dtype.kind in "fc" and from_zero:
            left, right = map(_with_one_term, (left, right))
        product = contract(left.value, left.labels, right.value, right.labels, kept)
        factors = [*without(factors, pair), _Factor(product, kept)]
    return arranged(factors[0].value, factors[0].labels, labels)


def _with_one_term(factor: _Factor) -> _Factor:
    return _Factor(reshaped(factor.value, (*shape_of(factor.value), 1)), [*factor.labels, "term"])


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
    axes = tuple(
        axis for axis, label in enumerate(factor.labels) if shape[axis] == 1 != sizes[label]
    )
    return _Factor(reshaped(factor.value, without(shape, axes)), without(factor.labels, axes))


def _aligned(name: str, x: Array, y: Array, axis: int) -> None:
    if not guards.equal(shape_of(x)[-1], shape_of(y)[axis]):
        shapes = f"{shown(shape_of(x))} and {shown(shape_of(y))}"
        raise ValueError(located(f"{name}: shapes {shapes} are not aligned"))


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any) -> Any:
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
    return wrap(_sum_of_products([_Factor(x, "i"), _Factor(y, "j")], "ij", from_zero=False))


@composite(np.linalg.outer)
def outer_of_vectors(x1: Arr, x2: Arr) -> Any:
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(located("the operands of np.linalg.outer must be one-dimensional"))
    return outer(x1, x2)


def _parse(text: str, rank: int | None, widest: int = 0) -> list[Hashable]:
    """Letters label their axes, and negative numbers those of an ellipsis, from its end."""
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
        raise ValueError(located(f"invalid einsum subscripts {text!r}"))
    before, ellipsis, after = text.partition("...")
    count = widest if rank is None else rank - len(before + after)
    if count < 0 or (count and not ellipsis):
        raise ValueError(located(f"the einsum subscripts {text!r} do not fit the dimensions"))
    return [*before, *range(-count, 0), *after]


def _from_lists(*items: Any) -> tuple[str, tuple[Any, ...]]:
    """Of a call whose operands are each followed by a list of numbers for their axes."""

    def text(labels: Sequence[Any]) -> str:
        letters = string.ascii_uppercase + string.ascii_lowercase
        return "".join("..." if label is Ellipsis else letters[label] for label in labels)

    output = f"->{text(items[-1])}" if len(items) % 2 else ""
    return ",".join(map(text, items[1::2])) + output, items[: len(items) - 1 : 2]


def _check_partial_sums(factors: list[_Factor], dtypes: list[np.dtype], labels: Labels) -> None:
    """With `optimize`, NumPy sums one operand or a pair in their own dtype, where they overflow."""
    common = np.result_type(*(type_of(factor.value).dtype for factor in factors))
    whole = [i for i, dtype in enumerate(dtypes) if dtype.kind not in "fc"]
    axes = [{*zip(factor.labels, shape_of(factor.value), strict=True)} for factor in factors]
    for i in whole:
        alone = axes[i].difference(*without(axes, (i,)))
        is_summed_alone = any(label not in labels and size != 1 for label, size in alone)
        is_paired = len(whole) > 1 and (len(factors) > 2 or np.result_type(*dtypes) != common)
        if dtypes[i] != common and (is_summed_alone or is_paired):
            cause = "with these dtypes, what overflows in einsum depends on the order it chooses."
            raise unsupported(cause, "Convert the arrays to one dtype, or leave out `optimize`.")


@implements(np.einsum)
def einsum(subscripts: Any, *operands: Any, dtype: Any = None, optimize: Any = False) -> Any:
    """`optimize` chooses an order of summation, which is the compiler's to choose in any case."""
    if not isinstance(subscripts, str):
        subscripts, operands = _from_lists(subscripts, *operands)
    given = [type_of(lift(x)).dtype for x in operands]
    if dtype is not None:
        operands = tuple(np.positive(as_array(x), dtype=dtype) for x in operands)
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
    if optimize is not False and optimize is not None:
        _check_partial_sums(factors, given, labels)
    if len(operands) == 1 and len(labels) == len(counts):
        own = factors[0].labels
        return wrap_view(
            operands[0], lambda x: _sum_of_products([_Factor(x, own)], labels), Form.SCALAR
        )
    return wrap(_sum_of_products(factors, labels))


@composite(np.tensordot, np.linalg.tensordot)
def tensordot(a: Arr, b: Arr, axes: Any = 2) -> Any:
    pairs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    first, second = (
        normalize_axis_tuple(own, x.ndim) for own, x in zip(pairs, (a, b), strict=True)
    )
    if [a.shape[axis] for axis in first] != [b.shape[axis] for axis in second]:
        raise ValueError(located("shape-mismatch for sum"))
    left = [*range(a.ndim)]
    right = [
        first[second.index(axis)] if axis in second else a.ndim + axis for axis in range(b.ndim)
    ]
    labels = [label for label in left + right if label not in first]
    return wrap(
        _sum_of_products([_Factor(a.value, left), _Factor(b.value, right)], labels), Form.ARRAY
    )


@composite(np.inner)
def inner(a: Arr, b: Arr) -> Any:
    return dot(a, b) if not (a.ndim and b.ndim) else tensordot(a, b, (-1, -1))[()]


@composite(np.vdot)
def vdot(a: Arr, b: Arr) -> Any:
    return dot(a.ravel().conj(), b.ravel())


@composite(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Arr, x2: Arr, *, axis: int = -1) -> Any:
    x1, x2 = (np.moveaxis(x, axis, -1) for x in (x1, x2))
    return matmul(x1[..., None, :].conj(), x2[..., None])[..., 0, 0][()]


def _at_least(name: str, *ranks: tuple[Any, int]) -> None:
    if any(x.ndim < rank for x, rank in ranks):
        raise ValueError(located(f"{name}: an operand does not have enough dimensions"))


@composite(np.matvec)
def matvec(x1: Arr, x2: Arr) -> Any:
    _at_least("matvec", (x1, 2), (x2, 1))
    return matmul(x1, x2[..., None])[..., 0]


@composite(np.vecmat)
def vecmat(x1: Arr, x2: Arr) -> Any:
    _at_least("vecmat", (x1, 1), (x2, 2))
    return matmul(x1[..., None, :].conj(), x2)[..., 0, :]


@composite(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    arrays = [*map(as_array, arrays)]
    if len(arrays) <= 2:
        if len(arrays) < 2:
            raise ValueError(located("Expecting at least two arrays."))
        return dot(*arrays)
    if any(x.ndim != 2 for x in arrays[1:-1]) or {arrays[0].ndim, arrays[-1].ndim} - {1, 2}:
        raise np.linalg.LinAlgError(located("multi_dot needs matrices, or vectors at the ends"))
    for x, y in itertools.pairwise(arrays):
        _aligned("multi_dot", x.value, y.value, 0)
    if len({x.dtype for x in arrays}) > 1 and sum(not x.type.is_inexact for x in arrays) > 1:
        cause = "with these dtypes, what overflows in multi_dot depends on its order."
        raise unsupported(cause, "Convert the arrays to one dtype, or use `@`.")
    factors = [
        _Factor(x.value, [i, i + 1][i == 0 and x.ndim == 1 :][: x.ndim])
        for i, x in enumerate(arrays)
    ]
    labels = [0] * (arrays[0].ndim - 1) + [len(arrays)] * (arrays[-1].ndim - 1)
    return wrap(_sum_of_products(factors, labels))


@composite(np.kron)
def kron(a: Arr, b: Arr) -> Any:
    rank = max(a.ndim, b.ndim)
    sizes = [*zip(*((1,) * (rank - x.ndim) + x.shape for x in (a, b)), strict=True)]
    left = a.reshape([size for own, _ in sizes for size in (own, 1)])
    right = b.reshape([size for _, own in sizes for size in (1, own)])
    return (left * right).reshape([first * second for first, second in sizes])[()]


@composite(np.cross)
def cross(
    a: Arr, b: Arr, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    _at_least("cross", (a, 1), (b, 1))
    x, y = ([*np.moveaxis(own, along, 0)] for own, along in [(a, axisa), (b, axisb)])
    if not {len(x), len(y)} <= {2, 3}:
        raise ValueError(located("incompatible dimensions for cross product"))
    last = x[0] * y[1] - x[1] * y[0]
    if len(x) == len(y) == 2:
        return last
    x, y = ([*own, np.zeros_like(own[0])] for own in (x, y))
    return np.stack([x[1] * y[2] - x[2] * y[1], x[2] * y[0] - x[0] * y[2], last], axisc)


@composite(np.linalg.cross)
def cross_in_space(x1: Arr, x2: Arr, *, axis: int = -1) -> Any:
    if not (x1.ndim and x2.ndim):
        np.linalg.cross(*(np.ones((3,) * x.ndim) for x in (x1, x2)))  # its error varies by version
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        raise ValueError(located("np.linalg.cross needs vectors of three elements"))
    return cross(x1, x2, axis=axis)
