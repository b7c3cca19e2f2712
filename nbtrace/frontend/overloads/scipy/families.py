"""The common distributions of `scipy.stats` in their standard forms, with care for their tails."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbtrace.frontend.overloads.numpy import special
from nbtrace.frontend.overloads.numpy.incomplete import beta_tails, gamma_tails
from nbtrace.frontend.overloads.numpy.special import betaln, gammaln, log_expit, xlog1py, xlogy

LOG_ROOT_TAU = math.log(math.tau) / 2


class Power(NamedTuple):
    """A factor `base ** exponent` of a density, whose base may be 0."""

    base: Any
    exponent: Any
    logarithm: Any


def _power(x: Any, exponent: Any) -> Power:
    return Power(x, exponent, xlogy(exponent, x))


def _power_of_rest(x: Any, exponent: Any) -> Power:
    return Power(1 - x, exponent, xlog1py(exponent, -x))


class Family(NamedTuple):
    """
    Attributes:
        log_density: Of the variable and the shape parameters, which it names as SciPy does. It
            leaves out the `powers`.
        tails: Of the same: the probabilities of no more than the variable, and of more.
        support: Of the shape parameters.
        accepts: Of the shape parameters. By default they must be positive.
        log_tails: The logarithms of the tails, where those are known though the tails underflow.
        powers: Of the variable and the shape parameters: the density's further factors.
    """

    log_density: Callable[..., Any]
    tails: Callable[..., tuple[Any, Any]]
    support: Callable[..., tuple[Any, Any]] = lambda *shapes: (-np.inf, np.inf)
    accepts: Callable[..., Any] = lambda *shapes: functools.reduce(np.minimum, shapes, 1) > 0
    is_discrete: bool = False
    log_tails: Callable[..., tuple[Any, Any]] | None = None
    powers: Callable[..., list[Power]] = lambda *args: []


def _positive(*shapes: Any) -> tuple[float, float]:
    return 0, np.inf


def logarithms(lower: Any, upper: Any) -> tuple[Any, Any]:
    """That of the larger tail has its digits from the smaller."""
    is_low = lower < upper
    return (
        np.where(is_low, np.log(lower), np.log1p(-upper)),
        np.where(is_low, np.log1p(-lower), np.log(upper)),
    )


def _by_hazard(hazard: Callable[..., Any], order: int = 1) -> dict[str, Any]:
    """From minus the logarithm of the upper tail, or with an `order` of -1 of the lower."""

    def tails(*args: Any) -> tuple[Any, Any]:
        return -np.expm1(-hazard(*args)), np.exp(-hazard(*args))

    return {
        "tails": lambda *args: tails(*args)[::order],
        "log_tails": lambda *args: (logarithms(*tails(*args))[0], -hazard(*args))[::order],
    }


def _symmetric(cdf: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, Any]]:
    return lambda x: (cdf(x), cdf(-x))


def _normal(x: Any) -> Any:
    return -x * x / 2 - LOG_ROOT_TAU


def student_tails(x: Any, df: Any) -> tuple[Any, Any]:
    """At 0 the beta function's slope is infinite, so near it the density's series gives them."""
    total = df + x * x
    is_far = total == np.inf
    share, rest = np.where(is_far, 0, df / total), np.where(is_far, 1, x * x / total)
    half = beta_tails(df / 2, np.full_like(df, 0.5), share, rest)[0] / 2
    half = np.where(df == np.inf, special.ndtr(-abs(x)), half)
    bend, size = (1 + 1 / df) * x * x, np.where(x < 0, -x, x)
    series = 1 - bend / 6 + bend * (1 + 3 / df) * x * x / 40
    half = np.where(bend < 1e-6, 0.5 - size * series * np.exp(student_log_density(0.0, df)), half)
    return np.where(x < 0, half, 1 - half), np.where(x < 0, 1 - half, half)


def student_log_density(x: Any, df: Any) -> Any:
    finite = -betaln(df / 2, 0.5) - np.log(df) / 2 - (df + 1) / 2 * np.log1p(x * x / df)
    return np.where(df == np.inf, _normal(x), finite)


def _half_normal_tails(x: Any) -> tuple[Any, Any]:
    return special.erf(x / math.sqrt(2)), 2 * special.ndtr(-x)


def _half_normal_log_tails(x: Any) -> tuple[Any, Any]:
    lower, upper = logarithms(*_half_normal_tails(x))
    return lower, np.where(x < 1, upper, math.log(2) + special.log_ndtr(-x))


def _geometric_tails(k: Any, p: Any) -> tuple[Any, Any]:
    """At p = 1 only the power has a slope."""
    logarithm, power = k * np.log1p(-p), (1 - p) ** k
    return (
        np.where(p == 1, 1 - power, -np.expm1(logarithm)),
        np.where(p == 1, power, np.exp(logarithm)),
    )


def _is_share(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


FAMILIES = {
    "norm": Family(_normal, _symmetric(special.ndtr), log_tails=_symmetric(special.log_ndtr)),
    "t": Family(student_log_density, student_tails),
    "cauchy": Family(
        lambda x: -np.log1p(x * x) - math.log(math.pi),
        _symmetric(lambda x: np.arctan2(1, -x) / np.pi),
    ),
    "laplace": Family(
        lambda x: -abs(x) - math.log(2),
        _symmetric(lambda x: np.where(x < 0, np.exp(x) / 2, 1 - np.exp(-x) / 2)),
        log_tails=_symmetric(lambda x: np.where(x < 0, x - math.log(2), np.log1p(-np.exp(-x) / 2))),
    ),
    "logistic": Family(
        lambda x: log_expit(x) + log_expit(-x),
        _symmetric(special.expit),
        log_tails=_symmetric(log_expit),
    ),
    "gumbel_r": Family(lambda x: -x - np.exp(-x), **_by_hazard(lambda x: np.exp(-x), order=-1)),
    "uniform": Family(lambda x: np.zeros_like(x), lambda x: (x, 1 - x), lambda: (0, 1)),
    "expon": Family(lambda x: -x, support=_positive, **_by_hazard(lambda x: x)),
    "halfnorm": Family(
        lambda x: math.log(2) + _normal(x),
        _half_normal_tails,
        _positive,
        log_tails=_half_normal_log_tails,
    ),
    "lognorm": Family(
        lambda x, s: np.where(
            x == 0, -np.inf, -((np.log(x) / s) ** 2) / 2 - np.log(s * x) - LOG_ROOT_TAU
        ),
        lambda x, s: _symmetric(special.ndtr)(np.log(x) / s),
        _positive,
        log_tails=lambda x, s: _symmetric(special.log_ndtr)(np.log(x) / s),
    ),
    "gamma": Family(
        lambda x, a: -x - gammaln(a),
        lambda x, a: gamma_tails(a, x),
        _positive,
        powers=lambda x, a: [_power(x, a - 1)],
    ),
    "invgamma": Family(
        lambda x, a: np.where(x == 0, -np.inf, -(a + 1) * np.log(x) - 1 / x - gammaln(a)),
        lambda x, a: gamma_tails(a, 1 / x)[::-1],
        _positive,
    ),
    "chi2": Family(
        lambda x, df: -x / 2 - gammaln(df / 2) - math.log(2),
        lambda x, df: gamma_tails(df / 2, x / 2),
        _positive,
        powers=lambda x, df: [_power(x / 2, df / 2 - 1)],
    ),
    "weibull_min": Family(
        lambda x, c: np.log(c) - x**c,
        support=_positive,
        powers=lambda x, c: [_power(x, c - 1)],
        **_by_hazard(lambda x, c: x**c),
    ),
    "pareto": Family(
        lambda x, b: np.log(b) - (b + 1) * np.log(x),
        support=lambda b: (1, np.inf),
        **_by_hazard(lambda x, b: b * np.log(x)),
    ),
    "beta": Family(
        lambda x, a, b: -betaln(a, b),
        lambda x, a, b: beta_tails(a, b, x, 1 - x),
        lambda a, b: (0, 1),
        powers=lambda x, a, b: [_power(x, a - 1), _power_of_rest(x, b - 1)],
    ),
    "poisson": Family(
        lambda k, mu: -mu - gammaln(k + 1),
        lambda k, mu: gamma_tails(k + 1, mu)[::-1],
        _positive,
        lambda mu: mu >= 0,
        powers=lambda k, mu: [_power(mu, k)],
        is_discrete=True,
    ),
    "bernoulli": Family(
        lambda k, p: 0.0,
        lambda k, p: (1 - p, p),
        lambda p: (0, 1),
        _is_share,
        powers=lambda k, p: [_power(p, k), _power_of_rest(p, 1 - k)],
        is_discrete=True,
    ),
    "binom": Family(
        lambda k, n, p: gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1),
        lambda k, n, p: beta_tails(n - k, k + 1, 1 - p, p),
        lambda n, p: (0, n),
        lambda n, p: (n >= 0) & (n == np.floor(n)) & _is_share(p),
        powers=lambda k, n, p: [_power(p, k), _power_of_rest(p, n - k)],
        is_discrete=True,
    ),
    "nbinom": Family(
        lambda k, n, p: gammaln(n + k) - gammaln(n) - gammaln(k + 1) + n * np.log(p),
        lambda k, n, p: beta_tails(n, k + 1, p, 1 - p),
        _positive,
        lambda n, p: (n > 0) & (p > 0) & (p <= 1),
        powers=lambda k, n, p: [_power_of_rest(p, k)],
        is_discrete=True,
    ),
    "geom": Family(
        lambda k, p: np.log(p),
        support=lambda p: (1, np.inf),
        accepts=lambda p: (p > 0) & (p <= 1),
        is_discrete=True,
        tails=_geometric_tails,
        log_tails=lambda k, p: (logarithms(*_geometric_tails(k, p))[0], k * np.log1p(-p)),
        powers=lambda k, p: [_power_of_rest(p, k - 1)],
    ),
}
