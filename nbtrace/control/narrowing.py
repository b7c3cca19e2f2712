"""Give a loop only the part of an array that it uses, so that the part can be seen from outside.

    for k in range(n):                  cell = c[i, j]
        c[i, j] += a[i, k]       →      row = a[i]
                                        for k in range(n): cell += row[k]
                                        c[i, j] = cell

The cell is then a plain total, and the loop no longer reads `i`. Both help `independent.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtrace.control.all_steps import reads_index
from nbtrace.control.scan import scan
from nbtrace.ir import Builder, Graph, Node, Value, dims
from nbtrace.ir.dims import Expr, Variable
from nbtrace.ir.rewriting import live_nodes, rewrite
from nbtrace.ir.sizes import binders
from nbtrace.ops.elementwise import add
from nbtrace.ops.nested_parts import Part, part_of, under_reshapes
from nbtrace.ops.shapes import reshape
from nbtrace.ops.slicing import slice_, update
from nbtrace.ops.sources import size


class Accesses(NamedTuple):
    """The updates that lead from the old value of a carry to its new one, and the slices of it."""

    writes: list[Node]
    reads: list[Node]


def accesses_of(body: Graph, position: int) -> Accesses | None:
    """None if the body uses the carry in any other way."""
    chain = [body.outputs[position]]
    while (node := chain[-1].node) and node.op is update:
        chain.append(node.operands[0])
    versions, writes = set(chain), [x.node for x in chain if x.node]
    users = [node for node in body.nodes for x in node.operands if x in versions]
    reads = [node for node in users if node.op is slice_]
    is_plain = len(users) == len(writes) + len(reads) and chain[-1] is body.inputs[position]
    is_private = sum(x in versions for x in body.outputs) == 1
    return Accesses(writes, reads) if is_plain and is_private else None


class Cell(NamedTuple):
    """A part of the carry at some position, which is the same in every step."""

    position: int
    part: Part

    @property
    def shape(self) -> dims.Shape:
        return tuple(n for n in self.part.shape if n != 1)


def with_cells(
    body: Graph, carries: int, index: Expr, are_apart: Callable[[Node, Node], bool]
) -> tuple[Graph, list[Cell]]:
    """With a further carry, before the others, for each cell that no other access can touch."""
    inner, cells = {dims.variable(index), *binders(body.nodes)}, dict[Node, Cell]()
    for position in range(carries):
        writes, reads = accesses_of(body, position) or ([], [])
        for write in writes:
            cell = Cell(position, part := part_of(write))
            same = [node for node in writes + reads if part_of(node) == part]
            others = (node for node in writes + reads if node not in same)
            is_fixed = inner.isdisjoint(dims.symbols(*part.starts, *part.shape))
            if is_fixed and write not in cells and all(are_apart(write, x) for x in others):
                cells |= dict.fromkeys(same, cell)
    if not cells:
        return body, []
    first = {c: Value(body.inputs[c.position].type.with_shape(c.shape)) for c in cells.values()}
    # For each version of an array, what its cells hold.
    held = {body.inputs[cell.position]: first for cell in first}
    builder, values = Builder(_merged_reshapes), dict[Value, Value]()
    for node in body.nodes:
        builder.location, own = node.location, cells.get(node)
        if node.op is update and node.operands[0] in held:
            held[node.result] = dict(held[node.operands[0]])
        if own is None:
            builder.replay([node], values)
        elif node.op is slice_:
            contents = held[node.operands[0]][own]
            values[node.result] = builder.emit(reshape, contents, shape=own.part.shape)
        else:
            values[node.result], new = (values.get(x, x) for x in node.operands)
            held[node.result][own] = builder.emit(reshape, new, shape=own.shape)
    last = [held[body.outputs[cell.position]][cell] for cell in first]
    outputs = [*last, *(values.get(x, x) for x in body.outputs)]
    inputs = [*first.values(), *body.inputs]
    return Graph(body.name, inputs, live_nodes(builder.nodes, outputs), outputs), [*first]


def _merged_reshapes(builder: Builder, node: Node) -> Value | None:
    source = under_reshapes(node.operands[0]) if node.op is reshape else None
    return source if source and source.type == node.result.type else None


def outside_inner_loops(body: Graph, index: Expr) -> Graph:
    """With what the inner loops select by this index selected before them, where that can be."""

    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        if node.op is not scan or not reads_index(node, index):
            return None
        own = Builder()  # so that the rule is not offered its own loop
        own.location = node.location
        results = _Narrowing(own, node, dims.variable(index)).results()
        builder.nodes += own.nodes
        return results

    return rewrite(body, rule)


class _Narrowing:
    """Of one inner loop, which `builder` gets between the slices and the updates around it."""

    def __init__(self, builder: Builder, loop: Node, index: Variable) -> None:
        self._builder, self._loop, self._index = builder, loop, index
        self._body: Graph = loop.attrs["body"]
        self._operands, self._inputs = list(loop.operands), list(self._body.inputs)
        own = dims.symbols(loop.attrs.get("index", 0))
        self._inner = {*own, *binders(self._body.nodes)}

    def _window(self, access: Node) -> Part | None:
        """The access along the axes that the index moves, and the whole along the others."""
        whole, axes = access.operands[0].type.shape, []
        for (start, step, count), extent in zip(
            zip(*part_of(access), strict=True), whole, strict=True
        ):
            symbols = dims.symbols(start, count)
            if self._index in symbols and not self._inner.isdisjoint(symbols):
                return None
            axes.append((start, step, count) if self._index in symbols else (0, 1, extent))
        window = Part(*map(tuple, zip(*axes, strict=True))) if axes else None
        return window if window and self._index in dims.symbols(*window.starts) else None

    def _within(self, access: Node) -> dict[str, Any]:
        starts, steps, shape = part_of(access)
        moves = [self._index in dims.symbols(*pair) for pair in zip(starts, shape, strict=True)]
        return access.attrs | {  # type: ignore[operator]
            "starts": tuple(0 if flag else x for x, flag in zip(starts, moves, strict=True)),
            "steps": tuple(1 if flag else x for x, flag in zip(steps, moves, strict=True)),
        }

    def _constant(self, outer: Value) -> Value:
        self._operands.append(outer)
        self._inputs.append(Value(outer.type))
        return self._inputs[-1]

    def results(self) -> list[Value]:
        body, attrs, emit = self._body, self._loop.attrs, self._builder.emit
        windows, narrowed, values = {}, set[Node](), dict[Value, Value]()
        for at in range(attrs["carries"]):
            accesses = [node for own in accesses_of(body, at) or () for node in own]
            window, *others = {*map(self._window, accesses)} or {None}
            if window and not others:
                windows[at] = window
                narrowed.update(accesses)
                self._operands[at] = emit(slice_, self._operands[at], **window._asdict())
                self._inputs[at] = values[body.inputs[at]] = Value(self._operands[at].type)
        first = attrs["carries"] + attrs["slices"]
        constants = dict(zip(body.inputs[first:], self._loop.operands[first:], strict=True))
        inner = Builder()
        for node in body.nodes:
            inner.location, operands = node.location, [values.get(x, x) for x in node.operands]
            if node in narrowed:
                values[node.result] = inner.emit(node.op, *operands, **self._within(node))
            elif node.op is slice_ and operands[0] in constants and (own := self._window(node)):
                part = self._constant(emit(slice_, constants[operands[0]], **own._asdict()))
                values[node.result] = inner.emit(slice_, part, **self._within(node))
            elif (
                node.op is size
                and isinstance(slope := dims.stride(node.attrs["value"], self._index), int)
                and slope
            ):
                outer = slope * dims.from_variable(self._index)
                rest = inner.emit(size, value=node.attrs["value"] - outer)
                values[node.result] = inner.emit(add, rest, self._constant(emit(size, value=outer)))
            else:
                inner.replay([node], values)
        step = Graph(body.name, self._inputs, inner.nodes, [values.get(x, x) for x in body.outputs])
        results = list(self._builder.emit_all(scan, self._operands, {**attrs, "body": step}))
        for at, (starts, steps, _) in windows.items():
            results[at] = emit(
                update, self._loop.operands[at], results[at], starts=starts, steps=steps
            )
        return results
