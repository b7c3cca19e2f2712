"""Hand the element that one step of a loop writes to the next in a register, not through memory.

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
    for start, old, new in zip(node.operands[:count], body.inputs, body.outputs, strict=False):
        write = new.node
        if not (write and write.op is update and write.operands[0] is old):
            continue
        part = write.operands[1]
        reads = (n for n in body.nodes if n.op is slice_ and n.operands[0] is old)
        fitting = (n for n in reads if n.attrs["starts"] == at(write, previous))
        read = next((n for n in fitting if n.result.type == part.type), None)
        if read and part.type.size == 1:
            inputs = [*body.inputs[:count], read.result, *body.inputs[count:]]
            outputs = [*body.outputs[:count], part, *body.outputs[count:]]
            step = outline(body.name, inputs, [n for n in body.nodes if n is not read], outputs)
            initial = builder.emit(slice_, start, **{**read.attrs, "starts": at(read, first)})
            operands = [*node.operands[:count], initial, *node.operands[count:]]
            results = builder.emit_all(
                scan, operands, {**attrs, "body": step, "carries": count + 1}
            )
            return [*results[:count], *results[count + 1 :]]
    return None
