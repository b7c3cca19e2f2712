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
)
from nbtrace.ir import Builder, Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim

# With more, their running sums and factors would not fit in the registers.
ROWS = 4

# With fewer rows or columns than this, it gains too little.
FEWEST = 32

# So it does with a larger inner body, or a larger row's work in all, in the units of `loops.COSTS`.
LARGEST_BODY, LARGEST_ROW = 24, 64


def jam(graph: Graph) -> Graph:
    return map_kernels(graph, _jammed)


def rows_at_once(outer: Node) -> int:
    """How many iterations of a scheduled loop this pass takes together."""
    if not (inner := _vector_loop(outer)):
        return 1
    body, along = inner.attrs["body"].nodes, dims.variable(inner.attrs["index"])
    if min(dims.estimate(loop.attrs["extent"]) for loop in (outer, inner)) < FEWEST:
        return 1
    if static_cost(body) > LARGEST_BODY or static_cost([outer]) > LARGEST_ROW:
        return 1
    runs = {x.op for x in _shared(outer) if dims.stride(loops.address(x), along) == 1}
    # Where each row has its own stores, those set the pace, and a load less is no gain.
    is_bound_by_stores = loops.accumulate not in runs and any(x.op is loops.store for x in body)
    return ROWS if runs and not is_bound_by_stores else 1


def _vector_loop(outer: Node) -> Node | None:
    """The only loop in independent rows of plain arithmetic and sums, if all have it alike."""
    nodes = [*outer.attrs["body"].walk()]
    inner = [node for node in nodes if node.regions]
    if outer.attrs["kind"] == loops.SEQUENTIAL or len(inner) != 1 or "lanes" not in inner[0].attrs:
        return None
    is_plain = all(
        node.op not in (loops.let, loops.check) and node.attrs.get("combine", "add") == "add"
        for node in nodes
    )
    is_alike = outer.attrs["index"].symbols.isdisjoint(dims.symbols(inner[0].attrs["extent"]))
    return inner[0] if is_plain and is_alike and "part" not in inner[0].attrs else None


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
    groups = with_body(outer, jammed, index=group, extent=extent // ROWS)
    first_left = extent // ROWS * ROWS
    if "part" in outer.attrs:
        start, length = outer.attrs["part"]
        groups = with_attrs(groups, part=(start // ROWS, length // ROWS))
        # In all parts but the last, that is past the end.
        first_left += ROWS * dims.maximum(first_left - start - length + 1, 0)
    if extent % ROWS == 0:
        return groups
    # A loop of one step holds the two.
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
