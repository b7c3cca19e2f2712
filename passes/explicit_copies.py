"""Insert a `copy` wherever a value needs memory of its own. Lowering relies on these.

    %0 = transpose %x                  %0 = transpose %x
    return %0, %x              →       %1 = copy %0
                                       %2 = copy %x
                                       return %1, %2

Each output is computed into its own buffer, but for the history of a loop's carry. A loop's
operands are in memory, and a product's are views of memory. An op that works in place owns its
operand. And as in NumPy, a reshape that merges the axes of a view copies it, which keeps every
address linear in the loop indices.
"""

from collections.abc import Mapping, Sequence

from nbtrace.control.scan import scan
from nbtrace.ir import Builder, Graph, Node, Value
from nbtrace.ops.elementwise import copy
from nbtrace.ops.shapes import merges_axes, reshape
from nbtrace.ops.sources import constant
from nbtrace.passes import carries
from nbtrace.passes.statements import is_in_place, is_opaque, is_stored, is_whole_product, source_of


def explicit_copies(graph: Graph) -> Graph:
    return _with_copies(graph, {})


def _with_copies(graph: Graph, histories: Mapping[int, int]) -> Graph:
    """The outputs that are a carry's history share the carry's memory."""
    uses = graph.use_counts()
    builder = Builder()
    values: dict[Value, Value] = {}

    def copied(value: Value, needed: bool) -> Value:
        value = values.get(value, value)
        return builder.emit(copy, value) if needed else value

    for node in graph.nodes:
        builder.location = node.location
        needs = _needs_copy(node, [uses[operand] for operand in node.operands])
        attrs = node.attrs
        if node.op is scan:
            body = attrs["body"]
            attrs = {**attrs, "body": _with_copies(body, carries.histories(body, attrs["carries"]))}
        results = builder.emit_all(node.op, [*map(copied, node.operands, needs)], attrs)
        values.update(zip(node.results, results, strict=True))
    outputs: list[Value] = []
    returned, owners = set(), {stack: carry for carry, stack in histories.items()}
    for position, output in enumerate(graph.outputs):
        builder.location = output.node.location if output.node else builder.location
        if position not in owners:
            outputs.append(copied(output, output in returned or not _is_computed(output)))
            returned.add(output)
        else:
            carry = owners[position]
            outputs.append(output if output is graph.inputs[carry] else outputs[carry])
    return graph.replace(nodes=builder.nodes, outputs=outputs)


def _is_computed(value: Value) -> bool:
    return value.node is not None and value.node.op is not constant and is_stored(value)


def _needs_copy(node: Node, uses: Sequence[int]) -> list[bool]:
    operands = node.operands
    if is_whole_product(node):
        return [not is_stored(source_of(operand)) for operand in operands]
    if is_in_place(node):
        return [uses[0] > 1 or not _is_computed(operands[0]), *[False] * len(operands[1:])]
    if node.op is reshape:
        merges = merges_axes(operands[0].type.shape, node.result.type.shape)
        return [merges and not is_stored(operands[0])]
    return [is_opaque(node) and not is_stored(operand) for operand in operands]
