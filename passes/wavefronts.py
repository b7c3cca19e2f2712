"""Run several rows of a recurrence side by side, each a few columns behind the one above.

    for i in range(n):                       for i in range(0, n, 4):
        for j in range(m):            →          for j in range(m):
            a[i, j] = f(a[i, j - 1],                 step(i, j); step(i + 1, j - 2); ...
                        a[i - 1, j])

Along a row each step waits for the last, and the CPU meanwhile does those of the other rows. Steps
that touch the same element keep their order, so every result stays the same to the bit.
"""

import functools
from collections.abc import Callable, Sequence

from nbtrace.control.narrowing import accesses_of
from nbtrace.control.scan import scan, scan_over, split
from nbtrace.core.primitive import Array
from nbtrace.core.staging import replay, staged_into
from nbtrace.ir import Builder, Graph, Node, Value, bounds, dims
from nbtrace.ir.dims import Dim, Variable
from nbtrace.ir.rewriting import map_regions, rewrite_level, substitute_sizes
from nbtrace.ops.slicing import update
from nbtrace.passes.statements import is_free

ROWS = 4

# A longer step keeps the CPU busy by itself. Shorter rows would be mostly edges.
MOST_OPS, FEWEST_COLUMNS = 16, 48


def wavefronts(graph: Graph) -> Graph:
    return rewrite_level(map_regions(graph, wavefronts), _rule) if _has_nest(graph) else graph


def _has_nest(graph: Graph) -> bool:
    return any(inner.op is scan for node in graph.nodes for x in node.regions for inner in x.nodes)


def _rule(builder: Builder, outer: Node) -> Sequence[Value] | None:
    if not (inner := _only_loop(outer)) or (lag := _lag(outer, inner)) is None:
        return None
    rows, columns = outer.attrs["length"], inner.attrs["length"]
    is_long = dims.estimate(columns) >= max(FEWEST_COLUMNS, 2 * ROWS * lag)
    if not is_long or dims.estimate(rows) < 2 * ROWS:
        return None
    places = [*map(outer.attrs["body"].inputs.index, inner.operands)]
    own = Builder()  # so that the rule is not offered its own loops
    own.location = inner.location
    run = functools.partial(_in_waves, outer, inner, lag)
    results = staged_into(own, run, [outer.operands[at] for at in places])
    builder.nodes += own.nodes
    return [results[places.index(at)] for at in range(outer.attrs["carries"])]


def _only_loop(outer: Node) -> Node | None:
    """The loop over the columns, if it is all of a row's work, and takes single elements."""

    def is_plain(loop: Node) -> bool:
        is_indexed = loop.op is scan and "index" in loop.attrs and not loop.attrs["slices"]
        return is_indexed and len(loop.results) == loop.attrs["carries"] and not loop.has_effect

    if not is_plain(outer) or len((body := outer.attrs["body"]).nodes) != 1:
        return None
    if not is_plain(inner := body.nodes[0]) or outer.attrs["index"].symbols & dims.symbols(
        inner.attrs["length"]
    ):
        return None
    nodes, carried = inner.attrs["body"].nodes, {*zip(body.inputs, body.outputs, strict=False)}
    if carried != {*zip(inner.operands, inner.results, strict=False)}:
        return None
    if not {*inner.operands[len(carried) :]}.isdisjoint(body.inputs[: len(carried)]):
        return None
    parts = (x.operands[1] if x.op is update else x.results[0] for x in nodes if x.results)
    is_scalar = all(x.type.size == 1 for x in parts) and all(
        x.results and not x.regions for x in nodes
    )
    return inner if is_scalar and sum(not is_free(x) for x in nodes) <= MOST_OPS else None


def _lag(outer: Node, inner: Node) -> int | None:
    """The columns by which a row must trail the one above. None if no number will do."""
    row, column = (dims.variable(loop.attrs["index"]) for loop in (outer, inner))
    lags = [0]
    for at in range(inner.attrs["carries"]):
        if not (accesses := accesses_of(inner.attrs["body"], at)):
            return None
        for write in accesses.writes:
            for other in (*accesses.writes, *accesses.reads):
                if (apart := _columns_apart(write, other, row, column)) is None:
                    return None
                lags.append(apart)
    return max(lags) + 1


def _columns_apart(write: Node, other: Node, row: Variable, column: Variable) -> int | None:
    """At most how far apart two rows' steps are, where one writes what the other touches."""
    for a, b in zip(write.attrs["starts"], other.attrs["starts"], strict=True):
        slopes = dims.stride(a, row), dims.stride(a, column)
        if isinstance(gap := a - b, int) and slopes[0] == 0 and slopes[1] in (1, -1):
            return abs(gap)
        if gap == 0 and slopes[0] in (1, -1) and slopes[1] == 0:
            return 0
    return None


def _in_waves(outer: Node, inner: Node, lag: int, *operands: Array) -> Sequence[Array]:
    rows, columns = outer.attrs["length"], inner.attrs["length"]
    initial, constants = split(operands, inner.attrs["carries"])

    def step(row: Dim, column: Dim, carries: Sequence[Array]) -> Sequence[Array]:
        sizes = {
            dims.variable(x.attrs["index"]): x.attrs["length"] - 1 - at
            if x.attrs["reverse"]
            else at
            for x, at in ((outer, row), (inner, column))
        }
        return replay(substitute_sizes(inner.attrs["body"], sizes), [*carries, *constants])

    def loop(
        count: Dim, body: Callable[..., Sequence[Array]], carries: Sequence[Array]
    ) -> Sequence[Array]:
        index = bounds.loop_index(count)
        return scan_over(
            inner.attrs["body"].name,
            lambda *own: body(index, own),
            carries,
            [],
            [],
            count,
            False,
            index=index,
        )

    def run(row: Dim, first: Dim, stop: Dim, carries: Sequence[Array]) -> Sequence[Array]:
        return loop(stop - first, lambda j, own: step(row, first + j, own), carries)

    # So many steps are taken by all the rows together.
    shared = dims.maximum(columns - (ROWS - 1) * lag, 0)

    def head_start(r: Dim) -> Dim:
        return dims.minimum((ROWS - 1 - r) * lag, columns)

    def together(top: Dim, j: Dim, carries: Sequence[Array]) -> Sequence[Array]:
        for r in range(ROWS):
            carries = step(top + r, j + (ROWS - 1 - r) * lag, carries)
        return carries

    def band(number: Dim, carries: Sequence[Array]) -> Sequence[Array]:
        top = ROWS * number
        carries = loop(ROWS, lambda r, own: run(top + r, 0, head_start(r), own), carries)
        carries = loop(shared, functools.partial(together, top), carries)
        return loop(
            ROWS, lambda r, own: run(top + r, head_start(r) + shared, columns, own), carries
        )

    carries, done = loop(rows // ROWS, band, initial), rows // ROWS * ROWS
    return loop(rows - done, lambda r, own: run(done + r, 0, columns, own), carries)
