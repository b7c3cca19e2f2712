"""Formulas in the place of some private methods of SciPy's distributions.

Most of those convert as they are. These would not, or choose another formula at a special value of
a parameter, which would then have no slope there.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.frontend.overloads.numpy.special import log_ndtr, ndtr
from nbtrace.frontend.overloads.scipy.families import LOG_ROOT_TAU
from nbtrace.frontend.overloads.scipy.routines import scipy, with_slopes_of
from nbtrace.frontend.tracers.values import as_array
from nbtrace.frontend.transforms.derivatives import stop_gradient

# Below this, a series of so many terms stands in for a quotient of two small numbers.
_SMALL, _TERMS = 0.01, 10


def _log_of_power(c: Any, x: Any) -> Any:
    """`log1p(c * x) / c`, which is smooth through `c == 0`."""
    series = sum((-c * x) ** k / (k + 1) for k in range(_TERMS))
    return np.where((abs(c * x) < _SMALL), x * series, np.where(c == 0, x, np.log1p(c * x) / c))


def _power_of_log(c: Any, y: Any) -> Any:
    """Its inverse, `expm1(c * y) / c`."""
    return y * scipy("special.exprel")(c * y)


def _gamma_series(c: Any) -> Any:
    """`gammaln(1 + c) / c` for a small `c`."""
    zeta = scipy("special.zeta")
    return -np.euler_gamma - sum(zeta(k + 1) * (-c) ** k / (k + 1) for k in range(1, 2 * _TERMS))


def _extreme_moments(c: Any) -> tuple[Any, ...]:
    """The mean and the variance. The higher ones lose their digits near `c == 0`, as in SciPy."""
    is_small, gammaln, zeta = abs(c) < 0.05, scipy("special.gammaln"), scipy("special.zeta")
    rate = np.where(is_small, _gamma_series(c), gammaln(1 + c) / c)
    series = sum(zeta(k) * (2**k - 2) * (-c) ** (k - 2) / k for k in range(2, 2 * _TERMS))
    excess = np.where(is_small, series, (gammaln(1 + 2 * c) - 2 * gammaln(1 + c)) / (c * c))
    variance = np.exp(2 * c * rate) * _power_of_log(c * c, excess)
    g1, g2, g3, g4 = (np.exp(gammaln(1 + k * c)) for k in range(1, 5))
    spread = variance * c * c
    skew = np.sign(c) * (-g3 + (g2 + 2 * spread) * g1) / spread**1.5
    kurtosis = (g4 + (-4 * g3 + 3 * (g2 + spread) * g1) * g1) / spread**2 - 3
    unknown = 0 * np.sqrt(c * c)  # its slope is NaN at 0
    skew = np.where(c == 0, 12 * math.sqrt(6) * zeta(3) / math.pi**3 + unknown, skew)
    kurtosis = np.where(c == 0, 2.4 + unknown, kurtosis)
    moments = -_power_of_log(c, rate), variance, skew, kurtosis
    return tuple(np.where(c < -1 / k, np.nan, x) for k, x in enumerate(moments, 1))


def _extreme_log_density(x: Any, c: Any) -> Any:
    y = _log_of_power(-c, x)
    return np.where(np.isinf(y), np.where(c == 1, 0, -np.inf), (c - 1) * y - np.exp(-y))


def _normal_mass(a: Any, b: Any) -> Any:
    """The logarithm of that between two points, from whichever tail is the nearer."""
    low, high = (log_ndtr(as_array(np.where(a > 0, -x, y))) for x, y in [(b, a), (a, b)])
    return high + np.log(-np.expm1(low - high))


def _truncated_quantile(q: Any, a: Any, b: Any) -> Any:
    inverse, mass = scipy("special.ndtri_exp"), _normal_mass(a, b)
    left = inverse(np.logaddexp(log_ndtr(a), np.log(q) + mass))
    return np.where(a < 0, left, -inverse(np.logaddexp(log_ndtr(-b), np.log1p(-q) + mass)))


def _truncated_raw_moments(a: Any, b: Any) -> list[Any]:
    mass, moments = _normal_mass(a, b), [0.0, 1.0]
    ends = [np.where(np.isinf(x), 0, x) for x in (a, b)]
    densities = [
        np.where(np.isinf(x), 0, np.exp(-end * end / 2 - LOG_ROOT_TAU - mass))
        for x, end in zip((a, b), ends, strict=True)
    ]
    for k in range(4):
        moments.append(k * moments[-2] + densities[0] * ends[0] ** k - densities[1] * ends[1] ** k)
    return moments[2:]


def from_raw_moments(m1: Any, m2: Any, m3: Any, m4: Any) -> tuple[Any, ...]:
    variance = m2 - m1 * m1
    third, fourth = (
        m3 - m1 * (3 * m2 - 2 * m1 * m1),
        m4 - m1 * (4 * m3 - m1 * (6 * m2 - 3 * m1 * m1)),
    )
    return m1, variance, third / variance**1.5, fourth / (variance * variance) - 3


def _skew_cdf(x: Any, a: Any) -> Any:
    """In the far tail its terms cancel, so there it is an integral, by Gauss and Laguerre."""
    near = ndtr(x) - 2 * scipy("special.owens_t")(x, a)
    is_far = (near < 1e-6) & (x < 0) & (a > 0)
    x, a = np.where(is_far, x, -5), np.where(is_far, a, 1)
    rate = stop_gradient(np.maximum(-x * (1 + a * a), 2 * np.sqrt(1 + a * a)))
    nodes, weights = np.polynomial.laguerre.laggauss(48)
    points = x[..., None] - nodes / rate[..., None]
    far = (weights * np.exp(nodes + _skew_log_density(points, a[..., None]))).sum(-1) / rate
    return np.where(is_far, far, near)


def _skew_log_density(x: Any, a: Any) -> Any:
    return math.log(2) - x * x / 2 - LOG_ROOT_TAU + log_ndtr(as_array(a * x))


def _skew_quantile(q: Any, a: Any) -> Any:
    """SciPy's value, with the slopes of Newton's steps from it."""
    x = value = scipy("special._ufuncs._skewnorm_ppf")(stop_gradient(q), 0.0, 1.0, stop_gradient(a))
    for _ in range(3):
        x = x - (_skew_cdf(as_array(x), a) - q) / np.exp(_skew_log_density(x, a))
    return with_slopes_of(as_array(value), x)


def _circular_cdf(x: Any, kappa: Any) -> Any:
    """As SciPy: a Fourier series, or for a narrow peak a normal approximation."""
    ive, orders = scipy("special.ive"), np.arange(1.0, 64)
    terms = ive(orders, kappa[..., None]) * np.sin(orders * x[..., None]) / orders
    series = 0.5 + (x / 2 + terms.sum(-1) / ive(0, kappa)) / np.pi
    turns = np.round(x / math.tau)
    z = math.sqrt(2 / math.pi) / ive(0, kappa) * np.sin(x / 2 - np.pi * turns)
    return np.where(kappa < 50, series, ndtr(as_array(z)) + turns)


def _student_entropy(df: Any) -> Any:
    """For many degrees of freedom its terms cancel, and a series takes their place."""
    psi, half = scipy("special.psi"), (df + 1) / 2
    exact = half * (psi(half) - psi(df / 2)) + np.log(df) / 2 + scipy("special.betaln")(df / 2, 0.5)
    series = np.polyval([1 / 4, 3 / 10, -1 / 8, -1 / 6, 1 / 4, 1, LOG_ROOT_TAU + 0.5], 1 / df)
    return np.where(df < 100, exact, series)


STANDARD_FORMS: dict[str, dict[str, Callable[..., Any]]] = {
    "genextreme": {
        "_logpdf": _extreme_log_density,
        "_pdf": lambda x, c: np.exp(_extreme_log_density(x, c)),
        "_logcdf": lambda x, c: -np.exp(-_log_of_power(-c, x)),
        "_cdf": lambda x, c: np.exp(-np.exp(-_log_of_power(-c, x))),
        "_sf": lambda x, c: -np.expm1(-np.exp(-_log_of_power(-c, x))),
        "_ppf": lambda q, c: _power_of_log(-c, -np.log(-np.log(q))),
        "_isf": lambda q, c: _power_of_log(-c, -np.log(-np.log1p(-q))),
        "_stats": _extreme_moments,
    },
    "t": {"_entropy": _student_entropy},
    "genpareto": {
        "_logpdf": lambda x, c: -(1 + c) * _log_of_power(c, x),
        "_pdf": lambda x, c: np.exp(-(1 + c) * _log_of_power(c, x)),
        "_logsf": lambda x, c: -_log_of_power(c, x),
    },
    "truncnorm": {
        "_logpdf": lambda x, a, b: -x * x / 2 - LOG_ROOT_TAU - _normal_mass(a, b),
        "_pdf": lambda x, a, b: np.exp(-x * x / 2 - LOG_ROOT_TAU - _normal_mass(a, b)),
        "_cdf": lambda x, a, b: np.exp(_normal_mass(a, x) - _normal_mass(a, b)),
        "_sf": lambda x, a, b: np.exp(_normal_mass(x, b) - _normal_mass(a, b)),
        "_logcdf": lambda x, a, b: _truncated_log_tails(x, a, b)[0],
        "_logsf": lambda x, a, b: _truncated_log_tails(x, a, b)[1],
        "_ppf": _truncated_quantile,
        "_isf": lambda q, a, b: -_truncated_quantile(q, -b, -a),
        "_stats": lambda a, b: from_raw_moments(*_truncated_raw_moments(a, b)),
        "_entropy": lambda a, b: (
            LOG_ROOT_TAU + _normal_mass(a, b) + _truncated_raw_moments(a, b)[1] / 2
        ),
    },
    "skewnorm": {
        "_logpdf": _skew_log_density,
        "_pdf": lambda x, a: np.exp(_skew_log_density(x, a)),
        "_cdf": _skew_cdf,
        "_sf": lambda x, a: _skew_cdf(-x, -a),
        "_ppf": _skew_quantile,
        "_isf": lambda q, a: -_skew_quantile(q, -a),
    },
    **{name: {"_cdf": _circular_cdf} for name in ("vonmises", "vonmises_line")},
}


def _truncated_log_tails(x: Any, a: Any, b: Any) -> tuple[Any, Any]:
    lower, upper = (_normal_mass(*ends) - _normal_mass(a, b) for ends in [(a, x), (x, b)])
    return (
        np.where(lower < upper, lower, np.log1p(-np.exp(upper))),
        np.where(lower < upper, np.log1p(-np.exp(lower)), upper),
    )
