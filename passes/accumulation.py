"""Add an indexing gradient straight into its running total, through loops and branches too.

    %0 = full 0.0
    %1 = scatter_add %0, %dy, %i       →       %2 = scatter_add %total, %dy, %i
    %2 = add %total, %1

A loop that sums such terms from zero starts from the total instead, and a branch that gives one
adds it itself. Reading one element then costs the backward a constant, however large the array is.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from nbtrace.control.cond import cond
from nbtrace.control.footprints import is_large, is_small
from nbtrace.control.repeat import LOOPS, sized
from nbtrace.ir import Builder, Graph, Node, Value, bounds, dims, literal
from nbtrace.ir.rewriting import map_regions, rewrite_level
from nbtrace.ops.elementwise import add
from nbtrace.ops.indexing import scatter_add
from nbtrace.ops.slicing import pad, pad_place, slice_, update
from nbtrace.passes.cotangent_sums import is_cotangent_sum, terms_of
from nbtrace.passes.dead_data import prune

# A smaller array is as quickly added whole, which fuses.
FEWEST_PLACES = 32

# A term that several totals share is added to each anew, if it has at most so many levels of sums.
DEEPEST_SHARED = 4


def accumulation(graph: Graph) -> Graph:
    if not any(node.op in (scatter_add, pad) for node in graph.walk()):
        return graph
    everything = [True] * len(graph.outputs)
    return prune(_from_outside_in(prune(graph, everything)[0]), everything)[0]


def _from_outside_in(graph: Graph) -> Graph:
    return map_regions(rewrite_level(_Sums(graph).rewritten(), _zeros_inside), _from_outside_in)


def _zeros_inside(builder: Builder, node: Node) -> Sequence[Value] | None:
    """A branch makes its own arrays of zeros, so that it need not add them."""
    operands = enumerate(node.operands[1:] if node.op is cond else ())
    zeros = {at: x.node for at, x in operands if x.node and literal(x) == 0 and is_large(x)}
    if not zeros:
        return None

    def with_zeros(region: Graph) -> Graph:
        own, values = Builder(), dict[Value, Value]()
        for at, made in zeros.items():
            own.location = made.location
            values[region.inputs[at]] = own.emit(made.op, **made.attrs)
        own.replay(region.nodes, values)
        return region.replace(nodes=own.nodes, outputs=[values.get(x, x) for x in region.outputs])

    attrs = {k: with_zeros(v) if isinstance(v, Graph) else v for k, v in node.attrs.items()}
    builder.nodes.append(Node(cond, node.operands, attrs, node.location))
    return builder.nodes[-1].results


def _is_repeatable(value: Value, depth: int = DEEPEST_SHARED) -> bool:
    """`a[i] + b[i]` sends one and the same pad to both arrays."""
    if (node := value.node) and node.op is add:
        return depth > 0 and all(_is_repeatable(x, depth - 1) for x in node.operands)
    if node and node.op is pad:
        return bool(bounds.unknowns(*node.attrs["starts"]))
    return bool(node and node.op is scatter_add and literal(node.operands[0]) == 0)


class _Sums:
    """The trees of additions in a graph, each known by its last result."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._uses = graph, graph.use_counts()

    def _may_move(self, value: Value) -> bool:
        return self._uses[value] == 1 or _is_repeatable(value)

    def terms(self, root: Value) -> list[Value]:
        return terms_of(root, self._may_move)

    def is_sparse(self, value: Value) -> bool:
        node = value.node
        if literal(value) == 0:
            return True
        if node is None or not self._may_move(value):
            return False
        if is_cotangent_sum(node):
            return all(map(self.is_sparse, self.terms(value)))
        if node.op in (scatter_add, pad):
            # With more updates, many to one place would each be rounded against the total.
            places, part = dims.estimate(value.type.size), node.operands[node.op is scatter_add]
            is_few = is_small(part, value) and places >= FEWEST_PLACES
            # A sweep would have to test each element's place between the steps.
            is_few |= node.op is pad and abs(node.attrs["steps"][-1]) > 1 and is_large(value)
            is_few |= node.op is pad and bool(
                bounds.unknowns(*node.attrs["starts"], part.type.size)
            )
            return is_few and (node.op is pad or literal(node.operands[0]) == 0)
        at = node.results.index(value)
        if node.op in (cond, sized):
            return all(_Sums(region).is_sparse(region.outputs[at]) for region in node.regions)
        if node.op not in LOOPS or at >= node.attrs["carries"] or literal(node.operands[at]) != 0:
            return False
        body = node.attrs["body"]
        inner, old, new = _Sums(body), body.inputs[at], body.outputs[at]
        others = [term for term in inner.terms(new) if term is not old]
        is_sum = inner._uses[old] == inner._uses[new] == 1 and old in inner.terms(new)
        return is_sum and all(map(inner.is_sparse, others))

    def _chosen(self) -> dict[Value, list[Value]]:
        """The sums that have a sparse term. A few pads alone stay as they are, and fuse."""
        adds = [node for node in self._graph.nodes if is_cotangent_sum(node)]
        inner = {x for node in adds for x in node.operands if self._uses[x] == 1}
        sums = {n.result: self.terms(n.result) for n in adds if n.result not in inner}
        return {
            root: terms
            for root, terms in sums.items()
            if dims.estimate(root.type.size) >= FEWEST_PLACES
            and any(map(self.is_sparse, terms))
            and not all(term.node and term.node.op is pad for term in terms)
        }

    def rewritten(self) -> Graph:
        """Each term joins its total where it is made, except that scatters and pads come last."""
        sums, builder = self._chosen(), Builder()
        if not sums:
            return self._graph
        values: dict[Value, Value] = {}
        totals: dict[Value, Value] = {}
        awaited, last = defaultdict(list), defaultdict(list)
        for root, terms in sums.items():
            for term in terms:
                if term.node and not term.node.regions and self.is_sparse(term):
                    last[root].append(term)
                else:
                    awaited[term].append(root)

        def join(term: Value) -> None:
            new = values.get(term, term)
            for root in awaited[term]:
                totals[root] = builder.emit(add, totals[root], new) if root in totals else new

        for value in self._graph.inputs:
            join(value)
        for node in self._graph.nodes:
            builder.location = node.location
            sparse = (x for x in node.results if awaited[x] and self.is_sparse(x))
            started = {awaited[x][0]: x for x in sparse if awaited[x][0] in totals}
            if started:
                starts = {node.results.index(x): totals.pop(root) for root, x in started.items()}
                operands = [values.get(x, x) for x in node.operands]
                results = _started_from(builder, node, operands, starts)
                values.update(zip(node.results, results, strict=True))
            elif node.op is add and node.result in sums:
                total = totals.get(node.result) or values[last[node.result].pop()]
                terms = _by_place(builder, [values[term] for term in last[node.result]])
                for term in sorted(terms, key=lambda x: not _refills(total, x)):
                    total = _added(builder, total, term)
                values[node.result] = total
            else:
                builder.replay([node], values)
            for result in node.results:
                join(result)
        outputs = [values.get(value, value) for value in self._graph.outputs]
        return self._graph.replace(nodes=builder.nodes, outputs=outputs)


