"""Which nodes may work in the memory of an operand. This is part of `explicit_copies`.

A write is a pure op, whose result is a changed copy. It needs no copy if nothing reads the old
value afterwards. A loop or a branch is such a write too, if all that it does to a value is a chain
of them.
"""

from collections import defaultdict
from collections.abc import Container, Iterator

from nbtrace.ir import Builder, Graph, Node, Value, dims
from nbtrace.ir.rewriting import needed_nodes
from nbtrace.ir.sizes import binders, mentioned
from nbtrace.ops.indexing import is_in_place
from nbtrace.ops.lapack import lapack
from nbtrace.ops.nested_parts import are_disjoint, part_of
from nbtrace.ops.reductions import broadcast
from nbtrace.ops.slicing import slice_, update
from nbtrace.passes.statements import is_free, source_of

# Views that outlive a write are copied in place of the whole, if they are so many times smaller.
SMALL_VIEWS = 4


def overwritten(node: Node) -> list[tuple[int, int]]:
    """The positions of operands, each with that of the result which is computed in its memory."""
    return (
        [(0, 0)] if is_in_place(node) or node.op is lapack else list(node.attrs.get("in_place", ()))
    )


def continued(result: Value) -> Value | None:
    """The operand in whose memory a value is computed."""
    node = result.node
    pairs = overwritten(node) if node else ()
    return next((node.operands[i] for i, j in pairs if node and node.results[j] is result), None)


def versions(value: Value | None) -> Iterator[Value]:
    """Of an array, from this one back to the first that is in the same memory."""
    while value:
        yield value
        value = continued(value)


def reads_first(graph: Graph) -> Graph:
    """Reorder the nodes, so that few old values are read after their writes."""
    return _with_early_reads(_with_late_writes(graph))


def _with_late_writes(graph: Graph) -> Graph:
    """Put off each write whose old value is still to be read, until its result is needed."""
    last_read = {source_of(x): at for at, node in enumerate(graph.nodes) for x in node.operands}
    nodes: list[Node] = []
    waiting: list[Node] = []
    for at, node in enumerate(graph.nodes):
        is_early = any(last_read.get(node.operands[i], 0) > at for i, _ in overwritten(node))
        follows = any(x.node in waiting for x in node.operands)
        goes_on = node.op is update and node.operands[0].node in waiting
        if not node.has_effect and (is_early or goes_on or (follows and is_free(node))):
            waiting.append(node)
        elif follows:
            due = needed_nodes(waiting, node.operands)
            nodes += [*due, node]
            waiting = [other for other in waiting if other not in due]
        else:
            nodes.append(node)
    return graph.replace(nodes=nodes + waiting)


def _with_early_reads(graph: Graph) -> Graph:
    """Bring the remaining reads of an old value ahead of its write, if all of them can go there.

    A loop's forward, for one, computes what it saves after all else.
    """
    earliest: dict[Node | None, int] = {None: 0}  # the first position at which each could stand
    readers: dict[Value, list[Node]] = defaultdict(list)
    positions, fence = {node: at for at, node in enumerate(graph.nodes)}, 0
    for node, at in positions.items():
        fence = at + 1 if node.has_effect or node.op.declares else fence
        own = at + 1 if node.regions or overwritten(node) else fence
        earliest[node] = max([own, *(earliest[x.node] for x in node.operands)])
        for operand in () if is_free(node) else node.operands:
            readers[source_of(operand)].append(node)

    placed: dict[Node, None] = {}
    for node, at in positions.items():
        for old in (node.operands[i] for i, _ in overwritten(node)):
            late = [x for x in readers[old] if positions[x] > at]
            if all(earliest[x] <= at and _makes_no_more(x, old) for x in late):
                placed |= dict.fromkeys(sorted(_unplaced(late, placed), key=positions.__getitem__))
        placed.setdefault(node)
    return graph.replace(nodes=[*placed])


def _makes_no_more(node: Node, than: Value) -> bool:
    return sum(dims.estimate(x.type.size) for x in node.results) <= dims.estimate(than.type.size)


def _unplaced(nodes: list[Node], placed: Container[Node]) -> set[Node]:
    """These nodes and those that they need, as far as they have no place yet."""
    found, stack = set[Node](), [*nodes]
    while stack:
        if (node := stack.pop()) not in placed and node not in found:
            found.add(node)
            stack += (x.node for x in node.operands if x.node)
    return found


