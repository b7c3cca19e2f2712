"""Follow each NaN from the op that made it, until user code gets it.

Rules and `np.where` make NaNs that they then drop. So making one is no error: it is noted, and the
note passes to whatever is computed from it and has a NaN too.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core.errors import user_location
from nbtrace.ir.graph import Location


class Origin(NamedTuple):
    """Origins are numbered in the order in which they arose."""

    number: int
    what: str
    location: Location | None

    def error(self) -> FloatingPointError:
        line = self.location
        place = " in the backward pass of this line" if line and line.is_backward else ""
        return FloatingPointError(f"{f'{line}: ' if line else ''}{self.what} made a NaN{place}.")


def has_nan(value: Any) -> bool:
    """For an ndarray, or an array on a device."""
    if value.dtype.kind not in "fc":
        return False
    return bool(np.isnan(value if isinstance(value, np.ndarray) else value.numpy()).any())


class Origins:
    """A NaN that was given, and that no op made, has the origin None."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Origin | None]] = {}
        self._returned: list[list[Origin]] = []  # by the inner graphs of each op that is running
        self._count = 0

    def first(self, values: Iterable[Any]) -> Origin | None:
        origins = (self._known[id(value)][1] for value in values if id(value) in self._known)
        return min(filter(None, origins), default=None)

    def new(self, what: str) -> Origin:
        self._count += 1
        return Origin(self._count, what, user_location())

    def note(self, value: Any, origin: Origin | None) -> None:
        key, known = id(value), self._known
        known.setdefault(key, (weakref.ref(value, lambda _: known.pop(key, None)), origin))

    def share(self, values: Sequence[Any], copies: Sequence[Any]) -> None:
        for value, copy in zip(values, copies, strict=True):
            if has_nan(value):
                self.note(copy, self.first([value]))

    def follow(
        self, name: str, operands: Sequence[Any], compute: Callable[[], list[Any]]
    ) -> list[Any]:
        """An op's results, of which those with a NaN get an origin."""
        self._returned.append([])
        try:
            results = compute()
        finally:
            inner = self._returned.pop()
        if new := [x for x in results if id(x) not in self._known and has_nan(x)]:
            origin = self.first(operands) or min(inner, default=None)
            if origin is None and not any(map(has_nan, operands)):
                origin = self.new(f"`{name}`")
            for result in new:
                self.note(result, origin)
        return results

    def returned(self, outputs: Sequence[Any]) -> None:
        """An inner graph has given these to its op, whose results may be copies."""
        if self._returned and not self._returned[-1] and (origin := self.first(outputs)):
            self._returned[-1].append(origin)


nan_origins: ContextVar[Origins | None] = ContextVar("nan_origins", default=None)
