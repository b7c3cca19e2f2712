"""Special functions, each a formula over the elementwise ops. SciPy's own define their meaning."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbtrace.ops import special_coefficients as fits
from nbtrace.ops.elementwise import (
    UNIT,
    Elementwise,
    absolute,
    copysign,
    elementwise,
    equal,
    exp,
    floor,
    isfinite,
    less_equal,
    log,
    log1p,
    minimum,
    rint,
    sin,
    sqrt,
    tan,
    trunc,
    where,
)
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


erfcx: Elementwise = _special("erfcx", _erfcx, lambda x, y: 2 * x * y - 2 / _ROOT_PI)
erfc = _special("erfc", _erfc, lambda x, y: -2 / _ROOT_PI * exp(-(x * x)))
log_ndtr = _special(
    "log_ndtr", _log_ndtr, lambda x, y: math.sqrt(2 / math.pi) / erfcx(x * -_ROOT_HALF)
)
ndtri = _special(
    "ndtri",
    lambda p: _quantile(p, 2 * p - 1, minimum(p, 1 - p)),
    lambda p, y: math.sqrt(2 * math.pi) * exp(0.5 * y * y),
    domain=(0.01, 0.99),
)
erfinv = _special(
    "erfinv",
    lambda x: _quantile(x, x, 0.5 * (1 - absolute(x))) * _ROOT_HALF + 0.0,
    lambda x, y: _ROOT_PI / 2 * exp(y * y),
    domain=UNIT,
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


def _trigamma(x: Term, _: Term) -> Term:
    """Its own derivatives are those of this formula."""
    is_reflected, near, angle = _reflected(x)
    inverse = 1 / (near + ASYMPTOTIC)
    total = inverse * (polynomial([*BERNOULLI[::-1], 1], inverse * inverse) + 0.5 * inverse)
    for k in reversed(range(ASYMPTOTIC)):
        total += (term := 1 / (near + k)) * term
    wave = math.pi / sin(angle)
    return where(is_reflected, wave * wave - total, total)


digamma = _special("digamma", _digamma, _trigamma, domain=(-2.9, 11))
gammaln = _special("gammaln", _gammaln, lambda x, y: digamma(x), domain=(-2.9, 11))
