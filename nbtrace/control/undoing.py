"""Let a backward loop find what a step has read in the array itself, and not in a saved copy.

    for j in range(n):
        a[j:, j] -= a[j:, :j] @ a[j, :j]

A part that no later write touches is still there when the loop ends, as both of those blocks are.
Otherwise the loop may save what it overwrites, where that is far less than what it reads. The
backward loop then starts from the last `a`, and puts each old column back.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbtrace.core.primitive import Array
from nbtrace.ir import bounds, dims
from nbtrace.ir.dims import Dim, Expr, Variable
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.ir.sizes import binders
from nbtrace.ops.nested_parts import Part, are_disjoint, part_of, ranges
from nbtrace.ops.slicing import slice_, update

# Either is done only if that saves this many times less.
CLEARLY = 2


class History(NamedTuple):
    """The versions of a carry within a step, the first first.

    An update or an inner loop makes each of the one before, and changes no more than its `writes`.
    """

    position: int
    versions: list[Value]
    writes: list[list[Part]]

    def overwritten(self) -> list[Node]:
        """New nodes that read what each write replaces."""
        steps = zip(self.versions, self.versions[1:], self.writes, strict=False)
        return [
            Node(slice_, [old], part._asdict(), new.node.location if new.node else None)
            for old, new, parts in steps
            for part in parts
        ]

    def undone(self, last: Array, logged: Iterator[Array]) -> list[Array]:
        """The versions, from the last one and what `overwritten` has read."""
        found, logs = [last], [[(part, next(logged)) for part in own] for own in self.writes]
        for own in logs[::-1]:
            for (starts, steps, _), old in own:
                last = update(last, old, starts=starts, steps=steps)
            found.append(last)
        return found[::-1]

    def cost(self) -> int:
        """Of the log, in bytes for each step."""
        return bytes_of([node.result for node in self.overwritten()])


def history_of(body: Graph, position: int) -> History | None:
    """None unless a step changes the carry, and only in parts that are known before it does."""
    versions, writes = [body.outputs[position]], list[list[Part]]()
    while node := versions[-1].node:
        at = node.results.index(versions[-1])
        if not (parts := [part_of(node)] if node.op is update else _written_by_loop(node, at)):
            return None
        versions.append(node.operands[at])
        writes.append(parts)
    is_chain = versions[-1] is body.inputs[position] and writes
    return History(position, versions[::-1], writes[::-1]) if is_chain else None


def _written_by_loop(node: Node, at: int) -> list[Part]:
    """Boxes that hold all that a counted loop writes to a carry. None at all if that is unknown."""
    if node.op.name != "scan" or at >= node.attrs["carries"] or "index" not in node.attrs:
        return []
    body, index = node.attrs["body"], dims.variable(node.attrs["index"])
    history = None if binders(body.nodes) else history_of(body, at)
    boxes = [_box(part, index) for own in (history.writes if history else ()) for part in own]
    whole = node.results[at].type.shape
    # With no step, nothing has checked that they lie within the array.
    edges = (x for box in boxes for x in zip(box.starts, box.shape, whole, strict=True))
    margins = (x for start, count, size in edges for x in (start, count, size - start - count))
    is_within = all(dims.is_nonnegative(bounds.lowest(x)) for x in margins)
    return [*dict.fromkeys(boxes)] if is_within else []


def _box(part: Part, index: Variable) -> Part:
    over_steps = bounds.only(index)
    ends = [(bounds.lowest(a, over_steps), bounds.highest(b, over_steps)) for a, b in ranges(part)]
    return Part(tuple(a for a, _ in ends), (1,) * len(ends), tuple(b - a + 1 for a, b in ends))


def lasting_reads(body: Graph, history: History, index: Expr, length: Dim) -> Iterator[Value]:
    """The slices of a carry that stay as they are until a loop which counts upwards ends."""
    later = {dims.variable(index): index + 1 + bounds.loop_index(length - 1 - index)}
    ahead = [
        Part(*(tuple(dims.substitute(x, later) for x in entries) for entries in part))
        for own in history.writes
        for part in own
    ]
    for node in body.nodes:
        if node.op is slice_ and node.operands[0] in history.versions:
            rest = history.writes[history.versions.index(node.operands[0]) :]
            writes = [*(part for own in rest for part in own), *ahead]
            if all(are_disjoint(part_of(node), part) for part in writes):
                yield node.result


def is_worth_undoing(body: Graph, history: History, last: float) -> bool:
    """Whether a step reads much more than it writes. Any op but a slice may read all."""
    own = [n for n in body.nodes if not {*n.operands}.isdisjoint(history.versions)]
    reads = [n.result for n in own if n.op is slice_]
    reads += history.versions[:1] * any(n.op not in (slice_, update) for n in own)
    return CLEARLY * (last + history.cost()) < bytes_of(reads)


def bytes_of(values: Sequence[Value]) -> int:
    """As rows of stacks, which are as wide as their widest."""
    return sum(math.prod(map(_widest, x.type.shape)) * x.type.dtype.itemsize for x in values)


def _widest(size: Dim) -> int:
    return dims.estimate(bounds.highest(size))
