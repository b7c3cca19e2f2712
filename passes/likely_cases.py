"""Compile only the likely case of a large selection, and check that it is the one that holds.

    %1 = likely %c                         %1 = check %c
    %2 = where %1, %usual, %rare     →     %2 = %usual

Whatever only the rare case needs is then dead. This is a speculation: if the check fails, the
program is compiled again without this pass.
"""

from nbtrace.ir import Builder, Graph, Node, Value, dims, rewrite
from nbtrace.ops.effects import check, host_call
from nbtrace.ops.elementwise import likely, where
from nbtrace.passes.dead_data import dead_data
from nbtrace.passes.speculation import NeedsGuards
from nbtrace.passes.statements import source_of

# On fewer elements than this, too little is saved to risk a second compile.
FEWEST_ELEMENTS = 1 << 12


def likely_cases(graph: Graph) -> Graph:
    ops = {node.op for node in graph.walk()}
    if likely not in ops or host_call in ops:
        return graph
    return dead_data(rewrite(dead_data(graph), _usual))


def _usual(builder: Builder, node: Node) -> Value | None:
    if node.op is not where or dims.estimate(node.result.type.size) < FEWEST_ELEMENTS:
        return None
    if not (marker := source_of(node.operands[0]).node) or marker.op is not likely:
        return None
    builder.emit(check, *marker.operands, error=NeedsGuards, message="a rare case has come up")
    return node.operands[1]