def reads_of_latest(graph: Graph) -> Graph:
    """Read a part that the writes so far have left alone from their result, not from the old value.

    It then needs no copy. A single element is as well kept in a register.
    """
    writes: dict[Value, Node] = {}
    builder, values = Builder(), dict[Value, Value]()

    def latest(view: Value) -> Value | None:
        if not (node := view.node) or source_of(view) is view:
            return None
        base = node.operands[0]
        if node.op is slice_ and base in writes and view.type.size != 1:
            while base in writes and are_disjoint(part_of(node), part_of(writes[base])):
                base = writes[base].result
            new = None if base in writes else values[base]
        else:
            new = latest(base)
        return new and builder.emit(node.op, new, **node.attrs)

    for node in graph.nodes:
        builder.location = node.location
        is_read = writes and node.results and not is_free(node)
        if moved := {x: new for x in node.operands if is_read and (new := latest(x))}:
            operands = (moved.get(x) or values.get(x, x) for x in node.operands)
            results = builder.emit_all(node.op, operands, node.attrs)
            values.update(zip(node.results, results, strict=True))
        else:
            builder.replay([node], values)
        if node.op is update:
            writes[node.operands[0]] = node
    return graph.replace(nodes=builder.nodes, outputs=[values.get(x, x) for x in graph.outputs])


def _sizes_of(view: Value) -> Iterator[dims.Variable]:
    while view.node and source_of(view) is not view:
        yield from mentioned(view.node)
        (view,) = view.node.operands


def _under_broadcasts(view: Value) -> Value:
    while view.node and view.node.op is broadcast:
        (view,) = view.node.operands
    return view


class Lifetimes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._bound_at = {x: self._positions[node] for x, node in binders(graph.nodes).items()}
        # For what is stored: where it is read, and as which view.
        self._reads: dict[Value, list[tuple[int, Value]]] = defaultdict(list)
        for position, node in enumerate(graph.nodes):
            if not node.results or source_of(node.results[0]) is node.results[0]:
                for operand in node.operands:
                    self._reads[source_of(operand)].append((position, operand))
        for output in graph.outputs:
            self._reads[source_of(output)].append((len(graph.nodes), output))

    def survivors(self, node: Node, operand: Value) -> list[Value] | None:
        """The small views of an operand that must be copied before a node overwrites it.

        None if it cannot be overwritten at all.
        """
        if source_of(operand) is not operand:
            return None
        reads = self._reads[operand]
        later = [view for at, view in reads if at >= self._positions[node]]
        later.remove(operand)
        views = list(dict.fromkeys(later))
        # A view that is only returned, as one that a step saves is, must be copied anyway.
        extra = {view for at, view in reads if self._positions[node] <= at < len(self._positions)}
        size = sum(dims.estimate(_under_broadcasts(x).type.size) for x in views if x in extra)
        # The copy of what a write moves within its array can often share that write's loop.
        is_moved = node.op is update and views == [node.operands[1]]
        is_small = is_moved or size * SMALL_VIEWS <= dims.estimate(operand.type.size)
        is_small = is_small and operand not in views
        # A view cannot be copied before its place is known.
        is_small = is_small and all(
            self._bound_at.get(x, -1) < self._positions[node] for v in views for x in _sizes_of(v)
        )
        return views if is_small or not views else None

    def origin(self, output: int) -> Value | None:
        """The input that an output is, after writes which could all be done in its memory."""
        value = self._graph.outputs[output]
        if value.node and not self.is_one_output(value):
            return None
        first = self.first_version(value)
        return None if first.node else first

    def first_version(self, value: Value) -> Value:
        """The earliest value in whose memory all the writes that lead to this one could be done."""
        while value.node and (operand := continued(value)):
            if self.survivors(value.node, operand) is None:
                break
            value = operand
        return value

    def is_one_output(self, value: Value) -> bool:
        return self._graph.outputs.count(value) == 1

    def is_spent(self, value: Value, node: Node) -> bool:
        """Whether nothing after this node reads the value."""
        return all(at <= self._positions[node] for at, _ in self._reads[value])
