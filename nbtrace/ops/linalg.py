"""Factorisations and solvers of stacks of matrices in double precision, as NumPy computes them.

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
from nbtrace.ops.elementwise import (
    add,
    bitwise_and,
    bitwise_or,
    equal,
    isfinite,
    less,
    less_equal,
    stop_gradient,
    where,
)
from nbtrace.ops.matrices import Matrix, apply
from nbtrace.ops.reductions import broadcast_to, max_, sum_
from nbtrace.ops.sampling import Generator, draw
from nbtrace.ops.shapes import reshaped, transposed, untransposed
from nbtrace.ops.sources import filled, iota, size_as_array
from nbtrace.ops.ties import Ties, are_null, down, largest, nan_where, phase_slopes, with_phases

DOUBLE, COMPLEX = np.dtype(np.float64), np.dtype(np.complex128)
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
    dtypes: dict[int, np.dtype[Any]] | None = None,
) -> Primitive:
    """
    Args:
        shapes: From the shapes of one entry of each operand, to those of the results.
        function: NumPy's, which may raise `LinAlgError`.
        pull: From the operands, the results and their cotangents, to the operands' cotangents.
            Vectors are rows there, and numbers are matrices of one element.
        dtypes: By position, those of the results that do not have the first operand's.
    """

    def infer(*operands: Type, **attrs: Any) -> list[Type]:
        batch = operands[0].shape[:-2]
        require(all(x.dtype in (DOUBLE, COMPLEX) for x in operands), "it takes 64-bit floats")
        require(all(x.shape[: len(batch)] == batch for x in operands), "the batches differ")
        own = shapes(*(x.shape[len(batch) :] for x in operands), **attrs)
        kinds = ((dtypes or {}).get(at, operands[0].dtype) for at in range(len(own)))
        return [
            *(Type(x, batch + shape) for x, shape in zip(kinds, own, strict=True)),
            Type(BOOL, batch),
        ]

    def evaluate(*operands: np.ndarray, **attrs: Any) -> list[np.ndarray]:
        failed = np.zeros(operands[0].shape[:-2], bool)
        try:
            return [*function(*operands, **attrs), failed]
        except np.linalg.LinAlgError:
            types: Any = infer(*(Type(x.dtype, x.shape) for x in operands), **attrs)
        results = [np.full(type.shape, np.nan, type.dtype) for type in types[:-1]]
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


def _positive(rng: Generator, *batch: int, size: int, dtype: Any = DOUBLE) -> np.ndarray:
    x = draw(rng, *batch, size, size, dtype=dtype)
    return x @ x.mT.conj() + 3 * size * np.eye(size)


# For samples: a stack of matrices that are inlined, and one of matrices that are not.
_SQUARES = [((5,), 3, DOUBLE), ((2,), 8, DOUBLE), ((2,), 3, COMPLEX), ((), 6, COMPLEX)]


def _total(*terms: Cotangent) -> Cotangent:
    present = [term for term in terms if term]
    return sum(present[1:], present[0]) if present else None


# Solving


def _solve(a: np.ndarray, b: np.ndarray, *, lower: bool, transposed: bool) -> list[np.ndarray]:
    a = np.tril(a) if lower else a
    return [np.linalg.solve(a.mT.conj() if transposed else a, b)]


def solved(a: Matrix, b: Matrix, lower: bool = False, transposed: bool = False) -> Matrix:
    return Matrix(solve(a.value, b.value, lower=lower, transposed=transposed)[0])


def _pull_solve(
    a: Matrix, b: Matrix, x: Matrix, dx: Matrix, *, lower: bool, transposed: bool
) -> list[Cotangent]:
    db = solved(a, dx, lower, not transposed)
    # A column of `b` that is not used may hold anything.
    left, right = (x, db) if transposed else (db, x)
    attrs = {"batch": len(a.batch), "depth": 1, "wins": (not transposed, transposed)}
    da = -Matrix(chain_matmul(left.value, right.H.value, **attrs))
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


# x with a @ x == b, where only the `lower` triangle of `a` may count. If it is `transposed`, it is
# conjugated too.
solve = _linear_algebra(
    "solve",
    lambda a, b, **_: [b],
    _solve,
    _pull_solve,
    lambda rng: (
        (
            [
                _positive(rng, *batch, size=n, dtype=dtype)[..., :: 1 if lower else -1, :],
                draw(rng, *batch, n, m, dtype=dtype),
            ],
            {"lower": lower, "transposed": transposed},
        )
        for batch, n, m, transposed, dtype in [
            ((), 3, 1, False, DOUBLE),
            ((5,), 2, 3, True, DOUBLE),
            ((2,), 9, 2, True, DOUBLE),
            ((), 2, 2, True, COMPLEX),
        ]
        for lower in (False, True)
    ),
    Batching(_batch_solve, selective=True, mixed=True),
)


def _pull_slogdet(
    a: Matrix, sign: Matrix, size: Matrix, dsign: Cotangent, dsize: Cotangent
) -> list[Cotangent]:
    """The sign's slope is 0, but NaN where it jumps: there `sign * exp(size)` must not get 0."""
    turn = dsign and (phase_slopes(sign, dsign).times_i() if a.is_complex else dsign * 0)
    factor = _total(dsize, turn)
    return [factor and solved(a, a.identity(), transposed=True) * factor]


