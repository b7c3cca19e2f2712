"""Write the gradient of a filter as a filter, which has no scatter and no large operand.

    %0 = multiply %g, %kernel          %0 = pad %g
    %1 = overlap_add %0        →       %1 = windows %0
                                       %2 = slice %kernel steps=(-1,-1)
                                       %3 = multiply %1, %2
                                       %4 = sum %3

The same goes for a thin product, and for windows that are only summed. The padding's terms are
masked, since an infinite weight would turn its zeros into NaN. So a large product stays.
"""

from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, dims, rewrite
from nbtrace.ir.dims import Shape
from nbtrace.ops.elementwise import equal, multiply, not_equal, reinterpret, where
from nbtrace.ops.products import arranged, matmul, matmul_labels
from nbtrace.ops.reductions import broadcast_to, spread, sum_, without
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import flipped, pad, sliced
from nbtrace.ops.sources import filled
from nbtrace.ops.windows import overlap_add, windows
from nbtrace.passes.statements import is_whole_product, through_views

# How many times as much arithmetic the padding may cause.
MOST_GROWTH = 3

Rule = Callable[..., list[Array]]


def correlations(graph: Graph) -> Graph:
    return rewrite(graph, _rule) if any(n.op is overlap_add for n in graph.walk()) else graph


def _rule(builder: Builder, node: Node) -> Value | None:
    if node.op is not overlap_add or len(set(node.attrs["axes"])) < len(node.attrs["axes"]):
        return None
    is_float = node.result.type.is_float
    (x,), axes = node.operands, node.attrs["axes"]
    positions = dims.product(x.type.shape[: -len(axes)])
    if not 0 < dims.estimate(node.result.type.size) <= MOST_GROWTH * dims.estimate(positions):
        return None
    symbols = tuple(dims.symbol("i") for _ in x.type.shape)
    source, at = through_views(x, symbols)
    is_whole = len(at) == len(symbols) and {*at} == {*symbols} and source.type.size == x.type.size
    if source.node and source.node.op is matmul and is_whole and is_float:
        operands, order = source.node.operands, [*map(at.index, symbols)]
        rule = None if is_whole_product(source.node) else _of_product(source.node, order, axes)
    else:
        operands = x.node.operands if x.node and x.node.op is multiply and is_float else (x,)
        used = [dims.symbols(*through_views(factor, symbols)[1]) for factor in operands]
        data = _data([*map(dims.variable, symbols)], used, axes)
        rule = None if data is None else lambda *factors: [_correlation(factors, data, axes)]
    return staged_into(builder, rule, operands)[0] if rule else None


def _data(
    labels: Sequence[Hashable], used: Sequence[Collection[Hashable]], axes: Sequence[int]
) -> int | None:
    """The factor that is the same at all offsets, if any other is the same at all positions."""
    positions, offsets = {labels[axis] for axis in axes}, {*labels[-len(axes) :]}
    for number, own in enumerate(used):
        if offsets.isdisjoint(own) and all(map(positions.isdisjoint, without(used, (number,)))):
            return number
    return None


def _of_product(product: Node, order: Sequence[int], axes: Sequence[int]) -> Rule | None:
    """Its factors are spread over all its axes, with the depth just before the offsets."""
    left, right = (operand.type.shape for operand in product.operands)
    *sides, of_result = matmul_labels(left, right, **product.attrs)
    labels, rank = [of_result[axis] for axis in order], len(order) - len(axes)
    depth = [label for label in sides[0] if label not in labels]
    labels[rank:rank] = depth
    sizes = dict(zip(sides[0] + sides[1], left + right, strict=True))
    if (data := _data(labels, sides, axes)) is None:
        return None

    def factor(x: Array, own: Sequence[Hashable]) -> Array:
        missing = tuple(axis for axis, label in enumerate(labels) if label not in own)
        return spread(
            arranged(x, own, without(labels, missing)),
            missing,
            tuple(map(sizes.__getitem__, labels)),
        )

    return lambda *operands: [_correlation([*map(factor, operands, sides)], data, axes, len(depth))]


def _correlation(factors: Sequence[Array], data: int, axes: Sequence[int], depth: int = 0) -> Array:
    """`overlap_add` of the factors' product, which is also summed over its last `depth` axes."""
    shape = shape_of(factors[data])
    rank = len(shape) - len(axes)
    offsets = range(rank, len(shape))
    values = reshaped(_first(factors[data], offsets), shape[:rank])
    summed = tuple(range(rank - depth, len(shape)))
    if len(factors) == 1:
        return sum_(_padded_windows(values, axes, shape[rank:]), axes=summed)
    weights = _first(factors[1 - data], axes)
    for axis in offsets:
        weights = flipped(weights, axis)
    # Each zero among the values becomes -0.0, so only the padding has no bit set.
    zero = filled(type_of(values), -0.0)
    terms = _padded_windows(where(equal(values, zero), zero, values), axes, shape[rank:])
    bits = reinterpret(terms, dtype=np.dtype(f"i{type_of(terms).dtype.itemsize}"))
    products = multiply(terms, broadcast_to(weights, shape_of(terms)))
    is_inside = not_equal(bits, filled(type_of(bits), 0))
    return sum_(where(is_inside, products, filled(type_of(terms), 0)), axes=summed)


def _first(x: Array, axes: Sequence[int]) -> Array:
    for axis in axes:
        x = sliced(x, axis, 0, 1)
    return x


def _padded_windows(x: Array, axes: Sequence[int], sizes: Shape) -> Array:
    margins = [dict(zip(axes, sizes, strict=True)).get(a, 1) - 1 for a in range(len(shape_of(x)))]
    shape = tuple(size + 2 * margin for size, margin in zip(shape_of(x), margins, strict=True))
    padded = pad(x, starts=tuple(margins), steps=(1,) * len(shape), shape=shape)
    return windows(padded, sizes=sizes, axes=tuple(axes))
