"""Cut large kernels and products into tasks for the threads.

    kernel %x, %sum {                  kernel %x, %partials tasks=64 task=t {
      for i < n reduction {     →        for i < n reduction part=(t*c,c) { ...
                                       kernel %partials, %sum { ...

The cuts depend on sizes alone, never on the number of threads. Where tasks would accumulate into
the same place, each gets a copy of it, and a second kernel combines the copies in order. So
results are identical on any number of threads.
"""

from collections.abc import Callable, Sequence

from nbtrace.backends.cpu.collapse import collapse, collapsed
from nbtrace.backends.cpu.costs import work
from nbtrace.backends.cpu.jit import Machine
from nbtrace.backends.cpu.nests import map_steps, with_body
from nbtrace.backends.cpu.products import choose_tile, depth_cuts
from nbtrace.backends.cpu.vectorise import best_schedule, vectorise
from nbtrace.ir import Builder, Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim, Expr, Shape

# In the units of `loops.COSTS`: a few microseconds, against a fraction of one to claim a task.
LEAST_TASK_WORK = 12_000

# Enough for threads of unequal speed to finish together, and few enough to combine quickly.
MOST_TASKS = 64

# A task does this much work for each element of the copies that it needs. For the sake of having
# a few tasks at all, it may do less.
WORK_PER_COPIED_ELEMENT = 256
FEW_TASKS, LEAST_WORK_PER_COPIED_ELEMENT = 8, 16


def parallelise(graph: Graph, machine: Machine) -> Graph:
    return map_steps(
        graph,
        {
            loops.kernel: lambda kernel: _split_kernel(kernel, machine),
            loops.product: lambda product: _split_product(product, machine),
        },
    )


def _split_kernel(kernel: Node, machine: Machine) -> list[Node]:
    body = kernel.attrs["body"]
    loop = body.nodes[0] if len(body.nodes) == 1 else None
    if loop is None or loop.op is not loops.for_ or loop.attrs["kind"] == loops.SEQUENTIAL:
        return [kernel]
    # The loops over a tile's rows are as much the task's own as the loop over the tiles.
    parts = (node for node in loop.attrs["body"].nodes if "part" in node.attrs)
    own = {node.attrs["index"] for node in (loop, *parts)}
    shared = {
        node.operands[0]: node
        for node in body.walk()
        if node.op is loops.accumulate
        and node.operands[0] in body.inputs
        and own.isdisjoint(node.attrs["index"])
    }
    extent, lanes = loop.attrs["extent"], loop.attrs.get("lanes", 1)
    copied = dims.total(buffer.type.size for buffer in shared)
    most = _task_count(work(loop), copied)
    if isinstance(most, int) and most < 2:
        return [kernel]
    length = dims.maximum(dims.ceil_divide(extent, dims.maximum(most, 1) * lanes), 1) * lanes
    task, tasks = dims.symbol("task"), dims.ceil_divide(extent, length)

    # The task's copies take the place of the shared buffers among the kernel's operands.
    before, start, after = Builder(), Builder(), Builder()
    before.location = start.location = after.location = kernel.location
    operands = dict(zip(body.inputs, kernel.operands, strict=True))
    vector_indices = {n.attrs["index"] for n in body.walk() if n.attrs.get("lanes", 1) > 1}
    copies: dict[Value, tuple[Value, list[int]]] = {}
    for buffer, site in shared.items():
        # Whatever the buffer's own layout, the copy has the vector loop's axis last.
        index, combine = site.attrs["index"], site.attrs["combine"]
        # Rotating keeps neighbours together, as the index of a collapsed loop needs.
        turn = max((a + 1 for a, entry in enumerate(index) if entry in vector_indices), default=0)
        order = [*range(turn, len(index)), *range(turn)]
        shape = (tasks, *_permuted(buffer.type.shape, order))
        partials = before.emit(loops.alloc, dtype=buffer.type.dtype, shape=shape)
        parameter = Value(partials.type, name="partials")
        copies[buffer] = parameter, order
        _fill(start, parameter, task, combine, machine)
        _combine(after, partials, operands.pop(buffer), order, combine)
        operands[parameter] = partials

    def redirected(node: Node) -> list[Node]:
        if node.operands[0] not in copies:
            return [node]
        parameter, order = copies[node.operands[0]]
        attrs = {**node.attrs, "index": (task, *_permuted(node.attrs["index"], order))}
        return [Node(node.op, [parameter, node.operands[1]], attrs, node.location)]

    inner = map_steps(loop.attrs["body"], {loops.accumulate: redirected})
    part = with_body(loop, inner.nodes, part=(task * length, length))
    attrs = {"body": Graph(body.name, operands, [*start.nodes, part], ()), "task": task}
    before.emit_all(loops.kernel, operands.values(), {**attrs, "tasks": tasks})
    return before.nodes + _scheduled(after, machine)


