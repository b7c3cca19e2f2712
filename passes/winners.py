"""Send the gradient of a minimum or a maximum to its winners alone, and not past every candidate.

    %1 = cast (equal %d, min %d)           %w = the position of each row's winner
    %2 = multiply %1, (%x - %c)     →      %2 = gather %x at %w - gather %c at %w
    %3 = sum %2 axes=(0)                   %3 = scatter_add zeros, %2, %w

Tied candidates share the gradient, which this cannot do. So it is a speculation too: the program
checks that each row has one winner, and is otherwise compiled again without this pass.
The gradient of one element from each row, which a search in a loop ends with, takes the same way.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbtrace.core.primitive import Array, primitive_of, shape_of, type_of
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, dims, literal, match
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.sizes import binders
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops.effects import check, host_call
from nbtrace.ops.indexing import counting, gather, scatter_add
from nbtrace.ops.reductions import broadcast, broadcast_to, max_, min_, sum_, without
from nbtrace.ops.shapes import replaced, reshape, reshaped
from nbtrace.ops.sources import filled, size_as_array
from nbtrace.passes.dead_data import dead_data
from nbtrace.passes.row_indexing import counted_axis
from nbtrace.passes.simplify import simplify
from nbtrace.passes.speculation import NeedsGuards
from nbtrace.passes.statements import source_of

# With fewer candidates or elements than these, a sweep in full vectors is as quick.
FEWEST_CANDIDATES, FEWEST_ELEMENTS = 16, 1 << 15


_IS_AT_PLACE = "equal", ("broadcast", ("cast", "numbers")), ("broadcast", "place")
_ONE_HOT = "where", _IS_AT_PLACE, ("broadcast", "value"), 0


class _Term(NamedTuple):
    """An array that is zero but at one place along `axis`. Both parts have the size 1 there."""

    axis: int
    place: Value
    value: Value


def winners(graph: Graph) -> Graph:
    seeds = {node: axis for node in graph.nodes if (axis := _axis_of_choice(node)) is not None}
    if (
        not (seeds or any(map(_one_in_each_row, graph.nodes)))
        or binders(graph.nodes)
        or any(n.op is host_call for n in graph.walk())
    ):
        return graph
    sparse = _Sparse()
    for node in graph.nodes:
        sparse.add(node, seeds.get(node))
    outputs = [sparse.values.get(x, x) for x in graph.outputs]
    if not sparse.has_gained or sparse.is_dense or not sparse.terms.keys().isdisjoint(outputs):
        return graph
    return dead_data(simplify(graph.replace(nodes=sparse.builder.nodes, outputs=outputs)))


def _axis_of_choice(node: Node) -> int | None:
    """If the node is 1 where an array equals its extreme along an axis, that axis."""
    found = node.op is ew.cast and match(node.result, ("cast", ("equal", "x", "best")))
    best = source_of(found["best"]).node if found else None
    if not (found and best) or best.op not in (min_, max_) or best.operands[0] is not found["x"]:
        return None
    (axis, *others), shape = best.attrs["axes"], node.result.type.shape
    return axis if node.result.type.is_float and not others and _is_worth_it(shape, axis) else None


def _one_in_each_row(node: Node) -> _Term | None:
    """The gradient of `x[np.arange(n), place]`, as `row_indexing` writes it."""
    found = node.op is ew.where and match(node.result, _ONE_HOT)
    if not found or not node.is_backward:
        return None
    shape, axis, place = node.result.type.shape, counted_axis(found["numbers"]), found["place"]
    if axis is None or len(found["numbers"].type.shape) != len(shape):
        return None
    is_placed = place.type.shape == found["value"].type.shape == replaced(shape, axis, 1)
    is_placed = is_placed and place.type.dtype in (np.int32, np.int64) and node.result.type.is_float
    return _Term(axis, place, found["value"]) if is_placed and _is_worth_it(shape, axis) else None


def _within(size: Dim, place: Array, value: Array) -> list[Array]:
    """A user's own mask may look alike, with places that match no column."""
    place = ew.as_dtype(place, INDEX)
    last = broadcast_to(size_as_array(size - 1), shape_of(place))
    nearest = ew.minimum(ew.maximum(place, filled(type_of(place), 0)), last)
    return [nearest, ew.where(ew.equal(nearest, place), value, filled(type_of(value), 0))]


def _is_worth_it(shape: Shape, axis: int) -> bool:
    is_large = dims.estimate(dims.product(shape)) >= FEWEST_ELEMENTS
    return is_large and dims.estimate(shape[axis]) >= FEWEST_CANDIDATES


def _indices(axis: int, place: Array, axes: Sequence[int]) -> list[Array]:
    return [place if at == axis else counting(at, shape_of(place)) for at in axes]


def _winner(axis: int, is_best: Array, chosen: Array) -> list[Array]:
    shape, counts = shape_of(chosen), sum_(chosen, axes=(axis,))
    is_wrong = ew.not_equal(counts, filled(type_of(counts), 1))
    has_ties = sum_(is_wrong, axes=tuple(range(len(shape) - 1)))
    check(ew.invert(has_ties), error=NeedsGuards, message="a minimum or a maximum is tied")
    last = broadcast_to(size_as_array(shape[axis] - 1), shape)
    place = min_(ew.where(is_best, counting(axis, shape), last), axes=(axis,))
    one = type_of(chosen).with_shape(replaced(shape, axis, 1))
    return [reshaped(place, one.shape), filled(one, 1)]


