"""Define a NumPy function by other ones, and so give it derivatives, batching and back ends."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nbtrace.core import pytree
from nbtrace.core.errors import TraceError, located, unsupported
from nbtrace.core.primitive import Array
from nbtrace.frontend.overloads.numpy.table import implements
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.numbers import as_dim
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import as_array, lift, wrap
from nbtrace.ops.effects import check
from nbtrace.ops.sources import iota

# For a parameter that takes whatever `np.asarray` does, and gets it as an array. None stays None.
Arr = Annotated[Any, "array"]

Definition = Callable[..., Any]


class Itself(NamedTuple):
    """A definition's result, where NumPy gives its very argument back."""

    array: Any


def composite(*functions: Any, view: bool = False) -> Callable[[Definition], Definition]:
    """Unless the function gives a `view`, its results share memory with nothing.

    Like compiled code, it gives no floating-point warnings: many are of elements that do not count.
    """

    def register(definition: Definition) -> Definition:
        parameters = inspect.signature(definition).parameters.values()
        names = [parameter.name for parameter in parameters]
        arrays = {parameter.name for parameter in parameters if parameter.annotation is Arr}

        def given(name: str, value: Any) -> Any:
            return as_array(value) if name in arrays and value is not None else value

        @functools.wraps(definition)
        def traced(*args: Any, **kwargs: Any) -> Any:
            args = (*map(given, names, args), *args[len(names) :])
            with np.errstate(all="ignore"):
                result = definition(*args, **{k: given(k, v) for k, v in kwargs.items()})
            if type(result) is Itself:
                return result.array
            return result if view else pytree.tree_map(_fresh, result)

        return implements(*functions)(traced)

    return register


def _fresh(x: Any) -> Any:
    if not isinstance(x, ArrayTracer | np.ndarray | np.generic) or getattr(x, "is_lazy", False):
        return x
    is_scalar = x.is_scalar if isinstance(x, ArrayTracer) else isinstance(x, np.generic)
    return wrap(lift(x), Form.SCALAR if is_scalar else Form.ARRAY)


def array_of(value: Array) -> Any:
    """A tracer, even for a value that nothing follows."""
    return ArrayTracer(value)


def arange(count: Any) -> Any:
    """It leaves a symbolic size symbolic."""
    return array_of(iota(shape=(as_dim(count),)))


def along(x: Any, axis: int, part: Any) -> Any:
    return as_array(x)[(*[slice(None)] * (axis % x.ndim), part)]


def floats(x: Any) -> Any:
    """Real or complex."""
    return x if x.dtype.kind in "fc" else as_array(x.astype(float))


def doubles(x: Any) -> Any:
    """In double precision, real or complex."""
    return as_array(x.astype(np.promote_types(x.dtype, float)))


def squared_size(x: Any) -> Any:
    return np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)


def as_rows(a: Any, axis: Any) -> tuple[Any, tuple[int, ...]]:
    """With the given axes, or all, made into one last axis; and which they were."""
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    moved = np.moveaxis(a, axes, range(a.ndim - len(axes), a.ndim))
    kept, size = moved.shape[: a.ndim - len(axes)], 1
    for own in axes:
        size *= a.shape[own]
    return as_array(moved.reshape((*kept, size))), axes


def known(x: Any, what: str, way_out: str = "Pass it as Python numbers.") -> Any:
    """The value of an argument that decides a shape."""
    return pytree.tree_map(
        lambda y: y.concrete(what, way_out)[()] if isinstance(y, Tracer) else y, x
    )


def decided(condition: Any, way_out: str) -> bool:
    """The value of a condition that chooses a result's dtype. Later calls check it."""
    try:
        return bool(condition)
    except TraceError:
        raise unsupported("here the result's dtype would depend on values.", way_out) from None


def refuse_complex(what: str, way_out: str, *arrays: Any) -> None:
    if any(x is not None and x.dtype.kind == "c" for x in arrays):
        raise unsupported(f"{what} cannot be traced on complex numbers.", way_out)


def forbid(fault: Any, error: type[Exception], message: str) -> None:
    """Raise at each call in which any element is true."""
    if isinstance(fault, Tracer) and not fault.is_settled:
        check(lift(np.logical_not(fault)), error=error, message=message)
    elif np.any(fault):
        raise error(located(message))
