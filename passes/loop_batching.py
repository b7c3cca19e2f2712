"""Move out of a loop the work that no step needs from another, and do it for all steps at once.

    scan %h, %xs, %w {                 %0 = matmul %xs, %w
      %0 = matmul %x, %w       →       scan %h, %0 {
      %1 = add %h, %0                    %1 = add %h, %x0
    }                                  }

What depends only on the slices goes before the loop. What only feeds a stacked result or a running
total goes after it. That pays for products, which grow large enough to be efficient, and for
costly functions of a few elements, which then fill vectors. All else is better off in the cache.
"""

from collections.abc import Callable, Sequence
from typing import Any

from nbtrace.control.all_steps import can_batch, for_all_steps, of_own_sizes, reads_index
from nbtrace.control.scan import scan, split
from nbtrace.core.errors import attributed_to
from nbtrace.core.primitive import Array, bind, primitive_of
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, dims
from nbtrace.ir.dims import Expr
from nbtrace.ir.graph import Attrs
from nbtrace.ir.rewriting import map_regions, needed_nodes, outline, rewrite_level
from nbtrace.ops.elementwise import add
from nbtrace.ops.elementwise_base import Elementwise
from nbtrace.ops.products import each_product, matmul
from nbtrace.ops.reductions import sum_
from nbtrace.ops.shapes import barrier, reshape, transpose
from nbtrace.ops.slicing import slice_
from nbtrace.passes.common_subexpressions import common_subexpressions
from nbtrace.passes.dead_data import dead_data
from nbtrace.passes.simplify import simplify
from nbtrace.passes.statements import THINNEST_PRODUCT, is_free

# Work on no more than this is too small for one step to keep the vector units busy.
FEW_BYTES = 1024

# The most memory that the new stacks of one loop may take.
MOST_STACKED_BYTES = 64 * 1024 * 1024


def loop_batching(graph: Graph) -> Graph:
    if not any(node.op is scan for node in graph.walk()):
        return graph
    graph = map_regions(graph, lambda body: loop_batching(body).replace(inputs=body.inputs))
    graph = _each_loop(dead_data(_each_loop(graph, _hoist)), _sink)
    return dead_data(common_subexpressions(simplify(graph)))


def _each_loop(graph: Graph, move: Callable[..., Sequence[Value] | None]) -> Graph:
    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        own = Builder()  # so that the rule is not offered its own loop
        own.location = node.location
        results = move(own, node, **node.attrs) if _may_grow(node) else None
        builder.nodes += own.nodes
        return results

    return rewrite_level(graph, rule)


def _may_grow(node: Node) -> bool:
    """An inner loop or a barrier may be there to save memory, by computing things again."""
    if node.op is not scan or of_own_sizes(node.attrs["body"]):
        return False
    return not any(n.op in (scan, barrier) for n in node.attrs["body"].nodes)


def _gains(node: Node) -> bool:
    if node.op is matmul:
        sizes = (dims.estimate(value.type.size) for value in (*node.operands, node.result))
        return node.result.type.is_float and min(sizes) >= THINNEST_PRODUCT
    is_costly = isinstance(node.op, Elementwise) and not node.op.is_cheap
    return is_costly and dims.estimate(node.result.type.nbytes) <= FEW_BYTES


def _fits(values: Sequence[Value], length: dims.Dim) -> bool:
    return sum(dims.estimate(value.type.nbytes * length) for value in values) <= MOST_STACKED_BYTES


def _dependents(body: Graph, roots: Sequence[Value], index: Expr | None = None) -> set[Value]:
    """The values that may differ from step to step if these do."""
    found = set(roots)
    for node in body.nodes:
        if node.has_effect or not found.isdisjoint(node.operands) or reads_index(node, index):
            found.update(node.results)
    return found


class _AllSteps:
    """Binds a body's values for all steps at once, from those that are `known`."""

    def __init__(
        self, body: Graph, varying: set[Value], known: dict[Value, Array], loop: Attrs
    ) -> None:
        self._nodes, self._varying, self._known = body.nodes, varying, known
        self._steps = loop.get("index"), loop["length"]

    def stacked(self, value: Value) -> Array:
        for node in needed_nodes(self._nodes, [value], self._known):
            operands = [self._known[operand] for operand in node.operands]
            flags = [operand in self._varying for operand in node.operands]
            results, _ = for_all_steps(node, operands, flags, *self._steps)
            self._known.update(zip(node.results, results, strict=True))
        return self._known[value]

    def total(self, value: Value) -> Array:
        """The sum over the steps, which a product takes as further depth."""
        node = value.node
        if node and value not in self._known and self._varying.issuperset(node.operands):
            with attributed_to(node.location):
                if node.op is matmul:
                    operands = map(self.stacked, node.operands)
                    return each_product([True, True], *operands, summed=True, **node.attrs)
                if node.op in (transpose, reshape):
                    return bind(primitive_of(node.op), [self.total(*node.operands)], node.attrs)[0]
        return sum_(self.stacked(value), axes=(0,))


