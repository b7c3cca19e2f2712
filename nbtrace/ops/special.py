"""Special functions, each a formula over the elementwise ops. SciPy's own define their meaning."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbtrace.core.rules import Slope
from nbtrace.ops import special_coefficients as fits
from nbtrace.ops.elementwise import (
    POSITIVE,
    UNIT,
    absolute,
    copysign,
    cos,
    equal,
    exp,
    floor,
    isfinite,
    isinf,
    less_equal,
    log,
    log1p,
    minimum,
    power,
    rint,
    sin,
    sqrt,
    tan,
    trunc,
    unbounded,
    where,
)
from nbtrace.ops.elementwise_base import Elementwise, elementwise
from nbtrace.ops.terms import Term

# Far in the tails, the rounding of an argument alone is worth more than that. Near the zeros of
# `gammaln` and `digamma` it counts in ULP of 1.
ULPS = 64

# The Bernoulli numbers B2, B4 and so on. From 8 on, a series with these is exact to a float64.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
ASYMPTOTIC = 8

_ROOT_HALF, _ROOT_PI = math.sqrt(0.5), math.sqrt(math.pi)


def _special(name: str, formula: Callable[..., Term], slope: Any, **options: Any) -> Elementwise:
    """Only a user who has called one of SciPy's functions gets here, so SciPy is there."""

    def evaluate(x: np.ndarray) -> np.ndarray:
        return getattr(importlib.import_module("scipy.special"), name)(x)

    return elementwise(
        name, evaluate, formula=formula, partials=lambda x, y: (slope(x, y),), ulps=ULPS, **options
    )


