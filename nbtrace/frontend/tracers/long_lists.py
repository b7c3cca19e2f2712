"""A long list of numbers from outside, which costs one input and not one for each number.

The trace gets a real list, of entries that record nothing until they are used. One that is used
alone is a `Number` like any other. Many at once are one array, which each call makes in Python.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.core.forking import cached_property
from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.tracers.context import active_trace
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.ir.types import Type

# Fewer numbers are likely to be parameters or sizes, which are used one by one.
LONG_LIST = 32

NUMBER_TYPES = frozenset({int, float, np.int64, np.float64, np.float32})
_ROWS = (list, tuple)


def looks_long(x: Any) -> bool:
    """Whether it begins as a long list of numbers does, or one of rows of numbers."""
    if type(x) is not list or not x:
        return False
    if type(first := x[0]) in _ROWS:
        return len(x) * len(first) >= LONG_LIST and type(first[0]) in NUMBER_TYPES
    return len(x) >= LONG_LIST and type(first) in NUMBER_TYPES


def layout_of(items: Sequence[Any]) -> tuple[Any, ...]:
    """The list's length, and if it has rows, their types and lengths."""
    if type(items[0]) not in _ROWS:
        return (len(items),)
    kinds = {*map(type, items)}
    return len(items), kinds, {*map(len, items)} if len(kinds) == 1 else set()


def flattened(items: Sequence[Any]) -> Sequence[Any]:
    return [*itertools.chain.from_iterable(items)] if type(items[0]) in _ROWS else items


class Table:
    """`source` has all the numbers in one sequence, and `kinds` are their types."""

    def __init__(self, source: Source, kinds: set[type]) -> None:
        self.source, self.kinds = source, kinds
        self._arrays: dict[tuple[int, ...], Any] = {}

    def entries(self) -> list[Any]:
        count = len(active_trace().recorder.values[self.source])
        return [Entry(self, position) for position in range(count)]

    def read(self, function: Callable[[Any], Any], positions: tuple[int, ...]) -> Source:
        """The source of a function of some of the numbers."""
        recorder, source = active_trace().recorder, self.source
        if positions != tuple(range(len(recorder.values[source]))):
            source = recorder.call(source.label, operator.itemgetter(*positions), source)
        return recorder.call(source.label, function, source)

    def array(self, positions: tuple[int, ...]) -> Any:
        if positions not in self._arrays:
            make: Any = np.array
            if self.kinds == {float}:
                make = functools.partial(np.fromiter, dtype=float, count=len(positions))
            self._arrays[positions] = active_trace().inputs.array(self.read(make, positions))
        return self._arrays[positions]


class Entry(Number):
    def __init__(self, table: Table, position: int) -> None:
        self.table, self.position = table, position
        self._value, self.interpreter = None, active_trace().stage

    @cached_property
    def source(self) -> Source:
        recorder, table = active_trace().recorder, self.table
        label = f"{table.source.label}[{self.position}]"
        source = recorder.call(label, operator.itemgetter(self.position), table.source)
        if len(table.kinds) > 1:
            recorder.guard_on(source, type)
        return source

    @property
    def type(self) -> Type:
        kind, *others = self.table.kinds
        return super().type if others else Type(np.dtype(kind))


def among(items: Any) -> tuple[Table, tuple[int, ...]] | None:
    """Their table and their positions in it, if these are many entries of one."""
    if type(items) not in _ROWS or len(items) < LONG_LIST or type(items[0]) is not Entry:
        return None
    table = items[0].table
    if not all(type(x) is Entry and x.table is table for x in items):
        return None
    return table, tuple(x.position for x in items)


def is_even(items: Sequence[Any]) -> bool:
    """Whether it has no rows, or rows of one type and length."""
    return all(len(found) == 1 for found in layout_of(items)[1:])


def as_one_array(items: Sequence[Any]) -> Any:
    """A new array of many entries or of rows of them; or None if they are anything else."""
    if not is_even(items) or not (found := among(flattened(items))):
        return None
    array = found[0].array(found[1])
    return (array.reshape(len(items), -1) if type(items[0]) in _ROWS else array).copy()


def python_kind(items: Sequence[Any]) -> type | None:
    """`int` or `float`, if these are many Python numbers of that type, or entries for such."""
    found = among(items)
    kinds = found[0].kinds if found else {*map(type, items)}
    return next(iter(kinds)) if len(items) >= LONG_LIST and kinds in ({int}, {float}) else None
