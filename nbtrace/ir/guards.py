"""Decide questions about symbolic sizes while tracing, and remember what the answers assumed.

Every comparison goes through `holds`. An answer that is not evident is taken from the sizes of
the call being traced, and becomes a guard that later calls must pass. An equality that merely
happens to hold is stronger than a guard: it removes a symbol, and the trace starts again. So
within a finished graph, two sizes that must agree are the same expression.

A loop's index has no one value to guard. A question about it is answered only if the answer is the
same in every step. Nor has a size that the program finds. What is not evident of that is left to
the trace's `LateSizes`, which checks its answer at run time.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from nbtrace.ir import bounds, dims
from nbtrace.ir.dims import Dim, Variable
from nbtrace.ir.scopes import setting


class Condition(NamedTuple):
    """`dim >= 0`, `dim == 0` or `dim != 0`."""

    dim: Dim
    relation: str

    def test(self, sizes: Mapping[Variable, int]) -> bool:
        value = dims.evaluate(self.dim, sizes)
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")

    def negated(self) -> "Condition":
        if self.relation == ">=":
            return Condition(-self.dim - 1, ">=")
        return Condition(self.dim, "!=" if self.relation == "==" else "==")

    def is_evident(self) -> bool:
        if self.relation == ">=":
            return dims.is_nonnegative(self.dim)
        if self.relation == "==":
            return self.dim == 0
        return dims.is_nonnegative(self.dim - 1) or dims.is_nonnegative(-self.dim - 1)


class Restart(BaseException):
    """Trace again with these symbols replaced. User code must not catch it, hence its base."""

    def __init__(self, replacements: Mapping[Variable, Dim]) -> None:
        self.replacements = replacements


class Undecided(BaseException):
    """Python needs something that differs from step to step. Whoever stages the loop catches it."""


class LateSizes(Protocol):
    def renamed(self, dim: Dim) -> Dim: ...

    def holds(self, condition: Condition) -> bool: ...

    def concrete(self, dim: Dim) -> int: ...


class Assumptions:
    """The sizes of the call being traced, and the guards recorded so far."""

    def __init__(self, sizes: Mapping[Variable, int], late: LateSizes | None) -> None:
        self.sizes, self.late = sizes, late
        self.guards: dict[Condition, None] = {}


_current: ContextVar[Assumptions] = ContextVar("assumptions")


def assuming(
    sizes: Mapping[Variable, int], late: LateSizes | None = None
) -> AbstractContextManager[Assumptions]:
    return setting(_current, Assumptions(sizes, late))


def is_late(*sizes: Dim) -> bool:
    return any(variable.is_late for variable in dims.symbols(*sizes))


def simplest(dim: Dim) -> Dim:
    """With what checks have found of its late sizes so far."""
    return _late_sizes(dim).renamed(dim) if is_late(dim) else dim


def _late_sizes(dim: Dim) -> LateSizes:
    if not is_late(dim) or (late := _current.get().late) is None:
        raise Undecided
    return late


def holds(dim: Dim, relation: str) -> bool:
    """Whether `dim <relation> 0`, for this call and every later one that passes the guards."""
    condition = Condition(dim := simplest(dim), relation)
    if isinstance(dim, int):
        return condition.test({})
    if condition.is_evident() or condition.negated().is_evident():
        return condition.is_evident()
    if bounds.unknowns(dim):
        decided = decide(dim, relation)
        return _late_sizes(dim).holds(condition) if decided is None else decided
    assumptions = _current.get()
    answer = condition.test(assumptions.sizes)
    guard = condition if answer else condition.negated()
    if guard.relation == "==":
        raise Restart(_solve(dim, assumptions.sizes))
    assumptions.guards[guard] = None
    return answer


def surely(dim: Dim) -> bool:
    """Whether `dim >= 0` in every step of the loops around it. False means unknown."""
    least = bounds.lowest(simplest(dim), bounds.unknowns)
    return current_value(least) >= 0 and holds(least, ">=")


def decide(dim: Dim, relation: str) -> bool | None:
    """As `holds`, but None where the answer may differ from step to step, or depends on values."""
    if not bounds.unknowns(dim := simplest(dim)):
        return holds(dim, relation)
    if relation == ">=":
        return True if surely(dim) else False if surely(-dim - 1) else None
    return relation == "!=" if surely(dim - 1) or surely(-dim - 1) else None


def larger(a: Dim, b: Dim) -> Dim:
    return a if surely(a - b) else b if surely(b - a) else dims.maximum(a, b)


def smaller(a: Dim, b: Dim) -> Dim:
    return -larger(-a, -b)


def equal(a: Dim, b: Dim) -> bool:
    return a == b or holds(a - b, "==")


def at_least(a: Dim, b: Dim) -> bool:
    return holds(a - b, ">=")


def current_value(dim: Dim) -> int:
    """The value in the call being traced. It is for messages: nothing is guarded."""
    dim = bounds.highest(dim, bounds.unknowns)
    return dim if isinstance(dim, int) else dims.evaluate(dim, _current.get().sizes)


def concrete(dim: Dim) -> int:
    """The value as an int, which makes its symbols static."""
    if isinstance(dim := simplest(dim), int):
        return dim
    if bounds.unknowns(dim):
        return _late_sizes(dim).concrete(dim)
    raise Restart(_fix(dim, _current.get().sizes))


def _fix(dim: Dim, sizes: Mapping[Variable, int]) -> dict[Variable, Dim]:
    return {variable: sizes[variable] for variable in dims.symbols(dim)}


def _solve(zero: Dim, sizes: Mapping[Variable, int]) -> dict[Variable, Dim]:
    """Replacements that make `zero` vanish, and keep as many symbols as is easy."""
    for variable in sorted(dims.symbols(zero), key=lambda v: v.order, reverse=True):
        slope = dims.stride(zero, variable)
        if slope is not None and slope in (1, -1):
            return {variable: -slope * dims.substitute(zero, {variable: 0})}
    return _fix(zero, sizes)
