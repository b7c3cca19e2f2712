"""Ask for the elements of large arrays some time before a vector loop gets to them.

    for j lanes=32 {                   for j lanes=32 {
      %0 = load %x[i,j]          →       prefetch %x at=1000*i+j+512 writes=False
                                         %0 = load %x[i,j]

The CPU does that by itself for a plain sweep. It falls behind where a loop has several streams
and much arithmetic, and it cannot foresee the jump from one step's row to the next step's.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from nbtrace.backends.nests import ACCESSES, map_steps, with_body, within
from nbtrace.ir import Graph, Node, Value, bounds, dims, loops
from nbtrace.ir.dims import Dim
from nbtrace.ir.repeats import once_each
from nbtrace.ir.sizes import bound_symbols

# A smaller array stays in the caches, and gains nothing. A loop's stacks seldom come alone.
LEAST_BYTES, LEAST_STACK_BYTES = 4 * 1024 * 1024, 1024 * 1024

# How far ahead it asks: about what a loop goes through while main memory answers.
AHEAD_BYTES = 4096

# Where each step of an outer loop takes one row of such a length, it asks for the next step's.
SHORTEST_ROW_BYTES, LONGEST_ROW_BYTES = 512, 16 * 1024


def prefetching(graph: Graph) -> Graph:
    return map_steps(graph, {loops.kernel: once_each(_kernel)})


def _kernel(kernel: Node) -> list[Node]:
    body = kernel.attrs["body"]
    pairs = zip(body.inputs, kernel.operands, strict=True)
    far = {x: buffer for x, buffer in pairs if _is_far(buffer, LEAST_BYTES)}
    return [with_body(kernel, _with_prefetches(body.nodes, far)) if far else kernel]


def _is_far(buffer: Value, least: int) -> bool:
    """Whether it is large, or a row of a large stack."""
    size, made = dims.estimate(buffer.type.nbytes), buffer.node
    if made and made.op is loops.choose:
        return any(_is_far(x, least) for x in made.operands)
    if made and made.op is loops.subview and size >= SHORTEST_ROW_BYTES:
        return _is_far(made.operands[0], LEAST_STACK_BYTES)
    return size > least


def _with_prefetches(nodes: Sequence[Node], far: Mapping[Value, Value]) -> Iterator[Node]:
    for node in nodes:
        if node.op is not loops.for_:
            yield node
        elif "lanes" in node.attrs:
            yield with_body(node, [*_prefetches(node, far), *node.attrs["body"].nodes])
        else:
            yield with_body(node, _with_prefetches(node.attrs["body"].nodes, far))


def _prefetches(loop: Node, far: Mapping[Value, Value]) -> Iterator[Node]:
    """One for each array that the loop streams through, ahead of the access that leads."""
    along, inner = dims.variable(loop.attrs["index"]), [*loop.attrs["body"].walk()]
    unknown = frozenset().union(*map(bound_symbols, inner))
    accesses = [x for x in inner if x.op in ACCESSES and x.operands[0] in far]
    # An access in a branch may be rare and far from the others, like the edge of a periodic grid.
    in_branches = {x for node in inner if node.op is loops.if_ for x in within([node])}
    steady = {x.operands[0] for x in accesses if x not in in_branches}
    leading: dict[Value, Dim] = {}
    for node in (x for x in accesses if x not in in_branches or x.operands[0] not in steady):
        buffer, address = node.operands[0], loops.address(node)
        is_stream = dims.stride(address, along) == 1 and unknown.isdisjoint(dims.symbols(address))
        if is_stream and dims.is_nonnegative(address - leading.get(buffer, address)):
            leading[buffer] = address
    for buffer, address in leading.items():
        writes = any(x.operands[0] is buffer and x.op is not loops.load for x in accesses)
        at = address + _ahead(address, along, far[buffer])
        yield Node(loops.prefetch, [buffer], {"at": at, "writes": writes}, loop.location)


def _ahead(address: Dim, along: dims.Variable, buffer: Value) -> int:
    """In elements. The short rows of a stack follow each other, in the backward loop downwards."""
    itemsize, made = buffer.type.dtype.itemsize, buffer.node
    if made and made.op is loops.subview:
        row = _per_step(made.attrs["at"] * buffer.type.size)
        if _is_short(row * itemsize):
            return row * math.ceil(AHEAD_BYTES / abs(row * itemsize))
    is_plain = dims.symbols(address) == {*bounds.indices(address), along}
    row = _per_step(address) if is_plain else 0
    return row if _is_short(row * itemsize) else AHEAD_BYTES // itemsize


def _per_step(position: Dim) -> int:
    """How far it moves with each step of the innermost loop that moves it. 0 if that is unknown."""
    steps = bounds.indices(position)
    stride = dims.stride(position, steps[-1]) if steps else 0
    return stride if isinstance(stride, int) else 0


def _is_short(row_bytes: int) -> bool:
    return SHORTEST_ROW_BYTES <= abs(row_bytes) <= LONGEST_ROW_BYTES
