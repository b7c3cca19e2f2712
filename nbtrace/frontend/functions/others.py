"""Functions with no traced version work where values are known and no gradient is lost."""

from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import DeviceError, located, unsupported
from nbtrace.core.primitive import CPU, device_of, innermost, is_concrete
from nbtrace.frontend.context import current_trace
from nbtrace.frontend.conversion import in_form, lift, wrap
from nbtrace.frontend.dispatch import implements, tensor_device, unimplemented
from nbtrace.frontend.tracer import Form, Tracer
from nbtrace.ir.types import DTYPE_NAMES


@implements(unimplemented)
def _call_plainly(function: Any, args: Any, kwargs: Any, cause: str, way_out: str) -> Any:
    tracers = [leaf for leaf in pytree.flatten((args, kwargs))[0] if isinstance(leaf, Tracer)]
    if not all(is_concrete(innermost(tracer.value)) for tracer in tracers):
        if trace := current_trace():
            trace.freeze([tracer.value for tracer in tracers])
        raise unsupported(cause, way_out)
    if any(device_of(tracer.value) != CPU for tracer in tracers):
        way_out = 'Move its operands with `.to("cpu")`, or write it with the supported functions.'
        raise DeviceError(located(f"{cause} So it cannot run on the GPU.\n{way_out}"))
    carries_gradient = any(tracer.carries_gradient for tracer in tracers)
    way_out += " If no gradient should flow here, use nt.stop_gradient." * carries_gradient
    if "out" in kwargs and (
        carries_gradient or any(map(_is_tracer, pytree.flatten(kwargs["out"])[0]))
    ):
        raise unsupported(cause, way_out)
    args, kwargs = pytree.tree_map(_read_only, (args, dict(kwargs)))
    try:
        result = function(*args, **kwargs)
    except ValueError as error:
        if "read-only" in str(error):
            raise unsupported(cause, way_out) from None
        raise
    if carries_gradient and not all(map(_is_discrete, pytree.flatten(result)[0])):
        raise unsupported(cause, way_out)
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
