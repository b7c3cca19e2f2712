"""The functions whose results' sizes depend on values. Where those are known, NumPy finds them."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from nbtrace.core.errors import TraceError, located, unsupported
from nbtrace.frontend.overloads.numpy.composite import (
    Arr,
    along,
    arange,
    array_of,
    composite,
    forbid,
    known,
    refuse_complex,
)
from nbtrace.frontend.overloads.numpy.searching import picked, searchsorted
from nbtrace.frontend.overloads.numpy.table import Fixed
from nbtrace.frontend.tracers.context import active_trace, current_trace
from nbtrace.frontend.tracers.numbers import python_size
from nbtrace.frontend.tracers.sizes import as_size, is_late, require_memory
from nbtrace.frontend.tracers.values import as_array, lift
from nbtrace.ir import guards
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops import masking
from nbtrace.ops.elementwise import stop_gradient

_EAGERLY = "Keep the shape with np.where, or put nt.trace around the whole function."


def _values(x: Any, name: str) -> np.ndarray:
    return np.asarray(known(x, f"the size of np.{name}'s result depends on values: it", _EAGERLY))


def zeros(like: Any, dtype: Any, *shape: Any) -> Any:
    return as_array(np.zeros_like(like, dtype, shape=shape))


# Positions


@composite(np.flatnonzero)
def flatnonzero(a: Arr) -> Any:
    if not is_late(a):
        return np.flatnonzero(_values(a, "nonzero"))
    mask = lift(np.atleast_1d(a.astype(bool, copy=False)))
    return array_of(masking.nonzero(mask, size=active_trace().late.count_of(mask)))


@composite(np.nonzero)
def nonzero(a: Arr) -> Any:
    if not is_late(a) or not a.ndim:
        return np.nonzero(_values(a, "nonzero") if a.ndim else np.array(1))
    rest, positions = flatnonzero(a), []
    for size in a.shape[:0:-1]:
        positions.append(rest - (rest := rest // size) * size)
    return (rest, *positions[::-1])


@composite(np.argwhere)
def argwhere(a: Arr) -> Any:
    return np.stack(nonzero(a), 1) if a.ndim else nonzero(a[None])[0][:, None][:, :0]


@composite(np.ix_, view=True)
def ix_(*args: Any) -> Any:
    vectors = [as_array(np.zeros(0, INDEX) if type(x) is list and not x else x) for x in args]
    if any(x.ndim != 1 for x in vectors):
        raise ValueError(located("Cross index must be 1 dimensional"))
    vectors = [flatnonzero(x) if x.dtype == bool else x for x in vectors]
    others = ([a for a in range(len(args)) if a != axis] for axis in range(len(args)))
    return tuple(map(np.expand_dims, vectors, others))


@composite(np.compress)
def compress(condition: Arr, a: Arr, axis: Any = None, out: None = None) -> Any:
    if condition.ndim != 1:
        raise ValueError(located("condition must be a 1-d array"))
    return np.take(a, flatnonzero(condition), axis)


@composite(np.extract)
def extract(condition: Arr, arr: Arr) -> Any:
    return np.take(arr, flatnonzero(condition))


@composite(np.place)
def place(arr: Any, mask: Arr, vals: Arr) -> None:
    if mask.size != arr.size:
        raise ValueError(located("place: mask and data must be the same size"))
    arr = arr if arr.ndim else arr[None]
    mask = as_array(mask.astype(bool).reshape(arr.shape))
    forbid(mask.any() & (vals.size == 0), ValueError, "Cannot insert from an empty array!")
    arr[mask] = np.take(vals, arange(as_array(arr)[mask].size), mode="wrap")


@composite(np.trim_zeros, view=True)
def trim_zeros(filt: Arr, trim: str = "fb", axis: Fixed = None) -> Any:
    if not trim or set(trim.lower()) - set("fb"):
        raise ValueError(located(f"unexpected character(s) in `trim`: {trim!r}"))
    parts = []
    for own, size in enumerate(filt.shape):
        is_used = (filt != 0).any(tuple(x for x in range(filt.ndim) if x != own))
        first = np.where(is_used, arange(size), size).min(initial=size)
        end = np.where(is_used, arange(size) + 1, 0).max(initial=0)
        start = first if "f" in trim.lower() else None
        parts.append(slice(start, end if "b" in trim.lower() else None))
    return filt[tuple(parts)]


# Counting


@composite(np.bincount)
def bincount(x: Arr, weights: Arr = None, minlength: Any = 0) -> Any:
    if x.type.is_inexact or (weights is not None and weights.type.is_complex):
        raise TypeError(located("bincount needs integers, and real weights"))
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape):
        raise ValueError(located("bincount needs a vector, and weights like it"))
    forbid(minlength < 0, ValueError, "'minlength' must not be negative")
    forbid(x < 0, ValueError, "'list' argument must have no negative elements")
    x, has_length = as_array(x.astype(INDEX)), type(minlength) is not int or minlength
    if not (has_length and _is_long_enough(x, minlength)):
        minlength = np.maximum(x.max(initial=-1) + 1, minlength)
    length = python_size(as_size(minlength))
    # Of no elements at all, NumPy gives integers in spite of the weights.
    is_weighted = weights is not None and guards.decide(x.type.size, "==") is not True
    counts = zeros(x, float if is_weighted else INDEX, length)
    np.add.at(counts, x, weights if is_weighted else 1)
    return counts


def _is_long_enough(x: Any, minlength: Any) -> bool:
    """A `minlength` is usually the whole length, which then need not wait for the values."""
    if x.is_settled:
        return False
    if trace := current_trace():
        return trace.late.hopes_for(lift(x < minlength))
    forbid(x >= minlength, TraceError, "here np.bincount needs a `minlength` above every value.")
    return True


def repeated_positions(counts: Any, length: Any) -> Any:
    """As `np.repeat(np.arange(length), counts)`."""
    if counts.dtype.kind in "fc":
        raise TypeError(located("the numbers of repeats must be integers"))
    counts = as_array(np.broadcast_to(counts, (length,)).astype(INDEX))
    forbid(counts < 0, ValueError, "repeats may not contain negative values.")
    forbid(counts.sum(dtype=float) >= 2.0**62, ValueError, "array is too big")
    total = python_size(size := as_size(counts.sum()))
    require_memory(Type(INDEX, (size,)))
    steps = zeros(counts, INDEX, total + 1)
    np.add.at(steps, counts.cumsum(), 1)
    return steps[:total].cumsum()


def _edges(a: Any, bins: Any, limits: Any) -> Any:
    """As in NumPy, an array of edges comes back as it is, and not as a copy."""
    refuse_complex("a histogram", "Use np.histogram2d of `.real` and `.imag`.", a)
    if np.ndim(bins) == 1:
        bins = as_array(bins)
        message = "`bins` must increase monotonically, when an array"
        forbid(bins[:-1] > bins[1:], ValueError, message)
        return bins
    if np.ndim(bins) or isinstance(bins, str):
        raise unsupported("these `bins` cannot be traced.", "Give their number or their edges.")
    forbid(bins < 1, ValueError, "`bins` must be positive, when an integer")
    if limits is None:
        wide, is_empty = a.astype(float), a.size == 0
        low = np.where(is_empty, 0, wide.min(initial=np.inf))
        limits = low, np.where(is_empty, 1, wide.max(initial=-np.inf))
        limits = [x.astype(a.dtype) if a.dtype.kind == "f" else x for x in limits]
    dtype = np.result_type(*limits, a)
    dtype = dtype if dtype.kind == "f" else np.dtype(float)
    low, high = map(as_array, limits)
    forbid(low > high, ValueError, "max must be larger than min in range parameter.")
    forbid(~(np.isfinite(low) & np.isfinite(high)), ValueError, "the range is not finite")
    margin = np.where(low == high, 0.5, 0).astype(dtype)
    return as_array(np.linspace(low - margin, high + margin, bins + 1, dtype=dtype))


@composite(np.histogram_bin_edges, view=True)
def histogram_bin_edges(a: Arr, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    return _edges(a, bins, range)


def _bin_numbers(x: Any, edges: Any) -> Any:
    """From 1 on. The last bin has its right edge too, and 0 and the next number are outside."""
    return searchsorted(edges, x, "right") - (x == edges[-1])


@composite(np.histogram, view=True)
def histogram(
    a: Arr, bins: Any = 10, range: Any = None, density: Any = None, weights: Arr = None
) -> Any:
    if weights is not None and weights.shape != a.shape:
        raise ValueError(located("weights should have the same shape as a."))
    a = as_array(a.astype(np.uint8) if a.dtype == bool else a)
    edges = _edges(a, bins, range)
    counts = zeros(a, INDEX if weights is None else weights.dtype, edges.shape[0] + 1)
    np.add.at(counts, _bin_numbers(a, edges), 1 if weights is None else weights)
    counts = counts[1:-1]
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


@composite(np.histogram2d, view=True)
def histogram2d(
    x: Arr, y: Arr, bins: Any = 10, range: Any = None, density: Any = None, weights: Arr = None
) -> Any:
    if not (x.ndim and y.ndim):
        raise TypeError(located("len() of unsized object"))
    if x.shape != y.shape or x.ndim != 1:
        raise ValueError(located("x and y must have the same length."))
    refuse_complex("np.histogram2d", "Give it real weights.", weights)
    is_pair = (type(bins) in (list, tuple) or np.ndim(bins)) and len(bins) == 2
    x, y = as_array(np.stack([x, y]))
    own = zip((x, y), bins if is_pair else (bins, bins), range or (None, None), strict=True)
    first, second = (_edges(*given) for given in own)
    counts = zeros(x, float, first.shape[0] + 1, second.shape[0] + 1)
    places = _bin_numbers(x, first), _bin_numbers(y, second)
    np.add.at(counts, places, 1 if weights is None else weights)
    counts = counts[1:-1, 1:-1]
    areas = np.outer(np.diff(first), np.diff(second))
    return counts / areas / counts.sum() if density else counts, first, second


# Sets


@composite(np.lexsort)
def lexsort(keys: Any, axis: Fixed = -1) -> Any:
    first, *others = (as_array(key) for key in keys)
    if any(key.shape != first.shape for key in others):
        raise ValueError(located("all keys need to be the same shape"))
    order = np.argsort(first, stable=True)
    for key in others:
        by_key = np.argsort(np.take_along_axis(key, order, -1), stable=True)
        order = np.take_along_axis(as_array(order), by_key, -1)
    return order


@composite(np.unique)
def unique(
    ar: Arr,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: Fixed = True,
) -> Any:
    """A value's gradient goes to its first occurrence."""
    if is_late(ar):
        first, inverse, counts = _groups(ar, axis, equal_nan)
    else:
        values = _values(ar, "unique")
        _, first, inverse, counts = np.unique(values, True, True, True, axis, equal_nan=equal_nan)
    extras = [first] * return_index + [inverse] * return_inverse + [counts] * return_counts
    return (np.take(ar, first, axis), *extras) if extras else np.take(ar, first, axis)


