"""Piecewise polynomials and B-splines. `interpolate.py` puts them in the place of SciPy's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrace.frontend.tracers.values import as_array


def interval_of(breaks: Any, x: Any) -> Any:
    """Among ascending points. An interval has its start, and the outer two reach outwards."""
    breaks = as_array(breaks)
    return as_array(np.searchsorted(breaks[1:-1], x, side="right"))


def power_series(coefficients: Any, offset: Any, order: int) -> Any:
    """The derivative of this order, or for -1 the integral, with the highest power first."""
    degree, total = len(coefficients) - 1, np.zeros_like(coefficients[0] * offset)
    for power in range(degree, max(order, 0) - 1, -1):
        factor = math.perm(power, order) if order >= 0 else 1 / (power + 1)
        total = total * offset + factor * coefficients[degree - power]
    return total * offset if order < 0 else total


def basis(t: Any, k: int, x: Any, interval: Any, order: int = 0) -> list[Any]:
    """The `k + 1` B-splines that are not zero in an interval of the knots, by de Boor's recurrence.

    The last `order` steps differentiate.
    """
    if order > k:
        return [np.zeros_like(x)] * (k + 1)
    near = {j: as_array(t)[interval + j] for j in range(1 - k, k + 1)}
    values: list[Any] = [np.ones_like(x)]
    for degree in range(1, k + 1):
        higher: list[Any] = [0.0]
        for j, value in enumerate(values, 1):
            low, high = near[j - degree], near[j]
            share = np.where(high == low, 0, value / (high - low))
            falling, rising = (-degree, degree) if degree > k - order else (high - x, x - low)
            higher[-1:] = [higher[-1] + share * falling, share * rising]
        values = higher
    return values


def knot_interval(t: Any, k: int, x: Any) -> Any:
    return as_array(interval_of(as_array(t)[k : len(t) - k], x) + k)


def evaluated(
    knots: Sequence[Any],
    degrees: Sequence[int],
    c: Any,
    points: Sequence[Any],
    orders: Sequence[int],
) -> Any:
    """A tensor-product spline at points of one shape. The last axis of `c` is the output's."""
    places, weights = [], 1.0
    for axis, (t, k, x, order) in enumerate(zip(knots, degrees, points, orders, strict=True)):
        interval = knot_interval(t, k, x := as_array(x))
        own = (..., *(slice(None) if other == axis else None for other in range(len(knots))))
        places.append((interval[..., None] + np.arange(-k, 1))[own])
        weights = weights * np.stack(basis(t, k, x, interval, order), -1)[own]
    terms = as_array(c)[tuple(places)] * as_array(weights)[..., None]
    return terms.sum(tuple(range(-1 - len(knots), -1)))
