"""Make one loop of two that walk all their arrays as if those had one axis for both.

    for i < 487 {
      for j < 3 {                →       for j < 1461 {
        %0 = load %x[i,j]                  %0 = load %x[0,j]

Vectors then run across the ends of short rows, and threads have more iterations to share. An index
may now pass the end of its axis: only its place in the whole buffer has a meaning.
"""

from nbtrace.backends.cpu.nests import (
    dims_used,
    map_kernels,
    rebuilt,
    substituted,
    with_body,
    within,
)
from nbtrace.ir import Graph, Node, dims, loops


def collapse(graph: Graph) -> Graph:
    return map_kernels(graph, collapsed)


def collapsed(outer: Node) -> Node:
    if outer.op is not loops.for_:
        return outer
    outer = with_body(outer, map(collapsed, outer.attrs["body"].nodes))
    *before, inner = outer.attrs["body"].nodes or [None]
    if (
        inner is None
        or inner.op is not loops.for_
        or any(n.op is not loops.constant for n in before)
    ):
        return outer
    kinds = {outer.attrs["kind"], inner.attrs["kind"]}
    i, j = (dims.variable(loop.attrs["index"]) for loop in (outer, inner))
    extent, body = inner.attrs["extent"], inner.attrs["body"].nodes
    for dim in (dim for node in within(body) for dim in dims_used(node)):
        if (step := dims.stride(dim, j)) is None or dims.stride(dim, i) != step * extent:
            return outer
    if (
        loops.SEQUENTIAL in kinds
        or "part" in {*outer.attrs, *inner.attrs}
        or i in dims.symbols(extent)
    ):
        return outer
    kind = loops.REDUCTION if loops.REDUCTION in kinds else loops.PARALLEL
    nodes = rebuilt([*before, *body], {}, lambda node: substituted(node, {i: 0}))
    return with_body(inner, nodes, extent=outer.attrs["extent"] * extent, kind=kind)