def _groups(ar: Any, axis: Any, equal_nan: bool) -> tuple[Any, Any, Any]:
    """Of the equal elements: where each group begins, each element's group, and their sizes."""
    keys = array_of(stop_gradient(lift(ar)))
    if is_flat := axis is None or ar.ndim == 1:
        rows = as_array(keys.ravel()[:, None])
    else:
        rows = np.moveaxis(keys, normalize_axis_index(axis, ar.ndim), 0)
        rows = rows.reshape(rows.shape[0], np.prod([*map(int, rows.shape[1:])], dtype=int))
    order = as_array(lexsort(rows.T[::-1]))
    rows = picked(rows, order)
    differs = rows[1:] != rows[:-1]
    if equal_nan and is_flat:
        differs &= ~np.isnan(rows[:-1])  # they come last
    is_first = as_array(np.ones_like(order, bool))
    is_first[1:] = differs.any(1)
    starts, inverse = as_array(flatnonzero(is_first)), as_array(np.zeros_like(order))
    inverse[order] = is_first.cumsum() - 1
    ends = as_array(np.full_like(starts, order.size))
    ends[:-1] = starts[1:]
    return (
        picked(order, starts),
        inverse.reshape(ar.shape) if axis is None else inverse,
        ends - starts,
    )


def _named(function: Any, **flags: bool) -> None:
    kind = type(function(np.zeros(1)))
    composite(function)(lambda x: kind(*unique(as_array(x), **flags, equal_nan=False)))


