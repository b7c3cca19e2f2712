"""What a trace does where it needs a size or a value that only the running program finds.

A size becomes a symbol. A question about it gets the likely answer, with a check: if that fails,
the call runs as plain Python, which gives NumPy's own result or error. Where Python needs a value
itself, the last resort takes this call's, with a check: if that fails, another variant serves.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from nbtrace.autodiff.differentiator import Differentiator
from nbtrace.core.errors import unsupported, user_location
from nbtrace.core.primitive import Array, current_interpreter, innermost, shape_of, type_of
from nbtrace.core.staging import Stage
from nbtrace.frontend.calls.examples import actual, ancestry, origin
from nbtrace.frontend.calls.results import Surprise
from nbtrace.frontend.calls.taints import is_differentiated
from nbtrace.frontend.tracers.context import Trace
from nbtrace.ir import bounds, dims, guards
from nbtrace.ir.dims import Dim, Expr, Variable
from nbtrace.ir.guards import Condition
from nbtrace.ir.numbering import Numbering
from nbtrace.ir.types import INDEX
from nbtrace.ops import elementwise as ew
from nbtrace.ops.effects import check
from nbtrace.ops.reductions import sum_
from nbtrace.ops.sizes import check_sizes, size_from
from nbtrace.ops.sources import size_as_array

# To see that `1 + len(x[1:])` is `len(x)`, a size is taken to be at least 1, or 2, up to this.
MOST_ASSUMED = 16


NEEDED = "the value that Python needs at"
IN_ARRAYS = "Compute with it in arrays, as np.where does; or use partial_trace."


class OtherSize(ValueError):
    """A size is not as the compiled program has assumed."""


class OtherValue(Surprise):
    """A value is not the one for which this variant was traced."""

    def __init__(self, label: str) -> None:
        super().__init__(label)
        self.args = (f"{label} is not the one that was traced.\n{IN_ARRAYS}",)


class _Changed:
    """The error of a check, made from its label."""

    __name__ = OtherValue.__name__

    def __init__(self, label: str) -> None:
        self._label = label

    def __call__(self, message: str) -> OtherValue:
        return OtherValue(self._label)


class LateValues:
    def __init__(self) -> None:
        self.trace: Trace
        self.has_guessed = False
        self._number = Numbering(origin)
        self._symbols: dict[Hashable, Expr] = {}
        self._bindings: dict[Variable, tuple[Stage, Array]] = {}
        self._checked: dict[Condition, Stage] = {}

    # Sizes

    @property
    def has_sizes(self) -> bool:
        return bool(self._bindings)

    def size_of(self, count: Array, most: Dim = dims.UNBOUNDED) -> Dim:
        """For an int64 that is not negative. Equal computations get the same symbol."""
        return self._shared(("size", self._number(innermost(count))), lambda: count, most)

    def count_of(self, mask: Array) -> Dim:
        def count() -> Array:
            return sum_(ew.as_dtype(mask, INDEX), axes=tuple(range(len(shape_of(mask)))))

        most = type_of(mask).size
        typical = dims.estimate(most) // 2 + 1
        return self._shared(("count", self._number(innermost(mask))), count, most, typical)

    def _shared(self, key: Hashable, count: Callable[[], Array], most: Dim, *typical: int) -> Dim:
        if key not in self._symbols or not self.is_bound(dims.variable(self._symbols[key])):
            self._symbols[key] = self.new_size(count(), most, *typical)
        return self._symbols[key]

    def new_size(self, count: Array, most: Dim = dims.UNBOUNDED, typical: int = 0) -> Expr:
        symbol = size_from(count, most, typical or min(dims.estimate(most), dims.NOMINAL_SIZE))
        self._bindings[dims.variable(symbol)] = _stage(), count
        return symbol

    def is_bound(self, size: Variable, outside: bool = False) -> bool:
        """Whether it has a value here; or already `outside` the innermost stage."""
        return self._bindings[size][0] in [*_stages()][outside:]

    def count(self, size: Variable) -> Array:
        return self._bindings[size][1]

    # Questions about them

    def renamed(self, dim: Dim) -> Dim:
        return dims.substitute(dim, _stage().equal_sizes)

    def holds(self, own: Condition) -> bool:
        found = self._actual(size_as_array(own.dim))
        answer = _likely(own) if found is None else Condition(int(found), own.relation).test({})
        self._assume(own if answer else own.negated(), is_guess=found is None)
        return answer

    def concrete(self, dim: Dim) -> int:
        self.trace.inputs.freeze([size_as_array(dim)])
        if (found := self._actual(size_as_array(dim))) is None:
            cause = "Python needs a size that depends on values, and may differ from step to step."
            raise unsupported(cause, "Work on the whole array, or use partial_trace.")
        for size in bounds.unknowns(dim):
            if guards.is_late(own := self.renamed(dims.from_variable(size))):
                value: Any = self._actual(size_as_array(own))
                self._assume(Condition(own - int(value), "=="), is_guess=False)
        return int(found)

    def _assume(self, condition: Condition, is_guess: bool) -> None:
        dim, relation = condition
        if relation == "==":
            self._make_zero(dim, is_guess)
        elif self._checked.get(condition) not in [*_stages()]:
            self._checked[condition] = _stage()
            if relation == ">=" and dims.is_symbol(size := dim - dims.terms(dim).get((), 0)):
                self._take_at_least(dims.variable(size), size - dim, is_guess)  # type: ignore[arg-type]
                return
            self._check(dim if relation == ">=" else dims.maximum(dim, -dim) - 1, is_guess)

    def _check(self, nonnegative: Dim, is_guess: bool) -> None:
        if is_guess:
            self.has_guessed = self.trace.effects.has_handlers = True
        error = OtherSize if is_guess else self._changed()
        message = (
            "a size that depends on values is not as this line was compiled for: it is 0 or 1, or"
            " unlike another.\nTest the size in an `if` before this line."
        )
        check_sizes(nonnegative=nonnegative, error=error, message=message)

    def _take_at_least(self, size: Variable, least: Dim, is_guess: bool) -> None:
        """Written as a new size plus that much, it is evidently so."""
        self._check(rest := dims.from_variable(size) - least, is_guess)
        _replace(size, self.new_size(size_as_array(rest), typical=size.typical) + least)

    def _make_zero(self, dim: Dim, is_guess: bool) -> None:
        """From here on a late size is replaced, so that both sides are one expression."""
        dim //= math.gcd(*dims.terms(dim).values())
        sizes = [size for size in bounds.unknowns(dim) if size.is_late]
        for least in range(MOST_ASSUMED):
            larger = {size: dims.from_variable(size) + least for size in sizes}
            if (simpler := dims.substitute(dim, larger)) == 0 or _solved(simpler):
                break
        else:
            if not is_guess:
                self.concrete(dim)
                return
            cause = "two sizes that depend on values must agree here, which cannot be checked."
            raise unsupported(cause, "Select both arrays with one mask, or use partial_trace.")
        for size in sizes if least else ():
            self._take_at_least(size, least, is_guess)
        if (dim := self.renamed(dim)) != 0:
            self._check(-dims.maximum(dim, -dim), is_guess)
            _replace(*_solved(dim) or ())

    # Values

    def value_of(self, array: Array, is_key: bool = False) -> np.ndarray | None:
        """This call's value, which later ones must share. None if it cannot be had."""
        if is_key and self._may_be_of_a_cache(array):
            return None
        if (found := self._actual(array)) is None:
            is_plain = all(type(size) is int for size in shape_of(array))
            if not (self.trace.effects.has_stopped and is_plain and _stage() is self.trace.stage):
                return None
            found = np.zeros(shape_of(array), type_of(array).dtype)  # this call never gets here
        for size in shape_of(array):
            self.concrete(size)
        check(ew.equal(array, found), error=self._changed(), message="")
        return found

    def _may_be_of_a_cache(self, key: Array) -> bool:
        """What a key finds may have been computed from the same floats, and has no gradient."""
        floats = [x for x in ancestry([key], lambda x: x.type.is_inexact) if x.type.is_inexact]
        is_inside = any(isinstance(x, Differentiator) for x in current_interpreter().lineage())
        return bool(floats) and (is_inside or is_differentiated(floats))

    def hopes_for(self, holds: Array) -> bool:
        """Take something to be true that usually is, until a call has shown otherwise."""
        if _label() in self.trace.choices.varying:
            return False
        check(holds, error=self._changed(), message="")
        return True

    def _actual(self, array: Array) -> np.ndarray | None:
        self.trace.choices.needs_values = True
        found = actual(self.trace, [array]) if self.trace.choices.takes_values else None
        return found[0] if found else None

    def _changed(self) -> Any:
        self.trace.effects.checks_results = True
        return _Changed(_label())