def polynomial(coefficients: Sequence[float], t: Any) -> Any:
    """Highest power first."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * t + coefficient
    return total


def _fitted(fit: Mapping[int, Sequence[float]], t: Term, like: Term) -> Term:
    return polynomial(fit[like.dtype.itemsize], t)


# The normal distribution


def _scaled_tail(x: Term, size: Term) -> Term:
    return _fitted(fits.ERFCX, 1 - 8 / (size + 4), x) / (size + 0.5)


def _exp_of_square(sign: int, size: Term) -> Term:
    """In two parts, since rounding the square would cost as many ULP as it is large."""
    size = minimum(size, 30)
    leading = trunc(size * 64) * (1 / 64)
    return exp(sign * leading * leading) * exp(sign * (size - leading) * (size + leading))


def _erfcx(x: Term) -> Term:
    tail = _scaled_tail(x, size := absolute(x))
    return where(x < 0, 2 * _exp_of_square(1, size) - tail, tail)


def _erfc(x: Term) -> Term:
    tail = _scaled_tail(x, size := absolute(x)) * _exp_of_square(-1, size)
    return where(x < 0, 2 - tail, tail)


def _log_ndtr(x: Term) -> Term:
    tail = 0.5 * _scaled_tail(x, size := absolute(x) * _ROOT_HALF)
    return where(x < 0, log(tail) - size * size, log1p(-tail * _exp_of_square(-1, size)))


def _quantile(x: Term, centred: Term, outside: Term) -> Term:
    """Of the probability (1 + centred) / 2, which leaves `outside` in its nearer tail."""
    distance, s = -log(4 * outside * (1 - outside)), sqrt(-2 * log(outside))
    centre = centred * _fitted(fits.CENTRE, distance * (1 / 3.125) - 1, x)
    tail = s * _fitted(fits.TAIL, minimum((log(s) - 2.5) * (1 / 1.25), 1), x)
    return where(distance < 6.25, centre, copysign(tail, centred))


def _erfcx_gap(x: Term) -> Term:
    """`1 / (sqrt(pi) erfcx(x)) - x`, whose terms cancel. From 1 on, the fit's slope is good too.

    A derivative's rule does not know its dtype, so one fit serves both.
    """
    return polynomial(fits.ERFCX_GAP[8], 1 - 8 / (x + 4)) / (x + 1)


def _erfcx_slope(x: Term, y: Term) -> Slope:
    return Slope(2 * where(x > 1, -y * _erfcx_gap(x), x * y - 1 / _ROOT_PI), level=True)


def _log_ndtr_slope(x: Term, y: Term) -> Slope:
    """The density over the probability. On the left it nears -x, and their logarithms cancel."""
    left = math.sqrt(2) * _erfcx_gap(x * -_ROOT_HALF) - x
    right = exp(-0.5 * (x * x) - y) * (1 / math.sqrt(math.tau))
    return Slope(where(x < -math.sqrt(2), left, right), level=True)


erfcx = _special("erfcx", _erfcx, _erfcx_slope)
erfc = _special("erfc", _erfc, lambda x, y: Slope(-2 / _ROOT_PI * exp(-(x * x)), level=True))
log_ndtr = _special("log_ndtr", _log_ndtr, _log_ndtr_slope)
ndtri = _special(
    "ndtri",
    lambda p: _quantile(p, 2 * p - 1, minimum(p, 1 - p)),
    lambda p, y: Slope(math.sqrt(math.tau) * exp(0.5 * y * y), pole=isinf(y)),
    domain=(0.01, 0.99),
)
erfinv = _special(
    "erfinv",
    lambda x: _quantile(x, x, 0.5 * (1 - absolute(x))) * _ROOT_HALF + 0.0,
    lambda x, y: Slope(_ROOT_PI / 2 * exp(y * y), pole=isinf(y)),
    domain=UNIT,
)

# As a product its curvature would be x / x ** 2. At 0 it counts as constant: a probability that has
# underflowed must not bring an infinite slope.
entr = _special(
    "entr",
    lambda x: where(x < 0, -math.inf, where(equal(x, 0), 0, -x * log(x))),
    lambda x, y: where(less_equal(x, 0), 0, -1 - log(x)),
    domain=POSITIVE,
)

# The gamma function. Recurrences bring an argument near 1, or far enough out for a series.


def stirling_rest(x: Any) -> Any:
    """What `gammaln(x)` has beyond `(x - 1/2) log(x) - x + log(2 pi) / 2`."""
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]
    inverse = 1 / x
    return polynomial(terms[::-1], inverse * inverse) * inverse


def _gammaln(x: Term) -> Term:
    whole = floor(size := absolute(x))
    part, product = size - whole, where(whole < 1, size, 1)
    for k in range(1, ASYMPTOTIC - 1):
        product *= where(whole > k, part + k, 1)
    near_one = part * (part - 1) * _fitted(fits.GAMMALN, 2 * part - 1, x)
    small = near_one + where(whole < 1, -1, 1) * log(product) + 0.0
    large = (size - 0.5) * (log(size) - 1) + (math.log(2 * math.pi) - 1) / 2 + stirling_rest(size)
    positive = where(size < ASYMPTOTIC, small, large)
    wave = absolute(sin(math.pi * (x - rint(x)))) * (1 / math.pi)
    negative = where(equal(wave, 0), math.inf, -log(wave) - log(size) - positive)
    finite = where(x < 0, negative, positive)
    # SciPy's overflows where 1 / x does in float64.
    return where(isfinite(x), where(size < 2.0**-1024, math.inf, finite), x)


def _gamma(x: Term) -> Term:
    """Far out the power is taken in two halves, so that it overflows no sooner than the result."""
    whole = floor(size := absolute(x))
    part, product = size - whole, where(whole < 1, 1 / size, 1)
    for k in range(1, ASYMPTOTIC - 1):
        product *= where(whole > k, part + k, 1)
    small = product * exp(part * (part - 1) * _fitted(fits.GAMMALN, 2 * part - 1, x))
    far = minimum(size, 200 if x.dtype.itemsize == 8 else 44)
    half = where(size < ASYMPTOTIC, 1, power(far, 0.5 * far - 0.25))
    large = half * exp(-far) * (math.sqrt(math.tau) * exp(stirling_rest(far)))
    rest = where(size < ASYMPTOTIC, small, large)
    wave = sin(math.pi * (x - rint(x))) * (1 - 2 * absolute(rint(x) - 2 * rint(x / 2)))
    negative = where(equal(x, floor(x)), math.nan, math.pi / wave / (size * rest) / half)
    return where(size < 1e-18, 1 / x, where(x < 0, negative, rest * half))


def _reflected(x: Term) -> tuple[Term, Term, Term]:
    """Whether x is replaced by 1 - x, the argument then, and the angle of the reflection."""
    is_reflected = less_equal(x, 0)
    angle = math.pi * where(equal(x, 0), x, x - rint(x))
    return is_reflected, where(is_reflected, 1 - x, x), angle


def _digamma(x: Term) -> Term:
    is_reflected, near, angle = _reflected(x)
    inverse = 1 / (far := near + ASYMPTOTIC)
    terms = [b / (2 * k) for k, b in enumerate(BERNOULLI, 1)]
    total = log(far) - 0.5 * inverse - polynomial([*terms[::-1], 0], inverse * inverse)
    for k in reversed(range(ASYMPTOTIC)):
        total -= 1 / (near + k)
    reflection = where((x < 0) & equal(angle, 0), math.nan, math.pi / tan(angle))
    return where(is_reflected, total - reflection, total)


def _trigamma(x: Term) -> Term:
    is_reflected, near, angle = _reflected(x)
    inverse = 1 / (near + ASYMPTOTIC)
    total = inverse * (polynomial([*BERNOULLI[::-1], 1], inverse * inverse) + 0.5 * inverse)
    for k in reversed(range(ASYMPTOTIC)):
        total += (term := 1 / (near + k)) * term
    wave = math.pi / sin(angle)
    return where(is_reflected, wave * wave - total, total)


def _tetragamma(x: Term) -> Term:
    """Its own derivatives are those of this formula."""
    is_reflected, near, angle = _reflected(x)
    inverse = 1 / (near + ASYMPTOTIC)
    terms = [b * (2 * k + 1) for k, b in enumerate(BERNOULLI, 1)]
    total = inverse * inverse * (polynomial([*terms[::-1], 1], inverse * inverse) + inverse)
    for k in reversed(range(ASYMPTOTIC)):
        total += 2 * (term := 1 / (near + k)) * term * term
    wave = math.pi / sin(angle)
    return -where(is_reflected, total + 2 * wave * wave * wave * cos(angle), total)


def _evaluate_trigamma(x: np.ndarray) -> np.ndarray:
    """SciPy's takes as many steps as a negative argument is large, so that is reflected."""
    zeta = importlib.import_module("scipy.special").zeta
    wide = x.astype(float)
    with np.errstate(all="ignore"):
        wave = np.pi / np.sin(np.pi * (wide - np.rint(wide)))
        total = zeta(2, np.where(wide <= 0, 1 - wide, wide))
        return np.where(wide <= 0, wave * wave - total, total).astype(x.dtype)


def _is_pole(x: Term) -> Term:
    return less_equal(x, 0) & equal(x, floor(x))


# As an op it keeps the graphs of second derivatives small.
trigamma = elementwise(
    "trigamma",
    _evaluate_trigamma,
    partials=lambda x, y: (Slope(_tetragamma(x), level=True, pole=_is_pole(x)),),
    formula=_trigamma,
    domain=(-2.9, 11),
    ulps=ULPS,
)
digamma = _special(
    "digamma",
    _digamma,
    lambda x, y: Slope(unbounded(trigamma(x), x), pole=_is_pole(x)),
    domain=(-2.9, 11),
)
gammaln = _special(
    "gammaln", _gammaln, lambda x, y: Slope(digamma(x), pole=_is_pole(x)), domain=(-2.9, 11)
)
gamma = _special(
    "gamma", _gamma, lambda x, y: Slope(y * digamma(x), pole=_is_pole(x)), domain=(0.1, 30)
)
