"""NumPy's constructors, which ask no argument how to run, on traced values and sizes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.errors import located
from nbtrace.frontend.overloads.numpy import layouts
from nbtrace.frontend.overloads.numpy.composite import arange, forbid, known
from nbtrace.frontend.overloads.numpy.shapes import full_like
from nbtrace.frontend.overloads.numpy.subclasses import Subclassed, viewed
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.numbers import Size, as_dim, python_size
from nbtrace.frontend.tracers.registry import When, overload
from nbtrace.frontend.tracers.sizes import as_size, is_late, require_memory
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.values import as_array, lift, supported_dtype, unlabelled
from nbtrace.ir import dims, guards
from nbtrace.ir.types import DTYPE_NAMES, INDEX, Type


def _new(x: Any, order: str = "C") -> Any:
    array = x if getattr(x, "form", None) is Form.TENSOR else ArrayTracer(lift(x))
    array.is_contiguous = order == "C"
    return array


def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    fill = as_array(fill_value)
    return _new(full_like(fill, fill, dtype, shape=shape), order)


def _filled(value: int) -> Callable[..., Any]:
    return lambda shape, dtype=None, order="C": full(shape, value, np.dtype(dtype), order)


def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: str = "K", ndmin: int = 0
) -> Any:
    x, copy = as_array(object), copy is True or (getattr(copy, "name", copy) in ("ALWAYS", 1))
    is_same = x is object and x.form is not Form.SCALAR and (dtype is None or x.dtype == dtype)
    if copy or not is_same:
        order = "C" if order == "K" and (x is not object or x.is_contiguous) else order
        x = x.astype(dtype or x.dtype)
        x = _new(x, order) if x.dtype in DTYPE_NAMES else x
    return np.expand_dims(x, tuple(range(ndmin - x.ndim))) if ndmin > x.ndim else x


def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    x = array(a, dtype, copy=copy, order=order or "K")
    if order not in ("C", "F") or x is not a:
        return x
    return _in_rows(x) if order == "C" else _in_rows(x.T).T


def _in_rows(x: Any) -> Any:
    """Whether NumPy copies depends on the layout, as for `ravel`."""
    return x if x.is_contiguous or not x.ndim else x.ravel().reshape(x.shape)


def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return _in_rows(array(a, dtype, copy=None, ndmin=1))


def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    rows, columns = (arange(python_size(as_size(x))) for x in (N, N if M is None else M))
    return _new((columns - rows[:, None] == k).astype(dtype))


def arange_(*args: Any, dtype: Any = None, **named: Any) -> Any:
    """Between sizes, its length is a size too."""
    if named:
        given = dict(zip(("start", "stop", "step"), args, strict=False)) | named
        given = given if "stop" in given else {"stop": given.pop("start"), **given}
        args = given.get("start", 0), given["stop"], given.get("step", 1)
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    is_whole = all(type(x) in (int, Size) for x in (start, stop)) and type(step) is int
    has_late_size = any(type(x) is Size and guards.is_late(x.dim) for x in args)
    if any([*map(is_late, args)]) or (has_late_size and not is_whole):
        return _new(_late_range(start, stop, step, dtype))
    if not is_whole:
        return _new(np.arange(*known(args, "a bound of np.arange"), dtype=dtype))
    if step == 0:
        raise ZeroDivisionError(located("division by zero"))
    span = as_dim(stop - start) * (1 if step > 0 else -1)
    count = guards.larger(dims.ceil_divide(span, abs(step)), 0)
    numbers = arange(python_size(count))
    numbers = numbers if step == 1 else numbers * step
    return _new((numbers if as_dim(start) == 0 else numbers + start).astype(dtype or int))


def _late_range(start: Any, stop: Any, step: Any, dtype: Any) -> Any:
    """As NumPy's, its later elements follow from its first two."""
    start, stop, step = map(as_array, (start, stop, step))
    common = np.result_type(INDEX, start.dtype, stop.dtype, step.dtype)
    dtype = common if dtype is None else dtype
    forbid(step == 0, ZeroDivisionError, "division by zero")
    if common.kind == "f":
        length = np.ceil((stop - start).astype(float) / step)
        forbid(~(length < 2.0**62), ValueError, "Maximum allowed size exceeded")
    else:
        length = -((start.astype(INDEX) - stop) // step)
    count = as_size(np.maximum(length, 0).astype(INDEX))
    require_memory(Type(INDEX, (count,)))
    first, second = start.astype(dtype), (start + step).astype(dtype)
    return first + arange(python_size(count)).astype(dtype) * (second - first)


def _scalar_type(kind: Any) -> Callable[[Any], Any]:
    return lambda x: as_array(x).astype(supported_dtype(kind))[()]


def _of_the_shape(function: Any) -> Callable[..., Any]:
    return lambda arr, *args, **kwargs: function(
        np.broadcast_to(0, [*map(int, arr.shape)]), *args, **kwargs
    )


# The overload of each of these where an argument is a tracer, be it a constant.
CONSTRUCTORS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((np.zeros, np.empty), _filled(0)),
    **dict.fromkeys((np.asarray, np.asanyarray), asarray),
    **{dtype.type: _scalar_type(dtype) for dtype in DTYPE_NAMES},
    **{
        f: _of_the_shape(f)
        for f in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from)
    },
    np.ones: _filled(1),
    np.full: full,
    np.array: array,
    np.ascontiguousarray: ascontiguousarray,
    np.asfortranarray: lambda a, dtype=None: ascontiguousarray(as_array(a).T, dtype).T,
    np.eye: eye,
    np.identity: lambda n, dtype=None: eye(n, dtype=np.dtype(dtype)),
    np.tri: lambda N, M=None, k=0, dtype=float: np.tril(
        full((N, N if M is None else M), 1, dtype), k
    ),
    np.arange: arange_,
}


def _of_values(function: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.pop("device", None) not in (None, "cpu") or kwargs.pop("like", None) is not None:
        raise ValueError(located("only arrays on the CPU can be made here"))
    keeps_class = kwargs.pop("subok", function is np.asanyarray)
    result = own(*map(unlabelled, args), **kwargs)
    if keeps_class and args and type(given := args[0]) is Subclassed:
        return given if result is unlabelled(given) else viewed(result, given.__class__, given)
    if (trace := current_trace()) and trace.choices.follows_layouts:
        layouts.follow(function, args, kwargs, result)
    return result


for _function, _own in CONSTRUCTORS.items():
    overload(_function, when=When.TRACER)(functools.partial(_of_values, _function, _own))
