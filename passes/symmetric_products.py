"""Compute little more than half of `x.T @ x` or `x @ x.T`, and mirror the rest.

%0 = matmul %xt, %x      →      for each strip of rows:
                                  %0 = matmul (its rows of %xt), (%x from the diagonal on)
                                  store %0 there, and its transpose below the diagonal
"""

import functools

from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, dims, rewrite
from nbtrace.ops.products import matmul
from nbtrace.ops.shapes import transpose, transposed
from nbtrace.ops.slicing import sliced, update
from nbtrace.ops.sources import filled

# Strips are multiples of this, which whole tiles fill. Each takes time to compile.
UNIT, MOST_STRIPS = 66, 8

# With less depth or fewer terms, mirroring and compiling cost what the arithmetic saves.
LEAST_DEPTH, FEWEST_TERMS = 256, 1 << 25


def symmetric_products(graph: Graph) -> Graph:
    return rewrite(graph, _rule) if any(node.op is matmul for node in graph.walk()) else graph


def _rule(builder: Builder, node: Node) -> Value | None:
    if node.op is not matmul or dict(node.attrs) != {"batch": 0, "depth": 1}:
        return None
    left, right = node.operands
    pairs = (left, right), (right, left)
    if not any(x.node and x.node.op is transpose and x.node.operands[0] is y for x, y in pairs):
        return None
    size, depth, *others = left.type.shape
    if others or not isinstance(size, int) or size < 2 * UNIT or not left.type.is_float:
        return None
    if dims.estimate(depth) < max(LEAST_DEPTH, FEWEST_TERMS // size**2):
        return None
    return staged_into(builder, functools.partial(_in_strips, size), node.operands)[0]


def _in_strips(size: int, left: Array, right: Array) -> list[Array]:
    result = filled(type_of(left).with_shape((size, size)), 0)
    height = -(-size // (MOST_STRIPS * UNIT)) * UNIT
    for start in range(0, size, height):
        rows = sliced(left, 0, start, min(height, size - start))
        strip = matmul(rows, sliced(right, 1, start, size - start), batch=0, depth=1)
        result = update(result, strip, starts=(start, start), steps=(1, 1))
        if rest := shape_of(strip)[1] - shape_of(strip)[0]:
            below = transposed(sliced(strip, 1, height, rest), (1, 0))
            result = update(result, below, starts=(start + height, start), steps=(1, 1))
    return [result]
