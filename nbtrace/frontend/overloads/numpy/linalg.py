"""`numpy.linalg`. Like NumPy it computes in double precision, and gives single for single."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.linalg import LinAlgError

from nbtrace.core.errors import TraceError, located
from nbtrace.core.primitive import Array, Primitive, innermost, is_concrete, is_staging, shape_of
from nbtrace.frontend.overloads.numpy.composite import (
    Arr,
    Itself,
    arange,
    composite,
    decided,
    doubles,
    floats,
    forbid,
    squared_size,
)
from nbtrace.frontend.overloads.numpy.table import Fixed
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.numbers import python_size
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import as_array, broadcast_shapes, lift, wrap
from nbtrace.frontend.transforms.branches import cond as branch
from nbtrace.frontend.transforms.derivatives import stop_gradient
from nbtrace.ir import guards
from nbtrace.ir.types import DType, complex_dtype, real_dtype
from nbtrace.ops import linalg
from nbtrace.ops.elementwise import derived_as

# NumPy's named tuples, which it does not export.
_FACTORISING: Any = (np.linalg.slogdet, np.linalg.eigh, np.linalg.eig, np.linalg.qr, np.linalg.svd)
_Slogdet, _Eigh, _Eig, _Qr, _Svd = (type(function(np.ones((1, 1)))) for function in _FACTORISING)


# Beside the largest singular value, one of this share or less is as good as zero.
ROUNDING = 1e-11

_COND_TAKES_NAN = np.lib.NumpyVersion(np.__version__) >= "2.5.0"

_EIG_MAY_BE_REAL = np.linalg.eigvals(np.ones((1, 1))).dtype.kind == "f"


def _dtype(*arrays: Any) -> DType:
    return np.result_type(*(x.dtype if x.dtype.kind in "fc" else float for x in arrays))


def _matrices(a: Any, square: bool = True) -> Any:
    if a.ndim < 2:
        raise LinAlgError(located(f"{a.ndim}-dimensional array given. It must have at least two."))
    if not square and guards.is_late(*(sizes := a.type.shape[-2:])):
        # The factors' shapes follow the shorter side, which is most likely the one that is fixed.
        guards.at_least(*sorted(sizes, key=guards.is_late, reverse=True))
    if square and a.shape[-1] != a.shape[-2]:
        raise LinAlgError(located("Last 2 dimensions of the array must be square"))
    return a


def _doubles(*arrays: Any) -> list[Array]:
    """All real, or all complex."""
    return [lift(x.astype(np.promote_types(_dtype(*arrays), float))) for x in arrays]


def _in_precision(x: Any, dtype: DType) -> Any:
    return x.astype(complex_dtype(dtype) if x.dtype.kind == "c" else real_dtype(dtype))


def _checked(results: Sequence[Array], dtype: DType, message: str) -> list[Any]:
    *values, failed = map(ArrayTracer, results)
    forbid(failed[()], LinAlgError, message)
    return [_in_precision(value, dtype)[()] for value in values]


def _factors(primitive: Primitive, a: Any, message: str, **attrs: Any) -> list[Any]:
    if primitive in (linalg.eigh, linalg.eig, linalg.svd):
        attrs["rounding"] = float(np.finfo(_dtype(a)).eps)
    return _checked(primitive(*_doubles(a), **attrs), _dtype(a), message)


def identities(a: Any) -> Any:
    """An identity matrix for each of a stack."""
    return np.broadcast_to(
        (arange(a.shape[-1]) == arange(a.shape[-1])[:, None]).astype(a.dtype), a.shape
    )


@composite(np.linalg.solve)
def solve(a: Arr, b: Arr) -> Any:
    return solved(a, b, lower=False, transposed=False)


def solved(a: Any, b: Any, **how: bool) -> Any:
    a, sides = _matrices(a), b[:, None] if b.ndim == 1 else b
    if sides.ndim < 2 or a.shape[-1] != sides.shape[-2]:
        raise ValueError(located(f"solve: the shapes {a.shape} and {b.shape} do not fit"))
    batch = tuple(
        map(python_size, broadcast_shapes(a.type.shape[:-2], as_array(sides).type.shape[:-2]))
    )
    own = np.broadcast_to(a, batch[len(batch) + 2 - a.ndim :] + a.shape[-2:])
    sides = np.broadcast_to(sides, batch + sides.shape[-2:])
    results = linalg.solve_each(*_doubles(own, sides), **how)
    (x,) = _checked(results, _dtype(a, b), "Singular matrix")
    return x[..., 0] if b.ndim == 1 else x


@composite(np.linalg.inv)
def inv(a: Arr) -> Any:
    return solve(_matrices(a), identities(a))


@composite(np.linalg.slogdet)
def slogdet(a: Arr) -> Any:
    return _Slogdet(*_factors(linalg.slogdet, _matrices(a), ""))


# Up to so many rows, a determinant is computed as the polynomial that it is.
POLYNOMIAL_ROWS = 3

# Beyond this condition number, the second derivatives of `exp(slogdet)` lose too many digits.
ILL_CONDITIONED = 1e6


@composite(np.linalg.det)
def det(a: Arr) -> Any:
    x, size = doubles(_matrices(a)), a.type.shape[-1]
    if size in range(1, POLYNOMIAL_ROWS + 1):
        return _polynomial(x).astype(_dtype(a))[()]
    if size == 0 or not (is_staging() or as_array(x).carries_gradient):
        return _by_logarithm(x).astype(_dtype(a))
    fixed = stop_gradient(x)
    inverse, failed = _solution(fixed, identities(x), transposed=True)  # as the gradient needs
    condition = abs(inverse).max((-2, -1)) * abs(fixed).max((-2, -1))
    is_singular = (failed | (condition > ILL_CONDITIONED)) & np.isfinite(fixed).all((-2, -1))
    result = _by_logarithm(np.where(is_singular[..., None, None], fixed, x))
    model = branch(is_singular.any(), _of_singular, lambda x, _: x[..., 0, 0] * 0, x, is_singular)
    model = np.where(is_singular, model, result)
    return wrap(derived_as(lift(result), lift(model))).astype(_dtype(a))


def _by_logarithm(x: Any) -> Any:
    sign, logarithm, _ = map(ArrayTracer, linalg.slogdet(lift(x)))
    return (sign * np.exp(logarithm))[()]


def _solution(a: Any, b: Any, transposed: bool = False) -> tuple[Any, Any]:
    """With which matrices are singular, in place of an error."""
    x, failed = linalg.solve(*_doubles(a, b), lower=False, transposed=transposed)
    return ArrayTracer(x), ArrayTracer(failed)


def _polynomial(x: Any) -> Any:
    def minor(row: int, columns: list[int]) -> Any:
        if len(columns) == 1:
            return x[..., row, columns[0]]
        terms = (x[..., row, c] * minor(row + 1, [d for d in columns if d != c]) for c in columns)
        return sum(term if i % 2 == 0 else -term for i, term in enumerate(terms))

    return minor(0, list(range(x.shape[-1])))


def _of_singular(x: Any, is_singular: Any) -> Any:
    """A formula for `det` whose derivatives hold at a singular matrix.

    Fixed rotations bring the smallest singular values into the last rows, and the determinant of
    that Schur complement is a polynomial. If there are more zeros than those rows hold, the first
    three derivatives are 0. Its ops raise nothing, so that it is dropped where it is not needed.
    """
    x = np.where(is_singular[..., None, None], x, identities(x))
    attrs = {"complete": False, "rounding": linalg.EPSILON}
    u, values, vt, _ = map(ArrayTracer, linalg.svd(lift(stop_gradient(x)), **attrs))
    turned, first, last = (
        u.mT.conj() @ x @ vt.mT.conj(),
        slice(-POLYNOMIAL_ROWS),
        slice(-POLYNOMIAL_ROWS, None),
    )
    if not x.shape[-1] > POLYNOMIAL_ROWS:  # a symbolic size, which a guard then keeps on this side
        return _polynomial(x)
    is_flat = values[..., -POLYNOMIAL_ROWS - 1] <= values[..., 0] * 8 * linalg.EPSILON
    corner = turned[..., first, first]
    corner = np.where(is_flat[..., None, None], identities(corner), corner)
    solution, _ = _solution(corner, turned[..., first, last])
    rest = turned[..., last, last] - turned[..., last, first] @ solution
    whole = _by_logarithm(u @ vt) * _by_logarithm(corner) * _polynomial(rest)
    return np.where(is_flat, 0, whole)[()]


@composite(np.linalg.cholesky)
def cholesky(a: Arr, *, upper: bool = False) -> Any:
    lower = _matrices(a).mT if upper else _matrices(a)
    (root,) = _factors(linalg.cholesky, lower, "Matrix is not positive definite")
    return root.mT if upper else root


@composite(np.linalg.eigh)
def eigh(a: Arr, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(located("UPLO argument must be 'L' or 'U'"))
    message, upper = "Eigenvalues did not converge", UPLO.upper() == "U"
    return _Eigh(*_factors(linalg.eigh, _matrices(a), message, upper=upper))


@composite(np.linalg.eigvalsh)
def eigvalsh(a: Arr, UPLO: str = "L") -> Any:
    return eigh(a, UPLO)[0]


def complex_eig(a: Any) -> list[Any]:
    forbid(~np.isfinite(_matrices(a)), LinAlgError, "Array must not contain infs or NaNs")
    return _factors(linalg.eig, a, "Eigenvalues did not converge")


def are_real(values: Any) -> bool:
    way_out = "Convert the matrix with `.astype(complex)`, or use eigh if it is symmetric."
    return decided((values.imag == 0).all(), way_out)


@composite(np.linalg.eig)
def eig(a: Arr) -> Any:
    """Of a real matrix, NumPy gives real results if all values are real."""
    values, vectors = complex_eig(a)
    if _EIG_MAY_BE_REAL and not a.type.is_complex and are_real(values):
        return _Eig(values.real, vectors.real)
    return _Eig(values, vectors)


@composite(np.linalg.eigvals)
def eigvals(a: Arr) -> Any:
    return eig(a)[0]


@composite(np.linalg.qr)
def qr(a: Arr, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise (TraceError if mode == "raw" else ValueError)(
            located(f"mode={mode!r} is not traced.\nUse 'reduced'.")
        )
    q, r = _factors(linalg.qr, _matrices(a, False), "QR failed", complete=mode == "complete")
    return r if mode == "r" else _Qr(q, r)


@composite(np.linalg.svd)
def svd(
    a: Arr, full_matrices: bool = True, compute_uv: bool = True, hermitian: Fixed = False
) -> Any:
    a, message = _matrices(a, False), "SVD did not converge"
    if compute_uv:
        return _Svd(*_factors(linalg.svd, a, message, complete=bool(full_matrices)))
    # For an infinity LAPACK gives NaN values, but may never finish the vectors for a gradient.
    is_infinite = np.isinf(a)
    values = _factors(linalg.svd, np.where(is_infinite, 0, a), message, complete=False)[1]
    return values * np.where(is_infinite.any((-2, -1)), np.nan, 1).astype(values.dtype)[..., None]


@composite(np.linalg.svdvals)
def svdvals(x: Arr) -> Any:
    return svd(x, compute_uv=False)


@composite(np.linalg.pinv)
def pinv(a: Arr, rcond: Any = None, hermitian: Fixed = False, *, rtol: Any = 1e-15) -> Any:
    if _matrices(a, False).size == 0:
        return np.zeros_like(a.mT)
    if rtol is None:
        rtol = max(a.shape[-2:]) * np.finfo(a.dtype).eps
    rcond, dtype = rtol if rcond is None else rcond, _dtype(a)
    cutoff = np.broadcast_to(as_array(rcond), a.shape[:-2])
    if isinstance(rcond, Tracer) or np.any(np.greater(rcond, ROUNDING)):
        a = _truncated(doubles(a), cutoff[..., None])
    results = linalg.pinv(*_doubles(a), *_doubles(cutoff))
    return _checked(results, dtype, "SVD did not converge")[0]


def _truncated(a: Any, cutoff: Any) -> Any:
    """`pinv`'s derivative takes the singular values that it drops to be zero, so make them so."""

    def dropped(values: Any) -> Any:
        return (values <= cutoff * values[..., :1]) & (values > ROUNDING * values[..., :1])

    def without(a: Any) -> Any:
        u, values, vt = svd(a, full_matrices=False)
        return a - (u * np.where(dropped(values), values, 0)[..., None, :]) @ vt

    return branch(dropped(svdvals(stop_gradient(a))).any(), without, lambda a: a, a)


