"""Choose the arguments that a program writes in place. This is part of `explicit_copies`.

    %0 = subtract %p, %step            %0 = subtract %p, %step
    %1 = write_back %p, %0      →      %1 = update %p, %0
    return %1                          return %1

Such a write waits until nothing can fail any more. So a call that raises has changed nothing, and
can be run again. And it stores only what the function has assigned to, since another thread may be
writing the rest.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from nbtrace.control.repeat import sized
from nbtrace.ir import Builder, Graph, Node, Value
from nbtrace.ir.rewriting import needed_nodes
from nbtrace.ir.sizes import late_sizes
from nbtrace.ops import elementwise as ew
from nbtrace.ops.effects import host_op
from nbtrace.ops.indexing import is_in_place
from nbtrace.ops.memory import write_back
from nbtrace.ops.slicing import concatenate, update
from nbtrace.passes.ownership import Lifetimes, overwritten, reads_first, versions
from nbtrace.passes.statements import is_free, source_of


class Write(NamedTuple):
    """An output that is the new value of an input.

    Attributes:
        is_whole: The function has assigned to every element.
        is_private: Nobody else has the input's memory, so the output need not end up there.
    """

    output: int
    input: int
    is_whole: bool
    is_private: bool


def writes_back(graph: Graph, writes: Sequence[Write]) -> Graph:
    """Mark the writes. Complex arrays are taken apart and joined again, so never in place."""
    builder, outputs = Builder(), list(graph.outputs)
    for write in writes:
        old, new = graph.inputs[write.input], outputs[write.output]
        if not old.type.is_complex and old.type == new.type:
            is_whole = write.is_whole or write.is_private
            builder.location = new.node.location if new.node else None
            outputs[write.output] = builder.emit(write_back, old, new, is_whole=is_whole)
    return graph.replace(nodes=[*graph.nodes, *builder.nodes], outputs=outputs)


def donated(graph: Graph) -> tuple[Graph, set[Value]]:
    """The graph without its marks, and the inputs that it may overwrite."""
    marks = {j: x.node for j, x in enumerate(graph.outputs) if x.node and x.node.op is write_back}
    if not marks:
        return graph, set()
    early = set(needed_nodes(graph.nodes, (), roots=[*filter(may_fail, graph.nodes)]))
    outputs = [marks[j].operands[1] if j in marks else x for j, x in enumerate(graph.outputs)]
    nodes = [node for node in graph.nodes if node.op is not write_back]
    lifetimes = Lifetimes(reads_first(graph.replace(nodes=nodes, outputs=outputs)))
    chosen: dict[int, Value] = {}
    stores: dict[Value, Node] = {}  # from a value to the mark of the input that it is stored in
    for j, mark in marks.items():
        (old, new), chain = mark.operands, [*versions(mark.operands[1])]
        is_chain = chain[-1] is old and early.isdisjoint(x.node for x in chain)
        if is_chain and lifetimes.origin(j) is old:
            chosen |= {j: old} if mark.attrs["is_whole"] or _is_exact(new) else {}
        elif mark.attrs["is_whole"]:
            chosen[j] = old
            stores[_first_to_store(mark, lifetimes, early)] = mark
    graph = _after_failures(reads_first(_with_stores(graph, stores)), set(chosen.values()))
    lifetimes = Lifetimes(graph)
    return graph, {old for j, old in chosen.items() if lifetimes.origin(j) is old}


def _first_to_store(mark: Node, lifetimes: Lifetimes, early: set[Node]) -> Value:
    """After `b += 3`, later writes to `b` are made in its own memory if that sum is."""
    old, new = mark.operands
    first = lifetimes.first_version(new)
    is_late = early.isdisjoint(x.node for x in versions(new))
    if first is new or not (first.node and isinstance(first.node.op, ew.Elementwise)):
        return mark.result
    is_own = lifetimes.is_spent(old, first.node) and lifetimes.is_one_output(new)
    return first if is_late and is_own else mark.result


def _with_stores(graph: Graph, stores: dict[Value, Node]) -> Graph:
    """Without the marks. Each of these values is written to its input as soon as it is made."""
    builder, values = Builder(), dict[Value, Value]()
    for node in graph.nodes:
        if node.op is write_back:
            values[node.result] = values.get(node.operands[1], node.operands[1])
        else:
            builder.replay([node], values)
        for x in (x for x in node.results if x in stores):
            builder.location, rank = node.location, len(x.type.shape)
            place = {"starts": (0,) * rank, "steps": (1,) * rank}
            values[x] = builder.emit(update, stores[x].operands[0], values[x], **place)
    return graph.replace(nodes=builder.nodes, outputs=[values.get(x, x) for x in graph.outputs])


def outputs_in_place(graph: Graph) -> dict[int, Value]:
    """After `explicit_copies`: the outputs that are in an input's memory, each with that input."""
    origins = ([*versions(output)][-1] for output in graph.outputs)
    return {j: origin for j, origin in enumerate(origins) if origin.node is None}


def late_nodes(graph: Graph, inputs: Collection[Value]) -> list[Node]:
    """The writes to these inputs, and the elementwise ops before them that no failure needs.

    Those wait with their writes, so that they can still fuse with them.
    """
    late = {n for n in graph.nodes if any(n.operands[i] in inputs for i, _ in overwritten(n))}
    early = (
        set(needed_nodes(graph.nodes, (), roots=[*filter(may_fail, graph.nodes)])) if late else ()
    )
    for node in reversed(graph.nodes):
        sources = (x.node for x in node.operands if x.node and node in late)
        late.update(x for x in sources if isinstance(x.op, ew.Elementwise) and x not in early)
    return [node for node in graph.nodes if node in late]


def may_fail(node: Node) -> bool:
    """Besides checks and calls of Python, that is all that finds its memory at run time."""
    return any(
        n.op.effect
        or n.op in (host_op, sized)
        or ("room" in n.attrs or "rooms" in n.attrs)
        or (late_sizes([*n.operands, *n.results]) and not (is_free(n) or is_in_place(n)))
        for n in Graph("", (), [node], ()).walk()
    )


def _is_exact(new: Value) -> bool:
    """Whether the writes that lead to it store no old element merely to keep it."""
    own = set(versions(new))
    for version in own:
        if (node := version.node) is None:
            continue
        if is_in_place(node):
            part = source_of(node.operands[1])
            if part not in own and _may_hold(part, own):
                return False
        elif node.regions:
            position = node.results.index(version)
            if not all(_is_exact(region.outputs[position]) for region in node.regions):
                return False
    return True


def _may_hold(part: Value, arrays: set[Value]) -> bool:
    """Whether some elements may have been copied from one of those, through any selections."""
    seen, stack = set(), [part]
    while stack:
        if (value := source_of(stack.pop())) in arrays:
            return True
        if (node := value.node) and node not in seen:
            seen.add(node)
            moves = node.regions or is_in_place(node) or node.op in (ew.where, concatenate)
            stack += node.operands[node.op is ew.where :] if moves else ()
    return False


def _after_failures(graph: Graph, inputs: set[Value]) -> Graph:
    """Put off the `late_nodes`, and what follows from them, until nothing can fail."""
    late = set(late_nodes(graph, inputs))
    end = max((at for at, node in enumerate(graph.nodes) if may_fail(node)), default=-1) + 1
    waiting: dict[Node | None, None] = {}
    for node in graph.nodes[:end]:
        if node in late or any(x.node in waiting for x in node.operands):
            waiting[node] = None
    first = [node for node in graph.nodes[:end] if node not in waiting]
    return graph.replace(nodes=[*first, *waiting, *graph.nodes[end:]])
