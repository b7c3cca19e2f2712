"""`x[key] = value`, and the in-place operators."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.errors import located
from nbtrace.core.primitive import Array, innermost, is_concrete, shape_of, type_of
from nbtrace.frontend.overloads.numpy.indexing import Key
from nbtrace.frontend.overloads.numpy.table import implements
from nbtrace.frontend.tracers.arrays import IN_PLACE, ArrayTracer, View
from nbtrace.frontend.tracers.numbers import Size, python_size
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import (
    as_array,
    broadcast_shapes,
    cast_operand,
    lift,
    operand,
    operand_shape,
    same_shape,
    shown,
)
from nbtrace.ir import dims, guards
from nbtrace.ir.dims import Shape
from nbtrace.ir.types import BOOL, INDEX, DType, Type
from nbtrace.ops.effects import check
from nbtrace.ops.elementwise import as_dtype, bitwise_and, equal, invert, less, stop_gradient, where
from nbtrace.ops.indexing import gather, scatter
from nbtrace.ops.matrices import Matrix, apply
from nbtrace.ops.reductions import broadcast_to, spread, sum_, without
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.sources import filled, iota

# Among so few updates, repeated places are found by comparing all pairs, whatever the array's size.
FEW_UPDATES = 32


for _in_place, _operator in IN_PLACE.items():
    implements(_in_place)(lambda target, other, own=_operator: assign(target, own(target, other)))


def assign(target: ArrayTracer, result: Any) -> ArrayTracer:
    """The store that ends an in-place operator."""
    if not same_shape(operand_shape(result), target.type.shape):
        shapes = shown(target.type.shape), shown(operand_shape(result))
        raise ValueError(located("an output of shape {} cannot take one of {}".format(*shapes)))
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(located(f"cannot cast the result from {result.dtype} to {target.dtype}"))
    target.write(as_dtype(lift(result), target.dtype), is_whole=True)
    return target


def _fitted(value: Any, dtype: DType, shape: Shape) -> Array:
    """As NumPy assigns: cast, without leading axes of size 1, and broadcast."""
    value = operand(value)
    own = operand_shape(value)
    trimmed = own[max(len(own) - len(shape), 0) :]
    extra = own[: len(own) - len(trimmed)]
    if any(size != 1 for size in extra) or not same_shape(broadcast_shapes(trimmed, shape), shape):
        raise ValueError(
            located(f"could not broadcast an array of shape {shown(own)} into {shown(shape)}")
        )
    return broadcast_to(reshaped(cast_operand(value, dtype, own), trimmed), shape)


@implements(operator.setitem)
def setitem(a: ArrayTracer, key: Any, value: Any) -> None:
    if a.form is Form.SCALAR:
        raise TypeError(located(f"a {a.dtype} scalar does not support item assignment"))
    items = key if isinstance(key, tuple) else (key,)
    value = as_array(value) if type(value) in (list, tuple) else value
    masks = [x for x in items if isinstance(x, ArrayTracer) and x.dtype == BOOL]
    if len(masks) == 1 and all(x is masks[0] or _is_basic(x) for x in items):
        _set_where(a, items, masks[0], value)
    elif all(map(_is_basic, items)):
        part = _view_of(a, items)
        part.write(_fitted(value, a.dtype, part.type.shape), is_whole=True)
    else:
        a.write(scattered(a, key, value, _last_wins))


def _is_basic(item: Any) -> bool:
    if type(item) in (int, Size):
        return True
    return (
        item is None
        or item is Ellipsis
        or (not isinstance(item, Tracer) and isinstance(item, slice | np.integer))
    )


def scattered(a: ArrayTracer, key: Any, value: Any, put: Callable[..., Array]) -> Array:
    """`put(base, updates, *indices)`, for what a key selects."""
    own = Key(key, a.type.shape)
    updates = _fitted(value, a.dtype, own.shape)
    if not own.arrays:
        own = Key(
            (np.zeros((), INDEX), *(key if isinstance(key, tuple) else (key,))), (1, *a.type.shape)
        )
    indices, shape = own.indices()
    base = reshaped(lift(a), own.whole)
    return reshaped(put(base, reshaped(updates, shape), *indices, key=own), a.type.shape)


def _last_wins(base: Array, updates: Array, *indices: Array, key: Key) -> Array:
    """An update that a later one overwrites has no gradient."""
    count, shape = dims.product(key.common), shape_of(updates)
    if count != 1 and type_of(updates).is_float:
        along = key.gathered_axis
        places = [reshaped(broadcast_to(x, key.common), (count,)) for x in key.arrays.values()]
        numbers = iota(shape=(count,))
        if isinstance(count, int) and count <= FEW_UPDATES:
            row = Matrix.row(numbers)
            hides = apply(less, row.T, row)
            for place in map(Matrix.row, places):
                hides = apply(bitwise_and, hides, apply(equal, place.T, place))
            wins = invert(sum_(hides.value, axes=(1,)))
        else:
            lasts = scatter(filled(Type(INDEX, key.indexed_sizes), 0), numbers, *places)
            wins = equal(gather(lasts, *places), numbers)
        wins = spread(wins, without(range(len(shape)), (along,)), shape)
        updates = where(wins, updates, stop_gradient(updates))
    return scatter(base, updates, *indices)


def _set_where(a: ArrayTracer, items: tuple[Any, ...], mask: ArrayTracer, value: Any) -> None:
    """Whatever a mask's values, the result has a known shape."""
    at = next(position for position, item in enumerate(items) if item is mask)
    whole = (*items[:at], *[slice(None)] * mask.ndim, *items[at + 1 :])
    part = _view_of(a, whole)
    integers = [i for i, item in enumerate(items) if isinstance(item, int | np.integer)]
    if is_concrete(innermost(mask.value)) or (integers and operand_shape(operand(value))):
        a.write(scattered(a, items, value, _last_wins))
        return
    after = sum(item is None or isinstance(item, slice) for item in items[at + 1 :])
    before = sum(item is None or isinstance(item, slice) for item in items[:at])
    has_ellipsis_first = any(item is Ellipsis for item in items[:at])
    first = part.ndim - after - mask.ndim if has_ellipsis_first else before
    shape, last = part.type.shape, first + mask.ndim
    if not same_shape(shape[first:last], mask.type.shape):
        message = f"a mask of shape {shown(mask.type.shape)} does not match the array's axes"
        raise IndexError(located(message))
    own, trailing = operand_shape(operand(value)), len(shape) - last
    count = own[-trailing - 1] if len(own) > trailing else 1
    new = _fitted(value, a.dtype, (*shape[:first], count, *shape[last:]))
    if count == 1:
        new = broadcast_to(reshaped(new, (*shape[:first], *[1] * mask.ndim, *shape[last:])), shape)
    else:
        message = "the number of values is not that of the true elements of the mask"
        check(lift(mask.sum() == python_size(count)), error=ValueError, message=message)
        if guards.equal(count, 0):
            return
        ranks = np.maximum(mask.cumsum() - 1, 0).reshape(mask.shape)
        new = lift(np.take(ArrayTracer(new), ranks, first))
    chosen = spread(mask.value, (*range(first), *range(last, len(shape))), shape)
    part.write(where(chosen, new, part.value))


def _view_of(a: ArrayTracer, items: tuple[Any, ...]) -> ArrayTracer:
    """A tracer even where nothing follows the array yet."""
    read = Key(items, a.type.shape).read
    part = ArrayTracer(read(base := a.value))
    part.become_view(View(a.cell, read), base)
    return part
