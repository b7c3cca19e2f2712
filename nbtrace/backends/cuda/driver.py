"""A real GPU, through NVIDIA's bindings of the driver."""

import importlib
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.backends.cuda import adapter
from nbtrace.backends.cuda.device import Device, Launch, Loaded, Multiply, Step, Transform
from nbtrace.backends.cuda.libraries import Blas, Fft, bindings
from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.cuda.pool import Memory
from nbtrace.backends.cuda.printer import Source
from nbtrace.backends.cuda.uploads import Uploads
from nbtrace.core.errors import DeviceError, located

# The legacy default stream, as `__cuda_array_interface__` names it.
_LEGACY_STREAM = 1

_OLDEST_CAPABILITY = (7, 5)

# So many arrays of libraries that name no stream are kept alive for work that may still be queued.
_MOST_HELD = 8

_NO_DRIVER = "Install NVIDIA's driver, version 580 or later, or use the CPU."
_ADVICE = {
    "CUDA_ERROR_NO_DEVICE": "There is no GPU, or CUDA_VISIBLE_DEVICES hides it. Use the CPU.",
    "CUDA_ERROR_STUB_LIBRARY": f"There is no driver, only a stub of one. {_NO_DRIVER}",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": f"The driver is older than the toolkit. {_NO_DRIVER}",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA does not survive a fork: start processes with spawn.",
}


def installed_machine() -> Machine:
    return Machine(has_blas=bool(bindings("cublas")), has_fft=bool(bindings("cufft")))


def _checked(status: Any, *results: Any) -> Any:
    if status:
        message = located(f"CUDA reports {status.name}.\n{_ADVICE.get(status.name, '')}".strip())
        raise (MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError)(message)
    return results[0] if results else None


