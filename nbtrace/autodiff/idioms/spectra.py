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
from nbtrace.ir.types import Type, real_dtype
from nbtrace.ops import elementwise as ew
from nbtrace.ops.complex_parts import complex_, imag, real
from nbtrace.ops.cumulative import recurrence
from nbtrace.ops.linalg import EPSILON, eigh, solve, svd
from nbtrace.ops.matrices import Matrix, apply
from nbtrace.ops.reductions import broadcast_to, sum_
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import concatenate, sliced
from nbtrace.ops.sources import filled
from nbtrace.ops.terms import Term, compute, term
from nbtrace.ops.ties import LAPACK_ERROR, Ties, are_null, largest, unequal

# So many steps in a row are kept. Past that, a derivative at a tie is NaN.
MOST_STEPS = 100

# From a function of one array, a point and a direction, to the function's slope.
Differentiate = Callable[[Callable[[Array], Array], Array, Array], Array]


class Spectrum:
    """A factorisation, with its values and its thin bases as they are below the current level."""

    def __init__(self, level: Level, step: Step, results: Sequence[Array]) -> None:
        self.step, self.is_symmetric = step, step.primitive is eigh
        self._results = [*map(level.primal, results[:-1])]
        self.rounding, self.is_complex = (
            step.attrs["rounding"],
            type_of(step.operands[0]).is_complex,
        )

    def may_tie(self) -> bool:
        known = innermost(self._results[0 if self.is_symmetric else 1])
        if type(known) is not np.ndarray:
            return True
        has_null = not self.is_symmetric and (known <= known[..., :1] * LAPACK_ERROR).any()
        return bool(has_null) or Ties.are_among(known, self.rounding)

    @functools.cached_property
    def results(self) -> list[Array]:
        """What is made of them has no derivative at a tie, so an outer level need not follow it."""
        return [ew.derived_as(x, x) for x in self._results]

    @functools.cached_property
    def values(self) -> Matrix:
        """A singular value of 0 is raised a little, so that `f(s) / s` has its limit."""
        values = Matrix.row(self.results[0 if self.is_symmetric else 1])
        if self.is_symmetric:
            return values
        scale = apply(ew.minimum, largest(values), 1)
        least = apply(ew.where, apply(ew.equal, scale, 0), 1, scale) * EPSILON**0.5
        return apply(ew.where, self.are_null, apply(ew.maximum, values, least), values)

    @functools.cached_property
    def are_null(self) -> Matrix:
        return are_null(Matrix.row(self.results[1]))

    @functools.cached_property
    def ties(self) -> Ties:
        return Ties(self.values, self.rounding)

    @functools.cached_property
    def is_special(self) -> Array:
        """Whether any value is tied, or is a singular value of 0."""
        flags = self.ties.is_tied
        flags = flags if self.is_symmetric else apply(ew.bitwise_or, flags, self.are_null)
        return sum_(flags.value, axes=tuple(range(len(shape_of(flags.value)))))

    def turned(self) -> list[Matrix]:
        """Other bases that factorise the same matrix. The left vectors of a value of 0 need not
        turn with the right ones, unless it is the only one of a real square matrix."""
        turn = self.ties.reflection()
        if self.is_complex:
            angles = apply(ew.sqrt, self.ties.places + 1.7)
            turn = turn * (apply(ew.cos, angles) + apply(ew.sin, angles).times_i())
        first, *others = (basis @ turn for basis in self.bases())
        if self.is_symmetric:
            return [first]
        is_square = first.rows == others[0].rows and not self.is_complex
        is_free = (
            apply(ew.bitwise_and, self.are_null, self.ties.is_tied) if is_square else self.are_null
        )
        return [apply(ew.where, is_free, -first, first), *others]

    def bases(self) -> list[Matrix]:
        if self.is_symmetric:
            return [Matrix(self.results[1])]
        whole = Matrix(self.results[0]), Matrix(self.results[2]).H
        return [basis.split(self.values.columns)[0] for basis in whole]

    def factors(self, values: Matrix, bases: Sequence[Matrix], others: Sequence[Array]) -> Any:
        """As the op gives them. The further vectors of a complete SVD come from `others`."""
        vector = reshaped(values.value, (*values.batch, values.columns))
        if self.is_symmetric:
            return vector, bases[0].value
        left, right = (
            basis if basis.columns == whole.columns else basis.beside(whole.split(basis.columns)[1])
            for basis, whole in zip(bases, (Matrix(others[0]), Matrix(others[2]).H), strict=True)
        )
        return left.value, vector, right.H.value

    def changes(self, ties: Ties) -> tuple[Matrix, list[Matrix]]:
        """Linear in the operand: its symmetric part in the bases, and how those move apart from
        turning within a tie."""
        a, bases = Matrix(self.step.operands[0]), self.bases()
        if self.is_symmetric:
            a = a.H if self.step.attrs["upper"] else a
            inner = bases[0].H @ a.by_side(a, a.real, a.H) @ bases[0]
            return inner, [bases[0] @ (inner * ties.inverse_gaps())]
        u, v = bases
        inner = u.H @ a @ v
        even, odd = (inner + inner.H) * 0.5, (inner - inner.H) * 0.5
        together, apart = even * ties.inverse_gaps(), odd / (self.values + self.values.T)
        moves = [u @ (together + apart), v @ (together - apart)]
        for at, outside in enumerate([a @ v - u @ inner, a.H @ u - v @ inner.H]):
            if outside.rows != outside.columns:
                moves[at] += outside / self.values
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

    @functools.cached_property
    def _known(self) -> Any:
        return weakref.WeakValueDictionary()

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


