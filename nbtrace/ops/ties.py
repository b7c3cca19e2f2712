"""Which eigenvalues or singular values are equal but for rounding, for their derivative rules."""

import math

import numpy as np

from nbtrace.core.primitive import Array, type_of
from nbtrace.ir.types import Type, real_dtype
from nbtrace.ops import elementwise as ew
from nbtrace.ops.chain import MASK, chain, is_nonzero
from nbtrace.ops.matrices import Matrix, apply
from nbtrace.ops.reductions import max_, sum_
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import concatenate
from nbtrace.ops.sources import filled, iota
from nbtrace.ops.terms import compute, term

_TINY = 1e-300

# Of a value that LAPACK finds, as a share of the largest.
LAPACK_ERROR = 64 * float(np.finfo(float).eps)


def _room(rounding: float) -> tuple[float, float]:
    """The gap that counts as none: a share of the largest value, and one of the values themselves.

    The first is what rounding the matrix, and LAPACK, can do. Within the second, a quotient of
    differences has lost more than half its digits.
    """
    return 4 * rounding + LAPACK_ERROR, rounding**0.6


def down(x: Matrix) -> Matrix:
    """The sum of each column, as a row. Of bools, whether any is true."""
    return Matrix.row(sum_(x.value, axes=(len(x.batch),)))


def largest(row: Matrix) -> Matrix:
    """In size."""
    sizes, axis = apply(ew.absolute, row).value, len(row.batch) + 1
    zero = filled(type_of(sizes).with_shape((*row.batch, 1, 1)), 0)  # a row may be empty
    return Matrix.scalar(max_(concatenate(sizes, zero, axis=axis), axes=(axis - 1, axis)))


def are_null(values: Matrix) -> Matrix:
    """Which singular values are 0 but for LAPACK's rounding."""
    fixed = apply(ew.stop_gradient, values)
    return apply(ew.less_equal, fixed, largest(fixed) * LAPACK_ERROR)


class Ties:
    """Of a row of sorted values, from a matrix whose elements have a relative error of `rounding`.

    If the bool `is_strict` holds, small values tie only if their own leading digits agree.

    Attributes:
        places: The row 0, 1, 2 and so on.
        is_tied: Which values have a partner.
    """

    def __init__(self, values: Matrix, rounding: float, is_strict: Matrix | None = None) -> None:
        self._values, self._rounding = values, rounding
        self._fixed = fixed = apply(ew.stop_gradient, values)
        of_largest, of_own = _room(rounding)
        self._gaps, self._scale = apply(ew.absolute, fixed - fixed.T), largest(fixed)
        noise = self._scale * of_largest
        noise = apply(ew.where, is_strict, 0, noise) if is_strict else noise
        is_near = apply(ew.less_equal, self._gaps, noise + apply(ew.absolute, fixed) * of_own)
        numbers = ew.as_dtype(iota(shape=(values.columns,)), np.dtype(float))
        self.places = Matrix(reshaped(numbers, (1, values.columns))) + fixed.by_side(0, 0, 0)
        # Ties are made transitive: a new group starts at each value that is near no earlier one.
        is_earlier, ones = apply(ew.less, self.places.T, self.places), fixed.by_side(1, 1, 1)
        starts = apply(ew.where, down(apply(ew.bitwise_and, is_near, is_earlier)), 0, ones)
        groups = down(apply(ew.where, is_earlier.T, 0, starts.T))
        self._together = apply(ew.equal, groups.T, groups)
        self._members = apply(ew.where, self._together, ones, 0)
        self.is_tied = apply(ew.less, 1, down(self._members))

    @staticmethod
    def are_among(values: np.ndarray, rounding: float) -> bool:
        sizes, (of_largest, of_own) = abs(values), _room(rounding)
        room = sizes.max(-1, keepdims=True, initial=0) * of_largest + sizes[..., 1:] * of_own
        with np.errstate(invalid="ignore"):
            return bool((abs(np.diff(values)) <= room).any())

    def mean(self, row: Matrix) -> Matrix:
        """With each entry replaced by the mean of its group."""
        return down(apply(ew.where, self._together, row.T, 0)) / down(self._members)

    def inverse_gaps(self, values: Matrix | None = None) -> Matrix:
        """1 / (values[j] - values[i]), and 0 within a group."""
        values = values or self._values
        return _inverse_unless(self._together, values - values.T, 0)

    def inverse_distances(self) -> Matrix:
        """1 / (j - i) between two members of a group, and else 0."""
        distances = (self.places - self.places.T) * self._members
        return _inverse_unless(apply(ew.equal, distances, 0), distances, 0)

    def reflection(self) -> Matrix:
        """An orthogonal matrix that mixes the vectors of each group, in no special direction."""
        normal = apply(ew.where, self.is_tied, apply(ew.sqrt, self.places + 2.3), 0)
        outer = normal.T * normal * self._members
        length = down(self._members * (normal * normal).T)
        return outer.identity() - outer * 2 / apply(ew.where, self.is_tied, length, 1)

    def of_vectors(self, cotangent: Matrix) -> Matrix:
        """The cotangent of a basis, with NaN for each tied vector that is used."""
        return nan_where(self.is_tied, cotangent, unless_zero=True)

    def of_values(self, cotangent: Matrix) -> Matrix:
        """The cotangent of the values, with NaN for tied ones that are not treated alike.

        A symmetric function's slopes differ by its curvature times the gap. That curvature may be
        large beside 1, or near 0 beside the slope over the value, as a logarithm's is.
        """
        slopes, sizes = apply(ew.stop_gradient, cotangent), apply(ew.absolute, self._fixed)
        curvature = apply(ew.maximum, 1 / (self._scale * self._scale + _TINY), 1) * 1e3
        share = apply(ew.minimum, self._gaps * 100 / (sizes + sizes.T + _TINY), 0.9)
        steeper = apply(ew.maximum, *(apply(ew.absolute, x) for x in (slopes, slopes.T)))
        room = largest(slopes) * self._rounding**0.4 + self._gaps * curvature + steeper * share
        differ = apply(ew.less, room, apply(ew.absolute, slopes - slopes.T))
        return nan_where(down(apply(ew.bitwise_and, differ, self._together)), cotangent)


