"""Give each buffer a place. Buffers that are never live together share one.

    %0 = alloc                         %0 = alloc space=arena offset=0
    kernel %x, %0                      kernel %x, %0
    kernel %0, %out            →       kernel %0, %out
    %1 = alloc                         %1 = alloc space=arena offset=0

Buffers between kernels go in the arena, and those inside a kernel in its thread's scratch. Both
are kept from call to call, because fresh pages are slow. Tiny buffers go on the stack, where LLVM
can turn them into registers, and so do those of which a vector loop has one for each lane. A buffer
whose size is read while the program runs is on the heap, and grows when it must.
"""

from collections.abc import Iterable, Iterator, Sequence

from nbtrace.ir import Graph, Node, Value, bounds, dims, loops
from nbtrace.ir.dims import Dim
from nbtrace.passes.target import Target

STACK, SCRATCH, ARENA, HEAP = "stack", "scratch", "arena", "heap"

# A cache line, and the widest vector.
ALIGNMENT = 64


def buffer_planning(graph: Graph, target: Target) -> Graph:
    places: dict[Node, dict[str, object]] = {}
    late = late_symbols(graph)
    for node in _between_kernels(graph):
        if node.op is loops.alloc and not late.isdisjoint(dims.symbols(most_bytes(node))):
            places[node] = {"space": HEAP}
    _plan(graph, ARENA, places, target)
    return _placed(graph, places, {}, {})


def most_bytes(alloc: Node) -> Dim:
    """In any step of the loops around it."""
    size = alloc.result.type.nbytes
    return dims.maximum(bounds.highest(size), 0) if bounds.indices(size) else size


def late_symbols(graph: Graph) -> frozenset[dims.Variable]:
    """Those that have no value before the program runs."""
    return dims.symbols(*(n.attrs["symbol"] for n in graph.walk() if n.op is loops.read))


def _between_kernels(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield from _between_kernels(node.attrs["body"]) if node.op is loops.for_ else [node]


def _is_tiny(buffer: Value, target: Target) -> bool:
    size = buffer.type.nbytes
    return isinstance(size, int) and size < target.stack_bytes


def bytes_needed(graph: Graph, space: str) -> Dim:
    """The size of the arena, or of one thread's scratch, as far as it is known beforehand."""
    late = late_symbols(graph)
    allocs = (n for n in graph.walk() if n.op is loops.alloc and n.attrs["space"] == space)
    ends = dict.fromkeys(node.attrs["offset"] + most_bytes(node) for node in allocs)
    known = [end for end in ends if late.isdisjoint(dims.symbols(end))]
    return dims.round_up(_largest([0, *known]), ALIGNMENT)


def _largest(sizes: Sequence[Dim]) -> Dim:
    """By halves. Symbolic sizes seldom compare, and a long chain would be too deep to evaluate."""
    if half := len(sizes) // 2:
        return dims.maximum(_largest(sizes[:half]), _largest(sizes[half:]))
    return sizes[0]


class _Slots:
    """Pieces of one space, each as large as the largest buffer that it ever holds."""

    def __init__(self) -> None:
        self.sizes: list[Dim] = []
        self.held: dict[Node, int] = {}
        self._free: dict[Dim, list[int]] = {}  # by size. What was freed last comes last.

    def release(self, alloc: Node) -> None:
        size = self.sizes[slot := self.held[alloc]]
        self._free[size] = alike = self._free.pop(size, [])
        alike.append(slot)

    def take(self, alloc: Node) -> None:
        size = most_bytes(alloc)
        # Among slots that fit equally well, the one freed last is the likeliest to be in cache.
        gaps = [(own, own - size) for own, slots in reversed(self._free.items()) if slots]
        comparable = [(own, gap) for own, gap in gaps if isinstance(gap, int)]
        if comparable:
            own, _ = min(comparable, key=lambda pair: abs(pair[1]))
            slot = self._free[own].pop()
            self.sizes[slot] = dims.maximum(own, size)
        else:
            slot = len(self.sizes)
            self.sizes.append(size)
        self.held[alloc] = slot

    def offsets(self) -> Iterator[tuple[Node, Dim]]:
        starts: list[Dim] = [0]
        for size in self.sizes:
            starts.append(starts[-1] + dims.round_up(size, ALIGNMENT))
        return ((alloc, starts[slot]) for alloc, slot in self.held.items())


def _plan(graph: Graph, space: str, places: dict[Node, dict[str, object]], target: Target) -> None:
    slots, planned = _Slots(), set[Graph]()

    def visit(region: Graph, is_per_lane: bool) -> None:
        endings: dict[Node, list[Node]] = {}
        for alloc, last in _last_uses(region).items():
            endings.setdefault(last, []).append(alloc)
        for node in region.nodes:
            if "space" in node.attrs or node in places:
                continue
            if node.op is loops.alloc and (is_per_lane or _is_tiny(node.result, target)):
                places[node] = {"space": STACK}
            elif node.op is loops.alloc:
                slots.take(node)
            elif node.op is loops.kernel and node.attrs["body"] not in planned:
                planned.add(node.attrs["body"])
                _plan(node.attrs["body"], SCRATCH, places, target)
            elif node.op is loops.for_:
                visit(node.attrs["body"], is_per_lane or "lanes" in node.attrs)
            for alloc in filter(slots.held.__contains__, endings.get(node, ())):
                slots.release(alloc)

    visit(graph, is_per_lane=False)
    places.update({alloc: {"space": space, "offset": at} for alloc, at in slots.offsets()})


def _last_uses(region: Graph) -> dict[Node, Node]:
    """For each of a region's own buffers, the last of its nodes to use it, however deep inside."""
    last = {node: node for node in region.nodes if node.op is loops.alloc}
    for node in region.nodes if last else ():
        for value in _operands(node):
            while value.node and value.node.op is loops.subview:
                (value,) = value.node.operands
            if value.node in last:
                last[value.node] = node
    return last


def _operands(node: Node) -> Iterable[Value]:
    inside = () if node.op.closed else (n for region in node.regions for n in region.walk())
    return (operand for user in (node, *inside) for operand in user.operands)


def _placed(
    graph: Graph,
    places: dict[Node, dict[str, object]],
    values: dict[Value, Value],
    bodies: dict[Graph, Graph],
) -> Graph:
    """A copy with the places filled in. Open regions see the new values through `values`.

    Kernels that share a body still do so afterwards, through `bodies`.
    """
    nodes = []
    for node in graph.nodes:
        attrs = {**node.attrs, **places.get(node, {})}
        for name, region in node.attrs.items() if node.regions else ():
            if isinstance(region, Graph):
                if not node.op.closed or region not in bodies:
                    bodies[region] = _placed(region, places, values, bodies)
                attrs[name] = bodies[region]
        nodes.append(Node(node.op, [values.get(v, v) for v in node.operands], attrs, node.location))
        values.update(zip(node.results, nodes[-1].results, strict=True))
    return graph.replace(nodes=nodes, outputs=[values.get(v, v) for v in graph.outputs])
