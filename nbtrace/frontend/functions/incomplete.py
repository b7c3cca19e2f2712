"""The regularised incomplete gamma and beta functions, as series and continued fractions.

Their derivatives by the parameters are those of the iteration. At whole numbers a fraction's value
is exact long before its derivative is, so the number of steps follows from the parameters' size
alone.
"""

from typing import Any

import numpy as np

from nbtrace.frontend.control import fori_loop
from nbtrace.frontend.functions.special import betaln, gammaln
from nbtrace.frontend.functions.ufuncs import on_arrays, register

# Below a + this the series converges sooner than the fraction.
SERIES_REACH = 4


def _steps(size: Any) -> Any:
    return (60 + 10 * np.sqrt(np.clip(size, 0, 1e12).max(initial=0))).astype(int)


def _lentz(state: Any, numerator: Any, denominator: Any) -> Any:
    """One more term of a continued fraction."""
    value, c, d = state
    c, d = denominator + numerator / c, 1 / (denominator + numerator * d)
    return value * c * d, c, d


def gamma_tails(a: Any, x: Any) -> tuple[Any, Any]:
    """The lower one and the upper one."""
    dtype, (a, x) = np.result_type(a, x), np.broadcast_arrays(a.astype(float), x.astype(float))
    is_inside = (a > 0) & (x > 0) & np.isfinite(a + x)
    is_edge = (a >= 0) & (x >= 0) & ((a != x) | is_inside)
    edge = np.where(is_edge, 1.0 * (x > a), np.nan)
    a, x = (np.where(is_inside, own, 1) for own in (a, x))
    is_low = x < a + SERIES_REACH
    low, high = np.where(is_low, x, a), np.where(is_low, a + SERIES_REACH, x)

    def step(n: Any, state: Any) -> Any:
        term = state[0] * low / (a + n)
        return term, state[1] + term, _lentz(state[2], n * (a - n), high + 1 - a + 2.0 * n)

    first = 1 / (high + 1 - a)
    start = 1 / a, 1 / a, (first, np.full_like(a, 1e150), first)
    _, series, (fraction, _, _) = fori_loop(1, _steps(a), step, start)
    tail = np.where(is_low, series, fraction) * np.exp(a * np.log(x) - x - gammaln(a))
    lower = np.where(is_inside, np.where(is_low, tail, 1 - tail), edge)
    upper = np.where(is_inside, np.where(is_low, 1 - tail, tail), 1 - edge)
    return lower.astype(dtype), upper.astype(dtype)


def beta_tails(a: Any, b: Any, x: Any, rest: Any) -> tuple[Any, Any]:
    """`rest` is 1 - x, which the caller may know more exactly."""
    dtype = np.result_type(a, b, x)
    a, b, x, rest = np.broadcast_arrays(*(own.astype(float) for own in (a, b, x, rest)))
    is_valid = (a > 0) & (b > 0) & np.isfinite(a + b)
    is_inside = is_valid & (x > 0) & (rest > 0)
    edge = np.where((a >= 0) & (b >= 0) & (a + b > 0) & (x >= 0) & (rest >= 0), 0.0, np.nan)
    edge += (x > 0) & ((rest == 0) | (a == 0) | np.isinf(b))
    is_low = x < (a + 1) / (a + b + 2)
    pairs = (a, b), (b, a), (x, rest), (rest, x)
    a, b, x, rest = (np.where(is_inside, np.where(is_low, *pair), 0.5) for pair in pairs)

    def step(n: Any, state: Any) -> Any:
        twice = a + 2.0 * n
        state = _lentz(state, n * (b - n) * x / ((twice - 1) * twice), 1)
        return _lentz(state, -(a + n) * (a + b + n) * x / (twice * (twice + 1)), 1)

    first = 1 / (1 - (a + b) * x / (a + 1))
    fraction = fori_loop(1, _steps(np.maximum(a, b)), step, (first, np.ones_like(a), first))[0]
    tail = fraction / a * np.exp(a * np.log(x) + b * np.log(rest) - betaln(a, b))
    lower = np.where(is_inside, np.where(is_low, tail, 1 - tail), edge)
    upper = np.where(is_inside, np.where(is_low, 1 - tail, tail), 1 - edge)
    return lower.astype(dtype), upper.astype(dtype)


register("scipy.special.gammainc", on_arrays(lambda a, x: gamma_tails(a, x)[0]))
register("scipy.special.gammaincc", on_arrays(lambda a, x: gamma_tails(a, x)[1]))
register("scipy.special.betainc", on_arrays(lambda a, b, x: beta_tails(a, b, x, 1 - x)[0]))
