"""Reductions, and running sums and products."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, Primitive, shape_of, type_of
from nbtrace.core.rules import Fold
from nbtrace.frontend.overloads.numpy.composite import as_rows, squared_size
from nbtrace.frontend.overloads.numpy.table import implements
from nbtrace.frontend.tracers.casts import converted
from nbtrace.frontend.tracers.numbers import python_size
from nbtrace.frontend.tracers.tracer import Tracer
from nbtrace.frontend.tracers.values import as_array, lift, supported_dtype, wrap
from nbtrace.ir import dims, guards
from nbtrace.ir.loops import identity
from nbtrace.ir.types import BOOL, INDEX, DType, real_dtype
from nbtrace.ops import reductions
from nbtrace.ops.cumulative import products_up_to, recurrence
from nbtrace.ops.effects import check
from nbtrace.ops.elementwise import as_dtype
from nbtrace.ops.elementwise import where as select
from nbtrace.ops.reductions import Axes, kept_shape
from nbtrace.ops.shapes import replaced, reshaped
from nbtrace.ops.sources import filled, iota


def _axes(x: Array, axis: Any) -> Axes:
    rank = len(shape_of(x))
    if axis is None or (rank == 0 and isinstance(axis, int) and axis in (0, -1)):
        return tuple(range(rank))
    if isinstance(axis, list | bool):
        raise TypeError(located("an axis must be an integer or a tuple of integers"))
    return tuple(sorted(normalize_axis_tuple(axis, rank)))


def _reduce(primitive: Primitive, x: Array, axis: Any, keepdims: bool) -> Any:
    axes = _axes(x, axis)
    result = primitive(x, axes=axes)
    return wrap(reshaped(result, kept_shape(shape_of(x), axes)) if keepdims else result)


def _accumulating(a: Any, dtype: Any) -> Array:
    """Unless told otherwise, sums and products of small integers have 64 bits."""
    x = lift(a)
    own = type_of(x).dtype
    default = own if own.kind in "fc" else np.uint64 if own.kind == "u" else np.int64
    return converted(x, supported_dtype(default if dtype is None else dtype))


def _only_where(primitive: Primitive, x: Array, axis: Any, where: Any) -> Array:
    """With the elements that do not count replaced by ones that change nothing."""
    if where is True:
        return x
    _axes(x, axis)  # for its errors, which come first
    mask, type = as_array(where), type_of(x)
    if mask.dtype != BOOL:
        raise TypeError(located("`where` must hold bools"))
    neutral = filled(type, identity(_combination(primitive).__name__, type.dtype))
    return select(lift(np.broadcast_to(mask, [*map(python_size, type.shape)])), x, neutral)


def _combination(primitive: Primitive) -> np.ufunc:
    assert isinstance(primitive.lowering, Fold) and primitive.lowering.combine
    return getattr(np, primitive.lowering.combine)


def _onto(primitive: Primitive, result: Any, initial: Any) -> Any:
    if initial is None:
        return result
    return _combination(primitive)(result, as_array(initial).astype(result.dtype))


def _total(primitive: Primitive) -> Callable[..., Any]:
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        x = _only_where(primitive, _accumulating(a, dtype), axis, where)
        return _onto(primitive, _reduce(primitive, x, axis, keepdims), initial)

    return total


def _complex_extreme(primitive: Primitive, a: Any, axis: Any, keepdims: bool) -> Any:
    rows, axes = as_rows(a, _axes(lift(a), axis))
    place = (np.argmax if primitive is reductions.max_ else np.argmin)(rows, -1, keepdims=True)
    found = np.take_along_axis(rows, place, -1)[..., 0]
    return wrap(lift(np.expand_dims(found, axes) if keepdims else found))


def _extreme(primitive: Primitive) -> Callable[..., Any]:
    def extreme(
        a: Any,
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        if a.type.is_complex and initial is None and where is True:
            return _complex_extreme(primitive, a, axis, keepdims)
        if a.type.is_complex and initial is not None:
            rows, axes = as_rows(as_array(np.where(where, a, initial)), _axes(lift(a), axis))
            rows = np.insert(rows, 0, initial, -1)
            return np.expand_dims(extreme(rows, -1), axes if keepdims else ())[()]
        x = _only_where(primitive, lift(a.real), axis, where)
        count = dims.product(shape_of(x)[i] for i in _axes(x, axis))
        if (is_empty := guards.decide(count, "==")) is None and initial is None:
            message = f"zero-size array to reduction {primitive}, which has no identity"
            check(lift(python_size(count) != 0), error=ValueError, message=message)
        if initial is None and (is_empty or where is not True):
            what = "zero-size array" if is_empty else "`where` without `initial`"
            raise ValueError(located(f"{what} to reduction {primitive}, which has no identity"))
        if is_empty:
            shape = _reduce(reductions.sum_, x, axis, keepdims).shape
            return wrap(lift(np.broadcast_to(as_array(initial).astype(a.dtype), shape)))
        return _onto(primitive, _reduce(primitive, x, axis, keepdims), initial)

    return extreme


def _logical(primitive: Primitive) -> Callable[..., Any]:
    def logical(
        a: Any, axis: Any = None, out: None = None, keepdims: bool = False, *, where: Any = True
    ) -> Any:
        x = _only_where(primitive, as_dtype(lift(a), BOOL), axis, where)
        return _reduce(primitive, x, axis, keepdims)

    return logical


def _position_of(extreme: Callable[..., Any]) -> Callable[..., Any]:
    """The first index that holds the extreme; or a NaN, which makes the extreme NaN."""

    def position(a: Any, axis: Any = None, out: None = None, *, keepdims: bool = False) -> Any:
        if axis is None or a.ndim == 0:
            _axes(lift(a), axis)
            found = position(a.flatten(), 0)
            return found.reshape((1,) * a.ndim).copy() if keepdims else found
        axis = normalize_axis_index(axis, a.ndim)
        count = a.type.shape[axis]
        numbers = wrap(reshaped(iota(shape=(count,)), replaced((1,) * a.ndim, axis, count)))
        is_extreme = a.real == extreme(a.real, axis, keepdims=True)
        if a.type.is_complex:  # they are ordered by their real parts first
            others = -np.inf if extreme is _max else np.inf
            best = extreme(np.where(is_extreme, a.imag, others), axis, keepdims=True)
            is_extreme &= (a.imag == best) & (a == a).all(axis, keepdims=True)
        is_extreme |= a != a
        return np.where(is_extreme, numbers, np.iinfo(INDEX).max).min(axis, keepdims=keepdims)

    return position


sum_ = implements(np.sum)(_total(reductions.sum_))
implements(np.prod)(_total(reductions.prod))
implements(np.any)(_logical(reductions.sum_))
implements(np.all)(_logical(reductions.prod))
_max = implements(np.max, np.amax)(_extreme(reductions.max_))
implements(np.argmax)(_position_of(_max))
implements(np.argmin)(_position_of(implements(np.min, np.amin)(_extreme(reductions.min_))))


def _averaging_dtype(a: Any, dtype: Any) -> DType:
    if dtype is None:
        return a.dtype if a.dtype.kind in "fc" else np.dtype(np.float64)
    if np.dtype(dtype).kind not in "fc":
        raise unsupported("an average in an integer dtype cannot be traced.", "Use a float dtype.")
    return supported_dtype(dtype)


def _count(a: Any, axis: Any, where: Any, dtype: DType, keepdims: bool) -> Any:
    if where is not True:
        mask = np.broadcast_to(as_array(where), a.shape)
        return sum_(mask, axis, real_dtype(dtype), keepdims=keepdims)
    x = lift(a)
    return python_size(dims.product(shape_of(x)[i] for i in _axes(x, axis)))


@implements(np.mean)
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    dtype = _averaging_dtype(a, dtype)
    axis = axis if axis is None else normalize_axis_tuple(axis, a.ndim)
    total = sum_(a, axis, dtype, keepdims=keepdims, where=where)
    return total / _count(a, axis, where, dtype, keepdims)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: Any = None,
) -> Any:
    squares = squared_size(np.subtract(a, mean(a, axis, dtype, keepdims=True, where=where)))
    dtype = _averaging_dtype(squares if a.type.is_complex else a, dtype)
    freedom = _count(a, axis, where, dtype, keepdims) - (ddof if correction is None else correction)
    is_number = where is True and not isinstance(freedom, Tracer)
    freedom = max(freedom, 0) if is_number else abs(freedom * (freedom > 0))
    return (sum_(squares, axis, dtype, keepdims=keepdims, where=where) / freedom).astype(dtype)


@implements(np.std)
def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: Any = None,
) -> Any:
    return np.sqrt(var(a, axis, dtype, None, ddof, keepdims, where=where, correction=correction))


def _running(rule: Callable[[Array, int], Array]) -> Callable[..., Any]:
    def running(a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
        x = _accumulating(a, dtype)
        if axis is None or not shape_of(x):
            x = reshaped(x, (type_of(x).size,))
        axis = normalize_axis_index(axis or 0, len(shape_of(x)))
        return wrap(x if guards.decide(shape_of(x)[axis], "==") else rule(x, axis))

    return running


implements(np.cumsum)(_running(lambda x, axis: recurrence(filled(type_of(x), 1), x, axis=axis)))
implements(np.cumprod)(_running(products_up_to))
