"""Distributions and their special functions, far from the sizes that the table's samples have."""

import numpy as np
import pytest
from scipy import special, stats

import nbtrace as nt


def test_large_parameters_lose_no_digits():
    a = np.array([1e3, 1e5, 5e7, 5e7])
    x = a + np.sqrt(a) * [-3, 2, -1, 3]
    np.testing.assert_allclose(nt.trace(special.gammaincc)(a, x), special.gammaincc(a, x), 1e-10)
    a, b = np.array([5e11, 0.5, 3e6, 0.01]), np.array([0.5, 5e11, 7e6, 0.01])
    x = np.array([1 - 4e-12, 1e-12, 0.2999, 1e-307])
    np.testing.assert_allclose(nt.trace(special.betainc)(a, b, x), special.betainc(a, b, x), 1e-10)


def test_huge_parameters_are_answered_in_the_tails_and_refused_in_the_middle():
    lower = nt.trace(lambda a, x: special.gammainc(a, x))
    assert lower(np.array([4e9, 1e300, 1e-310]), np.array([5e9, 2.0, 3])) == pytest.approx(
        [1, 0, 1]
    )
    with pytest.raises(nt.TraceError, match=r"test_tails.py:\d+: .* up to 1e\+08"):
        lower(np.full(3, 4e9), np.full(3, 4e9))


def test_the_edges_of_the_domain():
    edges = [0, 0.5, np.inf, np.nan, -1]
    a, b, x = np.meshgrid(edges, edges, [0, 0.3, 1, 2])
    np.testing.assert_allclose(nt.trace(special.betainc)(a, b, x), special.betainc(a, b, x), 1e-12)


@pytest.mark.parametrize(
    ("method", "args"),
    [
        *[(stats.weibull_min.logsf, (30, 2)), (stats.lognorm.logsf, (10, 0.05))],
        *[(stats.gumbel_r.logcdf, (-7,)), (stats.expon.logsf, (800,))],
        *[(stats.logistic.logcdf, (-800,)), (stats.geom.logsf, (3000, 0.3))],
        *[(stats.t.logpdf, (0.3, np.inf)), (stats.t.sf, (2, np.inf)), (stats.t.cdf, (1e200, 3))],
        *[(stats.t.logsf, (-40, 30)), (special.rel_entr, (1e10, 1e-300))],
    ],
)
def test_far_tails_keep_their_digits(method, args):
    args = [np.array([x], float) for x in args]
    got = nt.trace(lambda *args: method(*args), backend="numpy")(*args)
    np.testing.assert_allclose(got, method(*args), 1e-10)


def test_the_slope_of_a_censored_likelihood_in_a_far_tail():
    assert nt.grad(lambda t: stats.weibull_min.logsf(t, 2))(30.0) == pytest.approx(-60)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [
        lambda d: special.rel_entr(0.3 + 0.3 * d, np.full_like(d, 0.3)),
        lambda d: special.kl_div(0.3 + 0.3 * d, np.full_like(d, 0.3)),
        lambda d: np.logaddexp2(0, -1 / np.sqrt(np.sqrt(abs(d) + 1e-8))),
        lambda d: special.logsumexp(np.stack([0 * d, -1 / np.sqrt(np.sqrt(abs(d) + 1e-7))]), 0),
        lambda d: special.logsumexp([[0], [-1]] * np.ones_like(d), 0, np.stack([d**0, d])),
        lambda d: special.logsumexp(
            [[0], [-1]] * np.ones_like(d), 0, np.stack([-(d**0), d]), return_sign=True
        )[0],
    ],
)
def test_results_near_zero_keep_their_digits(function, dtype):
    gaps = np.outer([-1, 1], np.geomspace(1e-12, 1e-2, 40)).ravel().astype(dtype)
    np.testing.assert_allclose(nt.trace(function)(gaps), function(gaps), 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: special.logsumexp(x),
        lambda x: special.logsumexp(x, b=x - 1.4, return_sign=True)[0],
        lambda x: np.logaddexp2(x[0], x).sum(),
        lambda x: special.rel_entr(x[0], x).sum() + special.kl_div(x, x[0]).sum(),
    ],
)
def test_equal_terms_have_the_derivatives_of_unequal_ones(function):
    nt.check_grads(function, (np.array([0.7, 0.2, 0.7]),), order=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.nanmedian(a, 1),
        lambda a: np.nanquantile(a, 0.3, 1),
        lambda a: np.nanpercentile(a, 100, 1),
        lambda a: np.nanquantile(a, 0.4, 1, method="midpoint"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_quantiles_pass_over_gaps_and_infinities(function):
    nan, inf = np.nan, np.inf
    data = np.array(
        [[1, nan, 3, 6, 2.5], [nan] * 5, [1, inf, 3, 2, nan], [-inf, 1, 2, 4, inf], [4, *[nan] * 4]]
    )
    is_finite = np.isfinite(unscaled := function(data))

    def total(w):
        return function(w * w * data)[is_finite].sum()

    def derivatives(w):
        return [nt.grad(total)(w), nt.jvp(total, [w], [1.0])[1], nt.hessian(total)(w)]

    for run in (derivatives, nt.trace(derivatives, backend="numpy")):
        np.testing.assert_allclose(run(3.0), unscaled[is_finite].sum() * np.array([6, 6, 2]))
