"""Pack a matrix once, if each step of a loop multiplies by it.

                                         %0 = alloc
    for t sequential {                   for t sequential {
      kernel { product %h, %w, %z }  →     kernel { product %h, %w, %z, %0 packs=-t }

The first step leaves the panels of `%w` in `%0`, and the later ones find them there. With few rows
in `%h`, as in a recurrent network, packing takes about as long as multiplying.
"""

from nbtrace.backends.cpu.jit import Machine
from nbtrace.backends.cpu.products import kept_elements
from nbtrace.backends.cpu.relayout import VIEWS
from nbtrace.backends.nests import with_body, within, written_by
from nbtrace.ir import Graph, Node, Value, dims, loops

# Each task keeps panels of its own. Unless they are few, all may take twice the matrix's memory.
MOST_GROWTH, FEW_BYTES = 2, 256 * 1024

# A larger matrix comes from main memory at each step, packed or not.
MOST_BYTES = 16 * 1024 * 1024


def kept_panels(graph: Graph, machine: Machine) -> Graph:
    nodes = []
    for node in graph.nodes:
        nodes += _in_loop(node, machine) if node.op is loops.for_ else [node]
    return graph.replace(nodes=nodes)


def _in_loop(loop: Node, machine: Machine) -> list[Node]:
    """The allocations of panels, and then the loop."""
    steps, allocs = list(kept_panels(loop.attrs["body"], machine).nodes), []
    products = {at: product for at, step in enumerate(steps) if (product := _fixed_product(step))}
    if products and not loops.is_branch(loop):
        made = {x for step in steps for x in step.results}
        written = {x for step in within(steps) for y in written_by(step) for x in _memory_of(y)}
        for at, product in products.items():
            matrix = steps[at].operands[steps[at].attrs["body"].inputs.index(product.operands[1])]
            if matrix not in made and written.isdisjoint(_memory_of(matrix)):
                own, steps[at] = _keeping(loop, steps[at], product, machine)
                allocs += own
    return [*allocs, with_body(loop, steps)]


def _fixed_product(step: Node) -> Node | None:
    """A kernel's product, if its sizes are known, and the places of its right operand too."""
    for node in step.attrs["body"].nodes if step.op is loops.kernel else ():
        if node.op is loops.product:
            used = *sum(node.attrs["extents"], ()), *node.operands[1].type.shape
            own = dims.symbols(*sum(node.attrs["axes"], ()))
            return node if dims.symbols(*used, *node.attrs["right"]) <= own else None
    return None


def _memory_of(buffer: Value) -> list[Value]:
    """The buffers that it may be a view of, or else itself."""
    if buffer.node and buffer.node.op in VIEWS:
        return [x for operand in buffer.node.operands for x in _memory_of(operand)]
    return [buffer]


def _keeping(loop: Node, kernel: Node, product: Node, machine: Machine) -> tuple[list[Node], Node]:
    """The allocation of the panels, and the kernel that fills them, unless they are too large."""
    matrix, body = product.operands[1].type, kernel.attrs["body"]
    count = dims.estimate(kernel.attrs["tasks"]) * kept_elements(product, machine)
    most = min(max(MOST_GROWTH * dims.estimate(matrix.nbytes), FEW_BYTES), MOST_BYTES)
    if count * matrix.dtype.itemsize > most:
        return [], kernel
    alloc = Node(loops.alloc, (), {"dtype": matrix.dtype, "shape": (count,)}, product.location)
    panels, attrs = Value(alloc.result.type), {**product.attrs, "packs": -loop.attrs["index"]}
    own = Node(loops.product, [*product.operands, panels], attrs, product.location)
    nodes = [own if node is product else node for node in body.nodes]
    attrs = {**kernel.attrs, "body": body.replace(inputs=[*body.inputs, panels], nodes=nodes)}
    return [alloc], Node(loops.kernel, [*kernel.operands, alloc.result], attrs, kernel.location)
