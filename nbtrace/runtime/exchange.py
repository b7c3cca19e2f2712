"""Arrays of other libraries on the GPU, by `__cuda_array_interface__` and DLPack."""

import ctypes
import sys
import weakref
from typing import Any

import numpy as np

from nbtrace.backends.cuda.device import Device
from nbtrace.backends.cuda.pool import Memory
from nbtrace.backends.cuda.vectors import VECTOR_BYTES
from nbtrace.core.errors import unsupported
from nbtrace.core.packages import package_of
from nbtrace.core.primitive import EVALUATE, interpreting
from nbtrace.ir.types import DTYPE_NAMES, INDEX, Type
from nbtrace.ops.elementwise import add
from nbtrace.ops.indexing import gather
from nbtrace.ops.reductions import broadcast_to
from nbtrace.runtime.device_arrays import DeviceArray, to_device
from nbtrace.runtime.devices import gpu

_INTERFACE = "__cuda_array_interface__"

DLPACK_CUDA = 2


def is_foreign(thing: Any) -> bool:
    """Whether it is another library's array on a GPU. Only PyTorch's class serves the CPU too."""
    kind = type(thing)
    declares = hasattr(kind, _INTERFACE) or _INTERFACE in getattr(thing, "__dict__", ())
    is_own = package_of(kind.__module__) == "nbtrace"
    return declares and not is_own and not isinstance(thing, type) and hasattr(thing, _INTERFACE)


def foreign_type(thing: Any) -> Type:
    interface = getattr(thing, _INTERFACE)
    dtype = np.dtype(interface["typestr"])
    if dtype not in DTYPE_NAMES or interface.get("mask") is not None:
        raise unsupported(
            f"an array of dtype {dtype} on the GPU cannot be traced, nor can one with a mask.",
            "Convert it to single or double precision first.",
        )
    return Type(dtype, tuple(map(int, interface["shape"])))


def _stream(thing: Any, interface: dict[str, Any]) -> int | None:
    """PyTorch's interface does not say which stream it is working on."""
    torch = sys.modules.get("torch")
    if torch and isinstance(thing, torch.Tensor):
        return torch.cuda.current_stream().cuda_stream
    return interface.get("stream")


def borrowed(thing: Any) -> DeviceArray:
    """A foreign array as a value, for as long as its owner leaves it alone.

    It is copied only if it is not in row-major order, or not aligned for a load of vectors.
    """
    interface, type = getattr(thing, _INTERFACE), foreign_type(thing)
    shape: Any = type.shape
    if 0 in shape:
        return to_device(np.empty(shape, type.dtype))
    itemsize, dense = type.dtype.itemsize, np.cumprod([1, *shape[:0:-1]])[::-1][: len(shape)]
    strides = np.array(interface.get("strides") or dense * itemsize, INDEX)
    strides[np.array(shape, INDEX) == 1] = 0
    address = interface["data"][0]
    if address % itemsize or np.any(strides % itemsize):
        raise unsupported("this array's elements are not aligned.", "Pass a copy of it.")
    steps = strides // itemsize
    reaches = steps * (np.array(shape, INDEX) - 1)
    first = int(reaches[reaches < 0].sum())
    memory = Memory(address + first * itemsize, thing, _stream(thing, interface))
    with gpu() as device:
        device.borrow(memory)
    is_dense = all(size == 1 or a == b for size, a, b in zip(shape, steps, dense, strict=True))
    if is_dense and address % VECTOR_BYTES == 0:
        return DeviceArray(type, memory)
    with interpreting(EVALUATE):
        index = to_device(np.broadcast_to(np.int64(-first), shape))
        for positions, step in zip(np.indices(shape, sparse=True), steps, strict=True):
            index = add(index, broadcast_to(positions * step, shape))
        return gather(DeviceArray(type.with_shape((int(abs(reaches).sum()) + 1,)), memory), index)


def interface_of(array: DeviceArray) -> dict[str, Any]:
    """It is read-only: other tensors, and a tape, may share the memory."""
    return {
        "version": 3,
        "shape": array.type.shape,
        "typestr": array.type.dtype.str,
        "data": (array.memory.address if array.type.size else 0, True),
        "strides": None,
        "stream": gpu().stream,
    }


class _AsIfOnHost:
    """Lets NumPy describe memory on the device, and keep it alive. NumPy never reads it."""

    def __init__(self, array: DeviceArray, device: Device) -> None:
        self.__array_interface__ = interface_of(array) | {"data": (array.memory.address, False)}
        weakref.finalize(self, device.take_back, array.memory)


def capsule(array: DeviceArray, stream: int | None) -> Any:
    """A DLPack capsule of a copy, which is ready for work on the consumer's stream."""
    size = int(np.prod(array.shape)) * array.dtype.itemsize
    with gpu() as device:
        copy = DeviceArray(array.type, device.allocate(size))
        if size:
            device.copy(copy.memory.address, array.memory.address, size)
        device.give_back(Memory(copy.memory.address, stream=None if stream == -1 else stream))
    exported = np.asarray(_AsIfOnHost(copy, device)).__dlpack__()
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(exported, b"dltensor")
    # In a DLTensor, the device's type and number follow the data pointer.
    (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = [DLPACK_CUDA, device.ordinal]
    return exported
