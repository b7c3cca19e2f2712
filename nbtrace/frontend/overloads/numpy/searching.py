"""Sorting and searching."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from nbtrace.core.errors import located
from nbtrace.frontend.overloads.numpy.composite import (
    Arr,
    arange,
    array_of,
    composite,
    forbid,
)
from nbtrace.frontend.overloads.numpy.table import Fixed
from nbtrace.frontend.tracers.values import as_array, broadcast_shapes, lift
from nbtrace.ir import guards
from nbtrace.ir.types import INDEX
from nbtrace.ops import sorting
from nbtrace.ops.indexing import gather
from nbtrace.ops.reductions import broadcast_to

# Of the length of any array.
MOST_BITS = 40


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


def picked(a: Any, *indices: Any) -> Any:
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
    return picked(a, *along_axis(a, places, axis))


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
    a = a if sorter is None else a[sorter]
    if guards.is_late(length := a.type.size):
        # A further element gives an empty array something to read.
        count, a = a.size, as_array(np.append(a, np.zeros(1, a.dtype)))
        bits = min(guards.current_value(length).bit_length(), MOST_BITS)
    else:
        bits = (count := len(a)).bit_length()
    found = np.zeros_like(v, INDEX)
    for bit in reversed(range(bits)):
        further = found + (1 << bit)
        last = picked(a, np.minimum(further - 1, a.shape[0] - 1))
        # NaN is the largest of all.
        if side == "left":
            is_before = (last < v) | (np.isnan(v) & ~np.isnan(last))
        else:
            is_before = (last <= v) | np.isnan(v)
        found = np.where(is_before & (further <= count), further, found)
    return found[()]


@composite(np.digitize)
def digitize(x: Arr, bins: Arr, right: bool = False) -> Any:
    if x.type.is_complex:
        raise TypeError(located("x may not be complex"))
    if bins.ndim != 1:
        raise ValueError(located("bins must have one dimension"))
    rises, falls = (bins[1:] > bins[:-1]).any(), (bins[1:] < bins[:-1]).any()
    forbid(rises & falls, ValueError, "bins must be monotonically increasing or decreasing")
    found = searchsorted(np.where(falls, bins[::-1], bins), x, "left" if right else "right")
    return np.where(falls, bins.shape[0] - found, found)[()]


@composite(np.count_nonzero)
def count_nonzero(a: Arr, axis: Any = None, *, keepdims: bool = False) -> Any:
    return (a != 0).sum(axis, keepdims=keepdims)


@composite(np.unravel_index)
def unravel_index(indices: Arr, shape: Any, order: Fixed = "C") -> Any:
    sizes, entries = tuple(shape) if np.iterable(shape) else (shape,), []
    if indices.type.is_inexact:
        raise TypeError(located("only int indices permitted"))
    rest = indices.astype(INDEX)
    for size in reversed(sizes):
        rest, entry = divmod(rest, size)
        entries.append(entry)
    forbid((rest != 0) | any(size == 0 for size in sizes), ValueError, "an index is out of bounds")
    return tuple(entries[::-1])
