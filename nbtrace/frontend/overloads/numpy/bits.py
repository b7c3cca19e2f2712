"""The ufuncs that look at a number's representation, and the rarer ones on integers."""

import math
from typing import Any

import numpy as np

from nbtrace.frontend.overloads.numpy.ufuncs import on_arrays, register
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.values import as_array, lift
from nbtrace.frontend.transforms.derivatives import stop_gradient
from nbtrace.frontend.transforms.loops import while_loop
from nbtrace.ops.elementwise import reinterpret


def _viewed(x: Any, kind: str) -> Any:
    return ArrayTracer(reinterpret(lift(x), dtype=np.dtype(f"{kind}{x.dtype.itemsize}")))


def _scaled(x: Any, exponent: Any) -> Any:
    """x * 2**exponent in two steps, since that power may be too large for a float."""
    limits, exponent = np.finfo(x.dtype), exponent.astype(f"i{x.dtype.itemsize}")
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        x = x * _viewed((part + (limits.maxexp - 1)) << limits.nmant, "f")
    return x


def _frexp(x: Any) -> tuple[Any, Any]:
    limits = np.finfo(x.dtype)
    is_subnormal = abs(x) < limits.tiny
    normal = np.where(is_subnormal, x * 2.0**limits.nmant, x)
    exponent = (_viewed(abs(normal), "i") >> limits.nmant) - (limits.maxexp - 2)
    exponent = np.where(is_subnormal, exponent - limits.nmant, exponent)
    exponent = np.where(np.isfinite(x) & (x != 0), exponent, 0)
    return _scaled(x, -exponent), exponent.astype(np.intc)


def _ldexp(x: Any, power: Any) -> Any:
    """Of a mantissa's two steps only the last can round."""
    (mantissa, exponent), limits = _frexp(x), np.finfo(x.dtype)
    reach = limits.maxexp + limits.nmant + 2
    return _scaled(
        mantissa, np.clip(exponent + np.clip(power, -3 * reach, 3 * reach), -reach, reach)
    )


def _next(x: Any, y: Any) -> Any:
    bits = _viewed(x, "i")
    stepped = _viewed(np.where((x < y) == (x > 0), bits + 1, bits - 1), "f")
    tiny = np.copysign(np.finfo(x.dtype).smallest_subnormal, y)
    stepped = np.where(x == y, y, np.where(x == 0, tiny, stepped))
    return stop_gradient(as_array(np.where(np.isnan(x) | np.isnan(y), np.nan, stepped)))


def _nextafter(x: Any, y: Any) -> Any:
    """With the slope of x, which adds an exact zero."""
    return np.where(np.isfinite(x), _next(x, y) - (stop_gradient(x) - x), _next(x, y))


def _spacing(x: Any) -> Any:
    outwards = np.where(x < 0, -np.inf, np.full_like(x, np.inf))
    return np.where(np.isinf(x), np.nan, _next(x, outwards) - stop_gradient(x))


def _modf(x: Any) -> tuple[Any, Any]:
    whole = np.trunc(x)
    part = np.where(np.isinf(x), 0, x - whole)
    return np.where(
        part == 0, np.copysign(0, stop_gradient(x)) - (stop_gradient(part) - part), part
    ), whole


def _bitwise_count(x: Any) -> Any:
    """Add neighbouring bits, then pairs and nibbles. A product adds all the bytes."""
    x = abs(x).astype(f"u{x.dtype.itemsize}").astype(np.uint64)
    for width, mask in [(1, 0x55), (2, 0x33), (4, 0x0F)]:
        mask *= 0x0101010101010101
        x = (x & mask) + ((x >> width) & mask)
    return ((x * 0x0101010101010101) >> 56).astype(np.uint8)


def _gcd(x: Any, y: Any) -> Any:
    def step(pair: tuple[Any, Any]) -> tuple[Any, Any]:
        a, b = pair
        return np.where(b == 0, a, b), np.where(b == 0, b, a % b)

    unsigned = [np.where(True, abs(z).astype(f"u{z.dtype.itemsize}"), 0) for z in (x, y)]
    return while_loop(lambda pair: (pair[1] != 0).any(), step, tuple(unsigned))[0].astype(x.dtype)


def _heaviside(x: Any, at_zero: Any) -> Any:
    return np.where(x == 0, at_zero, np.where(np.isnan(x), x, x > 0))


def _ignoring_nan(extreme: np.ufunc) -> Any:
    return lambda x, y: extreme(np.where(np.isnan(x), y, x), np.where(np.isnan(y), x, y))


def _logaddexp2(x: Any, y: Any) -> Any:
    top, other = np.where(x > y, x, y), np.where(x > y, y, x)
    finite = top + np.log1p(np.exp2(other - top)) / math.log(2)
    return np.where(np.isfinite(top), finite, np.logaddexp(x, y))


for _ufunc, _function in {
    np.frexp: _frexp,
    np.ldexp: _ldexp,
    np.nextafter: _nextafter,
    np.spacing: _spacing,
    np.modf: _modf,
    np.bitwise_count: _bitwise_count,
    np.gcd: _gcd,
    np.lcm: lambda x, y: abs(x) // _gcd(x, y) * abs(y),
    np.heaviside: _heaviside,
    np.fmax: _ignoring_nan(np.maximum),
    np.fmin: _ignoring_nan(np.minimum),
    np.logaddexp2: _logaddexp2,
}.items():
    register(_ufunc, on_arrays(_function))
