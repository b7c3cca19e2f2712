"""Tidy the sums of shifted cotangents that the gradient of a stencil consists of.

    %1 = multiply %g, 0.25                 %1 = pad %g starts=(0)
    %2 = pad %1 starts=(0)         →       %2 = pad %g starts=(2)
    %3 = pad %1 starts=(2)                 %3 = add %1, %2
    %4 = add %2, %3                        %4 = multiply %3, 0.25

Terms with the same weight are scaled once, and no scaled copy is stored. The gradient of
`u[1:] += d` clears a part and puts it back, which is left out. This changes rounding and the signs
of zeros, so only derivatives are treated so.
"""

from collections import defaultdict
from typing import Any

from nbtrace.ir import Builder, Graph, Node, Value, literal
from nbtrace.ir.rewriting import live_nodes, map_regions, with_replaced
from nbtrace.ops import elementwise as ew
from nbtrace.ops.nested_parts import Part, part_of
from nbtrace.ops.slicing import pad, slice_, update
from nbtrace.ops.sources import full
from nbtrace.passes.cotangent_sums import is_cotangent_sum, terms_of

# With a weight beyond this or its inverse, the unscaled sum might be out of range.
LARGEST_WEIGHT = 1e6


def stencil_sums(graph: Graph) -> Graph:
    return _tidied(graph) if any(node.op is pad for node in graph.walk()) else graph


def _tidied(graph: Graph) -> Graph:
    graph = map_regions(graph, _tidied)
    uses = graph.use_counts()
    sums = [node for node in graph.nodes if _is_float_sum(node)]
    partial = {node.operands[0] for node in sums if uses[node.operands[0]] == 1}
    terms = {
        node: terms_of(node.result, partial.__contains__)
        for node in sums
        if node.result not in partial
    }
    chosen = {node: own for node, own in terms.items() if any(map(_pad_of, own))}

    def regrouped(builder: Builder, node: Node, new: Any) -> Value:
        return _sum(builder, _without_refills([*map(new, chosen[node])]))

    graph = with_replaced(graph, chosen, regrouped)
    return graph.replace(nodes=live_nodes(graph.nodes, graph.outputs)) if chosen else graph


def _is_float_sum(node: Node) -> bool:
    return is_cotangent_sum(node) and node.result.type.is_float


def _pad_of(term: Value) -> Node | None:
    return term.node if term.node and term.node.op is pad else None


def _without_refills(terms: list[Value]) -> list[Value]:
    """An array with a part cleared, and the pad of that part, are the array."""
    for at, term in enumerate(terms):
        if not (term.node and term.node.op is update and literal(term.node.operands[1]) == 0):
            continue
        base, cleared = term.node.operands[0], part_of(term.node)
        if refill := next((x for x in terms if _part_in_place(x) == (base, cleared)), None):
            terms = [*terms[:at], base, *terms[at + 1 :]]
            terms.remove(refill)
            return _without_refills(terms)
    return terms


def _part_in_place(term: Value) -> tuple[Value, Part] | None:
    """For a pad of a slice that leaves it where it was: the array and the part."""
    read = (padding := _pad_of(term)) and padding.operands[0].node
    if not (padding and read and read.op is slice_):
        return None
    is_same = all(read.attrs[key] == padding.attrs[key] for key in ("starts", "steps"))
    return (read.operands[0], part_of(read)) if is_same else None


def _unscaled(x: Value) -> tuple[float, Value]:
    """A constant weight, and what it multiplies."""
    weight = 1.0
    while (node := x.node) and node.op in (ew.negative, ew.multiply):
        *factor, rest = sorted(node.operands, key=lambda operand: literal(operand) is None)
        number = literal(factor[0]) if factor else -1
        if number is None or not 1 / LARGEST_WEIGHT < abs(weight * float(number)) < LARGEST_WEIGHT:
            break
        weight, x = weight * float(number), rest
    return weight, x


def _sum(builder: Builder, terms: list[Value]) -> Value:
    by_weight: dict[float, list[tuple[bool, Value]]] = defaultdict(list)
    for term in terms:
        weight = 1.0
        if padding := _pad_of(term):
            weight, part = _unscaled(padding.operands[0])
            term = builder.emit(pad, part, **padding.attrs)
        by_weight[abs(weight)].append((weight < 0, term))
    scaled = []
    for weight, own in by_weight.items():
        is_negative, total = _signed_sum(builder, own)
        if weight != 1:
            factor = builder.emit(full, value=total.type.dtype.type(weight), shape=total.type.shape)
            total = builder.emit(ew.multiply, total, factor)
        scaled.append((is_negative, total))
    is_negative, total = _signed_sum(builder, scaled)
    return builder.emit(ew.negative, total) if is_negative else total


def _signed_sum(builder: Builder, terms: list[tuple[bool, Value]]) -> tuple[bool, Value]:
    """Each term says whether it is to be negated, and so does their sum."""
    (is_negative, total), *others = terms
    for own, term in others:
        total = builder.emit(ew.add if own == is_negative else ew.subtract, total, term)
    return is_negative, total
