"""Choose the vector loops of each kernel, by estimated cost.

    for i < 1024 reduction {           for i < 1024 reduction {
      for j < 1024 reduction {   →       for j < 1024 reduction lanes=32 vectors=4 {

Along any path through a nest at most one loop is a vector loop. The innermost usually wins, since
it is contiguous. An outer one wins where the inner loops are short or sequential. Where each suits
a part of the body, the loop is distributed.
"""

from nbtrace.backends.cpu.costs import LOOP_COST, MOST_VECTORS, static_cost, vector_cost, work
from nbtrace.backends.cpu.distribute import distributed
from nbtrace.backends.cpu.jit import Machine
from nbtrace.backends.cpu.staging import staged
from nbtrace.backends.cpu.tile import in_tiles_of_rows, interchanged
from nbtrace.backends.nests import (
    ACCESSES,
    map_kernels,
    own_indices,
    trips,
    with_attrs,
    with_body,
)
from nbtrace.ir import Graph, Node, dims, loops

# In the units of `loops.COSTS`: a step of several vectors may grow by so much for each register.
STEP_PER_REGISTER = 50

# Without a costly op, more than two vectors only help a body this small, where the loop's own
# instructions count.
SMALL_BODY = 16

# Each lane has its own copy of what a vector loop allocates. All should stay in the first cache.
MOST_PRIVATE_BYTES = 16 * 1024

# The cost model is too rough to be believed when it sees a smaller gain in distributing a loop.
DISTRIBUTED_SHARE = 0.9

# The latency of a costly op is about so many times its cost among others.
LATENCY = 6


def vectorise(graph: Graph, machine: Machine) -> Graph:
    return map_kernels(graph, lambda node: best_schedule(node, machine)[0])


def best_schedule(node: Node, machine: Machine) -> tuple[Node, float]:
    """The cheapest schedule of a node outside any vector loop, and its cost."""
    if node.op is not loops.for_:
        return node, dims.estimate(work(node))
    options = [_as_scalar_loop(in_tiles_of_rows(node) or node, machine)]
    options += _as_vector_loop(node, machine)
    if "part" in node.attrs and (swapped := interchanged(node)):
        options += _as_vector_loop(swapped, machine)
    if tiled := distributed(node):
        scheduled, cost = _as_scalar_loop(tiled, machine)
        whole_tiles = dims.estimate(trips(tiled) * trips(tiled.attrs["body"].nodes[-1]))
        share = min(dims.estimate(trips(node)) / max(whole_tiles, 1), 1)
        options.append((scheduled, cost * share / DISTRIBUTED_SHARE))
    return min(options, key=lambda option: option[1])


def _as_vector_loop(loop: Node, machine: Machine) -> list[tuple[Node, float]]:
    lanes = _lanes(loop, machine)
    # All lanes go through the same inner loops, so those cannot start where this one's index says.
    has_tiles = bool(own_indices(loop) - {loop.attrs["index"]})
    is_recurrence = loop.attrs["kind"] == loops.SEQUENTIAL and "direction" not in loop.attrs
    if lanes == 1 or is_recurrence or has_tiles:
        return []
    loop = staged(loop)
    private = dims.total(
        n.result.type.nbytes for n in loop.attrs["body"].walk() if n.op is loops.alloc
    )
    if not isinstance(private, int) or private * lanes > MOST_PRIVATE_BYTES:
        return []
    vectors = _vectors(loop, lanes, machine)
    while private * lanes * vectors > MOST_PRIVATE_BYTES:
        vectors //= 2
    return [(with_attrs(loop, lanes=lanes * vectors, vectors=vectors), vector_cost(loop, lanes))]


def _as_scalar_loop(loop: Node, machine: Machine) -> tuple[Node, float]:
    nodes = loop.attrs["body"].nodes
    inner = [best_schedule(child, machine) for child in nodes]
    # A later loop has to wait for the result of a costly scalar op, and nothing else can run.
    last = max((at for at, node in enumerate(nodes) if node.op is loops.for_), default=0)
    waits = LATENCY * sum(loops.COSTS.get(node.op.name, 0) for node in nodes[:last])
    cost = LOOP_COST + dims.estimate(trips(loop)) * (waits + sum(cost for _, cost in inner))
    return with_body(loop, (child for child, _ in inner)), cost


def _next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _lanes(loop: Node, machine: Machine) -> int:
    """As many as fit a register of the loop's widest data, and no more than a short loop needs."""
    dtypes = {n.operands[0].type.dtype for n in loop.attrs["body"].walk() if n.op in ACCESSES}
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    widest = max(4, *(dtype.itemsize for dtype in floats or dtypes), 0)
    return min(machine.vector_bytes // widest, _next_power_of_two(dims.estimate(trips(loop))))


def _vectors(loop: Node, lanes: int, machine: Machine) -> int:
    body = loop.attrs["body"]
    size, inner = static_cost(body.nodes), list(body.walk())
    is_chained = any(node.op.name in loops.COSTS or node.op is loops.for_ for node in inner)
    needed = -(-dims.estimate(trips(loop)) // lanes)
    # A short loop is best as a single step, which LLVM can keep in registers.
    vectors = MOST_VECTORS if is_chained or size <= SMALL_BODY or needed <= MOST_VECTORS else 2
    if any(node.op is loops.let for node in inner):
        vectors = min(vectors, 2)  # lanes that are moved one by one give LLVM much to compile
    if vectors * sum(node.op is loops.accumulate for node in inner) > machine.vector_registers:
        vectors = min(vectors, 2)  # or the running sums would not stay in registers
    part = loop.attrs.get("part", (0, 0))[1]
    largest = STEP_PER_REGISTER * machine.vector_registers
    while vectors > 1 and (vectors * size > largest or part % (vectors * lanes)):
        vectors //= 2
    return min(vectors, _next_power_of_two(needed))
