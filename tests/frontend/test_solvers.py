"""Derivatives through SciPy's solvers, against closed forms and SciPy's differences."""

import math

import numpy as np
import pytest
from scipy import integrate, optimize
from scipy.integrate import odeint, quad, solve_ivp
from support import normal

import nbtrace as nt

P = np.array([1.1, 0.7, 0.4])
TIMES = np.linspace(0, 3, 7)
TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def hunted(t, y, a, b):
    return [a * y[0] - y[0] * y[1], y[0] * y[1] - b * y[1] + 0.1 * np.sin(t)]


def path(p, **options):
    return solve_ivp(hunted, (0, 3), [1.0, p[2]], args=(p[0], p[1]), **options)


def event(level, terminal=True, direction=0):
    def function(t, y, *args):
        return y[0] - level

    function.terminal, function.direction = terminal, direction
    return function


def landing(p):
    ground = event(0.0, direction=-1)
    fall = solve_ivp(
        lambda t, y: [y[1], -9 * p[0] - p[1] * y[1]], (0, 9), [0, 9 * p[2]], events=ground, **TIGHT
    )
    return fall.t_events[0][0] + fall.y_events[0][0, 1] + fall.t[-1] * fall.y[1, -1]


def reactions(y, t, k):
    return [
        -k[0] * y[0] / 25 + 1e4 * y[1] * y[2],
        k[0] * y[0] / 25 - 1e4 * y[1] * y[2] - 3e7 * k[1] * y[1] ** 2,
        3e7 * k[1] * y[1] ** 2,
    ]


def system(x, p):
    return [x[0] ** 3 + x[1] - p[0], x[1] + np.sin(x[0] * p[1]) - p[2]]


def bowl(x, p):
    return np.sum((x - p[:2]) ** 2) + p[2] * x[0] ** 2 * x[1] ** 2


def decay(t, a, b):
    return a * np.exp(-b * t)


def halving(p):
    low, high = 0.0, 2.0
    while high - low > 1e-14:
        middle = (low + high) / 2
        low, high = (middle, high) if middle**3 + p[1] * middle < p[0] else (low, middle)
    return low


DATA = decay(TIMES, 2, 0.6) + normal(7) / 20
FINE = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}

