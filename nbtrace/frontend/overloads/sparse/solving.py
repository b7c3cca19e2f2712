"""Sparse linear systems and eigenvalues. SciPy solves, and `implicit` differentiates."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtrace.control.implicit import Inverse
from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.overloads.numpy.composite import floats, forbid
from nbtrace.frontend.overloads.scipy.routines import scipy
from nbtrace.frontend.overloads.solvers.calls import (
    in_scipy,
    refuse_options,
    require_traced,
    solver,
    users,
    warn_if,
)
from nbtrace.frontend.overloads.sparse.matrices import Sparse, as_sparse, is_sparse
from nbtrace.frontend.overloads.sparse.storage import scipy_sparse
from nbtrace.frontend.tracers.context import name_of
from nbtrace.frontend.tracers.deferred import unwrapped
from nbtrace.frontend.tracers.registry import Overload, finder
from nbtrace.frontend.tracers.values import as_array, lift, python_number
from nbtrace.frontend.transforms.closures import Closure, closure, tracer_of
from nbtrace.frontend.transforms.derivatives import vjp
from nbtrace.frontend.transforms.factors import Factors
from nbtrace.frontend.transforms.implicit import with_inverse
from nbtrace.ops.external import external
from nbtrace.ops.sparse import Pattern


def _square(A: Any) -> Sparse:
    own = as_sparse(A, scipy_sparse().csc_array)
    if own.shape[0] != own.shape[1]:
        raise ValueError(located(f"matrix must be square (has shape {own.shape})"))
    return own


class Factorised:
    """What `splu` gives. Its adjoint solves reuse the factors."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("L", "U", "perm_r", "perm_c", "nnz"):
            raise AttributeError(f"'SuperLU' object has no attribute {name!r}")
        raise unsupported(f"`{name}` of sparse factors cannot be traced.", "Use their `solve`.")

    def __init__(self, matrix: Sparse, dtype: Any, **options: Any) -> None:
        self.shape, self._pattern = matrix.shape, matrix.pattern
        self._entries = as_array(floats(matrix.entries).astype(np.result_type(dtype, np.float32)))
        self._factors = Factors(matrix.pattern, **options)
        self._token = self._factors.of(lift(self._entries))
        self.is_singular = tracer_of(self._token) < 0

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        b, is_flipped = as_array(unwrapped(rhs)), trans != "N"
        if b.ndim not in (1, 2) or b.shape[0] != self.shape[0]:
            raise ValueError(located(f"matrix - rhs dimension mismatch ({self.shape} - {b.shape})"))
        if trans == "T" and self._entries.type.is_complex:
            return self.solve(b.conj(), "H").conj()
        b, pattern = b.astype(self._entries.dtype, casting="same_kind"), self._pattern

        def residual(x: Any, entries: Any, b: Any, token: Any) -> Any:
            matrix = Sparse(scipy_sparse().coo_array, pattern, entries)
            return (matrix.conj().T if is_flipped else matrix) @ x - b

        def inverse(x: Array, own: Sequence[Array], v: Array, is_adjoint: bool) -> Array:
            return self._factors.divided(own[2], own[0], v, is_adjoint != is_flipped)

        operands = [lift(self._entries), lift(b), self._token]
        x = inverse(None, operands, operands[1], False)
        return with_inverse(x, _explicit(residual, x, operands), Inverse("splu", inverse))


def _explicit(residual: Callable[..., Any], x: Array, operands: Sequence[Array]) -> Closure:
    """With its operands in this order."""
    return Closure(closure(residual, [*map(tracer_of, (x, *operands))]).graph, operands)


@solver("sparse.linalg.spsolve")
def spsolve(A: Any, b: Any, permc_spec: Any = None, use_umfpack: bool = True) -> Any:
    require_traced(A, b)
    refuse_options("spsolve", "Give it a dense array.", b=is_sparse(b) and b.shape[1] > 1)
    matrix, b = _square(A), as_sparse(b).toarray() if is_sparse(b) else as_array(unwrapped(b))
    factors = Factorised(matrix, np.result_type(matrix.dtype, b.dtype), permc_spec=permc_spec)
    warn_if(
        factors.is_singular, "Matrix is exactly singular", scipy("sparse.linalg.MatrixRankWarning")
    )
    return factors.solve(b[:, 0] if b.ndim == 2 and b.shape[1] == 1 else b)


@solver("sparse.linalg.splu")
def splu(A: Any, permc_spec: Any = None, **options: Any) -> Factorised:
    """Even of a constant matrix, since its right-hand sides may be traced."""
    factors = Factorised(matrix := _square(A), matrix.dtype, permc_spec=permc_spec, **options)
    forbid(factors.is_singular, RuntimeError, "Factor is exactly singular")
    return factors


