"""`x[key] = value`, and the store that ends an in-place operator."""

import operator
from typing import Any

import numpy as np

from nbtrace.core.errors import located
from nbtrace.core.primitive import Array, shape_of
from nbtrace.frontend.arrays import ArrayTracer, assign
from nbtrace.frontend.conversion import (
    broadcast_shapes,
    converted,
    lift,
    operand,
    operand_shape,
    same_shape,
    shown,
)
from nbtrace.frontend.dispatch import implements
from nbtrace.frontend.numbers import Size
from nbtrace.frontend.tracer import Form, Tracer
from nbtrace.ir import guards
from nbtrace.ir.dims import Shape
from nbtrace.ir.types import BOOL, DType
from nbtrace.ops.elementwise import as_dtype, where
from nbtrace.ops.indexing import gather
from nbtrace.ops.reductions import broadcast_to
from nbtrace.ops.shapes import reshaped


@implements(assign)
def _assign(target: ArrayTracer, result: Any) -> ArrayTracer:
    if not same_shape(operand_shape(result), target.type.shape):
        shapes = shown(target.type.shape), shown(operand_shape(result))
        raise ValueError(located("an output of shape {} cannot take one of {}".format(*shapes)))
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(located(f"cannot cast the result from {result.dtype} to {target.dtype}"))
    target.write(as_dtype(lift(result), target.dtype))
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
    return broadcast_to(reshaped(converted(value, dtype, own), trimmed), shape)


def _known(item: Any) -> Any:
    if not isinstance(item, Tracer) or type(item) is Size:
        return item
    return item.concrete("an index that is assigned to", "Use np.where, with a mask.")[()]


@implements(operator.setitem)
def setitem(a: ArrayTracer, key: Any, value: Any) -> None:
    if a.form is Form.SCALAR:
        raise TypeError(located(f"a {a.dtype} scalar does not support item assignment"))
    is_mask = isinstance(key, ArrayTracer) and key.dtype == BOOL and key.type.shape == a.type.shape
    if is_mask and not operand_shape(operand(value)):
        a.write(where(lift(key), _fitted(value, a.dtype, a.type.shape), lift(a)))
        return
    items = tuple(map(_known, key if isinstance(key, tuple) else (key,)))
    if all(x is None or x is Ellipsis or isinstance(x, slice | int | np.integer) for x in items):
        part = a[items if any(item is Ellipsis for item in items) else (*items, ...)]
        part.write(_fitted(value, a.dtype, part.type.shape))
        return
    # NumPy itself says which element each place gets, and so which of repeated indices wins.
    sources = np.full([guards.concrete(size) for size in a.type.shape], -1)
    chosen = sources[items]
    sources[items] = np.arange(chosen.size).reshape(chosen.shape)
    new = _fitted(value, a.dtype, chosen.shape)
    if chosen.size:
        new = gather(reshaped(new, (chosen.size,)), np.asarray(np.maximum(sources, 0)))
        a.write(where(np.asarray(sources >= 0), reshaped(new, shape_of(sources)), lift(a)))
