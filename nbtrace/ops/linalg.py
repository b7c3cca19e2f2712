"""Factorisations and solvers of stacks of float64 matrices, in which NumPy computes them all.

None raises. Each has a last result that says for which matrices it has failed, and the caller
checks that. So they are pure: one that is not needed is dropped, and two alike are merged.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, Primitive, Sample, shape_of
from nbtrace.core.rules import Batching, Custom, Linearized
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.loops import require
from nbtrace.ir.types import BOOL, Type
from nbtrace.ops.chain import is_nonzero
from nbtrace.ops.chain_matmul import chain_matmul
from nbtrace.ops.elementwise import add, isfinite, where
from nbtrace.ops.matrices import Matrix, apply
from nbtrace.ops.reductions import broadcast_to, sum_
from nbtrace.ops.sampling import Generator, draw
from nbtrace.ops.shapes import reshaped, transposed, untransposed
from nbtrace.ops.sources import filled
from nbtrace.ops.ties import Ties, are_null, nan_where

DOUBLE = np.dtype(np.float64)
EPSILON = float(np.finfo(DOUBLE).eps)

Cotangent = Matrix | None


def _as_matrix(x: Array, batch: Shape) -> Matrix:
    return [Matrix.scalar, Matrix.row, Matrix][len(shape_of(x)) - len(batch)](x)


def _linear_algebra(
    name: str,
    shapes: Callable[..., Sequence[Shape]],
    function: Callable[..., Sequence[Any]],
    pull: Callable[..., Sequence[Cotangent]],
    samples: Callable[[Generator], Iterator[Sample]],
    batching: Batching | None = None,
) -> Primitive:
    """
    Args:
        shapes: From the shapes of one entry of each operand, to those of the results.
        function: NumPy's, which may raise `LinAlgError`.
        pull: From the operands, the results and their cotangents, to the operands' cotangents.
            Vectors are rows there, and numbers are matrices of one element.
    """

    def infer(*operands: Type, **attrs: Any) -> list[Type]:
        batch = operands[0].shape[:-2]
        require(all(x.dtype == DOUBLE for x in operands), "it takes float64 alone")
        require(all(x.shape[: len(batch)] == batch for x in operands), "the batches differ")
        own = shapes(*(x.shape[len(batch) :] for x in operands), **attrs)
        return [*(Type(DOUBLE, batch + shape) for shape in own), Type(BOOL, batch)]

    def evaluate(*operands: np.ndarray, **attrs: Any) -> list[np.ndarray]:
        failed = np.zeros(operands[0].shape[:-2], bool)
        try:
            return [*function(*operands, **attrs), failed]
        except np.linalg.LinAlgError:
            types: Any = infer(*(Type(x.dtype, x.shape) for x in operands), **attrs)
        results = [np.full(type.shape, np.nan) for type in types[:-1]]
        for at in np.ndindex(failed.shape):
            try:
                parts = function(*(x[at] for x in operands), **attrs)
                for result, part in zip(results, parts, strict=True):
                    result[at] = part
            except np.linalg.LinAlgError:
                failed[at] = True
        return [*results, failed]

    def linearize(operands: Sequence[Array], needed: Sequence[bool], **attrs: Any) -> Linearized:
        results, batch = primitive(*operands, **attrs), shape_of(operands[0])[:-2]

        def pullback(cotangents: Sequence[Array | None]) -> list[Array | None]:
            values = [*operands, *results[:-1], *cotangents[:-1]]
            pulled = pull(*(x if x is None else _as_matrix(x, batch) for x in values), **attrs)
            if not batch:
                return [x and x.value for x in pulled]
            # A matrix of a stack whose results are all unused may hold anything.
            given = (is_nonzero(x) for x in cotangents[:-1] if x is not None)
            is_used = Matrix.scalar(functools.reduce(add, map(by_matrix, given)))
            return [
                x and apply(where, apply(add, is_used, apply(isfinite, x)), x, 0).value
                for x in pulled
            ]

        def by_matrix(flags: Array) -> Array:
            return sum_(flags, axes=tuple(range(len(batch), len(shape_of(flags)))))

        return Linearized(results, pullback)

    primitive: Primitive = Primitive(
        name,
        infer=infer,
        evaluate=evaluate,
        derivative=Custom(linearize),
        batching=batching or Batching(lambda *operands, **attrs: primitive(*operands, **attrs)),
        samples=samples,
        variadic=True,
    )
    return primitive


def _positive(rng: Generator, *batch: int, size: int) -> np.ndarray:
    x = draw(rng, *batch, size, size)
    return x @ x.mT + 3 * size * np.eye(size)


def _total(*terms: Cotangent) -> Cotangent:
    present = [term for term in terms if term]
    return sum(present[1:], present[0]) if present else None


# Solving


def _solve(a: np.ndarray, b: np.ndarray, *, lower: bool, transposed: bool) -> list[np.ndarray]:
    a = np.tril(a) if lower else a
    return [np.linalg.solve(a.mT if transposed else a, b)]


def solved(a: Matrix, b: Matrix, lower: bool = False, transposed: bool = False) -> Matrix:
    return Matrix(solve(a.value, b.value, lower=lower, transposed=transposed)[0])


def _pull_solve(
    a: Matrix, b: Matrix, x: Matrix, dx: Matrix, *, lower: bool, transposed: bool
) -> list[Cotangent]:
    db = solved(a, dx, lower, not transposed)
    # A column of `b` that is not used may hold anything.
    left, right = (x, db) if transposed else (db, x)
    attrs = {"batch": len(a.batch), "depth": 1, "wins": (not transposed, transposed)}
    da = -Matrix(chain_matmul(left.value, right.T.value, **attrs))
    return [da.lower() if lower else da, db]


def solve_each(a: Array, b: Array, **attrs: bool) -> list[Array]:
    """Leading axes that only `b` has become further columns, so that `a` is factorised once."""
    extra, rank = len(shape_of(b)) - len(shape_of(a)), len(shape_of(b))
    order = (*range(extra, rank), *range(extra))
    moved = transposed(b, order)
    shape, kept = shape_of(moved), rank - extra - 1
    x, failed = solve(a, reshaped(moved, (*shape[:kept], dims.product(shape[kept:]))), **attrs)
    return [untransposed(reshaped(x, shape), order), failed]


def _batch_solve(flags: Sequence[bool], a: Array, b: Array, **attrs: bool) -> Any:
    if not flags[0]:
        return solve_each(a, b, **attrs), [True, False]
    return solve(a, broadcast_to(b, shape_of(a)[:-1] + shape_of(b)[-1:]), **attrs), [True, True]


# x with a @ x == b, where only the `lower` triangle of `a` may count, and it may be `transposed`.
solve = _linear_algebra(
    "solve",
    lambda a, b, **_: [b],
    _solve,
    _pull_solve,
    lambda rng: (
        (
            [
                _positive(rng, *batch, size=n)[..., :: 1 if lower else -1, :],
                draw(rng, *batch, n, m),
            ],
            {"lower": lower, "transposed": transposed},
        )
        for batch, n, m, transposed in [((), 3, 1, False), ((5,), 2, 3, True), ((2,), 9, 2, True)]
        for lower in (False, True)
    ),
    Batching(_batch_solve, selective=True, mixed=True),
)


def _pull_slogdet(
    a: Matrix, sign: Matrix, size: Matrix, dsign: Cotangent, dsize: Cotangent
) -> list[Cotangent]:
    """The sign's slope is 0, but NaN where it jumps: there `sign * exp(size)` must not get 0."""
    factor = _total(dsize, dsign and dsign * 0)
    return [factor and solved(a, a.identity(), transposed=True) * factor]