def _hoist(
    builder: Builder, node: Node, *, body: Graph, carries: int, slices: int, **loop: Any
) -> Sequence[Value] | None:
    old, rows, fixed = split(body.inputs, carries, slices)
    varying = _dependents(body, old + rows, index := loop.get("index"))
    stuck = [v for n in body.nodes if not can_batch(n, index) for v in n.results if v in varying]
    ahead = varying - _dependents(body, old + stuck)
    moved = [n.result for n in body.nodes if ahead.issuperset(n.results) and len(n.results) == 1]
    moved = [value for value in moved if value.node and _gains(value.node)]
    if not moved or not _fits(moved, loop["length"]):
        return None

    def before(*values: Array) -> list[Array]:
        steps = _AllSteps(body, varying, dict(zip(rows + fixed, values, strict=True)), loop)
        return [steps.stacked(value) for value in moved]

    initial, arrays, constants = split(node.operands, carries, slices)
    stacks = staged_into(builder, before, arrays + constants)
    staying = [inner for inner in body.nodes if set(moved).isdisjoint(inner.results)]
    rest = outline(body.name, [*old, *rows, *moved, *fixed], staying, body.outputs)
    attrs = {"body": rest, "carries": carries, "slices": slices + len(moved), **loop}
    return builder.emit_all(scan, [*initial, *arrays, *stacks, *constants], attrs)


def _sink(
    builder: Builder, node: Node, *, body: Graph, carries: int, slices: int, **loop: Any
) -> Sequence[Value] | None:
    old, rows, fixed = split(body.inputs, carries, slices)
    varying = _dependents(body, old + rows, index := loop.get("index"))
    terms = _running_totals(body, carries)
    ends = {position: value for position, value in enumerate(body.outputs) if position >= carries}
    ends |= terms
    # What the true carries need stays, and so does what leads to a node that cannot be batched.
    pinned = [value for i, value in enumerate(body.outputs) if i not in ends]
    pinned += [v for n in body.nodes if not can_batch(n, index) for v in n.results if v in varying]
    free = set(body.nodes) - set(needed_nodes(body.nodes, pinned))
    seeds = [n.result for n in free if n.results and n.results[0] in varying and _gains(n)]
    leaving = _dependents(body.replace(nodes=[n for n in body.nodes if n in free]), seeds)
    ends = {position: value for position, value in ends.items() if value in leaving}
    if not ends:
        return None
    saved = _frontier(body, [*ends.values()], leaving, varying - {*rows}, index)
    linear = {_under_views(terms[position]) for position in ends if position in terms}
    products = [v for v in leaving - linear if v.node and v.node.op is matmul]
    is_ragged = index is not None and index.symbols & dims.symbols(*(x.type.size for x in saved))
    if is_ragged or not _fits(saved + products, loop["length"]):
        return None

    # The totals that leave stay as carries which nothing reads, for `dead_data` to remove.
    attrs = {"carries": carries, "slices": slices, **loop}
    longer = body.replace(outputs=[*body.outputs, *saved])
    results, stacks = split(
        builder.emit_all(scan, node.operands, {"body": longer, **attrs}), len(body.outputs)
    )

    def after(*values: Array) -> list[Array]:
        initial, rest = split(values, carries)
        steps = _AllSteps(body, varying, dict(zip(rows + fixed + saved, rest, strict=True)), loop)
        return [
            add(initial[i], steps.total(value)) if i in terms else steps.stacked(value)
            for i, value in ends.items()
        ]

    for position, value in zip(
        ends, staged_into(builder, after, [*node.operands, *stacks]), strict=True
    ):
        results[position] = value
    return results


def _running_totals(body: Graph, carries: int) -> dict[int, Value]:
    """For each carry that is only ever added to, the term of one step."""
    uses, terms = body.use_counts(), {}
    for position, (old, new) in enumerate(zip(body.inputs[:carries], body.outputs, strict=False)):
        is_sum = new.node and new.node.op is add and old in new.node.operands
        if new.node and is_sum and uses[old] == uses[new] == 1:
            terms[position] = new.node.operands[new.node.operands[0] is old]
    return terms


def _frontier(
    body: Graph, ends: Sequence[Value], leaving: set[Value], inside: set[Value], index: Expr | None
) -> list[Value]:
    """The values from `inside` the loop that it must stack. A view is taken again outside."""
    wanted, found = set(ends), []
    for node in reversed(body.nodes):
        for value in (result for result in node.results if result in wanted and result in inside):
            # But a few elements of an array that changes are stacked, and not the whole.
            is_part = node.op is slice_ and reads_index(node, index) and node.operands[0] in inside
            if value in leaving or (is_free(node) and can_batch(node, index) and not is_part):
                wanted.update(node.operands)
            else:
                found.append(value)
    return [value for value in body.inputs if value in wanted and value in inside] + found[::-1]


def _under_views(value: Value) -> Value:
    while value.node and value.node.op in (transpose, reshape):
        (value,) = value.node.operands
    return value