LOSSES = {
    **{
        method: lambda p, method=method: np.sum(
            path(p, method=method, t_eval=TIMES, **TIGHT).y ** 2
        )
        for method in ("RK45", "DOP853", "Radau")
    },
    "last state": lambda p: path(p, **TIGHT).y[0, -1],
    "times": lambda p: solve_ivp(
        hunted, (p[2], 3 * p[0]), [1, 0.5], args=(1, 1), t_eval=[1 + p[1], 3 * p[0]], **TIGHT
    ).y.sum(),
    "backwards": lambda p: solve_ivp(
        lambda t, y: -p[0] * y * t, (2, 0), p, t_eval=[1, 0], **TIGHT
    ).y.sum(),
    "dense output": lambda p: (
        path(p, dense_output=True, max_step=0.5, rtol=1e-9, atol=[1e-9, 1e-11])
        .sol(TIMES * p[1])
        .sum()
    ),
    "complex": lambda p: (
        solve_ivp(lambda t, y: -1j * p[0] * y[::-1], (0, 2), [1 + 0j, p[1]], **TIGHT).y[0, -1].imag
    ),
    "terminal event": landing,
    "other events": lambda p: (
        path(p, events=event(p[0], terminal=False), **TIGHT).t_events[0].sum()
    ),
    "stiff": lambda p: odeint(
        reactions, [1, 0, 0], [0, 1, 40], (p,), rtol=1e-10, atol=1e-14, mxstep=9999
    )[:, 0].sum(),
    "brentq": lambda p: optimize.brentq(lambda x: x**3 + p[1] * x - p[0], 0, 2),
    "bisect": lambda p: optimize.bisect(lambda x, a: math.cos(x) - a * x, 0, 2, p[0], 1e-15),
    "secant": lambda p: optimize.newton(lambda x: x * np.exp(x) - p, np.ones(3), tol=1e-12).sum(),
    "halley": lambda p: optimize.newton(
        lambda x: x * x - p[0], 1, lambda x: 2 * x, fprime2=lambda x: 2
    ),
    "root_scalar": lambda p: (
        optimize.root_scalar(lambda x: x**3 - p[0], bracket=[0, 2]).root
        + optimize.root_scalar(lambda x: x**3 - p[1], x0=1.0).root
    ),
    "fsolve": lambda p: optimize.fsolve(system, [1, 0], (p,), xtol=1e-13) @ [1, 2],
    "root": lambda p: optimize.root(lambda x: system(x, p), [1, 0], method="lm", tol=1e-14).x[0],
    "fixed_point": lambda p: optimize.fixed_point(
        lambda x: np.cos(x * p), np.ones(3), xtol=1e-13
    ).sum(),
    "minimize": lambda p: optimize.minimize(bowl, [0, 0], (p,), jac="cs", tol=1e-12).x @ [1, 2],
    "bounds": lambda p: (
        optimize.minimize(bowl, [0, 0], (p,), jac="cs", bounds=[(None, p[2]), (0, 5)], tol=1e-14).x
        @ [1, 2]
    ),
    "minimize_scalar": lambda p: (
        optimize.minimize_scalar(lambda x: np.cosh(x - p[0]) + p[1] * x * x).fun
    ),
    "least_squares": lambda p: optimize.least_squares(
        lambda x: decay(TIMES * p[0], *x) - DATA,
        [1, 1],
        "cs",
        loss="soft_l1",
        f_scale=p[2] / 9,
        **FINE,
    ).x[1],
    "curve_fit": lambda p: sum(
        x.sum()
        for x in optimize.curve_fit(decay, TIMES, DATA ** p[0], sigma=1 + p[1] * TIMES, **FINE)
    ),
    "implicit": lambda p: nt.implicit(halving, lambda x, p: x**3 + p[1] * x - p[0])(p),
    "quad": lambda p: quad(lambda x: math.exp(-p[0] * x * x), p[2], 3 * p[1])[0],
    "infinite": lambda p: (
        quad(lambda x, a: np.exp(-a * x * x), -np.inf, np.inf, p[0])[0]
        + quad(lambda x: x**-2, np.inf, p[1])[0]
    ),
    "singular": lambda p: quad(lambda x: np.cos(p[0] * x) / np.sqrt(x), 0, p[1])[0],
    "kink": lambda p: quad(lambda x: abs(x - 0.5) * p[0] + (x > 0.5), 0, p[1], points=[0.5])[0],
    "quad_vec": lambda p: integrate.quad_vec(lambda x: np.sin(p * x), 0, p[0])[0] @ [1, 2, 3],
    "fixed_quad": lambda p: integrate.fixed_quad(lambda x: np.sin(p[0] * x), 0, p[1], n=7)[0],
    "dblquad": lambda p: integrate.dblquad(
        lambda y, x: np.exp(-p[0] * x * y), 0, p[1], 0, lambda x: p[2] + x
    )[0],
}


def differences(f, x, h=1e-4):
    """Of the fourth order, so that a long step can hide a solver's noise."""
    steps = h * np.eye(len(x))
    return np.array(
        [(8 * (f(x + s) - f(x - s)) - f(x + 2 * s) + f(x - 2 * s)) / (12 * h) for s in steps]
    )


@pytest.mark.sampled(one_in=8, with_all=1)
@pytest.mark.parametrize("name", LOSSES)
def test_value_and_gradient(name):
    loss, step = LOSSES[name], nt.trace(nt.value_and_grad(LOSSES[name]))
    for p in (P, 1.05 * P):
        value, gradient = step(p)
        np.testing.assert_allclose(value, loss(p), 1e-6)
        np.testing.assert_allclose(gradient, differences(loss, p, 1e-3), 1e-4, 1e-5)
    assert step.stats.traces == 1


