"""Where a mask's elements are only computed with, reduced and put back, select in place.

    r[m] = np.log(x[m])        →       r = np.where(m, np.log(x), r)
    x[m].mean()                →       np.where(m, x, 0).sum() / m.sum()

That needs no size and no positions, so it fuses. The other elements are computed too, and dropped
with whatever they hold. Checks pass them over.
"""

import functools
from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from typing import Any

from nbtrace.core.primitive import Array, bind, primitive_of, shape_of, type_of
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, dims
from nbtrace.ir.dims import Dim, Expr, Shape, Variable
from nbtrace.ir.loops import identity
from nbtrace.ir.numbering import Numbering
from nbtrace.ir.rewriting import live_nodes, map_regions
from nbtrace.ir.sizes import binders, late_sizes
from nbtrace.ops import elementwise as ew
from nbtrace.ops.chain import chain, seed
from nbtrace.ops.effects import check
from nbtrace.ops.masking import compress, expand
from nbtrace.ops.reductions import broadcast, max_, min_, prod, spread, sum_
from nbtrace.ops.shapes import barrier, merges_axes, reshape, transpose
from nbtrace.ops.sizes import stow
from nbtrace.ops.slicing import pad, slice_
from nbtrace.ops.sources import filled, full, size, size_as_array

_REDUCTIONS = (sum_, prod, max_, min_)
_ALWAYS = (compress, expand, chain, seed, barrier, check, full, broadcast, transpose, *_REDUCTIONS)


def with_selections(graph: Graph) -> Graph:
    """A mask of what a mask has selected takes a further round."""
    if not any(node.op in (compress, expand) for node in graph.walk()):
        return graph
    graph = map_regions(graph, with_selections)
    while True:
        graph = graph.replace(nodes=live_nodes(graph.nodes, graph.outputs))
        if not (masks := _selectable(graph)):
            return graph
        graph = _rewritten(graph, masks)


def _latest_size(values: Sequence[Value]) -> Variable | None:
    return max(late_sizes(values), key=lambda x: x.order, default=None)


def _axis(value: Value, count: Expr) -> int | None:
    return value.type.shape.index(count) if count in value.type.shape else None


def _keeps_elements_apart(node: Node, count: Expr) -> bool:
    """Whether it treats the elements along that size alike, and each by itself or all at once."""
    for value in (*node.operands, *node.results):
        if [x for x in value.type.shape if count.symbols & dims.symbols(x)] not in ([], [count]):
            return False
    if node.op in (compress, expand):
        selected = node.result if node.op is compress else node.operands[0]
        return _axis(selected, count) == 0 and _axis(node.operands[1], count) is None
    if node.op in (slice_, pad):
        axis = _axis(node.result, count)
        is_whole = axis is not None and axis == _axis(node.operands[0], count)
        return is_whole and (node.attrs["starts"][axis], node.attrs["steps"][axis]) == (0, 1)
    if node.op is reshape:
        shapes = node.operands[0].type.shape, node.result.type.shape
        return not merges_axes(*shapes) and not merges_axes(*shapes[::-1])
    if node.op is ew.power and not node.result.type.is_float:  # NumPy refuses negative exponents
        return False
    return node.op in _ALWAYS or isinstance(node.op, ew.Elementwise)


def _selectable(graph: Graph) -> dict[Node, tuple[Expr, Value]]:
    """For the nodes that can do without a size: that size, and the mask that it counts.

    Arrays of one size that flow into each other form a group, which is rewritten whole or not at
    all. What `stow` reads is most often a variable that nothing uses, so it only stays as well.
    """
    leaders: dict[Hashable, Hashable] = {}

    def leader(x: Hashable) -> Hashable:
        while (above := leaders.setdefault(x, x)) is not x:
            leaders[x], x = leaders[above], above
        return x

    sizes: dict[Node, Expr] = {}
    spoiled: list[Value] = [*graph.inputs, *graph.outputs]
    for node in (node for node in graph.nodes if node.op is not stow):
        values = [*node.operands, *node.results]
        if (latest := _latest_size(values)) is None:
            continue
        own = [x for x in values if _latest_size([x]) is latest]
        spoiled += [x for x in values if x not in own]
        sizes[node] = dims.from_variable(latest)
        spoiled += [] if _keeps_elements_apart(node, sizes[node]) else own
        for value in own:
            leaders[leader(value)] = leader(node)

    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in sizes:
        groups[leader(node)].append(node)
    for value in spoiled:
        groups.pop(leader(value), None)

    found, number = dict[Any, Any](), Numbering()
    for nodes in groups.values():
        masks = [node.operands[1] for node in nodes if node.op in (compress, expand)]
        is_needless = all(node.op is not expand and not _ends(node, sizes[node]) for node in nodes)
        if len({*map(number, masks)}) == 1 and not is_needless:
            found |= {node: (sizes[node], masks[0]) for node in nodes}
    return found


