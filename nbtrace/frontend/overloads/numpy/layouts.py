"""Where NumPy would put an array's elements, which decides whether a reshape is a view.

Few programs care: only those that write to such a reshape, or to its base. They are traced again
with a *shadow* for each array: zeros with the same strides. Each call is then made on the shadows
too, so NumPy itself says how it lays out the result.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.constants import leaves_of, mapped
from nbtrace.frontend.tracers.context import active_trace, eagerly
from nbtrace.frontend.tracers.numbers import Size
from nbtrace.frontend.tracers.tracer import Tracer, in_form
from nbtrace.ir import guards


class _Unknown(Exception):
    """An operand has no shadow."""


def shadow_of(x: ArrayTracer) -> np.ndarray | None:
    if x.shadow is None and not guards.is_late(*x.type.shape):
        with suppress(guards.Undecided):
            shape = [*map(guards.concrete, x.type.shape)]
            if (outside := active_trace().inputs.strides_of(x)) is not None:
                x.shadow = with_strides(shape, x.dtype, outside)
            elif x.is_contiguous or (x.viewing is None and sum(n != 1 for n in shape) < 2):
                x.shadow = np.zeros(shape, x.dtype)
    return x.shadow


def with_strides(shape: Sequence[int], dtype: np.dtype, strides: Sequence[int]) -> np.ndarray:
    """Zeros. Pages that are never written take no memory."""
    spans = [stride * max(size - 1, 0) for size, stride in zip(shape, strides, strict=True)]
    memory = np.zeros(sum(map(abs, spans)) + dtype.itemsize, np.uint8)
    return np.ndarray(shape, dtype, memory, -sum(span for span in spans if span < 0), strides)


def _stand_in(x: Any) -> Any:
    if type(x) is Size:
        return int(x) if x.is_known else 0
    if type(x) is slice:
        return slice(*map(_stand_in, (x.start, x.stop, x.step)))
    if type(x) is np.ndarray:
        return with_strides(x.shape, x.dtype, x.strides) if x.dtype.kind in "fc" else x.copy("K")
    if not isinstance(x, Tracer):
        return x
    if x.source is not None and not x.type.is_inexact:
        return int(x)
    if not x.type.shape:
        return in_form(np.array(x.value if x.is_constant else 0, x.type.dtype), x.form)
    if not isinstance(x, ArrayTracer) or (shadow := shadow_of(x)) is None:
        raise _Unknown
    if x.is_constant and x.dtype == bool:  # as a mask, it decides a shape
        return np.array(x.value, order="C" if shadow.flags.c_contiguous else "F")
    return shadow


def follow(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
    """Give the arrays of a call's result their shadows, where its operands have theirs."""
    arrays = [x for x in leaves_of(result) if isinstance(x, ArrayTracer) and x.ndim]
    if not arrays or any(x is given for x in arrays for given in leaves_of((args, dict(kwargs)))):
        return
    with suppress(_Unknown, ArithmeticError, LookupError, TypeError, ValueError):
        args, kwargs = mapped(_stand_in, (tuple(args), dict(kwargs)))
        with eagerly(), np.errstate(all="ignore"):
            found = leaves_of(function(*args, **kwargs))
        shadows = [x for x in found if type(x) is np.ndarray and x.ndim]
        for array, shadow in zip(arrays, shadows, strict=True):
            array.shadow = shadow if shadow.shape == array.type.shape else None
            array.is_contiguous = array.shadow is not None and shadow.flags.c_contiguous
            if array.viewing and not array.viewing.certain and array.shadow is not None:
                is_view = np.may_share_memory(shadow, args[0])
                array.viewing = array.viewing._replace(certain=True) if is_view else None
