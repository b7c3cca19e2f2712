"""Where a write to most of an array cannot be made in place, compute the new array in one sweep.

    %1 = f (shifted slices of %u)          %1 = f (shifted slices of %u)
    %2 = update %u, %1             →       %2 = where (pad true), (pad %1), %u

In place, `%1` would be stored and then copied. Now it fuses, and a loop alternates two buffers. The
same goes for an array that is kept and so would be copied first, and for a gradient that clears
much of an array, and at once adds to all of it. If a step ends with that clearing, the next step
begins with it instead.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from nbtrace.control.scan import scan
from nbtrace.ir import Builder, Graph, Node, Value, bounds, dims, literal
from nbtrace.ir.rewriting import live_nodes, map_regions, rewrite_level, with_replaced
from nbtrace.ops import elementwise as ew
from nbtrace.ops.nested_parts import part_of
from nbtrace.ops.slicing import pad, update
from nbtrace.ops.sources import full
from nbtrace.passes.mirrors import formula_of, part_read

# Of an array of fewer elements, the edges would take as long as the rest.
FEWEST_ELEMENTS = 1024

# The share of the array that the part must cover; and that, if the array is swept anyway.
MOST, MUCH = 0.75, 0.25


def overlays(graph: Graph) -> Graph:
    """Only in loops and branches, since an argument must be written where it is."""
    if any(node.op is scan for node in graph.nodes):
        graph = rewrite_level(graph, _clearing_later)
    return map_regions(graph, lambda region: _rewritten(overlays(region)))


def _clearing_later(builder: Builder, loop: Node) -> Sequence[Value] | None:
    """For a carry that starts as zeros, so that the first step may clear it too."""
    if loop.op is not scan:
        return None
    body = loop.attrs["body"]
    uses, users = body.use_counts(), _users(body)
    for at in range(loop.attrs["carries"]):
        old, write = body.inputs[at], body.outputs[at].node
        if not (write and _covers(write, MOST)):
            continue
        if not all(map(_is_zero, (write.operands[1], loop.operands[at]))):
            continue
        if uses[write.result] > 1 or uses[old] > 1 or not _are_one_addition(users[old]):
            continue

        def cleared(builder: Builder, x: Value, write: Node = write) -> Value:
            zeros = write.operands[1].node
            assert zeros
            return builder.emit(update, x, builder.emit(full, **zeros.attrs), **write.attrs)

        inner = Builder()
        inner.location = write.location
        values = {old: cleared(inner, old)}
        inner.replay(body.nodes, values)
        outputs = [values.get(x, x) for x in body.outputs]
        outputs[at] = values.get(write.operands[0], write.operands[0])
        body = body.replace(nodes=live_nodes(inner.nodes, outputs), outputs=outputs)
        results = [*builder.emit_all(scan, loop.operands, {**loop.attrs, "body": body})]
        results[at] = cleared(builder, results[at])
        return results
    return None


def _is_zero(x: Value) -> bool:
    return bool(literal(x) == 0 and not np.signbit(literal(x)))


def _users(graph: Graph) -> dict[Value, list[Node]]:
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for operand in node.operands:
            users[operand].append(node)
    return users


def _rewritten(graph: Graph) -> Graph:
    users = _users(graph)

    def is_better_whole(write: Node) -> bool:
        if not _covers(write, MUCH):
            return False
        if literal(write.operands[1]) is not None and _are_one_addition(users[write.result]):
            return True
        is_kept = write.operands[0] in graph.outputs or graph.outputs.count(write.result) > 1
        return _covers(write, MOST) and (is_kept or _reads_neighbours(write))

    return with_replaced(graph, {*filter(is_better_whole, graph.nodes)}, _as_overlay)


def _as_overlay(builder: Builder, write: Node, new: Callable[[Value], Value]) -> Value:
    base, part = map(new, write.operands)
    everywhere = builder.emit(full, value=np.True_, shape=part.type.shape)
    mask, padded = (
        builder.emit(pad, x, **write.attrs, shape=base.type.shape) for x in (everywhere, part)
    )
    return builder.emit(ew.where, mask, padded, base)


def _covers(node: Node, share: float) -> bool:
    """Whether it writes that much of a large array, in whole runs and at a fixed place."""
    if node.op is not update or node.attrs["steps"][-1:] != (1,):
        return False
    whole, part = (dims.estimate(x.type.size) for x in node.operands)
    is_fixed = not bounds.unknowns(*node.attrs["starts"], *part_of(node).shape)
    return is_fixed and whole >= FEWEST_ELEMENTS and part >= share * whole


def _reads_neighbours(write: Node) -> bool:
    """Whether elementwise ops make the part of another part of the same array, as large."""
    return any(part_read(node, write) not in (None, part_of(write)) for node in formula_of(write))


def _are_one_addition(users: Sequence[Node]) -> bool:
    return len(users) == 1 and users[0].op in (ew.add, ew.subtract)
