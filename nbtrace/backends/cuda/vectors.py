"""Give each thread of a simple sweep a few neighbouring elements, which it loads as one vector.

    for i < 4096 {                     for i < 1024 {
      %0 = load %x[i]        →           %held = (load %x[4*i] lanes=4, ..., load %x[4*i+3])
      ...                                for lane < 4 { %0 = load %held[lane] ... }

A thread then has four times as many bytes in flight, which is what fills the memory's bandwidth.
"""

from nbtrace.backends.cuda.code import Code, as_kernel, inside, opened, roots, sites, variable
from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.cuda.spreading import perfect_nest, work
from nbtrace.backends.nests import map_steps, rebuilt, substituted, with_body, within
from nbtrace.ir import Graph, Node, Value, dims, loops

VECTOR_BYTES, MOST_LANES = 16, 4

# An element that takes more than this, in the units of `loops.COSTS`, does not wait for memory.
MOST_WORK = 150


def vectors(graph: Graph, machine: Machine) -> Graph:
    def rule(kernel: Node) -> list[Node]:
        nodes = opened(kernel)
        nest = perfect_nest(nodes)
        if "thread" in kernel.attrs or work(nodes) <= machine.small_work or not nest:
            return [kernel]
        if not (new := _in_vectors(nest[-1])):
            return [kernel]
        for loop in reversed(nest[:-1]):
            new = with_body(loop, [new])
        return [as_kernel(kernel.attrs["body"].name, [new], kernel.location)]

    return map_steps(graph, {loops.kernel: rule})


def _is_aligned(buffer: Value) -> bool:
    """Whole buffers are."""
    node = buffer.node
    if node and node.op is loops.subview and buffer.type.nbytes % VECTOR_BYTES != 0:
        return False
    return not node or all(map(_is_aligned, node.operands))


def _in_vectors(loop: Node) -> Node | None:
    body, index = inside(loop), loop.attrs["index"]
    if loop.attrs["kind"] == loops.SEQUENTIAL or work(body) > MOST_WORK:
        return None
    accesses = [site.node for site in sites(body)]
    along = [
        node
        for node in body
        if node.op in (loops.load, loops.store)
        and node.attrs["index"][-1:]
        and dims.stride(node.attrs["index"][-1], variable(loop)) == 1
        and dims.stride(loops.address(node), variable(loop)) == 1
        and _is_aligned(node.operands[0])
    ]
    widest = max((node.operands[0].type.dtype.itemsize for node in along), default=0)
    lanes = min(VECTOR_BYTES // widest, MOST_LANES) if along else 0
    along = [node for node in along if (loops.address(node) - index) % lanes == 0]
    if (
        not along
        or loop.attrs["extent"] % lanes != 0
        or any(node.op in (loops.for_, loops.alloc, loops.let) for node in within(body))
        or not _may_reorder(accesses, along, loop)
    ):
        return None

    code, lane = Code(loop.location), dims.symbol("lane")
    held = {node: code.alloc(node.operands[0].type.dtype, (lanes,)) for node in along}

    def element(node: Node, number: int) -> dict[str, object]:
        own = substituted(node, {variable(loop): index * lanes + number})
        return {"index": own.attrs["index"]} | ({} if number else {"lanes": lanes})

    def in_registers(node: Node) -> Node:
        if node not in held:
            return substituted(node, {variable(loop): index * lanes + lane})
        return Node(node.op, [held[node], *node.operands[1:]], {"index": (lane,)}, node.location)

    for node in (node for node in along if node.op is loops.load):
        values = [code.emit(loops.load, node.operands[0], **element(node, i)) for i in range(lanes)]
        for number, value in enumerate(values):
            code.store(held[node], value, (number,))
    with code.loop(lanes, loops.SEQUENTIAL, lane):
        code.nodes += rebuilt(body, {}, in_registers)
    for node in (node for node in along if node.op is loops.store):
        values = [code.load(held[node], (number,)) for number in range(lanes)]
        for number, value in enumerate(values):
            code.emit_all(loops.store, [node.operands[0], value], element(node, number))
    return with_body(loop, code.nodes, extent=loop.attrs["extent"] // lanes)


def _may_reorder(accesses: list[Node], along: list[Node], loop: Node) -> bool:
    """Whether those `along` the loop can go first, if they are loads, and else last."""
    for position, node in enumerate(accesses):
        own, is_moving = (
            roots(node.operands[0]),
            variable(loop) in dims.symbols(*node.attrs["index"]),
        )
        if node.op is loops.accumulate and is_moving:
            return False
        if node.op is not loops.load:
            others = [x for x in accesses if x is not node and own & roots(x.operands[0])]
            is_last = all(x in along and x in accesses[:position] for x in others)
            if others and not (node in along and is_last):
                return False
    return True
