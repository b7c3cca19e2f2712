"""Room for arrays whose size is not known before the program runs.

The results of a program, the carries of a loop and the steps that a `while` keeps need their memory
beforehand. Each such size has a `Room`: a symbol whose value is the most that has been needed so
far. A run that needs more stops, the room grows, and the run starts again. Rooms at least double,
so that happens a few times in a program's life, and costs about one further run in all.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Shape, Variable
from nbtrace.ir.scopes import setting
from nbtrace.ir.types import Type

T = TypeVar("T")

FIRST_ROOM = 32

# Of a room whose rows have rooms themselves, since the sizes in such a nest multiply.
FIRST_OUTER_ROOM = 2


class NeedsRoom(BaseException):
    """A room has grown, so run again. It is no error, hence its base."""


class Room(Variable):
    __slots__ = ("size",)

    def __init__(self, held: Dim = dims.NOMINAL_SIZE, first: int = FIRST_ROOM) -> None:
        super().__init__("room", first, 2 * dims.estimate(held))
        self.size = first

    def __repr__(self) -> str:
        return "room"

    def outgrown(self, needed: int) -> NeedsRoom:
        """Grow, unless another thread has done so meanwhile."""
        if needed > self.size:
            self.size = max(2 * self.size, needed + needed // 8)
        return NeedsRoom()


Rooms = tuple[Room | None, ...]  # for each axis


def roomy_shape(shape: Shape, rooms: Rooms) -> Shape:
    pairs = zip(shape, rooms, strict=True)
    return tuple(dims.from_variable(room) if room else size for size, room in pairs)


def present_sizes(symbols: Iterable[Variable]) -> dict[Variable, int]:
    """Of the rooms among them."""
    return {x: x.size for x in symbols if type(x) is Room}


def rooms_taken(declared: Iterable[Type], actual: Iterable[Type]) -> dict[Variable, int]:
    """The sizes that the rooms had in a run which has given arrays of the `actual` types."""
    pairs = zip(declared, actual, strict=True)
    return {
        dims.variable(size): found  # type: ignore[arg-type]
        for one, other in pairs
        for size, found in zip(one.shape, other.shape, strict=True)
        if isinstance(found, int) and dims.is_symbol(size) and present_sizes(dims.symbols(size))
    }


class Log:
    """What the calls to Python of an unfinished run have given, or functions that give it again."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self.position = 0


_log: ContextVar[Log | None] = ContextVar("log", default=None)


def logging_to(log: Log) -> AbstractContextManager[Any]:
    return setting(_log, log)


def with_enough_room(attempt: Callable[[], T], calls_python: bool = True) -> T:
    """Call it until no room is too small. Each call to Python is made only the first time."""
    if calls_python:
        with logging_to(log := Log()):

            def from_the_start() -> T:
                log.position = 0
                return attempt()

            return with_enough_room(from_the_start, calls_python=False)
    while True:
        try:
            return attempt()
        except NeedsRoom:
            pass


def once(function: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    """Make a call to Python, unless an earlier attempt at this run has.

    A function may offer `again(*arrays)` before it is called: None, or a function that gives the
    same results once more without an effect, so that they need not be kept.
    """
    if (log := _log.get()) is None:
        return function(*arrays)
    if log.position == len(log.entries):
        with setting(_log, None):
            again = hasattr(function, "again") and function.again(*arrays)
            results = [x.copy() if hasattr(x, "copy") else x for x in function(*arrays)] or ()
        log.entries.append(again or results)
    else:
        results = entry() if callable(entry := log.entries[log.position]) else entry
    log.position += 1
    return results
