"""Calls that NumPy itself makes: on constants, and of functions that have no overload."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import DeviceError, located
from nbtrace.core.primitive import CPU, device_of, innermost, is_concrete
from nbtrace.core.staging import folding
from nbtrace.frontend.calls.refusals import refusal_of
from nbtrace.frontend.tracers.arrays import IN_PLACE
from nbtrace.frontend.tracers.constants import (
    adopted_unless_shared,
    is_constant_array,
    mapped,
    noted,
)
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.dispatch import tensor_device
from nbtrace.frontend.tracers.registry import full_name
from nbtrace.frontend.tracers.tracer import Form, Tracer, in_form
from nbtrace.frontend.tracers.values import lift, wrap
from nbtrace.ir.types import DTYPE_NAMES

# These write, or give a view only for some layouts, which a constant's value need not have.
_NEED_THE_CELL = (
    *(operator.setitem, np.copyto, np.put, np.putmask, np.put_along_axis),
    *(np.fill_diagonal, np.reshape, np.ravel, np.ndarray.view, *IN_PLACE),
)


def on_constants(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], traced: Callable[[], Any]
) -> Any:
    """A call that writes or gives a view goes to `traced`, which does that to the tracers."""
    given: list[np.ndarray] = []

    def read_only(x: Any) -> Any:
        if type(x) is np.ndarray or is_constant_array(x):
            given.append(x := _read_only(x))
        return x

    shared: list[bool] = []
    if function not in _NEED_THE_CELL and "out" not in kwargs and function.__name__ != "at":
        with suppress(_Writes):
            result = _without_writing(function, *mapped(read_only, (args, kwargs)))
            mapped(lambda x: shared.append(type(x) is np.ndarray and not x.flags.writeable), result)
            if not any(shared):
                return adopted_unless_shared(result, given)
    with folding():
        return mapped(noted, traced())


class _Writes(Exception):
    pass


def _without_writing(function: Any, args: Any, kwargs: Any) -> Any:
    """Call it on read-only arrays. If only those make it fail, it writes."""
    try:
        return function(*args, **kwargs)
    except ValueError:
        args, kwargs = mapped(lambda x: x.copy() if type(x) is np.ndarray else x, (args, kwargs))
    function(*args, **kwargs)
    raise _Writes


def without_overload(function: Any, args: Any, kwargs: Any, cause: str, way_out: str) -> Any:
    """That works where the values are known and no gradient is lost."""
    tracers = [leaf for leaf in pytree.flatten((args, kwargs))[0] if isinstance(leaf, Tracer)]
    if not all(is_concrete(innermost(tracer.value)) for tracer in tracers):
        if trace := current_trace():
            trace.inputs.freeze([tracer.value for tracer in tracers])
        raise refusal_of(function, cause, way_out)
    if any(device_of(tracer.value) != CPU for tracer in tracers):
        way_out = 'Move its operands with `.to("cpu")`, or write it with the supported functions.'
        raise DeviceError(
            located(f"{full_name(function)} {cause} So it cannot run on the GPU.\n{way_out}")
        )
    carries_gradient = any(tracer.carries_gradient for tracer in tracers)
    way_out += " If no gradient should flow here, use nt.stop_gradient." * carries_gradient
    if "out" in kwargs and (
        carries_gradient or any(map(_is_tracer, pytree.flatten(kwargs["out"])[0]))
    ):
        raise refusal_of(function, cause, way_out)
    args, kwargs = pytree.tree_map(_read_only, (args, dict(kwargs)))
    try:
        result = _without_writing(function, args, kwargs)
    except _Writes:
        raise refusal_of(function, cause, way_out) from None
    if carries_gradient and not all(map(_is_discrete, pytree.flatten(result)[0])):
        raise refusal_of(function, cause, way_out)
    return (
        result
        if "out" in kwargs or not tensor_device.get()
        else pytree.tree_map(_as_tensor, result)
    )


def _is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, Tracer)


def _read_only(leaf: Any) -> Any:
    if not isinstance(leaf, Tracer):
        return leaf
    view = innermost(leaf.value).view()
    view.flags.writeable = False
    return view if leaf.form is Form.TENSOR else in_form(view, leaf.form)


def _is_discrete(leaf: Any) -> bool:
    """None is not: a function that returns nothing has put its result somewhere else."""
    return (
        isinstance(leaf, np.ndarray | np.generic | int | str)
        and np.asarray(leaf).dtype.kind in "biuU"
    )


def _as_tensor(leaf: Any) -> Any:
    is_array = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype in DTYPE_NAMES
    return wrap(lift(leaf), Form.TENSOR) if is_array else leaf
