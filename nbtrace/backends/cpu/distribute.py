"""Cut a loop over rows into tiles, and run each stage of its body for a whole tile in turn.

    for i < n {                        for t < n/16 {
      for j { %s += x[i,j] }             for i part=(16*t,16) { for j { %s[i-16*t] += x[i,j] } }
      %0 = exp %s              →         for i part=(16*t,16) { %0 = exp %s[i-16*t] ... }
      for j { ... }                      for i part=(16*t,16) { for j { ... } }

Each stage can then have a vector loop of its own, so the costly work that is done once a row runs
across the rows. What passes from stage to stage gets a slot for each row of the tile.
"""

import itertools
from collections.abc import Sequence

from nbtrace.backends.cpu.costs import static_cost
from nbtrace.backends.nests import ACCESSES, rebuilt, within
from nbtrace.ir import Builder, Graph, Node, Value, dims, loops
from nbtrace.ir.sizes import attribute_symbols

# In the units of `loops.COSTS`: less than this between two inner loops is no stage of its own.
LEAST_STAGE_COST = 16

# A tile has as many rows as keep its slots within half of a first-level cache.
TILE_BYTES = 16 * 1024
FEWEST_ROWS, MOST_ROWS = 8, 64


def distributed(loop: Node) -> Node | None:
    """The loop over tiles, if the body has stages to tell apart."""
    stages = _stages(loop.attrs["body"].nodes)
    if len(stages) < 2 or loop.attrs["kind"] == loops.SEQUENTIAL or "part" in loop.attrs:
        return None
    stages = _with_own_buffers(stages)
    stages = [_with_definitions(stages, number) for number in range(len(stages))]
    reads = [{v for node in within(stage) for v in _uses(node)} for stage in stages]
    passed = [
        value
        for stage, own in zip(stages, reads, strict=True)
        for value in (v for node in stage if not _is_repeated(node) for v in node.results)
        if any(value in other for other in reads if other is not own)
    ]
    rows, row_bytes = MOST_ROWS, dims.total(value.type.nbytes for value in passed)
    while isinstance(row_bytes, int) and rows * row_bytes > TILE_BYTES:
        rows //= 2
    if not isinstance(row_bytes, int) or rows < FEWEST_ROWS:
        return None

    tile, builder = dims.symbol("tile"), Builder()
    builder.location = loop.location
    row = loop.attrs["index"] - tile * rows
    slots = {
        value: builder.emit(loops.alloc, dtype=value.type.dtype, shape=(rows, *value.type.shape))
        for value in passed
    }

    def in_slot(node: Node) -> Node:
        if node.op not in ACCESSES or node.operands[0] not in slots:
            return node
        operands = [slots[node.operands[0]], *node.operands[1:]]
        attrs = {**node.attrs, "index": (row, *node.attrs["index"])}
        return Node(node.op, operands, attrs, node.location)

    for stage, read in zip(stages, reads, strict=True):
        inner = Builder()
        inner.location = loop.location
        own = {value for node in stage for value in node.results}
        values: dict[Value, Value] = {}
        for value in (v for v in passed if v in read and v not in own and not v.type.is_buffer):
            values[value] = inner.emit(loops.load, slots[value], index=(row,))
        kept = [n for n in stage if not (n.op is loops.alloc and n.result in slots)]
        inner.nodes += rebuilt(kept, values, in_slot)
        for value in (v for v in passed if v in own and not v.type.is_buffer):
            inner.emit_all(loops.store, [slots[value], values[value]], {"index": (row,)})
        body = Graph("", (), inner.nodes, ())
        builder.emit_all(loops.for_, (), {**loop.attrs, "part": (tile * rows, rows), "body": body})
    attrs = {"index": tile, "extent": dims.ceil_divide(loop.attrs["extent"], rows)}
    body = Graph("", (), builder.nodes, ())
    return Node(loops.for_, (), {**loop.attrs, **attrs, "body": body}, loop.location)


def _stages(nodes: Sequence[Node]) -> list[list[Node]]:
    """Each costly run of nodes without loops, and each stretch in between."""
    runs = [list(run) for _, run in itertools.groupby(nodes, lambda n: n.op is loops.for_)]

    def is_costly(run: list[Node]) -> bool:
        return run[0].op is not loops.for_ and static_cost(run) >= LEAST_STAGE_COST

    return [[n for run in alike for n in run] for _, alike in itertools.groupby(runs, is_costly)]


def _with_own_buffers(stages: Sequence[list[Node]]) -> list[list[Node]]:
    """The first stage that uses a buffer allocates it. If no other uses it, it needs no slots."""
    allocs = {node.result: node for stage in stages for node in stage if node.op is loops.alloc}
    moved = []
    for stage in stages:
        own = [allocs.pop(x) for node in within(stage) for x in node.operands if x in allocs]
        moved.append([*own, *(node for node in stage if node.op is not loops.alloc)])
    return moved


def _is_repeated(node: Node) -> bool:
    """Whether a later stage has it again, in place of a slot."""
    return node.op in (loops.constant, loops.size, loops.let)


def _with_definitions(stages: Sequence[list[Node]], number: int) -> list[Node]:
    """A stage, after the constants and the computed indices that it needs from earlier ones."""
    nodes = stages[number]
    values = {value for node in within(nodes) for value in _uses(node)}
    symbols = {s for node in within(nodes) for s in attribute_symbols(tuple(node.attrs.values()))}
    found: list[Node] = []
    for node in reversed([node for stage in stages[:number] for node in stage]):
        binds = node.op is loops.let and dims.variable(node.attrs["symbol"]) in symbols
        if _is_repeated(node) and (binds or not values.isdisjoint(node.results)):
            found.insert(0, node)
            values.update(node.operands)
    return found + nodes


def _uses(node: Node) -> list[Value]:
    return [*node.operands, *(value for region in node.regions for value in region.outputs)]