class _IfFullRank(ArrayTracer):
    """Residuals, which NumPy gives only at full rank. That is checked once they are used."""

    is_lazy = True

    def __init__(self, value: Array, is_deficient: Any) -> None:
        super().__init__(value, Form.ARRAY if shape_of(value) else Form.SCALAR)
        self._is_deficient = is_deficient

    def value_on(self, tape: Any) -> None:
        return None

    def _check_alive(self) -> None:
        super()._check_alive()
        message = "below full rank, lstsq gives no residuals. Compute them from the solution."
        forbid(self._is_deficient, TraceError, message)

    @property
    def type(self) -> Any:
        self._check_alive()
        return super().type


@composite(np.linalg.lstsq)
def lstsq(a: Arr, b: Arr, rcond: Any = None) -> Any:
    return least_squares(a, b, rcond, keeps_axis=True)


@np.errstate(all="ignore")
def least_squares(a: Any, b: Any, rcond: Any, keeps_axis: bool) -> Any:
    """Unless it `keeps_axis`, the residual of one right-hand side is a scalar."""
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise LinAlgError(located("lstsq needs a matrix, and a right-hand side of as many rows"))
    dtype, (rows, columns), matrix = _dtype(a, b), a.shape, doubles(a)
    if rcond is None:
        rcond = np.finfo(float).eps * python_size(guards.larger(*a.type.shape))
    rcond = np.where(rcond < 0, np.finfo(float).eps / 2, rcond)
    # LAPACK scales all columns by the largest element, so one infinity makes every solution NaN.
    scale = np.where(np.isinf(abs(stop_gradient(b)).max(initial=0)), np.inf, 1.0)
    b = np.where(np.isinf(b), np.nan, b) / scale
    x, values = pinv(matrix, rcond) @ b, svdvals(matrix)
    rank = as_array((values > rcond * values[:1]).sum(dtype=np.int32))
    residuals: Any = _in_precision(squared_size(b - matrix @ x).sum(0), dtype)
    residuals = np.atleast_1d(residuals) if keeps_axis else residuals
    if guards.is_late(*a.type.shape):
        residuals = _IfFullRank(lift(residuals), (rank != columns) | (rows <= columns))
    elif rows <= columns or (is_concrete(innermost(rank.value)) and rank != columns):
        residuals = np.atleast_1d(residuals)[:0]
    elif not is_concrete(innermost(rank.value)):
        residuals = _IfFullRank(lift(residuals), rank != columns)
    return (x * scale).astype(dtype), residuals, rank, _in_precision(values, dtype)


