"""Differences, integrals, interpolation and convolution."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from nbtrace.core.errors import located
from nbtrace.frontend.overloads.numpy.complex_numbers import from_parts
from nbtrace.frontend.overloads.numpy.composite import (
    Arr,
    Itself,
    along,
    arange,
    composite,
    floats,
    forbid,
)
from nbtrace.frontend.tracers.numbers import as_dim, python_size
from nbtrace.frontend.tracers.sizes import as_size
from nbtrace.frontend.tracers.values import as_array, operand, result_dtype
from nbtrace.frontend.transforms.branches import cond as branch
from nbtrace.ir import guards
from nbtrace.ir.types import real_dtype


@composite(np.diff)
def diff(a: Arr, n: int = 1, axis: int = -1, prepend: Arr = None, append: Arr = None) -> Any:
    if n == 0:
        return Itself(a)
    if n < 0 or not a.ndim:
        raise ValueError(located("diff needs an order that is not negative, and an axis"))
    axis = normalize_axis_index(axis, a.ndim)
    end = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
    parts = [
        x if x.ndim else np.broadcast_to(x, end) for x in (prepend, a, append) if x is not None
    ]
    a = np.concatenate(parts, axis) if len(parts) > 1 else a
    for _ in range(n):
        pair = along(a, axis, np.s_[1:]), along(a, axis, np.s_[:-1])
        a = np.not_equal(*pair) if a.dtype == bool else np.subtract(*pair)
    return a


@composite(np.ediff1d)
def ediff1d(ary: Arr, to_end: Arr = None, to_begin: Arr = None) -> Any:
    flat = ary.ravel()
    parts = [x.ravel() for x in (to_begin, flat[1:] - flat[:-1], to_end) if x is not None]
    return np.concatenate(parts, dtype=ary.dtype)


def _cumulative(function: Any, identity: int) -> Any:
    def cumulative(
        x: Arr, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            raise ValueError(located("an array of more than one dimension needs `axis`"))
        result = function(x, axis or 0, dtype)
        widths = [
            (int(include_initial and own == (axis or 0) % result.ndim), 0)
            for own in range(result.ndim)
        ]
        return np.pad(result, widths, constant_values=identity)

    return cumulative


composite(np.cumulative_sum)(_cumulative(np.cumsum, 0))
composite(np.cumulative_prod)(_cumulative(np.cumprod, 1))


@composite(np.gradient)
def gradient(f: Arr, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    is_shared = len(varargs) == 1 and np.ndim(varargs[0]) == 0
    spacings = varargs * len(axes) if is_shared else varargs or (1.0,) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(located("invalid number of arguments"))
    if edge_order > 2 or any(f.shape[own] <= edge_order for own in axes):
        raise ValueError(located("an edge_order of 1 or 2 needs one element more than that"))
    slopes = tuple(
        np.moveaxis(_slope(np.moveaxis(floats(f), own, -1), spacing, edge_order), -1, own)
        for own, spacing in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(f: Any, spacing: Any, edge_order: int) -> Any:
    """Along the last axis: that of the parabola through each point and its neighbours."""
    if np.ndim(spacing) == 0:
        steps = np.broadcast_to(as_array(spacing), (f.shape[-1] - 1,))
        inner = (f[..., 2:] - f[..., :-2]) / (2.0 * spacing)
        rises = np.diff(f) / spacing
    else:
        if np.shape(spacing) != f.shape[-1:]:
            raise ValueError(located("the distances must be a scalar, or match their axis"))
        steps = np.diff(floats(as_array(spacing)))
        rises = np.diff(f) / steps
        left, right, both = steps[:-1], steps[1:], steps[:-1] + steps[1:]
        inner = f[..., 2:] * (left / right / both) - f[..., :-2] * (right / left / both)
        middle = f[..., 1:-1] * ((right - left) / (left * right))
        # With even steps, NumPy does not read the point itself.
        inner = inner + np.where((steps == steps[0]).all() & ~np.isfinite(middle), 0, middle)
    first, last = rises[..., :1], rises[..., -1:]
    if edge_order == 2:
        first = first - (rises[..., 1:2] - first) * (steps[0] / (steps[0] + steps[1]))
        last = last + (last - rises[..., -2:-1]) * (steps[-1] / (steps[-1] + steps[-2]))
    return np.concatenate([first, inner, last], -1, dtype=f.dtype)


@composite(np.trapezoid)
def trapezoid(y: Arr, x: Arr = None, dx: Any = 1.0, axis: int = -1) -> Any:
    if x is not None and x.ndim == 1:
        dx = np.diff(x).reshape(-1, *[1] * (y.ndim - 1 - normalize_axis_index(axis, y.ndim)))
    elif x is not None:
        dx = np.diff(x, axis=axis)
    if not y.ndim:
        raise IndexError(located("trapezoid needs an axis"))
    return (dx * (along(y, axis, np.s_[1:]) + along(y, axis, np.s_[:-1])) / 2.0).sum(axis)


@composite(np.interp)
def interp(
    x: Arr, xp: Arr, fp: Arr, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    if period is None and (x.type.is_complex or xp.type.is_complex):
        raise TypeError(located("the points of np.interp must be real"))
    if fp.type.is_complex:

        def of(part: Any) -> Any:
            ends = (end if end is None else part(end) for end in (left, right))
            return interp(x, xp, part(fp), *ends, period)

        return from_parts(of(np.real), of(np.imag))[()]
    x, xp, fp = (as_array(own.astype(float)) for own in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or (xp.shape[0] == 0 and x.size != 0):
        raise ValueError(
            located("xp and fp must be one-dimensional, alike in length, and not empty")
        )
    if x.size == 0:
        return x
    if period is not None:
        period, left, right = abs(period), None, None
        x, xp = x % period, as_array(xp % period)
        order = np.argsort(xp)
        xp, fp = xp[order], fp[order]
        xp = as_array(np.concatenate([xp[-1:] - period, xp, xp[:1] + period]))
        fp = as_array(np.concatenate([fp[-1:], fp, fp[:1]]))
    if xp.shape[0] == 1:
        inside = np.broadcast_to(fp[0], x.shape)
    else:
        at = np.clip(np.searchsorted(xp, x, "right") - 1, 0, xp.shape[0] - 2)
        x0, x1, f0, f1 = xp[at], xp[at + 1], fp[at], fp[at + 1]
        slope = (f1 - f0) / (x1 - x0)
        inside = slope * (x - x0) + f0
        # With infinite values or a repeated point, NumPy tries the other end, and then gives up.
        other = np.where(f0 == f1, f0, slope * (x - x1) + f1)
        other = np.where(x == x1, f1, np.where(x == x0, f0, other))
        inside = np.where(np.isnan(inside) & ~np.isnan(x), other, inside)
    inside = np.where(x > xp[-1], fp[-1] if right is None else right, inside)
    return np.where(x < xp[0], fp[0] if left is None else left, inside)[()]


def _slid(a: Any, v: Any, mode: str) -> Any:
    """The products of `v`, which is not the longer, with each window of `a`."""
    if a.ndim != 1 or v.ndim != 1 or v.shape[0] == 0:
        raise ValueError(located("the operands must have one dimension, and not be empty"))
    extra = v.shape[0] - 1
    before = extra - extra // 2
    widths = {"full": (extra, extra), "same": (before, extra - before), "valid": (0, 0)}
    if mode not in widths:
        raise ValueError(located("mode must be one of 'valid', 'same' or 'full'"))

    def windows(x: Any) -> Any:
        return sliding_window_view(np.pad(x, widths[mode]), v.shape[0])

    def product(a: Any, v: Any) -> Any:
        return windows(a) @ v

    def masked(a: Any, v: Any) -> Any:
        """The padding's zeros must not meet an infinite weight, which would make NaN of them."""
        return np.where(windows(np.ones_like(a, bool)), windows(a) * v, 0).sum(1)

    if mode == "valid" or v.dtype.kind not in "fc":
        return product(a, v)
    return branch(np.isfinite(v).all(), product, masked, a, v)