def _task_count(total: Dim, copied: Dim) -> Dim:
    def affordable(per_element: int, most: int) -> Dim:
        return dims.minimum(total // (LEAST_TASK_WORK + per_element * copied), most)

    count = affordable(WORK_PER_COPIED_ELEMENT, MOST_TASKS)
    if copied != 0:
        count = dims.maximum(count, affordable(LEAST_WORK_PER_COPIED_ELEMENT, FEW_TASKS))
    return count // 2 * 2  # an odd one would leave one of two threads idle


def _split_product(product: Node, machine: Machine) -> list[Node]:
    left, right, out = product.operands
    tile = choose_tile(product, machine)
    attrs = {**product.attrs, "tile": tile}
    cuts = depth_cuts(product, tile)
    if cuts == 1:
        return [Node(loops.product, product.operands, attrs, product.location)]
    before, after = Builder(), Builder()
    before.location = after.location = product.location
    partials = before.emit(loops.alloc, dtype=out.type.dtype, shape=(cuts, *out.type.shape))
    before.emit_all(loops.product, [left, right, partials], attrs)
    _combine(after, partials, out, range(len(out.type.shape)), "add", onto=False)
    return before.nodes + _scheduled(after, machine)


def _scheduled(builder: Builder, machine: Machine) -> list[Node]:
    graph = vectorise(collapse(Graph("", (), builder.nodes, ())), machine)
    return list(parallelise(graph, machine).nodes)


def _permuted(entries: Shape, order: Sequence[int]) -> Shape:
    return tuple(entries[axis] for axis in order)


def _nest(
    builder: Builder,
    shape: Shape,
    kind: str,
    emit: Callable[[Builder, Shape], None],
    at: Shape = (),
) -> None:
    """Loops over a shape, around what `emit` adds for one index."""
    if len(at) == len(shape):
        emit(builder, at)
        return
    index, inner = dims.symbol("i"), Builder()
    inner.location = builder.location
    _nest(inner, shape, kind, emit, (*at, index))
    body = Graph("", (), inner.nodes, ())
    attrs = {"index": index, "extent": shape[len(at)], "kind": kind, "body": body}
    builder.emit_all(loops.for_, (), attrs)


def _store_identity(builder: Builder, buffer: Value, index: Shape, combine: str) -> None:
    value = builder.emit(loops.constant, value=loops.identity(combine, buffer.type.dtype))
    builder.emit_all(loops.store, [buffer, value], {"index": index})


def _fill(builder: Builder, partials: Value, task: Expr, combine: str, machine: Machine) -> None:
    nest = Builder()
    nest.location = builder.location

    def emit(inner: Builder, at: Shape) -> None:
        _store_identity(inner, partials, (task, *at), combine)

    _nest(nest, partials.type.shape[1:], loops.PARALLEL, emit)
    builder.nodes += [best_schedule(collapsed(node), machine)[0] for node in nest.nodes]


def _combine(
    builder: Builder,
    partials: Value,
    out: Value,
    order: Sequence[int],
    combine: str,
    onto: bool = True,
) -> None:
    """A kernel that combines the copies into `out`, or `onto` what is there."""
    source, destination = Value(partials.type, name="partials"), Value(out.type, name=out.name)

    def element(inner: Builder, at: Shape) -> None:
        place = tuple(at[order.index(axis)] for axis in range(len(at)))

        def term(innermost: Builder, copy: Shape) -> None:
            value = innermost.emit(loops.load, source, index=(*copy, *at))
            attrs = {"index": place, "combine": combine}
            innermost.emit_all(loops.accumulate, [destination, value], attrs)

        if not onto:
            _store_identity(inner, destination, place, combine)
        _nest(inner, partials.type.shape[:1], loops.REDUCTION, term)

    nest = Builder()
    nest.location = builder.location
    _nest(nest, partials.type.shape[1:], loops.PARALLEL, element)
    body = Graph("combine", [source, destination], nest.nodes, ())
    builder.emit_all(loops.kernel, [partials, out], {"body": body})
