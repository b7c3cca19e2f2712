"""Run both sides of a short branch, and select. That leaves straight code, which can be vectorised.

    if x[t] < 0:              →       h[t] = np.where(x[t] < 0, h[t] + y, h[t])
        h[t] += y

A side that is not taken changes nothing and raises nothing, and its gradient is dropped where its
values come in, even if it is NaN.
"""

import math
from collections.abc import Sequence

from nbtrace.core.errors import attributed_to
from nbtrace.core.primitive import Array, bind, primitive_of, shape_of, type_of
from nbtrace.core.staging import staged_into
from nbtrace.ir import dims
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.ir.rewriting import Builder, rewrite
from nbtrace.ops.effects import check
from nbtrace.ops.elementwise import bitwise_or, branch_where, invert, stop_gradient
from nbtrace.ops.elementwise_base import Elementwise
from nbtrace.ops.reductions import broadcast_to
from nbtrace.ops.slicing import slice_, update

# The most elements of a value of a short side, and the most work for each, in units of an addition.
FEW_ELEMENTS, WORK_PER_ELEMENT = 8, 25
COSTLY = 30


def selected(condition: Array, if_true: Array, if_false: Array) -> Array:
    return branch_where(broadcast_to(condition, shape_of(if_true)), if_true, if_false)


def guarded(condition: Array, x: Array) -> Array:
    """The same values, with no gradient unless the condition holds."""
    return selected(condition, x, stop_gradient(x)) if type_of(x).is_inexact else x


def _is_small(value: Value, few: int) -> bool:
    return dims.estimate(value.type.size) <= few


def _written(graph: Graph, output: Value) -> int | None:
    """The position of the input that a large output is, after some small updates."""
    while output.node and output.node.op is update:
        output = output.node.operands[0]
    return None if output.node else graph.inputs.index(output)


def _work(node: Node, few: int) -> float:
    small = node.operands[1:] if node.op is update else node.results
    read = node.operands[node.op in (slice_, update) :]
    is_safe = primitive_of(node.op).lowering and (node.op is check or not node.has_effect)
    if not is_safe or not all(_is_small(x, few) for x in (*small, *read)):
        return math.inf
    is_costly = isinstance(node.op, Elementwise) and not node.op.is_cheap
    return dims.estimate(small[0].type.size) * (COSTLY if is_costly else 1)


def is_short(then: Graph, otherwise: Graph, few: int = FEW_ELEMENTS) -> bool:
    """The graphs have the same inputs, and no dead nodes. A small value has `few` elements."""
    sides = then, otherwise
    if any(sum(_work(x, few) for x in side.nodes) > WORK_PER_ELEMENT * few for side in sides):
        return False
    first, second = (
        [_written(side, x) for x in side.outputs if not _is_small(x, few)] for side in sides
    )
    return first == second and None not in first and len(set(first)) == len(first)


def with_short_branches(graph: Graph, few: int) -> Graph:
    """With selections for the branches that are short by a laxer measure."""

    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        if node.op.name != "cond":
            return None
        sides = node.attrs["then"], node.attrs["otherwise"]

        def both(choice: Array, *operands: Array) -> list[Array]:
            return predicated(choice, operands, *sides, few)

        return staged_into(builder, both, node.operands) if is_short(*sides, few) else None

    return rewrite(graph, rule)


def predicated(
    choice: Array, operands: Sequence[Array], then: Graph, otherwise: Graph, few: int = FEW_ELEMENTS
) -> list[Array]:
    """The results of the `cond`."""
    operands, first = list(operands), _under(choice, then, operands, few)
    for output, value in zip(then.outputs, first, strict=True):
        if not _is_small(output, few):  # where the other side runs, this one has written nothing
            operands[_written(then, output) or 0] = value
    second = _under(invert(choice), otherwise, operands, few)
    triples = zip(then.outputs, first, second, strict=True)
    return [selected(choice, x, y) if _is_small(output, few) else y for output, x, y in triples]


def _under(is_taken: Array, graph: Graph, operands: Sequence[Array], few: int) -> list[Array]:
    values = dict(zip(graph.inputs, operands, strict=True))
    for value in {x: None for node in graph.nodes for x in node.operands if x.node is None}:
        values[value] = guarded(is_taken, values[value]) if _is_small(value, few) else values[value]
    for node in graph.nodes:
        given = [values[operand] for operand in node.operands]
        with attributed_to(node.location):
            if node.op is check:
                given = [bitwise_or(given[0], broadcast_to(invert(is_taken), shape_of(given[0])))]
            elif node.op is update and not _is_small(node.result, few):
                old = slice_(given[0], **node.attrs, shape=shape_of(given[1]))
                given[1] = selected(is_taken, given[1], old)
            (result,) = bind(primitive_of(node.op), given, node.attrs)
            enters = node.op is slice_ and not _is_small(node.operands[0], few)
            values[node.result] = guarded(is_taken, result) if enters else result
    return [values[output] for output in graph.outputs]
