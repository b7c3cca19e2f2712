"""The distributions' derivatives by their parameters, against central differences of SciPy.

The points include those where a density is 0: the ends of the support, outside it, and infinity.
"""

import itertools
from collections import defaultdict

import numpy as np
import pytest
from derivatives import sweep
from scipy import stats

from nbtrace.frontend.overloads.scipy.distributions import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The shape parameters. Those below 1 make a slope by x infinite at 0.
SHAPES = {
    **{name: [()] for name in ("norm", "cauchy", "laplace", "logistic", "gumbel_r")},
    **{name: [()] for name in ("uniform", "expon", "halfnorm")},
    **{name: [(0.7,), (1.5,), (5,)] for name in ("t", "lognorm", "gamma", "invgamma", "pareto")},
    "weibull_min": [(0.7,), (1.5,), (5,)],
    "chi2": [(1,), (3,), (10,)],
    "beta": [(0.7, 1.5), (5, 0.6)],
    "poisson": [(2.5,)],
    "bernoulli": [(0.3,)],
    "binom": [(0.3,)],
    "nbinom": [(2.5, 0.3)],
    "geom": [(0.3,)],
}
# Their tails take seconds for each mode, so most are left to `--long`.
LOOPING = ("t", "gamma", "invgamma", "chi2", "beta", "poisson", "binom", "nbinom")
TRIALS = 3  # of the binomial distribution, which must be whole
POINTS = [-np.inf, -2.5, 0, 0.4, 1, 2, 3, np.inf]
SCALE, STEP = 1.25, 1e-4


def differences(function, args, axes, step):
    total = 0
    for signs in itertools.product((1, -1), repeat=len(axes)):
        moves = np.bincount(axes, signs, len(args)) * step
        total += np.prod(signs) * function(*(args + moves[:, None]))
    return total / (2 * step) ** len(axes)


def is_smooth(function, args):
    """Central differences pass over a kink or a jump in curvature. Those on either side do not."""
    flags = []
    for axis, move in enumerate(np.eye(len(args))[..., None] * STEP):
        left, middle, right = (
            differences(function, args + side * move, (axis, axis), STEP / 2) for side in (-1, 0, 1)
        )
        flags += [np.isclose(own, middle, 1e-2, 1e-3) for own in (left, right)]
    return np.all(flags, axis=0)


def methods(name):
    family = getattr(stats, name)
    density = "pmf" if FAMILIES[name].is_discrete else "pdf"
    fixed = [TRIALS] if name == "binom" else []

    def mixed(x, *args):
        """A logarithm of -inf has no slope, but in a mixture it must do no harm."""
        return np.logaddexp(getattr(family, f"log{density}")(x, *fixed, *args), -1)

    found = {
        method: lambda x, *args, method=method: getattr(family, method)(x, *fixed, *args)
        for method in (density, "cdf", "sf", "logcdf", "logsf")
    }
    return found | {f"log{density}": mixed}


def check(name, method, config, eager, compiled):
    function, is_discrete = methods(name)[method], FAMILIES[name].is_discrete
    rows = [(x, *shapes) for x in POINTS for shapes in SHAPES[name]]
    x, *shapes = np.array(rows, float).T
    # At an end of the support `loc` has a kink. So each point comes again with `loc` held.
    x, moves = np.tile(x, 2), np.repeat([True, False], len(x))
    args = [np.tile(own, 2) for own in shapes]
    args = np.array(args + ([] if is_discrete else [0 * moves, SCALE + 0 * moves]), float)

    def at(x, moves):
        if is_discrete:
            return lambda *args: function(x, *args)
        return lambda *args: function(x, *args[:-2], np.where(moves, args[-2], 0), args[-1])

    is_kept = is_smooth(at(x, moves), args)
    assert is_kept.mean() > 0.25
    x, moves, args = x[is_kept], moves[is_kept], args[:, is_kept].copy()
    faults, truths = defaultdict(list), {}
    for way, axes, got in sweep(at(x, moves), args, config, eager, compiled):
        if axes not in truths:
            truths[axes] = differences(at(x, moves), args, axes, STEP)
        for i in np.flatnonzero(~np.isclose(got, want := truths[axes], 1e-4, 1e-5)):
            faults[
                f"by {axes} at {x[i]}, {args[:, i]}, {moves[i]} it is {want[i]}, not {got[i]}"
            ].append(way)
    assert not faults, "\n".join(f"{fault}: {', '.join(ways)}" for fault, ways in faults.items())


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize(
    ("name", "method"), [(name, m) for name in FAMILIES for m in methods(name)]
)
def test_slopes_and_curvatures(name, method, pytestconfig):
    if method in ("pdf", "pmf"):
        modes = ["fr"], ["r"]
    elif method in ("logpdf", "logpmf"):
        modes = ["rr"], []
    elif name in LOOPING:
        modes = ["r"] * (method == "cdf"), []
    else:
        modes = ["fr"] if method in ("cdf", "logsf") else ["r"], []
    check(name, method, pytestconfig, *modes)


