"""The factorisations of `scipy.linalg`, and what is solved with them."""

import functools
from typing import Any

import numpy as np

from nbtrace.core.errors import located, unsupported
from nbtrace.frontend.overloads.numpy import linalg
from nbtrace.frontend.overloads.scipy.linalg import cholesky, given, matrix, solve_triangular
from nbtrace.frontend.overloads.scipy.routines import routine, scipy
from nbtrace.frontend.tracers.registry import register_name
from nbtrace.frontend.tracers.values import as_array, python_number
from nbtrace.frontend.transforms.derivatives import stop_gradient

_PIVOT = np.dtype(np.int32)


def _refuse_options(name: str, **options: Any) -> None:
    for option, is_given in options.items():
        if is_given:
            cause = f"scipy.linalg.{name} cannot be traced with this `{option}`."
            raise unsupported(cause, "Leave it out, and write its effect separately.")


# Eigenvalues


def _with_signs_of(function: Any, operands: list[Any], vectors: Any) -> Any:
    """LAPACK's drivers choose the vectors' signs differently, so SciPy's own is asked for them."""
    (theirs,) = routine("eigenvectors", lambda *own: function(*own)[1], operands, [vectors])
    overlap = (stop_gradient(vectors).conj() * theirs).sum(-2, keepdims=True)
    return vectors * np.where(overlap == 0, 1, np.sign(overlap))


@register_name("scipy.linalg.eigh")
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: Any = None,
) -> Any:
    """With two matrices, the Cholesky factor of the second reduces it to a problem with one."""
    _refuse_options("eigh", subset_by_value=subset_by_value is not None)
    operands = [given(x, check_finite) for x in (a, b) if x is not None]
    if b is None:
        values, vectors = linalg.eigh(operands[0], "L" if lower else "U")
    else:
        a, b = (x if lower else x.mT.conj() for x in operands)
        a = np.tril(a, -1) + np.tril(a, -1).mT.conj() + np.triu(np.tril(a.real))
        root = cholesky(b, True, check_finite=False)
        divided = functools.partial(solve_triangular, root, lower=True, check_finite=False)
        reduced = divided(divided(a).mT.conj()) if type == 1 else root.mT.conj() @ a @ root
        values, vectors = linalg.eigh(as_array(reduced))
        vectors = root @ vectors if type == 3 else divided(vectors, trans="C")
    if subset_by_index is not None:
        first, last = map(int, subset_by_index)
        if not 0 <= first <= last < values.shape[-1]:
            raise ValueError(located("Requested eigenvalue indices are not valid."))
        values, vectors = values[..., first : last + 1], vectors[..., first : last + 1]
    if eigvals_only:
        return values
    options = {"lower": lower, "type": type, "subset_by_index": subset_by_index, "driver": driver}
    own = functools.partial(scipy("linalg.eigh"), check_finite=False, **options)
    return values, _with_signs_of(own, operands, vectors)


@register_name("scipy.linalg.eigh_tridiagonal")
def eigh_tridiagonal(
    d: Any,
    e: Any,
    eigvals_only: bool = False,
    select: str = "a",
    select_range: Any = None,
    check_finite: bool = True,
    tol: float = 0.0,
    lapack_driver: str = "auto",
) -> Any:
    """It goes through the whole matrix."""
    _refuse_options("eigh_tridiagonal", select=select[0] == "v", tol=tol)
    d, e = given(d, check_finite), given(e, check_finite)
    values, vectors = linalg.eigh(np.diag(d) + np.diag(e, -1))
    kept = slice(None) if select[0] == "a" else slice(select_range[0], select_range[1] + 1)
    if eigvals_only:
        return values[kept]
    options = {"select": select, "select_range": select_range, "lapack_driver": lapack_driver}
    own = functools.partial(scipy("linalg.eigh_tridiagonal"), **options)
    return values[kept], _with_signs_of(own, [d, e], vectors[:, kept])


