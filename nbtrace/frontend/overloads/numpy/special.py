"""`scipy.special`. Its ufuncs are known by name, so that SciPy need not be imported."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.primitive import Primitive
from nbtrace.frontend.overloads.numpy.complex_numbers import from_parts
from nbtrace.frontend.overloads.numpy.composite import array_of
from nbtrace.frontend.overloads.numpy.ufuncs import ON_COMPLEX, on_arrays, register
from nbtrace.frontend.tracers.values import lift
from nbtrace.ops import elementwise, holomorphic, special


def _lifted(primitive: Primitive) -> Callable[[Any], Any]:
    return lambda x: array_of(primitive(lift(x)))


_constant = _lifted(elementwise.stop_gradient)
gammaln, _erfc, _ndtri = map(_lifted, (special.gammaln, special.erfc, special.ndtri))
erf, expit, log_ndtr = map(_lifted, (elementwise.erf, elementwise.expit, special.log_ndtr))


def ndtr(x: Any) -> Any:
    return 0.5 * _erfc(x * -math.sqrt(0.5))


def log_expit(x: Any) -> Any:
    return np.where(x < 0, x, 0) - np.log1p(np.exp(np.where(x < 0, x, -x)))


def _logit(p: Any) -> Any:
    centred = 2 * (p - 0.5)
    return np.where(abs(centred) < 0.4, np.log1p(centred) - np.log1p(-centred), np.log(p / (1 - p)))


def _times(logarithm: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    """0 times anything but NaN is 0. Where the logarithm is finite, the product keeps its slope."""

    def product(x: Any, y: Any) -> Any:
        factor = logarithm(y)
        return np.where((x == 0) & ~np.isfinite(factor) & ~np.isnan(y), 0, x * factor + 0.0)

    return product


xlogy, xlog1py = _times(np.log), _times(np.log1p)


def betaln(a: Any, b: Any) -> Any:
    """For a large argument, two of the three terms would cancel."""
    small, large = np.where(a < b, a, b), np.where(a < b, b, a)
    # Where poles of the gamma function cancel, B(-m, n) has the size of B(1 + m - n, n).
    are_whole = (small == np.floor(small)) & (large == np.floor(large))
    cancel = are_whole & (large > 0) & (a + b < 1) & np.isfinite(small)
    a, b = np.where(cancel, 1 - a - b, small), large
    small, large = np.where(a < b, a, b), np.where(a < b, b, a)
    total, rest = a + b, special.stirling_rest
    gap = small - (large - 0.5) * np.log1p(small / large) - small * np.log(total)
    is_far = (large >= special.ASYMPTOTIC) & (small > 0) & np.isfinite(large)
    gap = np.where(is_far, gap + rest(large) - rest(total), gammaln(large) - gammaln(total))
    limit = np.where(small > 0, 0 * small - np.inf, np.inf)  # NaN if both are infinite
    result = np.where((large == np.inf) & ~np.isnan(small), limit, gammaln(small) + gap)
    is_pole = ((a <= 0) & (a == np.floor(a))) | ((b <= 0) & (b == np.floor(b)))
    return np.where(is_pole, np.inf, result)


def _log_ratio(x: Any, y: Any) -> Any:
    """The ratio has the better value, and the difference has derivatives that stay in range."""
    is_normal, difference = np.isfinite(x / y) & np.isfinite(y / x), np.log(x) - np.log(y)
    of_ratio = _constant(np.log(x / y)) + (difference - _constant(difference))
    return np.where(is_normal, of_ratio, difference)


def _divergence(x: Any, y: Any, inside: Any, at_zero: Any) -> Any:
    edge = np.where((x == 0) & (y >= 0), at_zero, np.inf)
    edge = np.where(np.isnan(x) | np.isnan(y), np.nan, edge)
    return np.where((x > 0) & (y > 0), inside, edge)


def _rel_entr(x: Any, y: Any) -> Any:
    """A ratio near 1 has lost the digits of its logarithm. The difference has them."""
    logarithm = np.where(abs(x - y) < 0.5 * y, np.log1p((x - y) / y), _log_ratio(x, y))
    return _divergence(x, y, x * logarithm, np.zeros_like(y))


def _kl_div(x: Any, y: Any) -> Any:
    """The terms cancel near x == y, so they are added in SciPy's order and precision."""
    a, b = x.astype(np.float64), y.astype(np.float64)
    return _divergence(x, y, (a * _log_ratio(a, b) - a + b).astype(x.dtype), y)


def _huber(delta: Any, r: Any) -> Any:
    loss = np.where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta))
    return np.where(delta < 0, np.inf, loss)


def _voigt_profile(x: Any, sigma: Any, gamma: Any) -> Any:
    """Without a Gaussian width it is a Lorentzian. The term in `sigma` gives that its curvature."""
    dtype, (x, sigma, gamma) = x.dtype, (own.astype(float) for own in (x, sigma, gamma))
    z, width = from_parts(x, gamma), math.sqrt(2) * np.where(sigma == 0, 1, sigma)
    general = _lifted(holomorphic.wofz)(z / width).real / (width * math.sqrt(math.pi))
    lorentzian = (1j / math.pi * (1 + np.square(sigma / z)) / z).real
    lorentzian = np.where(z == 0, np.inf, np.where(np.isinf(z), 0, lorentzian))
    return np.where(sigma == 0, lorentzian, np.where(np.isinf(x), 0, general)).astype(dtype)


for _primitive in (
    elementwise.erf,
    elementwise.expit,
    special.entr,
    special.erfc,
    special.erfcx,
    special.erfinv,
    special.log_ndtr,
    special.ndtri,
    special.gamma,
    special.gammaln,
):
    register(f"scipy.special.{_primitive.name}", _primitive)
register("scipy.special.psi", special.digamma)
register("scipy.special.wofz", ON_COMPLEX.setdefault("scipy.special.wofz", holomorphic.wofz))

_COMPOSED: dict[str, Callable[..., Any]] = {
    "ndtr": ndtr,
    "erfcinv": lambda x: _ndtri(0.5 * x) * -math.sqrt(0.5),
    "betaln": betaln,
    "log_expit": log_expit,
    "logit": _logit,
    "xlogy": xlogy,
    "xlog1py": xlog1py,
    "rel_entr": _rel_entr,
    "kl_div": _kl_div,
    "huber": _huber,
    "voigt_profile": _voigt_profile,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "cbrt": np.cbrt,
    "exp2": np.exp2,
}
for _name, _function in _COMPOSED.items():
    register(f"scipy.special.{_name}", on_arrays(_function))
