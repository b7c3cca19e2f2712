"""Cut a pair of nested loops into tiles, where that lets them reuse a cache line or a register.

    for i < 1024 {                     for t < 32 { for u < 32 {
      for j < 1024 {             →       for i part=(32*t,32) { for j part=(32*u,32) {
        %0 = load %x[j,i]                  %0 = load %x[j,i]

A transposed array's lines are then used up while they are in the cache. For sums down short rows,
`vectorise` may put a tile of rows inside the loop over the columns, which keeps them in registers.
"""

from nbtrace.backends.nests import ACCESSES, map_kernels, with_body, within
from nbtrace.ir import Graph, Node, dims, loops
from nbtrace.ir.dims import Dim

# A tile's side spans a cache line or two, and a step of any vector loop.
SIDE = 32

# Fewer elements than this stay in the first-level cache in any order.
FEWEST_ELEMENTS = 4096

# From this stride on, each element has a cache line almost to itself.
FAR = 8

LONGEST_SHORT_ROW = 64


def tile(graph: Graph) -> Graph:
    return map_kernels(graph, _tiled)


def _tiled(outer: Node) -> Node:
    if outer.op is not loops.for_:
        return outer
    inner = _innermost_pair(outer)
    if inner is None:
        return with_body(outer, map(_tiled, outer.attrs["body"].nodes))
    if "part" in {*outer.attrs, *inner.attrs}:
        return outer
    body = inner.attrs["body"].nodes
    m, n = (dims.estimate(loop.attrs["extent"]) for loop in (outer, inner))
    steps = [_steps(node, outer, inner) for node in within(body) if node.op in ACCESSES]
    is_transposed = any(i == 1 and j is not None and dims.estimate(j) >= FAR for i, j in steps)
    if is_transposed and m * n >= FEWEST_ELEMENTS and n > SIDE:
        (first, rows), (second, columns) = map(_strips, (outer, inner))
        first, second = (first, second) if m >= n or m >= SIDE * SIDE else (second, first)
        return with_body(first, [with_body(second, [with_body(rows, [columns])])])
    return outer


def in_tiles_of_rows(outer: Node) -> Node | None:
    """For a long pair that may be `interchanged`: a loop over tiles, each of which may be."""
    is_long = "part" not in outer.attrs and dims.estimate(outer.attrs["extent"]) >= 2 * SIDE
    if not (is_long and interchanged(outer)):
        return None
    tiles, rows = _strips(outer)
    return with_body(tiles, [rows])


def interchanged(outer: Node) -> Node | None:
    """The pair the other way round, if it has sums down short rows."""
    inner = _innermost_pair(outer)
    if (
        inner is None
        or "part" in inner.attrs
        or dims.estimate(inner.attrs["extent"]) > LONGEST_SHORT_ROW
    ):
        return None
    body = inner.attrs["body"].nodes
    if not any(
        _steps(node, outer, inner) == (0, 1) for node in body if node.op is loops.accumulate
    ):
        return None
    return with_body(inner, [with_body(outer, body)])


def _innermost_pair(outer: Node) -> Node | None:
    """The loop that is all of this one's body, if it holds no other and neither is sequential."""
    nodes = outer.attrs["body"].nodes
    if len(nodes) != 1 or nodes[0].op is not loops.for_:
        return None
    is_innermost = not any(node.op is loops.for_ for node in nodes[0].attrs["body"].nodes)
    is_free = loops.SEQUENTIAL not in (outer.attrs["kind"], nodes[0].attrs["kind"])
    return nodes[0] if is_innermost and is_free else None


def _steps(access: Node, *nest: Node) -> tuple[Dim | None, ...]:
    address = loops.address(access)
    return tuple(dims.stride(address, dims.variable(loop.attrs["index"])) for loop in nest)


def _strips(loop: Node) -> tuple[Node, Node]:
    """A loop over tiles, as yet empty, and the loop over one tile."""
    index, extent = dims.symbol("tile"), dims.ceil_divide(loop.attrs["extent"], SIDE)
    part = with_body(loop, loop.attrs["body"].nodes, part=(index * SIDE, SIDE))
    return with_body(loop, [], index=index, extent=extent), part