def _ends(node: Node, count: Expr) -> bool:
    """Whether it takes the selected elements to something that has no such size."""
    return node.op is check or (node.op in _REDUCTIONS and _axis(node.result, count) is None)


def _rewritten(graph: Graph, masks: dict[Node, tuple[Expr, Value]]) -> Graph:
    builder = Builder()
    counts = {symbol: node.operands[0] for symbol, node in binders(graph.nodes).items()}
    values: dict[Value, Value] = {}
    whole: dict[Value, Value] = {}  # in the place of selected elements, all of them
    for node in graph.nodes:
        if node.op is size and (own := _linear_in(node.attrs["value"], counts)):
            builder.location, given = node.location, [values.get(counts[x], counts[x]) for x in own]
            rule = functools.partial(_from_counts, node.attrs["value"], own)
            (values[node.result],) = staged_into(builder, rule, given)
            continue
        if node not in masks:
            builder.replay([node], values)
            continue
        (length, mask), builder.location = masks[node], node.location
        operands = [whole.get(x) or values.get(x, x) for x in node.operands]
        widening = _Widening(node, length, mask.type.shape)
        if node.op is compress:
            new = operands[0]
        elif node.op is expand or _ends(node, length):
            given = [operands[0], values.get(mask, mask) if node.op is not expand else operands[1]]
            (new,) = staged_into(builder, widening.masked, given)
        else:
            new = builder.emit(node.op, *operands, **widening.attrs())
        if _axis(node.result, length) is None:
            values[node.result] = new
        elif node.op is check:
            whole[node.result], values[node.result] = new, values.get(*node.operands * 2)
        else:
            whole[node.result] = new
            builder.replay([node], values)
    return graph.replace(nodes=builder.nodes, outputs=[values.get(x, x) for x in graph.outputs])


def _linear_in(dim: Dim, sizes: Container[Variable]) -> list[Variable]:
    own = sorted(dims.symbols(dim), key=lambda x: x.order)
    return [x for x in own if x in sizes and isinstance(dims.stride(dim, x), int)]


def _from_counts(dim: Dim, sizes: Sequence[Variable], *counts: Array) -> list[Array]:
    """A size as a number, without its symbols. Then it need not wait for them to be bound."""
    total = size_as_array(dims.substitute(dim, dict.fromkeys(sizes, 0)))
    for symbol, count in zip(sizes, counts, strict=True):
        total = ew.add(total, ew.multiply(count, size_as_array(dims.stride(dim, symbol) or 0)))
    return [total]


class _Widening:
    """A node, with the mask's axes in the place of the one that runs along its true elements."""

    def __init__(self, node: Node, count: Expr, shape: Shape) -> None:
        self._node, self._count, self._shape = node, count, shape

    def _axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        """Of the operand."""
        at, more = self._node.operands[0].type.shape.index(self._count), len(self._shape) - 1
        return tuple(
            new for a in axes for new in range(a + more * (a > at), a + more * (a >= at) + 1)
        )

    def attrs(self) -> dict[str, Any]:
        node, attrs, rank = self._node, dict(self._node.attrs), len(self._shape)
        if "axes" in attrs:
            return attrs | {"axes": self._axes(attrs["axes"])}
        at: Any = _axis(node.result, self._count)
        for name, own in {
            "shape": self._shape,
            "starts": (0,) * rank,
            "steps": (1,) * rank,
        }.items():
            if name in attrs:
                attrs[name] = (*attrs[name][:at], *own, *attrs[name][at + 1 :])
        return attrs

    def masked(self, x: Array, mask: Array) -> list[Array]:
        """For a node in which the other elements must not count."""
        node, shape = self._node, shape_of(x)
        own = self._axes([node.operands[0].type.shape.index(self._count)])
        chosen = spread(mask, tuple(a for a in range(len(shape)) if a not in own), shape)
        if node.op is check:
            return [check(ew.bitwise_or(x, ew.invert(chosen)), **node.attrs)]
        fold: Any = primitive_of(node.op).lowering
        neutral = 0 if node.op is expand else identity(fold.combine, type_of(x).dtype)
        x = ew.where(chosen, x, filled(type_of(x), neutral))
        return [x] if node.op is expand else bind(primitive_of(node.op), [x], self.attrs())
