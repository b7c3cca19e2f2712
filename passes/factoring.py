"""Move a gradient's constants and broadcast factors to where they scale fewer elements.

    %1 = multiply 2.0, %x
    %2 = multiply %1, (broadcast %w)       →       %1 = sum %x axes=(0)
    %3 = sum %2 axes=(0)                           %2 = multiply %1, (multiply 2.0, %w)

The chain rule scales every element at every step, whatever the factor. If a factor has to wait for
an earlier sum, as in the gradient of a normalisation, moving it also saves a sweep over the array.
This changes rounding and the signs of zeros, so only derivatives are treated so. And the unscaled
sum may overflow, so only those that `speculation` checks: the guarded program has the first order.
"""

from collections import Counter

from nbtrace.ir import Builder, Graph, Node, Value, dims, literal
from nbtrace.ir.dims import Shape
from nbtrace.ir.graph import Op
from nbtrace.ir.rewriting import live_nodes
from nbtrace.ops import elementwise as ew
from nbtrace.ops.reductions import Axes, broadcast, sum_, with_rank, without
from nbtrace.ops.shapes import reshape
from nbtrace.ops.sources import full
from nbtrace.passes.common_subexpressions import common_subexpressions
from nbtrace.passes.speculation import checked_values

# A constant beyond this or its inverse stays where it is, since it may keep a product in range.
LARGEST_CONSTANT = 4

# Factors are looked for so many ops deep, and the sum that one waits for twice as deep.
DEEPEST = 8

# A smaller array gains less than a further op on its factor costs.
FEWEST_ELEMENTS = 256


def factoring(graph: Graph) -> Graph:
    chosen = {x.node for x in checked_values(graph) if x.node and _is_candidate(x.node)}
    if not chosen:
        return graph
    builder, values, counts = Builder(), dict[Value, Value](), graph.use_counts()
    factors = _Factors(builder)
    for node in graph.nodes:
        builder.location, operands = node.location, [values.get(x, x) for x in node.operands]
        if node in chosen and (new := factors.moved(node, operands)):
            values[node.result] = new
        else:
            builder.replay([node], values)
        factors.uses.update({values[x]: counts[x] for x in node.results})
    outputs = [values.get(x, x) for x in graph.outputs]
    nodes = live_nodes(builder.nodes, outputs)
    return common_subexpressions(graph.replace(nodes=nodes, outputs=outputs))


def _is_candidate(node: Node) -> bool:
    """An empty sum is 0, even if its factor is NaN."""
    if not (node.op in (sum_, ew.multiply) and node.is_backward and node.result.type.is_float):
        return False
    size = node.operands[0].type.size
    return dims.estimate(size) >= FEWEST_ELEMENTS and dims.is_nonnegative(size - 1)


class _Factors:
    """`uses` says how often each value of the new graph is read. One that it lacks is read once."""

    def __init__(self, builder: Builder) -> None:
        self._emit, self.uses = builder.emit, Counter[Value]()

    def moved(self, node: Node, operands: list[Value]) -> Value | None:
        """What replaces a sum or a product."""
        if node.op is sum_:
            return self._sum(operands[0], node.attrs["axes"], DEEPEST)
        for factor, x in (operands, operands[::-1]):
            constant, rest = self._split(x, DEEPEST) if (source := _source(factor)) else (1, x)
            if source and constant != 1:
                scaled = self._emit(broadcast, self._times(constant, source), shape=x.type.shape)
                return self._emit(ew.multiply, scaled, rest)
        return None

    def _split(self, x: Value, depth: int) -> tuple[float, Value]:
        """A constant, and what it multiplies."""
        if not depth or not (node := _made_by(x, ew.negative, ew.multiply)):
            return 1, x
        if node.op is ew.negative:
            constant, rest = self._split(node.operands[0], depth - 1)
            return -constant, rest
        for factor, other in _pairs(x):
            if (number := literal(factor)) is not None:
                constant, rest = self._split(other, depth - 1)
                return (constant * number, rest) if _is_moderate(constant * number) else (1, x)
        if self.uses[x] > 1:  # it would be computed in both forms
            return 1, x
        (a, left), (b, right) = (self._split(y, depth - 1) for y in node.operands)
        if a == b == 1 or not _is_moderate(a * b):
            return 1, x
        return a * b, self._emit(ew.multiply, left, right)

    def _times(self, constant: float, x: Value) -> Value:
        if constant == 1:
            return x
        factor = self._emit(full, value=x.type.dtype.type(constant), shape=x.type.shape)
        return self._emit(ew.multiply, factor, x)

    def _sum(self, x: Value, axes: Axes, depth: int) -> Value:
        constant, x = self._split(x, DEEPEST)
        return self._times(constant, self._unscaled_sum(x, axes, depth))

    def _unscaled_sum(self, x: Value, axes: Axes, depth: int) -> Value:
        """Only the last factor moves. In another order, the others' product might underflow."""
        for factor, rest in _pairs(x) if depth else ():
            if _is_constant_along(factor, axes):
                total = self._sum(rest, axes, depth - 1)
                return self._emit(ew.multiply, total, self._without(factor, axes))
        terms = _made_by(x, ew.add, ew.subtract) if depth else None
        if terms and any(_waits(term, axes) for term in terms.operands):
            return self._emit(terms.op, *(self._sum(y, axes, depth - 1) for y in terms.operands))
        return self._emit(sum_, x, axes=axes)

    def _without(self, factor: Value, axes: Axes) -> Value:
        """A broadcast that is constant along some axes, without those."""
        x = _source(factor) or factor
        for op, shape in [(reshape, _source_shape(factor)), (broadcast, factor.type.shape)]:
            if x.type.shape != without(shape, axes):
                x = self._emit(op, x, shape=without(shape, axes))
        return x


def _is_moderate(constant: float) -> bool:
    return 1 / LARGEST_CONSTANT <= abs(constant) <= LARGEST_CONSTANT


def _made_by(x: Value, *ops: Op) -> Node | None:
    """The node that makes `x`, if it is one of these ops and belongs to a gradient."""
    return x.node if x.node and x.node.op in ops and x.node.is_backward else None


def _pairs(x: Value) -> list[tuple[Value, ...]]:
    """The factors of a product, in both orders."""
    product = _made_by(x, ew.multiply)
    return [product.operands, product.operands[::-1]] if product else []


def _source(x: Value) -> Value | None:
    """What `x` is a broadcast of."""
    return x.node.operands[0] if x.node and x.node.op is broadcast else None


def _source_shape(x: Value) -> Shape:
    """With a 1 for each axis along which `x` is broadcast."""
    return with_rank((_source(x) or x).type.shape, len(x.type.shape))


def _is_constant_along(x: Value, axes: Axes) -> bool:
    return _source(x) is not None and all(_source_shape(x)[axis] == 1 for axis in axes)


def _waits(term: Value, axes: Axes) -> bool:
    """Whether its last factor is constant along the axes, and comes from a sum as large as this."""
    level = {_source(x) or x for x, _ in _pairs(term) if _is_constant_along(x, axes)}
    size = term.type.size
    for _ in range(2 * DEEPEST):
        nodes = {x.node for x in level if x.node and x.node.is_backward and x.type.size != size}
        if any(node.op is sum_ and node.operands[0].type.size == size for node in nodes):
            return True
        level = {operand for node in nodes for operand in node.operands}
    return False
