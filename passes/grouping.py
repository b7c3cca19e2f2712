"""Decide which statements share a loop.

Fusion asks this for the outermost loop, and lowering asks again inside each loop for the next one.
Groups merge greedily, the heaviest flow of data first, wherever both run over the same range, each
iteration reads only what the same iteration wrote, and no third group must run between them.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import pairwise

from nbtrace.ir import Node, Value, dims
from nbtrace.ir.dims import Dim
from nbtrace.ir.loops import SEQUENTIAL
from nbtrace.passes.statements import Statement, is_in_place, source_of
from nbtrace.passes.target import Target

Item = Statement | Node  # a node here is opaque


def node_of(item: Item) -> Node:
    return item.node if isinstance(item, Statement) else item


def stored_reads(item: Item) -> list[Value]:
    sources = map(source_of, node_of(item).operands)
    return list(dict.fromkeys(sources))


def is_leaf(item: Item, depth: int) -> bool:
    """Whether it is a statement with no loop left at this depth."""
    return isinstance(item, Statement) and len(item.loops) <= depth and not is_in_place(item.node)


class _Group:
    """Edges say whether every dependence between two groups allows them to share the loop."""

    def __init__(self, position: int, item: Item, depth: int) -> None:
        self.members, self.position = [position], position
        self.successors: dict[_Group, bool] = {}
        self.predecessors: dict[_Group, bool] = {}
        self.extent: Dim | None = None
        if isinstance(item, Statement) and len(item.loops) > depth and not is_in_place(item.node):
            loop = item.loops[depth]
            self.extent = None if loop.kind == SEQUENTIAL else loop.extent

    def precede(self, later: "_Group", fusible: bool) -> None:
        fusible = fusible and self.successors.get(later, True)
        self.successors[later] = later.predecessors[self] = fusible


def group(items: Sequence[Item], depth: int, target: Target) -> list[list[Item]]:
    """Groups in an order in which they can run. Consecutive leaves form a group too."""
    groups = [_Group(position, item, depth) for position, item in enumerate(items)]
    wishes = sorted(_connect(items, groups, depth), reverse=True)
    # A merge can remove the third group that stood in the way of another.
    while wishes:
        waiting = []
        for wish in wishes:
            first, second = sorted((groups[wish[1]], groups[wish[2]]), key=lambda g: g.position)
            fits = len(first.members) + len(second.members) <= target.most_fused
            if first is second or not fits or not first.successors.get(second, True):
                continue
            if merged := _merge(first, second):
                for member in merged[1].members:
                    groups[member] = merged[0]
            else:
                waiting.append(wish)
        wishes = waiting if len(waiting) < len(wishes) else []

    result: list[list[Item]] = []
    for members in _in_order(groups, [is_leaf(item, depth) for item in items]):
        chosen = [items[member] for member in members]
        joins = result and is_leaf(chosen[0], depth) and is_leaf(result[-1][0], depth)
        if joins and len(result[-1]) < target.most_fused:
            result[-1] += chosen
        else:
            result.append(chosen)
    return result


def _connect(
    items: Sequence[Item], groups: list[_Group], depth: int
) -> Iterator[tuple[int, int, int]]:
    """Add the dependences, and yield the pairs that gain from a merge, with the bytes at stake."""
    producers = {v: i for i, item in enumerate(items) for v in node_of(item).results}
    last_reader: dict[tuple[Value, int], int] = {}
    for position, (item, here) in enumerate(zip(items, groups, strict=True)):
        for value in stored_reads(item):
            weight = dims.estimate(value.type.nbytes)
            shares = isinstance(item, Statement) and here.extent is not None
            if (origin := producers.get(value)) is not None:
                fusible = shares and groups[origin].extent == here.extent
                fusible = fusible and item.follows(items[origin], depth)  # type: ignore
                groups[origin].precede(here, fusible)
                if fusible:
                    yield 2 * weight, position, origin  # saves a store and a load
            if shares and (axis := _axis_walked(item, value, depth)) is not None:  # type: ignore
                sibling = last_reader.get((value, axis))
                if sibling is not None and groups[sibling].extent == here.extent:
                    yield weight, position, sibling  # saves a load
                last_reader[value, axis] = position
    effects = (g for g, item in zip(groups, items, strict=True) if node_of(item).has_effect)
    for earlier, later in pairwise(effects):
        earlier.precede(later, fusible=False)


def _axis_walked(statement: Statement, value: Value, depth: int) -> int | None:
    """The axis of `value` that the statement's loop at this depth moves along."""
    variable = dims.variable(statement.loops[depth].symbol)
    entries = (entry for index in statement.reads.get(value, ()) for entry in enumerate(index))
    return next((axis for axis, entry in entries if variable in dims.symbols(entry)), None)


def _between(start: _Group, end: _Group, forwards: bool) -> list[_Group] | None:
    """The groups between the two that `start` leads to, or None if one of them leads to `end`."""
    low, high = sorted((start.position, end.position))
    seen: set[_Group] = set()
    stack = [start]
    while stack:
        current = stack.pop()
        for other in current.successors if forwards else current.predecessors:
            if other is end and current is not start:
                return None
            if low < other.position < high and other not in seen:
                seen.add(other)
                stack.append(other)
    return sorted(seen, key=lambda g: g.position)


def _merge(first: _Group, second: _Group) -> tuple[_Group, _Group] | None:
    """Merge, unless that makes a cycle. Returns the group that stays and the one it took in."""
    after = _between(first, second, forwards=True)
    if after is None:
        return None
    # Keep the positions a topological order, which is what bounds these searches.
    before = _between(second, first, forwards=False) or []
    positions = sorted(g.position for g in (first, second, *before, *after))
    kept, gone = (first, second) if len(first.members) >= len(second.members) else (second, first)
    for moved, position in zip([*before, kept, gone, *after], positions, strict=True):
        moved.position = position
    kept.members += gone.members
    for later, fusible in gone.successors.items():
        del later.predecessors[gone]
        if later is not kept:
            kept.precede(later, fusible)
    for earlier, fusible in gone.predecessors.items():
        del earlier.successors[gone]
        if earlier is not kept:
            earlier.precede(kept, fusible)
    return kept, gone


def _in_order(groups: list[_Group], leaves: list[bool]) -> Iterator[list[int]]:
    """Program order as far as dependences allow, but leaves as early as they can run."""
    waiting = {g: len(g.predecessors) for g in groups}

    def priority(g: _Group) -> tuple[bool, int]:
        return not leaves[g.members[0]], min(g.members)

    ready = sorted(priority(g) for g, count in waiting.items() if not count)
    while ready:
        current = groups[heapq.heappop(ready)[1]]
        yield sorted(current.members)
        for later in current.successors:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, priority(later))
