"""Fuse the ops that can share an outer loop into one kernel.

    %0 = exp %x                        %0 = fused %x {
    %1 = sum %0 axes=(1)                 %1 = exp %x
    %2 = broadcast %1          →         ...
    %3 = divide %0, %2                 }

A kernel is one sweep: for each row, its inner loops run in turn, and what only the kernel reads
never reaches main memory. Where a large value would still pass from one kernel to another, the
reader computes it again if that takes only cheap ops and no more reading.
"""

from collections.abc import Iterable

from nbtrace.ir import Builder, Graph, Node, Value, dims
from nbtrace.ir.loops import SEQUENTIAL
from nbtrace.ir.rewriting import map_regions, needed_nodes, outline
from nbtrace.ops.elementwise import Elementwise
from nbtrace.ops.fused import fused
from nbtrace.passes.grouping import Item, group, node_of, stored_reads
from nbtrace.passes.statements import (
    Statement,
    is_free,
    is_in_place,
    is_opaque,
    is_stored,
    source_of,
)
from nbtrace.passes.target import Target

# The most ops that are repeated to save storing one value.
MOST_RECOMPUTED = 12

# An array this many times smaller than another is as good as free to read in its place.
MUCH_SMALLER = 8


def fusion(graph: Graph, target: Target) -> Graph:
    graph = map_regions(graph, lambda body: fusion(body, target))
    items: list[Item] = [
        node if is_opaque(node) else Statement(node, target)
        for node in graph.nodes
        if not is_free(node)
    ]
    order = {node: position for position, node in enumerate(graph.nodes)}
    stored = {*graph.inputs, *graph.outputs}
    stored.update(v for item in items if isinstance(item, Node) for v in item.results)
    groups = group(items, 0, target)
    repeated = [_recomputed(members, stored, order, target) for members in groups]

    # From the last group to the first, so that each knows which of its results are still read.
    wanted = set(graph.outputs)
    kernels = []
    for members, again in zip(groups[::-1], repeated[::-1], strict=True):
        own = [node_of(member) for member in members]
        outputs = [v for node in own for v in node.results if v in wanted or node.has_effect]
        nodes = sorted(_with_views([*own, *again]), key=order.__getitem__)
        is_kernel = isinstance(members[0], Statement) and not is_in_place(own[0])
        nodes = needed_nodes(nodes, outputs) if is_kernel else nodes
        made = {result for node in nodes for result in node.results}
        inputs = list(dict.fromkeys(v for node in nodes for v in node.operands if v not in made))
        wanted.update(inputs)
        kernels.append((is_kernel, Graph(_name(nodes), inputs, nodes, outputs)))

    builder = Builder()
    values = {value: value for value in graph.inputs}
    for is_kernel, kernel in reversed(kernels):
        operands = [values[value] for value in kernel.inputs]
        if is_kernel and kernel.nodes:
            builder.location = kernel.nodes[-1].location
            body = outline(kernel.name, kernel.inputs, kernel.nodes, kernel.outputs)
            results = builder.emit_all(fused, operands, {"body": body})
        else:
            results = builder.inline(kernel, operands)
        values.update(zip(kernel.outputs, results, strict=True))
    return graph.replace(nodes=builder.nodes, outputs=[values[v] for v in graph.outputs])


def _name(nodes: Iterable[Node]) -> str:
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


def _recomputed(
    members: list[Item], stored: set[Value], order: dict[Node, int], target: Target
) -> list[Node]:
    """Earlier nodes that a group repeats. What it reads in the end is added to `stored`."""
    own = {result for member in members for result in node_of(member).results}
    reads = dict.fromkeys(v for member in members for v in stored_reads(member) if v not in own)
    at_hand: set[Value] = set()
    repeated: list[Node] = []
    for value in sorted(filter(is_stored, reads), key=lambda v: order[v.node] if v.node else -1):
        is_large = dims.estimate(value.type.nbytes) > target.cache_bytes
        plan = _plan(value, at_hand, stored) if is_large else None
        if plan and _fits_in(members, value, target):
            nodes, leaves = plan
            repeated += nodes
        else:
            leaves = {value}
        stored |= leaves - at_hand
        at_hand |= {value, *leaves}
    return repeated


def _fits_in(members: list[Item], value: Value, target: Target) -> bool:
    """Whether the statement that makes `value` could share the outer loop of the group."""
    assert value.node
    producer = Statement(value.node, target)
    return bool(producer.loops) and all(
        isinstance(reader, Statement)
        and not is_in_place(reader.node)
        and [loop.extent for loop in reader.loops[:1]] == [producer.loops[0].extent]
        and reader.loops[0].kind != SEQUENTIAL
        and reader.follows(producer, 0)
        for reader in members
        if value in stored_reads(reader)
    )


def _plan(
    value: Value, at_hand: set[Value], stored: set[Value]
) -> tuple[list[Node], set[Value]] | None:
    """Cheap nodes that give `value`, and what they read, if that is no more than `value` itself."""
    size = budget = dims.estimate(value.type.nbytes)
    nodes: list[Node] = []
    leaves: set[Value] = set()
    stack = [value]
    while stack:
        node = stack.pop().node
        if node is None or not (isinstance(node.op, Elementwise) and node.op.is_cheap):
            return None
        nodes.append(node)
        for operand in node.operands:
            source = source_of(operand)
            cost = dims.estimate(source.type.nbytes)
            if not is_stored(source) or source in leaves or source.node in nodes:
                continue
            if source in at_hand or cost * MUCH_SMALLER <= size:
                leaves.add(source)
            elif source in stored and cost <= budget:
                leaves.add(source)
                budget -= cost
            elif source is operand and len(nodes) < MOST_RECOMPUTED:
                stack.append(operand)
            else:
                return None
    return nodes, leaves
