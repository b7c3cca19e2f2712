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

# Enough to fill the time that a few dependent operations take.
ROWS = 4

# A longer step keeps the CPU busy by itself. Shorter rows would be mostly edges.
MOST_OPS, FEWEST_COLUMNS = 16, 48

Arrays = Sequence[Array]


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
    """The loop over the columns, if it is all of a row's work and alike in every row."""
    if not _is_plain(outer) or len((body := outer.attrs["body"]).nodes) != 1:
        return None
    (inner,), row = body.nodes, dims.variable(outer.attrs["index"])
    if not _is_plain(inner) or row in dims.symbols(inner.attrs["length"]):
        return None
    carried = {*zip(body.inputs, body.outputs, strict=False)}
    passes_on = carried == {*zip(inner.operands, inner.results, strict=False)}
    reads_old = not {*inner.operands[len(carried) :]}.isdisjoint(body.inputs[: len(carried)])
    return inner if passes_on and not reads_old and _is_short(inner.attrs["body"]) else None


def _is_plain(loop: Node) -> bool:
    """Whether it is a counted loop with nothing but carries and constants."""
    is_indexed = loop.op is scan and "index" in loop.attrs and not loop.attrs["slices"]
    return is_indexed and len(loop.results) == loop.attrs["carries"] and not loop.has_effect


def _is_short(step: Graph) -> bool:
    """Whether it is a few ops on single elements."""
    if any(node.regions or len(node.results) != 1 for node in step.nodes):
        return False
    parts = (x.operands[1] if x.op is update else x.result for x in step.nodes)
    is_scalar = all(part.type.size == 1 for part in parts)
    return is_scalar and sum(not is_free(node) for node in step.nodes) <= MOST_OPS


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


def _in_waves(outer: Node, inner: Node, lag: int, *operands: Array) -> Arrays:
    """Each band of rows has a triangle of head starts, the steps together, and another triangle."""
    rows, columns, body = outer.attrs["length"], inner.attrs["length"], inner.attrs["body"]
    initial, constants = split(operands, inner.attrs["carries"])
    shared = dims.maximum(columns - (ROWS - 1) * lag, 0)

    def step(row: Dim, column: Dim, carries: Arrays) -> Arrays:
        sizes = _index_at(outer, row) | _index_at(inner, column)
        return replay(substitute_sizes(body, sizes), [*carries, *constants])

    def loop(count: Dim, each: Callable[[Dim, Arrays], Arrays], carries: Arrays) -> Arrays:
        at = bounds.loop_index(count)
        return scan_over(body.name, lambda *x: each(at, x), carries, [], [], count, False, index=at)

    def run(row: Dim, first: Dim, stop: Dim, carries: Arrays) -> Arrays:
        return loop(stop - first, lambda j, x: step(row, first + j, x), carries)

    def head_start(r: Dim) -> Dim:
        return dims.minimum((ROWS - 1 - r) * lag, columns)

    def together(top: Dim, j: Dim, carries: Arrays) -> Arrays:
        for r in range(ROWS):
            carries = step(top + r, j + (ROWS - 1 - r) * lag, carries)
        return carries

    def band(number: Dim, carries: Arrays) -> Arrays:
        top = ROWS * number
        carries = loop(ROWS, lambda r, x: run(top + r, 0, head_start(r), x), carries)
        carries = loop(shared, functools.partial(together, top), carries)
        return loop(ROWS, lambda r, x: run(top + r, head_start(r) + shared, columns, x), carries)

    carries, done = loop(rows // ROWS, band, initial), rows // ROWS * ROWS
    return loop(rows - done, lambda r, x: run(done + r, 0, columns, x), carries)


def _index_at(loop: Node, step: Dim) -> dict[Variable, Dim]:
    index, last = dims.variable(loop.attrs["index"]), loop.attrs["length"] - 1
    return {index: last - step if loop.attrs["reverse"] else step}
