"""The common distributions of `scipy.stats`, called directly or frozen.

Each is given in its standard form. As in SciPy, parameters that are out of range give NaN.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.results import Handle
from nbtrace.frontend.overloads.numpy import special
from nbtrace.frontend.overloads.numpy.incomplete import beta_tails, gamma_tails
from nbtrace.frontend.overloads.numpy.special import betaln, gammaln, log_expit, xlog1py, xlogy
from nbtrace.frontend.overloads.scipy.linalg import cholesky, solve_triangular
from nbtrace.frontend.tracers.context import name_of
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.registry import Overload, finder
from nbtrace.frontend.tracers.values import as_array

_LOG_ROOT_TAU = math.log(math.tau) / 2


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


def _logarithms(lower: Any, upper: Any) -> tuple[Any, Any]:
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
        "log_tails": lambda *args: (_logarithms(*tails(*args))[0], -hazard(*args))[::order],
    }


def _symmetric(cdf: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, Any]]:
    return lambda x: (cdf(x), cdf(-x))


def _normal(x: Any) -> Any:
    return -x * x / 2 - _LOG_ROOT_TAU


def _student_tails(x: Any, df: Any) -> tuple[Any, Any]:
    """At 0 the beta function's slope is infinite, so near it the density's series gives them."""
    total = df + x * x
    is_far = total == np.inf
    share, rest = np.where(is_far, 0, df / total), np.where(is_far, 1, x * x / total)
    half = beta_tails(df / 2, np.full_like(df, 0.5), share, rest)[0] / 2
    half = np.where(df == np.inf, special.ndtr(-abs(x)), half)
    bend, size = (1 + 1 / df) * x * x, np.where(x < 0, -x, x)
    series = 1 - bend / 6 + bend * (1 + 3 / df) * x * x / 40
    half = np.where(bend < 1e-6, 0.5 - size * series * np.exp(_student(0.0, df)), half)
    return np.where(x < 0, half, 1 - half), np.where(x < 0, 1 - half, half)


def _student(x: Any, df: Any) -> Any:
    finite = -betaln(df / 2, 0.5) - np.log(df) / 2 - (df + 1) / 2 * np.log1p(x * x / df)
    return np.where(df == np.inf, _normal(x), finite)


def _half_normal_tails(x: Any) -> tuple[Any, Any]:
    return special.erf(x / math.sqrt(2)), 2 * special.ndtr(-x)


def _half_normal_log_tails(x: Any) -> tuple[Any, Any]:
    lower, upper = _logarithms(*_half_normal_tails(x))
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
    "t": Family(_student, _student_tails),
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
            x == 0, -np.inf, -((np.log(x) / s) ** 2) / 2 - np.log(s * x) - _LOG_ROOT_TAU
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
        log_tails=lambda k, p: (_logarithms(*_geometric_tails(k, p))[0], k * np.log1p(-p)),
        powers=lambda k, p: [_power_of_rest(p, k - 1)],
    ),
}


def _doubles(x: Any) -> Any:
    return as_array(as_array(x).astype(float))


class Frozen:
    """A distribution with its parameters, some of which may be traced."""

    def __init__(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._name, self._family = name, (family := FAMILIES[name])
        names = [*inspect.signature(family.log_density).parameters]
        kind, defaults = inspect.Parameter.POSITIONAL_OR_KEYWORD, {"loc": 0, "scale": 1}
        options = [*defaults.items()][: 2 - family.is_discrete]
        parameters = [inspect.Parameter(name, kind) for name in names[1:]]
        parameters += [inspect.Parameter(name, kind, default=x) for name, x in options]
        given = defaults | inspect.Signature(parameters).bind(*args, **kwargs).arguments
        self._loc, self._scale, *self._shapes = (
            _doubles(given[x]) for x in (*defaults, *names[1:])
        )

    def _finished(self, result: Any, x: Any) -> Any:
        is_valid = self._family.accepts(*self._shapes) & (self._scale > 0) & ~np.isnan(x)
        # A product, so that the gradient is NaN too.
        return (result * np.where(is_valid, 1, np.nan))[()]

    def _density(self, x: Any, is_log: bool) -> Any:
        family, x = self._family, (_doubles(x) - self._loc) / self._scale
        low, high = family.support(*self._shapes)
        is_zero = (x < low) | (x > high) | (family.is_discrete & (x != np.floor(x)))
        rest = family.log_density(x, *self._shapes) - np.log(self._scale)
        powers = family.powers(x, *self._shapes)
        inside = sum((power.logarithm for power in powers), rest)
        # A density that is 0 at an end of the support stays so as its parameters move. At a finite
        # end that is left to the powers, unless it is a logarithm, which has no slope there.
        is_end = np.isinf(x) if family.is_discrete or not is_log else (x == low) | (x == high)
        is_zero = is_zero | (is_end & (inside == -np.inf))
        if is_log:
            return self._finished(np.where(is_zero, -np.inf, inside), x)
        # A power has a slope where its base is 0, as Poisson's `mu ** 1` does. A logarithm has not.
        inside = np.exp(sum((np.where(p.base == 0, 0, p.logarithm) for p in powers), rest))
        for base, exponent, _ in powers:
            inside = np.where(base == 0, inside * base**exponent, inside)
        return self._finished(np.where(is_zero, 0, inside), x)

    def _tail(self, x: Any, is_upper: bool, is_log: bool) -> Any:
        family, x = self._family, (_doubles(x) - self._loc) / self._scale
        low, high = family.support(*self._shapes)
        x = np.floor(x) if family.is_discrete else x
        is_below = x < low if family.is_discrete else x <= low
        if is_log and family.log_tails:
            tails = family.log_tails(as_array(x), *self._shapes)
        else:
            tails = family.tails(as_array(x), *self._shapes)
            tails = _logarithms(*tails) if is_log else tails
        ends = (-np.inf, 0.0) if is_log else (0.0, 1.0)
        inside = np.where(x >= high, ends[not is_upper], tails[is_upper])
        return self._finished(np.where(is_below, ends[is_upper], inside), x)

    def __getattr__(self, method: str) -> Callable[[Any], Any]:
        density = "pmf" if self._family.is_discrete else "pdf"
        methods: dict[str, Callable[[Any], Any]] = {
            f"log{density}": functools.partial(self._density, is_log=True),
            density: functools.partial(self._density, is_log=False),
            **{
                name: functools.partial(self._tail, is_upper="sf" in name, is_log="log" in name)
                for name in ("cdf", "sf", "logcdf", "logsf")
            },
        }
        if method.startswith("_"):
            raise AttributeError(method)
        if method not in methods:
            cause = f"scipy.stats.{self._name}.{method} cannot be traced."
            raise unsupported(cause, f"Use {', '.join(methods)}; or give it with nt.register.")
        return lambda x: np.errstate(all="ignore")(methods[method])(x)


class MultivariateNormal:
    def __init__(self, mean: Any = None, cov: Any = 1) -> None:
        cov = _doubles(cov)
        self._mean = np.atleast_1d(_doubles(np.zeros(cov.shape[:1] or 1) if mean is None else mean))
        cov = cov if cov.ndim == 2 else np.diag(np.broadcast_to(cov, self._mean.shape))
        self._root = cholesky(cov, lower=True)

    def logpdf(self, x: Any) -> Any:
        x, size = _doubles(x), self._mean.shape[0]
        offsets = (x[..., None] if x.ndim < 2 and size == 1 else x) - self._mean
        whitened = solve_triangular(
            self._root, offsets.reshape(-1, size).T, lower=True, check_finite=False
        )
        squares = np.square(whitened).sum(0).reshape(offsets.shape[:-1])
        return np.squeeze(-squares / 2 - np.log(np.diag(self._root)).sum() - size * _LOG_ROOT_TAU)[
            ()
        ]

    def pdf(self, x: Any) -> Any:
        return np.exp(self.logpdf(x))


def _maker(distribution: Any) -> Callable[..., Any] | None:
    """What makes the tracer for a frozen distribution of this kind."""
    stats = sys.modules["scipy.stats"]
    if distribution is stats.multivariate_normal:
        return MultivariateNormal
    name = getattr(distribution, "name", "")
    is_known = name in FAMILIES and type(distribution) is type(getattr(stats, name))
    return functools.partial(Frozen, name) if is_known else None


_METHODS = ("pdf", "logpdf", "pmf", "logpmf", "cdf", "logcdf", "sf", "logsf")


@finder
def _find(function: Any) -> Overload | None:
    owner: Any = getattr(function, "__self__", function) if inspect.ismethod(function) else function
    method, part = name_of(function), functools.partial(hooks.attribute, owner)
    if isinstance(handle := deferred(owner), Handle):
        owner = handle.example
    if not type(owner).__module__.startswith("scipy.stats."):
        return None
    if owner is function:
        return (make := _maker(owner)) and Overload(make)
    if method != "rvs" and (make := _maker(owner)):
        return Overload(functools.partial(_unfrozen, make, method))
    if method not in _METHODS:
        return None
    if hasattr(owner, "dist") and (make := _maker(owner.dist)):

        def frozen(x: Any) -> Any:
            part("dist")  # which guards its class
            return getattr(make(*part("args"), **part("kwds")), method)(x)

        return Overload(frozen)
    if type(owner).__name__ == "multivariate_normal_frozen":
        return Overload(lambda x: getattr(MultivariateNormal(part("mean"), part("cov")), method)(x))
    return None


def _unfrozen(make: Callable[..., Any], method: str, /, *args: Any, **kwargs: Any) -> Any:
    x, *parameters = args or [kwargs.pop("x", kwargs.pop("k", None))]
    return getattr(make(*parameters, **kwargs), method)(x)
