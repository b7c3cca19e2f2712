"""The table of inline maths functions, and those among them that follow from the ones in `maths`.

These too are accurate to 4 ULP, and have C99's special values.
"""

import math
from collections.abc import Callable

from nbtrace.backends.cpu import maths
from nbtrace.backends.cpu.assembler import Register
from nbtrace.backends.cpu.maths import LN2, precision_of

# From here on, adding 1 to a square changes nothing.
LARGE = 2.0**28


def _with_sign(size: Register, x: Register) -> Register:
    return size.intrinsic("copysign", x)


def _sqrt(x: Register) -> Register:
    return x.intrinsic("sqrt")


def cosh(x: Register) -> Register:
    half = maths.half_exp(abs(x))
    return half + 0.25 / half


def sinh(x: Register) -> Register:
    t = maths.expm1(abs(x))
    is_large = abs(x) > precision_of(x).negligible
    return _with_sign(is_large.select(maths.half_exp(abs(x)), (t + t / (t + 1)) * 0.5), x)


def _log1p_or_twice(small: Register, x: Register) -> Register:
    """`log1p(small)`, or for a large x, whose square may overflow, `log(2 x)`."""
    is_large = x > LARGE
    return maths.log1p(is_large.select(x - 1, small)) + is_large.select(x.like(LN2), 0)


def arcsinh(x: Register) -> Register:
    square = x * x
    return _with_sign(_log1p_or_twice(abs(x) + square / (1 + _sqrt(1 + square)), abs(x)), x)


def arccosh(x: Register) -> Register:
    t = (x < 1).select(math.nan, x - 1)
    return _log1p_or_twice(t + _sqrt(t.multiply_add(t, t + t)), x)


def arctanh(x: Register) -> Register:
    size = (abs(x) > 1).select(math.nan, abs(x))
    return _with_sign(maths.log1p((size + size) / (1 - size)) * 0.5, x)


def _safe_scale(larger: Register) -> Register:
    """A power of two that brings a number's square well within range."""
    far = 2.0 ** (precision_of(larger).bias // 3)
    return (larger > far).select(1 / far**2, (larger < 1 / far).select(larger.like(far**2), 1))


def hypot(x: Register, y: Register) -> Register:
    scale = _safe_scale((abs(x) > abs(y)).select(abs(x), abs(y)))
    a, b = x * scale, y * scale
    is_infinite = abs(x).eq(math.inf) | abs(y).eq(math.inf)
    return is_infinite.select(math.inf, _sqrt(a * a + b * b) / scale)


def _angle(y: Register, x: Register) -> Register:
    """In the first quadrant, from the nearest of the angles 0, pi / 4 and pi / 2.

    The sum of the two must be finite, unless one of them is not.
    """
    is_flat, is_steep = y + y <= x, x + x < y
    above = is_flat.select(y, is_steep.select(-x, y - x))
    below = is_flat.select(x, is_steep.select(y, y + x))
    r = above / below
    square = r * r
    rest = maths.polynomial(square, precision_of(x).constants.arctan).multiply_add(square * r, r)
    return is_flat.select(0, is_steep.select(x.like(math.pi / 2), math.pi / 4)) + rest


def arctan(x: Register) -> Register:
    return _with_sign(_angle(abs(x), x.like(1)), x)


def arctan2(y: Register, x: Register) -> Register:
    a, b = abs(y), abs(x)
    are_infinite = a.eq(math.inf) & b.eq(math.inf)
    scale = ((a > 1) & (b > 1)).select(x.like(0.25), 1)
    a, b = are_infinite.select(1, a * scale), (are_infinite | (a + b).eq(0)).select(1, b * scale)
    angle = _angle(a, b)
    return _with_sign((_with_sign(x.like(1), x) < 0).select(math.pi - angle, angle), y)


def _cosine_of(sine: Register) -> Register:
    return _sqrt((1 - sine) * (1 + sine))


def arcsin(x: Register) -> Register:
    return _with_sign(_angle(abs(x), _cosine_of(x)), x)


def arccos(x: Register) -> Register:
    angle = _angle(_cosine_of(x), abs(x))
    return (x < 0).select(math.pi - angle, angle)


_ALL: tuple[Callable[..., Register], ...] = (
    *(maths.exp, maths.expm1, maths.log, maths.log1p, maths.log2, maths.log10, maths.power),
    *(maths.sin, maths.cos, maths.tanh, maths.tanh_slope, maths.erf),
    *(cosh, sinh, arcsinh, arccosh, arctanh, hypot, arctan, arctan2, arcsin, arccos),
)
FUNCTIONS = {function.__name__: function for function in _ALL}
