"""Carries that a loop only adds to. Each step can then start from zero, and the rest is a sum."""

from collections.abc import Callable

from nbtrace.control.scan import scan
from nbtrace.core.primitive import Array, shape_of
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.ops import elementwise as ew
from nbtrace.ops.products import contract
from nbtrace.ops.reductions import broadcast, sum_
from nbtrace.ops.shapes import reshaped


def is_total(body: Graph, position: int) -> bool:
    """Whether a step gives the carry plus something else, on every path and in inner loops too."""
    totals, stopped = {body.inputs[position]}, set[Value]()
    for node in body.nodes:
        flags = [x in totals for x in node.operands]
        is_guard = node.op is ew.branch_where and flags[1] and is_stopped(*node.operands[1:])
        if not is_guard and not stopped.isdisjoint(node.operands):
            return False
        if not any(flags):
            continue
        if node.op is ew.stop_gradient:
            stopped.add(node.result)
        elif node.op is scan and sum(flags) == 1 and any(flags[: node.attrs["carries"]]):
            if not is_total(node.attrs["body"], flags.index(True)):
                return False
            totals.add(node.results[flags.index(True)])
        elif is_guard or _keeps_total(node, flags):
            totals.add(node.result)
        else:
            return False
    given = [at for at, x in enumerate(body.outputs) if x in totals or x in stopped]
    return given == [position] and body.outputs[position] in totals


def _keeps_total(node: Node, flags: list[bool]) -> bool:
    if node.op in (ew.where, ew.branch_where):
        return flags == [False, True, True]
    return (node.op is ew.add and sum(flags) == 1) or (node.op is ew.subtract and not flags[1])


def is_stopped(x: Value, other: Value) -> bool:
    """Whether `other` is `x` without its gradient."""
    return bool(other.node and other.node.op is ew.stop_gradient and other.node.operands[0] is x)


def sum_of_steps(old: Value, new: Value, each: Callable[[Value], Array]) -> Array:
    """What all steps add to a total. `each` gives a value for all steps, which started from zero.

    A sum of products becomes a matrix product, which the loops around it may make a large one.
    """
    node = new.node
    if node and node.op in (ew.add, ew.subtract) and old in node.operands and new.type.is_float:
        term = node.operands[node.operands[0] is old].node
        if term and term.op is ew.multiply and len(set(term.operands)) == 2:
            (left, first), (right, second) = (_factor(x, each) for x in term.operands)
            axes = [axis for axis, size in enumerate(new.type.shape) if size != 1]
            if {*first, *second}.issuperset(axes):
                total = reshaped(contract(left, first, right, second, axes), new.type.shape)
                return total if node.op is ew.add else ew.negative(total)
    return sum_(each(new), axes=(0,))


def _factor(x: Value, each: Callable[[Value], Array]) -> tuple[Array, list[object]]:
    """For all steps, without the axes along which it is only repeated; and its axes' labels."""
    rank = len(x.type.shape)
    (x,) = x.node.operands if x.node and x.node.op is broadcast else (x,)
    own = {axis: n for axis, n in enumerate(x.type.shape, rank - len(x.type.shape)) if n != 1}
    steps = each(x)
    return reshaped(steps, (shape_of(steps)[0], *own.values())), ["step", *own]
