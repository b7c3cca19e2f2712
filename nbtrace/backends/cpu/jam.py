"""Take several rows through one vector loop, where they share a vector (unroll and jam).

    for i < n {                          for g < n/4 {
      for j { %y[j] += %a[i,j] }   →       for j { %y[j] += %a[4*g,j] + ... + %a[4*g+3,j] }
                                         for r < n%4 { ... as before ... }

A short body waits for its loads and stores. What all rows read is now loaded once for the four,
and what they all add to is stored once.
"""

import functools
from collections.abc import Iterator, Sequence

from nbtrace.backends.cpu.costs import static_cost
from nbtrace.backends.nests import (
    map_kernels,
    narrow_lanes,
    rebuilt,
    substituted,
    with_attrs,
    with_body,
    within,
)
from nbtrace.ir import Builder, Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim

ROWS = 4


# With fewer rows or columns, or a larger body in the units of `loops.COSTS`, it gains too little.
FEWEST_ROWS, FEWEST_COLUMNS, LARGEST_BODY = 32, 32, 24


_APART = (loops.let, loops.check, loops.if_)


def jam(graph: Graph) -> Graph:
    return map_kernels(graph, _jammed)


def rows_at_once(outer: Node) -> int:
    """How many iterations of a scheduled loop this pass takes together."""
    nodes, index = outer.attrs["body"].nodes, dims.variable(outer.attrs["index"])
    inner = [node for node in nodes if node.op is loops.for_]
    if outer.attrs["kind"] == loops.SEQUENTIAL or "lanes" in outer.attrs or len(inner) != 1:
        return 1
    (loop,), body = inner, inner[0].attrs["body"].nodes
    if any(
        node.op in _APART or node.attrs.get("combine", "add") != "add" for node in within(nodes)
    ):
        return 1
    if "lanes" not in loop.attrs or "part" in loop.attrs or any(node.regions for node in body):
        return 1
    rows, columns = (dims.estimate(x.attrs["extent"]) for x in (outer, loop))
    if (
        rows < FEWEST_ROWS
        or columns < FEWEST_COLUMNS
        or index in dims.symbols(loop.attrs["extent"])
    ):
        return 1
    if static_cost(body) > LARGEST_BODY or static_cost(nodes) > 2 * LARGEST_BODY + 16:
        return 1
    along = dims.variable(loop.attrs["index"])
    runs = {x.op for x in _shared(outer) if dims.stride(loops.address(x), along) == 1}
    # Where each row has its own stores, those set the pace, and a load less is no gain.
    is_bound_by_stores = loops.accumulate not in runs and any(x.op is loops.store for x in body)
    return ROWS if runs and not is_bound_by_stores else 1


def _shared(outer: Node) -> Iterator[Node]:
    """The loads and the accumulations that go to the same place in every row."""
    nodes, index = [*outer.attrs["body"].walk()], dims.variable(outer.attrs["index"])
    own = {node.result for node in nodes if node.op is loops.alloc}
    for node in nodes:
        if node.op in (loops.load, loops.accumulate) and node.operands[0] not in own:
            yield from [node] * (index not in dims.symbols(*node.attrs["index"]))


def _jammed(outer: Node) -> Node:
    if outer.op is not loops.for_:
        return outer
    if rows_at_once(outer) == 1 or any(x % ROWS != 0 for x in outer.attrs.get("part", ())):
        return with_body(outer, map(_jammed, outer.attrs["body"].nodes))
    nodes, extent, group = outer.attrs["body"].nodes, outer.attrs["extent"], dims.symbol("g")
    rows = [{dims.variable(outer.attrs["index"]): ROWS * group + row} for row in range(ROWS)]
    jammed = _Rows(rows, set(_shared(outer))).together(nodes)
    groups, first_left = (
        with_body(outer, jammed, index=group, extent=extent // ROWS),
        extent // ROWS * ROWS,
    )
    if "part" in outer.attrs:
        start, length = outer.attrs["part"]
        groups = with_attrs(groups, part=(start // ROWS, length // ROWS))
        # In all parts but the last, that is past the end.
        first_left += ROWS * dims.maximum(first_left - start - length + 1, 0)
    if extent % ROWS == 0:
        return groups
    both = Graph("", (), [groups, with_body(outer, nodes, part=(first_left, ROWS - 1))], ())
    attrs = {"index": loops.once(), "extent": 1, "kind": loops.SEQUENTIAL, "body": both}
    return Node(loops.for_, (), attrs, outer.location)


class _Rows:
    """Copies nodes for each of some rows, which differ in the value of one symbol."""

    def __init__(self, rows: Sequence[dict[dims.Variable, Dim]], shared: set[Node]) -> None:
        self._edits = [functools.partial(substituted, symbols=row) for row in rows]
        self._values: list[dict[Value, Value]] = [{} for _ in rows]
        self._shared = shared

    def together(self, nodes: Sequence[Node]) -> list[Node]:
        builder = Builder()
        for node in nodes:
            builder.location = node.location
            if node.op is loops.for_:
                # The rows hide each other's latency, so a step needs only one vector of each.
                body = self.together(node.attrs["body"].nodes)
                builder.add(with_body(node, body, lanes=narrow_lanes(node), vectors=1))
            elif node not in self._shared:
                for values, edit in zip(self._values, self._edits, strict=True):
                    builder.nodes += rebuilt([node], values, edit)
            elif node.op is loops.load:
                (loaded,) = builder.emit_all(node.op, node.operands, node.attrs)
                for values in self._values:
                    values[node.result] = loaded
            else:
                buffer, term = node.operands
                terms = (values.get(term, term) for values in self._values)
                combine = functools.partial(builder.emit, loops.OPS[node.attrs["combine"]])
                builder.emit_all(node.op, [buffer, functools.reduce(combine, terms)], node.attrs)
        return builder.nodes
