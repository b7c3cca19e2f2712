"""What a result does not depend on contributes nothing, and no zero hides a slope."""

import numpy as np
import pandas as pd
import pytest
from differences import assert_right, derivatives, differences, interpreted
from scipy import special, stats
from scipy.spatial.distance import cdist
from support import assert_same, normal

import nbtrace as nt

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

inf, nan = np.inf, np.nan
GAPPY = np.array([1.0, nan, 3.0, 6.0])
SEEN = ~np.isnan(GAPPY)
LONG = np.r_[1.0, nan, np.linspace(0, 2, 16)]  # too long to be unrolled
ROWS = np.array([[1.0, 2], [nan, 1], [0.5, -1], [2, nan]])
TIMES = np.array([0.0, 1, 4])
SERIES = pd.Series(GAPPY)


def skipping(p, y=LONG):
    total = 0.0
    for t in range(len(y)):
        error = (y[t] - p[0]) ** 2 * p[1]
        if not np.isnan(y[t]):
            total += error
    return total


def filtering(p):
    level, total = p[0], 0.0
    for y in LONG:
        gain = np.tanh(p[1] * (y - level))
        if np.isnan(y):
            continue
        level = level + 0.3 * gain
        total = total + level**2
    return total


def breaking(p):
    data, total = np.r_[np.ones(18), nan, nan], 0.0
    for t in range(len(data)):
        term = np.exp(p[0] * data[t]) * p[1]
        if np.isnan(term):
            break
        total = 0.5 * total + term
    return total


def filled_in_a_loop(p):
    out = np.zeros(len(LONG))
    for t in range(1, len(LONG)):
        out[t] = np.sin(p[0] * LONG[t]) + p[1] * (0 if np.isnan(out[t - 1]) else out[t - 1])
    return np.nansum(out)


def made_before_a_loop(p):
    terms, total = np.sqrt(p[0] * (LONG - 0.5)) * p[1], 0.0
    for t in range(len(LONG)):
        if LONG[t] > 0.5:
            total = 0.9 * total + terms[t]
    return total


def made_before_a_while(p):
    terms, total, t = np.log(p * np.array([1, 0])), 0.0, 0
    while total < 3:
        total, t = total + terms[0] + 1, t + 1
    return total


def one_long_branch(p):
    terms = np.sqrt(p[0] * (LONG - 0.5))
    return nt.cond(p[1] > 0, lambda: np.sum(terms[8:] ** 3) * p[1], lambda: terms.sum())


def overwritten(key):
    def f(p):
        e = np.exp(p[0] * GAPPY) * p[1]
        e[key] = 0
        return e.sum()

    return f


def filled_diagonal(x):
    d = np.sqrt((x[:, None] - x) ** 2)
    np.fill_diagonal(d, inf)
    return (1 / d).sum()


def squares(p):
    return (p[0] * GAPPY - p[1]) ** 2


