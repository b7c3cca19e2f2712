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
from collections.abc import Sequence
from itertools import compress

from nbtrace.control.repeat import LOOPS
from nbtrace.core.primitive import Array
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, literal
from nbtrace.ir.graph import Attrs
from nbtrace.ops import elementwise as ew
from nbtrace.ops.chain import chain, guarded_product, seed
from nbtrace.ops.chain_matmul import chain_matmul, guarded_matmul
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


def zero_guards(graph: Graph) -> Graph:
    if not any(node.op in (chain, chain_matmul, seed) for node in graph.walk()):
        return graph
    known: Known = defaultdict(lambda: Holds.NOTHING)
    while _follow(graph, known):
        pass
    return _expanded(graph, known)


def _follow(graph: Graph, known: Known) -> bool:
    """Note what each value may hold. Returns whether a loop's carry has come to hold more."""
    has_grown = False
    for node in graph.nodes:
        if not node.regions:
            if floats := [result for result in node.results if result.type.is_float]:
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
    operands = [known[x] for x in node.operands if x.type.is_float]
    union = functools.reduce(operator.or_, operands, Holds.NOTHING)
    if node.op is chain:
        return _of_product(*operands, node.attrs["kinds"], node.attrs["forwards"])
    if node.op is chain_matmul:
        return functools.reduce(operator.or_, compress(operands, node.attrs["wins"]))
    if node.op is seed:
        return union | (Holds.ZEROS if node.attrs["is_finite"] else Holds.ANYTHING)
    if node.op in (ew.add, ew.subtract):
        # If one term drops nothing, every entry counts.
        has_zeros = all(own & Holds.ZEROS for own in operands)
        return union if has_zeros else union & Holds.INFINITIES
    is_padded = node.op is pad and node.result.type.size != node.operands[0].type.size
    return union | Holds.ZEROS if is_padded or literal(node.results[0]) == 0 else union


def _of_product(linear: Holds, partial: Holds, kinds: Sequence[str], forwards: bool) -> Holds:
    if "even" in kinds and not forwards:
        linear &= Holds.ZEROS
    if "root" in kinds or "steep" in kinds or ("pole" in kinds and linear & Holds.ZEROS):
        linear |= Holds.INFINITIES
    if "level" in kinds:
        linear |= Holds.LEVELLED
    return linear | partial if "nested" in kinds else linear


def _expanded(graph: Graph, known: Known) -> Graph:
    builder, values = Builder(), {value: value for value in graph.inputs}
    for node in graph.nodes:
        builder.location, operands = node.location, [values[x] for x in node.operands]
        if node.op is seed:
            results: Sequence[Value] = operands
        elif node.op in (chain, chain_matmul):
            expand = _product if node.op is chain else _matrix_product
            holds = [known[x] for x in node.operands[:2]]
            results = staged_into(builder, functools.partial(expand, holds, node.attrs), operands)
        else:
            regions = {
                k: _expanded(v, known) for k, v in node.attrs.items() if isinstance(v, Graph)
            }
            results = builder.emit_all(node.op, operands, {**node.attrs, **regions})
        values.update(zip(node.results, results, strict=True))
    return graph.replace(nodes=builder.nodes, outputs=[values[x] for x in graph.outputs])


def _product(holds: Sequence[Holds], attrs: Attrs, *operands: Array) -> list[Array]:
    linear, partial = holds
    # Where the first derivative dropped an entry, the second may meet anything.
    is_dropped = "nested" in attrs["kinds"] and partial & Holds.ZEROS
    has_infinities = bool(linear & Holds.INFINITIES or is_dropped)
    has_zeros = bool(linear & Holds.ZEROS)
    return [guarded_product(*operands, **attrs, has_zeros=has_zeros, has_infinities=has_infinities)]


def _matrix_product(holds: Sequence[Holds], attrs: Attrs, *factors: Array) -> list[Array]:
    wins = [
        may_win and bool(own & Holds.DROPPED or other & Holds.INFINITIES)
        for may_win, own, other in zip(attrs["wins"], holds, holds[::-1], strict=True)
    ]
    return [guarded_matmul(*factors, **{**attrs, "wins": wins})]