_named(np.unique_counts, return_counts=True)
_named(np.unique_inverse, return_inverse=True)
_named(np.unique_all, return_index=True, return_inverse=True, return_counts=True)


@composite(np.union1d)
def union1d(ar1: Arr, ar2: Arr) -> Any:
    return unique(np.concatenate([ar1.ravel(), ar2.ravel()]))


def _as_set(x: Any, is_unique: bool) -> Any:
    return as_array(x.ravel() if is_unique else unique(x))


@composite(np.setdiff1d)
def setdiff1d(ar1: Arr, ar2: Arr, assume_unique: bool = False) -> Any:
    own = _as_set(ar1, assume_unique)
    return own[np.isin(own, ar2, invert=True)]


@composite(np.setxor1d)
def setxor1d(ar1: Arr, ar2: Arr, assume_unique: bool = False) -> Any:
    both = as_array(np.sort(np.concatenate([_as_set(x, assume_unique) for x in (ar1, ar2)])))
    is_single, differs = as_array(np.ones_like(both, bool)), both[1:] != both[:-1]
    is_single[1:] &= differs
    is_single[:-1] &= differs
    return both[is_single]


@composite(np.intersect1d)
def intersect1d(
    ar1: Arr, ar2: Arr, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    sets = [(x.ravel(), arange(x.size)) if assume_unique else unique(x, True) for x in (ar1, ar2)]
    both, sources = (as_array(np.concatenate(parts)) for parts in zip(*sets, strict=True))
    order = as_array(np.argsort(both, stable=True))
    both, sources = picked(both, order), picked(sources, order)
    is_twice = both[1:] == both[:-1]
    common = both[:-1][is_twice]
    return (common, sources[:-1][is_twice], sources[1:][is_twice]) if return_indices else common


# Removing and adding elements at positions that are values


def deleted(arr: Any, obj: Any, axis: int) -> Any:
    size = arr.shape[axis]
    if obj.dtype == bool:
        if obj.shape != (size,):
            raise ValueError(located("a boolean array must have the length of the axis"))
        return along(arr, axis, ~obj)
    if not obj.ndim:
        kept = arange(max(size - 1, 0))
        return np.take(arr, kept + (kept >= arange(size)[obj]), axis)
    stays = as_array(np.ones_like(obj, bool, shape=(size,)))
    stays[obj] = False
    return along(arr, axis, stays)


def inserted(arr: Any, obj: Any, values: Any, axis: int) -> Any:
    size, obj = arr.shape[axis], as_array(flatnonzero(obj)) if obj.dtype == bool else obj
    if obj.ndim > 1 or obj.dtype.kind in "fc":
        raise ValueError(located("positions must be an integer or a vector of integers"))
    forbid((obj < -size) | (obj > size), IndexError, f"an index is out of bounds for axis {axis}")
    at = as_array(np.where(obj < 0, obj + size, obj).astype(INDEX))
    values = np.expand_dims(values.astype(arr.dtype), tuple(range(arr.ndim - values.ndim)))
    values = np.moveaxis(values, 0, axis) if not obj.ndim else values
    if guards.decide(obj.type.size - 1, "=="):
        at = at.ravel()[0] + arange(values.shape[axis])
    else:
        at[as_array(np.argsort(at, stable=True))] += arange(at.size)
    shape = (*arr.shape[:axis], size + at.size, *arr.shape[axis + 1 :])
    is_new = zeros(at, bool, size + at.size)
    is_new[at] = True
    result, before = zeros(arr, arr.dtype, *shape), (slice(None),) * axis
    result[(*before, at)] = values
    result[(*before, array_of(masking.nonzero(lift(~is_new), size=arr.type.shape[axis])))] = arr
    return result
