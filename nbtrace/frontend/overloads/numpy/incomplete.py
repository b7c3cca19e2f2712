"""The regularised incomplete gamma and beta functions, as series and continued fractions.

Their derivatives by the parameters are those of the iteration. At whole numbers a fraction's value
is exact long before its derivative is, so the number of steps follows from the parameters' size
alone.
"""

import math
from typing import Any

import numpy as np

from nbtrace.core.errors import TraceError
from nbtrace.frontend.overloads.numpy.composite import array_of, forbid
from nbtrace.frontend.overloads.numpy.special import gammaln
from nbtrace.frontend.overloads.numpy.ufuncs import on_arrays, register
from nbtrace.frontend.tracers.values import lift
from nbtrace.frontend.transforms.loops import fori_loop
from nbtrace.ops.elementwise import stop_gradient
from nbtrace.ops.special import ASYMPTOTIC, stirling_rest

# Below a + this the series converges sooner than the fraction.
SERIES_REACH = 4
# The number of steps grows as the root of the parameter: at this one it is 100,000.
LARGEST = 1e8
# A parameter counts as at least this, so that the sums, which grow as its inverse, are finite.
SMALLEST = 1e-300
# Nearer to an end than this, a tail is a power of x. That has a slope at 0 and where it underflows,
# which the exponential of a logarithm has not.
NEAR_END = 1e-20


def _steps(size: Any, factor: Any) -> Any:
    """Where the factor before the sum has underflowed, the sum need not converge."""
    size = np.where(factor > 0, size, 0).max(initial=0)
    forbid(
        size > LARGEST,
        TraceError,
        f"the incomplete gamma and beta functions take parameters up to {LARGEST:g} near the "
        "middle of the distribution.\nUse the normal approximation, with scipy.special.ndtr.",
    )
    return (60 + 10 * np.sqrt(np.minimum(size, LARGEST))).astype(int)


def _log_factor(a: Any, log_x: Any, gap: Any) -> Any:
    """The logarithm of `x**a * exp(-x) / gamma(a)`, whose terms cancel. `gap` is x - a."""
    is_near = abs(gap) < 0.5 * a
    log_ratio = np.where(is_near, np.log1p(gap / a), log_x - np.log(a))
    by_stirling = a * log_ratio - gap + 0.5 * np.log(a / math.tau) - stirling_rest(a)
    return np.where(a < ASYMPTOTIC, a * log_x - (a + gap) - gammaln(a), by_stirling)


def _probability(total: Any, factor: Any) -> Any:
    """Rounding may take it past 1. It then keeps its slope."""
    tail = np.where(factor > 0, total * factor, 0)
    return tail - array_of(stop_gradient(lift(np.maximum(tail - 1, 0))))


def _towards_end(tail: Any, x: Any, start: Any, a: Any, bend: Any) -> Any:
    """From the tail at `start` to that at a smaller x, where it goes as `x**a * (1 - bend * x)`.

    The second factor rounds to 1, but it counts for the derivatives by x.
    """
    return tail * (x / start) ** a * (1 - bend * x)


def _lentz(state: Any, numerator: Any, denominator: Any) -> Any:
    """One more term of a continued fraction."""
    value, c, d = state
    c, d = denominator + numerator / c, 1 / (denominator + numerator * d)
    return value * c * d, c, d


