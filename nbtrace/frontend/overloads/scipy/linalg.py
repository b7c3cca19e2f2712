"""`scipy.linalg`. Nothing is overwritten, which `overwrite_*` allows but does not promise."""

import math
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from nbtrace.core.errors import located, unsupported
from nbtrace.frontend.overloads.numpy import linalg
from nbtrace.frontend.overloads.numpy.composite import doubles, floats, forbid
from nbtrace.frontend.tracers.registry import register_name
from nbtrace.frontend.tracers.values import as_array
from nbtrace.frontend.transforms.derivatives import stop_gradient
from nbtrace.frontend.transforms.loops import fori_loop


def given(x: Any, check_finite: bool = False) -> Any:
    x = floats(as_array(x))
    if check_finite:
        forbid(~np.isfinite(x), ValueError, "array must not contain infs or NaNs")
    return x


def matrix(x: Any) -> Any:
    if x.ndim > 2:
        cause = "this function of scipy.linalg cannot be traced on a stack."
        raise unsupported(cause, "Loop over the matrices.")
    if x.ndim < 2:
        raise ValueError(located("expected a matrix"))
    return x


@register_name("scipy.linalg.cholesky")
def cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    return linalg.cholesky(np.atleast_2d(given(a, check_finite)), upper=not lower)


@register_name("scipy.linalg.cho_factor")
def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    """The other triangle stays as it is."""
    a = np.atleast_2d(given(a))
    rest = np.triu(a, 1) if lower else np.tril(a, -1)
    return cholesky(a, lower, check_finite=check_finite) + rest, lower


@register_name("scipy.linalg.cho_solve")
def cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    factor, lower = c_and_lower
    half = solve_triangular(factor, b, "N" if lower else "C", lower, check_finite=check_finite)
    return solve_triangular(factor, half, "C" if lower else "N", lower, check_finite=False)


@register_name("scipy.linalg.solve_triangular")
def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    a, b, is_transposed = given(a, check_finite), given(b, check_finite), trans not in (0, "N")
    a = a.conj() if trans in (1, "T") else a  # the primitive conjugates what it transposes
    a = a if lower else a.mT.conj()
    if unit_diagonal:
        a = np.tril(a, -1) + linalg.identities(a)
    return linalg.solved(as_array(a), b, lower=True, transposed=is_transposed == bool(lower))


@register_name("scipy.linalg.solve")
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: Any = None,
    transposed: bool = False,
) -> Any:
    a, b = np.atleast_2d(given(a, check_finite)), np.atleast_1d(given(b, check_finite))
    if assume_a in ("pos", "positive definite"):
        return cho_solve((cholesky(a, lower, check_finite=False), lower), b, check_finite=False)
    if assume_a in ("sym", "symmetric", "her", "hermitian"):
        strict = np.tril(a, -1) if lower else np.triu(a, 1)
        is_hermitian, diagonal = assume_a.startswith("her"), np.triu(np.tril(a))
        a = strict + (strict.mT.conj() + diagonal.real if is_hermitian else strict.mT + diagonal)
    elif assume_a in ("lower triangular", "upper triangular"):
        a = np.tril(a) if assume_a.startswith("lower") else np.triu(a)
    elif assume_a not in (None, "gen", "general"):
        raise unsupported(f"assume_a={assume_a!r} cannot be traced.", "Leave it out.")
    return linalg.solved(
        as_array(a.mT if transposed else a), as_array(b), lower=False, transposed=False
    )


@register_name("scipy.linalg.inv")
def inv(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: Any = None,
    lower: bool = False,
) -> Any:
    a = given(a, check_finite)
    if assume_a is None:
        return linalg.inv(a)
    return solve(a, linalg.identities(a), lower, check_finite=False, assume_a=assume_a)


# The array-API wrappers go straight to NumPy's compiled loops.
for _package in ("scipy._lib", "sklearn.externals"):
    register_name(f"{_package}.array_api_compat.numpy.linalg.solve")(
        lambda a, b: linalg.solve(a, b)
    )


@register_name("scipy.linalg.det")
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return linalg.det(doubles(given(a, check_finite)))


# A Padé approximant of this degree is exact to a float64 up to this 1-norm (Higham, 2005).
PADE_DEGREE, PADE_REACH = 13, 5.37


@register_name("scipy.linalg.expm")
def expm(A: Any) -> Any:
    """Halve the matrix until it is small, approximate, and square as often."""
    matrices = given(A)
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise LinAlgError("expm needs square matrices")
    norm = abs(stop_gradient(matrices)).sum(-2, keepdims=True).max(-1, keepdims=True, initial=0)
    halvings = np.ceil(
        np.log2(np.where((norm > PADE_REACH) & np.isfinite(norm), norm / PADE_REACH, 1))
    )
    a, m = doubles(matrices) * np.exp2(-halvings), PADE_DEGREE
    weights = [math.comb(m, k) / math.perm(2 * m, k) for k in range(m + 1)]
    square = a @ a
    powers = [linalg.identities(a), square, fourth := square @ square, fourth @ square]

    def part(own: list[float]) -> Any:
        low, high = (sum(map(np.multiply, x, y)) for x, y in [(own, powers), (own[4:], powers[1:])])
        return low + powers[3] @ high

    even, odd = part(weights[::2]), a @ part(weights[1::2])
    result = fori_loop(
        0,
        halvings.max(initial=0).astype(int),
        lambda i, x: np.where(i < halvings, x @ x, x),
        linalg.solve(even - odd, even + odd),
    )
    return result.astype(matrices.dtype)
