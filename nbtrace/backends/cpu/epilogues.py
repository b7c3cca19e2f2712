"""Cut each product into tasks, and let each task go on to the kernel that reads its result.

    product %x, %w, %0                 kernel %x, %w, %0, %b, %out tasks=8 task=t {
    kernel %0, %b, %out {      →         product %x, %w, %0 task=t tile=(132,64,784)
      for i { for j {                    for i part=(...) { for j part=(...) {

The bias, the activation or its gradient then finds the tile in the cache of the thread that has
just written it. A kernel that needs whole rows can join if a task has whole rows.
"""

import functools
from collections.abc import Sequence

from nbtrace.backends.cpu.jit import Machine
from nbtrace.backends.cpu.partials import combine_copies, shared_places, with_copies
from nbtrace.backends.cpu.products import choose_tile, depth_cuts, task_count, task_place
from nbtrace.backends.nests import ACCESSES, with_attrs, with_body, with_symbols, within, written_by
from nbtrace.ir import Builder, Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Shape
from nbtrace.ir.repeats import Repeats, step_key

# A kernel with shorter rows than this is better vectorised across them, which a tile would prevent.
FEWEST_COLUMNS = 32

# A task's copies of what the kernel accumulates must be this many times smaller than its tile.
SMALL_COPIES = 8

# A product waits for its reader past no more nodes than this, since its operands stay alive.
FURTHEST_READER = 16


def epilogues(graph: Graph, machine: Machine) -> Graph:
    nodes: list[Node] = []
    pending, repeats = list(reversed(graph.nodes)), Repeats()
    while pending:
        node = pending.pop()
        if node.op is loops.for_:
            nodes.append(with_body(node, epilogues(node.attrs["body"], machine).nodes))
        elif node.op is not loops.product:
            nodes.append(node)
        else:
            position = _first_reader(node, pending)
            steps = [node] if position is None else [node, pending[position]]
            buffers = [buffer for step in steps for buffer in step.operands]
            make = functools.partial(_with_epilogue, machine, *steps)
            if position is not None and (joined := repeats(_key(steps), buffers, make)):
                pending[position : position + 1] = reversed(joined)
            else:
                make = functools.partial(_with_epilogue, machine, node)
                nodes += repeats(_key([node]), node.operands, make)
    return graph.replace(nodes=nodes)


def _key(steps: Sequence[Node]) -> tuple[object, ...]:
    return tuple(map(step_key, steps))


def _with_epilogue(machine: Machine, product: Node, reader: Node | None = None) -> list[Node]:
    """A product cut into tasks. With a reader that cannot join those, nothing."""
    tile = choose_tile(product, machine, has_epilogue=reader is not None)
    product = with_attrs(product, tile=tile, task=dims.symbol("task"))
    return (_joined(product, reader) or []) if reader else _alone(product)


def _first_reader(product: Node, pending: Sequence[Node]) -> int | None:
    """The position, among the later nodes in reverse, of a kernel that the product can wait for.

    It cannot wait past a loop, or past a step that may overwrite one of its operands.
    """
    out = product.operands[2]
    for position in reversed(range(max(len(pending) - FURTHEST_READER, 0), len(pending))):
        node = pending[position]
        if out in node.operands:
            return position if node.op is loops.kernel and "task" not in node.attrs else None
        if node.op is loops.for_ or not written_by(node).isdisjoint(product.operands):
            return None
    return None


def _in_kernel(product: Node, name: str, buffers: dict[Value, Value], rest: Sequence[Node]) -> Node:
    """`buffers` maps operands to the kernel's parameters."""
    for operand in product.operands:
        buffers.setdefault(operand, Value(operand.type, name=operand.name))
    inner = Node(
        loops.product, [buffers[v] for v in product.operands], product.attrs, product.location
    )
    body = Graph(name, buffers.values(), [inner, *rest], ())
    attrs = {"body": body, "task": product.attrs["task"], "tasks": task_count(product)}
    return Node(loops.kernel, buffers, attrs, product.location)


def _alone(product: Node) -> list[Node]:
    left, right, out = product.operands
    cuts = depth_cuts(product, product.attrs["tile"])
    if cuts == 1:
        return [_in_kernel(product, "product", {}, [])]
    builder = Builder()
    builder.location = product.location
    partials = builder.emit(loops.alloc, dtype=out.type.dtype, shape=(cuts, *out.type.shape))
    product = Node(loops.product, [left, right, partials], product.attrs, product.location)
    builder.add(_in_kernel(product, "product", {}, []))
    combine_copies(builder, partials, out, range(len(out.type.shape)), "add", onto=False)
    return builder.nodes


def _joined(product: Node, kernel: Node) -> list[Node] | None:
    body, tile = kernel.attrs["body"], product.attrs["tile"]
    buffers = dict(zip(kernel.operands, body.inputs, strict=True))
    batch, rows, columns, _ = product.attrs["extents"]
    m, n = dims.product(rows), dims.product(columns)
    found = _perfect_nest(body.nodes, batch + rows)
    if not found or depth_cuts(product, tile) != 1 or dims.estimate(n) < FEWEST_COLUMNS:
        return None
    own, nodes = found
    _, entry, i, j = task_place(product)
    if not dims.is_nonnegative(tile[1] - n):
        across = _perfect_nest(nodes, columns)
        if not across or len(columns) != 1:
            return None
        own += across[0]
        nodes = [with_body(nodes[0], across[1], part=(j * tile[1], tile[1]))]
    out = buffers[product.operands[2]]
    inputs = {buffers.get(operand) for operand in product.operands}
    for node in within(nodes):
        is_access = node.op in ACCESSES and node.operands[0] in inputs
        if node.op is loops.check or (is_access and node.op is not loops.load):
            return None
        if is_access and node.operands[0] is out and node.attrs["index"][: len(own)] != own:
            return None
    shared = shared_places(kernel, lambda indices: all({*own} - {0} <= {*x} for x in indices))
    copied = dims.total(buffer.type.size for buffer in shared)
    if SMALL_COPIES * dims.estimate(copied) > min(tile[0], dims.estimate(m)) * tile[1]:
        return None

    # One loop stands for all the axes of the rows. It is sequential so that it stays as it is.
    row = dims.symbol("i")
    places = zip(own, dims.unravel(entry, batch) + dims.unravel(row, rows), strict=False)
    symbols = {dims.variable(index): at for index, at in places if isinstance(index, dims.Expr)}
    inner = Graph("", (), with_symbols(nodes, symbols), ())
    attrs = {"index": row, "extent": m, "kind": loops.SEQUENTIAL, "part": (i * tile[0], tile[0])}
    loop = Node(loops.for_, (), {**attrs, "body": inner}, kernel.location)
    joint = _in_kernel(product, f"product_{body.name}", buffers, [loop])
    before, start, joint, after = with_copies(joint, shared)
    return [*before, with_body(joint, [*start, *joint.attrs["body"].nodes]), *after]


def _perfect_nest(nodes: Sequence[Node], extents: Shape) -> tuple[Shape, Sequence[Node]] | None:
    """If the nodes are nothing but loops of these extents: their indices, and what is inside."""
    indices: Shape = ()
    for extent in extents:
        if extent == 1:
            indices += (0,)
            continue
        if len(nodes) != 1 or nodes[0].op is not loops.for_:
            return None
        attrs = nodes[0].attrs
        if attrs["extent"] != extent or attrs["kind"] == loops.SEQUENTIAL:
            return None
        indices, nodes = (*indices, attrs["index"]), attrs["body"].nodes
    return indices, nodes