@composite(np.linalg.matrix_power)
def matrix_power(a: Arr, n: Any) -> Any:
    if not isinstance(n, int | np.integer):
        raise TypeError(located("exponent must be an integer"))
    a = _matrices(a)
    if n in (0, 1):
        return Itself(a) if n else identities(a)
    # NumPy's order of products, which decides where an infinity becomes NaN.
    squares, n = [inv(a) if n < 0 else a], abs(int(n))
    while len(squares) < n.bit_length():
        squares.append(squares[-1] @ squares[-1])
    factors = [x for bit, x in enumerate(squares) if n >> bit & 1]
    return functools.reduce(np.matmul, factors[::-1] if n == 3 else factors)


@composite(np.linalg.matrix_rank)
def matrix_rank(A: Arr, tol: Any = None, hermitian: Fixed = False, *, rtol: Any = None) -> Any:
    if A.ndim < 2:
        return wrap(lift((A != 0).any().astype(int)), Form.WEAK)
    values = svdvals(stop_gradient(A))
    if tol is None:
        rtol = max(A.shape[-2:]) * np.finfo(values.dtype).eps if rtol is None else rtol
        if values.shape[-1] == 0:
            np.linalg.matrix_rank(np.zeros((0, 0)))  # which raises before NumPy 2.4
        tol = values.max(-1, initial=0) * rtol
    return (values > np.expand_dims(as_array(tol), -1)).sum(-1)


