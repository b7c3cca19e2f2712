"""Banded systems. In LAPACK's storage, `ab[upper + i - j, j]` is the matrix's `a[i, j]`."""

import functools
from typing import Any

import numpy as np

from nbtrace.core.errors import located
from nbtrace.frontend.overloads.scipy.linalg import given, matrix
from nbtrace.frontend.overloads.scipy.routines import routine, scipy
from nbtrace.frontend.tracers.dispatch import tracers_among
from nbtrace.frontend.tracers.registry import register_name
from nbtrace.frontend.tracers.values import as_array


def shifted(x: Any, by: int) -> Any:
    """`result[i] = x[i + by]` along the first axis, and zero where that has no such entry."""
    count, others = min(abs(by), len(x)), [(0, 0)] * (x.ndim - 1)
    if by >= 0:
        return np.pad(x[count:], [(0, count), *others])
    return np.pad(x[: len(x) - count], [(count, 0), *others])


def _adjoint_band(ab: Any, upper: int) -> Any:
    """That of the conjugate transpose."""
    return np.stack([shifted(ab[row], upper - row) for row in reversed(range(len(ab)))]).conj()


def _solved(lower: int, upper: int, ab: Any, b: Any) -> Any:
    def adjoint(ab: Any, b: Any, x: Any, bar: Any) -> list[Any]:
        pulled = as_array(_solved(upper, lower, _adjoint_band(ab, upper), bar))

        def of_band() -> Any:
            rows = (shifted(pulled, row - upper) * x.conj() for row in range(len(ab)))
            return -np.stack([own.reshape(len(x), -1).sum(1) for own in rows])

        return [of_band, pulled]

    own = functools.partial(scipy("linalg.solve_banded"), (lower, upper), check_finite=False)
    like = [(np.result_type(ab, b), as_array(b).type.shape)]
    return routine("solve_banded", own, [ab, b], like, adjoint, "singular matrix")[0]


@register_name("scipy.linalg.solve_banded")
def solve_banded(
    l_and_u: Any,
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    (lower, upper), ab, b = (
        map(int, l_and_u),
        matrix(given(ab, check_finite)),
        given(b, check_finite),
    )
    if ab.shape != (lower + upper + 1, b.shape[0]) or b.ndim > 2:
        raise ValueError(located("the shapes of ab and b do not fit each other, or the diagonals"))
    return _solved(lower, upper, ab, b)


def _as_lower(ab: Any, is_lower: bool) -> Any:
    return ab if is_lower else _adjoint_band(ab, len(ab) - 1)


@register_name("scipy.linalg.solveh_banded")
def solveh_banded(
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Any:
    ab = _as_lower(matrix(given(ab, check_finite)), lower)
    factor = functools.partial(scipy("linalg.cholesky_banded"), lower=True, check_finite=False)
    routine("cholesky_banded", factor, [ab], [ab], failure="the matrix is not positive definite")
    whole = np.concatenate([_adjoint_band(ab, 0)[:-1], ab[:1].real, ab[1:]])
    return solve_banded((len(ab) - 1, len(ab) - 1), whole, b, check_finite=check_finite)


@register_name("scipy.linalg.cho_solve_banded")
def cho_solve_banded(
    cb_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    root = _as_lower(matrix(given(cb_and_lower[0], check_finite)), cb_and_lower[1])
    half = solve_banded((len(root) - 1, 0), root, b, check_finite=check_finite)
    return _solved(0, len(root) - 1, _adjoint_band(root, 0), half)


@register_name("scipy.linalg.get_lapack_funcs")
def get_lapack_funcs(names: Any, arrays: Any = (), *args: Any, **kwargs: Any) -> Any:
    """It reads only the arrays' dtypes."""
    specimens = [
        np.empty(0, x.dtype) if any(True for _ in tracers_among([x])) else x for x in arrays
    ]
    return scipy("linalg.get_lapack_funcs")(names, specimens, *args, **kwargs)


def _gbsv(lower: int, upper: int, ab: Any, b: Any, **overwrite: Any) -> tuple[Any, ...]:
    """As splines call it. They use the solution alone."""
    return None, None, _solved(lower, upper, as_array(ab)[lower:], as_array(b)), 0


for _name in ("dgbsv", "zgbsv"):
    register_name(f"scipy.linalg._flapack.{_name}")(_gbsv)
