"""Matrix equations, and functions of matrices. Each one's adjoint is such an equation too."""

import functools
from typing import Any

import numpy as np

from nbtrace.core.errors import located, unsupported
from nbtrace.frontend.overloads.numpy.composite import decided, doubles
from nbtrace.frontend.overloads.scipy.linalg import expm, given, matrix
from nbtrace.frontend.overloads.scipy.routines import routine, scipy
from nbtrace.frontend.tracers.registry import register_name
from nbtrace.frontend.tracers.values import as_array
from nbtrace.frontend.transforms.derivatives import stop_gradient


def _h(x: Any) -> Any:
    return x.conj().T


def _square(x: Any) -> Any:
    if matrix(x := as_array(np.atleast_2d(given(x, True)))).shape[0] != x.shape[1]:
        raise ValueError(located("expected a square matrix"))
    return x


def _sylvester(a: Any, b: Any, q: Any) -> Any:
    def adjoint(a: Any, b: Any, q: Any, x: Any, bar: Any) -> list[Any]:
        pulled = _sylvester(_h(a), _h(b), bar)
        return [lambda: -pulled @ _h(x), lambda: -_h(x) @ pulled, pulled]

    dtype = np.result_type(a, b, q)
    operands = [as_array(x).astype(dtype) for x in (a, b, q)]
    own, failure = scipy("linalg.solve_sylvester"), "the equation could not be solved"
    return routine("solve_sylvester", own, operands, operands[2:], adjoint, failure)[0]


@register_name("scipy.linalg.solve_sylvester")
def solve_sylvester(a: Any, b: Any, q: Any) -> Any:
    a, b, q = _square(a), _square(b), matrix(given(q))
    if q.shape != (len(a), len(b)):
        raise ValueError(located("the shape of q does not fit those of a and b"))
    return _sylvester(a, b, q)


@register_name("scipy.linalg.solve_continuous_lyapunov")
def solve_continuous_lyapunov(a: Any, q: Any) -> Any:
    return solve_sylvester(a := _square(a), _h(a), _square(q))


def _stein(a: Any, q: Any) -> Any:
    """The solution of `a @ x @ a.H - x + q == 0`, for a stable `a`, by Cayley's transform."""
    inverse = np.linalg.inv(a + np.eye(len(a)))
    turned = np.eye(len(a)) - 2 * inverse
    return _sylvester(turned, _h(turned), -2 * inverse @ q @ _h(inverse))


def _riccati(
    name: str, a: Any, b: Any, q: Any, r: Any, e: Any = None, s: Any = None, balanced: bool = True
) -> Any:
    if e is not None:
        cause = f"scipy.linalg.{name} cannot be traced with `e`."
        raise unsupported(cause, "Multiply `a` and `b` by its inverse first.")
    a, b, q, r = _square(a), matrix(as_array(np.atleast_2d(given(b, True)))), _square(q), _square(r)
    operands = [a, b, q, r, as_array(np.zeros_like(b) if s is None else np.atleast_2d(given(s)))]

    def solve(a: Any, b: Any, q: Any, r: Any, cross: Any) -> Any:
        return scipy(f"linalg.{name}")(
            a, b, q, r, s=None if s is None else cross, balanced=balanced
        )

    def adjoint(a: Any, b: Any, q: Any, r: Any, s: Any, x: Any, bar: Any) -> list[Any]:
        """A change of the data moves the solution by a Lyapunov equation of the closed loop."""
        bar, is_discrete = (bar + _h(bar)) / 2, "discrete" in name
        weight, pull = (r + _h(b) @ x @ b, x @ a) if is_discrete else (r, x)
        gain = np.linalg.solve(weight, _h(b) @ pull + _h(s))
        closed = a - b @ gain
        pulled = _stein(closed, bar) if is_discrete else _sylvester(closed, _h(closed), -bar)
        of_a = 2 * x @ (closed @ pulled if is_discrete else pulled)
        return [of_a, -of_a @ _h(gain), pulled, gain @ pulled @ _h(gain), -2 * pulled @ _h(gain)]

    like, failure = [(np.result_type(*operands), a.type.shape)], "Failed to find a finite solution."
    return routine(name, solve, operands, like, adjoint, failure)[0]


for _name in ("solve_continuous_are", "solve_discrete_are"):
    register_name(f"scipy.linalg.{_name}")(functools.partial(_riccati, _name))


# Functions of matrices. Each is computed in complex numbers, and says whether SciPy's is real.


def _function(name: str, a: Any, adjoint: Any) -> list[Any]:
    def evaluate(a: np.ndarray) -> Any:
        return (result := scipy(f"linalg.{name}")(a)), np.isrealobj(result)

    like = [(np.result_type(a, np.complex64), as_array(a).type.shape), (np.dtype(bool), ())]
    return routine(name, evaluate, [a], like, adjoint, f"{name} has failed")


def _root(a: Any) -> list[Any]:
    return _function("sqrtm", a, lambda a, x, _, bar, __: [_sylvester(_h(x), _h(x), bar)])


def _logarithm(a: Any) -> list[Any]:
    def adjoint(a: Any, x: Any, _: Any, bar: Any, __: Any) -> list[Any]:
        """A derivative in a direction is a corner of the function of a block matrix."""
        size = abs(stop_gradient(bar)).max() / abs(stop_gradient(a)).max()
        size = np.where(size > 0, size, 1)
        block = np.block([[_h(a), bar / size], [np.zeros_like(bar), _h(a)]])
        return [size * _logarithm(block)[0][: len(a), len(a) :]]

    return _function("logm", a, adjoint)


def _real_if_scipys_is(results: list[Any], a: Any) -> Any:
    result, is_real = results
    way_out = "Convert the matrix with `.astype(complex)`."
    return result.real.copy() if not a.type.is_complex and decided(is_real[()], way_out) else result


@register_name("scipy.linalg.sqrtm")
def sqrtm(A: Any) -> Any:
    return _real_if_scipys_is(_root(a := _square(A)), a)


@register_name("scipy.linalg.logm")
def logm(A: Any) -> Any:
    return _real_if_scipys_is(_logarithm(a := doubles(_square(A))), a)


@register_name("scipy.linalg.fractional_matrix_power")
def fractional_matrix_power(A: Any, t: Any) -> Any:
    if isinstance(t, int | np.integer):
        return np.linalg.matrix_power(_square(A), t)
    return expm(t * logm(A))


# Structured matrices, which SciPy makes with strides that reach outside an array


@register_name("scipy.linalg.toeplitz")
def toeplitz(c: Any, r: Any = None) -> Any:
    c = as_array(np.atleast_1d(as_array(c)))
    r = c.conj() if r is None else np.atleast_1d(as_array(r))
    values = np.concatenate([c[..., ::-1], r[..., 1:]], -1)
    return np.lib.stride_tricks.sliding_window_view(values, r.shape[-1], -1)[..., ::-1, :].copy()


@register_name("scipy.linalg.circulant")
def circulant(c: Any) -> Any:
    return toeplitz(c := as_array(np.atleast_1d(as_array(c))), np.roll(c[..., ::-1], 1, -1))


@register_name("scipy.linalg.solve_toeplitz")
def solve_toeplitz(c_or_cr: Any, b: Any, check_finite: bool = True) -> Any:
    """It goes through the whole matrix."""
    parts = c_or_cr if type(c_or_cr) is tuple else [c_or_cr]
    return np.linalg.solve(
        toeplitz(*(given(x, check_finite) for x in parts)), given(b, check_finite)
    )
