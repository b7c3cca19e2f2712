"""Solvers on functions that jump or bend, against closed forms."""

import numpy as np
import pytest
from scipy.integrate import odeint, quad, solve_ivp
from scipy.optimize import brentq, minimize_scalar

import nbtrace as nt

TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def last(slope, start=(0.0,), end=6):
    return solve_ivp(slope, (0, end), start, **TIGHT).y[0, -1]


def in_turn(t, y, level):
    """The comparison is inside a loop that must run in order."""
    total = 0.0
    for i in range(40):
        total = 0.5 * total + (i == 39) * (1.0 if y[0] < level else 0.25)
    return [total]


def in_a_long_branch(t, y, stop):
    if t > 1:
        if t < stop:
            return [np.linalg.solve(np.eye(6), np.ones(6)).mean()]
        return [0.0]
    return [0.0]


def decay(rate):
    return solve_ivp(lambda t, y: -rate * y, (0, 3), [1.0], dense_output=True, **TIGHT).sol


def area(rate):
    solution = decay(rate)
    return quad(lambda t: solution(t)[0], 0, 2)[0]


def swing(angle):
    return quad(lambda t: 1 / np.sqrt(2 * (np.cos(t) - np.cos(angle))), 0, angle)[0]


# Each with a point, and its slope there.
CASES = {
    "infusion": (lambda stop: last(lambda t, y: (t < stop) - 0.3 * y), 2.0, np.exp(-1.2)),
    "jump in an integrand": (lambda c: quad(lambda x: 1.0 if x < c else x, 0, 1)[0], 0.5, 0.5),
    "saturation": (lambda cap: last(lambda t, y: [0.0 if y[0] >= cap else 1.0]), 0.5, 1.0),
    "sawtooth": (lambda period: quad(lambda t: t % period, 0, 1.3, limit=200)[0], 0.5, 0.4),
    "stiff": (
        lambda lag: odeint(lambda y, t: (t > lag) - 0.3 * y, [0.0], [0, 6], **TIGHT)[-1, 0],
        2.0,
        -np.exp(-1.2),
    ),
    "table": (lambda k: last(lambda t, y: [np.arange(9.0)[int(k * t)]], end=2.5), 1.0, 3.0),
    "loop": (lambda level: last(lambda t, y: in_turn(t, y, level)), 2.0, 0.75),
    "branch": (lambda stop: last(lambda t, y: in_a_long_branch(t, y, stop)), 2.0, 1.0),
    "continuous": (
        lambda k: last(lambda t, y: np.where(y > k, 1 + y - k, 1), end=2),
        1.0,
        1 - np.e,
    ),
    "break point": (lambda c: quad(lambda x: x if x > c else 1, 0, 1, points=[c])[0], 0.2, 0.8),
    "singular limit": (swing, 0.3, 0.05951774),
    "empty span": (lambda end: last(lambda t, y: -y, [1.0], end), 0.0, -1.0),
    "dense output": (area, 1.0, 3 * np.exp(-2) - 1),
}


@pytest.mark.sampled(one_in=13, with_all=2)
@pytest.mark.parametrize("name", CASES)
def test_slope(name):
    function, point, slope = CASES[name]
    value, found = nt.trace(nt.value_and_grad(function))(point)
    np.testing.assert_allclose([value, found], [function(point), slope], 1e-5)


def call_option(spot, low=-10.0):
    def payoff(z):
        return max(spot * np.exp(0.2 * z - 0.02) - 1.1, 0) * np.exp(-z * z / 2)

    return quad(payoff, low, 10, limit=200)[0] / np.sqrt(2 * np.pi)


@pytest.mark.slow
def test_a_second_derivative_across_a_kink_is_nan_unless_the_integral_is_split_there():
    assert np.isnan(nt.trace(nt.grad(nt.grad(call_option)))(1.0))
    split = nt.grad(nt.grad(lambda spot: call_option(spot, (np.log(1.1 / spot) + 0.02) / 0.2)))
    d = (np.log(1 / 1.1) + 0.02) / 0.2
    assert nt.trace(split)(1.0) == pytest.approx(np.exp(-d * d / 2) / np.sqrt(2 * np.pi) / 0.2)


@pytest.mark.slow
def test_a_jump_that_stays_has_second_derivatives():
    curvature = nt.grad(nt.grad(lambda k: last(lambda t, y: -k * y * (t < 2), [1.0])))
    assert nt.trace(curvature)(0.5) == pytest.approx(4 / np.e, 1e-5)


def wrapped(t, period):
    while t > period:
        t = t - period
    return t


def newtons_root(square):
    root = square + 1
    while abs(root * root - square) > 1e-13:
        root = (root + square / root) / 2
    return root


@pytest.mark.slow
def test_a_loop_that_does_not_jump_leaves_the_slope_alone():
    function = nt.grad(lambda k: last(lambda t, y: [newtons_root(k + t)], end=3))
    assert nt.trace(function)(1.0) == pytest.approx(1, 1e-6)


def deviation(scale):
    def cost(middle):
        return np.abs(scale * np.array([0.1, 0.5, 0.9, 1.7, 3]) - middle).sum() + 0.15 * middle**2

    return minimize_scalar(cost, bounds=(0, 4), options={"xatol": 1e-10}).x


@pytest.mark.parametrize(
    "function",
    [
        deviation,
        lambda period: last(lambda t, y: [wrapped(t, period)], end=2.5),
        lambda period: quad(wrapped, 0, 2.7, args=(period,))[0],
        lambda c: brentq(lambda x: np.where(x < c / 2, -1.0, 1.0) + 0.1 * x, 0, 1),
        lambda k: solve_ivp(lambda t, y: 0.3 - k * np.sign(y), (0, 0.73), [0.5]).y[0, -1],
        lambda k: solve_ivp(lambda t, y: k * y * y, (0, 3), [0.5]).t[-1],
        lambda k: last(lambda t, y: [1.0 * np.argmax(np.array([k, t]))]),
    ],
)
@pytest.mark.sampled(one_in=7, with_all=2)
def test_a_slope_that_cannot_be_found_is_nan(function):
    assert np.isnan(nt.trace(nt.grad(function))(1.0))
