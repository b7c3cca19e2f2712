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
from nbtrace.control.implicit import implicit
from nbtrace.ir import Builder, Graph, Node, Value, literal, match, rewrite
from nbtrace.ir.graph import Op
from nbtrace.ir.rewriting import with_fresh_sizes
from nbtrace.ops import elementwise as ew
from nbtrace.ops.elementwise import ABOVE, BELOW, TIED, equal, less

_PLAIN: dict[Op, Op] = {
    ew.branch_where: ew.where,
    ew.absolute_left: ew.absolute,
    ew.absolute_right: ew.absolute,
}


def inline(graph: Graph) -> Graph:
    return rewrite(graph, _inline)


def _inline(builder: Builder, node: Node) -> Sequence[Value] | None:
    if node.op in (checkpoint, custom):
        body = node.attrs["body" if node.op is checkpoint else "forward"]
        return builder.inline(with_fresh_sizes(body), node.operands)
    found = node.op is equal and match(node.result, ("equal", ("order", "x", "y"), "code"))
    if found and (code := literal(found["code"])) in (BELOW, TIED, ABOVE):
        # The one-byte code is for saving. Within one program the comparison itself is quicker.
        x, y = (found["y"], found["x"]) if code == ABOVE else (found["x"], found["y"])
        return [builder.emit(equal if code == TIED else less, x, y)]
    if node.op in _PLAIN:
        return [builder.emit(_PLAIN[node.op], *node.operands)]
    return node.operands[:1] if node.op in (ew.stop_gradient, ew.derived_as, implicit) else None
