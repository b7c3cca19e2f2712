"""What stays a pandas object while a program runs: an index, a frame, a column of strings."""

import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.frontend.context import current_trace
from nbtrace.frontend.python.unavailable import Unavailable
from nbtrace.ir.types import DTYPE_NAMES

TO_NUMPY = "Work on `.to_numpy()` of it, or do this outside the function."


def pandas() -> Any:
    return sys.modules["pandas"]


def refuse(what: str) -> NoReturn:
    raise unsupported(f"{what} cannot be traced.", TO_NUMPY)


def is_traceable(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype in DTYPE_NAMES


class Held:
    """With a `slot`, each compiled call finds its own `thing` there, and this is an example."""

    __slots__ = ("slot", "thing")

    def __init__(self, thing: Any, slot: int | None = None) -> None:
        self.thing, self.slot = thing, slot

    def __eq__(self, other: Any) -> bool:
        return type(other) is Held and self.fact(_are_equal, other)

    def derived(self, function: Callable[..., Any], *others: "Held", part: str = "") -> "Held":
        operands = (self, *others)
        if not (slots := [x.slot for x in operands if x.slot is not None]):
            return Held(function(*(x.thing for x in operands)))
        reads = current_trace().reads
        sources = [reads.constant("", x.thing) if x.slot is None else x.slot for x in operands]
        slot = reads.add(reads.labels[slots[0]] + part, function, *sources)
        return Held(reads.values[slot], slot)

    def fact(self, function: Callable[..., Any], *others: "Held") -> Any:
        """A result that later calls must share."""
        found = self.derived(function, *others)
        return found.thing if found.slot is None else current_trace().pinned(found.slot)

    def admitted(self) -> Any:
        """What traced code sees of it."""
        return self.thing if self.slot is None else current_trace().admit(self.slot)


def _are_equal(first: Any, second: Any) -> bool:
    return first is second or bool(first.equals(second))


class Opaque(Unavailable):
    """An index, or a column that is no array of numbers. It can only be passed on or converted."""

    def __init__(self, held: Held, what: str) -> None:
        super().__init__(f"{what} cannot be traced.", TO_NUMPY)
        self.held = held

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.held.fact(type)

    values = property(lambda self: self.to_numpy())

    def to_numpy(self, *args: Any, **kwargs: Any) -> Any:
        array = self.held.derived(operator.methodcaller("to_numpy", *args, **kwargs))
        if not is_traceable(array.thing.dtype):
            cause = f"this gives an array of dtype {array.thing.dtype}, which cannot be traced."
            raise unsupported(cause, "Use `.to_numpy(dtype=float)`, or do this outside.")
        return array.admitted()