DROPPED = {
    "if": skipping,
    "continue": filtering,
    "break": breaking,
    "an array that a loop fills": filled_in_a_loop,
    "into a loop": made_before_a_loop,
    "into a while": made_before_a_while,
    "into a cond": one_long_branch,
    "out of a scan": lambda p: np.nansum(nt.scan(lambda c, y: (c * p[0], c * y), p[1], GAPPY)[1]),
    "out of a checkpoint": lambda p: np.nansum(nt.checkpoint(squares)(p)),
    "out of a call": lambda p: np.nansum(interpreted(squares)(p)),
    "into a call": lambda p: interpreted(np.nansum)(squares(p)),
    "a root into a call": lambda p: interpreted(lambda x: x[1:].sum())(
        np.cbrt(p * [0, 1] + [0, p[0]])
    ),
    "slice": lambda p: np.log(p[0] * TIMES)[1:].sum() * p[1],
    "boolean index": lambda p: squares(p)[SEEN].sum(),
    "integer index": lambda p: squares(p)[[0, 2, 2]].sum(),
    "masked assignment": overwritten(~SEEN),
    "assignment": overwritten(1),
    "scattered assignment": overwritten([1]),
    "diagonal": filled_diagonal,
    "maximum": lambda p: np.sqrt(np.maximum(p - 1, 0)).sum(),
    "maximum of a logarithm": lambda p: np.maximum(np.log(p[0] * TIMES), -5).sum() * p[1],
    "clip": lambda p: np.arccos(np.clip(p * [1, 3], -1, 1)).sum(),
    "max": lambda p: np.max(np.log(p[0] * TIMES)) * p[1],
    "fmax": lambda p: np.fmax(squares(p), 0.1).sum(),
    "nan_to_num": lambda p: np.nan_to_num(squares(p)).sum(),
    "nanmedian": lambda p: np.nanmedian(squares(p)),
    "nanstd": lambda p: np.nanstd(squares(p)),
    "pandas": lambda p: ((SERIES * p[0] - p[1]) ** 2).sum(),
    "row sum": lambda p: np.nansum(squares(p).reshape(2, 2).sum(1)),
    "transpose": lambda p: np.nansum(np.concatenate([squares(p), p]).reshape(2, 3).T),
    "diff": lambda p: np.nansum(np.diff(squares(p))),
    "cumsum": lambda p: np.nansum(np.cumsum(np.sqrt(p[0] * GAPPY) * p[1])),
    "cumprod": lambda p: np.cumprod(squares(p)[::-1])[1],
    "prod": lambda p: np.nansum(np.prod(squares(p).reshape(2, 2), 1)),
    "convolve": lambda p: np.nansum(np.convolve(np.r_[GAPPY, 2, 1], p, "valid") ** 2),
    "regression": lambda p: np.nansum((ROWS @ p - 1) ** 2),
    "regression by columns": lambda p: np.nansum((p @ ROWS.T - 1) ** 2),
    "two layers": lambda p: np.nanmean(np.tanh(np.tanh(ROWS * p) @ np.outer(p, p)) @ p),
    "a stack": lambda p: np.nansum(np.linalg.slogdet(ROWS[:, None] * p[:, None] + np.eye(2))[1]),
}


@pytest.mark.sampled(one_in=7)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", DROPPED)
def test_dropped_entries(name, order):
    assert_right(DROPPED[name], [0.7, 0.4], order)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_a_clipped_infinity_has_no_tangent_after_a_product(backend):
    def f(v):
        return np.clip((v / (TIMES + np.eye(3)[1:2].T)) @ v, -1.5, 1.5)

    v, direction = np.random.default_rng(0).standard_normal((2, 3, 3))
    with np.errstate(all="ignore"):
        expected = (f(v + 1e-6 * direction) - f(v - 1e-6 * direction)) / 2e-6
    tangent = nt.trace(lambda v: nt.jvp(f, (v,), (direction,))[1], backend=backend)
    np.testing.assert_allclose(tangent(v), expected, atol=1e-6)


def test_dropped_columns_of_a_solve():
    assert_right(lambda p: np.nansum(np.linalg.solve(np.diag(p) + 1, ROWS.T)), [0.7, 0.4])


def matern(p):
    r = np.sqrt((((TIMES * p[1])[:, None] - TIMES * p[1]) / p[0]) ** 2)
    return np.sum((1 + r) * np.exp(-r))


def distances_in_a_loop(x):
    points, total = np.outer(x, [1, 2]), 0.0
    for a in points:
        for b in points:
            total += np.sqrt(np.dot(a - b, a - b))
    return total