def _as_real(x: Array) -> Array:
    """A complex array as its two parts, along a new first axis."""
    if not type_of(x).is_complex:
        return x
    return concatenate(*(reshaped(part(x), (1, *shape_of(x))) for part in (real, imag)), axis=0)


class _Function:
    """A value as a real function of a factorisation's results."""

    def __init__(
        self, level: Level, spectrum: Spectrum, value: Followed, differentiate: Differentiate
    ) -> None:
        self._level, self._spectrum, self._value = level, spectrum, value
        self._differentiate, self._key = differentiate, weakref.ref(spectrum)
        self._bases, self._type = spectrum.bases(), value.type
        if value.type.is_complex:
            self._type = Type(real_dtype(value.type.dtype), (2, *value.type.shape))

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

        def step_of(x: Array) -> Step | None:
            return step if type(step := made_by(x)) is Step else None

        return _as_real(replayed(self._value, step_of, leaf))

    def _slope(self, values: Matrix, direction: Matrix, bases: Sequence[Matrix]) -> Array:
        def function(x: Array) -> Array:
            return self._at(Matrix(x), bases)

        return self._differentiate(function, values.value, direction.value)

    def _moving(self, x: Matrix, change: Matrix) -> Matrix:
        return Matrix(self._level.derived_as(x.value, change.value))

    def _total(self, x: Array) -> Term:
        """The sum of all elements, in the value's type."""
        total = sum_(x, axes=tuple(range(len(shape_of(x)))))
        return term(broadcast_to(ew.as_dtype(total, self._type.dtype), self._type.shape))

    def _nan_slope(self, condition: Term, operand: Array) -> Term:
        """A term whose slope by the operand is NaN where the condition holds, and else 0."""
        return self._linear_in(operand) * ew.where(condition, np.nan, 0)

    def _linear_in(self, operand: Array) -> Term:
        return self._total(ew.multiply(parts := _as_real(operand), unequal(type_of(parts))))

    def _size(self, x: Term) -> Term:
        """The sum of the sizes of its finite elements."""
        return self._total(compute(ew.where(ew.isfinite(x), ew.absolute(x), 0), self._type))

    def _unless(self, changes: Term, model: Term) -> Array:
        """The model, with a NaN derivative where the value `changes`.

        At a tie it holds to first order alone. So its derivative gets a term of 0 that has none.
        """
        spectrum, type = self._spectrum, self._type
        (operand,) = spectrum.step.operands
        has_tie = term(broadcast_to(spectrum.is_special, type.shape))
        spoiled = self._nan_slope(has_tie, self._level.primal(operand))
        zero = ew.derived_as(term(filled(type, 0)), spoiled)
        own = compute(
            model + self._linear_in(operand) * zero + self._nan_slope(changes, operand), type
        )
        shape = shape_of(self._value)
        if self._value.type.is_complex:
            own = complex_(*(reshaped(sliced(own, 0, at, 1), shape) for at in (0, 1)))
        if spectrum.is_complex:  # only the plain rule knows which phases LAPACK chooses
            own = ew.where(broadcast_to(spectrum.is_special, shape), own, self._value)
        return own

    def _ties_that_matter(self, turned: Sequence[Matrix]) -> Ties:
        """Small values may tie within the rounding of a large one, and yet differ enough for a
        function such as the logarithm. Then a quotient of differences is better than a slope."""
        spectrum, values = self._spectrum, self._spectrum.values
        tied = [apply(ew.where, spectrum.ties.is_tied, basis, 0) for basis in self._bases]
        before, after, own = (term(self._at(values, x)) for x in (self._bases, turned, tied))
        differs = self._size(own) * spectrum.rounding**0.6 < self._size(after - before)
        anywhere = sum_(compute(differs, self._type), axes=tuple(range(len(self._type.shape))))
        return Ties(values, spectrum.rounding, Matrix.scalar(anywhere))

    def of_matrix(self) -> Array:
        spectrum, values, bases = self._spectrum, self._spectrum.values, self._bases
        ties = self._ties_that_matter(turned := spectrum.turned())
        inner, moves = spectrum.changes(ties)
        moved = [*map(self._moving, bases, moves)]
        apart = self._at(self._moving(values, inner.diagonal().real), moved, is_followed=True)
        # Moving each value by its place opens a gap of `j - i` between any two.
        angles = inner * ties.inverse_distances()
        turning = [self._moving(basis, basis @ angles) for basis in bases]
        within = self._slope(ties.mean(values), ties.places, turning)
        even = spectrum.ties.mean(values)
        even = even if spectrum.is_symmetric else apply(ew.where, spectrum.are_null, 0, even)
        before, after = (term(self._at(even, x)) for x in (bases, turned))
        size = self._size(before) + self._size(term(self._level.primal(within))) * 1e-3
        changes = size * spectrum.rounding**0.5 < ew.absolute(after - before)
        return self._unless(changes, term(apart) + term(within))

    def of_values(self) -> Array:
        """A symmetric function does not change as tied values part about their mean."""
        spectrum, values, bases = self._spectrum, self._spectrum.values, self._bases
        inner, _ = spectrum.changes(ties := spectrum.ties)
        model = self._at(self._moving(values, inner.diagonal().real), bases, is_followed=True)
        even, parting = ties.mean(values), ties.places - ties.mean(ties.places)
        change, size = (self._slope(even, x, bases) for x in (parting, apply(ew.absolute, parting)))
        room = self._size(term(size)) * spectrum.rounding**0.5 + spectrum.rounding**0.75
        return self._unless(room < ew.absolute(term(change)), term(model))
