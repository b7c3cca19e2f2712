"""`Tensor`: an array that a `GradManager` can follow."""

from __future__ import annotations

import sys
import types
from collections import deque
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, cast

import numpy as np

from nbtrace.backends.cpu.results import owns_its_memory
from nbtrace.core.errors import DeviceError, leaked_tracer, located, unsupported
from nbtrace.core.primitive import (
    CPU,
    DEVICES,
    Array,
    device_of,
    innermost,
    is_concrete,
    is_staging,
    on_host,
    shape_of,
)
from nbtrace.frontend.guards.objects import slot_names
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import Attribute, Stateful, current_trace, eagerly
from nbtrace.frontend.tracers.numbers import PYTHON_TYPES, Number
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.ops.elementwise import as_dtype, stop_gradient
from nbtrace.ops.shapes import reshaped
from nbtrace.runtime import exchange
from nbtrace.runtime.device_arrays import DeviceArray
from nbtrace.runtime.devices import gpu
from nbtrace.runtime.transfers import moved
from nbtrace.runtime.writes import dense_copy


def placed(value: Array, device: str) -> Array:
    """The value of a tensor that is to be on a device."""
    if device not in DEVICES:
        raise DeviceError(located(f"there is no device {device!r}: use one of {DEVICES}."))
    if (trace := current_trace()) and is_staging():
        if trace.device not in (None, device):
            cause = f"a compiled function runs on one device, here {trace.device!r}."
            raise unsupported(cause, f"Make tensors on {device!r}, or move them, outside it.")
        trace.device = device
    return moved(value, device)


class Tensor(ArrayTracer, Stateful):
    """An array with the ndarray's operators, methods, indexing and assignment. See `tensor`.

    Attributes:
        grad: The gradient that `GradManager.backward` has accumulated, or None.
        name: For the user's own purposes.
    """

    __module__ = "nbtrace"
    form, is_tensor, is_contiguous = Form.TENSOR, True, True
    grad, name = Attribute(), Attribute()
    _stored_grad = _stored_name = None
    recordings: tuple[Any, ...] = ()  # those that it is attached to
    # While tracing, for a gradient that some paths do not give: the bool that is false where the
    # plain function has None in this tensor's place. There it holds zeros.
    presence: Array | None = None

    def __init__(self, value: Array, is_scalar: bool = False) -> None:
        Tracer.__init__(self, value)
        self._is_scalar = is_scalar and not shape_of(value)
        Stateful.__init__(self)

    @property
    def is_scalar(self) -> bool:
        """Where NumPy would give a scalar, `+=` makes a new one, and other names keep the old."""
        return self._is_scalar

    @property
    def cell(self) -> Tensor:
        """A trace works on a tracer, so that a trace that is abandoned has changed nothing."""
        trace = self._outside_to()
        return self if trace is None else trace.inputs.tracer_of(self)

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda"."""
        cell, trace = self.cell, current_trace()  # with that, a trace has met this tensor
        return (trace.device or CPU) if trace else device_of(cell._value)

    def _check_alive(self) -> None:
        if self.interpreter.stage and not self.interpreter.stage.is_active:
            raise leaked_tracer()

    def _like(self, value: Array) -> Tensor:
        return Tensor(value, is_scalar=True)

    def _was_written(self) -> None:
        for recording in self.recordings:
            recording.follow_again(self)

    def numpy(self) -> np.ndarray:
        """A copy as an ndarray, which carries no gradient."""
        if is_staging() or not is_concrete(innermost(self.value)):
            return cast(np.ndarray, ArrayTracer(stop_gradient(self.value)))
        return np.array(on_host(self.value), order="C")

    def item(self, *index: int) -> Any:
        """An element as a Python number, which carries no gradient."""
        if is_staging() and not index and self.type.size == 1:
            dtype = np.dtype(PYTHON_TYPES[self.dtype.kind.replace("u", "i")])
            return Number(as_dtype(reshaped(stop_gradient(self.value), ()), dtype))
        return self.concrete("item()", "Keep it as a Tensor.").item(*index)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def detach(self) -> Tensor:
        """A copy through which no gradient flows."""
        return Tensor(stop_gradient(self.value))

    def to(self, device: str) -> Tensor:
        """This tensor if it is on that device, or else a copy there, which gradients pass."""
        return self if device == self.device else Tensor(placed(self.value, device))

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a copy: a consumer's write would otherwise reach values that a tape has saved."""
        if self.device == CPU or options.get("dl_device") == _HOST:
            return np.array(self, order="C").__dlpack__(**options)
        if options.get("copy") is False:
            raise BufferError("a tensor on the GPU is exported only as a copy")
        return exchange.capsule(self.exported(), options.get("stream"))

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST if self.device == CPU else (exchange.DLPACK_CUDA, gpu().ordinal)

    def __dir__(self) -> list[str]:
        """Its other attributes are internal."""
        return sorted({*dir(np.ndarray), "detach", "grad", "name", "numpy", "to"})

    def __hash__(self) -> int:
        return id(self)

    def _known(self) -> Any:
        return None if self._born_in or current_trace() else on_host(self.value)

    def __repr__(self) -> str:
        if not isinstance(known := self._known(), np.ndarray):
            return self._placeholder("Tensor")
        elements = np.array2string(known, separator=", ", prefix="Tensor(")
        device = f", device={self.device!r}" * (self.device != CPU)
        return f"Tensor({elements}, dtype={self.dtype}{device})"

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        known = self._known()
        return format(known, spec) if spec and isinstance(known, np.ndarray) else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach()
        copy.name, copy.grad = self.name, deepcopy(self.grad, memo)
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_stored_name": self.name, "_stored_grad": self.grad}
        return _restored, (self.numpy(), self.device), state


