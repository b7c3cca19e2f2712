"""Sizes from values: those of masks, of traced integers, and of arrays that cross a boundary."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtrace.core.errors import located
from nbtrace.core.primitive import Array, innermost, is_concrete, shape_of
from nbtrace.core.rooms import Room, Rooms
from nbtrace.frontend.tracers.context import active_trace, current_trace
from nbtrace.frontend.tracers.numbers import Size, as_dim
from nbtrace.frontend.tracers.tracer import Tracer
from nbtrace.ir import dims, guards
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops.effects import check
from nbtrace.ops.sizes import stow, stowing, unstow
from nbtrace.ops.sources import filled, size_as_array

# No machine has more bytes than this for one array, and the addresses in one cannot overflow.
MOST_BYTES = 2.0**47


def is_late(x: Any) -> bool:
    """Whether it is a tracer, other than a size, whose value is left to the running program.

    What follows from outside arrays alone becomes a constant instead, until one of them changes.
    """
    if not issubclass(type(x), Tracer) or type(x) is Size or not (trace := current_trace()):
        return False
    if x.source is not None:
        return x.source not in trace.inputs.specialised and not trace.choices.is_literal
    if is_concrete(innermost(x.value)):
        return False
    trace.inputs.freeze([x.value], only_steady=not trace.choices.is_literal)
    return True


def as_index(x: Any) -> Array:
    """An int or a traced integer, as an int64 value."""
    if not is_late(x):
        return size_as_array(as_dim(x))
    if x.type.is_inexact or x.type.shape:
        raise TypeError(located(f"a {x.type.dtype} cannot be interpreted as an integer"))
    return ew.as_dtype(x.value, INDEX)


def as_size(x: Any, message: str = "negative dimensions are not allowed") -> Dim:
    """As `as_dim`, but a traced integer becomes a symbol, once it is found not to be negative."""
    if not is_late(x):
        return as_dim(x)
    value = as_index(x)
    check(ew.less_equal(size_as_array(0), value), error=ValueError, message=message)
    return active_trace().late.size_of(value)


def require_memory(type: Type) -> None:
    """Before an array is made whose size a value has decided. In floats, nothing wraps around."""
    if guards.is_late(*type.shape):
        double = Type(np.dtype(float))
        sizes = (ew.as_dtype(size_as_array(size), double.dtype) for size in type.shape)
        total = functools.reduce(ew.multiply, sizes, filled(double, type.dtype.itemsize))
        message = "this array is too large to be allocated"
        check(ew.less(total, filled(double, MOST_BYTES)), error=MemoryError, message=message)


def rooms_of(shape: Shape) -> Rooms:
    """Of a shape in which some sizes are rooms."""
    found = (next(iter(dims.symbols(size)), None) for size in shape)
    return tuple(x if type(x) is Room else None for x in found)


def stowed(x: Array, rooms: Rooms) -> tuple[Array, list[Array]]:
    """An array in its rooms, and its sizes along their axes."""
    if not any(rooms):
        return x, []
    sizes = [size_as_array(size) for size, room in zip(shape_of(x), rooms, strict=True) if room]
    return stow(x, **stowing(shape_of(x), rooms)), sizes


def taken_out(x: Array, sizes: Iterator[Array]) -> Array:
    """The inverse of `stowed`, with new symbols."""
    if not any(rooms := rooms_of(shape_of(x))):
        return x
    new_size = active_trace().late.new_size
    pairs = zip(shape_of(x), rooms, strict=True)
    shape = (new_size(next(sizes), typical=room.typical // 2) if room else n for n, room in pairs)
    return unstow(x, shape=tuple(shape))