def gamma_tails(a: Any, x: Any) -> tuple[Any, Any]:
    """The lower one and the upper one."""
    dtype, (a, x) = np.result_type(a, x), np.broadcast_arrays(a.astype(float), x.astype(float))
    is_inside = (a > 0) & (x >= 0) & np.isfinite(a) & np.isfinite(x)
    is_edge = (a >= 0) & (x >= 0) & ((a != x) | is_inside)
    edge = np.where(is_edge, 1.0 * (x > a), np.nan)
    a, x = (np.where(is_inside, own, 1) for own in (np.maximum(a, SMALLEST), x))
    given, is_near = x, x < NEAR_END
    x = np.where(is_near, NEAR_END, x)
    is_low = x < a + SERIES_REACH
    low, high = np.where(is_low, x, a), np.where(is_low, a + SERIES_REACH, x)

    def step(n: Any, state: Any) -> Any:
        term = state[0] * low / (a + n)
        return term, state[1] + term, _lentz(state[2], n * (a - n), high + 1 - a + 2.0 * n)

    first = 1 / (high + 1 - a)
    start = 1 / a, 1 / a, (first, np.full_like(a, 1e150), first)
    factor = np.exp(_log_factor(a, np.log(x), x - a))
    _, series, (fraction, _, _) = fori_loop(1, _steps(a, factor), step, start)
    tail = _probability(np.where(is_low, series, fraction), factor)
    tail = np.where(is_near, _towards_end(tail, given, NEAR_END, a, a / (a + 1)), tail)
    lower = np.where(is_inside, np.where(is_low, tail, 1 - tail), edge)
    upper = np.where(is_inside, np.where(is_low, 1 - tail, tail), 1 - edge)
    return lower.astype(dtype), upper.astype(dtype)


def beta_tails(a: Any, b: Any, x: Any, rest: Any) -> tuple[Any, Any]:
    """`rest` is 1 - x, which the caller may know more exactly."""
    dtype = np.result_type(a, b, x)
    a, b, x, rest = np.broadcast_arrays(*(own.astype(float) for own in (a, b, x, rest)))
    is_valid = (a > 0) & (b > 0) & np.isfinite(a + b)
    is_inside = is_valid & (x >= 0) & (rest >= 0)
    has_limit = (a >= 0) & (b >= 0) & (a + b > 0) & np.isfinite(np.minimum(a, b))
    edge = np.where(has_limit & (x >= 0) & (rest >= 0), 0.0, np.nan)
    edge += (x > 0) & ((rest == 0) | (a == 0) | np.isinf(b))
    a, b = np.maximum(a, SMALLEST), np.maximum(b, SMALLEST)
    is_low = x * (b + 1) < rest * (a + 1)
    pairs = (a, b), (b, a), (x, rest), (rest, x)
    a, b, x, rest = (np.where(is_inside, np.where(is_low, *pair), 0.5) for pair in pairs)
    given, start = x, NEAR_END / array_of(stop_gradient(lift(a + b + 1)))
    x = np.where(is_near := x < start, start, x)
    rest = np.where(is_near, 1, rest)
    total, gap = a + b, a * rest - b * x

    def step(n: Any, state: Any) -> Any:
        """The fraction of DiDonato and Morris, which cancels nothing where x is near 1."""
        odd = a + (2.0 * n - 1)
        shared = n * (b - n) * x / odd
        numerator = shared * (a + (n - 1)) / odd * (total + (n - 1)) * x
        denominator = n + shared + (a + n) / (odd + 2) * (gap + 1 + n * (1 + rest))
        return _lentz(state, numerator, denominator)

    first = 1 / (head := a / (a + 1) * (gap + 1))
    factor = np.exp(
        _log_factor(a, np.log(total) + np.log(x), -gap)
        + _log_factor(b, np.log(total) + np.log(rest), gap)
        - _log_factor(total, np.log(total), 0 * total)
    )
    fraction = fori_loop(1, _steps(np.minimum(a, b), factor), step, (first, 1e150 * head, first))[0]
    tail = _probability(fraction, factor)
    tail = np.where(is_near, _towards_end(tail, given, start, a, a / (a + 1) * (b - 1)), tail)
    lower = np.where(is_inside, np.where(is_low, tail, 1 - tail), edge)
    upper = np.where(is_inside, np.where(is_low, 1 - tail, tail), 1 - edge)
    return lower.astype(dtype), upper.astype(dtype)


register("scipy.special.gammainc", on_arrays(lambda a, x: gamma_tails(a, x)[0]))
register("scipy.special.gammaincc", on_arrays(lambda a, x: gamma_tails(a, x)[1]))
register("scipy.special.betainc", on_arrays(lambda a, b, x: beta_tails(a, b, x, 1 - x)[0]))
