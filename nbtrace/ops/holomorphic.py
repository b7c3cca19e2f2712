"""Functions of a complex variable: each with its slope, and a formula in real ops.

The formulas follow Kahan, "Branch cuts for complex elementary functions" (1987). On a cut, the sign
of a zero chooses the side. That is why some sums are written as differences: `z - -1` keeps the
imaginary part -0.0, and `z + 1` does not.
"""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.core.rules import Partials, Slope
from nbtrace.ops import elementwise as ew
from nbtrace.ops.complex_parts import ComplexOp, Pair, Vanishing, choice, complex_, imag, real
from nbtrace.ops.elementwise import absolute, copysign, equal, isinf, levelling, where
from nbtrace.ops.elementwise_base import signature
from nbtrace.ops.terms import Term

# Beside a square of this size, 1 is lost. Its own square fits a float32.
LARGE = 2.0**30

# NumPy multiplies for whole exponents below this.
MOST_MULTIPLIED = 100


def holomorphic(
    name: str,
    evaluate: Callable[..., Any],
    partials: Callable[..., Sequence[Any]],
    on_parts: Callable[..., Pair],
) -> ComplexOp:
    infer, samples = signature(evaluate, "c", domain=(-1.5, 1.5))
    return ComplexOp(
        f"complex_{name}", infer, evaluate, samples, Partials(partials), on_parts=on_parts, ulps=16
    )


def _times(large: Term, factor: Term) -> Term:
    """A factor of 0 gives 0, even if the other has overflowed."""
    return where(equal(factor, 0), copysign(1, large), large) * factor


def _size(z: Pair) -> Term:
    return ew.maximum(absolute(z.x), absolute(z.y))


# Exponentials


def _exp(z: Pair) -> Pair:
    cosine, sine = ew.cos(z.y), ew.sin(z.y)
    if type(z.x) is Vanishing:  # as in exp(1j * x)
        return Pair(cosine + z.x, sine * (1 + z.x))
    # In two halves, since the cosine may bring a product back within range.
    half = ew.exp(0.5 * z.x)
    turn = Pair(cosine, sine).each(lambda part: where(equal(z.x, -np.inf), copysign(0, part), part))
    return turn.each(lambda part: _times(half, _times(half, part)))


def _expm1(z: Pair) -> Pair:
    sine = ew.sin(0.5 * z.y)
    return Pair(ew.expm1(z.x) * ew.cos(z.y) - 2 * sine * sine, ew.exp(z.x) * ew.sin(z.y))


def _hyperbolic(z: Pair, along: ew.Elementwise, across: ew.Elementwise) -> Pair:
    return Pair(along(z.x) * ew.cos(z.y), _times(across(z.x), ew.sin(z.y)))


_sinh = functools.partial(_hyperbolic, along=ew.sinh, across=ew.cosh)
_cosh = functools.partial(_hyperbolic, along=ew.cosh, across=ew.sinh)


def _tanh(z: Pair) -> Pair:
    """Above and below, the usual quotient is divided by cosh(x) ** 2, so nothing overflows."""
    level, slope, cosine = ew.tanh(z.x), ew.tanh_slope(z.x), ew.cos(z.y)
    below = level * level + slope * cosine * cosine
    return Pair(level / below, slope * ew.sin(z.y) * cosine / below)


def _tanh_slope(z: Pair) -> Pair:
    """`1 - tanh(z) ** 2` would cancel far from the imaginary axis."""
    fading = _exp(choice(z.x < 0, z, -z))
    square = fading * fading
    secant = (fading + fading) / Pair(1 + square.x, square.y)
    return secant * secant


def _swapped(z: Term) -> Term:
    return complex_(imag(z), real(z))


