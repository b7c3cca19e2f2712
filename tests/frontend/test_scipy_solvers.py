"""SciPy's solvers take traced functions and derivatives as they are."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize

import nbtrace as nt

TIMES = np.linspace(0, 2, 40)
DECAY = 2 * np.exp(-1.5 * TIMES)


def traced(fn):
    return nt.trace(fn, backend="numpy")


either = pytest.mark.parametrize("wrap", [traced, lambda fn: fn], ids=["traced", "eager"])


def bowl(x, centre, weight):
    return np.sum(np.cosh(x - centre)) + weight * (x[0] - x[1]) ** 2


@either
@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "SLSQP"])
def test_minimize(wrap, method):
    both = wrap(nt.value_and_grad(bowl))
    found = optimize.minimize(both, [0, 3], (1, 0.5), method, jac=True, tol=1e-12)
    np.testing.assert_allclose(found.x, 1, rtol=1e-5)


@either
@pytest.mark.parametrize("method", ["Newton-CG", "trust-ncg", "trust-krylov", "trust-constr"])
@pytest.mark.parametrize(("name", "transform"), [("hessp", nt.hvp), ("hess", nt.hessian)])
def test_minimize_with_curvature(wrap, method, name, transform):
    both, second = wrap(nt.value_and_grad(bowl)), {name: wrap(transform(bowl))}
    found = optimize.minimize(both, [0, 3], (1, 0.5), method, jac=True, tol=1e-9, **second)
    np.testing.assert_allclose(found.x, 1, rtol=1e-5)


@either
@pytest.mark.parametrize("method", ["trf", "lm"])
@pytest.mark.parametrize("kind", [np.array, np.ndarray.tolist, pd.Series])
def test_least_squares(wrap, method, kind):
    def residuals(p, ts, y):
        return y - p[0] * np.exp(-p[1] * np.asarray(ts))

    fn, jac, data = wrap(residuals), wrap(nt.jacobian(residuals)), (kind(TIMES), kind(DECAY))
    found = optimize.least_squares(fn, [1, 1], jac, method=method, args=data)
    np.testing.assert_allclose(found.x, [2, 1.5], rtol=1e-6)


def test_curve_fit_reads_the_signature():
    model = traced(lambda t, a, b: a * np.exp(-b * t))
    np.testing.assert_allclose(optimize.curve_fit(model, TIMES, DECAY)[0], [2, 1.5], rtol=1e-6)


@either
def test_root(wrap):
    def equations(x):
        return [x[0] ** 3 - 8, x[0] * x[1] - 6]

    found = optimize.root(wrap(equations), [1.0, 1.0], jac=wrap(nt.jacobian(equations)))
    np.testing.assert_allclose(found.x, [2, 3], rtol=1e-6)


def forced(t, state, rate):
    x, y = state
    return [-rate * x, x * t - 0 * y]


def falling(t, state, rate):
    return [state[1], -10 if t >= 0 else 0]


@pytest.mark.parametrize("method", ["Radau", "BDF", "LSODA"])
@pytest.mark.parametrize(
    ("rhs", "vectorized", "end"),
    [
        (forced, False, [np.exp(-1), 3 - 2 / np.e]),
        (forced, True, [np.exp(-1), 3 - 2 / np.e]),
        (falling, False, [-2, -8]),
    ],
)
def test_solve_ivp(method, rhs, vectorized, end):
    fn, jac = traced(rhs), traced(nt.jacobian(rhs, 1))
    options = {"jac": jac, "args": (1,), "vectorized": vectorized, "rtol": 1e-7, "atol": 1e-9}
    found = integrate.solve_ivp(fn, (0, 1), [1, 2], method, **options)
    np.testing.assert_allclose(found.y[:, -1], end, rtol=1e-5)
    assert max(fn.stats.traces, jac.stats.traces) <= 3  # one for each type of `t`


@either
def test_an_int_among_the_results_has_a_row_of_zeros(wrap):
    rows = wrap(nt.jacobian(falling, 1))(0.5, np.ones(2), 1)
    np.testing.assert_array_equal(rows, np.array([[0.0, 1], [0, 0]]), strict=True)
