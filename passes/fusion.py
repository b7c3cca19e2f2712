"""Fuse the ops that can share an outer loop into one kernel.

    %0 = exp %x                        %0 = fused %x {
    %1 = sum %0 axes=(1)                 %1 = exp %x
    %2 = broadcast %1          →         ...
    %3 = divide %0, %2                 }

A kernel is one sweep: for each row, its inner loops run in turn, and what only the kernel reads
never reaches main memory. Where a large value would still pass from one kernel to another, the
reader computes it again if that costs less.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from nbtrace.ir import Builder, Graph, Node, Value
from nbtrace.ir.rewriting import map_regions, needed_nodes
from nbtrace.ir.sizes import size_dependences
from nbtrace.ops.elementwise_base import Elementwise
from nbtrace.ops.fused import fused, on_demand
from nbtrace.ops.indexing import is_in_place
from nbtrace.passes.donation import late_nodes, may_fail
from nbtrace.passes.grouping import Item, group, node_of
from nbtrace.passes.ownership import overwritten
from nbtrace.passes.recomputation import MOST_RECOMPUTED, Recomputation
from nbtrace.passes.statements import Statement, is_free, is_opaque, is_stored
from nbtrace.passes.target import Target


def fusion(graph: Graph, target: Target) -> Graph:
    return _fused(graph, target, is_outermost=True)


def _fused(graph: Graph, target: Target, is_outermost: bool = False) -> Graph:
    graph = map_regions(graph, lambda body: _fused(body, target))
    items: list[Item] = [
        node if is_opaque(node) else Statement(node, target)
        for node in graph.nodes
        if not is_free(node)
    ]
    order = {node: position for position, node in enumerate(graph.nodes)}
    orders = [*_after_sizes(graph), *(_after_failures(graph) if is_outermost else ())]
    groups = group(items, 0, target.most_fused - MOST_RECOMPUTED, orders)
    recomputation = Recomputation(items, {*graph.inputs, *graph.outputs}, target)
    repeated = [recomputation.choose(members) for members in groups]

    # From the last group to the first, so that each knows which of its results are still read.
    wanted = set(graph.outputs)
    kernels = []
    for members, again in zip(groups[::-1], repeated[::-1], strict=True):
        own = [node_of(member) for member in members]
        outputs = [v for node in own for v in node.results if v in wanted]
        nodes = sorted(_with_views([*own, *again]), key=order.__getitem__)
        is_lone_write = len(own) == 1 and is_in_place(own[0]) and not again
        is_kernel = isinstance(members[0], Statement) and not is_lone_write
        effects = [v for node in own if node.has_effect for v in node.results]
        nodes = needed_nodes(nodes, outputs + effects) if is_kernel else nodes
        made = {result for node in nodes for result in node.results}
        inputs = list(dict.fromkeys(v for node in nodes for v in node.operands if v not in made))
        wanted.update(inputs)
        kernels.append((is_kernel, Graph(name_after(nodes), inputs, nodes, outputs), again))

    builder = Builder()
    values = {value: value for value in graph.inputs}
    for is_kernel, kernel, again in reversed(kernels):
        operands = [values[value] for value in kernel.inputs]
        if is_kernel and kernel.nodes:
            builder.location = kernel.nodes[-1].location
            attrs = {"body": _body(kernel, again), **_in_place(kernel)}
            results = builder.emit_all(fused, operands, attrs)
        else:
            results = builder.inline(kernel, operands)
        values.update(zip(kernel.outputs, results, strict=True))
    return graph.replace(nodes=builder.nodes, outputs=[values[v] for v in graph.outputs])


def _after_sizes(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """A view costs nothing where it stands, so its readers wait for its sizes in its place."""
    awaited: dict[Node | None, set[Node]] = defaultdict(set)
    for declaring, node in size_dependences(graph.nodes):
        awaited[node].add(declaring)
    for node in graph.nodes if awaited else ():
        awaited[node].update(*(awaited[x.node] for x in node.operands if not is_stored(x)))
        yield from () if is_free(node) else ((declaring, node) for declaring in awaited[node])


def _after_failures(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """The writes to arguments stay behind all that can fail. The first stands for them all."""
    if not (late := late_nodes(graph, set(graph.inputs))):
        return
    order = {node: position for position, node in enumerate(graph.nodes)}
    writes = [node for node in late if overwritten(node)]
    if failing := [*filter(may_fail, graph.nodes[: order[writes[0]]])]:
        first, *others = (node for node in late if order[node] > order[failing[-1]])
        yield from ((node, first) for node in failing)
        yield from ((first, node) for node in others)


def _in_place(kernel: Graph) -> dict[str, object]:
    writes = (node for node in kernel.nodes if is_in_place(node))
    pairs = [(kernel.inputs.index(x.operands[0]), kernel.outputs.index(x.result)) for x in writes]
    return {"in_place": tuple(pairs)} if pairs else {}


def _body(kernel: Graph, is_on_demand: Mapping[Node, bool]) -> Graph:
    """A closed copy, with the marks."""
    values = {value: Value(value.type, name=value.name) for value in kernel.inputs}
    inputs, builder = list(values.values()), Builder()
    for node in kernel.nodes:
        builder.location = node.location
        result = builder.emit(node.op, *(values[v] for v in node.operands), **node.attrs)
        values[node.result] = builder.emit(on_demand, result) if is_on_demand.get(node) else result
    return Graph(kernel.name, inputs, builder.nodes, [values[v] for v in kernel.outputs])


def name_after(nodes: Iterable[Node]) -> str:
    """After the ops that say the most."""
    working = [node.op for node in nodes if not is_free(node)]
    telling = [op for op in working if not (isinstance(op, Elementwise) and op.is_cheap)]
    return "_".join(list(dict.fromkeys(op.name for op in telling or working))[:3])


def _with_views(nodes: Iterable[Node]) -> set[Node]:
    found = set(nodes)
    stack = list(found)
    while stack:
        for operand in stack.pop().operands:
            if operand.node and is_free(operand.node) and operand.node not in found:
                found.add(operand.node)
                stack.append(operand.node)
    return found