@composite(np.convolve)
def convolve(a: Arr, v: Arr, mode: str = "full") -> Any:
    a, v = map(np.atleast_1d, (a, v))
    a, v = (v, a) if v.shape[0] > a.shape[0] else (a, v)
    return _slid(a, v[::-1], mode)


@composite(np.correlate)
def correlate(a: Arr, v: Arr, mode: str = "valid") -> Any:
    if a.ndim and v.ndim and v.shape[0] > a.shape[0]:
        return _slid(v.conj(), a, mode)[::-1]
    return _slid(a, v.conj(), mode)


@composite(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    message = "the number of samples must be non-negative"
    forbid((num := python_size(as_size(num, message))) < 0, ValueError, message)
    own = np.result_type(result_dtype(operand(start), operand(stop)), 1.0)
    start, stop = np.broadcast_arrays(*(as_array(x).astype(own) for x in (start, stop)))
    gaps = num - endpoint
    step = (stop - start) / python_size(guards.larger(as_dim(gaps), 1))
    numbers = arange(num).astype(real_dtype(own)).reshape(num, *[1] * start.ndim)
    points = numbers * step + start
    points = np.where((numbers == gaps) & (numbers > 0), stop, points)
    points = np.floor(points) if dtype is not None and np.dtype(dtype).kind in "iu" else points
    points = np.moveaxis(points, 0, axis).astype(dtype or own)
    return (points, step if gaps > 0 else np.nan) if retstep else points


@composite(np.logspace)
def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None
) -> Any:
    points = np.power(base, linspace(start, stop, num, endpoint))
    return points.astype(dtype or points.dtype)