def _inverse_unless(condition: Matrix, x: Matrix, otherwise: float) -> Matrix:
    return apply(ew.where, condition, otherwise, 1 / apply(ew.where, condition, 1, x))


def phase_slopes(basis: Matrix, dbasis: Matrix) -> Matrix:
    """For each column, the slope as it is turned in the complex plane."""
    return down(basis.conj() * dbasis).imag


def with_phases(basis: Matrix, dbasis: Matrix, slopes: Matrix, is_pivot: Matrix) -> Matrix:
    """The cotangent of complex vectors that LAPACK turns until one entry, the pivot, is real.

    Most results do not depend on that turn. They must stay right where the pivot is 0, though the
    turn then has no slope.
    """
    fixed, given, own = (apply(ew.stop_gradient, x) for x in (basis, dbasis, slopes))
    is_free = apply(ew.less_equal, abs(own), down(abs(given)) * 1e-10)
    is_dropped = apply(ew.bitwise_and, is_free, apply(ew.less, abs(fixed), 1e-4))
    counts = apply(ew.bitwise_and, is_pivot, apply(ew.invert, is_dropped))
    return (
        dbasis
        - apply(ew.where, counts, slopes / apply(ew.where, counts, basis.real, 1), 0).times_i()
    )


def nan_where(condition: Matrix, cotangent: Matrix, unless_zero: bool = False) -> Matrix:
    """As a step of the chain rule, so that forward mode gets NaN at the same places."""
    factor = apply(ew.where, condition, np.nan, cotangent.by_side(1, 1, 1)).value
    masks = [is_nonzero(cotangent.value)] * unless_zero
    kinds = ("steep", MASK)[: 1 + unless_zero]
    attrs = {"kinds": kinds, "forwards": False, "beats_nan": True}
    return Matrix(chain(cotangent.value, factor, ew.isnan(factor), *masks, **attrs))


def unequal(type: Type, number: int = 0) -> Array:
    """Entries that differ from each other and from those of another `number`, and never cancel."""
    real = Type(real_dtype(type.dtype), type.shape)
    places = term(ew.as_dtype(reshaped(iota(shape=(type.size,)), type.shape), real.dtype))
    return ew.as_dtype(compute(ew.sqrt(places + (2 + math.e * number)), real), type.dtype)