# The determinant's sign, and the logarithm of its size.
slogdet = _linear_algebra(
    "slogdet",
    lambda a: [(), ()],
    np.linalg.slogdet,
    _pull_slogdet,
    lambda rng: (([draw(rng, *batch, n, n)], {}) for batch, n in [((5,), 3), ((2,), 8)]),
)


# Symmetric matrices, of which one triangle is read


def _in_triangle(da: Matrix, upper: bool = False) -> Matrix:
    """An element off the diagonal stands for two."""
    return da.by_side(0, da, da + da.T) if upper else da.by_side(da + da.T, da, 0)


def _pull_cholesky(a: Matrix, root: Matrix, droot: Matrix) -> list[Cotangent]:
    inner = root.T @ droot.lower()
    half = solved(root, inner.by_side(inner, inner * 0.5, 0), lower=True, transposed=True)
    return [_in_triangle(solved(root, half.T, lower=True, transposed=True))]


cholesky = _linear_algebra(
    "cholesky",
    lambda a: [a],
    lambda a: [np.linalg.cholesky(a)],
    _pull_cholesky,
    lambda rng: (([_positive(rng, *batch, size=n)], {}) for batch, n in [((5,), 3), ((2,), 8)]),
)


def _pull_eigh(
    a: Matrix,
    values: Matrix,
    vectors: Matrix,
    dvalues: Cotangent,
    dvectors: Cotangent,
    upper: bool,
    rounding: float,
) -> list[Cotangent]:
    ties = Ties(values, rounding)
    left = _total(
        dvalues and vectors * ties.of_values(dvalues),
        dvectors and vectors @ (ties.inverse_gaps() * (vectors.T @ ties.of_vectors(dvectors))),
    )
    return [left and _in_triangle(left @ vectors.T, upper)]


# Only its derivative reads `rounding`, the precision in which the user has computed the matrix.
eigh = _linear_algebra(
    "eigh",
    lambda a, upper, rounding: [a[:1], a],
    lambda a, upper, rounding: np.linalg.eigh(a, "U" if upper else "L"),
    _pull_eigh,
    lambda rng: (
        ([draw(rng, 2, n, n)], {"upper": upper, "rounding": EPSILON})
        for n, upper in [(3, True), (8, False)]
    ),
)


# Rectangular matrices