@pytest.mark.sampled(one_in=6, with_all=2)
@pytest.mark.parametrize("name", ["brentq", "terminal event", "RK45", "fsolve", "implicit", "quad"])
def test_other_transforms(name):
    loss, points = LOSSES[name], np.stack([P, 1.05 * P])
    gradient = nt.trace(nt.grad(loss))
    np.testing.assert_allclose(nt.grad(loss)(P), gradient(P), 1e-6)
    np.testing.assert_allclose(nt.grad(nt.trace(loss))(P), gradient(P), 1e-6)
    np.testing.assert_allclose(
        nt.trace(lambda p: nt.jvp(loss, [p], [P])[1])(P), gradient(P) @ P, 1e-6
    )
    np.testing.assert_allclose(
        nt.trace(nt.hessian(loss))(P), differences(gradient, P, 1e-3), 1e-4, 1e-4
    )
    np.testing.assert_allclose(
        nt.trace(nt.vmap(nt.grad(loss)))(points), [*map(gradient, points)], 1e-6
    )


@pytest.mark.sampled(one_in=3, with_all=1)
@pytest.mark.parametrize("method", ["RK23", "RK45", "DOP853"])
def test_an_explicit_method_takes_scipys_steps(method):
    got, expected = nt.trace(lambda p: path(p, method=method))(P), path(P, method=method)
    assert type(got) is type(expected) and got.keys() == expected.keys()
    for name in ("t", "y"):
        np.testing.assert_allclose(got[name], expected[name], 1e-9)
    for name in ("status", "success", "message", "sol", "t_events", "njev"):
        assert got[name] == expected[name] and type(got[name]) is type(expected[name])


@pytest.mark.slow
def test_the_gradient_is_accurate_where_only_the_sensitivities_move():
    def rest(force):
        return solve_ivp(
            lambda t, y: [y[1], force - 100 * y[0]], (0, 5), [0, 0], rtol=1e-8, atol=1e-10
        ).y[0, -1]

    np.testing.assert_allclose(nt.trace(nt.grad(rest))(0.0), (1 - np.cos(50)) / 100, 1e-4)
    flat = nt.trace(nt.grad(lambda a: quad(lambda x: np.sin(a * np.cos(40 * x)), 0, 3)[0]))
    np.testing.assert_allclose(flat(0.0), np.sin(120) / 40, 1e-6)


@pytest.mark.slow
def test_a_failure_is_reported_as_scipy_reports_it():
    def explodes(p):
        own = solve_ivp(lambda t, y: p * y * y, (0, 3), [1.0], t_eval=TIMES)
        return own.y, own.success, own.status, own.message

    compiled = nt.trace(explodes)
    for p in (0.1, 0.6):
        (y, *rest), (expected, *told) = compiled(np.float64(p)), explodes(p)
        np.testing.assert_allclose(y, expected, 1e-9)
        assert rest == told
    with pytest.raises(ValueError, match="different signs"):
        nt.trace(lambda p: optimize.brentq(lambda x: x * x + p, 0, 1))(np.float64(1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "loss",
    [
        lambda p: optimize.fsolve(lambda x: x * x + 1 + p, [1.0])[0],
        lambda p: optimize.brentq(lambda x: x**3 - p, -1, 2, maxiter=500),
        lambda p: optimize.fsolve(lambda x: x**2 - p, [1.0])[0],
        lambda p: optimize.minimize(
            lambda x: np.cosh(x - 5 - p).sum(), [0.0], options={"maxiter": 1}
        ).x[0],
        lambda p: nt.implicit(lambda p: 1.0, lambda x, p: x - p)(p),
    ],
)
def test_no_finite_gradient_without_a_simple_solution(loss):
    assert not np.isfinite(nt.grad(loss)(0.0))


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("compiled", [lambda f: f, nt.trace])
def test_implicit_takes_foreign_code_containers_and_captured_values(compiled):
    def cube_root(a):
        def solve(scale):
            return {
                "x": np.frompyfunc(lambda y: float(y) ** (1 / 3), 1, 1)(np.asarray(a * scale)) * 1.0
            }

        return nt.implicit(solve, lambda own, scale: own["x"] ** 3 - a * scale)(2.0)["x"]

    third = compiled(nt.vmap(nt.grad(nt.grad(nt.grad(cube_root)))))(P)
    np.testing.assert_allclose(third, 2 ** (1 / 3) * 10 / 27 * P ** (-8 / 3))
