"""The lists that a compiled loop appends to. Their items are rows that the loop stacks."""

from collections.abc import Container, Hashable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import numpy as np

from nbtrace.control.scan import settle
from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import Array, shape_of
from nbtrace.core.rooms import Room
from nbtrace.core.staging import evaluate_graph
from nbtrace.frontend.flow import joining
from nbtrace.frontend.flow.joining import Aliases, Layout, Mismatch, Slot
from nbtrace.frontend.guards.objects import BY_VALUE
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import active_trace, current_trace
from nbtrace.frontend.tracers.grown_lists import Table, joined_table
from nbtrace.frontend.tracers.numbers import python_size
from nbtrace.frontend.tracers.rows import Row
from nbtrace.frontend.tracers.sizes import rooms_of, stowed
from nbtrace.frontend.tracers.unavailable import Items
from nbtrace.frontend.tracers.values import lift
from nbtrace.ir import Graph, guards
from nbtrace.ir.dims import Dim, Expr
from nbtrace.ir.rewriting import at_step, free_symbols, needed_nodes
from nbtrace.ops.effects import host_call
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.sizes import unstow
from nbtrace.ops.sources import iota

# So many of the last items of a list that a loop appends to can be read in that loop.
READABLE_ITEMS = 2

# Up to so many items are objects of their own, as all must be for Python to look at each.
FEW_ITEMS, MOST_ITEMS = 1024, 100_000


class Item(NamedTuple):
    """Names, among a loop's aliases, the item that each step appends to a list in some turn."""

    owner: int
    turn: int


class Growth:
    """What one step appends to one list, where that is the same number of items in every step."""

    def __init__(self, owner: list[Any], items: Sequence[Any], index: Expr | None) -> None:
        self._owner, self._each = owner, len(items)
        self._layout = layout = _layout(items, index)
        self.outputs = [value for item in items for value in layout.values(item)]
        self.arrays: dict[Hashable, Any] = {}
        for turn, item in enumerate(items):
            self.arrays |= joining.by_slot(Item(id(owner), turn), layout, item)

    def extend(
        self, count: Dim, results: Iterator[Array], recent: tuple[Any, ...]
    ) -> dict[Hashable, Any]:
        """The list gets all its items, which cost nothing until one is used on its own."""
        layout, total = self._layout, count * self._each
        turns = [[ArrayTracer(next(results)) for _ in layout.slots] for _ in range(self._each)]
        stacks: list[Any] = [
            np.stack(own, 1).reshape(python_size(total), *own[0].shape[1:]).copy()
            if own[1:]
            else own[0]
            for own in zip(*turns, strict=True)
        ]
        if stacks and _are_many(total):
            forms = [x.form if type(x) is Slot else x for x in layout.leaves]
            self._owner.append(Table(layout.structure, forms, stacks).as_items(recent))
        else:
            number = guards.concrete(total)
            rows = (
                Row.all_of(x, slot.form, number)
                for x, slot in zip(stacks, layout.slots, strict=True)
            )
            columns = [next(rows) if type(x) is Slot else [x] * number for x in layout.leaves]
            items = (pytree.unflatten(layout.structure, x) for x in zip(*columns, strict=True))
            self._owner += items if layout.structure else columns[0]
        names = (Item(id(self._owner), turn) for turn in range(self._each))
        return {(name, i): stack for name in names for i, stack in enumerate(stacks)}


def _are_many(count: Dim) -> bool:
    trace = current_trace()
    is_few = isinstance(count, int) and count <= FEW_ITEMS
    return bool(trace and not trace.choices.expands_lists and not is_few)