def _thin(basis: Matrix, dbasis: Cotangent, count: Dim) -> tuple[Matrix, Cotangent]:
    """The first columns of a complete basis, and their cotangent with that of the others in it.

    One further column is determined by the first. Of several, LAPACK's choice has no derivative
    that we could know, and whatever depends on it gets NaN.
    """
    if basis.columns == count:
        return basis, dbasis
    first, rest = basis.split(count)
    if dbasis is None:
        return first, None
    dfirst, drest = dbasis.split(count)
    if rest.columns == 1:
        return first, dfirst - rest @ (drest.T @ first)
    everywhere = Matrix(filled(Type(BOOL, (1, 1)), True))
    return first, dfirst + nan_where(everywhere, drest, unless_zero=True).total()


def _pull_qr(
    a: Matrix, q: Matrix, r: Matrix, dq: Cotangent, dr: Cotangent, complete: bool
) -> list[Cotangent]:
    count = dims.minimum(a.rows, a.columns)
    q, dq = _thin(q, dq, count)
    dr = dr.T.lower().split(count)[0].T if dr else r.by_side(0, 0, 0).T.split(count)[0].T
    (square, _), (dsquare, dwide) = r.T.split(count)[0].T.split(count), dr.split(count)
    dq = dq or q.by_side(0, 0, 0)
    if a.columns != count:
        dq += a.split(count)[1] @ dwide.T
    inner = square @ dsquare.T - dq.T @ q
    total = dq + q @ inner.by_side(inner, inner, inner.T)
    da = solved(square.T, total.T, lower=True, transposed=True).T
    return [da if a.columns == count else da.beside(q @ dwide)]


_RECTANGLES = [((2, 4, 3), True), ((7, 4), False), ((3, 4), True), ((4, 7), False)]

qr = _linear_algebra(
    "qr",
    lambda a, complete: [(a[0], k := a[0] if complete else dims.minimum(*a)), (k, a[1])],
    lambda a, complete: np.linalg.qr(a, "complete" if complete else "reduced"),
    _pull_qr,
    lambda rng: (([draw(rng, *shape)], {"complete": flag}) for shape, flag in _RECTANGLES),
)


def _svd_shapes(a: Shape, complete: bool, rounding: float) -> list[Shape]:
    count = dims.minimum(*a)
    return [(a[0], a[0] if complete else count), (count,), (a[1] if complete else count, a[1])]


def _pull_svd(
    a: Matrix,
    u: Matrix,
    s: Matrix,
    vt: Matrix,
    du: Cotangent,
    ds: Cotangent,
    dvt: Cotangent,
    complete: bool,
    rounding: float,
) -> list[Cotangent]:
    (u, du), (v, dv) = _thin(u, du, s.columns), _thin(vt.T, dvt and dvt.T, s.columns)
    ties = Ties(s, rounding)

    def through(basis: Matrix, dbasis: Matrix) -> Matrix:
        """The cotangent of `a`, or of its transpose, times the other basis."""
        inner = basis.T @ (dbasis := ties.of_vectors(dbasis))
        turned = basis @ (ties.inverse_gaps(s * s) * (inner - inner.T) * s)
        if basis.rows == basis.columns:
            return turned
        # The vector of a value of 0 may point anywhere, and so may the slope of that value.
        is_null = are_null(s)
        rest = (dbasis - basis @ inner) * apply(where, is_null, 0, 1 / apply(where, is_null, 1, s))
        nans = (nan_where(is_null, x, unless_zero=True) - x for x in (dbasis, ds) if x)
        return sum(nans, turned + rest)

    left = _total(ds and u * ties.of_values(ds), du and through(u, du))
    return [_total(left and left @ v.T, dv and u @ through(v, dv).T)]


svd = _linear_algebra(
    "svd",
    _svd_shapes,
    lambda a, complete, rounding: np.linalg.svd(a, complete),
    _pull_svd,
    lambda rng: (
        ([draw(rng, *shape)], {"complete": flag, "rounding": EPSILON})
        for shape, flag in _RECTANGLES
    ),
)


def _pull_pinv(a: Matrix, cutoff: Matrix, p: Matrix, dp: Matrix) -> list[Cotangent]:
    """Unlike that of the SVD, this holds where singular values are equal."""
    if dims.estimate(a.rows) > dims.estimate(a.columns):  # keep the square products small
        tall, wide = dp.T @ (p @ p.T), p.T @ (p @ dp.T)
        return [tall - a @ (p @ tall) + wide - wide @ (p @ a) - p.T @ (dp @ p.T), None]
    tall, wide = (dp.T @ p) @ p.T, (p.T @ p) @ dp.T
    return [tall - (a @ p) @ tall + wide - (wide @ p) @ a - (p.T @ dp) @ p.T, None]


# Singular values count if they are above the second operand's share of the largest.
pinv = _linear_algebra(
    "pinv",
    lambda a, cutoff: [a[::-1]],
    lambda a, cutoff: [np.linalg.pinv(a, cutoff)],
    _pull_pinv,
    lambda rng: (([draw(rng, *s), np.full(s[:-2], 1e-9)], {}) for s, _ in _RECTANGLES[::3]),
)

LINEAR_ALGEBRA = (solve, slogdet, cholesky, eigh, qr, svd, pinv)