_HOST = np.empty(0).__dlpack_device__()


def _restored(array: np.ndarray, device: str) -> Tensor:
    """Pickles name this function."""
    return Tensor(placed(array, device))


def parameters(obj: Any) -> list[Tensor]:
    """The floating tensors in an object's attributes and containers, each once, depth first."""
    if (trace := current_trace()) and trace.inputs.is_itself(obj):
        owner = trace.inputs.source_of(obj)
        with eagerly():  # each call finds them anew
            source = trace.recorder.call(f"parameters({owner.label})", parameters, owner)
        return list(trace.inputs.wrap(source))
    found, seen, stack = [], set(), [obj]
    while stack:
        thing = stack.pop()
        if (
            trace
            and thing is not obj
            and trace.inputs.is_itself(thing)
            and not isinstance(thing, (Tensor, *_NEVER_ENTERED))
        ):
            stack += parameters(thing)[::-1]
            continue
        if id(thing) in seen or isinstance(thing, _NEVER_ENTERED):
            continue
        seen.add(id(thing))
        if isinstance(thing, Tensor):
            found += [thing] * thing.type.is_inexact
        elif isinstance(thing, Mapping | list | tuple | deque):
            stack += list(thing.values() if isinstance(thing, Mapping) else thing)[::-1]
        elif "__wrapped__" in getattr(thing, "__dict__", ()):  # a traced model
            stack.append(thing.__wrapped__)
        elif not isinstance(thing, Stateful):  # an optimiser's tensors are no parameters
            slots = [getattr(thing, name, None) for name in slot_names(type(thing))]
            stack += [*getattr(thing, "__dict__", {}).values(), *slots][::-1]
    return found


_NEVER_ENTERED = (type, types.ModuleType, types.FunctionType, types.MethodType, np.ndarray)


def private_value(tensor: Tensor, held: int) -> np.ndarray:
    """Its value if nothing else has that, but for the caller's `held` references; or a copy.

    A tape, a view or another tensor may share a value, since values otherwise never change.
    """
    is_alone = not tensor.viewing and _references(tensor) == _ALONE + held
    value: Any = tensor.value
    is_usable = is_alone and owns_its_memory(value) and value.flags.carray
    return value if is_usable else dense_copy(value)


def resident_value(thing: Any) -> Any:
    """A tensor's value if that is on the GPU, and nothing follows or views it. Otherwise None."""
    if type(thing) is not Tensor or type(value := thing._value) is not DeviceArray:
        return None
    return None if thing.viewing or thing._is_in_doubt or thing.interpreter.stage else value


def _references(holder: Any) -> int:
    return sys.getrefcount(holder._value)


# Which references are counted differs between versions of Python, so this is measured.
_ALONE = _references(types.SimpleNamespace(_value=np.empty(1)))


def optional_tensor(value: Array, presence: Array | None) -> Tensor:
    tensor = Tensor(value)
    tensor.presence = presence
    return tensor


def presence_of(thing: Any) -> Array | None:
    return thing.presence if issubclass(type(thing), Tensor) else None