class UnevenGrowth:
    """As `Growth`, where a branch or an inner loop decides how many. It stacks a mask too."""

    def __init__(self, owner: list[Any], items: Sequence[Any]) -> None:
        self._owner, self._table = owner, (table := joined_table(items))
        values = [*map(lift, table.columns), *([] if table.mask is None else [lift(table.mask)])]
        if any(joining.is_unbound_size(n, True) for x in values for n in shape_of(x)[1:]):
            _refuse_shapes()
        rows = shape_of(values[0])[0]
        room = None if isinstance(rows, int) else Room(rows)
        pairs = [stowed(x, (room, *[None] * (len(shape_of(x)) - 1))) for x in values]
        self.outputs = [*(x for x, _ in pairs), *pairs[0][1]]
        self.arrays: dict[Hashable, Any] = {}
        for turn, item in enumerate(items):
            own = item.table.columns if type(item) is Items else pytree.flatten(item)[0]
            self.arrays |= {(Item(id(owner), turn), at): x for at, x in enumerate(own)}

    def extend(
        self, count: Dim, results: Iterator[Array], recent: tuple[Any, ...]
    ) -> dict[Hashable, Any]:
        table, stacks = self._table, [next(results) for _ in self.outputs]
        is_there: Any = None
        if rooms_of(shape_of(stacks[0]))[1]:
            counts = ArrayTracer(stacks.pop())
            most = active_trace().late.new_size(lift(counts.max(initial=0)))
            stacks = [unstow(x, shape=(count, most, *shape_of(x)[2:])) for x in stacks]
            is_there = (ArrayTracer(iota(shape=(most,))) < counts[:, None]).ravel()
        merged = ((shape_of(x)[0] * shape_of(x)[1], *shape_of(x)[2:]) for x in stacks)
        columns = [ArrayTracer(reshaped(*pair)) for pair in zip(stacks, merged, strict=True)]
        if table.mask is not None:
            is_there = columns.pop() if is_there is None else columns.pop() & is_there
        self._owner.append(table._replace(columns=columns, mask=is_there).as_items(recent))
        return {key: columns[min(key[1], len(columns) - 1)] for key in self.arrays}  # type: ignore[index]


def growth_of(owner: list[Any], items: Sequence[Any], index: Expr | None) -> Growth | UnevenGrowth:
    return UnevenGrowth(owner, items) if Items in map(type, items) else Growth(owner, items, index)


def _refuse_shapes() -> NoReturn:
    cause = "a compiled loop appends items of different shapes or dtypes to a list."
    raise unsupported(cause, "Use a list for each kind, or join them with np.append.") from None


def _layout(items: Sequence[Any], index: Expr | None) -> Layout:
    layout = joining.layout_of(items[0], all_vary=True)
    try:
        for item in items:
            layout = joining.steady(layout, item, index)
    except Mismatch:
        _refuse_shapes()
    if any(any(slot.rooms) for slot in layout.slots):
        _refuse_shapes()
    if not layout.leaves or not all(issubclass(type(x), (Slot, *BY_VALUE)) for x in layout.leaves):
        cause = "a compiled loop appends objects to a list, but makes each only once."
        raise unsupported(cause, "Append numbers and arrays, or tuples of them.")
    return layout


def refuse_writes_to_items(
    aliases: Aliases,
    starts: dict[Hashable, Any],
    ends: dict[Hashable, Any],
    written: Container[int],
) -> None:
    """From step to step an item's memory may pass between variables, which `aliases` is told."""
    moves: Any = Aliases()
    moves.note({("from", key): x for key, x in starts.items()} | ends, None)
    successors = [(a[1], b) for a, b in moves.pairs if a[0] == "from" and b in ends]
    pairs = {(item, key) for item, key in aliases.pairs if _is_item(item)}
    while more := {(x, b) for x, key in pairs for a, b in successors if a == key} - pairs:
        pairs |= more
    aliases.pairs |= pairs
    is_written = any(starts[key].was_written for _, key in pairs if key in starts)
    if is_written or any(_is_item(item) and array in written for item, array in aliases.outer):
        cause = "a loop appends an array to a list, and later writes to that same array."
        raise unsupported(cause, "Append a copy.")


def _is_item(key: Any) -> bool:
    return type(key[0]) is Item


def steps_taken(body: Graph, initial: Sequence[Array], index: Expr | None) -> int | None:
    """Of a loop whose last carry says if it goes on, if that follows from constants and is soon."""

    def reads(flags: list[bool]) -> list[bool]:
        nodes = needed_nodes(body.nodes, outputs := [*compress(body.outputs, flags)])
        used = {*outputs, *(operand for node in nodes for operand in node.operands)}
        return [value in used for value in body.inputs]

    flags = settle([False] * (len(initial) - 1) + [True], reads)
    inputs, outputs = ([*compress(values, flags)] for values in (body.inputs, body.outputs))
    test, carry = (
        Graph("", inputs, needed_nodes(body.nodes, outputs), outputs),
        [*compress(initial, flags)],
    )
    is_known = all(type(x) is np.ndarray for x in carry) and not any(reads(flags)[len(initial) :])
    is_known = is_known and not free_symbols(at_step(test, index, 0))
    is_known &= all(node.op is not host_call for node in test.walk())
    for step in range((FEW_ITEMS if _are_many(MOST_ITEMS) else MOST_ITEMS) if is_known else 0):
        if not (carry := evaluate_graph(at_step(test, index, step), carry))[-1]:
            return step + 1
    return None
