"""Prove that a gradient is there on every path, though it has come through branches and loops."""

from collections.abc import Sequence

from nbtrace.control.repeat import LOOPS
from nbtrace.control.scan import scan
from nbtrace.core.primitive import Array, innermost
from nbtrace.ir import Graph, Node, Value, dims, literal
from nbtrace.ops.elementwise import add, bitwise_and, invert
from nbtrace.ops.reductions import broadcast, sum_


def is_surely_true(flag: Array) -> bool:
    """Of a staged bool that reverse mode has made of `and`, `or` and the conditions of branches."""
    value = innermost(flag)
    return type(value) is Value and value in _sure_values(_history(value), set())


def _history(value: Value) -> list[Node]:
    """The nodes that lead to it through bools alone, in an order in which they can run."""
    order: dict[Node, None] = {}
    stack = [value.node] if value.node else []
    while stack:
        sources = (x.node for x in stack[-1].operands if x.type.dtype.kind == "b")
        if waiting := [node for node in sources if node and node not in order]:
            stack += waiting
        else:
            order[stack.pop()] = None
    return [*order]


def _sure_values(nodes: Sequence[Node], sure: set[Value]) -> set[Value]:
    """Add the results that are true throughout, given that those in `sure` are."""
    for node in nodes:
        given = [x in sure for x in node.operands]
        if node.op in LOOPS:
            flags = _of_loop(node, given)
        elif node.regions:
            sides = [
                _outputs(graph, given[len(given) - len(graph.inputs) :]) for graph in node.regions
            ]
            flags = [*map(all, zip(*sides, strict=True))]
        elif node.op is add:
            flags = [any(given) or _are_both_sides(node.operands, sure)]
        elif node.op in (bitwise_and, broadcast, sum_):
            flags = [
                all(given) and all(dims.is_nonnegative(x.type.size - 1) for x in node.operands)
            ]
        else:
            flags = [x.type.dtype.kind == "b" and bool(literal(x)) for x in node.results]
        sure.update(x for x, flag in zip(node.results, flags, strict=True) if flag)
    return sure


def _outputs(graph: Graph, given: Sequence[bool]) -> list[bool]:
    sure = _sure_values(
        graph.nodes, {x for x, flag in zip(graph.inputs, given, strict=True) if flag}
    )
    return [x in sure for x in graph.outputs]


def _of_loop(node: Node, given: list[bool]) -> list[bool]:
    """A carry counts as true in every step if it starts so and stays so."""
    count = node.attrs["carries"]
    while True:
        outputs = _outputs(node.attrs["body"], given)
        stay = [a and b for a, b in zip(given[:count], outputs, strict=False)]
        if stay == given[:count]:
            runs = node.op is scan and dims.is_nonnegative(node.attrs["length"] - 1)
            return outputs if runs else [*stay, *[False] * (len(outputs) - count)]
        given[:count] = stay


def _are_both_sides(terms: Sequence[Value], sure: set[Value]) -> bool:
    """Whether one says that a condition holds somewhere, and the other that it does not."""

    def condition(x: Value) -> tuple[Value, bool]:
        holds = True
        while x.node and x.node.op in (sum_, broadcast, invert, bitwise_and):
            open_ones = [operand for operand in x.node.operands if operand not in sure]
            if len({*map(condition, open_ones)} if len(open_ones) > 1 else open_ones) != 1:
                break
            holds, x = holds != (x.node.op is invert), open_ones[0]
        return x, holds

    (one, holds), (other, other_holds) = map(condition, terms)
    return one is other and holds != other_holds
