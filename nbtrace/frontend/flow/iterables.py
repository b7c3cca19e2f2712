"""What a `for` can count through without a Python iterator: ranges, arrays, and their wrappers."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core.errors import located
from nbtrace.core.primitive import is_staging
from nbtrace.frontend.flow import copies
from nbtrace.frontend.flow.snapshots import refuse_outer_iterators
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.dispatch import LibraryTracer
from nbtrace.frontend.tracers.grown_lists import table_of
from nbtrace.frontend.tracers.long_lists import LONG_LIST, flattened, is_even, python_kind
from nbtrace.frontend.tracers.numbers import Number, Size, as_dim, python_size
from nbtrace.frontend.tracers.rows import Row, blocks
from nbtrace.frontend.tracers.tracer import Tracer
from nbtrace.frontend.tracers.unavailable import Unavailable, available, is_grown
from nbtrace.frontend.tracers.values import as_array, lift, python_number
from nbtrace.ir import dims, guards, loops
from nbtrace.ir.types import DTYPE_NAMES, INDEX
from nbtrace.ops.elementwise import as_dtype


class Counted(NamedTuple):
    """`count` is a dim, which may be negative, or a `Number` that the program computes."""

    count: Any
    item: Callable[[Any], Any]


def _integer(x: Any) -> Any:
    """An int, a `Size`, or another `Number`."""
    if not issubclass(type(x), Tracer) or x.is_constant or (not is_staging() and x.is_settled):
        return operator.index(x)
    if x.type.is_inexact or x.type.shape:
        raise TypeError(
            located(f"a {x.type.dtype} array or number cannot be interpreted as an integer")
        )
    if (trace := current_trace()) and (
        x.source in trace.inputs.specialised or trace.choices.is_literal
    ):
        return operator.index(x)
    return x if isinstance(x, Number) else Number(as_dtype(lift(x), INDEX))


class Range:
    """A `range` with bounds that are not plain ints. All but a `for` loop makes them so."""

    def __init__(self, start: Any, stop: Any, step: int) -> None:
        self.start, self.stop, self.step = start, stop, step

    def plain(self) -> range:
        return range(self.start, self.stop, self.step)

    def counted(self) -> Counted:
        count = (self.stop - self.start + self.step - (1 if self.step > 0 else -1)) // self.step
        is_dim = type(count) in (int, Size)
        return Counted(as_dim(count) if is_dim else count, lambda i: self.start + i * self.step)

    def __iter__(self) -> Iterator[int]:
        return iter(self.plain())

    def __len__(self) -> int:
        return len(self.plain())

    def __getitem__(self, key: Any) -> Any:
        return self.plain()[key]


def range_(*bounds: Any) -> Any:
    if not any(isinstance(x, Tracer) for x in bounds) or len(bounds) > 3:
        return range(*bounds)
    start, stop = map(_integer, (0, *bounds)[len(bounds) > 1 :][:2])
    step = range(0, 0, *bounds[2:]).step
    return (
        range(start, stop, step) if type(start) is type(stop) is int else Range(start, stop, step)
    )


class Wrapped:
    """An iterator that is made only when its first item is asked for."""

    def __init__(self, make: functools.partial[Iterator[Any]], counted: Counted) -> None:
        self._make, self._inner = make, [x for x in make.args if type(x) is Wrapped]
        self._iterator: Any = None
        self.counted: Counted | None = counted

    def __iter__(self) -> "Wrapped":
        return self

    def __next__(self) -> Any:
        refuse_outer_iterators([self])
        if self._iterator is None:
            for items in self._make.args:
                available(items)
            self._iterator, self.counted = self._make(), None
        return next(self._iterator)

    def exhaust(self) -> None:
        cause = "an iterator is used again after a compiled loop has run through it."
        self._iterator, self.counted = iter(Unavailable(cause, "Make another.").refuse, None), None
        for inner in self._inner:
            inner.exhaust()


def counted(items: Any) -> Counted | None:
    kind = type(items)
    if kind is range:
        return Range(items.start, items.stop, items.step).counted()
    if kind is Range or kind is Wrapped:
        return items.counted() if kind is Range else items.counted
    if is_grown(items):
        return Counted(as_dim((table := table_of(items)).count), table.item)
    if kind is list and items and type(items[0]) is Row:
        (first, _), *others = itertools.islice(blocks(items), 2)
        return None if others else counted(first)
    if kind is list and len(items) >= LONG_LIST:
        return _long_list(items)
    if issubclass(kind, LibraryTracer) and (numbers := items.numbers) is not None:
        return Counted(as_dim(numbers.size), lambda i: python_number(numbers[i]))
    is_array = issubclass(kind, ArrayTracer) or (kind is np.ndarray and items.dtype in DTYPE_NAMES)
    if not is_array or not items.ndim:
        return None
    return Counted(
        as_dim(items.shape[0]), lambda i: (items if type(i) is int else _table(items))[i]
    )


def _long_list(items: list[Any]) -> Counted | None:
    """One of Python numbers of one type, or of rows of such."""
    trace, row = current_trace(), type(items[0])
    if not trace or trace.choices.is_literal or not is_even(items):
        return None
    numbers = flattened(items)
    if python_kind(numbers) is None:
        return None
    if type(numbers[0]) is int and np.array(numbers).dtype != INDEX:
        return None

    def item(i: Any) -> Any:
        if type(i) is int:
            return items[i]
        copies.share(items)  # a change would not reach the array that the loop reads in its place
        found = as_array(items)[i]
        if numbers is items:
            return python_number(found)
        copies.share(made := row(map(python_number, found)))
        return made

    return Counted(len(items), item)


def _table(items: Any) -> Any:
    table = as_array(items)
    if table is not items:
        table.protected_as = "a plain array that a compiled loop runs through"
    return table


def _wrapper(function: Any) -> Callable[[Callable[..., Counted | None]], Callable[..., Any]]:
    """A tracer for a function that makes an iterator, from a rule that counts through it."""

    def decorate(rule: Callable[..., Counted | None]) -> Callable[..., Any]:
        def make(*args: Any, **kwargs: Any) -> Any:
            trace = current_trace()
            own = rule(*args, **kwargs) if trace and not trace.choices.is_literal else None
            plain = functools.partial(function, *args, **kwargs)
            for items in () if own else args:
                available(items)
            return Wrapped(plain, own) if own else plain()

        return make

    return decorate


def _all_counted(iterables: Any) -> list[Counted] | None:
    """If each has a dim as its count."""
    found = [counted(items) for items in iterables]
    kept = [own for own in found if own and not isinstance(own.count, Tracer)]
    is_repeated = len({id(x) for x in iterables if type(x) is Wrapped}) < sum(
        type(x) is Wrapped for x in iterables
    )
    return kept if kept and len(kept) == len(found) and not is_repeated else None


@_wrapper(enumerate)
def enumerate_(iterable: Any, start: Any = 0) -> Counted | None:
    own = counted(iterable)
    return own and Counted(own.count, lambda i: (start + i, own.item(i)))


@_wrapper(reversed)
def reversed_(sequence: Any) -> Counted | None:
    own = counted(sequence) if type(sequence) is not Wrapped else None
    return own and Counted(own.count, lambda i: own.item(python_size(own.count) - 1 - i))


@_wrapper(zip)
def zip_(*iterables: Any, strict: bool = False) -> Counted | None:
    if not (parts := _all_counted(iterables)):
        return None
    count = parts[0].count
    for part in parts:
        if strict and not guards.equal(part.count, count):
            return None
        count = guards.smaller(count, part.count)
    return Counted(count, lambda i: tuple(part.item(i) for part in parts))


@_wrapper(itertools.product)
def product(*iterables: Any, repeat: int = 1) -> Counted | None:
    parts = (_all_counted(iterables) or []) * repeat
    if not parts or not all(guards.surely(part.count - 1) for part in parts):
        return None
    counts = tuple(part.count for part in parts)

    def item(i: Any) -> tuple[Any, ...]:
        entries = map(python_size, dims.unravel(as_dim(i), counts))
        return tuple(part.item(entry) for part, entry in zip(parts, entries, strict=True))

    return Counted(math.prod(counts), item)


@_wrapper(np.ndindex)
def ndindex(*shape: Any) -> Counted | None:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return counted(product(*map(range_, sizes)))


@_wrapper(itertools.count)
def count(start: Any = 0, step: Any = 1) -> Counted | None:
    is_whole = isinstance(start, int) and type(step) is int
    return Counted(loops.FOR_EVER, lambda i: start + i * step) if is_whole else None
