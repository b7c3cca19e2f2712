"""Functions of a matrix that are written with `eigh` or `svd`, where values tie.

Tied vectors may be turned into each other, so none has a derivative. But `(v * f(w)) @ v.T` and
`u @ vt` do not change as they turn, and do have one. A perturbation `p` turns two vectors by
`p / gap`, and such a function changes with the angle in proportion to the gap. So the term that
0 / 0 hides is a mixed second derivative, by the angle and by the gap.

To take it, the steps from the factorisation are kept, up to a sum of products of vectors. They are
run again to see whether turning changes the result. Where it does, the derivative is NaN.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.autodiff.idioms.steps import Followed, Level, Step, replayed
from nbtrace.core.primitive import Array, innermost, shape_of, type_of
from nbtrace.core.rules import Bilinear, Custom
from nbtrace.ops import elementwise as ew
from nbtrace.ops.cumulative import recurrence
from nbtrace.ops.linalg import eigh, solve, svd
from nbtrace.ops.matrices import Matrix, apply
from nbtrace.ops.reductions import broadcast_to, sum_
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.sources import filled
from nbtrace.ops.terms import Term, compute, term
from nbtrace.ops.ties import Ties, unequal

# So many steps in a row are kept. Past that, a derivative at a tie is NaN.
MOST_STEPS = 100

# From a function of one array, a point and a direction, to the function's slope.
Differentiate = Callable[[Callable[[Array], Array], Array, Array], Array]


class Spectrum:
    """A factorisation, with its values and its thin bases as they are below the current level."""

    def __init__(self, level: Level, step: Step, results: Sequence[Array]) -> None:
        self.step, self.is_symmetric = step, step.primitive is eigh
        self._results = [*map(level.primal, results[:-1])]
        self.rounding = step.attrs["rounding"]

    def may_tie(self) -> bool:
        known = innermost(self._results[0 if self.is_symmetric else 1])
        return type(known) is not np.ndarray or Ties.are_among(known, self.rounding)

    @functools.cached_property
    def results(self) -> list[Array]:
        """What is made of them has no derivative at a tie, so an outer level need not follow it."""
        return [ew.derived_as(x, x) for x in self._results]

    @functools.cached_property
    def values(self) -> Matrix:
        return Matrix.row(self.results[0 if self.is_symmetric else 1])

    @functools.cached_property
    def ties(self) -> Ties:
        return Ties(self.values, self.rounding)

    def bases(self) -> list[Matrix]:
        if self.is_symmetric:
            return [Matrix(self.results[1])]
        whole = Matrix(self.results[0]), Matrix(self.results[2]).T
        return [basis.split(self.values.columns)[0] for basis in whole]

    def factors(self, values: Matrix, bases: Sequence[Matrix], others: Sequence[Array]) -> Any:
        """As the op gives them. The further vectors of a complete SVD come from `others`."""
        vector = reshaped(values.value, (*values.batch, values.columns))
        if self.is_symmetric:
            return vector, bases[0].value
        left, right = (
            basis if basis.columns == whole.columns else basis.beside(whole.split(basis.columns)[1])
            for basis, whole in zip(bases, (Matrix(others[0]), Matrix(others[2]).T), strict=True)
        )
        return left.value, vector, right.T.value

    def changes(self) -> tuple[Matrix, list[Matrix]]:
        """Linear in the operand: its symmetric part in the bases, and how those move apart from
        turning within a tie."""
        a, bases, ties = Matrix(self.step.operands[0]), self.bases(), self.ties
        if self.is_symmetric:
            a = a.T if self.step.attrs["upper"] else a
            inner = bases[0].T @ a.by_side(a, a, a.T) @ bases[0]
            return inner, [bases[0] @ (inner * ties.inverse_gaps())]
        u, v = bases
        inner = u.T @ a @ v
        even, odd = (inner + inner.T) * 0.5, (inner - inner.T) * 0.5
        together, apart = even * ties.inverse_gaps(), odd * ties.inverse_sums()
        moves = [u @ (together + apart), v @ (together - apart)]
        for at, outside in enumerate([a @ v - u @ inner, a.T @ u - v @ inner.T]):
            if outside.rows != outside.columns:
                moves[at] += outside * ties.inverses()
        return even, moves


class Part(NamedTuple):
    """How a value follows from one factorisation.

    Attributes:
        spectrum: None if some step on the way was not kept.
        degree: How many vectors are multiplied together in it.
        step: What made it, or else its position among the factorisation's results.
    """

    spectrum: Spectrum | None
    degree: int = 0
    step: Step | int = 0
    depth: int = 0


class Spectra:
    """A value's `spectra` are its parts, by a weak reference to each factorisation."""

    def __init__(self, differentiate: Differentiate) -> None:
        self._differentiate = differentiate
        self._known: Any = weakref.WeakValueDictionary()

    def note(self, level: Level, step: Step, results: Sequence[Array]) -> None:
        if step.primitive in (eigh, svd):
            self._begin(level, step, results)
            return
        tables = [x.spectra for operand in step.operands if (x := level.own(operand)) and x.spectra]
        if not tables:
            return
        is_plain = (
            type(step.primitive.derivative) is not Custom and step.primitive is not ew.derived_as
        )
        is_kept = is_plain or step.primitive in (recurrence, solve)
        parts = {}
        for key in {key: None for table in tables for key in table if key()}:
            own = [table[key] for table in tables if key in table]
            depth, degrees = 1 + max(part.depth for part in own), [part.degree for part in own]
            if not (is_kept and depth <= MOST_STEPS and all(part.spectrum for part in own)):
                parts[key] = Part(None)
            else:
                parts[key] = Part(key(), _degree(step, degrees), step, depth)
        for result in filter(None, map(level.own, results)):
            result.spectra = parts

    def _begin(self, level: Level, step: Step, results: Sequence[Array]) -> None:
        spectrum = Spectrum(level, step, results)
        if not spectrum.may_tie():
            return
        # `eigvalsh(a)` beside `eigh(a)` is the same factorisation.
        name = step.primitive, level.own(step.operands[0]).number, *step.attrs.values()
        spectrum = self._known.setdefault(name, spectrum)
        for position, result in enumerate(results[:-1]):
            is_values = position == (0 if spectrum.is_symmetric else 1)
            result.spectra = {weakref.ref(spectrum): Part(spectrum, int(not is_values), position)}

    def completed(self, level: Level, step: Step, result: Followed) -> Followed:
        """With the derivative of the whole, if the step sums products of vectors."""
        is_sum = step.primitive is sum_ or step.attrs.get("depth")
        for part in result.spectra.values() if is_sum else ():
            if part.spectrum and part.degree >= 2:
                function = _Function(level, part.spectrum, result, self._differentiate)
                others = {key: Part(None) for key in result.spectra if key() is not part.spectrum}
                result = level.derived_as(result, function.of_matrix())
                result.spectra = others
                break
        return result

    def finished(self, level: Level, output: Followed) -> Followed:
        """For forward mode, which gives tied values NaN tangents until it has seen their use."""
        for part in output.spectra.values():
            if part.spectrum and part.degree == 0:
                function = _Function(level, part.spectrum, output, self._differentiate)
                return level.derived_as(output, function.of_values())
        return output