FIXED = {
    "a root at time 0": lambda p: np.sqrt(p[0] * TIMES).sum() * p[1],
    "a power at time 0": lambda p: np.sum((TIMES / p[0]) ** p[1]),
    "a cube root of a ratio": lambda p: np.cbrt(TIMES / p[0]).sum() * p[1],
    "a row of zeros": lambda p: np.sqrt(np.outer(TIMES, [1, 2]) @ p).sum(),
    "a weight of 0": lambda p: np.sum(TIMES * np.sqrt((p[0] - 0.7) ** 2 + TIMES * p[1])),
    "a hill curve": lambda p: np.sum(1 / (1 + (p[0] / TIMES) ** (1 + p[1]))),
    "a lognormal": lambda p: special.ndtr(np.log(TIMES / p[0]) / p[1]).sum(),
    "temperature": lambda p: special.softmax((np.array([0, -inf, 1]) + p[0] * TIMES) / p[1])[0],
    "an infinite energy": lambda p: np.log(np.exp(-p[0] * np.array([1, inf]) - p[1]).sum()),
    "an infinite cut": lambda p: special.ndtr((np.array([inf, 1]) - p[0]) / p[1]).sum(),
    "a density at infinity": lambda p: stats.norm.pdf(np.array([inf, 1]), *p).sum(),
    "a density at 0": lambda p: stats.gamma.pdf(TIMES, 3 + p[0], scale=p[1]).sum(),
    "a saturated sigmoid": lambda p: np.sum(1 / (1 + np.exp(p[0] * TIMES * 1e3 - p[1]))),
    "a saturated power": lambda p: np.sum((1 + np.exp(p[0] * TIMES * 1e3)) ** -p[1]),
    "a guarded logarithm": lambda p: np.log(1 / (1 + np.exp(p * [1, 1e4])) + 1e-3).sum(),
    "two impossible paths": lambda p: np.logaddexp.reduce(p[0] * p[1] + np.array([-inf, -inf, 0])),
    "a constant column": lambda p: np.std(p[0] * np.array([[1, 0], [1, 2]]), 0).sum() * p[1],
    "one element": lambda p: np.std(p[:1]) + p[1] ** 2,
    "self-distances": lambda x: np.exp(-np.sqrt((x[:, None] - x) ** 2)).sum(),
    "cdist": lambda x: np.exp(-cdist(np.outer(x, [1, 2]), np.outer(x, [1, 2]))).sum(),
    "dot": distances_in_a_loop,
    "matern": matern,
}


@pytest.mark.sampled(one_in=7)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", FIXED)
def test_data_that_are_zero_or_infinite(name, order):
    assert_right(FIXED[name], [0.7, 0.4], order)


@pytest.mark.sampled(one_in=7)
@pytest.mark.parametrize(
    "f",
    [
        lambda v: np.sqrt(v) * np.sqrt(v),
        lambda v: np.sqrt(v) * np.sqrt(4 * v) / 2,
        lambda v: np.sqrt(v)[None] @ np.sqrt(4 * v)[:, None] / 2,
        lambda v: np.cumprod(np.concatenate([np.sqrt(v), np.sqrt(v)]))[1],
        lambda v: np.prod(np.concatenate([np.sqrt(v), np.sqrt(v)])),
        lambda v: np.sin(np.sqrt(v)) ** 2,
        lambda v: 2 * (np.exp(np.sqrt(v)) - np.sqrt(v)),
        lambda v: -2 * np.cos(np.sqrt(v)),
        lambda v: np.cbrt(v) ** 3,
        lambda v: np.cbrt(v**3),
        lambda v: np.cbrt(v * v * v),
        lambda v: np.cbrt(6 * (v - np.sin(v))),
        lambda v: np.cbrt(nt.scan(lambda c, _: (c * v, 0), v, length=2)[0]),
        lambda v: (v**0.4) ** 2.5,
        lambda v: np.exp(np.log(v)),
        lambda v: 1 / (1 / v),
        lambda v: 1 / (1 + np.exp(-np.log(v))),
        lambda v: np.log(1 + np.exp(v + 800)),
        lambda v: np.log(1 / (1 + np.exp(800 - v))),
    ],
)
def test_no_zero_hides_a_slope_of_one(f):
    assert_right(lambda v: np.sum(f(v)), [0.0], truth=[1.0], or_nan=True)


@pytest.mark.sampled(one_in=7)
@pytest.mark.parametrize("f", [squares, lambda p: ROWS @ p, lambda p: np.sqrt(-p)])
def test_a_nan_that_counts_stays(f):
    for gradient in derivatives(lambda p: f(p).sum(), [0.7, 0.4]).values():
        assert np.isnan(gradient[0])


def test_one_result_does_not_spoil_the_others_row_of_a_jacobian():
    for copies in (1, 2):  # reverse mode, and forward mode

        def f(x, copies=copies):
            return np.tile(np.cbrt(x) * GAPPY[:3], copies)

        for jacobian in (nt.jacobian(f), nt.trace(nt.jacobian(f))):
            assert_same(jacobian(np.array([0.0, 1, 8]))[2], np.array([0, 0, 0.25]))


def test_every_size_of_a_loop_skips_alike():
    slope, p = nt.trace(nt.grad(skipping)), np.array([3.0, 1.0])
    for size in (3, 4, 18):
        truth = differences(lambda p, size=size: skipping(p, LONG[:size]), p)
        np.testing.assert_allclose(slope(p, LONG[:size]), truth, 1e-7)