@dataclass(frozen=True)
class _Dividing:
    """A routine for `external`: to solve with factors that SciPy has already."""

    factors: Any
    trans: str

    def evaluate(self, *operands: np.ndarray) -> Sequence[Any]:
        (b,), size = operands, self.factors.shape[0]
        return [self.factors.solve(b.reshape(-1, size).T, self.trans).T.reshape(b.shape)]

    def pullback(self, needed: Any, operands: Any, results: Any, cotangents: Any) -> Sequence[Any]:
        adjoint = _Dividing(self.factors, "H" if self.trans == "N" else "N")
        return [adjoint.applied(cotangents[0].value)]

    def mapped(self) -> "_Dividing":
        return self

    def applied(self, b: Array) -> Array:
        return external(b, routine=self, types=((type_of(b).dtype, shape_of(b)),))[0]


@finder
def _find_solve(function: Any) -> Overload | None:
    factors = unwrapped(getattr(function, "__self__", None))
    if type(factors).__name__ != "SuperLU" or name_of(function) != "solve":
        return None

    def solve(rhs: Any, trans: str = "N") -> Any:
        dtype = factors.solve(np.zeros(np.shape(rhs), np.float32), trans).dtype
        b, flip = (
            as_array(rhs).astype(dtype, casting="same_kind").T,
            np.conj if trans == "T" else np.positive,
        )
        return flip(
            tracer_of(_Dividing(factors, "N" if trans == "N" else "H").applied(lift(flip(b))))
        ).T

    return Overload(solve)


@solver("sparse.linalg.norm")
def norm(x: Any, ord: Any = None, axis: Any = None) -> Any:
    require_traced(x)
    refuse_options(
        "norm", "Sum its `abs` or its `power`.", ord=ord not in (None, "fro"), axis=axis is not None
    )
    return np.linalg.norm(as_sparse(x).summed().entries)


@solver("sparse.linalg.spsolve_triangular")
def spsolve_triangular(A: Any, b: Any, lower: bool = True, *, unit_diagonal: bool = False) -> Any:
    require_traced(A, b)
    own = scipy_sparse().tril if lower else scipy_sparse().triu
    matrix = as_sparse(hooks.callee(own)(A, (-1 if lower else 1) * unit_diagonal))
    matrix = matrix + scipy_sparse().eye_array(matrix.shape[0]) if unit_diagonal else matrix
    b = as_array(unwrapped(b))
    factors = Factorised(
        _square(matrix), np.result_type(matrix.dtype, b.dtype), permc_spec="NATURAL"
    )
    forbid(factors.is_singular, np.linalg.LinAlgError, "A is singular: zero entry on diagonal.")
    return factors.solve(b)


@solver("sparse.linalg.factorized")
def factorized(A: Any) -> Any:
    return splu(A).solve


# Iterations


def _as_function(A: Any, like: Any) -> Closure:
    """Of a matrix, sparse or dense, or of a `LinearOperator`."""
    if isinstance(A, scipy("sparse.linalg.LinearOperator")):
        given = hooks.callee(getattr)(A, "_CustomLinearOperator__matvec_impl", None)
        return users(
            given or hooks.attribute(A, "matvec"),
            [like],
            (),
            lambda y: as_array(y).reshape(-1).astype(like.dtype),
        )
    matrix = as_sparse(A) if is_sparse(A) else as_array(A)
    return closure(lambda x: matrix @ x, [like])


def _iterative(name: str, is_symmetric: bool) -> None:
    def solve(
        A: Any, b: Any, x0: Any = None, *, M: Any = None, callback: Any = None, **options: Any
    ) -> Any:
        b = as_array(unwrapped(b))
        b = as_array(
            b.reshape(-1).astype(np.result_type(hooks.attribute(A, "dtype"), b.dtype, np.float32))
        )
        product = _as_function(A, b)
        require_traced(product, b, x0)
        refuse_options(name, callback=callback)
        guess = np.zeros_like(b) if x0 is None else as_array(x0).reshape(-1)
        helpers = [] if M is None else [_as_function(M, b)]

        def run(functions: Sequence[Closure], b: Any, guess: Any, **own: Any) -> list[Any]:
            def in_python(*given: Any) -> Any:
                *functions, b, guess = given
                kind = functools.partial(
                    scipy("sparse.linalg.LinearOperator"), b.shape * 2, dtype=b.dtype
                )
                A, M = (*map(kind, functions), None)[:2]
                return scipy(f"sparse.linalg.{name}")(A, b, guess, M=M, **options | own)

            return in_scipy(name, in_python, functions, [b, guess], [b, 0])

        x, info = run([product, *helpers], b, guess)
        count = len(product.captured)

        def residual(x: Any, *operands: Any) -> Any:
            return product.over([*map(lift, operands[:count])])(x) - operands[count]

        def inverse(x: Array, operands: Sequence[Array], v: Array, is_adjoint: bool) -> Array:
            functions = [product.over(operands[:count])]
            functions += [own.over(operands[count + 2 :]) for own in helpers]
            if is_adjoint and not is_symmetric:
                functions = [
                    closure(lambda y, f=f: vjp(f, y)[1](y)[0], [tracer_of(v)])
                    for f in functions[:1]
                ]
            y, failure = run(
                functions, tracer_of(v), np.zeros_like(tracer_of(v)), **_relative(options)
            )
            # The solver's own residual drifts from the true one where the matrix is singular.
            error, most = (
                functions[0](y) - tracer_of(v),
                max(100 * _relative(options)["rtol"], 1e-4),
            )
            is_solved = (failure == 0) & (abs(error).max() <= most * abs(tracer_of(v)).sum())
            return lift(np.where(is_solved & (tracer_of(operands[count + 1]) == 0), y, np.nan))

        operands = [
            *product.captured,
            lift(b),
            lift(info),
            *(x for own in helpers for x in own.captured),
        ]
        x = with_inverse(lift(x), _explicit(residual, lift(x), operands), Inverse(name, inverse))
        return x, python_number(info)

    solver(f"sparse.linalg.{name}")(solve)


