"""Add up a gradient's products as one matrix product.

    %0 = matmul %u0, %v0 depth=0
    %1 = matmul %u1, %v1 depth=0       →       %0 = matmul (the %u as columns), (the %v as rows)
    %2 = add %0, %1 ...

A matrix gets such a term from each product with a vector, as in an unrolled loop. And products
with a factor in common, as in the gradient of `x.T @ x`, add their other factors first. A user's
own sums keep their order.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nbtrace.core.primitive import Array, shape_of
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, dims
from nbtrace.ir.rewriting import live_nodes, map_regions, with_replaced
from nbtrace.ops.elementwise import add
from nbtrace.ops.products import matmul
from nbtrace.ops.shapes import reshaped, transpose, transposed
from nbtrace.ops.slicing import concatenate
from nbtrace.passes.cotangent_sums import is_cotangent_sum, terms_of
from nbtrace.passes.simplify import simplify
from nbtrace.passes.statements import THINNEST_PRODUCT, is_whole_product

# With a shorter side, to stack the vectors takes as long as the sum.
SHORTEST_SIDE = 32


class _Merger(NamedTuple):
    """`merge(*operands)` gives the sum of some `terms`."""

    terms: list[Value]
    merge: Callable[..., list[Array]]
    operands: list[Value]


class _Factor(NamedTuple):
    matrix: Value
    is_transposed: bool


def product_sums(graph: Graph) -> Graph:
    graph = map_regions(graph, product_sums)
    if sum(node.op is matmul for node in graph.nodes) < 2:
        return graph
    uses, sums = graph.use_counts(), [node for node in graph.nodes if is_cotangent_sum(node)]
    inner = {x for node in sums for x in node.operands if uses[x] == 1}
    inner |= {y for x in inner for y in _turned(x)[:1] if uses[y] == 1}
    terms = {
        node: terms_of(node.result, inner.__contains__) for node in sums if node.result not in inner
    }
    own = {node: [x for x in terms[node] if {x, _turned(x).matrix} <= inner] for node in terms}
    mergers = {node: found for node in own if (found := [*_outer(own[node]), *_shared(own[node])])}

    def merged(builder: Builder, node: Node, new: Callable[[Value], Value]) -> Value:
        done = {x for merger in mergers[node] for x in merger.terms}
        parts = [staged_into(builder, x.merge, [*map(new, x.operands)])[0] for x in mergers[node]]
        parts += [new(x) for x in terms[node] if x not in done]
        return functools.reduce(functools.partial(builder.emit, add), parts)

    if not mergers:
        return graph
    graph = simplify(with_replaced(graph, mergers, merged))
    return graph.replace(nodes=live_nodes(graph.nodes, graph.outputs))


def _outer(terms: Sequence[Value]) -> Iterator[_Merger]:
    products = [x.node for x in terms if x.node and _is_outer_product(x.node)]
    if len(products) >= THINNEST_PRODUCT:
        vectors = [x for product in products for x in product.operands]
        yield _Merger([x.result for x in products], _as_one_product, vectors)


def _is_outer_product(node: Node) -> bool:
    if node.op is not matmul or any(node.attrs.values()) or not node.result.type.is_float:
        return False
    shapes = [x.type.shape for x in node.operands]
    return all(len(shape) == 1 and dims.estimate(shape[0]) >= SHORTEST_SIDE for shape in shapes)


def _as_one_product(*vectors: Array) -> list[Array]:
    """Each pair is that of one term."""
    left, right = (
        concatenate(*(reshaped(x, (1, *shape_of(x))) for x in vectors[at::2]), axis=0)
        for at in (0, 1)
    )
    return [matmul(transposed(left, (1, 0)), right, batch=0, depth=1)]


def _turned(x: Value, is_transposed: bool = False) -> _Factor:
    """A matrix, or its transpose, as what lies under the transposes."""
    while x.node and x.node.op is transpose and x.node.attrs["axes"] == (1, 0):
        x, is_transposed = x.node.operands[0], not is_transposed
    return _Factor(x, is_transposed)


def _factors(term: Value) -> list[_Factor]:
    """Of a product of two matrices, or of its transpose. Else none."""
    result, is_transposed = _turned(term)
    if not (node := result.node) or not is_whole_product(node):
        return []
    ranks = [len(x.type.shape) for x in node.operands]
    if (node.attrs["batch"], node.attrs["depth"], *ranks) != (0, 1, 2, 2):
        return []
    return [_turned(x, is_transposed) for x in node.operands[:: -1 if is_transposed else 1]]


def _shared(terms: Sequence[Value]) -> Iterator[_Merger]:
    waiting = {x: factors for x in terms if (factors := _factors(x))}
    for side in (0, 1):
        by_factor: dict[_Factor, list[Value]] = defaultdict(list)
        for term, factors in waiting.items():
            by_factor[factors[side]].append(term)
        for common, own in by_factor.items():
            if len(own) > 1:
                factors = [common, *(waiting.pop(x)[1 - side] for x in own)]
                merge = functools.partial(_factored, side, [x.is_transposed for x in factors])
                yield _Merger(own, merge, [x.matrix for x in factors])


def _factored(side: int, are_transposed: Sequence[bool], *matrices: Array) -> list[Array]:
    """The first matrix is the common factor, on that `side`."""
    pairs = zip(matrices, are_transposed, strict=True)
    common, *others = (transposed(x, (1, 0)) if turns else x for x, turns in pairs)
    factors = common, functools.reduce(add, others)
    return [matmul(*factors[:: -1 if side else 1], batch=0, depth=1)]
