"""NumPy's functions and operators on tracers go to the plug-in of their operands' library."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from nbtrace.core.errors import DeviceError, located
from nbtrace.core.primitive import CPU, CUDA, is_staging
from nbtrace.frontend.guards.objects import MISSING
from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.tracers.plain_ops import expanded
from nbtrace.frontend.tracers.registry import registered
from nbtrace.runtime.exchange import is_foreign


class Plugin:
    """How a library's array types are traced. To `pytree`, each is a container of plain arrays."""

    def owns(self, x: Any) -> bool:
        """Whether this is of one of its types, or is the tracer of one."""
        raise NotImplementedError

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """One of NumPy's functions, or an operator, with such an operand."""
        raise NotImplementedError

    def values(self, x: Any) -> Any:
        """What `np.asarray` gives."""
        return x

    def wrap_input(self, source: Source) -> Any:
        """The tracer of an outside one, or None if it is taken apart as any container is."""

    def inherited(self, x: Any, name: str, bases: Sequence[type]) -> Any:
        """What `super()` finds among these classes for a tracer, or MISSING to ask Python."""
        return MISSING

    def operand(self, x: Any) -> Any:
        """What converted code applies an operator or a subscript to, in the place of `x`."""
        return x


# The last is NumPy's own, which takes whatever the others leave.
PLUGINS: list[Plugin] = []

_NOT_OF_LIBRARIES = frozenset({np.ndarray, int, float, bool, str, slice, type(None), list, tuple})


def plugin_of(x: Any) -> Plugin | None:
    if type(x) in _NOT_OF_LIBRARIES:
        return None
    return next((plugin for plugin in PLUGINS[:-1] if plugin.owns(x)), None)


def _plugin_among(things: Iterable[Any]) -> Plugin | None:
    for x in things:
        if type(x) in (list, tuple):
            if plugin := _plugin_among(x):
                return plugin
        elif not hasattr(type(x), "carries_gradient") and (plugin := plugin_of(x)):
            return plugin
    return None


class LibraryTracer:
    """The tracer of a plug-in's type. It is made of plain tracers, and is itself never constant.

    Attributes:
        numbers: If iterating over it gives Python numbers, the array of those.
    """

    is_settled = is_constant = False
    numbers: Any = None

    def freezable(self) -> list[Any]:
        """The values without which it would be the real thing, which any library can take."""
        return []

    def as_outside(self) -> None:
        """Say that it stands for an outside object, which a write to its parts may not reach."""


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
    if (result := expanded(function, args, kwargs)) is not None:
        return result
    if type(function) is np.ufunc and len(args) > function.nin:
        args, kwargs = args[: function.nin], {"out": tuple(args[function.nin :]), **kwargs}
    operands = [*args, *kwargs.values()]
    token = tensor_device.set(device_among(operands) or tensor_device.get())
    try:
        if (own := registered(function)) and (tensor_device.get() or has_traced(operands)):
            return own(*args, **kwargs)
        return (_plugin_among(operands) or PLUGINS[-1]).call(function, args, kwargs)
    finally:
        tensor_device.reset(token)


def tracers_among(things: Iterable[Any]) -> Iterator[Any]:
    """In lists, tuples, dicts and slices too."""
    for thing in things:
        kind = type(thing)
        if hasattr(kind, "is_settled"):
            yield thing
        elif kind is slice:
            yield from tracers_among((thing.start, thing.stop, thing.step))
        elif issubclass(kind, list | tuple | dict):
            yield from tracers_among(dict.values(thing) if issubclass(kind, dict) else thing)


def has_traced(*things: Any) -> bool:
    """Whether there is a tracer among them that is no constant."""
    return not all(tracer.is_constant for tracer in tracers_among(things))
