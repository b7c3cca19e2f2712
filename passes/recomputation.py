"""Choose what a kernel computes again, in place of reading it from an earlier kernel.

It is a minimum cut. Reading a value costs its bytes, and more if it would be stored for this alone.
Computing it costs its arithmetic, and then its own operands must be had in one way or the other.

A value that is read row by row is computed once, by a statement that joins the kernel's loop. One
that is read out of step, as a stencil's neighbours are, is computed on demand, for each read.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtrace.autodiff.min_cut import min_vertex_cut
from nbtrace.ir import Node, Value, dims
from nbtrace.ir.loops import PARALLEL, SEQUENTIAL
from nbtrace.ops.indexing import is_in_place
from nbtrace.passes.grouping import Item, node_of, stored_reads
from nbtrace.passes.ownership import overwritten
from nbtrace.passes.statements import Loop, Statement, is_stored, runs_alone
from nbtrace.passes.target import Target

# The most ops that one kernel repeats, and the most copies of them that it computes on demand.
MOST_RECOMPUTED = 48
MOST_COPIES = 96

# For each byte, in the units of `loops.COSTS`: to read it from the last cache, and to write it.
READ_COST, WRITE_COST = 5, 8

# So many times as much if it is in main memory.
MAIN_MEMORY = 4

# Arithmetic costs so many times as much in a recurrence, which takes one element at a time.
WITHOUT_VECTORS = 4


class _Use(NamedTuple):
    """A statement in the kernel: the loop that it shares, unless it is computed on demand."""

    statement: Statement
    loop: Loop | None
    evaluations: int
    copies: int
    is_moved: bool = False  # nothing else reads its result, so it is computed here alone


class Recomputation:
    """Is asked about each group in turn, and remembers which values those before have stored."""

    def __init__(self, items: Sequence[Item], stored: set[Value], target: Target) -> None:
        self._stored, self._target = set(stored), target
        self._statements = {item.result: item for item in items if isinstance(item, Statement)}
        self._positions = {value: position for position, value in enumerate(self._statements)}
        self._readers = Counter([*stored, *(x for item in items for x in stored_reads(item))])
        nodes = map(node_of, items)
        self._overwritten = {node.operands[i] for node in nodes for i, _ in overwritten(node)}
        for node in (item for item in items if isinstance(item, Node)):
            self._stored.update(node.results, stored_reads(node))

    def choose(self, members: Sequence[Item]) -> dict[Node, bool]:
        """Earlier nodes for a group to repeat, and for each whether it does so on demand."""
        own = {result for member in members for result in node_of(member).results}
        wanted = [v for member in members for v in _reads(member) if v not in own]
        uses = self._repeatable(members, own)
        if not uses:
            self._stored.update(wanted)
            return {}
        # A use is a vertex too: a source that must be cut unless its result is cut off otherwise.
        edges: list[tuple[Any, Value]] = [
            (start, value) for value, use in uses.items() for start in (use, *_reads(use.statement))
        ]
        values = [*wanted, *(start for start, _ in edges if isinstance(start, Value))]
        costs: dict[Any, int] = {value: self._reading(value) for value in values}
        costs |= {use: _computing(use) for use in uses.values()}
        cut = min_vertex_cut(costs, edges, [x for x in costs if x not in uses], wanted)
        self._stored.update(vertex for vertex in cut if isinstance(vertex, Value))
        return {use.statement.node: use.loop is None for use in cut if isinstance(use, _Use)}

    def _reading(self, value: Value) -> int:
        size = dims.estimate(value.type.nbytes)
        cost = size * (READ_COST + WRITE_COST * (value not in self._stored))
        return cost * (MAIN_MEMORY if size > self._target.memory_bytes else 1)

    def _repeatable(self, members: Sequence[Item], own: set[Value]) -> dict[Value, _Use]:
        """The nearest large values, each decided once all its readers are."""
        readers: dict[Value, list[_Use]] = defaultdict(list)
        pending: list[tuple[int, Value]] = []

        def add(use: _Use) -> None:
            for value in use.statement.reads:
                if value in self._statements and value not in own:
                    if value not in readers:
                        heapq.heappush(pending, (-self._positions[value], value))
                    readers[value].append(use)

        for member in members:
            if not isinstance(member, Statement) or runs_alone(member.node) or not member.loops:
                return {}
            shares = member.loops[0].kind != SEQUENTIAL
            is_scalar = all(loop.kind == SEQUENTIAL for loop in member.loops)
            evaluations = member.iterations * (WITHOUT_VECTORS if is_scalar else 1)
            add(_Use(member, member.loops[0] if shares else None, evaluations, 1, True))
        uses: dict[Value, _Use] = {}
        copies = 0
        while pending and len(uses) < MOST_RECOMPUTED:
            _, value = heapq.heappop(pending)
            use = self._use(self._statements[value], readers[value])
            if use and copies + use.copies <= MOST_COPIES:
                own_readers = [x for x in readers[value] if x.is_moved]
                use = use._replace(is_moved=len(own_readers) == self._readers[value])
                uses[value], copies = use, copies + use.copies
                add(use)
        return uses

    def _use(self, producer: Statement, readers: Sequence[_Use]) -> _Use | None:
        size = producer.iterations * producer.result.type.dtype.itemsize
        is_map = all(loop.kind == PARALLEL for loop in producer.loops)
        may_repeat = not producer.node.has_effect and not is_in_place(producer.node)
        may_repeat = may_repeat and self._overwritten.isdisjoint([producer.result, *producer.reads])
        if 4 * size <= self._target.cache_bytes or not is_map or not may_repeat:
            return None
        for loop in producer.candidates(0):
            if all(x.loop and x.statement.follows(x.loop, producer, loop) for x in readers):
                return _Use(producer, loop, producer.iterations, 1)
        if producer.fold or producer.result in producer.reads:
            return None
        counts = [(x, len(set(x.statement.reads[producer.result]))) for x in readers]
        evaluations = sum(reader.evaluations * count for reader, count in counts)
        return _Use(producer, None, evaluations, sum(x.copies * count for x, count in counts))


def _computing(use: _Use) -> int:
    statement = use.statement
    width = max(value.type.dtype.itemsize for value in (statement.result, *statement.reads))
    further = use.evaluations - statement.iterations * use.is_moved
    return max(max(statement.cost, 1) * further * width, 1)


def _reads(item: Item) -> list[Value]:
    return [value for value in stored_reads(item) if is_stored(value)]
