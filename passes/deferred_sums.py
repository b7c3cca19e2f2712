"""Sum a loop's terms over their elements once, after the loop. This runs for a GPU.

    scan { %total = add %total, (sum %w) }    →    scan { %each = add %each, %w };  sum %each

That is a parameter's gradient in a loop of elementwise steps. Without the sum, no step has to wait
for all elements, and the loop can be one launch.
"""

from collections import Counter
from collections.abc import Sequence

from nbtrace.control.scan import scan
from nbtrace.ir import Builder, Graph, Node, Value
from nbtrace.ir.rewriting import map_regions, rewrite_level
from nbtrace.ops.elementwise import add
from nbtrace.ops.reductions import sum_
from nbtrace.ops.sources import full
from nbtrace.passes.dead_data import prune


def deferred_sums(graph: Graph) -> Graph:
    if not any(node.op is scan for node in graph.walk()):
        return graph
    return rewrite_level(map_regions(graph, deferred_sums), _deferred)


def _sums_added(body: Graph, position: int, uses: Counter[Value]) -> list[Node]:
    """The sums that a step adds to a carry, if that is all that it does with it."""
    sums, pending, is_found = [], [body.outputs[position]], False
    while pending:
        node = (value := pending.pop()).node
        if uses[value] != 1:
            return []
        if value is body.inputs[position]:
            is_found = True
        elif node and node.op is add:
            pending += node.operands
        elif node and node.op is sum_:
            sums.append(node)
        else:
            return []
    is_alike = len({(x.operands[0].type, x.attrs["axes"]) for x in sums}) == 1
    return sums if is_found and is_alike else []


def _deferred(builder: Builder, loop: Node) -> Sequence[Value] | None:
    if loop.op is not scan:
        return None
    body, count = loop.attrs["body"], loop.attrs["carries"]
    uses, inner = Counter(body.use_counts()), Builder()
    # A term that is larger than what the loop holds anyway may never need to be stored.
    held = {x.type.shape for x in body.inputs[:count]}
    found = {at: sums for at in range(count) if (sums := _sums_added(body, at, uses))}
    found = {at: sums for at, sums in found.items() if sums[0].operands[0].type.shape in held}
    if not found:
        return None
    operands, inputs, outputs = list(loop.operands), list(body.inputs), list(body.outputs)
    for at, sums in found.items():
        type, inner.location = sums[0].operands[0].type, sums[0].location
        operands[at] = builder.emit(full, value=type.dtype.type(0), shape=type.shape)
        outputs[at] = inputs[at] = Value(type)
        for node in sums:
            outputs[at] = inner.emit(add, outputs[at], node.operands[0])
    wider = body.replace(inputs=inputs, nodes=[*body.nodes, *inner.nodes], outputs=outputs)
    wider = wider.replace(nodes=prune(wider, [True] * len(outputs))[0].nodes)
    results = list(builder.emit_all(scan, operands, {**loop.attrs, "body": wider}))
    for at, sums in found.items():
        total = builder.emit(sum_, results[at], **sums[0].attrs)
        results[at] = builder.emit(add, loop.operands[at], total)
    return results
