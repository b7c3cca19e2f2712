"""Take the sums along several rows in one loop, where they read the same vector (unroll and jam).

    for i < n {                        for t < n/4 {
      for j { %s += a[i,j] * x[j] } →    for j { %0[0] += a[4*t,j] * x[j]  ...  %0[3] += ... }
      ...                                for i part=(4*t,4) { %s += %0[i-4*t] ...

Such a loop waits for its loads, of which this saves three in eight. Rows past the end repeat the
last one, and their sums are not used.
"""

import functools
from collections.abc import Sequence

from nbtrace.backends.cpu.costs import static_cost
from nbtrace.backends.nests import map_kernels, rebuilt, substituted, with_body, within
from nbtrace.ir import Builder, Graph, Node, Value, dims, loops

ROWS = 4

# With fewer rows or terms, or a larger body in the units of `loops.COSTS`, loads matter too little.
FEWEST_ROWS, FEWEST_TERMS, LARGEST_BODY = 32, 32, 12


def jam(graph: Graph) -> Graph:
    return map_kernels(graph, _jammed)


def _jammed(outer: Node) -> Node:
    if outer.op is not loops.for_:
        return outer
    nodes = outer.attrs["body"].nodes
    at = next((at for at, node in enumerate(nodes) if node.op is loops.for_), None)
    if at is None or not _gains(outer, nodes[at]) or not _can_come_first(nodes[at], nodes[:at]):
        return with_body(outer, map(_jammed, nodes))
    inner, index, extent = nodes[at], outer.attrs["index"], outer.attrs["extent"]
    *term, site = inner.attrs["body"].nodes
    tile, builder, copies, use = dims.symbol("tile"), Builder(), Builder(), Builder()
    builder.location = copies.location = use.location = site.location
    dtype, combine = site.operands[1].type.dtype, site.attrs["combine"]
    sums = builder.emit(loops.alloc, dtype=dtype, shape=(ROWS,))
    identity = builder.emit(loops.constant, value=loops.identity(combine, dtype))
    for row in range(ROWS):
        builder.emit_all(loops.store, [sums, identity], {"index": (row,)})
        own = {dims.variable(index): dims.minimum(tile * ROWS + row, extent - 1)}
        values: dict[Value, Value] = {}
        copies.nodes += rebuilt(term, values, functools.partial(substituted, symbols=own))
        attrs = {"index": (row,), "combine": combine}
        copies.emit_all(loops.accumulate, [sums, values[site.operands[1]]], attrs)
    total = use.emit(loops.load, sums, index=(index - tile * ROWS,))
    use.emit_all(loops.accumulate, [site.operands[0], total], site.attrs)
    rows = with_body(outer, [*nodes[:at], *use.nodes, *nodes[at + 1 :]], part=(tile * ROWS, ROWS))
    body = [*builder.nodes, with_body(inner, copies.nodes), rows]
    return with_body(outer, body, index=tile, extent=dims.ceil_divide(extent, ROWS))


def _gains(outer: Node, inner: Node) -> bool:
    """Whether the inner loop is one long, cheap sum that reads a run which all rows share."""
    if outer.attrs["kind"] == loops.SEQUENTIAL or "part" in {*outer.attrs, *inner.attrs}:
        return False
    i, j = (dims.variable(loop.attrs["index"]) for loop in (outer, inner))
    rows, terms = (dims.estimate(loop.attrs["extent"]) for loop in (outer, inner))
    if rows < FEWEST_ROWS or terms < FEWEST_TERMS or inner.attrs["kind"] != loops.REDUCTION:
        return False
    *term, site = nodes = inner.attrs["body"].nodes
    if site.op is not loops.accumulate or j in dims.symbols(*site.attrs["index"]):
        return False
    if any(node.regions or not node.results for node in term) or static_cost(nodes) > LARGEST_BODY:
        return False
    addresses = [loops.address(node) for node in term if node.op is loops.load]
    steps = {(i in dims.symbols(x), dims.stride(x, j)) for x in addresses}
    return {(False, 1), (True, 1)} <= steps


def _can_come_first(inner: Node, before: Sequence[Node]) -> bool:
    """Whether the terms of a sum need nothing that the same row has done before it."""
    made = {value for node in before for value in node.results}
    made |= {node.operands[0] for node in within(before) if node.op.effect}
    *term, _ = inner.attrs["body"].nodes
    has_lets = any(node.op in (loops.let, loops.check) for node in within(before))
    return not has_lets and all(made.isdisjoint(node.operands) for node in term)
