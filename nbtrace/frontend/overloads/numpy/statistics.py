"""Averages, quantiles and covariances, and the reductions that pass over NaNs."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nbtrace.core.errors import located
from nbtrace.frontend.overloads.numpy.complex_numbers import from_parts
from nbtrace.frontend.overloads.numpy.composite import (
    Arr,
    as_rows,
    composite,
    doubles,
    floats,
    forbid,
    squared_size,
)
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.values import as_array, form_of


@composite(np.ptp)
def ptp(a: Arr, axis: Any = None, out: None = None, keepdims: bool = False) -> Any:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@composite(np.average)
def average(
    a: Arr, axis: Any = None, weights: Arr = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    axes = None if axis is None else normalize_axis_tuple(axis, a.ndim)
    if weights is None:
        mean = a.mean(axes, keepdims=keepdims)
        total = np.full_like(mean, a.size / mean.size)
    else:
        if weights.shape != a.shape:
            if axes is None:
                raise TypeError(
                    located("Axis must be specified when shapes of a and weights differ.")
                )
            if weights.shape != tuple(a.shape[own] for own in axes):
                raise ValueError(located("the weights must have the shape of a along those axes"))
            others = [own for own in range(a.ndim) if own not in axes]
            weights = np.expand_dims(weights.transpose(np.argsort(axes).tolist()), others)
        dtype = np.result_type(floats(a).dtype, weights.dtype)
        total = weights.sum(axes, dtype, keepdims=keepdims)
        forbid(total == 0, ZeroDivisionError, "Weights sum to zero, can't be normalized")
        mean = np.multiply(a, weights, dtype=dtype).sum(axes, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape)[()]) if returned else mean


# Order statistics


class _Sorted:
    """The elements along some axes in order. With `skips_nan` only so many of each row count."""

    def __init__(self, a: Any, axis: Any, skips_nan: bool) -> None:
        rows, self._axes = as_rows(a, axis)
        self._skips_nan, self.is_empty = skips_nan, bool(rows.shape[-1] == 0)
        self._rows = as_array(np.sort(rows))
        self.count = (~np.isnan(rows)).sum(-1, keepdims=True) if skips_nan else rows.shape[-1]

    def at(self, places: Any) -> Any:
        """For each row, at the places along a last axis."""
        places = np.clip(as_array(places), 0, np.maximum(self.count - 1, 0)).astype(int)
        places = np.broadcast_to(places, (*self._rows.shape[:-1], places.shape[-1]))
        return np.take_along_axis(self._rows, places)

    def finished(self, values: Any, shape: tuple[int, ...], keepdims: bool) -> Any:
        """With the last axis first, in the given shape."""
        if values.dtype.kind in "fc" and not self._skips_nan:
            values = np.where(np.isnan(last := self._rows[..., -1:]), last, values)
        values = np.moveaxis(values, -1, 0).reshape(shape + values.shape[:-1])
        axes = [len(shape) + axis for axis in self._axes]
        return (np.expand_dims(values, axes) if keepdims else values)[()]


def _median(skips_nan: bool) -> Any:
    def median(
        a: Arr,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Any:
        rows = _Sorted(floats(a), axis, skips_nan)
        if rows.is_empty:
            return a.mean(axis, keepdims=keepdims)
        count = np.atleast_1d(as_array(rows.count))
        low, high = rows.at((count - 1) // 2), rows.at(count // 2)
        return rows.finished(np.where(count % 2 == 1, low, (low + high) / 2), (), keepdims)

    return median


composite(np.median)(_median(skips_nan=False))
composite(np.nanmedian)(_median(skips_nan=True))

# A quantile q of n elements is at q * (n + 1 - alpha - beta) + alpha - 1.
_INTERPOLATING = {
    "linear": (1, 1),
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
# The place of the one element that is taken, from q and n.
_CHOOSING = {
    "lower": lambda q, n: np.floor(q * (n - 1)),
    "higher": lambda q, n: np.ceil(q * (n - 1)),
    "nearest": lambda q, n: np.rint(q * (n - 1)),
    "inverted_cdf": lambda q, n: np.ceil(q * n - 1),
    "closest_observation": lambda q, n: np.rint(q * n) - 1,
}
# The method that gives the place, and the next element's share at a whole place and between two.
_STEPPING = {
    "midpoint": ("linear", 0.0, 0.5),
    "averaged_inverted_cdf": ("interpolated_inverted_cdf", 0.5, 1.0),
}


def _quantile(whole: int, skips_nan: bool) -> Any:
    def quantile(
        a: Arr,
        q: Any,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Any:
        if method not in (*_INTERPOLATING, *_CHOOSING, *_STEPPING):
            raise ValueError(located(f"{method!r} is not a valid method"))
        if a.type.is_complex:
            raise TypeError(located("a must be an array of real numbers"))
        is_weak, q = form_of(q) is Form.WEAK, as_array(q) if whole == 1 else as_array(q) / whole
        forbid(~((q >= 0) & (q <= 1)), ValueError, f"quantiles must be in the range [0, {whole}]")
        rows = _Sorted(a, axis, skips_nan)
        if skips_nan and a.size == 0:
            return a.mean(axis, keepdims=keepdims)
        if rows.is_empty:
            raise IndexError(located("an empty axis has no quantiles"))
        if method in _CHOOSING or (method == "linear" and q.dtype.kind != "f"):
            place = _CHOOSING.get(method, _CHOOSING["lower"])(q.ravel(), rows.count)
            return rows.finished(rows.at(place), q.shape, keepdims)
        placing, *shares = _STEPPING.get(method, (method,))
        alpha, beta = _INTERPOLATING[placing]
        place = q.ravel() * (rows.count + 1 - alpha - beta) + (alpha - 1)
        before = np.floor(place)
        share = np.where(place == before, *shares) if shares else place - before
        share = share.astype(floats(a if is_weak else q).dtype)
        low, high = rows.at(before), rows.at(before + 1)
        gap = high - low
        values = np.where(share < 0.5, low + gap * share, high - gap * (1 - share))
        return rows.finished(values, q.shape, keepdims)

    return quantile


composite(np.quantile)(_quantile(1, skips_nan=False))
composite(np.percentile)(_quantile(100, skips_nan=False))
composite(np.nanquantile)(_quantile(1, skips_nan=True))
composite(np.nanpercentile)(_quantile(100, skips_nan=True))


# Covariance


@composite(np.cov)
def cov(
    m: Arr,
    y: Arr = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Arr = None,
    aweights: Arr = None,
    *,
    dtype: Any = None,
) -> Any:
    given = [x for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        raise ValueError(located("cov takes at most 2 dimensions"))
    parts = [np.atleast_2d(x.astype(dtype) if dtype else doubles(x)) for x in given]
    parts[0] = parts[0] if rowvar or m.ndim == 1 else parts[0].T
    x = np.concatenate([parts[0], *(p if rowvar or p.shape[0] == 1 else p.T for p in parts[1:])])
    if m.ndim == 2 and m.shape[0 if rowvar else 1] == 0:
        return np.zeros((0, 0))
    ddof, weights = int(not bias) if ddof is None else ddof, None
    for own in (x.astype(float) for x in (fweights, aweights) if x is not None):
        if own.shape != x.shape[1:]:
            raise RuntimeError(located("the weights must be a vector with one for each sample"))
        forbid(own < 0, ValueError, "weights cannot be negative")
        weights = own if weights is None else weights * own
    if fweights is not None:
        forbid(fweights != np.rint(floats(fweights)), TypeError, "fweights must be integer")
    if weights is None:
        centred, freedom = x - x.mean(1, keepdims=True), max(x.shape[1] - ddof, 0)
        return (centred @ centred.T.conj() / freedom).squeeze()
    centred, total = x - np.average(x, 1, weights, keepdims=True), weights.sum()
    freedom = total - (ddof if aweights is None else ddof * (weights * aweights).sum() / total)
    return (centred @ (centred * weights).T.conj() / np.maximum(freedom, 0)).squeeze()


@composite(np.corrcoef)
def corrcoef(x: Arr, y: Arr = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = np.sqrt(np.diagonal(covariance).real)
    ratios = covariance / spread[:, None] / spread
    # Only rounding takes one beyond 1, and a bound would have no slope.
    x, y = (np.where(abs(part) > 1, np.sign(part), part) for part in (ratios.real, ratios.imag))
    return from_parts(x, y) if ratios.dtype.kind == "c" else x


# Passing over NaNs


def _without_nans(a: Any, replacement: Any) -> Any:
    return as_array(np.where(np.isnan(a), replacement, a)) if a.type.is_inexact else a


def _replacing(function: Any, replacement: int) -> Any:
    def skipping(
        a: Arr, axis: Any = None, dtype: Any = None, out: None = None, *args: Any, **options: Any
    ) -> Any:
        return function(_without_nans(a, replacement), axis, dtype, None, *args, **options)

    return skipping


composite(np.nansum)(_replacing(np.sum, 0))
composite(np.nanprod)(_replacing(np.prod, 1))
composite(np.nancumsum)(_replacing(np.cumsum, 0))
composite(np.nancumprod)(_replacing(np.cumprod, 1))


def _extreme(function: Any, never: float) -> Any:
    def extreme(
        a: Arr,
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        result = function(_without_nans(a, never), axis, None, keepdims, initial, where)
        if not a.type.is_inexact or initial is not None:
            return result
        return np.where(np.isnan(a).all(axis, keepdims=keepdims), np.nan, result)[()]

    return extreme


def _position(function: Any, never: float) -> Any:
    def position(a: Arr, axis: Any = None, out: None = None, *, keepdims: bool = False) -> Any:
        found = function(_without_nans(a, never), axis, keepdims=keepdims)
        forbid(np.isnan(a).all(axis), ValueError, "All-NaN slice encountered")
        return found

    return position


composite(np.nanmax)(_extreme(np.max, -np.inf))
composite(np.nanmin)(_extreme(np.min, np.inf))
composite(np.nanargmax)(_position(np.argmax, -np.inf))
composite(np.nanargmin)(_position(np.argmin, np.inf))


@composite(np.nanmean)
def nanmean(
    a: Arr,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    if not a.type.is_inexact:
        return np.mean(a, axis, dtype, keepdims=keepdims, where=where)
    total = np.nansum(a, axis, dtype, keepdims=keepdims, where=where)
    return total / (~np.isnan(a)).sum(axis, total.dtype, keepdims=keepdims, where=where)


def _spread(finished: Any) -> Any:
    def spread(
        a: Arr,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        ddof: Any = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        correction: Any = None,
    ) -> Any:
        ddof = ddof if correction is None else correction
        if not a.type.is_inexact:
            return finished(np.var(a, axis, dtype, None, ddof, keepdims, where=where))
        mean, counts = nanmean(a, axis, dtype, keepdims=True, where=where), ~np.isnan(a) & where
        deviations = np.where(counts, a - mean, 0).astype(a.dtype)
        total = squared_size(deviations).sum(axis, dtype, keepdims=keepdims)
        freedom = counts.sum(axis, total.dtype, keepdims=keepdims) - ddof
        return finished(np.where(freedom > 0, total / freedom, np.nan).astype(total.dtype)[()])

    return spread


composite(np.nanvar)(_spread(np.positive))
composite(np.nanstd)(_spread(np.sqrt))
