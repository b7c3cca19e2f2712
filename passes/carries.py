"""Decide where a loop keeps each carry, so that no step has to copy it."""

import enum
from typing import NamedTuple

from nbtrace.control.scan import scan
from nbtrace.ir import Graph, Node, Value
from nbtrace.ops.elementwise_base import Elementwise
from nbtrace.ops.fused import fused, on_demand
from nbtrace.ops.indexing import is_in_place
from nbtrace.passes.ownership import Lifetimes, continued, overwritten
from nbtrace.passes.statements import source_of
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
    lifetimes, plan = Lifetimes(body), []
    for carry, (old, new) in enumerate(zip(body.inputs[:count], body.outputs, strict=False)):
        stack, size = stacks.get(carry), old.type.size
        if (carry, carry) in overwritten(loop):
            home = Home.IN_PLACE
        elif isinstance(size, int) and size <= target.small_carry:
            home = Home.REGISTERS
        elif stack is not None:
            home = Home.STACKED_BEFORE if body.outputs[stack] is old else Home.STACKED_AFTER
        else:
            # A given array has to be copied first, which pays only for a running total.
            reads, is_own = _last_reads(old, new, lifetimes), loop.operands[carry].node is not None
            home = Home.IN_PLACE if reads == 1 or (reads and is_own) else Home.ALTERNATING
        plan.append(Carry(home, stack))
    return plan


def _last_reads(old: Value, new: Value, lifetimes: Lifetimes) -> int:
    """How often the op that `new` starts as reads `old`, if it can write over that. Otherwise 0."""
    while new.node and (new.node.op is fused or is_in_place(new.node)) and (base := continued(new)):
        new = base
    node = new.node
    if node is None or not lifetimes.is_spent(old, node):
        return 0
    if [x for x in node.operands if source_of(x) is old] != [old]:
        return 0
    if node.op is not fused:
        return int(isinstance(node.op, Elementwise))
    body = node.attrs["body"]
    inner = body.inputs[node.operands.index(old)], body.outputs[node.results.index(new)]
    return body.use_counts()[inner[0]] if _is_read_on_the_way(*inner, body) else 0


def _is_read_on_the_way(old: Value, new: Value, kernel: Graph) -> bool:
    """Whether `old` is only read on the way to the same element of `new`, and so before that."""
    needed = {new}
    for node in reversed(kernel.nodes):
        if isinstance(node.op, Elementwise) and node.result in needed:
            needed.update(node.operands)
    on_demand_reads = {node.operands[0] for node in kernel.nodes if node.op is on_demand}
    readers = [node for node in kernel.nodes if old in node.operands]
    return all(
        isinstance(x.op, Elementwise) and x.result in needed and x.result not in on_demand_reads
        for x in readers
    )