def _relative(options: dict[str, Any]) -> dict[str, Any]:
    """An absolute tolerance is in the units of the right-hand side, and not of its cotangent."""
    return {"atol": 0.0, "rtol": options.get("rtol") or 1e-10}


for _name in ("cg", "gmres", "bicgstab", "lgmres"):
    _iterative(_name, _name == "cg")


# Eigenvalues


@solver("sparse.linalg.eigsh")
def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: Any = None,
    which: str = "LM",
    v0: Any = None,
    *,
    return_eigenvectors: bool = True,
    **options: Any,
) -> Any:
    """A pair's derivatives follow from its equation and its norm: a system with one more row."""
    require_traced(A, M)
    operator = scipy("sparse.linalg.LinearOperator")
    refuse_options(
        "eigsh", "Give it a matrix.", A=isinstance(A, operator), M=isinstance(M, operator)
    )
    size = (stiffness := _square(A)).shape[0]
    matrices = [stiffness, _square(scipy_sparse().eye_array(size) if M is None else M)]
    refuse_options(
        "eigsh", A=stiffness.dtype.kind == "c", OPinv=options.get("OPinv"), Minv=options.get("Minv")
    )
    entries = [as_array(x.entries.astype(float)) for x in matrices]

    def solve(a: Any, m: Any, shift: Any, *start: Any) -> Any:
        a, m = (own.pattern.csr(x) for own, x in zip(matrices, (a, m), strict=True))
        given = {"M": None if M is None else m, "sigma": None if sigma is None else shift}
        own = scipy("sparse.linalg.eigsh")
        values, vectors = own(a, k, which=which, v0=start[0] if start else None, **given, **options)
        if return_eigenvectors:
            return values, vectors
        # Without the vectors SciPy has another order, so that is asked for too.
        alone = own(a, k, which=which, return_eigenvectors=False, **given, **options)
        order = np.argsort(values)[np.argsort(np.argsort(alone))]
        return values[order], vectors[:, order]

    operands = [*entries, 0.0 if sigma is None else sigma, *([] if v0 is None else [v0])]
    values, vectors = in_scipy("eigsh", solve, [], operands, [np.zeros(k), np.zeros((size, k))])
    patterns = [x.pattern for x in matrices]
    pairs = [_eigenpair(np.append(vectors[:, i], values[i]), patterns, entries) for i in range(k)]
    vectors, values = np.stack([x[:-1] for x in pairs], 1), np.stack([x[-1] for x in pairs])
    return (values, vectors) if return_eigenvectors else values


def _eigenpair(pair: Any, patterns: Sequence[Pattern], entries: Sequence[Any]) -> Any:
    """The vector and then the value."""
    size, kind, (a, m) = len(pair) - 1, scipy_sparse().coo_array, patterns
    edge, last = np.arange(size), np.full(size, size)
    rows, columns = np.r_[a.rows, m.rows, edge, last], np.r_[a.columns, m.columns, last, edge]
    factors = Factors(Pattern((size + 1, size + 1), rows, columns))

    def residual(x: Any, of_a: Any, of_m: Any) -> Any:
        weighted = Sparse(kind, m, of_m) @ x[:-1]
        return np.append(
            Sparse(kind, a, of_a) @ x[:-1] - x[-1] * weighted, (1 - x[:-1] @ weighted) / 2
        )

    def inverse(pair: Array, operands: Sequence[Array], v: Array, is_adjoint: bool) -> Array:
        x, of_a, of_m = map(tracer_of, (pair, *operands))
        border = -(Sparse(kind, m, of_m) @ x[:-1])
        own = lift(np.concatenate([of_a, -x[-1] * of_m, border, border]))
        return factors.divided(factors.of(own), own, v, is_adjoint)

    operands = [*map(lift, entries)]
    return with_inverse(
        lift(pair), _explicit(residual, lift(pair), operands), Inverse("eigsh", inverse)
    )