# The determinant's sign, and the logarithm of its size.
slogdet = _linear_algebra(
    "slogdet",
    lambda a: [(), ()],
    np.linalg.slogdet,
    _pull_slogdet,
    lambda rng: (([draw(rng, *batch, n, n, dtype=dtype)], {}) for batch, n, dtype in _SQUARES),
    dtypes={1: DOUBLE},
)


# Symmetric and Hermitian matrices, of which one triangle is read


def _in_triangle(da: Matrix, upper: bool = False) -> Matrix:
    """An element off the diagonal stands for two."""
    return da.by_side(0, da.real, da + da.H) if upper else da.by_side(da + da.H, da.real, 0)


def _row_numbers(x: Matrix) -> Matrix:
    return Matrix(reshaped(iota(shape=(x.rows,)), (x.rows, 1)))


def _in_row(x: Matrix, row: Dim) -> Matrix:
    return apply(equal, _row_numbers(x), Matrix.scalar(size_as_array(row)))


def _pull_cholesky(a: Matrix, root: Matrix, droot: Matrix) -> list[Cotangent]:
    inner = root.H @ droot.lower()
    half = solved(root, inner.by_side(inner, inner * 0.5, 0), lower=True, transposed=True)
    return [_in_triangle(solved(root, half.H, lower=True, transposed=True))]