@composite(np.linalg.tensorinv)
def tensorinv(a: Arr, ind: int = 2) -> Any:
    inverse = inv(a.reshape(math.prod(a.shape[ind:]), -1))
    return inverse.reshape(a.shape[ind:] + a.shape[:ind])


@composite(np.linalg.tensorsolve)
def tensorsolve(a: Arr, b: Arr, axes: Fixed = None) -> Any:
    size = math.prod(shape := a.shape[b.ndim :])
    if a.size != size * size:
        raise LinAlgError(located("the axes of a beyond those of b must hold as many elements"))
    return solve(a.reshape(size, size), b.ravel()).reshape(shape)


# Norms


def _of_vectors(x: Any, order: Any, axes: tuple[int, ...]) -> Any:
    if isinstance(order, str):
        raise ValueError(located(f"Invalid norm order {order!r} for vectors"))
    order = order.item() if isinstance(order, np.generic) else order  # it does not promote
    if order is None or order == 2:
        return np.sqrt(squared_size(x).sum(axes))
    if order == 0:
        return (x != 0).astype(real_dtype(x.dtype)).sum(axes)
    if abs(order) == np.inf:
        return abs(x).max(axes, initial=0) if order > 0 else abs(x).min(axes)
    if order == 1:
        return abs(x).sum(axes)
    # At the origin it is like the Euclidean norm: it has the slope 0, and no second derivative.
    total = (abs(x) ** order).sum(axes)
    at_zero = np.where((x == 0).all(axes), _of_vectors(x, 2, axes), 0)
    return np.where(total == 0, at_zero, total ** (1 / order))[()]


