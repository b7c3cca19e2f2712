"""Copy a part first, if a formula of its own mirror image overwrites it.

                                           %0 = copy y[:k]
    y[:k] += a * y[:k][::-1]       →       y[:k] += a * %0[::-1]

No order of the writes spares what is still to be read. The copy joins some loop that reads the part
anyway, and the formula then goes straight into place.
"""

from collections.abc import Callable, Iterator

from nbtrace.ir import Builder, Graph, Node, Value
from nbtrace.ir.rewriting import map_regions, with_replaced
from nbtrace.ops import elementwise as ew
from nbtrace.ops.nested_parts import Part, part_of
from nbtrace.ops.slicing import slice_, update


def mirrors(graph: Graph) -> Graph:
    """In loops and branches."""
    return map_regions(graph, lambda region: _with_copies(mirrors(region)))


def _with_copies(graph: Graph) -> Graph:
    writes = (n for n in graph.nodes if n.op is update and n.operands[0] not in graph.outputs)
    reads = {
        node: part_of(write)
        for write in writes
        for node in formula_of(write)
        if (part := part_read(node, write)) and part.shape and part == _mirrored(part_of(write))
    }

    def from_copy(builder: Builder, node: Node, new: Callable[[Value], Value]) -> Value:
        part = reads[node]
        old = builder.emit(ew.copy, builder.emit(slice_, new(node.operands[0]), **part._asdict()))
        everything = Part((0,) * len(part.shape), (1,) * len(part.shape), part.shape)
        return builder.emit(slice_, old, **_mirrored(everything)._asdict())

    return with_replaced(graph, reads, from_copy)


def _mirrored(part: Part) -> Part:
    """The same elements, with the last axis the other way round."""
    (*starts, start), (*steps, step), shape = part
    return Part((*starts, start + step * (shape[-1] - 1)), (*steps, -step), shape)


def part_read(node: Node | None, write: Node) -> Part | None:
    """The part of the written array that a node takes, if it takes one."""
    is_part = node and node.op is slice_ and node.operands[0] is write.operands[0]
    return part_of(node) if node and is_part else None


def formula_of(write: Node) -> Iterator[Node]:
    """The elementwise ops that make what is written, and the nodes that they start from."""
    seen, stack = set(), [write.operands[1].node]
    while stack:
        if (node := stack.pop()) and node not in seen:
            seen.add(node)
            yield node
            stack += [x.node for x in node.operands] if isinstance(node.op, ew.Elementwise) else ()
