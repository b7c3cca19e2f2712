"""SuperLU's factors of a sparse matrix, which a program keeps from a solve to its adjoint.

A program holds only numbers. So it passes on a token, under which the factors can be found. They
are kept until the same line factorises another matrix; or, if a backward will need them, until the
call ends. Where they are gone, as in a later call's backward of a loop, they are computed again.
"""

import importlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtrace.control.implicit import without_derivative
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.frontend.guards.journal import running
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.ir.types import INDEX
from nbtrace.ops.external import external
from nbtrace.ops.sparse import Pattern

_tokens = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class _Pure:
    """A routine for `external` that is never differentiated."""

    name: str
    function: Callable[..., Any]

    def __repr__(self) -> str:
        return self.name

    def evaluate(self, *operands: np.ndarray) -> Sequence[Any]:
        return [self.function(*operands)]

    def mapped(self) -> "_Pure":
        return _Pure(self.name, lambda *xs: np.array([*map(self.function, *xs)]))


class Factors:
    """For the matrices of one pattern. The options are those of `splu`."""

    def __init__(self, pattern: Pattern, **options: Any) -> None:
        self._pattern, self._options, self._has_adjoint = pattern, options, False
        self._last: tuple[int, Any, Any] = -1, None, None
        if trace := current_trace():
            trace.effects.uses_results = True  # so each call has a `Run`, which holds objects

    def of(self, entries: Array) -> Array:
        """The token, which is negative if the matrix is singular."""
        own = _Pure("splu", self._token)
        return external(without_derivative(entries), routine=own, types=((INDEX, ()),))[0]

    def divided(self, token: Array, entries: Array, b: Array, is_adjoint: bool) -> Array:
        """Without derivatives. It is NaN if the matrix is singular."""
        self._has_adjoint |= is_adjoint

        def solve(token: Any, entries: np.ndarray, b: np.ndarray) -> Any:
            last, run = self._last, running.get()
            factors = last[2] if last[0] == token else run and run.objects.get((self, int(token)))
            factors = factors or (token >= 0 and self._factorised(entries))
            return factors.solve(b, "H" if is_adjoint else "N") if factors else b * np.nan

        operands, types = (
            map(without_derivative, (token, entries, b)),
            ((type_of(b).dtype, shape_of(b)),),
        )
        return external(*operands, routine=_Pure("splu.solve", solve), types=types)[0]

    def _token(self, entries: np.ndarray) -> int:
        token, before, factors = self._last
        if not np.array_equal(entries, before):
            self._last = -1, None, None  # so that two sets of factors are not held at once
            if not (factors := self._factorised(entries)):
                return -1
            self._last = (token := next(_tokens)), entries, factors
        if self._has_adjoint and (run := running.get()):
            run.objects[self, token] = factors
        return token

    def _factorised(self, entries: np.ndarray) -> Any:
        splu = importlib.import_module("scipy.sparse.linalg").splu
        try:
            return splu(self._pattern.T.csr(entries).T, **self._options)
        except RuntimeError:  # it is exactly singular
            return None
