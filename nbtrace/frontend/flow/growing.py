"""The lists that a compiled loop appends to. Their items are rows that the loop stacks."""

from collections.abc import Container, Hashable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from nbtrace.control.scan import settle
from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import Array
from nbtrace.core.staging import evaluate_graph
from nbtrace.frontend.flow import joining
from nbtrace.frontend.flow.joining import Aliases, Layout, Mismatch, Slot
from nbtrace.frontend.guards.objects import BY_VALUE
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.rows import Row
from nbtrace.ir import Graph
from nbtrace.ir.dims import Expr
from nbtrace.ir.rewriting import at_step, free_symbols, needed_nodes
from nbtrace.ops.effects import host_call

# The most steps that are counted while tracing, to learn the length of such a list.
MOST_COUNTED_STEPS = 100_000


class Item(NamedTuple):
    """Names, among a loop's aliases, the item that each step appends to a list in some turn."""

    owner: int
    turn: int


class Growth:
    """What one step appends to one list."""

    def __init__(self, owner: list[Any], items: Sequence[Any], index: Expr | None) -> None:
        self._owner, self._each = owner, len(items)
        self._layout = layout = _layout(items, index)
        self.outputs = [value for item in items for value in layout.values(item)]
        self.arrays: dict[Hashable, Any] = {}
        for turn, item in enumerate(items):
            self.arrays |= joining.by_slot(Item(id(owner), turn), layout, item)

    def extend(self, count: int, results: Iterator[Array]) -> dict[Hashable, Any]:
        """The list gets all its items, which cost nothing until one is used on its own."""
        layout, total = self._layout, count * self._each
        turns = [[ArrayTracer(next(results)) for _ in layout.slots] for _ in range(self._each)]
        stacks: list[Any] = [
            np.stack(own, 1).reshape(total, *own[0].shape[1:]).copy() if own[1:] else own[0]
            for own in zip(*turns, strict=True)
        ]
        rows = map(Row.all_of, stacks, (slot.form for slot in layout.slots))
        columns = [next(rows) if type(x) is Slot else [x] * total for x in layout.leaves]
        items = (pytree.unflatten(layout.structure, x) for x in zip(*columns, strict=True))
        self._owner += items if layout.structure else columns[0]
        names = (Item(id(self._owner), turn) for turn in range(self._each))
        return {(name, i): stack for name in names for i, stack in enumerate(stacks)}


def _layout(items: Sequence[Any], index: Expr | None) -> Layout:
    layout = joining.layout_of(items[0], all_vary=True)
    try:
        for item in items:
            layout = joining.steady(layout, item, index)
    except Mismatch:
        cause = "a compiled loop appends items of different shapes or dtypes to a list."
        raise unsupported(cause, "Use a list for each kind.") from None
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


def steps_taken(body: Graph, initial: Sequence[Array], index: Expr | None, has_first: bool) -> int:
    """Of a loop whose last carry says if it goes on. That must follow from constants alone."""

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
    is_known &= not free_symbols(at_step(test, index, 0))
    is_known &= has_first and all(node.op is not host_call for node in test.walk())
    for step in range(MOST_COUNTED_STEPS if is_known else 0):
        if not (carry := evaluate_graph(at_step(test, index, step), carry))[-1]:
            return step + 1
    cause = "a list grows in a loop that values may end, so its length depends on them."
    raise unsupported(cause, "Fill an array of the greatest length, or use partial_trace.")
