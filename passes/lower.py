"""Lower array ops to buffers, kernels and loops.

    %0: f32[n] = exp %x        →       kernel %x, %out {
    return %0                            for i < n parallel {
                                           %0 = load %x[i]
                                           %1 = exp %0
                                           store %out[i], %1

Results are computed straight into the buffers where they are wanted. The graph must have been
through `explicit_copies`.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbtrace.control.cond import cond
from nbtrace.control.repeat import LOOPS, sized, while_
from nbtrace.control.scan import scan, split
from nbtrace.core.primitive import primitive_of
from nbtrace.core.rooms import Room, present_sizes
from nbtrace.ir import Builder, Graph, Node, Value, bounds, dims, loops
from nbtrace.ir.repeats import Repeats, graph_key
from nbtrace.ir.rewriting import at_step, free_symbols, with_sizes
from nbtrace.ir.sizes import attribute_symbols
from nbtrace.ir.types import Type
from nbtrace.ops.effects import host_call, host_op
from nbtrace.ops.elementwise import copy
from nbtrace.ops.fourier import whole_fft
from nbtrace.ops.fused import fused, invoke, on_demand
from nbtrace.ops.lapack import lapack
from nbtrace.ops.products import axis_groups
from nbtrace.ops.sizes import bind_size, check_sizes, stow
from nbtrace.ops.sources import constant
from nbtrace.passes.carries import Home, plan_carries
from nbtrace.passes.donation import outputs_in_place
from nbtrace.passes.grouping import group
from nbtrace.passes.nests import Nest, starts_outside
from nbtrace.passes.ownership import overwritten, versions
from nbtrace.passes.statements import (
    Statement,
    is_free,
    is_whole_product,
    through_views,
)
from nbtrace.passes.target import Target


def lower(graph: Graph, target: Target) -> Graph:
    inputs = [Value(value.type.as_buffer(), name=value.name) for value in graph.inputs]
    outputs = [Value(value.type.as_buffer(), name="out") for value in graph.outputs]
    program = _Program(target, Repeats())
    shared = {j: inputs[graph.inputs.index(x)] for j, x in outputs_in_place(graph).items()}
    program.graph(graph, inputs, [shared.get(j, own) for j, own in enumerate(outputs)])
    return Graph(graph.name, inputs + outputs, program.builder.nodes, ())


@functools.cache
def _product_axis(name: str, axis: int) -> dims.Expr:
    """Products never nest, so all can use the same symbols. Then equal ones look equal."""
    return dims.symbol(name)


class _Program:
    """One sequence of kernels: a whole program, or the body of a loop."""

    def __init__(self, target: Target, repeats: Repeats) -> None:
        self.builder = Builder()
        self._target, self._repeats = target, repeats
        self._buffers: dict[Value, Value] = {}
        self._continued_by: dict[Value, Value] = {}  # values that share a later one's buffer

    def graph(self, graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self._buffers.update(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True))
        uses = graph.use_counts()
        for node in reversed(graph.nodes):
            for operand, result in self._overwritten(node, uses):
                self._continued_by[operand] = result
        for value in graph.inputs:  # what is written to one stays in its buffer
            last = self._buffers.setdefault(self._continued(value)[-1], self._buffers[value])
            assert last is self._buffers[value], "a write in place would miss its array"
        for node in graph.nodes:
            self.builder.location = node.location
            if node.op is constant:
                self._buffers[node.result] = self.builder.emit(loops.table, **node.attrs)
            elif node.op is scan:
                self._scan(node, **node.attrs)
            elif node.op is while_:
                self._while(node, **node.attrs)
            elif node.op in (cond, sized):
                self._decided(node)
            elif node.op is bind_size:
                self._read(self._buffer(node.operands[0]), node.attrs["symbol"])
            elif node.op is check_sizes:
                self.builder.emit_all(loops.stop, (), {**node.attrs, "detail": 0})
            elif node.op in (host_call, host_op):
                self._on_host(node)
            elif node.op is whole_fft:
                attrs = {key: x for key, x in node.attrs.items() if key != "paired"}
                buffers = map(self._buffer, node.operands + node.results)
                self.builder.emit_all(loops.fourier, buffers, attrs)
            elif node.op is lapack:
                attrs = {key: node.attrs[key] for key in ("arguments", "count")}
                buffers = map(self._buffer, node.results + node.operands[1:])
                self.builder.emit_all(
                    loops.routine, buffers, {"name": node.attrs["routine"], **attrs}
                )
            elif node.op is fused:
                body, own = node.attrs["body"], [*map(self._buffer, node.operands + node.results)]
                make = functools.partial(self._inner()._fused, body, own)
                self.builder.nodes += self._repeats(graph_key(body), own, make)
            elif node.op is invoke:
                body, own = node.attrs["body"], [*map(self._buffer, node.operands + node.results)]
                make = functools.partial(self._inner()._function, body, own)
                self.builder.nodes += self._repeats(body, own, make)
            elif is_whole_product(node):
                self._product(node)
            elif not is_free(node):
                self._buffer(node.result)
                self._kernels(node.op.name, [node])

    def _overwritten(self, node: Node, uses: Counter[Value]) -> Iterator[tuple[Value, Value]]:
        """Operands that are computed straight into the buffer of the result that starts as them."""
        yield from ((node.operands[i], node.results[j]) for i, j in overwritten(node))
        if node.op in LOOPS:
            plan = plan_carries(node, self._target)
            for carry, operand, result in zip(plan, node.operands, node.results, strict=False):
                # What was written into an input of this graph has to stay in that input's buffer.
                made = [*versions(operand)][-1].node
                is_own = uses[operand] == 1 and made and made.op is not constant
                if carry.home is Home.IN_PLACE and is_own:
                    yield operand, result

    def _allocate(self, type: Type) -> Value:
        return self.builder.emit(loops.alloc, dtype=type.dtype, shape=type.shape)

    def _continued(self, value: Value) -> list[Value]:
        """A value, and the later ones that share its buffer."""
        chain = [value]
        while chain[-1] in self._continued_by:
            chain.append(self._continued_by[chain[-1]])
        return chain

    def _buffer(self, value: Value) -> Value:
        chain = [value]
        while chain[-1] not in self._buffers and chain[-1] in self._continued_by:
            chain.append(self._continued_by[chain[-1]])
        buffer = self._buffers.get(chain[-1]) or self._allocate(value.type)
        self._buffers.update(dict.fromkeys(chain, buffer))
        return buffer

    def _fused(self, body: Graph, buffers: Sequence[Value]) -> list[Node]:
        self._buffers.update(zip([*body.inputs, *body.outputs], buffers, strict=True))
        marked = {node.operands[0].node for node in body.nodes if node.op is on_demand}
        self._kernels(body.name, [n for n in body.nodes if not is_free(n) and n not in marked])
        return self.builder.nodes

    def _function(self, body: Graph, buffers: Sequence[Value]) -> list[Node]:
        """Each call gets its own buffers and steps, but their kernels share their bodies."""
        self.graph(body, *split(buffers, len(body.inputs)))
        return self.builder.nodes

    def _kernels(self, name: str, nodes: Sequence[Node]) -> None:
        for node in (node for node in nodes if node.op is stow):
            rooms, shapes = node.attrs.get("rooms", ()), (node.operands[0], node.result)
            for room, needed, available in zip(
                rooms, *(x.type.shape for x in shapes), strict=False
            ):
                if room:
                    self._stop_beyond(room, needed, available)
        statements = [Statement(node, self._target) for node in nodes if not self._is_idle(node)]
        for members, shared in self._groups(statements, 0):
            outside = {v for other in set(statements) - set(members) for v in other.reads}
            for statement in members:
                if statement.result in outside or starts_outside(statement, shared):
                    self._buffer(statement.result)
                if starts_outside(statement, shared):
                    self.builder.add(Nest(self._buffers, self._target).starting(statement))
            self.builder.add(Nest(self._buffers, self._target).sweep(name, members, shared))

    def _groups(
        self, statements: Sequence[Statement], depth: int
    ) -> Iterator[tuple[list[Statement], int]]:
        """The statements of each kernel, and how many loops they share at least.

        A few long rows leave most of a GPU idle. There, only what shares the next loop too stays
        together, so that the two loops can be spread as one.
        """
        target = self._target
        members: Any
        for members in group(statements, depth, target.most_fused):
            shared = members[0].loops[: depth + 1]
            rows = dims.estimate(dims.product(loop.extent for loop in shared))
            is_long = max(x.iterations for x in members) > rows * target.longest_row
            can_deepen = len(shared) > depth and shared[-1].kind != loops.SEQUENTIAL
            if can_deepen and is_long and rows < target.fewest_rows:
                yield from self._groups(members, depth + 1)
            else:
                yield members, depth + 1

    def _is_idle(self, node: Node) -> bool:
        """Whether it copies a buffer onto itself."""
        if node.op is not copy or node.result not in self._buffers:
            return False
        return self._buffers.get(node.operands[0]) is self._buffers[node.result]

    def _copy(self, source: Value, destination: Value) -> None:
        value = Value(Type(source.type.dtype, source.type.shape))
        node = Node(copy, [value], {}, self.builder.location)
        self._buffers.update({value: source, node.result: destination})
        self._kernels("copy", [node])

    def _product(self, node: Node) -> None:
        extents = axis_groups(
            node.operands[0].type.shape, node.operands[1].type.shape, **node.attrs
        )
        batch, rows, columns, depth = axes = tuple(
            tuple(_product_axis(name, axis) for axis in range(len(sizes)))
            for name, sizes in zip("bijk", extents, strict=True)
        )
        left, left_index = through_views(node.operands[0], batch + rows + depth)
        right, right_index = through_views(node.operands[1], batch + depth + columns)
        attrs = {"axes": axes, "extents": extents, "left": left_index, "right": right_index}
        self.builder.emit_all(
            loops.product, [*map(self._buffer, (left, right, node.result))], attrs
        )

    def _scan(
        self,
        node: Node,
        *,
        body: Graph,
        carries: int,
        slices: int,
        length: dims.Dim,
        reverse: bool,
        index: dims.Expr | None = None,
        spends: Sequence[int] = (),
        **_: Any,
    ) -> None:
        initial, arrays, constants = split([*map(self._buffer, node.operands)], carries, slices)
        results = [*map(self._buffer, node.results)]
        step, last = bounds.loop_index(length), length - 1
        before, inner, after, never = (self._inner() for _ in range(4))

        def row(program: _Program, stack: Value, step: dims.Dim) -> Value:
            return program.builder.emit(loops.subview, stack, at=last - step if reverse else step)

        def choose(nonnegative: dims.Dim, then: Value, otherwise: Value) -> Value:
            return inner.builder.emit(loops.choose, then, otherwise, nonnegative=nonnegative)

        outputs = [*results[:carries], *(row(inner, stack, step) for stack in results[carries:])]
        inputs = [*initial, *(row(inner, array, step) for array in arrays), *constants]
        copies = []  # at the end of each step
        for i, (home, stack) in enumerate(plan_carries(node, self._target)):
            start, final = initial[i], results[i]
            never._copy(start, final)
            if home is Home.REGISTERS:
                inputs[i], outputs[i] = self._allocate(start.type), self._allocate(start.type)
                before._copy(start, inputs[i])
                after._copy(inputs[i], final)
                if stack is not None:
                    is_old = body.outputs[stack] is body.inputs[i]
                    copies.append((inputs[i] if is_old else outputs[i], outputs[stack]))
                    outputs[stack] = copies[-1][0]
                copies.append((outputs[i], inputs[i]))
            elif home is Home.IN_PLACE:
                before._copy(start, final)
                inputs[i] = final
            elif home is Home.ALTERNATING:
                spare, ends_here = self._allocate(start.type), -((last - step) % 2)
                inputs[i] = choose(ends_here, spare, final)
                if i in spends:  # the first step must not write to the loop's operand
                    pair = (spare, final)
                    own = before.builder.emit(loops.choose, *pair, nonnegative=-(last % 2))
                    before._copy(start, own)
                else:
                    inputs[i] = choose(-step, start, inputs[i])
                outputs[i] = choose(ends_here, final, spare)
            elif home is Home.STACKED_BEFORE and stack is not None:
                before._copy(start, row(before, results[stack], 0))
                inputs[i] = outputs[stack]
                outputs[i] = choose(step - last, final, row(inner, results[stack], step + 1))
            elif stack is not None:
                inputs[i] = choose(-step, start, row(inner, results[stack], step - 1))
                outputs[i] = outputs[stack]
                after._copy(row(after, results[stack], last), final)
        inner.graph(at_step(body, index, last - step if reverse else step), inputs, outputs)
        for source, destination in copies:
            inner._copy(source, destination)
        before._loop(inner, step, length)
        before.builder.nodes += after.builder.nodes
        self._loop(before, loops.once(), dims.minimum(length, 1))
        self._loop(never, loops.once(), dims.maximum(1 - length, 0))

    def _while(self, node: Node, *, body: Graph, carries: int, **loop: Any) -> None:
        """Nobody knows which step is the last, so a carry that is not overwritten is copied back.

        A stowed one alternates between two buffers instead, since it may fill little of its room.
        """
        step = loop["index"] if "index" in loop else dims.symbol("t")
        finals, stacks = split([*map(self._buffer, node.results)], carries)
        inner, last, inputs, outputs, copies = (
            self._inner(),
            self._inner(),
            [*finals],
            [*finals],
            [],
        )
        goes = inner._read(finals[0]) - 1
        goes = dims.minimum(goes, loop["length"] - 1 - step) if stacks else goes
        for i, carry in enumerate(plan_carries(node, self._target)):
            self._copy(self._buffer(node.operands[i]), final := finals[i])
            if carry.home is Home.IN_PLACE:
                continue
            outputs[i] = spare = self._allocate(final.type)
            if present_sizes(dims.symbols(*final.type.shape)):
                last._copy(spare, final)
                inputs[i], outputs[i] = (
                    inner.builder.emit(loops.choose, *pair, nonnegative=-(step % 2))
                    for pair in [(final, spare), (spare, final)]
                )
            else:
                copies.append((spare, final))
        if last.builder.nodes:
            inner._loop(last, loops.once(), -goes * (step % 2))
        inner.builder.emit_all(loops.leave, (), {"nonnegative": goes})
        outputs += [inner.builder.emit(loops.subview, stack, at=step) for stack in stacks]
        inner.graph(body, [*inputs, *map(self._buffer, node.operands[carries:])], outputs)
        for source, destination in copies:
            inner._copy(source, destination)
        self._loop(inner, step, loops.FOR_EVER)
        if stacks:
            self._stop_beyond(loop["room"], loop["length"] + self._read(finals[0]), loop["length"])

    def _stop_beyond(self, room: Room, needed: dims.Dim, available: dims.Dim) -> None:
        attrs = {"nonnegative": available - needed, "detail": needed, "error": room, "message": ""}
        self.builder.emit_all(loops.stop, (), attrs)

    def _on_host(self, node: Node) -> None:
        def function(sizes: Mapping[dims.Variable, int], *arrays: Any) -> Any:
            return primitive_of(node.op).evaluate(*arrays, **with_sizes(node.attrs, sizes))

        buffers = [*map(self._buffer, node.operands + node.results)]
        symbols = attribute_symbols((*node.attrs.values(), *(x.type.shape for x in buffers)))
        attrs = {
            "function": function,
            "inputs": len(node.operands),
            "sizes": tuple(map(dims.from_variable, sorted(symbols, key=lambda x: x.order))),
            "name": node.attrs.get("name") or node.attrs["op"].name,
        }
        self.builder.emit_all(loops.host, buffers, attrs)

    def _decided(self, node: Node) -> None:
        """A branch is a loop of one step or none. A further loop is the scope of what was read."""
        (first, *inputs), results = (
            map(self._buffer, node.operands),
            [*map(self._buffer, node.results)],
        )
        scope = self._inner()
        number = scope._read(first, node.attrs.get("symbol"))
        counts = (number, 1 - number) if node.op is cond else (1,)
        for region, count in zip(node.regions, counts, strict=True):
            inner = self._inner()
            inner.graph(region, inputs, results)
            scope._loop(inner, loops.once(), count)
        graph = Graph("", (), scope.builder.nodes, ())
        attrs = {"index": loops.once(), "extent": 1, "kind": loops.SEQUENTIAL, "body": graph}
        self.builder.emit_all(loops.for_, (), attrs)

    def _read(self, buffer: Value, symbol: dims.Expr | None = None) -> dims.Expr:
        symbol = dims.symbol("holds") if symbol is None else symbol
        self.builder.emit_all(loops.read, [buffer], {"symbol": symbol})
        return symbol

    def _inner(self) -> "_Program":
        program = _Program(self._target, self._repeats)
        program.builder.location = self.builder.location
        return program

    def _loop(self, body: "_Program", index: dims.Expr, extent: dims.Dim) -> None:
        """Run a program so many times."""
        graph = Graph("", (), body.builder.nodes, ())
        if extent == 1 and dims.variable(index) not in free_symbols(graph):
            self.builder.nodes += graph.nodes
        elif extent != 0:
            attrs = {"index": index, "extent": extent, "kind": loops.SEQUENTIAL, "body": graph}
            self.builder.emit_all(loops.for_, (), attrs)
