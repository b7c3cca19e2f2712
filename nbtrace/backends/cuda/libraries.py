"""cuBLAS and cuFFT, through NVIDIA's bindings. One thread at a time may call either."""

import collections
import functools
import importlib
import importlib.util
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.backends.cuda.device import Device, Multiply, Transform
from nbtrace.backends.cuda.pool import Memory
from nbtrace.core.errors import DeviceError, located

# What NVIDIA recommends for its latest GPUs. With its own, cuBLAS would allocate during a capture.
_BLAS_WORKSPACE_BYTES = 32 * 1024 * 1024

# So many of cuFFT's plans are kept, beside those that a CUDA graph needs. Each has a work area.
MOST_PLANS = 16


@functools.cache
def bindings(name: str) -> Any:
    """None unless they and the library are installed."""
    if importlib.util.find_spec("nvmath") is None:
        return None
    try:
        importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name)
        return importlib.import_module(f"nvmath.bindings.{name}")
    except (ImportError, RuntimeError):
        return None


def _reported(library: str, error: Exception) -> Exception:
    kind = MemoryError if "ALLOC_FAILED" in str(error) else DeviceError
    return kind(located(f"{library} reports {error}."))


class Blas:
    def __init__(self, device: Device) -> None:
        self._device = device

    @functools.cached_property
    def _state(self) -> tuple[int, Memory]:
        return bindings("cublas").create(), self._device.allocate(_BLAS_WORKSPACE_BYTES)

    def enqueue(self, step: Multiply, stream: int) -> None:
        cublas, letter = bindings("cublas"), "s" if step.dtype.itemsize == 4 else "d"
        gemm = getattr(cublas, f"{letter}gemm_strided_batched_64")
        factors = np.array([1, 0], step.dtype)
        one, zero = factors.ctypes.data, factors[1:].ctypes.data
        a, b, c = zip(step.words.tolist(), step.leading, step.strides, strict=True)
        try:
            handle, workspace = self._state
            cublas.set_stream(handle, stream)  # which resets the workspace
            cublas.set_workspace(handle, workspace.address, _BLAS_WORKSPACE_BYTES)
            gemm(handle, *step.transposes, *step.sizes[:3], one, *a, *b, zero, *c, step.sizes[3])
        except cublas.cuBLASError as error:
            raise _reported("cuBLAS", error) from None


class FftPlan:
    """Once nothing refers to it, its handle goes to `retire`: queued work may still need that."""

    def __init__(self, step: Transform, device: Device, retire: Callable[[int], None]) -> None:
        cufft, lengths, size = bindings("cufft"), [*step.lengths], math.prod(step.lengths)
        self.handle = cufft.create()
        weakref.finalize(self, retire, self.handle)
        cufft.set_auto_allocation(self.handle, False)
        kind = cufft.Type.C2C if step.dtype.itemsize == 4 else cufft.Type.Z2Z
        layout = lengths, 1, size
        work_bytes = cufft.make_plan_many64(
            self.handle, len(lengths), lengths, *layout, *layout, kind, step.batch
        )
        self._work = device.allocate(work_bytes)
        cufft.set_work_area(self.handle, self._work.address)


class Fft:
    """`wait` returns once all queued work is done."""

    def __init__(self, device: Device, wait: Callable[[], None]) -> None:
        self._device, self._wait = device, wait
        self._plans: weakref.WeakValueDictionary[Any, FftPlan] = weakref.WeakValueDictionary()
        self._recent: collections.deque[FftPlan] = collections.deque(maxlen=MOST_PLANS)
        self._retired: list[int] = []

    def plan(self, step: Transform) -> FftPlan:
        """No new one can be made during a capture."""
        if (plan := self._plans.get(key := (step.dtype, step.lengths, step.batch))) is None:
            self._destroy_retired()
            try:
                plan = self._plans[key] = FftPlan(step, self._device, self._retired.append)
            except bindings("cufft").cuFFTError as error:
                raise _reported("cuFFT", error) from None
            self._recent.append(plan)
        return plan

    def release_idle(self) -> None:
        self._recent.clear()
        self._destroy_retired()

    def _destroy_retired(self) -> None:
        while self._retired:
            self._wait()
            bindings("cufft").destroy(self._retired.pop())

    def enqueue(self, step: Transform, stream: int) -> None:
        cufft, plan = bindings("cufft"), self.plan(step)
        execute = cufft.exec_c2c if step.dtype.itemsize == 4 else cufft.exec_z2z
        try:
            cufft.set_stream(plan.handle, stream)
            execute(plan.handle, *step.words.tolist(), 1 if step.inverse else -1)
        except cufft.cuFFTError as error:
            raise _reported("cuFFT", error) from None