@register_name("scipy.linalg.eig")
def eig(
    a: Any,
    b: Any = None,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    homogeneous_eigvals: bool = False,
) -> Any:
    _refuse_options("eig", b=b is not None, left=left, homogeneous_eigvals=homogeneous_eigvals)
    values, vectors = linalg.complex_eig(a := given(a, check_finite))
    if right and not a.type.is_complex and linalg.are_real(values):
        vectors = vectors.real
    return (values, vectors) if right else values


# Orthogonal factors


@register_name("scipy.linalg.svd")
def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    _refuse_options("svd", lapack_driver=lapack_driver != "gesdd" and compute_uv)
    factors = linalg.svd(given(a, check_finite), full_matrices, compute_uv)
    return tuple(factors) if compute_uv else factors


@register_name("scipy.linalg.qr")
def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> Any:
    _refuse_options("qr", mode=mode not in ("full", "qr", "r", "economic"))
    a, order = given(a, check_finite), []
    if pivoting:
        like = [(_PIVOT, matrix(a).shape[1:])]
        order = routine(
            "qr", lambda a: scipy("linalg.qr")(a, mode="r", pivoting=True)[1], [a], like
        )
        a = a[:, order[0]]
    q, r = linalg.qr(a, "reduced")
    if mode != "economic" and (extra := a.shape[-2] - r.shape[-2]):
        r = np.concatenate([r, np.zeros((*r.shape[:-2], extra, r.shape[-1]), r.dtype)], -2)
        q = q if mode == "r" else linalg.qr(a, "complete")[0]
    return (r, *order) if mode == "r" else (q, r, *order)


@register_name("scipy.linalg.lstsq")
def lstsq(
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: Any = None,
) -> Any:
    a, b = matrix(given(a, check_finite)), given(b, check_finite)
    if a.shape[0] != b.shape[0]:
        raise ValueError(located("Shape mismatch: a and b should have the same number of rows"))
    cutoff = np.finfo(np.result_type(a, b)).eps if cond is None else cond
    x, residues, rank, values = linalg.least_squares(a, b, cutoff, keeps_axis=False)
    if lapack_driver == "gelsy":
        residues, values = np.array([], x.dtype), None
    return x, residues, python_number(rank), values


