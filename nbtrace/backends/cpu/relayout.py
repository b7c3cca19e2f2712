"""Store some of a program's buffers in another layout. `planes` and `alignment` choose them."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from nbtrace.backends.nests import ACCESSES, rebuilt, with_attrs, with_body
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim, Expr, Shape
from nbtrace.ir.repeats import Repeats, step_key

VIEWS = (loops.subview, loops.choose)


class Layout(Hashable, Protocol):
    def shape(self, old: Shape) -> Shape: ...

    def place(self, old: Shape) -> Shape:
        """The index of an element in the new shape."""


class Part(NamedTuple):
    """The elements at a `place`, for all the steps of some loops: each an index and an extent."""

    loops: tuple[tuple[Expr, Dim], ...]
    place: Shape


class Copy(NamedTuple):
    """Only what is `written` is copied back, since another thread may be writing the rest."""

    layout: Layout
    written: Sequence[Part] = ()


class Use(NamedTuple):
    """A node that has a buffer as an operand, and the loops around it.

    If the outermost of those is a step of the program, and in no kernel, it is the `loop`.
    """

    buffer: Value
    node: Node
    path: tuple[Node, ...]
    loop: Node | None = None

    @property
    def times(self) -> int:
        """About how often it runs. The product of the extents themselves can be a huge formula."""
        return math.prod(dims.estimate(loop.attrs["extent"]) for loop in self.path)


def uses(nodes: Sequence[Node], path: tuple[Node, ...] = ()) -> Iterator[Use]:
    """Also those within kernels, for which it gives the buffers that their parameters stand for."""
    loop = path[0] if path else None
    for node in nodes:
        if node.op is loops.kernel:
            body = node.attrs["body"]
            outer = dict(zip(body.inputs, node.operands, strict=True))
            inner = (use for use in uses(body.nodes, path) if use.buffer in outer)
            yield from (use._replace(buffer=outer[use.buffer], loop=loop) for use in inner)
            continue
        yield from (Use(x, node, path, loop) for x in node.operands if x.type.is_buffer)
        for region in node.regions:
            yield from uses(region.nodes, (*path, node) if node.op is loops.for_ else path)


class Relayout:
    """Rewrites a program's steps in order. The allocations in `layouts` change for good."""

    def __init__(self, layouts: Mapping[Value, Layout]) -> None:
        self._layouts, self._repeats = layouts, Repeats()
        self._new: dict[Value, Value] = {}
        self._laid: dict[Value, Layout] = {}  # by the new buffers

    def steps(self, nodes: Sequence[Node]) -> list[Node]:
        return [new for node in nodes for new in self._step(node)]

    def on_copies(self, node: Node, copies: Mapping[Value, Copy]) -> list[Node]:
        """A step that works on copies of some buffers."""
        before, after = [], []
        for buffer, (layout, written) in copies.items():
            dtype, shape, _ = buffer.type
            alloc = Node(
                loops.alloc, (), {"dtype": dtype, "shape": layout.shape(shape)}, node.location
            )
            self._new[buffer], self._laid[alloc.result] = alloc.result, layout
            index = tuple(dims.symbol("i") for _ in shape)
            whole = Part(tuple(zip(index, shape, strict=True)), index)
            before += [alloc, _copy(buffer, alloc.result, layout, whole, False, node)]
            after += [_copy(buffer, alloc.result, layout, x, True, node) for x in written]
        steps = self._step(node)
        for buffer in copies:
            del self._new[buffer]
        return [*before, *steps, *after]

    def _step(self, node: Node) -> list[Node]:
        if node.op is loops.for_:
            return [with_body(node, self.steps(node.attrs["body"].nodes))]
        if node.op is loops.alloc and (layout := self._layouts.get(node.result)):
            new = with_attrs(node, shape=layout.shape(node.attrs["shape"]))
            self._new[node.result], self._laid[new.result] = new.result, layout
            return [new]
        if self._new.keys().isdisjoint(node.operands):
            return [node]
        operands = [self._new.get(x, x) for x in node.operands]
        if node.op in VIEWS:
            new = Node(node.op, operands, node.attrs, node.location)
            self._new[node.result], self._laid[new.result] = new.result, self._laid[operands[0]]
            return [new]
        layouts = [*map(self._laid.get, operands)]
        key = step_key(node), *layouts
        return self._repeats(key, operands, lambda: [_kernel(node, operands, layouts)])


def _kernel(kernel: Node, operands: Sequence[Value], layouts: Sequence[Layout | None]) -> Node:
    body = kernel.attrs["body"]
    inputs = [Value(x.type, name=old.name) for x, old in zip(operands, body.inputs, strict=True)]
    parameters = dict(zip(body.inputs, inputs, strict=True))
    laid = dict(zip(body.inputs, layouts, strict=True))

    def moved(node: Node) -> Node:
        if node.op in ACCESSES and (layout := laid.get(node.operands[0])):
            return with_attrs(node, index=layout.place(node.attrs["index"]))
        return node

    body = body.replace(inputs=inputs, nodes=rebuilt(body.nodes, parameters, moved))
    return Node(loops.kernel, operands, {**kernel.attrs, "body": body}, kernel.location)


def _copy(
    buffer: Value, copy: Value, layout: Layout, part: Part, is_back: bool, like: Node
) -> Node:
    parameters = [Value(buffer.type), Value(copy.type)]
    places = [*zip(parameters, (part.place, layout.place(part.place)), strict=True)]
    (source, at), (destination, to) = places[::-1] if is_back else places
    load = Node(loops.load, [source], {"index": at}, like.location)
    nodes = [load, Node(loops.store, [destination, load.result], {"index": to}, like.location)]
    for index, extent in reversed(part.loops):
        attrs = {"index": index, "extent": extent, "body": Graph("", (), nodes, ())}
        nodes = [Node(loops.for_, (), {**attrs, "kind": loops.PARALLEL}, like.location)]
    body = Graph("copy", parameters, nodes, ())
    return Node(loops.kernel, [buffer, copy], {"body": body}, like.location)