cholesky = _linear_algebra(
    "cholesky",
    lambda a: [a],
    lambda a: [np.linalg.cholesky(a)],
    _pull_cholesky,
    lambda rng: (([_positive(rng, *batch, size=n, dtype=x)], {}) for batch, n, x in _SQUARES),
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
    if dvectors and a.is_complex:
        is_pivot = _in_row(a, a.rows - 1 if upper else 0)
        dvectors = with_phases(vectors, dvectors, phase_slopes(vectors, dvectors), is_pivot)
    left = _total(
        dvalues and vectors * ties.of_values(dvalues),
        dvectors and vectors @ (ties.inverse_gaps() * (vectors.H @ ties.of_vectors(dvectors))),
    )
    return [left and _in_triangle(left @ vectors.H, upper)]


# Only its derivative reads `rounding`, the precision in which the user has computed the matrix.
eigh = _linear_algebra(
    "eigh",
    lambda a, upper, rounding: [a[:1], a],
    lambda a, upper, rounding: np.linalg.eigh(a, "U" if upper else "L"),
    _pull_eigh,
    lambda rng: (
        ([draw(rng, 2, n, n, dtype=dtype)], {"upper": upper, "rounding": EPSILON})
        for n, upper, dtype in [
            (3, True, DOUBLE),
            (8, False, DOUBLE),
            (3, True, COMPLEX),
            (4, False, COMPLEX),
        ]
    ),
    dtypes={0: DOUBLE},
)


# General square matrices


def _pull_eig(
    a: Matrix,
    values: Matrix,
    vectors: Matrix,
    dvalues: Cotangent,
    dvectors: Cotangent,
    rounding: float,
) -> list[Cotangent]:
    """Each vector has the length 1, and its largest entry is real.

    Where two values meet, rounding may part them by its square root, and there may be no slope. So
    whatever tells such values apart, or uses their vectors, gets NaN. So does any use of values
    whose vectors have met too.
    """
    fixed, ones = apply(stop_gradient, values), a.by_side(1, 1, 1)
    is_near = apply(less_equal, abs(fixed - fixed.T), largest(abs(fixed)) * 4 * rounding**0.5)
    terms = []
    if dvalues:
        slopes = apply(stop_gradient, dvalues)
        differ = apply(less, largest(abs(slopes)) * rounding**0.3, abs(slopes - slopes.T))
        basis = apply(stop_gradient, vectors)
        is_defective = apply(less, 0.99, a.by_side(1, 0, 1).real * abs(basis.H @ basis))
        is_apart = down(apply(bitwise_and, is_near, apply(bitwise_or, differ, is_defective)))
        terms.append(a.by_side(0, nan_where(is_apart, dvalues), 0))
    if dvectors:
        sizes = abs(apply(stop_gradient, vectors).real)
        sizes = apply(where, apply(equal, apply(stop_gradient, vectors).imag, 0), sizes, 0)
        top = Matrix.row(max_(sizes.value, axes=(len(a.batch),)))
        rows = apply(where, apply(equal, sizes, top), _row_numbers(a), 0)
        is_pivot = apply(equal, _row_numbers(a), Matrix.row(max_(rows.value, axes=(len(a.batch),))))
        along = down(vectors.conj() * dvectors)
        own = with_phases(vectors, dvectors, along.imag, is_pivot) - vectors * along.real
        is_tied = apply(less, 1, down(apply(where, is_near, ones.real, 0)))
        gaps = apply(where, is_near, 1, (values - values.T).conj())
        inner = vectors.H @ nan_where(is_tied, own, unless_zero=True)
        terms.append(apply(where, is_near, 0, inner / gaps))
    middle = _total(*terms)
    da = middle and solved(vectors, middle @ vectors.H, transposed=True)
    return [da if a.is_complex or not da else da.real]


# Its results are complex, even where NumPy's are not.
eig = _linear_algebra(
    "eig",
    lambda a, rounding: [a[:1], a],
    lambda a, rounding: [x.astype(COMPLEX) for x in np.linalg.eig(a)],
    _pull_eig,
    lambda rng: (([draw(rng, 2, 4, 4, dtype=x)], {"rounding": EPSILON}) for x in (DOUBLE, COMPLEX)),
    dtypes={0: COMPLEX, 1: COMPLEX},
)


# Rectangular matrices


def _thin(basis: Matrix, dbasis: Cotangent, count: Dim) -> tuple[Matrix, Cotangent]:
    """The first columns of a complete basis, and their cotangent with that of the others in it.

    One further column is determined by the first, if it is real. Of several, LAPACK's choice has no
    derivative that we could know, and whatever depends on it gets NaN.
    """
    if basis.columns == count:
        return basis, dbasis
    first, rest = basis.split(count)
    if dbasis is None:
        return first, None
    dfirst, drest = dbasis.split(count)
    if rest.columns == 1 and not basis.is_complex:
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
        dq += a.split(count)[1] @ dwide.H
    inner = square @ dsquare.H - dq.H @ q
    total = dq + q @ inner.by_side(inner, inner.real, inner.H)
    da = solved(square.H, total.H, lower=True, transposed=True).H
    return [da if a.columns == count else da.beside(q @ dwide)]


def _rectangles(rng: Generator) -> Iterator[tuple[np.ndarray, bool]]:
    """Each with whether its complete factors have derivatives."""
    for shape, complete in [((2, 4, 3), True), ((7, 4), False), ((3, 4), True), ((4, 7), False)]:
        yield draw(rng, *shape), complete
    for shape in [(4, 3), (2, 6)]:
        yield draw(rng, *shape, dtype=COMPLEX), False


qr = _linear_algebra(
    "qr",
    lambda a, complete: [(a[0], k := a[0] if complete else dims.minimum(*a)), (k, a[1])],
    lambda a, complete: np.linalg.qr(a, "complete" if complete else "reduced"),
    _pull_qr,
    lambda rng: (([a], {"complete": flag}) for a, flag in _rectangles(rng)),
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
    (u, du), (v, dv) = _thin(u, du, s.columns), _thin(vt.H, dvt and dvt.H, s.columns)
    ties, turn = Ties(s, rounding), None
    if a.is_complex and (du or dv):
        # Each pair of vectors is turned until the first entry of the shorter one is real.
        du, dv = du or u.by_side(0, 0, 0), dv or v.by_side(0, 0, 0)
        of_u, of_v = phase_slopes(u, du), phase_slopes(v, dv)
        if dims.is_nonnegative(a.rows - a.columns) or a.columns == s.columns:
            dv, turn = with_phases(v, dv, of_u + of_v, _in_row(v, 0)), of_u
        else:
            du, turn = with_phases(u, du, of_u + of_v, _in_row(u, 0)), -of_v
        turn = nan_where(are_null(s), turn, unless_zero=True) / apply(where, are_null(s), 1, s)

    def through(basis: Matrix, dbasis: Matrix) -> Matrix:
        """The cotangent of `a`, or of its transpose, times the other basis."""
        inner = basis.H @ (dbasis := ties.of_vectors(dbasis))
        turned = basis @ (ties.inverse_gaps(s * s) * (inner - inner.H) * s)
        if basis.rows == basis.columns:
            return turned
        # The vector of a value of 0 may point anywhere, and so may the slope of that value.
        is_null = are_null(s)
        rest = (dbasis - basis @ inner) * apply(where, is_null, 0, 1 / apply(where, is_null, 1, s))
        nans = (nan_where(is_null, x, unless_zero=True) - x for x in (dbasis, ds) if x)
        return sum(nans, turned + rest)

    left = _total(ds and u * ties.of_values(ds), du and through(u, du), turn and u * turn.times_i())
    return [_total(left and left @ v.H, dv and u @ through(v, dv).H)]


svd = _linear_algebra(
    "svd",
    _svd_shapes,
    lambda a, complete, rounding: np.linalg.svd(a, complete),
    _pull_svd,
    lambda rng: (([a], {"complete": flag, "rounding": EPSILON}) for a, flag in _rectangles(rng)),
    dtypes={1: DOUBLE},
)


def _pull_pinv(a: Matrix, cutoff: Matrix, p: Matrix, dp: Matrix) -> list[Cotangent]:
    """Unlike that of the SVD, this holds where singular values are equal."""
    if dims.estimate(a.rows) > dims.estimate(a.columns):  # keep the square products small
        tall, wide = dp.H @ (p @ p.H), p.H @ (p @ dp.H)
        return [tall - a @ (p @ tall) + wide - wide @ (p @ a) - p.H @ (dp @ p.H), None]
    tall, wide = (dp.H @ p) @ p.H, (p.H @ p) @ dp.H
    return [tall - (a @ p) @ tall + wide - (wide @ p) @ a - (p.H @ dp) @ p.H, None]


# Singular values count if they are above the second operand's share of the largest.
pinv = _linear_algebra(
    "pinv",
    lambda a, cutoff: [a[::-1]],
    lambda a, cutoff: [np.linalg.pinv(a, cutoff)],
    _pull_pinv,
    lambda rng: (([a, np.full(a.shape[:-2], 1e-9)], {}) for a, _ in [*_rectangles(rng)][::2]),
)

LINEAR_ALGEBRA = (solve, slogdet, cholesky, eigh, eig, qr, svd, pinv)
