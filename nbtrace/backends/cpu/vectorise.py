"""Choose the vector loops of each kernel, by estimated cost.

    for i < 1024 reduction {           for i < 1024 reduction {
      for j < 1024 reduction {   →       for j < 1024 reduction lanes=8 {

Along any path through a nest at most one loop is a vector loop. The innermost usually wins, since
it is contiguous. An outer one wins where the inner loops are short or sequential.
"""

from collections.abc import Callable, Iterable

from nbtrace.backends.cpu.jit import Machine
from nbtrace.ir import dims, loops
from nbtrace.ir.dims import Dim
from nbtrace.ir.graph import Graph, Node
from nbtrace.passes.buffer_planning import is_on_stack

# In the units of `loops.COSTS`.
MEMORY_COST = 2
LANE_REDUCTION_COST = 10

# A loop takes two hardware vectors a step, which hides the latency of its chains of arithmetic,
# if it has at least this many such steps and is not so large that its registers would spill.
FEWEST_DOUBLE_STEPS = 2
LARGEST_DOUBLED_BODY = 200

_ACCESSES = (loops.load, loops.store, loops.accumulate)


def vectorise(graph: Graph, machine: Machine) -> Graph:
    def scheduled(kernel: Node) -> list[Node]:
        return [
            with_body(kernel, (best_schedule(n, machine)[0] for n in kernel.attrs["body"].nodes))
        ]

    return map_steps(graph, {loops.kernel: scheduled})


def with_body(node: Node, nodes: Iterable[Node], **attrs: object) -> Node:
    body = node.attrs["body"].replace(nodes=nodes)
    return Node(node.op, node.operands, {**node.attrs, **attrs, "body": body}, node.location)


def map_steps(graph: Graph, rules: dict[object, Callable[[Node], list[Node]]]) -> Graph:
    """Replace nodes that have no results, through nested loops."""
    nodes = []
    for node in graph.nodes:
        if node.op is loops.for_:
            nodes.append(with_body(node, map_steps(node.attrs["body"], rules).nodes))
        else:
            nodes += rules[node.op](node) if node.op in rules else [node]
    return graph.replace(nodes=nodes)


def work(node: Node) -> Dim:
    """The cost of a scheduled node, in terms of the program's sizes."""
    if node.op is loops.for_:
        steps = dims.ceil_divide(node.attrs["extent"], node.attrs.get("lanes", 1))
        return steps * step_work(node)
    inner = dims.total(work(n) for region in node.regions for n in region.nodes)
    return inner + (MEMORY_COST if node.op in _ACCESSES else _arithmetic_cost(node))


def step_work(loop: Node) -> Dim:
    return dims.total(map(work, loop.attrs["body"].nodes))


def _arithmetic_cost(node: Node) -> int:
    is_free = node.op in (loops.constant, loops.alloc, loops.let)
    return 0 if is_free else loops.COSTS.get(node.op.name, 1)


def best_schedule(node: Node, machine: Machine) -> tuple[Node, float]:
    """The cheapest schedule of a node outside any vector loop, and its cost."""
    if node.op is not loops.for_:
        return node, dims.estimate(work(node))
    body, extent = node.attrs["body"], dims.estimate(node.attrs["extent"])
    inner = [best_schedule(child, machine) for child in body.nodes]
    scalar_cost = extent * sum(cost for _, cost in inner)
    lanes = _lanes(node, machine)
    if lanes > 1 and _can_vectorise(node):
        index = dims.variable(node.attrs["index"])
        once, each = _vector_costs(body, {index}, index, lanes, nested=frozenset())
        cost = once + -(-extent // lanes) * each
        if cost < scalar_cost:
            is_long = extent >= 2 * lanes * FEWEST_DOUBLE_STEPS
            is_small = each <= LARGEST_DOUBLED_BODY
            return with_body(
                node, body.nodes, lanes=lanes * (2 if is_long and is_small else 1)
            ), cost
    return with_body(node, (child for child, _ in inner)), scalar_cost


def _lanes(loop: Node, machine: Machine) -> int:
    """As many as fit a register of the loop's widest data, and no more than a short loop needs."""
    dtypes = {n.operands[0].type.dtype for n in loop.attrs["body"].walk() if n.op in _ACCESSES}
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    widest = max(4, *(dtype.itemsize for dtype in floats or dtypes), 0)
    needed = 1 << max(dims.estimate(loop.attrs["extent"]) - 1, 0).bit_length()
    return min(machine.vector_bytes // widest, needed)


def _can_vectorise(loop: Node) -> bool:
    inner = list(loop.attrs["body"].walk())
    return loop.attrs["kind"] != loops.SEQUENTIAL and all(
        is_on_stack(node.result) for node in inner if node.op is loops.alloc
    )


def _vector_costs(
    body: Graph, varying: set[object], index: dims.Variable, lanes: int, nested: frozenset[object]
) -> tuple[float, float]:
    """The costs once per loop and per step. `nested` has the indices of the loops in between."""
    once = each = 0.0
    for node in body.nodes:
        if node.op is loops.alloc:
            varying.add(node.result)
        elif node.op is loops.let:
            varying.add(dims.variable(node.attrs["symbol"]))
        is_loop = node.op is loops.for_
        inside = nested | dims.symbols(node.attrs["index"]) if is_loop else nested
        for region in node.regions:
            inner_once, inner_each = _vector_costs(region, varying, index, lanes, inside)
            once += inner_once
            each += inner_each * (dims.estimate(node.attrs["extent"]) if is_loop else 1)
        if node.op not in _ACCESSES:
            each += _arithmetic_cost(node)
            continue
        address = loops.address(node)
        is_computed = not varying.isdisjoint(dims.symbols(address) - {index})
        step = None if is_computed else dims.stride(address, index)
        if node.op is loops.accumulate and step == 0 and node.operands[0] not in varying:
            # It stays in a vector register only if no inner loop moves it.
            stays = nested.isdisjoint(dims.symbols(address))
            once += LANE_REDUCTION_COST * stays
            each += 1 if stays else LANE_REDUCTION_COST
        else:
            each += MEMORY_COST * (1 if step in (0, 1, -1) else lanes / 2 + 1)
    return once, each
