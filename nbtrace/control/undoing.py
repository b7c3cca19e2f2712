"""Let a backward loop find what a step has read in the array itself, and not in a saved copy.

    for j in range(n):
        a[j:, j] -= a[j:, :j] @ a[j, :j]

A part that no later write touches is still there when the loop ends, as both of those blocks are,
and the new column too. Otherwise the loop may save what it overwrites, where that is far less than
what it reads. The backward loop then starts from the last `a`, and puts each old column back.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nbtrace.autodiff.partition import Split
from nbtrace.control.stacks import row_elements
from nbtrace.core.primitive import Array
from nbtrace.ir import bounds, dims
from nbtrace.ir.dims import Dim, Expr, Shape, Variable
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.ir.sizes import binders
from nbtrace.ops.nested_parts import Part, are_disjoint, part_of, ranges, under_reshapes
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import slice_, update

# Either is done only if that saves this many times less.
CLEARLY = 1.5

# Most often a loop around this one can undo its writes, and so need not save its last values.
CHANCE_OF_SAVING = 1 / 8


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
        return _bytes([node.result for node in self.overwritten()])


class Steps(NamedTuple):
    """A loop, by the joint graph of one step. The inputs that are `given` cost nothing to keep.

    `rising` is its index, if that counts upwards.
    """

    graph: Graph
    carries: int
    given: Sequence[Value]
    length: Dim
    rising: Expr | None


class Place(NamedTuple):
    """Where a value of a step still is when the loop ends: in a part of the carry at a position."""

    position: int
    part: Part

    def read(self, last: Array, shape: Shape) -> Array:
        return reshaped(slice_(last, **self.part._asdict()), shape)


class Recovery(NamedTuple):
    """The split of a step, and the saved values that come from the carries' last values.

    Those are the versions that are `undone`, and the `lasting` parts.
    """

    step: Split
    undone: Sequence[History] = ()
    lasting: Mapping[Value, Place] = {}


def cheapest_recovery(loop: Steps, cut: Callable[..., Split], outer_saves: bool) -> Recovery:
    """`cut(free)` splits a step. If `outer_saves`, a loop around this one keeps last values."""
    graph, best = loop.graph, Recovery(cut())
    histories = [x for at in range(loop.carries) if (x := _history(graph, at))]

    def kept(step: Split) -> set[Value]:
        return {x.value for x in step.saved.values()}.difference(loop.given)

    def share(at: int) -> float:
        """The bytes that keeping a last value is likely to cost, for each step."""
        size = dims.estimate(graph.inputs[at].type.nbytes) * (outer_saves or CHANCE_OF_SAVING)
        return size / max(dims.estimate(loop.length), 1)

    least = _bytes(kept(best.step)) / CLEARLY
    if lasting := {x: place for own in histories for x, place in _lasting(loop, own)}:
        saved = kept(step := cut(free=lasting))
        used = {x: place for x, place in lasting.items() if x in saved}
        lasts = sum(map(share, {place.position for place in used.values()}))
        if (cost := _bytes(saved - {*used}) + lasts) < least:
            best, least = Recovery(step, lasting=used), cost
    if histories := [x for x in histories if _is_worth_undoing(graph, x, share(x.position))]:
        free = {x for history in histories for x in history.versions}
        saved = kept(step := cut(free=free))
        undone = [history for history in histories if not saved.isdisjoint(history.versions)]
        if _bytes(saved - free) + sum(x.cost() + share(x.position) for x in undone) < least:
            best = Recovery(step, undone)
    return best


def _history(body: Graph, position: int) -> History | None:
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
    history = None if binders(body.nodes) else _history(body, at)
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


def _lasting(loop: Steps, history: History) -> Iterator[tuple[Value, Place]]:
    """What a step reads from a carry or writes to it, and no later write changes."""
    if (index := loop.rising) is None:
        return
    later = {dims.variable(index): index + 1 + bounds.loop_index(loop.length - 1 - index)}
    ahead = [
        Part(*(tuple(dims.substitute(x, later) for x in entries) for entries in part))
        for own in history.writes
        for part in own
    ]
    for node in (x for x in loop.graph.nodes if x.op in (slice_, update)):
        version, value = node.operands[0], node.result
        if node.op is update:
            version, value = node.result, under_reshapes(node.operands[1])
        # One element is as quickly saved.
        if version in history.versions and value.node and value.type.size != 1:
            rest = history.writes[history.versions.index(version) :]
            writes = [*(part for own in rest for part in own), *ahead]
            if all(are_disjoint(part_of(node), part) for part in writes):
                yield value, Place(history.position, part_of(node))


def _is_worth_undoing(body: Graph, history: History, last: float) -> bool:
    """Whether a step reads much more than it writes. Any op but a slice may read all."""
    own = [n for n in body.nodes if not {*n.operands}.isdisjoint(history.versions)]
    reads = [n.result for n in own if n.op is slice_]
    reads += history.versions[:1] * any(n.op not in (slice_, update) for n in own)
    return CLEARLY * (last + history.cost()) < _bytes(reads)


def _bytes(values: Iterable[Value]) -> int:
    return sum(row_elements(x.type.shape) * x.type.dtype.itemsize for x in values)