def _summed(
    axis: int, axes: tuple[int, ...], type: Type, place: Array, value: Array
) -> list[Array]:
    if axis in axes:
        return [sum_(value, axes=axes)]
    kept = without(range(len(shape_of(value))), axes)
    return [scatter_add(filled(type, 0), value, *_indices(axis, place, kept))]


class _Sparse:
    """Copies a graph's nodes, and follows beside them the values that are sums of terms."""

    def __init__(self) -> None:
        self.builder, self.values = Builder(), dict[Value, Value]()
        self.terms: dict[Value, list[_Term]] = {}
        self.has_gained = self.is_dense = False
        self._gathered: dict[tuple[Value, Value], Value] = {}

    def add(self, node: Node, axis_of_choice: int | None) -> None:
        self.builder.replay([node], self.values)
        node, original = self.builder.nodes[-1], node
        own = [self.terms.get(x) for x in node.operands]
        if axis_of_choice is not None:
            parts = self._staged(_winner, [axis_of_choice], *node.operands, node.result)
            self.terms[node.result] = [_Term(axis_of_choice, *parts)]
        elif one := _one_in_each_row(node):
            parts = self._staged(_within, [node.result.type.shape[one.axis]], *one[1:])
            self.terms[node.result] = [_Term(one.axis, *parts)]
        elif node.op is sum_ and own[0]:
            fixed = node.attrs["axes"], node.result.type
            sums = (self._staged(_summed, [x.axis, *fixed], *x[1:])[0] for x in own[0])
            self.values[original.result] = functools.reduce(self._added, sums)
            self.has_gained |= any(x.axis not in fixed[0] for x in own[0])
        elif any(own):
            if terms := self._followed(node, own):
                self.terms[node.result] = terms
            else:
                self.is_dense = True

    def _staged(
        self, function: Callable[..., list[Array]], fixed: Sequence[object], *operands: Value
    ) -> list[Value]:
        return staged_into(self.builder, functools.partial(function, *fixed), operands)

    def _added(self, x: Value, y: Value) -> Value:
        return self.builder.emit(ew.add, x, y)

    def _followed(self, node: Node, own: list[list[_Term] | None]) -> list[_Term] | None:
        emit, (first, *others) = self.builder.emit, own
        if node.op in (ew.add, ew.subtract) and first and others[0]:
            sign = ew.copy if node.op is ew.add else ew.negative
            return first + [x._replace(value=emit(sign, x.value)) for x in others[0]]
        if node.op in (reshape, broadcast) and first:
            return self._reshaped(node, first)
        is_scaling = node.op in (ew.multiply, ew.negative) or (node.op is ew.divide and first)
        # In the user's own arithmetic, zero times infinity is NaN, and cannot be left out.
        if not (is_scaling and node.is_backward) or sum(map(bool, own)) != 1:
            return None
        at = 0 if first else 1

        def scaled(x: _Term) -> _Term:
            operands = (x.value if i == at else self._at(y, x) for i, y in enumerate(node.operands))
            return x._replace(value=emit(node.op, *operands))

        return [*map(scaled, own[at] or ())]

    def _reshaped(self, node: Node, terms: list[_Term]) -> list[_Term] | None:
        """Axes of one element may come and go, and a broadcast may lengthen them."""
        before, after = node.operands[0].type.shape, node.result.type.shape
        old, new = ([at for at, n in enumerate(shape) if n != 1] for shape in (before, after))
        if node.op is broadcast:
            new = [at + len(after) - len(before) for at in old]
        if [before[at] for at in old] != [after[at] for at in new]:
            return None

        def moved(x: _Term) -> _Term:
            shape = replaced(after, axis := new[old.index(x.axis)], 1)
            return _Term(axis, *(self.builder.emit(node.op, y, shape=shape) for y in x[1:]))

        return [*map(moved, terms)]

    def _at(self, dense: Value, term: _Term) -> Value:
        """A dense array at a term's places. Elementwise ops are done again, there alone."""
        emit, shape, stack = self.builder.emit, term.value.type.shape, [dense]
        while stack:
            x, node = stack[-1], stack[-1].node
            if (x, term.place) in self._gathered:
                stack.pop()
                continue
            if (number := literal(x)) is not None:
                part = emit("full", value=number, shape=shape)
            elif node and isinstance(primitive_of(node.op), ew.Elementwise):
                if missing := [y for y in node.operands if (y, term.place) not in self._gathered]:
                    stack += missing
                    continue
                parts = (self._gathered[y, term.place] for y in node.operands)
                part = emit(node.op, *parts, **node.attrs)
            else:
                indices = self._staged(_all_indices, [term.axis], term.place)
                part = emit(gather, x, *indices)
            self._gathered[x, term.place] = part
        return self._gathered[dense, term.place]


def _all_indices(axis: int, place: Array) -> list[Array]:
    return _indices(axis, place, range(len(shape_of(place))))
