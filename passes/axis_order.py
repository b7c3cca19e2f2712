"""Compute formulas of transposed arrays in the order in which those arrays lie in memory.

    %0 = transpose %x
    %1 = exp %0                →       %1 = exp %x
    %2 = sum %1 axes=(0)               %2 = sum %1 axes=(1)

NumPy code often transposes only to make shapes broadcast, as in `(x.T / x.sum(1)).T`. Taken
literally, that reads and writes every element on its own. So elementwise ops, shifts and joins that
feed each other form a *formula*, and each formula takes the order of axes that suits the most
elements that pass between it and its neighbours. Reductions and products suit any order.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nbtrace.ir import Builder, Graph, Node, Value, dims, literal
from nbtrace.ir.graph import Attrs
from nbtrace.ir.rewriting import live_nodes, map_regions
from nbtrace.ops.elementwise_base import Elementwise
from nbtrace.ops.indexing import gather
from nbtrace.ops.products import matmul
from nbtrace.ops.reductions import Axes, broadcast, max_, min_, prod, sum_, with_rank, without
from nbtrace.ops.shapes import inverse, reshape, transpose
from nbtrace.ops.slicing import concatenate, pad, roll, slice_
from nbtrace.ops.sources import full
from nbtrace.passes.disjoint_sets import DisjointSets
from nbtrace.passes.simplify import simplify_node

_REDUCTIONS = (sum_, prod, max_, min_)


def axis_order(graph: Graph) -> Graph:
    graph = map_regions(graph, axis_order)
    if not any(node.op is transpose for node in graph.nodes) or not (orders := _orders(graph)):
        return graph
    builder, values = Builder(simplify_node), dict[Value, Value]()
    for node in graph.nodes:
        builder.location, operands = node.location, [values.get(x, x) for x in node.operands]
        if _can_turn(node) and (order := orders.get(node.result)):
            turned = (_turned(builder, x, order) for x in operands)
            result = builder.emit(node.op, *turned, **_turned_attrs(node, order))
            values[node.result] = builder.emit(transpose, result, axes=inverse(order))
        elif node.op in _REDUCTIONS and (view := operands[0].node) and view.op is transpose:
            values[node.result] = _reduced_as_stored(builder, node, view)
        else:
            builder.replay([node], values)
    return graph.replace(nodes=builder.nodes, outputs=[values.get(x, x) for x in graph.outputs])


class _Link(NamedTuple):
    """An array that is read with its `axes` in some order.

    The `writer` and the `reader` are formulas, or None for an op that keeps the order as written.
    """

    array: Value
    axes: Axes
    writer: Value | None
    reader: Value | None


def _can_turn(node: Node | None) -> bool:
    return node is not None and (
        isinstance(node.op, Elementwise) or node.op in (roll, concatenate, pad)
    )


def _orders(graph: Graph) -> dict[Value, Axes]:
    """The order of axes in which to compute each value, where it is not the order as written."""
    nodes, formulas = live_nodes(graph.nodes, graph.outputs), DisjointSets()
    members = [*filter(_can_turn, nodes)]
    for node in members:
        for operand in (x for x in node.operands if _can_turn(x.node)):
            formulas.join(operand, node.result)
    around: dict[Value, list[_Link]] = {formulas.of(node.result): [] for node in members}
    for link in dict.fromkeys(_links(nodes, graph.outputs, formulas)):
        for formula in filter(None, (link.writer, link.reader)):
            around[formula].append(link)
    # In the first round a formula heeds no later one, since that can still follow it.
    chosen: dict[Value, Axes] = {}
    for formula in [*around] * 2:
        chosen[formula] = _best_order(formula, around[formula], chosen)
    orders = {node.result: chosen[formulas.of(node.result)] for node in members}
    return {x: order for x, order in orders.items() if list(order) != sorted(order)}


def _links(
    nodes: Sequence[Node], outputs: Sequence[Value], formulas: DisjointSets
) -> Iterator[_Link]:
    reads: list[tuple[Value, Value | None]] = [(x, None) for x in outputs]
    for node in nodes:
        if node.op not in (*_REDUCTIONS, matmul, gather, transpose, slice_):
            reader = formulas.of(node.result) if _can_turn(node) else None
            reads += [(x, reader) for x in node.operands]
    for x, reader in reads:
        axes = tuple(range(len(x.type.shape)))
        while x.node and x.node.op in (transpose, slice_):
            if x.node.op is transpose:
                axes = tuple(x.node.attrs["axes"][axis] for axis in axes)
            (x,) = x.node.operands
        writer = formulas.of(x) if _can_turn(x.node) else None
        if len(axes) > 1 and writer is not reader and not _comes_in_any_order(x.node):
            yield _Link(x, axes, writer, reader)


def _comes_in_any_order(node: Node | None) -> bool:
    """A broadcast does, and so does the outer product of two vectors."""
    if node and node.op is matmul and not any(node.attrs.values()):
        return all(len(x.type.shape) == 1 for x in node.operands)
    return node is not None and node.op in (broadcast, full)


def _best_order(formula: Value, links: Sequence[_Link], chosen: Mapping[Value, Axes]) -> Axes:
    """Only the last axis counts, since the vectors run along it."""
    as_written = tuple(range(len(formula.type.shape)))
    possible, suited = [chosen.get(formula, as_written)], Counter[int]()
    for array, axes, writer, reader in links:
        other = reader if writer is formula else writer
        if theirs := as_written if other is None else chosen.get(other):
            through = axes if writer is formula else inverse(axes)
            possible.append(order := tuple(through[axis] for axis in theirs))
            suited[order[-1]] += dims.estimate(array.type.size)
    return max(possible, key=lambda order: suited[order[-1]]) if suited else possible[0]


def _turned(builder: Builder, x: Value, order: Axes) -> Value:
    """The transpose of a value. A broadcast stays outermost, where the other passes look for it."""
    shape = tuple(x.type.shape[axis] for axis in order)
    if literal(x) is not None:
        return builder.emit(full, value=literal(x), shape=shape)
    if x.node and x.node.op is slice_:
        whole = builder.emit(transpose, *x.node.operands, axes=order)
        return builder.emit(slice_, whole, **_turned_attrs(x.node, order))
    if not (x.node and x.node.op is broadcast):
        return builder.emit(transpose, x, axes=order)
    (source,) = x.node.operands
    sizes = with_rank(source.type.shape, len(order))
    varying = [axis for axis in order if sizes[axis] != 1]
    source = builder.emit(reshape, source, shape=tuple(size for size in sizes if size != 1))
    source = builder.emit(transpose, source, axes=_ranks(varying))
    source = builder.emit(reshape, source, shape=tuple(sizes[axis] for axis in order))
    return builder.emit(broadcast, source, shape=shape)


def _turned_attrs(node: Node, order: Axes) -> Attrs:
    if node.op in (slice_, pad):
        return {name: tuple(each[axis] for axis in order) for name, each in node.attrs.items()}
    if node.op in (roll, concatenate):
        return {**node.attrs, "axis": order.index(node.attrs["axis"])}
    return node.attrs


def _reduced_as_stored(builder: Builder, reduction: Node, view: Node) -> Value:
    order, axes = view.attrs["axes"], reduction.attrs["axes"]
    stored = tuple(sorted(order[axis] for axis in axes))
    result = builder.emit(reduction.op, *view.operands, axes=stored)
    return builder.emit(transpose, result, axes=_ranks(without(order, axes)))


def _ranks(axes: Sequence[int]) -> Axes:
    """Some axes in the same order, numbered as if there were no others."""
    return tuple(map(sorted(axes).index, axes))
