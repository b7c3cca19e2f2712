"""Hand the elements that one step of a loop writes to the next in registers, not through memory.

    scan %a index=t {                      scan %a, %last index=t {
      %0 = slice %a starts=(t)       →       %1 = sin %last
      %1 = sin %0                            %2 = update %a, %1 starts=(t+1)
      %2 = update %a, %1 starts=(t+1)        return %2, %1

In a recurrence, the load would otherwise be part of the chain that sets the speed.
"""

from collections.abc import Sequence

from nbtrace.control.scan import scan
from nbtrace.ir import Builder, Graph, Node, Value, dims, rewrite
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.rewriting import outline
from nbtrace.ops.nested_parts import are_disjoint, part_of
from nbtrace.ops.slicing import slice_, update


def forwarding(graph: Graph) -> Graph:
    return rewrite(graph, _forward) if any("index" in n.attrs for n in graph.walk()) else graph


def _forward(builder: Builder, node: Node) -> Sequence[Value] | None:
    attrs = node.attrs
    if node.op is not scan or "index" not in attrs or not dims.is_nonnegative(attrs["length"] - 1):
        return None
    body, count, index = attrs["body"], attrs["carries"], attrs["index"]

    def at(access: Node, step: Dim) -> Shape:
        return tuple(
            dims.substitute(x, {dims.variable(index): step}) for x in access.attrs["starts"]
        )

    previous, first = (index + 1, attrs["length"] - 1) if attrs["reverse"] else (index - 1, 0)
    parts: dict[Node, Value] = {}
    initial = []
    for start, old, new in zip(node.operands[:count], body.inputs, body.outputs, strict=False):
        writes = _writes(old, new)
        left = {
            at(write, previous): write.operands[1]
            for number, write in enumerate(writes)
            if all(are_disjoint(part_of(write), part_of(later)) for later in writes[number + 1 :])
        }
        versions = {old: 0} | {write.result: number for number, write in enumerate(writes, 1)}
        for read in (n for n in body.nodes if n.op is slice_ and n.operands[0] in versions):
            part, earlier = left.get(read.attrs["starts"]), writes[: versions[read.operands[0]]]
            if part is None or part.type != read.result.type or part.type.size != 1:
                continue
            if all(are_disjoint(part_of(read), part_of(write)) for write in earlier):
                parts[read] = part
                initial.append(
                    builder.emit(slice_, start, **{**read.attrs, "starts": at(read, first)})
                )
    if not parts:
        return None
    inputs = [*body.inputs[:count], *(read.result for read in parts), *body.inputs[count:]]
    outputs = [*body.outputs[:count], *parts.values(), *body.outputs[count:]]
    step = outline(body.name, inputs, [n for n in body.nodes if n not in parts], outputs)
    operands, total = [*node.operands[:count], *initial, *node.operands[count:]], count + len(parts)
    results = builder.emit_all(scan, operands, {**attrs, "body": step, "carries": total})
    return [*results[:count], *results[total:]]


def _writes(old: Value, new: Value) -> list[Node]:
    """Those that make one array of the other, in order; none, if anything else takes part."""
    writes = []
    while new.node and new.node.op is update:
        writes.append(new.node)
        new = new.node.operands[0]
    return writes[::-1] if new is old else []
