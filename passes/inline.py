"""Remove what matters only to differentiation, once there will be no more of it.

    %0 = checkpoint %x {               %0 = exp %x
      %1 = exp %x              →       return %0
    }
    %2 = stop_gradient %0

The other graph passes keep derivatives as well as values, so they can also run on a graph that
will be differentiated again.
"""

from collections.abc import Sequence

from nbtrace.control.checkpoint import checkpoint
from nbtrace.control.custom import custom
from nbtrace.ir import Builder, Graph, Node, Value, rewrite
from nbtrace.ops.elementwise import stop_gradient


def inline(graph: Graph) -> Graph:
    return rewrite(graph, _inline)


def _inline(builder: Builder, node: Node) -> Sequence[Value] | None:
    if node.op in (checkpoint, custom):
        return builder.inline(
            node.attrs["body" if node.op is checkpoint else "forward"], node.operands
        )
    return node.operands if node.op is stop_gradient else None
