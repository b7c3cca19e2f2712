"""Have the checks of large arrays raise one kind of error, so that they can share a kernel.

    %1 = check %c error=ValueError         %1 = check %c error=NeedsGuards
    %2 = wrap_index %k size=20       →     %2 = wrap_index %k size=20 error=NeedsGuards

Checks of different kinds must fail in their order, so each would end a kernel. This is a
speculation: if one fails, the program runs again without this pass, and raises the right error.
"""

from nbtrace.ir import Builder, Graph, Node, Value, dims, rewrite
from nbtrace.ops.effects import check, host_call
from nbtrace.ops.indexing import wrap_index
from nbtrace.passes.speculation import NeedsGuards

# On fewer elements than this, too little is saved to risk a second compile.
FEWEST_ELEMENTS = 1 << 10


def shared_checks(graph: Graph) -> Graph:
    kinds = {node.attrs.get("error", node.op) for node in graph.walk() if _is_large_check(node)}
    if len(kinds) < 2 or any(node.op is host_call for node in graph.walk()):
        return graph
    return rewrite(graph, _speculated)


def _is_large_check(node: Node) -> bool:
    is_check = node.op in (check, wrap_index)
    return is_check and dims.estimate(node.result.type.size) >= FEWEST_ELEMENTS


def _speculated(builder: Builder, node: Node) -> Value | None:
    if not _is_large_check(node) or node.attrs.get("error") is NeedsGuards:
        return None
    return builder.emit(node.op, *node.operands, **{**node.attrs, "error": NeedsGuards})