class Gpu(Device):
    """The GPU that is current when nbtrace first needs one, or else the first.

    Its stream is a blocking one, and so is ordered with the default stream, on which PyTorch, CuPy
    and numba work unless they are told otherwise.
    """

    def __init__(self) -> None:
        super().__init__()
        adapter.require_extra()
        self._cu = cu = importlib.import_module("cuda.bindings.driver")
        try:
            started = cu.cuInit(0)
        except RuntimeError:
            raise DeviceError(located(f"there is no CUDA driver.\n{_NO_DRIVER}")) from None
        _checked(*started)
        status, current = cu.cuCtxGetDevice()
        handle = _checked(*cu.cuDeviceGet(0)) if status else current
        self.ordinal, self.machine = int(handle), installed_machine()
        self._context = _checked(*cu.cuDevicePrimaryCtxRetain(handle))
        self._capability = tuple(
            _checked(*cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, name), handle))
            for part in ("MAJOR", "MINOR")
            for name in [f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"]
        )
        if self._capability < _OLDEST_CAPABILITY:
            cause = f"this GPU's compute capability is {self._capability}, and CUDA 13 needs 7.5."
            raise DeviceError(located(f"{cause}\nUse a later GPU, or the CPU."))
        flags = cu.CUstream_flags
        with self:
            self._stream = _checked(*cu.cuStreamCreate(flags.CU_STREAM_DEFAULT))
            # While a blocking stream is captured, no thread may use the default stream.
            self._capturing = _checked(*cu.cuStreamCreate(flags.CU_STREAM_NON_BLOCKING))
            self._event = _checked(*cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.stream = int(self._stream)
        self._lock = threading.RLock()  # for the event, uploads, libraries and captures
        self._blas, self._fft = Blas(self), Fft(self, self.wait)
        self._loaded: dict[Source, Loaded] = {}
        self._retired: list[Any] = []
        self._held: list[Memory] = []
        self._uploads = Uploads(cu, _checked, self._stream)

    def __enter__(self) -> Device:
        if (result := self._cu.cuCtxPushCurrent(self._context))[0]:
            _checked(*result)
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if exception[0] is MemoryError:  # a kernel, a graph or a library may have lacked room
                self.release_idle()
        finally:
            self._cu.cuCtxPopCurrent()

    def wait(self) -> None:
        held, self._held = self._held, []
        _checked(*self._cu.cuStreamSynchronize(self._stream))
        held.clear()

    def _wait_for_all_streams(self) -> None:
        with self._lock:  # this would spoil a capture that is under way
            _checked(*self._cu.cuCtxSynchronize())

    # Memory

    def _reserve(self, size: int) -> int | None:
        try:
            return int(_checked(*self._cu.cuMemAlloc(size)))
        except MemoryError:
            return None

    def release_idle(self) -> None:
        with self._lock:
            self._fft.release_idle()
            self.wait()
            self._uploads.release()
        super().release_idle()

    def _release(self, address: int) -> None:
        self.wait()
        _checked(*self._cu.cuMemFree(address))

    def upload(self, address: int, array: np.ndarray) -> None:
        with self._lock:
            self._uploads.send(address, array.ctypes.data, array.nbytes)

    def download(self, array: np.ndarray, address: int) -> None:
        _checked(
            *self._cu.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self._stream)
        )
        self.wait()

    def copy(self, destination: int, source: int, size: int) -> None:
        _checked(*self._cu.cuMemcpyDtoDAsync(destination, source, size, self._stream))

    def clear(self, address: int, size: int) -> None:
        _checked(*self._cu.cuMemsetD8Async(address, 0, size, self._stream))

    def borrow(self, memory: Memory) -> None:
        attribute = self._cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = self._cu.cuPointerGetAttribute(attribute, memory.address)
        if status or ordinal != self.ordinal:
            cause = f"this array is not in the memory of GPU {self.ordinal}, which nbtrace uses."
            raise DeviceError(located(f"{cause}\nMove it there, or set CUDA_VISIBLE_DEVICES."))
        self._order(memory.stream, self.stream)

    def give_back(self, memory: Memory) -> None:
        self._order(self.stream, memory.stream)
        if memory.stream is None and memory.owner is not None:
            self._held.append(memory)
            if len(self._held) > _MOST_HELD:
                self.wait()

    def _order(self, first: int | None, then: int | None) -> None:
        if first != then and {first, then}.isdisjoint((None, 0, _LEGACY_STREAM)):
            with self._lock:
                _checked(*self._cu.cuEventRecord(self._event, first))
                _checked(*self._cu.cuStreamWaitEvent(then, self._event, 0))

    # Kernels

    def load(self, source: Source) -> Loaded:
        if source not in self._loaded:
            text, is_from_disk = adapter.to_ptx(source, self._capability)
            (name,) = re.findall(r"\.entry\s+([\w$]+)", text)
            module = _checked(*self._cu.cuModuleLoadData(text.encode() + b"\0"))
            function = _checked(*self._cu.cuModuleGetFunction(module, name.encode()))
            self._loaded[source] = Loaded(function, source.threads, is_from_disk)
        return self._loaded[source]

    def run(self, steps: Sequence[Step], stream: Any = None) -> None:
        launch, stream = self._cu.cuLaunchKernel, stream or self._stream
        for step in steps:
            if isinstance(step, Launch):
                _, (function, threads, _), blocks, _, pointers = step
                result = launch(function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, 0)
                if result[0]:
                    _checked(*result)
                continue
            with self._lock:
                if isinstance(step, Multiply):
                    self._blas.enqueue(step, int(stream))
                else:
                    self._fft.enqueue(step, int(stream))

    def capture(self, steps: Sequence[Step]) -> Callable[[], None]:
        cu = self._cu
        with self._lock:
            plans = [self._fft.plan(step) for step in steps if isinstance(step, Transform)]
            while self._retired:
                _checked(*cu.cuGraphExecDestroy(self._retired.pop()))
            # The relaxed mode lets a library's destructor free memory meanwhile.
            mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            _checked(*cu.cuStreamBeginCapture(self._capturing, mode))
            try:
                self.run(steps, self._capturing)
            finally:
                ended = cu.cuStreamEndCapture(self._capturing)
        graph = _checked(*ended)
        try:
            executable = _checked(*cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)

        def replay() -> None:
            _checked(*cu.cuGraphLaunch(executable, self._stream))

        weakref.finalize(replay, self._retired.append, executable)
        weakref.finalize(replay, plans.clear)  # until then the graph needs them
        return replay
