"""Write each complex array as two real ones, so that the later passes and the back ends stay real.

    graph(%z: c128[n]) {                graph(%z: f64[n,2]) {
      %0 = square %z                      %x, %y = the two columns of %z
      %1 = real %0              →         %0 = subtract (multiply %x, %x), (multiply %y, %y)
      return %1                           return %0

Inputs, results and what goes to the host or to an FFT lie as NumPy's do: in pairs along a last
axis. Everywhere else the parts are arrays of their own, which fuse and vectorise like any other.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from nbtrace.control.repeat import LOOPS
from nbtrace.core.primitive import primitive_of
from nbtrace.core.rules import Linear, View
from nbtrace.ir import Builder, Graph, Node, Value, literal
from nbtrace.ir.graph import Op
from nbtrace.ir.types import BOOL, Type, in_pairs, real_dtype
from nbtrace.ops import elementwise as ew
from nbtrace.ops.complex_parts import ComplexOp, Pair, Vanishing, choice
from nbtrace.ops.effects import host_call, host_op
from nbtrace.ops.fourier import whole_fft
from nbtrace.ops.masking import place
from nbtrace.ops.memory import strided
from nbtrace.ops.products import matmul
from nbtrace.ops.shapes import reshape
from nbtrace.ops.slicing import concatenate, slice_
from nbtrace.ops.sources import constant, full
from nbtrace.ops.terms import Term
from nbtrace.passes.constant_folding import fold

Parts = tuple[Value, ...]  # one of a real value, and two of a complex one

# The ops that take real and complex operands alike.
_SHARED: dict[Op, Callable[..., Any]] = {
    ew.add: Pair.__add__,
    ew.subtract: Pair.__sub__,
    ew.negative: Pair.__neg__,
    ew.multiply: Pair.__mul__,
    ew.divide: Pair.__truediv__,
    ew.square: lambda z: z * z,
    **dict.fromkeys((ew.copy, ew.stop_gradient, ew.derived_as), lambda z, *model: z),
    **dict.fromkeys((ew.where, ew.branch_where), choice),
    ew.equal: lambda z, w: ew.equal(z.x, w.x) & ew.equal(z.y, w.y),
    ew.not_equal: lambda z, w: ew.not_equal(z.x, w.x) | ew.not_equal(z.y, w.y),
    ew.isnan: lambda z: ew.isnan(z.x) | ew.isnan(z.y),
    ew.isinf: lambda z: ew.isinf(z.x) | ew.isinf(z.y),
    ew.isfinite: lambda z: ew.isfinite(z.x) & ew.isfinite(z.y),
}


def has_complex(graph: Graph) -> bool:
    values = itertools.chain(graph.inputs, *(node.results for node in graph.walk()))
    return any(value.type.is_complex for value in values)


def split_complex(graph: Graph) -> Graph:
    if not has_complex(graph):
        return graph
    splitter = _Splitter(set())
    inputs = [
        Value(in_pairs(x.type), name=x.name) if x.type.is_complex else x for x in graph.inputs
    ]
    outputs = splitter.run(graph, map(splitter.taken_apart, inputs, graph.inputs))
    joined = [*map(splitter.joined, outputs)]
    return Graph(graph.name, inputs, splitter.builder.nodes, joined)


def _part_types(type: Type) -> list[Type]:
    return [Type(real_dtype(type.dtype), type.shape)] * 2 if type.is_complex else [type]


def _flat(groups: Iterable[Parts]) -> list[Value]:
    return [part for parts in groups for part in parts]


def _grouped(parts: Iterable[Value], like: Iterable[Value]) -> list[Parts]:
    rest = iter(parts)
    return [tuple(next(rest) for _ in _part_types(value.type)) for value in like]


class _Splitter:
    """Builds one graph. It notes which values are `vanishing`: zero, or else NaN."""

    def __init__(self, vanishing: set[Value]) -> None:
        self.builder, self._vanishing = Builder(self._noted), vanishing
        self._pairs: dict[Parts, Value] = {}

    def _noted(self, builder: Builder, node: Node) -> Any:
        flags = [x in self._vanishing for x in node.operands]
        is_view = isinstance(primitive_of(node.op).lowering, View)
        if (
            (node.op is full and node.result.type.is_float and node.attrs["value"] == 0)
            or (node.op is ew.multiply and any(flags))
            or (node.op is ew.divide and flags[0])
            or (node.op is ew.where and all(flags[1:]))
            or ((is_view or node.op in (ew.add, ew.subtract, ew.negative, ew.cast)) and all(flags))
        ):
            self._vanishing.update(x for x in node.results if x.type.is_float)
        return fold(builder, node) if all(literal(x) is not None for x in node.operands) else None

    def run(self, graph: Graph, inputs: Iterable[Parts]) -> list[Parts]:
        parts = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            self.builder.location = node.location
            results = self._split(node, [parts[x] for x in node.operands])
            parts.update(zip(node.results, results, strict=True))
        return [parts[output] for output in graph.outputs]

    def taken_apart(self, pairs: Value, like: Value) -> Parts:
        if not like.type.is_complex:
            return (pairs,)
        shape, emit = like.type.shape, self.builder.emit
        extent = {"steps": (1,) * (len(shape) + 1), "shape": (*shape, 1)}
        columns = (emit(slice_, pairs, starts=(*[0] * len(shape), i), **extent) for i in (0, 1))
        parts = tuple(emit(reshape, column, shape=shape) for column in columns)
        self._pairs[parts] = pairs
        return parts

    def joined(self, parts: Parts) -> Value:
        if len(parts) == 1:
            return parts[0]
        if parts not in self._pairs:
            shape, emit = parts[0].type.shape, self.builder.emit
            columns = [emit(reshape, part, shape=(*shape, 1)) for part in parts]
            self._pairs[parts] = emit(concatenate, *columns, axis=len(shape))
        return self._pairs[parts]

    def _split(self, node: Node, operands: list[Parts]) -> Sequence[Parts]:
        op, attrs, emit = node.op, node.attrs, self.builder.emit
        if node.regions:
            return self._with_regions(node, operands)
        if not any(x.type.is_complex for x in (*node.operands, *node.results)):
            return _grouped(self.builder.emit_all(op, _flat(operands), attrs), node.results)
        if op in (full, constant):
            return [tuple(self._known(x, node) for x in (attrs["value"].real, attrs["value"].imag))]
        if op in (host_call, host_op, whole_fft):
            return self._on_pairs(node, [*map(self.joined, operands)])
        if op is ew.cast:
            return [self._cast(operands[0], node.result.type)]
        if op is matmul:
            return [self._product(operands[0], operands[1], attrs)]
        if isinstance(op, ew.Elementwise):
            formula = op.on_parts if isinstance(op, ComplexOp) else _SHARED[op]
            return [self._computed(formula(*map(self._term, operands)), operands[-1][0].type)]
        is_linear = op in (place, strided) or isinstance(primitive_of(op).derivative, Linear)
        assert is_linear, f"{op} takes no complex numbers"
        return [tuple(emit(op, *(x[at % len(x)] for x in operands), **attrs) for at in (0, 1))]

    def _known(self, part: Any, node: Node) -> Value:
        if node.op is full:
            return self.builder.emit(full, value=part, shape=node.result.type.shape)
        if part.size and not part.any() and not np.signbit(part).any():
            return self.builder.emit(full, value=part.flat[0], shape=part.shape)
        value = self.builder.emit(constant, value=np.array(part, order="C"))
        self._vanishing.update([] if part.any() else [value])
        return value

    def _term(self, parts: Parts) -> Term | Pair:
        terms = [
            (Vanishing if x in self._vanishing else Term)(None, (), x, x.type.dtype) for x in parts
        ]
        return Pair(*terms) if terms[1:] else terms[0]

    def _computed(self, formula: Term | Pair, like: Type) -> Parts:
        def apply(op: Op, operands: Sequence[Value], **attrs: Any) -> Value:
            return self.builder.emit(op, *operands, **attrs)

        def number(value: Any) -> Value:
            return self.builder.emit(full, value=value, shape=like.shape)

        terms = (formula.x, formula.y) if isinstance(formula, Pair) else (formula,)
        return tuple(term.evaluate(apply, number, like.dtype) for term in terms)

    def _cast(self, parts: Parts, type: Type) -> Parts:
        """To a real type it drops the imaginary part. The front end has warned of that."""
        emit, types = self.builder.emit, _part_types(type)
        cast = [emit(ew.cast, part, dtype=types[0].dtype) for part in parts]
        if type.dtype == BOOL:
            return (emit(ew.bitwise_or, *cast),)
        cast.append(emit(full, value=types[0].dtype.type(0), shape=type.shape))
        return tuple(cast[: len(types)])

    def _product(self, left: Parts, right: Parts, attrs: Any) -> Parts:
        """Four real products, or two if one factor is real."""
        emit = self.builder.emit
        times = functools.partial(emit, matmul, **attrs)
        (a, b), (c, d) = left, right
        if literal(b) == 0:
            return times(a, c), times(a, d)
        if literal(d) == 0:
            return times(a, c), times(b, c)
        return emit(ew.subtract, times(a, c), times(b, d)), emit(ew.add, times(a, d), times(b, c))

    def _on_pairs(self, node: Node, operands: Sequence[Value]) -> list[Parts]:
        paired = tuple(x.type.is_complex for x in node.operands)
        results = self.builder.emit_all(node.op, operands, {**node.attrs, "paired": paired})
        return [*map(self.taken_apart, results, node.results)]

    def _with_regions(self, node: Node, operands: list[Parts]) -> list[Parts]:
        """A region's inputs stand for the last operands. Carries and slices come first."""
        attrs, carries = dict(node.attrs), node.attrs["carries"] if node.op in LOOPS else 0
        for name, region in node.attrs.items():
            if isinstance(region, Graph):
                inputs = [
                    tuple(Value(type, name=x.name) for type in _part_types(x.type))
                    for x in region.inputs
                ]
                fixed = zip(_flat(inputs[carries:])[::-1], _flat(operands)[::-1], strict=False)
                inner = _Splitter({own for own, outer in fixed if outer in self._vanishing})
                outputs = _flat(inner.run(region, inputs))
                attrs[name] = Graph(region.name, _flat(inputs), inner.builder.nodes, outputs)
        if "slices" in attrs:
            attrs["slices"] = len(_flat(operands[carries : carries + attrs["slices"]]))
        if "carries" in attrs:
            attrs["carries"] = len(_flat(operands[:carries]))
        return _grouped(self.builder.emit_all(node.op, _flat(operands), attrs), node.results)
