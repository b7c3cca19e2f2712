"""A short way to an eager tape, for an element and for a ufunc that need not cast or broadcast.

Anything less plain takes the function's overload.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrace.autodiff.reverse import Tape, Taped
from nbtrace.core.nans import nan_origins
from nbtrace.core.primitive import EVALUATE, current_interpreter
from nbtrace.core.rules import Partials
from nbtrace.frontend.tracers.dispatch import tensor_device
from nbtrace.frontend.tracers.registry import REGISTERED
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.ir.graph import Op
from nbtrace.ops import elementwise as ew
from nbtrace.ops.indexing import gather, scatter
from nbtrace.ops.sources import uniform

# NumPy computes some powers in other ways.
_PRIMITIVES = {
    op.evaluate: op
    for op in Op.by_name.values()
    if type(op) is ew.Elementwise and type(op.derivative) is Partials and op is not ew.power
}


def _own_tape(x: Any) -> Tape | None:
    """The one tape that follows a tracer, if that is recording and nothing else is at work."""
    tape, value = current_interpreter(), x._value if x.holds_its_value else None
    if type(value) is not Taped or value.interpreter is not tape or type(tape) is not Tape:
        return None
    if tape.parent is not EVALUATE or tape.is_paused or nan_origins.get() or tensor_device.get():
        return None
    # What a manager records becomes a Tensor.
    return tape if tape.is_transform or x.form is Form.TENSOR else None


def _element(x: Any, key: Any) -> tuple[Tape, list[np.ndarray]] | None:
    """The tape and the indices, if a key names one element of an array that is no view."""
    key = key if type(key) is tuple else (key,)
    if not key or x.viewing or x._is_in_doubt or not (tape := _own_tape(x)):
        return None
    if len(key) != len(shape := x._value.type.shape) or type(x._value.primal) is not np.ndarray:
        return None
    is_inside = all(type(i) is int and 0 <= i < size for i, size in zip(key, shape, strict=True))
    return (tape, [*map(np.array, key)]) if is_inside else None


def taped_element(x: Any, key: Any) -> Taped | None:
    found = _element(x, key)
    return found and found[0].apply(gather, [x._value, *found[1]], {})[0]


def with_element(x: Any, key: Any, new: Any) -> Taped | None:
    """The value of `x` after `x[key] = new`."""
    if type(new) is not type(x) or new.viewing or not (found := _element(x, key)):
        return None
    tape, indices = found
    if new._is_in_doubt or _own_tape(new) is not tape or new.type != x.type.with_shape(()):
        return None
    return tape.apply(scatter, [x._value, new._value, *indices], {})[0]


def taped_result(ufunc: np.ufunc, operands: Sequence[Any], like: Any) -> Taped | None:
    """`like` is a tracer among the operands."""
    if not (tape := _own_tape(like)) or not (primitive := _PRIMITIVES.get(ufunc)):
        return None
    dtype, shape, _ = (first := like._value).type
    if dtype.kind != "f" or len(operands) != ufunc.nin or ufunc in REGISTERED:
        return None
    values = []
    for x in operands:
        kind = type(x)
        if kind is type(like) and x.viewing is None and not x._is_in_doubt:
            x = x._value
            is_own = type(x) is Taped and x.interpreter is tape and type(x.primal) is np.ndarray
            if not is_own or x.type != first.type:
                return None
            values.append(x)
        elif kind is float or kind is int or kind is dtype.type:
            values.append(uniform(dtype.type(x), shape))
        elif kind is np.ndarray and x.dtype is dtype and x.shape == shape and any(x.strides):
            values.append(x.copy())  # the user may change it before the backward reads it
        else:
            return None
    (result,) = tape.apply(primitive, values, {})
    return result