def test_the_guards_are_compiled_once_and_only_when_data_need_them():
    def loss(w, x):
        return np.nansum(np.tanh(x @ w))

    step, w, x = nt.trace(nt.grad(loss)), normal(3), normal(50, 3)
    for gaps, compiles in [(0, 1), (0, 1), (0, 1), (2, 2), (0, 2), (5, 2)]:
        data = x.copy()
        data[:gaps, 0] = nan
        assert_same(step(w, data), x[gaps:].T @ np.cosh(x[gaps:] @ w) ** -2)
        assert step.stats.compiles == compiles


@pytest.mark.sampled(one_in=7)
@pytest.mark.parametrize(
    "use",
    [
        lambda g, rng: np.where(np.isnan(g), 7, g),
        lambda g, rng: (g > 0).astype(float),
        lambda g, rng: g + rng.random(),
        lambda g, rng: nt.while_loop(lambda x: ~(x[0] < 1), lambda x: x / 2, g),
        lambda g, rng: nt.scan(lambda c, _: (np.fmax(c, g), 0), g * 0, length=3)[0],
    ],
)
def test_a_gradient_that_the_program_goes_on_to_use(use):
    def f(p, rng):
        return use(nt.grad(lambda p: np.nansum(squares(p)))(p), rng)

    p = np.array([0.7, 0.4])
    truth = use(differences(lambda p: np.nansum(squares(p)), p), np.random.default_rng(0))
    np.testing.assert_allclose(nt.trace(f)(p, np.random.default_rng(0)), truth, 1e-7)


def test_the_logarithm_of_a_tiny_sigmoid_in_float32():
    slope = nt.grad(lambda x: np.log(1 / (1 + np.exp(-x))))
    for way in (slope, nt.trace(slope)):
        assert_same(way(np.float32(-60)), np.float32(1))


def test_a_minimum_over_many_candidates_scatters_to_its_winners_unless_they_tie():
    def chamfer(a, b):
        distances = np.sqrt(((a[:, None] - b) ** 2).sum(-1))
        return distances.min(0).mean() - 0.5 * distances.max(1).sum()

    a, b, gradient = normal(200, 3), normal(170, 3), nt.grad(chamfer, (0, 1))
    assert "scatter_add" in str(nt.inspect(gradient)(a, b)["winners"])
    traced = nt.trace(gradient)
    for first in (a, np.repeat(a[:100], 2, 0), a):
        assert_same(traced(first, b), gradient(first, b))


def test_the_users_own_mask_of_minima_keeps_the_nans_that_it_multiplies():
    def by_comparison(z, y):
        return ((z == z.min(1, keepdims=True)) * y).sum(0)

    def by_gradient(z, y):
        return (nt.grad(lambda z: z.min(1).sum())(z) * y).sum(0)

    z, y = normal(200, 200), np.ones((200, 200))
    y[0, z[0].argmax()] = np.nan
    assert np.isnan(by_comparison(z, y)).sum() == 1
    for function in (by_comparison, by_gradient):
        assert_same(nt.trace(function)(z, y), by_comparison(z, y))


@pytest.mark.parametrize("remainder", [np.fmod, np.remainder])
def test_a_remainder_does_not_depend_on_an_infinite_divisor(remainder):
    slope = nt.grad(lambda x, y: remainder(x, x * y).sum())
    for way in (slope, nt.trace(slope)):
        assert_same(way(np.array([2.0]), np.array([np.inf])), np.ones(1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_eager_gradient_is_swept_again_with_guards_if_it_is_not_finite(dtype):
    def loss(x):
        return np.sum(np.log(x)[1:] * np.maximum(x[1:], 1))

    for first in (2, 0, -1, np.nan):
        with np.errstate(all="ignore"):
            gradient = nt.grad(loss)(np.array([first, 0.5, 4], dtype))
        assert gradient.dtype == dtype
        np.testing.assert_allclose(gradient, [0, 2, 1 + np.log(4)], 1e-6)


def test_a_custom_backward_runs_once_though_the_gradient_is_not_finite():
    calls = []

    class Twice(nt.Function):
        def forward(self, x):
            return 2 * x

        def backward(self, dy):
            calls.append(dy)
            return 2 * dy

    with np.errstate(all="ignore"):
        gradient = nt.grad(lambda x: np.sum(Twice()(np.sqrt(x))))(np.array([0.0, 4]))
    assert gradient.tolist() == [np.inf, 0.5] and len(calls) == 1
