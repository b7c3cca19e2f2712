"""Python objects that a `Function`'s forward keeps for its backward, in a compiled program.

A program holds only numbers. So it passes on a token, under which the objects can be found.
"""

import itertools
from typing import Any

from nbtrace.frontend.guards.journal import running
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.values import is_numeric

_tokens = itertools.count()


def fits_a_program(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(fits_a_program, value.values() if type(value) is dict else value))
    return value is None or is_numeric(value)


class Shelf:
    """It has the latest objects; and, if `keeps_all`, all those of the call that is going on."""

    def __init__(self, keeps_all: bool) -> None:
        self.keeps_all = keeps_all
        self._latest: dict[int, Any] = {}
        if trace := current_trace():
            trace.effects.uses_results = True  # so each call has a `Run`, which holds objects
        self._is_eager = trace is None

    def put(self, objects: Any) -> int:
        token = next(_tokens)
        self._latest = self._latest if self._is_eager else {}
        self._latest[token] = objects
        if self.keeps_all and (run := running.get()):
            run.objects[self, token] = objects
        return token

    def get(self, token: int) -> Any:
        """None if they are gone."""
        run = running.get()
        return self._latest.get(token) or (run and run.objects.get((self, token)))
