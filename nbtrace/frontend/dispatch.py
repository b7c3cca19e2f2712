"""The table from NumPy's functions to their traced versions."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from nbtrace.core.errors import DeviceError, located
from nbtrace.core.primitive import CPU, CUDA, is_staging
from nbtrace.runtime.exchange import is_foreign

F = TypeVar("F", bound=Callable[..., Any])

# A traced version lists these to keep NumPy's positions, and takes only their default values.
_DEFAULT_ONLY = ("out", "order", "subok", "casting", "mode", "writeable", "device", "where")

_WAYS_OUT = {
    "out": "Use the result instead: write `a = a + b`, not `a += b` or `out=a`.",
    "where": "Use np.where to choose the elements instead.",
}

IMPLEMENTATIONS: dict[Any, tuple[Callable[..., Any], inspect.Signature]] = {}


def implements(*functions: Any) -> Callable[[F], F]:
    """Register a traced version. A function of an optional package is given by its full name."""

    def register(implementation: F) -> F:
        entry = implementation, inspect.signature(implementation)
        IMPLEMENTATIONS.update(dict.fromkeys(functions, entry))
        return implementation

    return register


def unimplemented(function: Any, args: Any, kwargs: Any, cause: str, way_out: str) -> Any:
    """The key in the table of what is done with a call that has no traced version."""


def full_name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"np.{owner.__name__}.{function.__name__}"
    name = getattr(owner, "__name__", "") if function.__name__ == "__get__" else function.__name__
    if hasattr(owner or function, "__objclass__"):
        return f"the attribute `{name}` of an array"
    if getattr(sys.modules.get("scipy.special"), name, None) is function:
        return f"scipy.special.{name}"
    module = getattr(function, "__module__", None) or ""
    return f"{module.replace('numpy', 'np', 1)}.{name}".lstrip(".")


# If the function that is running was given Tensors: their device, on which it returns Tensors.
tensor_device: ContextVar[str | None] = ContextVar("tensor_device", default=None)


def one_device(first: str | None, second: str | None) -> str | None:
    """The device of tensors that are used together. An ndarray has none, and goes where it must."""
    if first and second and first != second:
        cause = f"tensors on {first!r} and on {second!r} are used together."
        raise DeviceError(located(f"{cause}\nMove them to one device with `.to()`."))
    return first or second


def device_among(items: Iterable[Any], device: str | None = None) -> str | None:
    """The device of the tensors among some operands, if there are any."""
    for x in items:
        if type(x) in (list, tuple):
            device = device_among(x, device)
        elif hasattr(type(x), "is_tensor"):
            # A trace compares the devices of all its tensors, as it meets them.
            device = CPU if is_staging() else one_device(device, x.device)
        elif type(x) not in (np.ndarray, int, float, slice) and is_foreign(x):
            device = one_device(device, CUDA)
    return device


def dispatch(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    token = tensor_device.set(device_among([*args, *kwargs.values()]) or tensor_device.get())
    try:
        if refusal := _refusal(function, args, kwargs):
            return IMPLEMENTATIONS[unimplemented][0](function, args, kwargs, *refusal)
        return _entry(function)[0](*args, **kwargs)
    finally:
        tensor_device.reset(token)


def _entry(function: Any) -> Any:
    return IMPLEMENTATIONS.get(function) or IMPLEMENTATIONS.get(full_name(function))


def _refusal(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[str, str] | None:
    """The cause and the way out, if the call cannot be traced."""
    if (entry := _entry(function)) is None:
        way_out = "Write it with the supported functions, or compute it outside and pass it in."
        return f"{full_name(function)} cannot be traced.", way_out
    if isinstance(function, np.ufunc) and not kwargs:
        return None
    signature = entry[1]
    known = {name: value for name, value in kwargs.items() if name in signature.parameters}
    try:
        given = signature.bind(*args, **known).arguments
    except TypeError as error:
        cause = f"{full_name(function)} cannot be traced with these arguments: {error}."
        return cause, "Leave out the optional ones."
    for name, value in {**given, **kwargs}.items():
        if name not in given or (name in _DEFAULT_ONLY and _differs(value, signature, name)):
            way_out = _WAYS_OUT.get(name, "Leave it out, and write its effect separately.")
            return f"`{name}=` of {full_name(function)} cannot be traced.", way_out
    return None


def _differs(value: Any, signature: inspect.Signature, name: str) -> bool:
    default = signature.parameters[name].default
    return not (type(value) is type(default) and value == default)
