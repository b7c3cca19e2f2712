"""Leave out the chain rule's guards, and check instead that the derivatives are finite.

    %1 = chain %dy, %p                     %1 = multiply %dy, %p
    return %1                      →       %2 = check (isfinite (sum %1))
                                           return %1

A guard changes only a product that is not finite, and such a product spreads to whatever is summed
from it. So if the check holds, the guards would have changed nothing. If it fails, the caller runs
the program again with `zero_guards` in this pass's place.
"""

import functools
from collections.abc import Iterable, Sequence

from nbtrace.control.repeat import LOOPS, while_
from nbtrace.core.primitive import Array, primitive_of, shape_of
from nbtrace.core.rules import Bilinear, Linear, Selection
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, dims, rewrite
from nbtrace.ir.graph import Attrs
from nbtrace.ops import elementwise as ew
from nbtrace.ops.chain import chain
from nbtrace.ops.chain_matmul import chain_matmul
from nbtrace.ops.cumulative import recurrence
from nbtrace.ops.effects import check, host_call
from nbtrace.ops.fourier import fft
from nbtrace.ops.linalg import solve
from nbtrace.ops.memory import write_back
from nbtrace.ops.products import matmul
from nbtrace.ops.reductions import broadcast, sum_
from nbtrace.ops.shapes import reshape, transpose
from nbtrace.passes.dead_data import prune
from nbtrace.passes.zero_guards import (
    PRODUCTS,
    has_products,
    plain_product,
    with_products_as,
    zero_guards,
)

# Besides the linear ops, these too never make a finite number of one that is not.
_ARITHMETIC = (ew.add, ew.subtract, ew.negative, ew.multiply, ew.copy, chain)
_SPREADING = (*_ARITHMETIC, recurrence, solve, fft)

# And these drop no element of an operand, unless their result is empty.
_WHOLLY = (*_ARITHMETIC, sum_, broadcast, reshape, transpose, matmul, chain_matmul)

_NOT_FINITE = "a derivative is not finite"


class NeedsGuards(Exception):
    """What a program has assumed does not hold, such as that its derivatives are finite."""


class _Unsafe(Exception):
    """A wrong derivative could do harm before the check finds it."""


def speculation(graph: Graph) -> Graph:
    """A program that calls Python cannot be run again, and keeps its guards."""
    if not has_products(graph) or any(node.op is host_call for node in graph.walk()):
        return zero_guards(graph)
    marked = prune(with_products_as(graph, _marked), [True] * len(graph.outputs))[0]
    try:
        checked = _to_check(marked)
    except _Unsafe:
        return zero_guards(graph)
    builder = Builder()
    if checked:
        builder.location = checked[0].node.location if checked[0].node else None
        staged_into(builder, _check_finite, checked)
    return rewrite(marked.replace(nodes=[*marked.nodes, *builder.nodes]), _unmarked)


def _marked(builder: Builder, node: Node, operands: Sequence[Value], attrs: Attrs) -> Value:
    """A product that needs a guard stays as a mark, without its conditions."""
    if node.op is chain:
        return builder.emit(chain, *operands[:2], **{**node.attrs, "kinds": ()})
    return builder.emit(chain_matmul, *operands, **node.attrs)


def _unmarked(builder: Builder, node: Node) -> Value | None:
    return plain_product(builder, node, node.operands) if node.op in PRODUCTS else None


def _spreads(node: Node) -> bool:
    is_linear = isinstance(primitive_of(node.op).derivative, Linear | Bilinear | Selection)
    return (is_linear or node.op in _SPREADING) and node.results[0].type.is_inexact


def _follow(graph: Graph, suspects: set[Value]) -> list[Node]:
    """Add what spreads from the marks. Returns the nodes that read such a value in another way."""
    readers = []
    for node in graph.nodes:
        for region in node.regions:
            if _follow_region(node, region, suspects):
                raise _Unsafe
        if node.op in PRODUCTS or not (node.regions or suspects.isdisjoint(node.operands)):
            if _spreads(node):
                suspects.add(node.results[0])
            else:
                readers.append(node)
    return readers


def _follow_region(node: Node, region: Graph, suspects: set[Value]) -> list[Node]:
    entering = list(zip(region.inputs[::-1], node.operands[::-1], strict=False))
    carries = node.attrs["carries"] if node.op in LOOPS else 0
    entering += zip(region.inputs[:carries], region.outputs, strict=False)
    leaving = [*zip(node.results, region.outputs, strict=True)]
    leaving += zip(node.results[:carries], node.operands, strict=False)
    while True:
        suspects.update(new for new, old in entering if old in suspects)
        readers = _follow(region, suspects)
        if all(new in suspects for new, old in entering if old in suspects):
            suspects.update(new for new, old in leaving if old in suspects)
            return readers


def _to_check(graph: Graph) -> list[Value]:
    """The last values that a product which is not finite is sure to reach."""
    suspects: set[Value] = set()
    readers = dict.fromkeys(_follow(graph, suspects))
    spoiled = {result for node in readers for result in node.results}
    for node in graph.nodes:
        if node in readers or not spoiled.isdisjoint(node.operands):
            if any(
                n.op.effect or n.op.declares or n.op is while_
                for n in Graph("", (), [node], ()).walk()
            ):
                raise _Unsafe
            spoiled.update(node.results)
    read = [*(x for node in readers for x in node.operands), *graph.outputs]
    earliest = _earliest(graph, suspects) if any(n.op is write_back for n in readers) else {}
    checked = dict.fromkeys(earliest.get(x, x) for x in read if x in suspects)
    covered = _covered(graph, checked)
    return [x for x in checked if x not in covered]


def checked_values(graph: Graph) -> set[Value]:
    """Those for which this pass's check fails, if any of their elements is not finite."""
    checks = (x for x in graph.nodes if x.op is check and x.attrs["message"] == _NOT_FINITE)
    pending, totals = [node.operands[0] for node in checks], list[Value]()
    while pending:
        if (node := pending.pop().node) and node.op in (ew.bitwise_and, ew.isfinite):
            (pending if node.op is ew.bitwise_and else totals).extend(node.operands)
    return _covered(graph, totals) | {*totals}


def _covered(graph: Graph, checked: Iterable[Value]) -> set[Value]:
    """The values of which every element spreads to a checked one, as to a bias's gradient."""
    found, own = set[Value](), set(checked)
    for node in reversed(graph.nodes):
        if (
            node.op in _WHOLLY
            and node.result in own
            and dims.is_nonnegative(node.result.type.size - 1)
        ):
            found.update(node.operands)
            own.update(node.operands)
    return found


def _earliest(graph: Graph, suspects: set[Value]) -> dict[Value, Value]:
    """For what is computed elementwise from just one suspect, that one.

    To check a gradient, and not an optimiser's new state, lets that state be computed in place.
    """
    found: dict[Value, Value] = {}
    for node in graph.nodes:
        if isinstance(node.op, ew.Elementwise) and node.result in suspects:
            source, *others = {found.get(x, x) for x in node.operands if x in suspects}
            found |= {} if others else {node.result: source}
    return found


def _check_finite(*values: Array) -> list[Array]:
    """Sums fuse with what makes the values. One that overflows only costs the guards' time."""
    totals = (sum_(x, axes=tuple(range(len(shape_of(x))))) for x in values)
    holds = functools.reduce(ew.bitwise_and, map(ew.isfinite, totals))
    return [check(holds, error=NeedsGuards, message=_NOT_FINITE)]
