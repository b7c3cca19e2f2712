"""Decide where each buffer inside a kernel lives.

- Made inside a loop across threads, it is one thread's own.
- Small, and written by all threads alike, it is repeated in each thread's registers.
- If each element is touched by one thread alone, the threads hold it in registers between them.
  So a row of a softmax is read from memory once.
- Otherwise it is in shared memory, or if that is full, in the device's main memory.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from nbtrace.backends.cuda.code import (
    BLOCK_SCRATCH,
    REGISTERS,
    SHARED,
    THREAD_SCRATCH,
    Site,
    inside,
    is_private,
    is_spread,
    sites,
    variable,
)
from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.cuda.spreading import widest
from nbtrace.backends.nests import map_steps, rebuilt, with_attrs, with_body, within
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim, Variable
from nbtrace.ir.sizes import bound_symbols
from nbtrace.ops.reductions import without

# The most elements of one buffer in a thread's registers, and the most bytes of all that the
# threads hold between them: a third of what a thread can have.
MOST_IN_REGISTERS, REGISTER_BYTES = 32, 384

# The most elements of a buffer of which every thread has a copy.
MOST_REPEATED = 12

# The driver reserves local memory for every thread that the GPU can hold, and keeps it.
MOST_LOCAL_BYTES = 2048

_POSITION = dims.symbol("position")


def storage(graph: Graph, machine: Machine) -> Graph:
    return map_steps(
        graph, {loops.kernel: lambda k: [k if "thread" in k.attrs else _placed(k, machine)]}
    )


def varying_symbols(kernel: Node) -> frozenset[Variable]:
    return frozenset().union(*map(bound_symbols, within([kernel])))


def owner(site: Site, varying: frozenset[Variable]) -> Hashable:
    """For an access in a loop across threads, how the element says which thread touches it.

    Two accesses with equal owners touch an element from the same thread. None means unknown.
    """
    assert site.spread
    own = variable(site.spread)
    entries = [(a, x) for a, x in enumerate(site.node.attrs["index"]) if own in dims.symbols(x)]
    if "scatters" in site.node.attrs or any(dims.symbols(x) & varying != {own} for _, x in entries):
        return None
    return tuple((axis, dims.substitute(x, {own: _POSITION})) for axis, x in entries) or None


def _is_within(size: Dim, most: int) -> bool:
    return isinstance(size, int) and size <= most


def _placed(kernel: Node, machine: Machine) -> Node:
    nodes = inside(kernel)
    threads = machine.threads_for(widest(nodes)) if any(map(is_spread, within(nodes))) else 1
    threads = kernel.attrs.get("threads", threads)
    accesses: dict[Value, list[Site]] = defaultdict(list)
    for site in sites(nodes):
        accesses[site.buffer].append(site)

    edits: dict[Node, dict] = {}
    varying, registers, shared = varying_symbols(kernel), REGISTER_BYTES, machine.shared_bytes
    for declaration in sites(nodes, [loops.alloc]):
        alloc = declaration.node
        type, own = alloc.result.type, accesses[alloc.result]
        is_uniform = not any(site.spread for site in own if site.node.op is not loops.load)
        if is_private(alloc.result) or declaration.spread:
            fits = _is_within(type.nbytes, MOST_LOCAL_BYTES)
            edits[alloc] = {"space": REGISTERS if fits else THREAD_SCRATCH}
        elif is_uniform and _is_within(type.size, MOST_REPEATED):
            edits[alloc] = {"space": REGISTERS}
        elif (held := _held(alloc, own, varying, threads)) and (
            size := dims.estimate(dims.product(held[alloc]["shape"])) * type.dtype.itemsize
        ) <= registers:
            edits |= held
            registers -= size
        elif _is_within(type.nbytes, shared):
            edits[alloc] = {"space": SHARED}
            shared -= dims.estimate(dims.round_up(type.nbytes, 8))
        else:
            edits[alloc] = {"space": BLOCK_SCRATCH}

    values: dict[Value, Value] = {}

    def edited(node: Node) -> Node:
        operands = [values.get(v, v) for v in node.operands]
        return Node(node.op, operands, {**node.attrs, **edits.get(node, {})}, node.location)

    return with_attrs(with_body(kernel, rebuilt(nodes, values, edited)), threads=threads)


def _held(
    alloc: Node, accesses: Sequence[Site], varying: frozenset[Variable], threads: int
) -> dict[Node, dict] | None:
    """The changes that leave each thread with its own elements of a buffer, if it has such."""
    spreads = [site.spread for site in accesses if site.spread]
    if not accesses or len(spreads) < len(accesses):
        return None
    first, *others = {owner(site, varying) for site in accesses}
    counts = [loop.attrs["extent"] for loop in spreads]
    if others or not isinstance(first, tuple) or not all(isinstance(n, int) for n in counts):
        return None
    axes = tuple(axis for axis, _ in first)
    shape = (-(-max(counts) // threads), *without(alloc.result.type.shape, axes))
    if not _is_within(dims.product(shape), MOST_IN_REGISTERS):
        return None
    edits: dict[Node, dict] = {alloc: {"space": REGISTERS, "shape": shape}}
    for site, loop in zip(accesses, spreads, strict=True):
        rest = without(site.node.attrs["index"], axes)
        edits[site.node] = {"index": (loop.attrs["index"] // threads, *rest)}
    return edits
