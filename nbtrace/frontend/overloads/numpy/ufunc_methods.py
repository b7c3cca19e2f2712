"""`reduce`, `accumulate`, `outer` and `at` of any traced ufunc. Most of them are loops."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, Primitive, type_of
from nbtrace.frontend.overloads.numpy.composite import Arr, arange, as_rows, composite
from nbtrace.frontend.overloads.numpy.writes import scattered
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.values import as_array
from nbtrace.frontend.transforms.loops import scan
from nbtrace.ops import elementwise as ew
from nbtrace.ops.elementwise import derived_as
from nbtrace.ops.indexing import gather, scatter_add, scatter_max, scatter_min
from nbtrace.ops.sources import filled

_REDUCTIONS: dict[np.ufunc, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_or: np.any,
    np.logical_and: np.all,
}


def _like(a: Any) -> np.ndarray:
    """An array on which NumPy shows a call's dtype, or its error."""
    return np.ones([0 if size == 0 else 1 for size in a.shape], a.dtype)


@composite(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    array: Arr,
    axis: Any = 0,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    start = {} if initial is None else {"initial": array.dtype.type(1)}
    mask = True if where is True else np.ones((), bool)
    dtype = np.asarray(ufunc.reduce(_like(array), axis, dtype, where=mask, **start)).dtype
    array = as_array(array.astype(dtype))
    if ufunc in _REDUCTIONS and not (start and dtype.kind == "b"):
        options = {"dtype": dtype} if ufunc in (np.add, np.multiply) else {}
        options |= {"initial": initial} if start else {}
        return _REDUCTIONS[ufunc](array, axis, keepdims=keepdims, where=where, **options)
    rows, axes = as_rows(array, axis if array.ndim else None)
    rows = np.moveaxis(rows, -1, 0)
    counts = None
    if where is not True:
        counts = np.moveaxis(as_rows(np.broadcast_to(as_array(where), array.shape), axes)[0], -1, 0)
    if initial is None and where is True and rows.shape[0] != 0:
        first, rows = rows[0], rows[1:]
    else:
        identity = as_array(ufunc.identity if initial is None else initial).astype(dtype)
        first = np.broadcast_to(identity, rows.shape[1:])

    def step(total: Any, row: Any) -> tuple[Any, None]:
        new = ufunc(total, row[0])
        return (new if row[1] is None else np.where(row[1], new, total)[()]), None

    total = scan(step, first, (rows, counts))[0][()]
    return np.expand_dims(total, axes)[()] if keepdims else total


@composite(np.ufunc.accumulate)
def accumulate(
    ufunc: np.ufunc, array: Arr, axis: int = 0, dtype: Any = None, out: None = None
) -> Any:
    dtype = ufunc.accumulate(_like(array), axis, dtype).dtype
    if ufunc in (np.add, np.multiply):
        return (np.cumsum if ufunc is np.add else np.cumprod)(array, axis, dtype)
    rows = np.moveaxis(array.astype(dtype), axis := normalize_axis_index(axis or 0, array.ndim), 0)
    if rows.shape[0] > 1:
        rest = scan(lambda total, row: (ufunc(total, row),) * 2, rows[0], rows[1:])[1]
        rows = np.concatenate([rows[:1], rest])
    return np.moveaxis(rows, 0, axis)


@composite(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: Arr, b: Arr, *, dtype: Any = None) -> Any:
    if ufunc.nin != 2:
        raise ValueError(located("outer product only supported for binary functions"))
    return ufunc(a.reshape((*a.shape, *[1] * b.ndim)), b, dtype=dtype)


@composite(np.ufunc.at)
def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    if not isinstance(a, ArrayTracer):
        cause = f"np.{ufunc.__name__}.at cannot write what is traced into a plain array."
        raise unsupported(cause, "Make that array with np.zeros_like(x, shape=...).")
    if (b is None) != (ufunc.nin == 1):
        raise ValueError(located(f"np.{ufunc.__name__}.at takes {ufunc.nin} operands"))
    b = b if b is None else as_array(b)
    is_exact = b is not None and np.can_cast(b.dtype, a.dtype, "same_kind") and a.dtype != bool
    if ufunc in (np.add, np.subtract) and is_exact:
        terms = b.astype(a.dtype) if ufunc is np.add else -b.astype(a.dtype)
        a.write(scattered(a, indices, terms, lambda *operands, key: scatter_add(*operands)))
        return
    is_same_type = b is not None and np.can_cast(b.dtype, a.dtype) and a.dtype.kind != "c"
    if ufunc in (np.maximum, np.minimum) and is_same_type:
        own = scatter_max if ufunc is np.maximum else scatter_min
        a.write(scattered(a, indices, b, lambda *operands, key: _extremes_at(own, *operands)))
        return
    places = as_array(arange(a.size).reshape(a.shape))[indices]
    others = () if b is None else (np.broadcast_to(b, places.shape).ravel(),)

    def step(flat: Any, row: Any) -> tuple[Any, None]:
        flat = as_array(flat)
        flat[row[0]] = ufunc(flat[row[0]], *row[1:])
        return flat, None

    a[...] = scan(step, a.flatten(), (places.ravel(), *others))[0].reshape(a.shape)


def _extremes_at(extreme: Primitive, base: Array, updates: Array, *indices: Array) -> Array:
    """The candidates that tie for a place share its gradient."""
    best = extreme(ew.stop_gradient(base), ew.stop_gradient(updates), *indices)
    if not type_of(base).is_float:
        return best
    pairs = (base, best), (updates, gather(best, *indices))
    wins = [ew.bitwise_or(ew.equal(x, own), ew.isnan(x)) for x, own in pairs]
    counts = scatter_add(*(ew.as_dtype(x, type_of(base).dtype) for x in wins), *indices)
    winners = (
        ew.where(y, x, filled(type_of(x), 0)) for x, y in zip((base, updates), wins, strict=True)
    )
    return derived_as(best, ew.divide(scatter_add(*winners, *indices), counts))
