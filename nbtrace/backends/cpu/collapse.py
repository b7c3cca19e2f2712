"""Make one loop of two that walk all their arrays as if those had one axis for both.

    for i < 487 {
      for j < 3 {                →       for j < 1461 {
        %0 = load %x[i,j]                  %0 = load %x[0,j]

Vectors then run across the ends of short rows, and threads have more iterations to share. An index
may now pass the end of its axis: only its place in the whole buffer has a meaning.
"""

from nbtrace.backends.nests import (
    dims_used,
    map_kernels,
    with_body,
    with_symbols,
)
from nbtrace.ir import Graph, Node, dims, loops


def collapse(graph: Graph) -> Graph:
    return map_kernels(graph, collapsed)


def collapsed(outer: Node) -> Node:
    if outer.op is not loops.for_:
        return outer
    outer = with_body(outer, map(collapsed, outer.attrs["body"].nodes))
    nodes = outer.attrs["body"].nodes
    if len(nodes) != 1 or nodes[0].op is not loops.for_ or not _can_collapse(outer, nodes[0]):
        return outer
    inner, origin = nodes[0], {dims.variable(outer.attrs["index"]): 0}
    body = with_symbols(inner.attrs["body"].nodes, origin)
    kind = outer.attrs["kind"] if inner.attrs["kind"] == loops.PARALLEL else loops.REDUCTION
    return with_body(inner, body, extent=outer.attrs["extent"] * inner.attrs["extent"], kind=kind)


def _can_collapse(outer: Node, inner: Node) -> bool:
    if any(x.attrs["kind"] == loops.SEQUENTIAL or "part" in x.attrs for x in (outer, inner)):
        return False
    indices = outer.attrs["index"], inner.attrs["index"]
    i, j = map(dims.variable, indices)
    for node in inner.attrs["body"].walk():
        for dim in dims_used(node):
            step = dims.stride(dim, j)
            if step is None or dims.stride(dim, i) != step * inner.attrs["extent"]:
                return False
        # An index that is a whole entry says that iterations never meet, and that must stay true.
        if node.op is loops.accumulate and len({x in node.attrs["index"] for x in indices}) > 1:
            return False
    return True
