"""Where a write to most of an array cannot be made in place, compute the new array in one sweep.

    %1 = f (shifted slices of %u)          %1 = f (shifted slices of %u)
    %2 = update %u, %1             →       %2 = where (pad true), (pad %1), %u

In place, `%1` would be stored and then copied. Now it fuses, and a loop alternates two buffers. The
same goes for a gradient that clears most of an array, and at once adds to all of it.
"""

from collections import defaultdict

import numpy as np

from nbtrace.ir import Builder, Graph, Node, Value, bounds, dims, literal
from nbtrace.ir.rewriting import map_regions
from nbtrace.ops import elementwise as ew
from nbtrace.ops.nested_parts import part_of
from nbtrace.ops.slicing import pad, slice_, update
from nbtrace.ops.sources import full

# Of an array of fewer elements, the edges would take as long as the rest.
FEWEST_ELEMENTS = 1024

# The share of the array that the part must cover.
MOST = 0.75


def overlays(graph: Graph) -> Graph:
    """Only in loops and branches, since an argument must be written where it is."""
    return map_regions(graph, lambda region: _rewritten(overlays(region)))


def _rewritten(graph: Graph) -> Graph:
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for operand in node.operands:
            users[operand].append(node)
    builder, values = Builder(), dict[Value, Value]()
    for node in graph.nodes:
        if not (_covers_most(node) and (_reads_neighbours(node) or _is_added_to(node, users))):
            builder.replay([node], values)
            continue
        builder.location = node.location
        base, part = (values.get(x, x) for x in node.operands)
        everywhere = builder.emit(full, value=np.True_, shape=part.type.shape)
        mask, new = (
            builder.emit(pad, x, **node.attrs, shape=base.type.shape) for x in (everywhere, part)
        )
        values[node.result] = builder.emit(ew.where, mask, new, base)
    return graph.replace(nodes=builder.nodes, outputs=[values.get(x, x) for x in graph.outputs])


def _covers_most(node: Node) -> bool:
    if node.op is not update or set(node.attrs["steps"]) != {1}:
        return False
    whole, part = (dims.estimate(x.type.size) for x in node.operands)
    is_fixed = not bounds.unknowns(*node.attrs["starts"], *part_of(node).shape)
    return is_fixed and whole >= FEWEST_ELEMENTS and part >= MOST * whole


def _reads_neighbours(write: Node) -> bool:
    """Whether elementwise ops make the part of another part of the same array, as large."""
    (base, part), own = write.operands, part_of(write)
    seen, stack = set(), [part.node]
    while stack:
        if (node := stack.pop()) is None or node in seen:
            continue
        seen.add(node)
        if node.op is slice_ and node.operands[0] is base and part_of(node) != own:
            return True
        stack += [x.node for x in node.operands] if isinstance(node.op, ew.Elementwise) else ()
    return False


def _is_added_to(write: Node, users: dict[Value, list[Node]]) -> bool:
    own = users[write.result]
    return literal(write.operands[1]) is not None and len(own) == 1 and own[0].op is ew.add