def _of_matrices(x: Any, order: Any, axes: tuple[int, ...]) -> Any:
    if order in (None, "fro", "f"):
        return _of_vectors(x, 2, axes)
    x = np.moveaxis(x, axes, (-2, -1))
    if order in ("nuc", 2, -2):
        sizes = svdvals(x)
    elif order in (1, -1, np.inf, -np.inf):
        sizes = abs(x).sum(-2 if abs(order) == 1 else -1)
    else:
        raise ValueError(located("Invalid norm order for matrices."))
    return (
        sizes.sum(-1)
        if order == "nuc"
        else sizes.max(-1, initial=0)
        if order > 0
        else sizes.min(-1)
    )


@composite(np.linalg.norm)
def norm(x: Arr, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise ValueError(located("Improper number of dimensions to norm."))
    result = (_of_matrices if len(axes) == 2 else _of_vectors)(floats(x), ord, axes)
    return np.expand_dims(result, axes)[()] if keepdims else result


@composite(np.linalg.vector_norm)
def vector_norm(x: Arr, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    result = _of_vectors(floats(x), ord, axes)
    return np.expand_dims(result, axes)[()] if keepdims else result


@composite(np.linalg.matrix_norm)
def matrix_norm(x: Arr, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


@composite(np.linalg.cond)
def cond(x: Arr, p: Any = None) -> Any:
    """That of a singular matrix is infinite."""
    if _matrices(x, square=p not in (None, 2, -2)).shape[-1] * x.shape[-2] == 0:
        raise LinAlgError(located("cond is not defined on empty arrays"))
    has_nan = np.isnan(x).any((-2, -1))
    if p in (None, 2, -2):
        values = svdvals(np.where(has_nan[..., None, None], 0, x) if _COND_TAKES_NAN else x)
        ratio = (values[..., 0] / values[..., -1]) if p != -2 else values[..., -1] / values[..., 0]
    else:
        inverse, failed = _solution(x, identities(x))
        ratio = matrix_norm(x, ord=p) * _in_precision(matrix_norm(inverse, ord=p), _dtype(x))
        ratio = np.where(failed, np.nan, ratio)
    return np.where(np.isnan(ratio) & ~has_nan, np.inf, ratio)[()]