def _by_place(builder: Builder, terms: Sequence[Value]) -> list[Value]:
    """With one pad for those at the same place. Of several writes, one could need a copy."""
    found: dict[Hashable, Value] = {}
    for position, term in enumerate(terms):
        node: Any = term.node
        key = pad_place(node) if node.op is pad else position
        if earlier := key in found and found[key].node:
            term = builder.emit(
                pad, builder.emit(add, *earlier.operands, *node.operands), **node.attrs
            )
        found[key] = term
    return [*found.values()]


def _refills(total: Value, term: Value) -> bool:
    """The gradient of `a[i] += x` clears that part, and then adds to the same part."""
    cleared, node = total.node, term.node
    if not (cleared and node and cleared.op is update and node.op is pad):
        return False
    zeros, is_there = cleared.operands[1], cleared.attrs.items() <= node.attrs.items()
    return is_there and literal(zeros) == 0 and zeros.type == node.operands[0].type


def _added(builder: Builder, total: Value, term: Value) -> Value:
    node = term.node
    assert node
    if node.op is scatter_add:
        return builder.emit(scatter_add, total, *node.operands[1:])
    if node.op is not pad:
        return total
    (part,), place = node.operands, {key: node.attrs[key] for key in ("starts", "steps")}
    if total.node and _refills(total, term):
        base, read = total.node.operands[0], part.node
        is_unchanged = read and read.op is slice_ and read.operands[0] is base
        if read and is_unchanged and all(read.attrs[key] == place[key] for key in place):
            return base
        return builder.emit(update, base, part, **place)
    old = builder.emit(slice_, total, **place, shape=part.type.shape)
    return builder.emit(update, total, builder.emit(add, old, part), **place)


def _started_from(
    builder: Builder, node: Node, operands: list[Value], totals: dict[int, Value]
) -> Sequence[Value]:
    """A loop or a branch with totals added to some of its results."""
    if node.op in LOOPS:
        return builder.emit_all(node.op, [totals.get(*x) for x in enumerate(operands)], node.attrs)

    def adding(region: Graph) -> Graph:
        own, inputs = Builder(), {at: Value(total.type) for at, total in totals.items()}
        own.location = node.location
        outputs = [
            own.emit(add, inputs[at], output) if at in inputs else output
            for at, output in enumerate(region.outputs)
        ]
        nodes = [*region.nodes, *own.nodes]
        return Graph(region.name, [*region.inputs, *inputs.values()], nodes, outputs)

    attrs = {k: adding(v) if isinstance(v, Graph) else v for k, v in node.attrs.items()}
    return builder.emit_all(node.op, [*operands, *totals.values()], attrs)