@register_name("scipy.linalg.pinv")
def pinv(
    a: Any,
    *,
    atol: Any = None,
    rtol: Any = None,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Any:
    a = given(a, check_finite)
    cutoff = max(a.shape[-2:]) * np.finfo(a.dtype).eps if rtol is None else rtol
    if atol is None and not return_rank:
        return linalg.pinv(a, cutoff)
    values = linalg.svdvals(stop_gradient(a))
    cutoff = cutoff + (atol or 0.0) / values[..., 0]
    rank = (values > (cutoff * values[..., 0])[..., None]).sum(-1)
    return (linalg.pinv(a, cutoff), rank) if return_rank else linalg.pinv(a, cutoff)


@register_name("scipy.linalg.pinvh")
def pinvh(
    a: Any,
    atol: Any = None,
    rtol: Any = None,
    lower: bool = True,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Any:
    a = given(a, check_finite) if lower else given(a, check_finite).mT.conj()
    whole = np.tril(a) + np.tril(a, -1).mT.conj()
    return pinv(whole, atol=atol, rtol=rtol, return_rank=return_rank, check_finite=False)


@register_name("scipy.linalg.norm")
def norm(
    a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Any:
    """Of a whole vector, SciPy gives the length as a Python float, and without overflow."""
    a = given(a, check_finite)
    if ord not in (None, 2) or a.ndim != 1 or axis is not None or keepdims or not a.size:
        return linalg.norm(a, ord, axis, keepdims)
    top = abs(stop_gradient(a)).max()
    is_extreme = (top > np.sqrt(np.finfo(a.dtype).max) / 2**20) | (
        top < np.finfo(a.dtype).tiny ** 0.4
    )
    scale = np.where(is_extreme & (top > 0) & np.isfinite(top), top, 1)
    return python_number(linalg.norm(a / scale) * scale)


# Elimination


def _order_of(pivots: np.ndarray, count: int) -> np.ndarray:
    """LAPACK's pivots are exchanges. This is the order of the rows after them all."""
    order = np.arange(count)
    for row, other in enumerate(pivots):
        order[[row, other]] = order[[other, row]]
    return order


def _rows_in_order(pivots: Any, count: int) -> Any:
    own = functools.partial(_order_of, count=count)
    return routine("pivots", own, [pivots], [(np.dtype(int), (count,))])[0]


def _factored(a: Any) -> list[Any]:
    """Both triangles in one matrix, the pivots, and the rows' order."""

    def factor(a: np.ndarray) -> Any:
        both, pivots, _ = scipy("linalg.get_lapack_funcs")("getrf", [a])(a)
        return both, pivots, _order_of(pivots, len(a))

    like = [a, (_PIVOT, (min(a.shape),)), (np.dtype(int), a.shape[:1])]
    return routine("lu_factor", factor, [a], like, _lu_adjoint)


def _lu_adjoint(a: Any, both: Any, pivots: Any, order: Any, bar: Any, *_: Any) -> list[Any]:
    """What lies beside or below the leading square follows from that by a triangular solve."""
    k = min(a.shape)
    square, right, below = both[:k, :k].conj().T, both[:k, k:].conj().T, both[k:, :k].conj().T
    by_lower = functools.partial(solve_triangular, square, unit_diagonal=True, check_finite=False)
    by_upper = functools.partial(solve_triangular, square.T, check_finite=False)
    to_right = by_lower(bar[:k, k:]) if a.shape[1] > k else bar[:k, k:]
    to_below = by_upper(bar[k:, :k].T).T if a.shape[0] > k else bar[k:, :k]
    lower_bar = np.tril(bar[:k, :k] - to_right @ right, -1)
    upper_bar = np.triu(bar[:k, :k] - below @ to_below)
    middle = np.tril((np.triu(square, 1) + np.eye(k)) @ lower_bar, -1)
    middle = middle + np.triu(upper_bar @ np.tril(square))
    corner = by_upper(by_lower(middle).T).T
    whole = np.hstack([corner, to_right]) if a.shape[1] > k else np.vstack([corner, to_below])
    return [whole[np.argsort(order)]]


@register_name("scipy.linalg.lu_factor")
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return tuple(_factored(matrix(given(a, check_finite)))[:2])


@register_name("scipy.linalg.lu")
def lu(
    a: Any,
    permute_l: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    p_indices: bool = False,
) -> Any:
    both, _, order = _factored(a := matrix(given(a, check_finite)))
    rows, k, places = len(a), min(a.shape), np.argsort(order)
    lower, upper = np.tril(both[:, :k], -1) + np.eye(rows, k, dtype=a.dtype), np.triu(both[:k])
    if permute_l:
        return lower[places], upper
    permutation = (places[:, None] == np.arange(rows)).astype(a.real.dtype)
    return places.astype(_PIVOT) if p_indices else permutation, lower, upper


@register_name("scipy.linalg.lu_solve")
def lu_solve(
    lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    both, b = matrix(given(lu_and_piv[0])), given(b, check_finite)
    order = _rows_in_order(as_array(lu_and_piv[1]), len(both))
    by_upper = functools.partial(solve_triangular, both, trans=trans, check_finite=False)
    by_lower = functools.partial(by_upper, lower=True, unit_diagonal=True)
    if b.shape[0] != len(both):
        raise ValueError(located(f"Shapes of lu {both.shape} and b {b.shape} are incompatible"))
    return by_lower(by_upper(b))[np.argsort(order)] if trans else by_upper(by_lower(b[order]))
