"""Add up a gradient's outer products as one matrix product.

    %0 = matmul %u0, %v0 depth=0
    %1 = matmul %u1, %v1 depth=0       →       %0 = matmul (the %u as columns), (the %v as rows)
    %2 = add %0, %1 ...

A matrix gets such a term from each product with a vector, as in an unrolled loop. A user's own sums
keep their order.
"""

import functools

from nbtrace.core.primitive import Array, shape_of
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, dims
from nbtrace.ir.rewriting import live_nodes, map_regions
from nbtrace.ops.elementwise import add
from nbtrace.ops.products import matmul
from nbtrace.ops.shapes import reshaped, transposed
from nbtrace.ops.slicing import concatenate
from nbtrace.passes.simplify import MOST_PARTS
from nbtrace.passes.statements import THINNEST_PRODUCT

# With a shorter side, to stack the vectors takes as long as the sum.
SHORTEST_SIDE = 32


def outer_products(graph: Graph) -> Graph:
    graph = map_regions(graph, outer_products)
    if sum(_is_outer_product(node) for node in graph.nodes) < THINNEST_PRODUCT:
        return graph
    uses, builder, values = graph.use_counts(), Builder(), dict[Value, Value]()
    inner = {x for node in graph.nodes if _is_sum(node) for x in node.operands if uses[x] == 1}
    for node in graph.nodes:
        terms = _terms(node, inner) if _is_sum(node) and node.result not in inner else []
        products = [x.node for x in terms if x in inner and x.node and _is_outer_product(x.node)]
        if len(products) < THINNEST_PRODUCT:
            builder.replay([node], values)
            continue
        builder.location = node.location
        vectors = [values.get(x, x) for product in products for x in product.operands]
        others = [values.get(x, x) for x in terms if x.node not in products]
        (total,) = staged_into(builder, _as_one_product, vectors)
        values[node.result] = functools.reduce(functools.partial(builder.emit, add), others, total)
    outputs = [values.get(x, x) for x in graph.outputs]
    return graph.replace(nodes=live_nodes(builder.nodes, outputs), outputs=outputs)


def _is_sum(node: Node) -> bool:
    return node.op is add and node.location is not None and node.location.is_backward


def _is_outer_product(node: Node) -> bool:
    if node.op is not matmul or any(node.attrs.values()) or not node.result.type.is_float:
        return False
    shapes = [x.type.shape for x in node.operands]
    return all(len(shape) == 1 and dims.estimate(shape[0]) >= SHORTEST_SIDE for shape in shapes)


def _terms(total: Node, inner: set[Value]) -> list[Value]:
    """Of a tree of sums, whose `inner` values nothing else reads."""
    terms, stack = [], [*total.operands]
    while stack:
        if (x := stack.pop()) in inner and x.node and _is_sum(x.node):
            stack += x.node.operands
        else:
            terms.append(x)
    return terms


def _as_one_product(*vectors: Array) -> list[Array]:
    """Each pair is that of one term."""
    left, right = (
        _stacked([reshaped(x, (1, *shape_of(x))) for x in vectors[at::2]]) for at in (0, 1)
    )
    return [matmul(transposed(left, (1, 0)), right, batch=0, depth=1)]


def _stacked(rows: list[Array]) -> Array:
    while len(rows) > 1:
        runs = (rows[at : at + MOST_PARTS] for at in range(0, len(rows), MOST_PARTS))
        rows = [concatenate(*run, axis=0) for run in runs]
    return rows[0]
