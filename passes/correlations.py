"""Write the gradient of a convolution as a convolution, which has no scatter and no large operand.

    %0 = matmul %g, %kernel            %0 = pad %g
    %1 = overlap_add %0        →       %1 = windows %0
                                       %2 = slice %kernel steps=(-1,-1)
                                       %3 = matmul %1, %2

The same goes for windows that are multiplied and summed, or only summed. The padding's zeros are
multiplied too, so an infinite weight makes NaN at the edges of a gradient that is infinite within.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from nbtrace.core.primitive import Array, shape_of
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, dims, rewrite
from nbtrace.ir.dims import Shape
from nbtrace.ops.elementwise import multiply
from nbtrace.ops.products import contract, matmul, matmul_labels
from nbtrace.ops.reductions import broadcast_to, sum_, without
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import flipped, pad, sliced
from nbtrace.ops.windows import overlap_add, windows
from nbtrace.passes.statements import is_whole_product, through_views

# How much more arithmetic the padding may cause. A large product leaves less to gain.
MOST_GROWTH, MOST_GROWTH_OF_PRODUCT = 3, 1.25


def correlations(graph: Graph) -> Graph:
    return rewrite(graph, _rule) if any(n.op is overlap_add for n in graph.walk()) else graph


def _rule(builder: Builder, node: Node) -> Value | None:
    if node.op is not overlap_add or len(set(node.attrs["axes"])) < len(node.attrs["axes"]):
        return None
    (x,), axes = node.operands, node.attrs["axes"]
    symbols = tuple(dims.symbol("i") for _ in x.type.shape)
    source, at = through_views(x, symbols)
    positions = dims.product(x.type.shape[: -len(axes)])
    growth = dims.estimate(node.result.type.size) / max(dims.estimate(positions), 1)
    if source.node and source.node.op is matmul and len(at) == len(symbols) and {*at} == {*symbols}:
        limit = MOST_GROWTH_OF_PRODUCT if is_whole_product(source.node) else MOST_GROWTH
        rule, operands = _of_product(source.node, at, symbols, axes), source.node.operands
    else:
        limit = MOST_GROWTH
        operands = x.node.operands if x.node and x.node.op is multiply else (x,)
        rule = _of_factors(operands, symbols, axes)
    return staged_into(builder, rule, operands)[0] if rule and growth <= limit else None


def _padded_windows(x: Array, axes: Sequence[int], sizes: Shape) -> Array:
    margins = [dict(zip(axes, sizes, strict=True)).get(a, 1) - 1 for a in range(len(shape_of(x)))]
    shape = tuple(size + 2 * margin for size, margin in zip(shape_of(x), margins, strict=True))
    padded = pad(x, starts=tuple(margins), steps=(1,) * len(shape), shape=shape)
    return windows(padded, sizes=sizes, axes=tuple(axes))


def _flipped(x: Array, axes: Sequence[int]) -> Array:
    for axis in axes:
        x = flipped(x, axis)
    return x


def _of_product(product: Node, at: Shape, symbols: Shape, axes: Sequence[int]) -> Any:
    """One operand must have all the windows' positions, and the other all the offsets."""
    shapes = [operand.type.shape for operand in product.operands]
    *sides, of_result = matmul_labels(shapes[0], shapes[1], **product.attrs)
    labels = [of_result[at.index(symbol)] for symbol in symbols]
    positions, offsets = [labels[axis] for axis in axes], labels[-len(axes) :]

    def owner(wanted: Sequence[Hashable]) -> int | None:
        owners = {tuple(label in side for side in sides) for label in wanted}
        return 0 if owners == {(True, False)} else 1 if owners == {(False, True)} else None

    data, kernel = owner(positions), owner(offsets)
    if data is None or kernel is None or data == kernel:
        return None

    def rule(*operands: Array) -> list[Array]:
        own = [sides[kernel].index(label) for label in offsets]
        sizes = tuple(shapes[kernel][axis] for axis in own)
        left = _padded_windows(operands[data], [*map(sides[data].index, positions)], sizes)
        right = _flipped(operands[kernel], own)
        return [contract(left, sides[data] + offsets, right, sides[kernel], labels[: -len(axes)])]

    return rule


def _of_factors(factors: Sequence[Value], symbols: Shape, axes: Sequence[int]) -> Any:
    """One factor must be the same at all offsets, and any other the same at all positions."""
    count, rank = len(axes), len(symbols) - len(axes)
    used = [dims.symbols(*through_views(factor, symbols)[1]) for factor in factors]
    data = next(
        (i for i, own in enumerate(used) if own.isdisjoint(dims.symbols(*symbols[rank:]))), None
    )
    positions = dims.symbols(*(symbols[axis] for axis in axes))
    if data is None or not all(own.isdisjoint(positions) for own in without(used, (data,))):
        return None
    offsets = tuple(range(rank, rank + count))

    def first(x: Array, axes: Sequence[int]) -> Array:
        for axis in axes:
            x = sliced(x, axis, 0, 1)
        return x

    def rule(*operands: Array) -> list[Array]:
        shape = shape_of(operands[data])
        terms = _padded_windows(
            reshaped(first(operands[data], offsets), shape[:rank]), axes, shape[rank:]
        )
        for kernel in without(operands, (data,)):
            terms = multiply(
                terms, broadcast_to(_flipped(first(kernel, axes), offsets), shape_of(terms))
            )
        return [sum_(terms, axes=offsets)]

    return rule
