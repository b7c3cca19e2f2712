"""Estimates of a loop nest's time, in the units of `loops.COSTS`."""

from collections.abc import Iterable

from nbtrace.backends.cpu.accumulators import lane_axes
from nbtrace.backends.cpu.records import is_field
from nbtrace.backends.nests import (
    ACCESSES,
    dims_used,
    narrow_lanes,
    trips,
    within,
)
from nbtrace.ir import Node, dims, loops
from nbtrace.ir.dims import Dim

# The most hardware vectors in one step, which hide the latency of long chains of arithmetic.
MOST_VECTORS = 4

MEMORY_COST = 2
LOOP_COST = 4
TERM_BYTES = 32  # of a product, for each unit
LANE_REDUCTION_COST = 8

# For each lane that is moved on its own.
LANE_COSTS = {loops.load: 2, loops.store: 3, loops.accumulate: 6}

# For a vector that is shuffled out of every other element or of short records, or into those.
FIELD_COST = 5

# A vector that is cut short is stored in pieces, and a load that follows has to wait for them.
PARTIAL_STORE_COST = 6


def _own_cost(node: Node) -> int:
    if node.op in ACCESSES:
        return MEMORY_COST
    is_free = node.op in (loops.constant, loops.alloc, loops.let)
    return 0 if is_free else loops.COSTS.get(node.op.name, 1)


def static_cost(nodes: Iterable[Node]) -> int:
    """Of each node once, however often it runs: a measure of the code's size."""
    return sum(map(_own_cost, within(nodes)))


def work(node: Node) -> Dim:
    """Of a scheduled node, or of one task of a kernel, in terms of the program's sizes."""
    inner = dims.total(work(n) for region in node.regions for n in region.nodes)
    if node.op is loops.for_:
        return dims.ceil_divide(trips(node), narrow_lanes(node)) * inner
    if node.op is loops.product:
        return dims.product(node.attrs["tile"]) * node.operands[0].type.dtype.itemsize // TERM_BYTES
    return node.attrs["work"] if node.op is loops.fourier else inner + _own_cost(node)


def vector_cost(loop: Node, lanes: int) -> float:
    """Of a loop, if it were the vector loop."""
    walk = _Walk(dims.variable(loop.attrs["index"]), lanes)
    walk.visit(loop.attrs["body"].nodes, ())
    steps, rest = divmod(dims.estimate(trips(loop)), lanes)
    tail = walk.each + PARTIAL_STORE_COST * walk.stores if rest else 0
    is_one_step = isinstance(trips(loop), int) and steps < MOST_VECTORS  # and so no loop at all
    return LOOP_COST * (not is_one_step) + walk.once + steps * walk.each + tail


class _Walk:
    """Adds up a vector loop's costs: those it has `once`, and those of `each` step."""

    def __init__(self, along: dims.Variable, lanes: int) -> None:
        self._along, self._lanes = along, lanes
        self._varying: set[object] = set()  # values and symbols that differ from lane to lane
        self._computed: set[dims.Variable] = set()
        self.once = self.each = self.stores = 0

    def visit(self, nodes: Iterable[Node], path: tuple[Node, ...]) -> None:
        """`path` has the loops between the vector loop and these nodes."""
        for node in nodes:
            for region in node.regions:
                self.visit(region.nodes, (*path, node) if node.op is loops.for_ else path)
            symbols = dims.symbols(*dims_used(node))
            varies = self._along in symbols or not self._varying.isdisjoint(
                [*symbols, *node.operands]
            )
            if node.op is loops.let:
                self._computed.add(symbol := dims.variable(node.attrs["symbol"]))
                self._varying.update([symbol] * varies)
            elif varies or node.op in (loops.alloc, loops.if_):
                self._varying.update(node.results)
            if node.op in ACCESSES:
                self._access(node, path)
            else:
                self.each += _own_cost(node) * _times(path)

    def _access(self, node: Node, path: tuple[Node, ...]) -> None:
        address = loops.address(node)
        symbols = dims.symbols(address)
        step = dims.stride(address, self._along) if self._varying.isdisjoint(symbols) else None
        # It leaves the innermost loops if they do not move it.
        while path and self._computed.isdisjoint(symbols) and not _moves(path[-1], symbols):
            self.each += _times(path) * (node.op is loops.accumulate)
            path = path[:-1]
        if node.op is loops.accumulate and step == 0 and node.operands[0] not in self._varying:
            axes = lane_axes(node, path) if self._computed.isdisjoint(symbols) else None
            self.once += 0 if axes is None else LANE_REDUCTION_COST * _times(axes)
            cost = LANE_REDUCTION_COST if axes is None else MEMORY_COST if axes else 1
        elif step in (0, 1, -1):
            cost = MEMORY_COST
            self.stores += step == 1 and node.op is loops.store and not path
        elif (node.op is loops.load and step == 2) or is_field(node, step):
            cost = FIELD_COST
        else:
            cost = (LANE_COSTS[node.op] + (step is None)) * self._lanes
        self.each += cost * _times(path)


def _moves(loop: Node, symbols: frozenset[dims.Variable]) -> bool:
    return dims.variable(loop.attrs["index"]) in symbols


def _times(path: Iterable[Node]) -> int:
    return dims.estimate(dims.product(map(trips, path)))