def assert_slopes(function, at, truth, config, modes):
    x = np.full(len(truth[0]), at, float)
    for way, axes, got in sweep(function, [x], config, modes, []):
        np.testing.assert_allclose(got, truth[len(axes) - 1], 1e-12, 1e-12, err_msg=way)


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize(
    ("function", "at", "truth"),
    [
        (lambda mu: stats.poisson.pmf([0, 1, 2, 3], mu), 0, [[-1, 1, 0, 0], [1, -2, 1, 0]]),
        (lambda p: stats.bernoulli.pmf([0, 1], p), 0, [[-1, 1], [0, 0]]),
        (lambda p: stats.binom.pmf([0, 1, 2, 3], 3, p), 0, [[-3, 3, 0, 0], [6, -12, 6, 0]]),
        (lambda p: stats.binom.pmf([0, 1, 2, 3], 3, p), 1, [[0, 0, -3, 3], [0, 6, -12, 6]]),
        (lambda p: stats.nbinom.pmf([0, 1, 2], 2, p), 1, [[2, -2, 0], [2, -8, 6]]),
        (lambda p: stats.geom.pmf([1, 2, 3], p), 1, [[1, -1, 0], [0, -2, 2]]),
        (lambda p: stats.geom.cdf([1, 2, 3], p), 1, [[1, 0, 0], [0, -2, 0]]),
        (lambda x: stats.gamma.pdf(x, [1, 2, 3, 4]), 0, [[-1, 1, 0, 0], [1, -2, 1, 0]]),
    ],
)
def test_a_probability_of_zero_hides_no_slope(function, at, truth, pytestconfig):
    """At an end of a parameter's range, the derivatives are those from the inside."""
    assert_slopes(function, at, truth, pytestconfig, ["fr"])


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize(
    ("function", "at", "truth"),
    [
        (lambda mu: stats.poisson.cdf([0, 1, 2], mu), 0, [[-1, 0, 0], [1, -1, 0]]),
        (lambda p: stats.binom.sf([0, 1, 2], 3, p), 0, [[3, 0, 0], [-6, 6, 0]]),
        (lambda p: stats.binom.sf([0, 1, 2], 3, p), 1, [[0, 0, 3], [0, -6, 6]]),
        (lambda x: stats.t.cdf(x + np.array([0, 1e-200, -1e-30]), 2), 0, [[8**-0.5] * 3, [0] * 3]),
        (lambda x: stats.t.cdf(x * 1e200, 1.5), 1, [[0], [0]]),
    ],
)
def test_an_incomplete_function_has_its_slope_at_an_end(function, at, truth, pytestconfig):
    assert_slopes(function, at, truth, pytestconfig, ["r"])


def test_an_exposure_of_zero_adds_nothing_to_a_mixture(pytestconfig):
    def mixed(rate):
        return np.logaddexp(stats.poisson.logpmf([0, 1, 2], rate * np.zeros(3)), -1)

    assert_slopes(mixed, 2, np.zeros((2, 3)), pytestconfig, ["f", "fr"])