def _mirrored(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    return lambda z: function(z.swapped()).swapped()


LN2, LN10 = math.log(2), math.log(10)

exp = holomorphic("exp", np.exp, lambda z, w: levelling(w), _exp)
exp2 = holomorphic(
    "exp2", np.exp2, lambda z, w: levelling(w * LN2), lambda z: _exp(z.each(lambda x: x * LN2))
)
expm1 = holomorphic("expm1", np.expm1, lambda z, w: levelling(exp(z)), _expm1)
sinh: ComplexOp = holomorphic("sinh", np.sinh, lambda z, w: (cosh(z),), _sinh)
cosh: ComplexOp = holomorphic("cosh", np.cosh, lambda z, w: (Slope(sinh(z), even=True),), _cosh)
sin: ComplexOp = holomorphic("sin", np.sin, lambda z, w: (cos(z),), _mirrored(_sinh))
cos: ComplexOp = holomorphic(
    "cos", np.cos, lambda z, w: (Slope(-sin(z), even=True),), lambda z: _cosh(Pair(-z.y, z.x))
)
tanh: ComplexOp = holomorphic("tanh", np.tanh, lambda z, w: levelling(tanh_slope(z)), _tanh)
tanh_slope: ComplexOp = holomorphic(
    "tanh_slope",
    lambda z: np.square(2 * (e := np.exp(np.where(z.real < 0, z, -z))) / (1 + e * e)),
    lambda z, w: levelling(-2 * tanh(z) * w),
    _tanh_slope,
)
tan = holomorphic("tan", np.tan, lambda z, w: levelling(tanh_slope(z * 1j)), _mirrored(_tanh))

# Roots, logarithms and powers


def _sqrt(z: Pair) -> Pair:
    """A power of four keeps the sum from overflowing, and subnormal numbers from losing digits."""
    is_large = _size(z) > 1
    x, y = (part * where(is_large, 0.25, 2.0**64) for part in (absolute(z.x), z.y))
    large = ew.sqrt(0.5 * (x + ew.hypot(x, y))) * where(is_large, 2, 2.0**-32)
    small = where(isinf(z.y), np.inf, absolute(z.y) / where(equal(large, 0), 1, 2 * large))
    sides = where(z.x < 0, small, large), where(z.x < 0, large, small)
    return Pair(sides[0], copysign(sides[1], z.y))


def _log_of_size(z: Pair) -> Term:
    """Near the unit circle, the excess over 1 is found without forming a square close to it."""
    large, small = _size(z), ew.minimum(absolute(z.x), absolute(z.y))
    is_near = (large > 0.6) & (large < 1.5)
    ratio = where(equal(small, 0) | isinf(large), 0, small / large)
    excess = where(is_near, (large - 1) * (large + 1) + small * small, ratio * ratio)
    total = ew.log(where(is_near, 1, large)) + 0.5 * ew.log1p(excess)
    return where(isinf(z.x) | isinf(z.y), np.inf, total)


def _log(z: Pair) -> Pair:
    return Pair(_log_of_size(z), ew.arctan2(z.y, z.x))


def _logarithm(name: str, scale: float) -> ComplexOp:
    return holomorphic(
        name,
        getattr(np, name),
        lambda z, w: (Slope(scale / z, pole=equal(z, 0)),),
        lambda z: _log(z).each(lambda part: part * scale),
    )


def _filled(z: Pair, x: Any, y: Any) -> Pair:
    """A constant. A term needs an operand that has a dtype."""
    is_any = ew.isnan(z.x)
    return Pair(where(is_any, x, x), where(is_any, y, y))


def _multiplied(z: Pair, count: Term) -> Pair:
    """`z ** count` for a whole count, by squaring."""
    result, square, rest = _filled(z, 1, 0), z, absolute(count)
    for _ in range(MOST_MULTIPLIED.bit_length()):
        half = ew.floor(0.5 * rest)
        result, square, rest = (
            choice(2 * half < rest, result * square, result),
            square * square,
            half,
        )
    return choice(count < 0, _filled(z, 1, 0) / result, result)


def _power(z: Pair, exponent: Pair) -> Pair:
    count = exponent.x.constant if exponent.y.constant == 0 else None
    if count is not None and count in range(-MOST_MULTIPLIED + 1, MOST_MULTIPLIED) and count:
        result = z
        for bit in bin(abs(int(count)))[3:]:
            result = result * result * z if bit == "1" else result * result
        result = result if count > 0 else _filled(z, 1, 0) / result
    else:
        result = _exp(exponent * _log(z))
    if count is None:
        is_whole = equal(exponent.x, ew.rint(exponent.x)) & equal(exponent.y, 0)
        is_whole &= absolute(exponent.x) < MOST_MULTIPLIED
        result = choice(is_whole, _multiplied(z, exponent.x), result)
    of_zero = where(exponent.x > 0, 0, np.nan)
    result = choice(equal(z.x, 0) & equal(z.y, 0), Pair(of_zero, of_zero), result)
    return choice(equal(exponent.x, 0) & equal(exponent.y, 0), _filled(z, 1, 0), result)


def _power_partials(z: Term, exponent: Term, w: Term) -> tuple[Slope, Slope]:
    """At z = 0, z ** 0 is constant in z, and 0 ** exponent is constant in the exponent."""
    at_zero, is_constant = equal(z, 0), equal(exponent, 0)
    slope = exponent * power(z, where(is_constant, 1, exponent - 1))
    by_base = Slope(slope, flat=is_constant, steep=at_zero & ew.invert(ew.isfinite(slope)))
    return by_base, Slope(w * log(where(at_zero, 1, z)), flat=at_zero & equal(w, 0), level=True)


def _reciprocal(z: Pair) -> Pair:
    is_tall = absolute(z.x) < absolute(z.y)
    large, small = where(is_tall, z.y, z.x), where(is_tall, z.x, z.y)
    ratio = small / large
    below = large + small * ratio
    return Pair(where(is_tall, ratio, 1) / below, -where(is_tall, 1, ratio) / below)


reciprocal = holomorphic(
    "reciprocal",
    np.reciprocal,
    lambda z, w: (Slope(w, pole=equal(z, 0), level=True, inner=Slope(-w, level=True)),),
    _reciprocal,
)
sqrt: ComplexOp = holomorphic(
    "sqrt", np.sqrt, lambda z, w: (Slope(0.5 / w, root=equal(w, 0)),), _sqrt
)
log, log2, log10 = _logarithm("log", 1), _logarithm("log2", 1 / LN2), _logarithm("log10", 1 / LN10)
log1p = holomorphic(
    "log1p",
    np.log1p,
    lambda z, w: (Slope(1 / (1 + z), pole=equal(z, -1)),),
    lambda z: _log(Pair(1 + z.x, z.y)),
)
power: ComplexOp = holomorphic("power", np.power, _power_partials, _power)

# Inverse circular and hyperbolic functions


def _roots(z: Pair) -> tuple[Pair, Pair]:
    """Of 1 - z and of 1 + z."""
    return _sqrt(Pair(1 - z.x, -z.y)), _sqrt(Pair(1 + z.x, z.y))


def _height(z: Pair) -> Term:
    """The imaginary part of arcsin(z)."""
    below, above = _roots(z)
    near = ew.arcsinh((below.conjugate() * above).y)
    return copysign(where(_size(z) > LARGE, _log_of_size(z) + LN2, near), z.y)


def _arcsin(z: Pair) -> Pair:
    below, above = _roots(z)
    return Pair(
        ew.arctan2(z.x, where(_size(z) > LARGE, absolute(z.y), (below * above).x)), _height(z)
    )


def _arccos(z: Pair) -> Pair:
    below, above = _roots(z)
    far = ew.arctan2(absolute(z.y), z.x)
    return Pair(where(_size(z) > LARGE, far, 2 * ew.arctan2(below.x, above.x)), -_height(z))


def _arccosh(z: Pair) -> Pair:
    turned = _arccos(z)
    return Pair(absolute(turned.y), copysign(turned.x, z.y))


def _arctanh(z: Pair) -> Pair:
    x, y, is_far = absolute(z.x), z.y, _size(z) > LARGE
    distance, radius = ew.hypot(1 - x, y), ew.hypot(x, y)
    beside_pole = 0.5 * (ew.log(ew.hypot(1 + x, y)) - ew.log(distance))
    near = where(distance < 0.5, beside_pole, 0.25 * ew.log1p(4 * x / distance / distance))
    far = where(isinf(radius), 0, x / radius / radius)
    angle = 0.5 * ew.arctan2(2 * y, (1 - x) * (1 + x) - y * y)
    return Pair(
        copysign(where(is_far, far, near), z.x), where(is_far, copysign(math.pi / 2, y), angle)
    )


def _cosine_of(sine: Term) -> Term:
    return sqrt(-(sine - 1)) * sqrt(sine - -1)


def _over_root(numerator: float, root: Term) -> tuple[Slope]:
    return (Slope(numerator / root, root=equal(root, 0)),)


def _over_product(first: Term, second: Term) -> tuple[Slope]:
    return (Slope(1 / first / second, pole=equal(first, 0) | equal(second, 0)),)


def _arcsinh_partials(z: Term, w: Term) -> tuple[Slope]:
    root = _cosine_of(_swapped(z))
    return _over_root(1, complex_(real(root), -imag(root)))


arcsin = holomorphic("arcsin", np.arcsin, lambda z, w: _over_root(1, _cosine_of(z)), _arcsin)
arccos = holomorphic("arccos", np.arccos, lambda z, w: _over_root(-1, _cosine_of(z)), _arccos)
arcsinh = holomorphic("arcsinh", np.arcsinh, _arcsinh_partials, _mirrored(_arcsin))
arccosh = holomorphic(
    "arccosh", np.arccosh, lambda z, w: _over_root(1, sqrt(z - 1) * sqrt(z - -1)), _arccosh
)
arctanh = holomorphic("arctanh", np.arctanh, lambda z, w: _over_product(1 - z, 1 + z), _arctanh)
arctan = holomorphic(
    "arctan", np.arctan, lambda z, w: _over_product(z - 1j, z + 1j), _mirrored(_arctanh)
)

# The Faddeeva function, by the modified trapezoidal rule of Al Azah and Chandler-Wilde (2021)

_NODES = 11
_STEP = math.sqrt(math.pi / (_NODES + 1))

# From here on, so many terms of the asymptotic series of the slope are exact to a float64.
_FAR, _FAR_TERMS = 30, 8


def _wofz_above(z: Pair) -> Pair:
    """In the upper half plane. Of two grids of nodes, it takes the one that is further from z."""
    x, y = absolute(z.x), z.y
    place = x / _STEP - ew.floor(x / _STEP)
    is_whole = (place > 0.25) & (place < 0.75) & (y < x)
    # Each node t adds its weight times i / (z - t) + i / (z + t).
    terms = []
    for k in range(_NODES + 1):
        nodes = k * _STEP, (k + 0.5) * _STEP
        weights = [_STEP / math.pi * math.exp(-t * t) / (1 if t else 2) for t in nodes]
        t, weight = where(is_whole, *nodes), where(is_whole, *weights)
        for gap in (x - t, x + t):
            share = weight / (gap * gap + y * y)
            terms.append(Pair(y * share, gap * share))
    # The pole of the integrand adds 2 exp(-z ** 2) / (1 ± exp(-2 pi i z / step)).
    wave = _exp(Pair(-2 * math.pi / _STEP * y, 2 * math.pi / _STEP * x))
    wave = wave.each(lambda part: where(is_whole, -part, part))
    bell = _exp(Pair((y - x) * (y + x), -2 * x * y))
    pole = (bell + bell) * wave / Pair(1 + wave.x, wave.y)
    has_pole = (y < math.pi / _STEP) & (x < _FAR)
    near = functools.reduce(Pair.__add__, terms[::-1], pole.each(lambda p: where(has_pole, p, 0)))
    radius = ew.hypot(x, y)
    far = Pair(y, x).each(lambda p: where(isinf(radius), 0, p / radius / radius / math.pi**0.5))
    w = choice((radius > LARGE) & ew.invert(ew.isnan(x + y)), far, near)
    return Pair(w.x, where(ew.signbit(z.x), -w.y, w.y))


def _wofz(z: Pair) -> Pair:
    w, bell = (
        _wofz_above(choice(z.y < 0, -z, z)),
        _exp(Pair((z.y - z.x) * (z.y + z.x), -2 * z.x * z.y)),
    )
    return choice(z.y < 0, bell + bell - w, w)


def _wofz_partials(z: Term, w: Term) -> tuple[Slope]:
    """Far out in the upper half plane, the two terms of the usual formula would cancel."""
    x, y = real(z), imag(z)
    # A number in this formula is complex, so the limit is compared as a real part.
    is_far = (real(0 * z + _FAR) < ew.hypot(x, y)) & (-absolute(x) < y + y)
    inverse_square = 0.5 / ew.square(where(is_far, z, 1))
    series: Any = 1
    for k in range(_FAR_TERMS, 0, -1):
        series = 1 + (2 * k + 1) * inverse_square * series
    far = -2j / math.sqrt(math.pi) * inverse_square * series
    return levelling(where(is_far, far, 2j / math.sqrt(math.pi) - 2 * z * w))


wofz = holomorphic(
    "wofz", lambda z: importlib.import_module("scipy.special").wofz(z), _wofz_partials, _wofz
)