def _degree(step: Step, degrees: Sequence[int]) -> int:
    if step.primitive in (ew.square, ew.power):
        return 2 * max(degrees)
    is_product = step.primitive in (ew.multiply, ew.divide, solve)
    return (
        sum(degrees) if is_product or type(step.primitive.derivative) is Bilinear else max(degrees)
    )


class _Function:
    """A value as a function of a factorisation's results."""

    def __init__(
        self, level: Level, spectrum: Spectrum, value: Followed, differentiate: Differentiate
    ) -> None:
        self._level, self._spectrum, self._value = level, spectrum, value
        self._differentiate, self._key = differentiate, weakref.ref(spectrum)
        self._ties, self._bases = spectrum.ties, spectrum.bases()

    def _at(self, values: Matrix, bases: Sequence[Matrix], is_followed: bool = False) -> Array:
        """Unless it `is_followed`, nothing else that the value reads has a derivative here."""
        level, spectrum = self._level, self._spectrum
        has_further = is_followed and spectrum.step.attrs.get("complete")
        others = spectrum.step.again(spectrum.step.operands) if has_further else spectrum.results
        factors = spectrum.factors(values, bases, others)

        def made_by(x: Array) -> Step | int | None:
            own = level.own(x)
            return own.spectra[self._key].step if own and self._key in (own.spectra or ()) else None

        def leaf(x: Array) -> Array:
            if isinstance(position := made_by(x), int):
                return factors[position]
            return x if is_followed else level.primal(x)

        return replayed(self._value, lambda x: s if type(s := made_by(x)) is Step else None, leaf)

    def _slope(self, values: Matrix, direction: Matrix, bases: Sequence[Matrix]) -> Array:
        def function(x: Array) -> Array:
            return self._at(Matrix(x), bases)

        return self._differentiate(function, values.value, direction.value)

    def _moving(self, x: Matrix, change: Matrix) -> Matrix:
        return Matrix(self._level.derived_as(x.value, change.value))

    def _total(self, x: Array) -> Term:
        """The sum of all elements, in the value's type."""
        total = sum_(x, axes=tuple(range(len(shape_of(x)))))
        return term(
            broadcast_to(ew.as_dtype(total, self._value.type.dtype), self._value.type.shape)
        )

    def _nan_slope(self, condition: Term, operand: Array) -> Term:
        """A term whose slope by the operand is NaN where the condition holds, and else 0."""
        return self._total(ew.multiply(operand, unequal(type_of(operand)))) * ew.where(
            condition, np.nan, 0
        )

    def _unless_changed(self, model: Term, change: Term, size: Array, floor: float = 0) -> Array:
        """The model, with a NaN derivative where `change` is more than rounding beside `size`.

        At a tie it holds to first order alone, so its derivative gets a factor of 1 that has none.
        """
        (operand,), type = self._spectrum.step.operands, self._value.type
        room = self._total(size) * self._spectrum.rounding**0.5 + floor
        has_tie = self._total(ew.absolute(self._ties.inverse_distances().value)) > 0
        one = ew.derived_as(
            term(filled(type, 1)), self._nan_slope(has_tie, self._level.primal(operand))
        )
        return compute(model * one + self._nan_slope(room < ew.absolute(change), operand), type)

    def of_matrix(self) -> Array:
        values, ties, bases = self._spectrum.values, self._ties, self._bases
        inner, moves = self._spectrum.changes()
        moved = [*map(self._moving, bases, moves)]
        apart = self._at(self._moving(values, inner.diagonal()), moved, is_followed=True)
        # Moving each value by its place opens a gap of `j - i` between any two.
        angles = inner * ties.inverse_distances()
        within = self._slope(values, ties.places, [self._moving(x, x @ angles) for x in bases])
        even, turn = ties.mean(values), ties.reflection()
        before, after = (term(self._at(even, x)) for x in (bases, [x @ turn for x in bases]))
        size = ew.absolute(before) + ew.absolute(term(self._level.primal(within))) * 1e-3
        size = compute(ew.where(ew.isfinite(size), size, 0), self._value.type)
        return self._unless_changed(term(apart) + term(within), after - before, size)

    def of_values(self) -> Array:
        """A symmetric function does not change as tied values part about their mean."""
        values, ties, bases = self._spectrum.values, self._ties, self._bases
        inner, _ = self._spectrum.changes()
        model = self._at(self._moving(values, inner.diagonal()), bases, is_followed=True)
        even, parting = ties.mean(values), ties.places - ties.mean(ties.places)
        change, size = (self._slope(even, x, bases) for x in (parting, apply(ew.absolute, parting)))
        floor = self._spectrum.rounding**0.75
        return self._unless_changed(term(model), term(change), ew.absolute(size), floor)
