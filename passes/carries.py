"""Decide where a loop keeps each carry, so that no step has to copy it."""

import enum
from collections import Counter
from typing import NamedTuple

from nbtrace.control.scan import scan
from nbtrace.ir import Graph, Node, Value
from nbtrace.ops.elementwise_base import Elementwise
from nbtrace.ops.fused import fused
from nbtrace.ops.indexing import is_in_place
from nbtrace.passes.ownership import continued, overwritten
from nbtrace.passes.target import Target


class Home(enum.Enum):
    REGISTERS = "it is tiny, and is copied back: with fixed addresses it can stay in registers"
    STACKED_BEFORE = "the loop stacks its old value, so a step writes the next row"
    STACKED_AFTER = "the loop stacks its new value, so a step reads the previous row"
    IN_PLACE = "steps only write to it, or read each element only to make its own successor"
    ALTERNATING = "steps alternate between two buffers, of which the last is the result"


class Carry(NamedTuple):
    """`stack` is the position of a body's output that repeats its old or its new value."""

    home: Home
    stack: int | None


def histories(body: Graph, carries: int) -> dict[int, int]:
    """For some carries, a stacked output that is the carry itself, and so needs no copy."""
    found: dict[int, int] = {}
    old, new = body.inputs[:carries], body.outputs[:carries]
    for position, output in enumerate(body.outputs[carries:], carries):
        owners = (i for side in (old, new) for i, value in enumerate(side) if value is output)
        if (carry := next(owners, None)) is not None and output not in body.outputs[
            carries:position
        ]:
            found.setdefault(carry, position)
    return found


def plan_carries(loop: Node, target: Target) -> list[Carry]:
    """The body must have been through `explicit_copies`."""
    body, count = loop.attrs["body"], loop.attrs["carries"]
    stacks = histories(body, count) if loop.op is scan else {}
    uses, plan = body.use_counts(), []
    for carry, (old, new) in enumerate(zip(body.inputs[:count], body.outputs, strict=False)):
        stack, size = stacks.get(carry), old.type.size
        if (carry, carry) in overwritten(loop):
            home = Home.IN_PLACE
        elif isinstance(size, int) and size <= target.small_carry:
            home = Home.REGISTERS
        elif stack is not None:
            home = Home.STACKED_BEFORE if body.outputs[stack] is old else Home.STACKED_AFTER
        else:
            home = Home.IN_PLACE if _overwrites(old, new, uses) else Home.ALTERNATING
        plan.append(Carry(home, stack))
    return plan


def _overwrites(old: Value, new: Value, uses: Counter[Value]) -> bool:
    """Whether the only use of `old` is an operand of the elementwise op that `new` starts as."""
    while new.node and (new.node.op is fused or is_in_place(new.node)) and (base := continued(new)):
        new = base
    node = new.node
    if node is None or uses[old] != 1 or old not in node.operands:
        return False
    if node.op is not fused:
        return isinstance(node.op, Elementwise)
    body = node.attrs["body"]
    inner = body.inputs[node.operands.index(old)], body.outputs[node.results.index(new)]
    return _overwrites(*inner, body.use_counts())
