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
from collections.abc import Sequence
from typing import Any

from nbtrace.control.scan import scan, split
from nbtrace.ir import Builder, Graph, Node, Value, dims, loops
from nbtrace.ir.types import Type
from nbtrace.ops.effects import host_call
from nbtrace.ops.elementwise import copy
from nbtrace.ops.fused import fused
from nbtrace.ops.products import axis_groups
from nbtrace.ops.sources import constant
from nbtrace.passes.grouping import group
from nbtrace.passes.nests import Nest, starts_outside
from nbtrace.passes.statements import (
    Statement,
    is_free,
    is_in_place,
    is_whole_product,
    through_views,
)
from nbtrace.passes.target import Target


def lower(graph: Graph, target: Target) -> Graph:
    inputs = [Value(value.type.as_buffer(), name=value.name) for value in graph.inputs]
    outputs = [Value(value.type.as_buffer(), name="out") for value in graph.outputs]
    program = _Program(target)
    program.graph(graph, inputs, outputs)
    return Graph(graph.name, inputs + outputs, program.builder.nodes, ())


class _Program:
    """One sequence of kernels: a whole program, or the body of a loop."""

    def __init__(self, target: Target) -> None:
        self.builder = Builder()
        self._target = target
        self._buffers: dict[Value, Value] = {}

    def graph(self, graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self._buffers.update(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True))
        for node in reversed(graph.nodes):
            if is_in_place(node) and node.result in self._buffers:
                self._buffers[node.operands[0]] = self._buffers[node.result]
        for node in graph.nodes:
            self.builder.location = node.location
            if node.op is constant:
                self._buffers[node.result] = self.builder.emit(loops.table, **node.attrs)
            elif node.op is scan:
                self._scan(node, **node.attrs)
            elif node.op is host_call:
                function = functools.partial(host_call.evaluate, **node.attrs)
                attrs = {
                    "function": function,
                    "inputs": len(node.operands),
                    "name": node.attrs["name"],
                }
                self.builder.emit_all(
                    loops.host, [*map(self._buffer, node.operands + node.results)], attrs
                )
            elif node.op is fused:
                body = node.attrs["body"]
                buffers = map(self._buffer, [*node.operands, *node.results])
                self._buffers.update(zip([*body.inputs, *body.outputs], buffers, strict=True))
                self._kernels(body.name, [inner for inner in body.nodes if not is_free(inner)])
            elif is_whole_product(node):
                self._product(node)
            elif not is_free(node):
                if is_in_place(node):
                    self._buffers[node.result] = self._buffers[node.operands[0]]
                self._buffer(node.result)
                self._kernels(node.op.name, [node])

    def _allocate(self, type: Type) -> Value:
        return self.builder.emit(loops.alloc, dtype=type.dtype, shape=type.shape)

    def _buffer(self, value: Value) -> Value:
        if value not in self._buffers:
            self._buffers[value] = self._allocate(value.type)
        return self._buffers[value]

    def _kernels(self, name: str, nodes: Sequence[Node]) -> None:
        statements = [Statement(node, self._target) for node in nodes]
        members: Any
        for members in group(statements, 0, self._target):
            outside = {v for other in set(statements) - set(members) for v in other.reads}
            for statement in members:
                if statement.result in outside or starts_outside(statement):
                    self._buffer(statement.result)
                if starts_outside(statement):
                    self.builder.add(Nest(self._buffers, self._target).starting(statement))
            self.builder.add(Nest(self._buffers, self._target).sweep(name, members))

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
            tuple(dims.symbol(name) for _ in sizes)
            for name, sizes in zip("bijk", extents, strict=True)
        )
        left, left_index = through_views(node.operands[0], batch + rows + depth)
        right, right_index = through_views(node.operands[1], batch + depth + columns)
        attrs = {"axes": axes, "extents": extents, "left": left_index, "right": right_index}
        self.builder.emit_all(
            loops.product, [*map(self._buffer, (left, right, node.result))], attrs
        )

    def _scan(
        self, node: Node, *, body: Graph, carries: int, slices: int, length: dims.Dim, reverse: bool
    ) -> None:
        initial, arrays, constants = split([*map(self._buffer, node.operands)], carries, slices)
        final, stacks = split([*map(self._buffer, node.results)], carries)
        step = dims.symbol("t")
        inner = _Program(self._target)
        inner.builder.location = node.location

        def row(program: _Program, buffer: Value, at: dims.Dim) -> Value:
            return program.builder.emit(loops.subview, buffer, at=at)

        # A step reads one buffer and writes another. A large carry alternates between the two. A
        # small one is copied back: with fixed addresses it can stay in registers.
        old, new, last, copied_back = [], [], [], []
        for start in initial:
            size = start.type.size
            if isinstance(size, int) and size <= self._target.most_unrolled:
                first, second = self._allocate(start.type), self._allocate(start.type)
                old.append(first)
                new.append(second)
                last.append(first)
                copied_back.append((second, first))
            else:
                both = self._allocate(start.type.with_shape((2, *start.type.shape)))
                first = row(self, both, 0)
                old.append(row(inner, both, step % 2))
                new.append(row(inner, both, (step + 1) % 2))
                last.append(row(self, both, length % 2))
            self._copy(start, first)

        position = length - 1 - step if reverse else step
        inputs = [*old, *(row(inner, array, position) for array in arrays), *constants]
        inner.graph(body, inputs, [*new, *(row(inner, stack, position) for stack in stacks)])
        for source, destination in copied_back:
            inner._copy(source, destination)
        loop = {"index": step, "extent": length, "kind": loops.SEQUENTIAL}
        self.builder.emit_all(
            loops.for_, (), {**loop, "body": Graph("", (), inner.builder.nodes, ())}
        )
        for source, destination in zip(last, final, strict=True):
            self._copy(source, destination)
