"""The values of a tape. One that a write replaces can hand its memory on to the next."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from nbtrace.autodiff.idioms.steps import Followed
from nbtrace.autodiff.parts import Part
from nbtrace.core.primitive import EVALUATE, Array, Interpreter

# Where a value's cotangent collects. Entries refer to these and not to the values, so that only
# what a pullback holds stays alive.
Slot = object


class Taped(Followed):
    """A value that depends on what a tape watches.

    Attributes:
        successor: The value that has taken its memory, the part that it wrote, and what was there.
    """

    __slots__ = ("slot", "successor")

    def __init__(self, primal: Array, tape: Interpreter, slot: Slot | None = None) -> None:
        Followed.__init__(self, primal, tape)
        self.slot = slot or self.number

    def _references(self) -> int:
        return sys.getrefcount(self.primal)

    def has_memory_to_itself(self) -> bool:
        """Whether nothing else holds its array, or a view of that."""
        is_own = self.primal.base is None and self.primal.flags.writeable
        return is_own and self._references() == _SOLE_REFERENCE

    def give_way(self, successor: Taped, part: Part, values: np.ndarray) -> None:
        """Write to the memory that the two share, and leave it to the successor."""
        place = part.view(self.primal)
        self.successor = successor, part, place.copy()
        place[...] = place + values if part.is_added_to else values
        del self.primal
        self.__class__ = _Overwritten


class _Overwritten(Taped):
    """One that has given way. If its array is asked for again, it undoes the writes on a copy.

    It is a class of its own because `__getattr__` would slow down every attribute of a `Taped`.
    """

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name != "primal":
            raise AttributeError(name)
        writes: list[Any] = []
        newest: Taped = self
        while type(newest) is _Overwritten:
            newest, *write = newest.successor
            writes.append(write)
        self.primal = primal = newest.primal.copy()
        for part, earlier in reversed(writes):
            part.view(primal)[...] = earlier
        del self.successor
        self.__class__ = Taped  # type: ignore[assignment]
        return primal


_SOLE_REFERENCE = Taped(np.empty(0), EVALUATE)._references()
