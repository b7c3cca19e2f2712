"""Expand the chain rule's products, with a guard only where zero may meet a NaN or an infinity.

    %1 = chain %dy, %p                     %1 = multiply %dy, %p
    %2 = pad %1                    →       %2 = pad %1
    %3 = chain %2, %q                      %3 = where (equal %2, 0), 0, (multiply %2, %q)

If the function's value is finite, a partial can be NaN or infinite only before an op that drops
entries or levels off, and a cotangent only after an infinite slope. This pass follows both through
the graph, so that most products stay plain.
"""

import enum
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from nbtrace.control.repeat import LOOPS
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, literal
from nbtrace.ir.graph import Attrs
from nbtrace.ops import elementwise as ew
from nbtrace.ops.chain import MASK, chain, guarded_product, seed
from nbtrace.ops.chain_matmul import chain_matmul, guarded_matmul
from nbtrace.ops.masking import expand
from nbtrace.ops.products import matmul
from nbtrace.ops.slicing import pad


class Holds(enum.Flag):
    """What a tangent or a cotangent may hold."""

    NOTHING = 0
    LEVELLED = enum.auto()  # zeros at entries that may be infinite
    DROPPED = enum.auto()  # zeros at entries that may be anything
    INFINITIES = enum.auto()  # or NaNs
    ZEROS = LEVELLED | DROPPED
    ANYTHING = ZEROS | INFINITIES


Known = dict[Value, Holds]

# From a product, its new operands, and the attributes of the guards that it needs, to its value.
Expansion = Callable[[Builder, Node, Sequence[Value], Attrs], Value]

PRODUCTS = (chain, chain_matmul)


def zero_guards(graph: Graph) -> Graph:
    return with_products_as(graph, _guarded) if has_products(graph) else graph


def has_products(graph: Graph) -> bool:
    return any(node.op in (*PRODUCTS, seed) for node in graph.walk())


def with_products_as(graph: Graph, expand: Expansion) -> Graph:
    """`expand` gets the products that need a guard. The others become plain."""
    known: Known = defaultdict(lambda: Holds.NOTHING)
    while _follow(graph, known):
        pass
    return _expanded(graph, known, expand)


def _follow(graph: Graph, known: Known) -> bool:
    """Note what each value may hold. Returns whether a loop's carry has come to hold more."""
    has_grown = False
    for node in graph.nodes:
        if not node.regions:
            if floats := [result for result in node.results if result.type.is_inexact]:
                known.update(dict.fromkeys(floats, _of_result(node, known)))
            continue
        for region in node.regions:  # each takes the last operands, and gives the results
            for inner, outer in zip(region.inputs[::-1], node.operands[::-1], strict=False):
                known[inner] |= known[outer]
            has_grown |= _follow(region, known)
            for outer, inner in zip(node.results, region.outputs, strict=True):
                known[outer] |= known[inner]
        for at in range(node.attrs["carries"] if node.op in LOOPS else 0):
            old, final = node.attrs["body"].inputs[at], node.results[at]
            has_grown |= known[final] not in known[old]
            known[old] = known[final] = known[old] | known[final]
    return has_grown


def _of_result(node: Node, known: Known) -> Holds:
    operands = [known[x] for x in node.operands if x.type.is_inexact]
    union = functools.reduce(operator.or_, operands, Holds.NOTHING)
    if node.op is chain:
        return _of_product(operands[0], operands[1], node.attrs["kinds"], node.attrs["forwards"])
    if node.op is chain_matmul:
        return functools.reduce(operator.or_, compress(operands, node.attrs["wins"]))
    if node.op is seed:
        return union | (Holds.ZEROS if node.attrs["is_finite"] else Holds.ANYTHING)
    if node.op in (ew.add, ew.subtract):
        # An entry counts if it does in either term.
        return functools.reduce(operator.and_, operands, Holds.ANYTHING) | union & Holds.INFINITIES
    is_padded = node.op is pad and node.result.type.size != node.operands[0].type.size
    return (
        union | Holds.ZEROS
        if is_padded or node.op is expand or literal(node.results[0]) == 0
        else union
    )


def _of_product(linear: Holds, partial: Holds, kinds: Sequence[str], forwards: bool) -> Holds:
    if "even" in kinds and not forwards:
        linear &= Holds.ZEROS
    if "root" in kinds or "steep" in kinds or ("pole" in kinds and linear & Holds.ZEROS):
        linear |= Holds.INFINITIES
    if "level" in kinds:
        linear |= Holds.LEVELLED
    return linear | partial if "nested" in kinds else linear


def _expanded(graph: Graph, known: Known, expand: Expansion) -> Graph:
    builder, values = Builder(), {value: value for value in graph.inputs}
    for node in graph.nodes:
        builder.location, operands = node.location, [values[x] for x in node.operands]
        if node.op is seed:
            values[node.result] = operands[0]
        elif node.op not in PRODUCTS:
            inner = {k: v for k, v in node.attrs.items() if isinstance(v, Graph)}
            attrs = {**node.attrs, **{k: _expanded(v, known, expand) for k, v in inner.items()}}
            results = builder.emit_all(node.op, operands, attrs)
            values.update(zip(node.results, results, strict=True))
        elif guards := _needed_guards(node, [known[x] for x in node.operands[:2]]):
            values[node.result] = expand(builder, node, operands, {**node.attrs, **guards})
        else:
            values[node.result] = plain_product(builder, node, operands)
    return graph.replace(nodes=builder.nodes, outputs=[values[x] for x in graph.outputs])


def _needed_guards(node: Node, holds: Sequence[Holds]) -> Attrs | None:
    if node.op is chain_matmul:
        wins = [
            may_win and bool(own & Holds.DROPPED or other & Holds.INFINITIES)
            for may_win, own, other in zip(node.attrs["wins"], holds, holds[::-1], strict=True)
        ]
        return {"wins": wins} if any(wins) else None
    (linear, partial), kinds = holds, {*node.attrs["kinds"]}
    # Where the first derivative dropped an entry, the second may meet anything.
    is_dropped = "nested" in kinds and partial & Holds.ZEROS
    # A tangent comes before the op that drops its entry, so it may always hold anything.
    may_be_infinite = linear & Holds.INFINITIES or is_dropped or node.attrs["forwards"]
    has_infinities = bool(may_be_infinite and kinds & {"flat", "even"})
    has_zeros = bool(linear & Holds.ZEROS)
    always = {MASK, "level", "pole"} if node.attrs["forwards"] else {MASK}
    if has_zeros or has_infinities or kinds & always:
        return {"has_zeros": has_zeros, "has_infinities": has_infinities}
    return None


def plain_product(builder: Builder, node: Node, operands: Sequence[Value]) -> Value:
    if node.op is chain:
        return builder.emit(ew.multiply, *operands[:2])
    return builder.emit(matmul, *operands, batch=node.attrs["batch"], depth=node.attrs["depth"])


def _guarded(builder: Builder, node: Node, operands: Sequence[Value], attrs: Attrs) -> Value:
    product: Any = guarded_product if node.op is chain else guarded_matmul
    return staged_into(builder, lambda *values: [product(*values, **attrs)], operands)[0]
