"""Move a gradient's constants and broadcast factors to where they scale fewer elements.

    %1 = multiply 2.0, %x
    %2 = multiply %1, (broadcast %w)       →       %1 = sum %x axes=(0)
    %3 = sum %2 axes=(0)                           %2 = multiply %1, (multiply 2.0, %w)

The chain rule scales each element once for each step, whatever the factor. If a factor has to wait
for an earlier sum, as in the gradient of a normalisation, this also saves a sweep over the array.
It changes rounding and the signs of zeros, so only derivatives are treated so.
"""

from collections import Counter

from nbtrace.ir import Builder, Graph, Node, Value, dims, literal
from nbtrace.ir.rewriting import live_nodes, map_regions
from nbtrace.ops import elementwise as ew
from nbtrace.ops.reductions import Axes, broadcast, sum_, without
from nbtrace.ops.shapes import reshape
from nbtrace.ops.sources import full
from nbtrace.passes.common_subexpressions import common_subexpressions
from nbtrace.passes.simplify import simplify

# A constant beyond this or its inverse stays where it is. It may keep a product within range.
LARGEST_CONSTANT = 4

# Factors are looked for so many ops deep.
DEEPEST = 8

# A smaller array gains less than a further op on its factor costs.
FEWEST_ELEMENTS = 256


def factoring(graph: Graph) -> Graph:
    graph = map_regions(graph, factoring)
    if not any(map(_is_candidate, graph.nodes)):
        return graph
    builder, values, counts = Builder(), dict[Value, Value](), graph.use_counts()
    factors = _Factors(builder)
    for node in graph.nodes:
        builder.location = node.location
        if _is_candidate(node) and (
            new := factors.moved(node, [values.get(x, x) for x in node.operands])
        ):
            values[node.result] = new
        else:
            builder.replay([node], values)
        factors.uses.update({values[x]: counts[x] for x in node.results})
    outputs = [values.get(x, x) for x in graph.outputs]
    graph = common_subexpressions(simplify(graph.replace(nodes=builder.nodes, outputs=outputs)))
    return graph.replace(nodes=live_nodes(graph.nodes, graph.outputs))


def _is_candidate(node: Node) -> bool:
    if not (node.op in (sum_, ew.multiply) and node.is_backward and node.result.type.is_float):
        return False
    return dims.estimate(node.operands[0].type.size) >= FEWEST_ELEMENTS


def _made_by(x: Value, *ops: object) -> Node | None:
    """The op of a gradient that makes `x`, if it is one of these."""
    return x.node if x.node and x.node.op in ops and x.node.is_backward else None


def _source(x: Value) -> Value | None:
    """What `x` is a broadcast of."""
    return x.node.operands[0] if x.node and x.node.op is broadcast else None


def _pairs(x: Value) -> list[tuple[Value, Value]]:
    """The factors of a product, in both orders."""
    product = _made_by(x, ew.multiply)
    return [product.operands, product.operands[::-1]] if product else []  # type: ignore[list-item]


def _is_constant_along(x: Value, axes: Axes) -> bool:
    if not (source := _source(x)):
        return False
    shape = (1,) * (len(x.type.shape) - len(source.type.shape)) + source.type.shape
    return all(shape[axis] == 1 for axis in axes)


def _follows_sum(x: Value, size: dims.Dim) -> bool:
    """Whether a small value is made from a gradient's sum over an array of this size."""
    level = {x}
    for _ in range(2 * DEEPEST):
        nodes = {y.node for y in level if y.node and y.node.is_backward and y.type.size != size}
        if any(node.op is sum_ and node.operands[0].type.size == size for node in nodes):
            return True
        level = {operand for node in nodes for operand in node.operands}
    return False


class _Factors:
    """`uses` says how often each value of the new graph is read. Any other is read once."""

    def __init__(self, builder: Builder) -> None:
        self._emit, self.uses = builder.emit, Counter[Value]()

    def moved(self, node: Node, operands: list[Value]) -> Value | None:
        if node.op is sum_:
            is_empty = not dims.is_nonnegative(operands[0].type.size - 1)
            return None if is_empty else self._sum(operands[0], node.attrs["axes"], DEEPEST)
        for factor, x in (operands, operands[::-1]):
            if source := _source(factor):
                constant, rest = self._split(x, DEEPEST)
                if constant != 1:
                    scaled = self._emit(
                        broadcast, self._times(constant, source), shape=x.type.shape
                    )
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
        """Only the last factor moves, so no product is formed that the chain rule does not form."""
        for factor, rest in _pairs(x) if depth else ():
            if _is_constant_along(factor, axes):
                total = self._sum(rest, axes, depth - 1)
                return self._emit(ew.multiply, total, self._reduced(factor, axes))
        terms = _made_by(x, ew.add, ew.subtract) if depth else None
        if terms and any(_waits(term, axes) for term in terms.operands):
            return self._emit(terms.op, *(self._sum(y, axes, depth - 1) for y in terms.operands))
        return self._emit(sum_, x, axes=axes)

    def _reduced(self, factor: Value, axes: Axes) -> Value:
        """A broadcast that is constant along some axes, without them."""
        source, shape = _source(factor), factor.type.shape
        assert source
        own = without((1,) * (len(shape) - len(source.type.shape)) + source.type.shape, axes)
        return self._emit(
            broadcast, self._emit(reshape, source, shape=own), shape=without(shape, axes)
        )


def _is_moderate(constant: float) -> bool:
    return 1 / LARGEST_CONSTANT <= abs(constant) <= LARGEST_CONSTANT


def _waits(term: Value, axes: Axes) -> bool:
    """Whether its last factor is constant along the axes, and known only after another sweep."""
    factors = (x for x, _ in _pairs(term) if _is_constant_along(x, axes))
    return any(_follows_sum(_source(x) or x, term.type.size) for x in factors)
