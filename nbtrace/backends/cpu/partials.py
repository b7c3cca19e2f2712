"""Where tasks would accumulate into the same place, give each a copy of it.

A second kernel combines the copies in order, so results are identical on any number of threads.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from nbtrace.backends.nests import map_steps
from nbtrace.ir import Builder, Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Expr, Shape
from nbtrace.ir.types import DType
from nbtrace.passes.buffer_planning import ALIGNMENT


class WithCopies(NamedTuple):
    """The allocations, and the kernel, whose nodes are to follow those that `start` its copies."""

    before: list[Node]
    start: list[Node]
    kernel: Node
    after: list[Node]


def shared_places(kernel: Node, are_own: Callable[[list[Shape]], bool]) -> dict[Value, Node]:
    """The buffers that are accumulated into at indices that are not a task's own, and where."""
    body, sites = kernel.attrs["body"], defaultdict(list)
    for node in body.walk():
        if node.op is loops.accumulate and node.operands[0] in body.inputs:
            sites[node.operands[0]].append(node)
    return {
        buffer: nodes[-1]
        for buffer, nodes in sites.items()
        if not are_own([node.attrs["index"] for node in nodes])
    }


def with_copies(kernel: Node, shared: Mapping[Value, Node]) -> WithCopies:
    """The task's copies take the place of the shared buffers among the kernel's operands."""
    body, task, tasks = (kernel.attrs[name] for name in ("body", "task", "tasks"))
    before, start, after = Builder(), Builder(), Builder()
    before.location = start.location = after.location = kernel.location
    operands = dict(zip(body.inputs, kernel.operands, strict=True))
    vector_indices = {n.attrs["index"] for n in body.walk() if n.attrs.get("lanes", 1) > 1}
    copies: dict[Value, tuple[Value, list[int]]] = {}
    for buffer, site in shared.items():
        # Whatever the buffer's own layout, the copy has the vector loop's axis last. Rotating
        # keeps neighbours together, as the index of a collapsed loop needs.
        index, combine = site.attrs["index"], site.attrs["combine"]
        turn = max((a + 1 for a, entry in enumerate(index) if entry in vector_indices), default=0)
        order = [*range(turn, len(index)), *range(turn)]
        shape = (tasks, *_in_whole_lines(_permuted(buffer.type.shape, order), buffer.type.dtype))
        partials = before.emit(loops.alloc, dtype=buffer.type.dtype, shape=shape)
        parameter = Value(partials.type, name="partials")
        copies[buffer] = parameter, order
        _fill(start, parameter, task, _permuted(buffer.type.shape, order), combine)
        combine_copies(after, partials, operands.pop(buffer), order, combine)
        operands[parameter] = partials

    def redirected(node: Node) -> list[Node]:
        if node.operands[0] not in copies:
            return [node]
        parameter, order = copies[node.operands[0]]
        attrs = {**node.attrs, "index": (task, *_permuted(node.attrs["index"], order))}
        return [Node(node.op, [parameter, node.operands[1]], attrs, node.location)]

    inner = map_steps(body, {loops.accumulate: redirected}).replace(inputs=operands)
    kernel = Node(loops.kernel, operands.values(), {**kernel.attrs, "body": inner}, kernel.location)
    return WithCopies(before.nodes, start.nodes, kernel, after.nodes)


def _in_whole_lines(shape: Shape, dtype: DType) -> Shape:
    """A copy of a vector is aligned, and shares no cache line with that of another task."""
    return (dims.round_up(shape[0], ALIGNMENT // dtype.itemsize),) if len(shape) == 1 else shape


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


def _fill(builder: Builder, partials: Value, task: Expr, shape: Shape, combine: str) -> None:
    def emit(inner: Builder, at: Shape) -> None:
        _store_identity(inner, partials, (task, *at), combine)

    _nest(builder, shape, loops.PARALLEL, emit)


def combine_copies(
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
    _nest(nest, _permuted(out.type.shape, order), loops.PARALLEL, element)
    body = Graph("combine", [source, destination], nest.nodes, ())
    builder.emit_all(loops.kernel, [partials, out], {"body": body})
