"""Sorting and searching, and the functions whose shapes depend on values."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from nbtrace.core.errors import TraceError, located
from nbtrace.core.primitive import innermost, is_concrete
from nbtrace.frontend.overloads.numpy.composite import (
    Arr,
    arange,
    array_of,
    composite,
    forbid,
    known,
)
from nbtrace.frontend.overloads.numpy.table import Fixed
from nbtrace.frontend.tracers.values import as_array, broadcast_shapes, lift
from nbtrace.ir.types import INDEX
from nbtrace.ops import sorting
from nbtrace.ops.indexing import gather
from nbtrace.ops.reductions import broadcast_to

_EAGERLY = "Use np.where, which keeps the shape, or partial_trace to run this function eagerly."


def along_axis(a: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    """The key that takes these indices along one axis, and stays in place along the others."""
    axis = normalize_axis_index(axis, a.ndim)
    if indices.dtype.kind not in "iu":
        raise IndexError(located("`indices` must be an integer array"))
    if indices.ndim != a.ndim:
        raise ValueError(located("`indices` and `arr` must have the same number of dimensions"))
    return tuple(
        indices if own == axis else arange(size).reshape(size, *[1] * (a.ndim - 1 - own))
        for own, size in enumerate(a.shape)
    )


def _picked(a: Any, *indices: Any) -> Any:
    """At indices that are sure to be in range."""
    values = [lift(index) for index in indices]
    shape = broadcast_shapes(*(as_array(index).type.shape for index in indices))
    return array_of(gather(lift(a), *(broadcast_to(value, shape) for value in values)))


@composite(np.take_along_axis)
def take_along_axis(arr: Arr, indices: Arr, axis: Any = -1) -> Any:
    arr, axis = (as_array(arr.ravel()), 0) if axis is None else (arr, axis)
    return arr[along_axis(arr, indices, axis)]


def _order(a: Any, axis: int, stable: bool | None) -> Any:
    rows = sorting.argsort(lift(np.moveaxis(a, axis, -1)), stable=stable)
    return np.moveaxis(array_of(rows), -1, axis)


def _asks_for_stable(kind: Any, stable: Any) -> bool:
    np.argsort(np.zeros(1), kind=kind, stable=stable)  # for its errors
    return bool(stable) or kind in ("stable", "mergesort")


@composite(np.argsort)
def argsort(
    a: Arr, axis: Any = -1, kind: Any = None, order: Fixed = None, *, stable: Any = None
) -> Any:
    a, axis = (a.ravel(), 0) if axis is None else (np.atleast_1d(a), axis)
    return _order(a, axis, _asks_for_stable(kind, stable))


@composite(np.sort)
def sort(
    a: Arr, axis: Any = -1, kind: Any = None, order: Fixed = None, *, stable: Any = None
) -> Any:
    """Ties do not show in the values, so by default it is stable only if that is quicker."""
    a, axis = (as_array(a.ravel()), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    places = _order(a, axis, _asks_for_stable(kind, stable) or None)
    return _picked(a, *along_axis(a, places, axis))


def _partitioning(sorter: Any) -> Any:
    """What is sorted is partitioned too. NumPy leaves the order within each side open."""

    def partition(
        a: Arr, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Fixed = None
    ) -> Any:
        result = sorter(a, axis)
        size, places = result.shape[axis or 0], as_array(kth)
        forbid(
            ((places < -size) | (places >= size)) & (result.size != 0),
            ValueError,
            "kth is out of bounds",
        )
        return result

    return partition


composite(np.partition)(_partitioning(sort))
composite(np.argpartition)(_partitioning(argsort))


@composite(np.searchsorted)
def searchsorted(a: Arr, v: Arr, side: str = "left", sorter: Arr = None) -> Any:
    """Bisection, with a step for each bit of the length."""
    if a.ndim != 1 or side not in ("left", "right"):
        raise ValueError(located("searchsorted needs a vector, and 'left' or 'right' as its side"))
    a, count = a if sorter is None else a[sorter], len(a)
    found = np.zeros_like(v, INDEX)
    for bit in reversed(range(count.bit_length())):
        further = found + (1 << bit)
        last = _picked(a, np.minimum(further, count) - 1)
        # NaN is the largest of all.
        if side == "left":
            is_before = (last < v) | (np.isnan(v) & ~np.isnan(last))
        else:
            is_before = (last <= v) | np.isnan(v)
        found = np.where(is_before & (further <= count), further, found)
    return found[()]


@composite(np.digitize)
def digitize(x: Arr, bins: Arr, right: bool = False) -> Any:
    if bins.ndim != 1:
        raise ValueError(located("bins must have one dimension"))
    rises, falls = (bins[1:] > bins[:-1]).any(), (bins[1:] < bins[:-1]).any()
    forbid(rises & falls, ValueError, "bins must be monotonically increasing or decreasing")
    found = searchsorted(np.where(falls, bins[::-1], bins), x, "left" if right else "right")
    return np.where(falls, len(bins) - found, found)[()]


@composite(np.bincount)
def bincount(x: Arr, weights: Arr = None, minlength: Any = 0) -> Any:
    """Compiled, it needs a `minlength` that is the whole length."""
    if x.dtype.kind == "f":
        raise TypeError(located("bincount needs integers"))
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape) or minlength < 0:
        raise ValueError(located("bincount needs a vector, weights like it, and minlength >= 0"))
    forbid(x < 0, ValueError, "'list' argument must have no negative elements")
    if minlength == 0 or is_concrete(innermost(x.value)):
        way_out = "Give `minlength`, above every value; or use partial_trace."
        values = known(x, "the length of np.bincount's result depends on the data: it", way_out)
        minlength = max(operator.index(minlength), int(values.max(initial=0)) + bool(values.size))
    else:
        message = "compiled, np.bincount needs every value to be below `minlength`. Raise that."
        forbid(x >= minlength, TraceError, message)
    is_weighted = weights is not None and x.size != 0
    counts = as_array(np.zeros_like(x, float if is_weighted else INDEX, shape=(minlength,)))
    np.add.at(counts, x.astype(INDEX), weights if is_weighted else 1)
    return counts


@composite(np.count_nonzero)
def count_nonzero(a: Arr, axis: Any = None, *, keepdims: bool = False) -> Any:
    return (a != 0).sum(axis, keepdims=keepdims)


@composite(np.unravel_index)
def unravel_index(indices: Arr, shape: Any, order: Fixed = "C") -> Any:
    sizes, entries = tuple(shape) if np.iterable(shape) else (shape,), []
    if indices.dtype.kind == "f":
        raise TypeError(located("only int indices permitted"))
    rest = indices.astype(INDEX)
    for size in reversed(sizes):
        rest, entry = divmod(rest, size)
        entries.append(entry)
    forbid((rest != 0) | any(size == 0 for size in sizes), ValueError, "an index is out of bounds")
    return tuple(entries[::-1])


# Shapes that depend on values


def _values(x: Any, name: str) -> np.ndarray:
    return np.asarray(
        known(x, f"the shape of np.{name}'s result depends on the data: it", _EAGERLY)
    )


for _function in (np.nonzero, np.flatnonzero, np.argwhere):
    composite(_function)(lambda a, function=_function: function(_values(a, function.__name__)))


@composite(np.compress)
def compress(condition: Any, a: Arr, axis: Any = None, out: None = None) -> Any:
    if np.ndim(condition) != 1:
        raise ValueError(located("condition must be a 1-d array"))
    return np.take(a, np.flatnonzero(_values(condition, "compress")), axis)


@composite(np.extract)
def extract(condition: Any, arr: Arr) -> Any:
    return np.take(arr, np.flatnonzero(_values(condition, "extract")))


@composite(np.unique)
def unique(
    ar: Arr,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """A value's gradient goes to its first occurrence."""
    flags: Any = {"return_inverse": return_inverse, "return_counts": return_counts}
    _, first, *rest = np.unique(
        _values(ar, "unique"), True, **flags, axis=axis, equal_nan=equal_nan
    )
    results = np.take(ar, first, axis), *[first] * return_index, *rest
    return results if len(results) > 1 else results[0]
