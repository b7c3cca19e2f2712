"""`x[key] = value`, and the in-place operators."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.errors import located
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.frontend.overloads.numpy.indexing import Key, Selection, is_basic, without_single_bool
from nbtrace.frontend.overloads.numpy.table import implements
from nbtrace.frontend.tracers.arrays import IN_PLACE, ArrayTracer
from nbtrace.frontend.tracers.cells import View
from nbtrace.frontend.tracers.context import active_trace
from nbtrace.frontend.tracers.numbers import python_size
from nbtrace.frontend.tracers.tracer import Form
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
from nbtrace.ir.types import INDEX, DType, Type
from nbtrace.ops.effects import check
from nbtrace.ops.elementwise import as_dtype, bitwise_and, equal, invert, less, stop_gradient, where
from nbtrace.ops.indexing import gather, scatter
from nbtrace.ops.masking import expand
from nbtrace.ops.matrices import Matrix, apply
from nbtrace.ops.reductions import broadcast_to, spread, sum_, without
from nbtrace.ops.shapes import reshaped, untransposed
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
    a, key = without_single_bool(a, key)
    items = key if isinstance(key, tuple) else (key,)
    value = as_array(value) if type(value) in (list, tuple) else value
    if selection := Selection.of(key, a.type.shape, lambda mask: not mask.is_settled):
        _set_where(a, selection, value)
    elif all(map(is_basic, items)):
        part = _view_of(a, Key(items, a.type.shape))
        part.write(_fitted(value, a.dtype, part.type.shape), is_whole=True)
    else:
        a.write(scattered(a, key, value, _last_wins))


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
    if count != 1 and type_of(updates).is_inexact:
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


def _set_where(a: ArrayTracer, selection: Selection, value: Any) -> None:
    """Whatever a mask's values, the result has a known shape."""
    part, mask, rank = _view_of(a, selection.rest), selection.mask, len(selection.axes)
    shape = tuple(part.type.shape[axis] for axis in selection.order)
    moved, own = selection.moved(), operand_shape(operand(value))
    trailing = len(moved) - selection.place
    count = own[-trailing] if len(own) >= trailing else 1
    new = _fitted(value, a.dtype, tuple((count, *shape[rank:])[axis] for axis in moved))
    new = untransposed(new, moved)
    if count == 1:
        new = broadcast_to(reshaped(new, shape[rank:]), shape)
    elif guards.is_late(count) and guards.equal(count, active_trace().late.count_of(mask)):
        new = expand(new, mask)
    else:  # this needs no symbol, and so serves where each entry of a batch has its own mask
        chosen = ArrayTracer(mask)
        message = "the number of values is not that of the true elements of the mask"
        check(lift(chosen.sum() == python_size(count)), error=ValueError, message=message)
        if guards.equal(count, 0):
            return
        ranks = np.maximum(chosen.cumsum() - 1, 0).reshape(chosen.shape)
        new = lift(np.take(ArrayTracer(new), ranks, 0))
    chosen = spread(mask, without(range(len(shape)), selection.axes), part.type.shape)
    part.write(where(chosen, untransposed(new, selection.order), part.value))


def _view_of(a: ArrayTracer, key: Key) -> ArrayTracer:
    """A tracer even where nothing follows the array yet."""
    part = ArrayTracer(key.read(base := a.value))
    part.become_view(View(a.cell, key.read), base)
    return part