def _label() -> str:
    return f"{NEEDED} {user_location()}"


def _stages() -> Iterator[Stage]:
    return (x for x in current_interpreter().lineage() if isinstance(x, Stage))


def _stage() -> Stage:
    return next(_stages())


def _replace(size: Variable, dim: Dim) -> None:
    stage = _stage()
    older = {old: dims.substitute(new, {size: dim}) for old, new in stage.equal_sizes.items()}
    stage.equal_sizes = {**older, size: dim}


def _solved(zero: Dim) -> tuple[Variable, Dim] | None:
    """The latest size that can be written in the others, and how."""
    for size in reversed(bounds.unknowns(zero)):
        if size.is_late and (slope := dims.stride(zero, size)) in (1, -1):
            return size, -slope * dims.substitute(zero, {size: 0})
    return None


def _likely(condition: Condition) -> bool:
    """Sizes are large. Code that compares one with 0 or 1 looks for a special case, and code that
    compares it with anything else requires the two to agree."""
    dim, relation = condition
    if relation == ">=":
        large = {x: dims.NOMINAL_SIZE + x.typical for x in bounds.unknowns(dim) if x.is_late}
        return guards.current_value(dims.substitute(dim, large)) >= 0
    constant = dims.terms(dim).get((), 0)
    signs = {scale > 0 for scale in dims.terms(dim - constant).values()}
    is_special = len(signs) == 1 and constant in (0, -1 if True in signs else 1)
    # But a size such as that of `x[:1]` is as large as it can be.
    is_special &= not (constant and guards.surely(-dim if True in signs else dim))
    return is_special != (relation == "==")
