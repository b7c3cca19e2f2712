"""Decide which statements share a loop, and along which of their axes it runs.

Fusion asks this for the outermost loop, and lowering asks again inside each loop for the next one.
Groups merge greedily, the heaviest flow of data first, wherever both can run over the same range,
each iteration reads only what the same iteration wrote, and no third group must run between them.
A group keeps every choice of axis open until a merge rules it out. So a sum over rows and what
uses it end up in a loop over the columns.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from nbtrace.ir import Node, Value, dims
from nbtrace.ir.dims import Dim
from nbtrace.ops.indexing import is_in_place
from nbtrace.ops.slicing import pad, pad_place
from nbtrace.passes.overlap import direction
from nbtrace.passes.ownership import overwritten
from nbtrace.passes.statements import WORTH_SHARING, Loop, Statement, runs_alone, source_of

Item = Statement | Node  # a node here is opaque

# For each member of a group, by its position, the loop that the group would share.
_Choice = dict[int, Loop]

# A producer and its reader, or a reader and what overwrites its operand. None stands for a
# dependence that no shared loop can honour.
_Link = tuple[int, int] | None

# A group gives up its best axis only for a flow of data that is at most this many times smaller.
MUCH_SMALLER = 8

# Threads need an outer loop of some length.
FEWEST_TO_SHARE = 8


def node_of(item: Item) -> Node:
    return item.node if isinstance(item, Statement) else item


def stored_reads(item: Item) -> list[Value]:
    sources = map(source_of, node_of(item).operands)
    reads = item.reads if isinstance(item, Statement) else ()
    # A recurrence reads its own result.
    return [v for v in dict.fromkeys([*sources, *reads]) if v.node is not node_of(item)]


def is_leaf(item: Item, depth: int) -> bool:
    """Whether it is a statement with no loop left at this depth."""
    return isinstance(item, Statement) and len(item.loops) <= depth and not is_in_place(item.node)


class _Wish(NamedTuple):
    """Two statements that read or write `value`, and the bytes that a shared loop would save."""

    weight: int
    later: int
    earlier: int
    value: Value


class _Group:
    def __init__(self, position: int, item: Item, depth: int) -> None:
        self.members, self.position = [position], position
        self.successors: dict[_Group, list[_Link]] = {}
        self.predecessors: dict[_Group, list[_Link]] = {}
        self.choices: list[_Choice] = []
        self.iterations, self.has_write = 0, is_in_place(node_of(item))
        if isinstance(item, Statement) and not runs_alone(item.node):
            self.choices = [{position: loop} for loop in item.candidates(depth)]
            self.iterations = item.iterations

    def precede(self, later: "_Group", links: list[_Link]) -> None:
        later.predecessors[self] = self.successors.setdefault(later, [])
        self.successors[later] += links


def group(
    items: Sequence[Item], depth: int, most: int, orders: Iterable[tuple[Node, Node]] = ()
) -> list[list[Item]]:
    """Groups of at most `most`, in an order in which they can run. Consecutive leaves form one too.

    Each statement's shared loop is put at this depth of its loops. `orders` are further pairs of
    nodes that must run one after the other.
    """
    groups = [_Group(position, item, depth) for position, item in enumerate(items)]
    wishes = sorted(_connect(items, groups), key=lambda wish: wish[:3], reverse=True)
    # A write that cannot share a loop with all of its formula must not take a part of it.
    held_apart = {at for at, own in enumerate(groups) if _is_held_apart(own, items, depth)}
    wishes.sort(key=lambda wish: wish.later in held_apart)
    by_node = {node_of(item): own for item, own in zip(items, groups, strict=True)}
    for earlier, later in orders:
        by_node[earlier].precede(by_node[later], [None])
    flows = _flows(groups)
    # A merge can remove the third group that stood in the way of another.
    while wishes:
        waiting = []
        for wish in wishes:
            pair = groups[wish.earlier], groups[wish.later]
            first, second = sorted(pair, key=lambda g: g.position)
            if first is second or len(first.members) + len(second.members) > most:
                continue
            choices = list(_joint_choices(first, second, wish, items, depth))
            flow = min(flows[wish.earlier], flows[wish.later])
            if not choices or any(_would_lose(g, choices, flow) for g in pair):
                continue
            if merged := _merge(first, second):
                merged[0].choices = choices
                for member in merged[1].members:
                    groups[member] = merged[0]
            else:
                waiting.append(wish)
        wishes = waiting if len(waiting) < len(wishes) else []

    result: list[list[Item]] = []
    statements: Any = items
    for current in _in_order(groups, [is_leaf(item, depth) for item in items]):
        best = min(current.choices, key=lambda c: _drawback(c, statements, depth), default={})
        for member, loop in best.items():
            statements[member].put(loop, depth)
        chosen = [items[member] for member in sorted(current.members)]
        joins = result and is_leaf(chosen[0], depth) and is_leaf(result[-1][0], depth)
        if joins and len(result[-1]) < most:
            result[-1] += chosen
        else:
            result.append(chosen)
    return result


def _connect(items: Sequence[Item], groups: list[_Group]) -> Iterator[_Wish]:
    """Add the dependences, and yield the pairs that gain from a merge."""
    producers = {v: i for i, item in enumerate(items) for v in node_of(item).results}
    last_reader: dict[tuple[Value, int | None, Dim], int] = {}
    readers: dict[Value, list[int]] = defaultdict(list)
    last_pad: dict[Any, int] = {}
    item: Any
    for position, (item, here) in enumerate(zip(items, groups, strict=True)):
        written = [node_of(item).operands[operand] for operand, _ in overwritten(node_of(item))]
        for reader in (reader for value in written for reader in readers[value]):
            groups[reader].precede(here, [(reader, position)])
        for value in stored_reads(item):
            readers[value].append(position)
            weight = dims.estimate(value.type.nbytes)
            if (origin := producers.get(value)) is not None:
                # All of an array must be there before a write to a part of it, and after one.
                is_whole = value in written or is_in_place(node_of(items[origin]))
                groups[origin].precede(here, [None if is_whole else (origin, position)])
                if here.choices and groups[origin].choices and not is_whole:
                    yield _Wish(2 * weight, position, origin, value)  # saves a store and a load
            own = (choice[position] for choice in here.choices)
            walks = {(value, item.axis_walked(loop, value), loop.extent) for loop in own}
            walks = {walk for walk in walks if walk[1] is not None}
            for sibling in {last_reader.get(walk, position) for walk in walks} - {position}:
                yield _Wish(weight, position, sibling, value)  # saves a load
            last_reader.update(dict.fromkeys(walks, position))
        if here.choices and item.node.op is pad and item.result.type.is_float:
            place = pad_place(item.node)
            if (other := last_pad.get(place)) is not None:  # as for two fields on one grid
                yield _Wish(1, position, other, node_of(items[other]).result)  # saves the edges
            last_pad[place] = position
    effects = [
        (g, node_of(items[g.position])) for g in groups if node_of(items[g.position]).has_effect
    ]
    for (earlier, a), (later, b) in pairwise(effects):
        # Of two checks that raise the same kind of error, either may be the one that does.
        is_alike = a.attrs.get("error", a.op) is b.attrs.get("error", b.op)
        earlier.precede(later, [] if is_alike else [None])


def _is_held_apart(write: _Group, items: Any, depth: int) -> bool:
    """Whether it is a write that some reader of the old values cannot share its first loop with."""
    if not write.has_write or not write.choices:
        return False
    ((position, loop),) = write.choices[0].items()
    shared = {items[position]: loop}
    for earlier in write.predecessors:
        alike = (
            x for choice in earlier.choices for x in choice.values() if x.extent == loop.extent
        )
        if its_loop := next(alike, None):
            shared[items[earlier.position]] = its_loop
    return direction(shared, depth) is None


def _flows(groups: list[_Group]) -> list[int]:
    """The iterations that each statement stands between: a mean may link two large sweeps."""
    before, after = ({g: g.iterations for g in groups} for _ in range(2))
    for g in groups:
        before[g] = max([before[g], *(before[p] for p in g.predecessors)]) if g.choices else 0
    for g in reversed(groups):
        after[g] = max([after[g], *(after[s] for s in g.successors)]) if g.choices else 0
    return [min(before[g], after[g]) for g in groups]


def _joint_choices(
    first: _Group, second: _Group, wish: _Wish, items: Any, depth: int
) -> Iterator[_Choice]:
    links, has_write = first.successors.get(second, []), first.has_write or second.has_write

    def fits(choice: _Choice) -> bool:
        pair = wish.earlier, wish.later
        if choice[wish.earlier].extent != choice[wish.later].extent:
            return False
        if items[wish.earlier].result is not wish.value:
            a, b = (items[i].axis_walked(choice[i], wish.value) for i in pair)
            if a is None or a != b:
                return False
        if not all(link and honours(choice, *link) for link in links):
            return False
        shared = {items[i]: loop for i, loop in choice.items()} if has_write else {}
        return direction(shared, depth) is not None

    def honours(choice: _Choice, earlier: int, later: int) -> bool:
        return items[later].follows(choice[later], items[earlier], choice[earlier])

    for own in first.choices:
        if joint := next(filter(fits, (own | other for other in second.choices)), None):
            yield joint


def _would_lose(g: _Group, choices: list[_Choice], flow: int) -> bool:
    """Whether a large group would give up its first choice for the sake of little."""
    member = g.members[0]
    keeps_it = any(choice[member] is g.choices[0][member] for choice in choices)
    return not keeps_it and flow * MUCH_SMALLER < g.iterations


def _drawback(choice: _Choice, statements: Any, depth: int) -> tuple[bool, int]:
    """Threads need iterations to share. Beyond that, the order of memory is best."""
    loop = next(iter(choice.values()))
    is_few = dims.estimate(loop.extent) < FEWEST_TO_SHARE
    is_few = is_few and any(statements[i].iterations >= WORTH_SHARING for i in choice)
    ranks = (statements[i].loops.index(x) * statements[i].iterations for i, x in choice.items())
    return depth == 0 and is_few, sum(ranks)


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
    kept.iterations = max(kept.iterations, gone.iterations)
    kept.has_write |= gone.has_write
    for later, links in gone.successors.items():
        del later.predecessors[gone]
        if later is not kept:
            kept.precede(later, links)
    for earlier, links in gone.predecessors.items():
        del earlier.successors[gone]
        if earlier is not kept:
            earlier.precede(kept, links)
    return kept, gone


def _in_order(groups: list[_Group], leaves: list[bool]) -> Iterator[_Group]:
    """Program order as far as dependences allow, but leaves as early as they can run."""
    waiting = {g: len(g.predecessors) for g in groups}

    def priority(g: _Group) -> tuple[bool, int]:
        return not leaves[g.members[0]], min(g.members)

    ready = sorted(priority(g) for g, count in waiting.items() if not count)
    while ready:
        current = groups[heapq.heappop(ready)[1]]
        yield current
        for later in current.successors:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, priority(later))
