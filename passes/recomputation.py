"""Choose what a kernel computes again, in place of reading it from an earlier kernel.

It is a minimum cut. Reading a value costs its bytes, and more if it would be stored for this alone.
Computing it costs its arithmetic, and then its own operands must be had in one way or the other.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from nbtrace.autodiff.min_cut import min_vertex_cut
from nbtrace.ir import Node, Value, dims
from nbtrace.ir.loops import PARALLEL, SEQUENTIAL
from nbtrace.passes.grouping import Item, node_of, stored_reads
from nbtrace.passes.statements import Loop, Statement, is_in_place, is_stored
from nbtrace.passes.target import Target

# The most ops that one kernel repeats.
MOST_RECOMPUTED = 48

# For each byte, in the units of `loops.COSTS`: to read it from the last cache, and to write it.
READ_COST, WRITE_COST = 5, 8

# So many times as much if it is in main memory.
MAIN_MEMORY = 4


def recomputed(
    members: Sequence[Item],
    statements: Mapping[Value, Statement],
    stored: set[Value],
    target: Target,
) -> list[Node]:
    """Earlier nodes for a group to repeat. What it then reads is added to `stored`."""
    own = {result for member in members for result in node_of(member).results}
    wanted = [v for member in members for v in _reads(member) if v not in own]
    repeatable = _repeatable(members, own, statements, target)
    if not repeatable:
        stored.update(wanted)
        return []

    def reading(value: Value) -> int:
        size = dims.estimate(value.type.nbytes)
        cost = size * (READ_COST + WRITE_COST * (value not in stored))
        return cost * (MAIN_MEMORY if size > target.memory_bytes else 1)

    # A statement is a vertex too: a source that must be cut unless its result is cut off otherwise.
    edges: list[tuple[Any, Value]] = [
        (x, v) for v, s in repeatable.items() for x in (s, *_reads(s))
    ]
    values = dict.fromkeys([*wanted, *(x for s in repeatable.values() for x in _reads(s))])
    costs: dict[Any, int] = {value: reading(value) for value in values}
    for statement in repeatable.values():
        width = max(value.type.dtype.itemsize for value in (statement.result, *statement.reads))
        costs[statement] = max(statement.cost, 1) * statement.iterations * width
    sources = [vertex for vertex in costs if vertex not in repeatable]
    cut = min_vertex_cut(costs, edges, sources, wanted)
    stored.update(vertex for vertex in cut if isinstance(vertex, Value))
    return [vertex.node for vertex in cut if isinstance(vertex, Statement)]


def _reads(item: Item) -> list[Value]:
    return [value for value in stored_reads(item) if is_stored(value)]


def _repeatable(
    members: Sequence[Item], own: set[Value], statements: Mapping[Value, Statement], target: Target
) -> dict[Value, Statement]:
    """The nearest large values whose statements could share the group's outer loop."""
    readers: deque[tuple[Statement, Loop]] = deque()
    for member in members:
        if not isinstance(member, Statement) or is_in_place(member.node) or not member.loops:
            return {}
        if member.loops[0].kind == SEQUENTIAL:
            return {}
        readers.append((member, member.loops[0]))
    shared: dict[Value, Loop] = {}
    refused = set(own)
    while readers:
        reader, loop = readers.popleft()
        for value in _reads(reader):
            if value in refused or not (producer := statements.get(value)):
                continue
            options = [shared[value]] if value in shared else _options(producer, target)
            its_loop = next((x for x in options if reader.follows(loop, producer, x)), None)
            if its_loop is None or (value not in shared and len(shared) >= MOST_RECOMPUTED):
                refused.add(value)
            elif value not in shared:
                shared[value] = its_loop
                readers.append((producer, its_loop))
    # A refusal that came late may have cut off values that were reached only through it.
    found: dict[Value, Statement] = {}
    stack = list(members)
    while stack:
        for value in _reads(stack.pop()):
            if value in shared and value not in refused and value not in found:
                found[value] = statements[value]
                stack.append(statements[value])
    return found


def _options(producer: Statement, target: Target) -> list[Loop]:
    is_large = producer.iterations * producer.result.type.dtype.itemsize > target.cache_bytes // 4
    is_map = all(loop.kind == PARALLEL for loop in producer.loops)
    may_repeat = not producer.node.has_effect and not is_in_place(producer.node)
    return producer.candidates(0) if is_large and is_map and may_repeat else []
