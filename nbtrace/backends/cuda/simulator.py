"""numba's simulator as a device, for `NUMBA_ENABLE_CUDASIM=1`. Its memory is the host's."""

import ctypes
import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from nbtrace.backends.cuda import adapter
from nbtrace.backends.cuda.device import Device, Launch, Loaded, Step
from nbtrace.backends.cuda.machine import SIMULATED
from nbtrace.backends.cuda.printer import ARRAY, POINTER, Source
from nbtrace.backends.cuda.scalars import LIBDEVICE, MATH, REINTERPRETING, TYPES

# The simulator's scheduler spins while it holds the GIL, so each barrier waits for a switch.
_SWITCH_SECONDS = 2e-5

# A pointer has no length.
_UNBOUNDED_BYTES = 1 << 46


def _erf(x: np.floating[Any]) -> np.floating[Any]:
    return x.dtype.type(math.erf(x))


# Python's `math` raises where a GPU gives NaN or infinity, and knows nothing of float32.
_NAMES = {
    **TYPES,
    **{f"load_{n}": lambda x, at, n=n: tuple(x[at : at + n]) for n in (2, 4)},
    "store_vector": lambda x, at, values: operator.setitem(x, slice(at, at + len(values)), values),
    "inf": math.inf,
    "nan": math.nan,
    "math": SimpleNamespace(**{own: getattr(np, name, _erf) for name, own in MATH.items()}),
    "libdevice": SimpleNamespace(
        **{own: getattr(np, name) for name, both in LIBDEVICE.items() for own in both},
        **{own: operator.methodcaller("view", dtype) for dtype, own in REINTERPRETING.items()},
    ),
}


class Simulator(Device):
    machine = SIMULATED

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()  # it runs one kernel at a time

    def _reserve(self, size: int) -> int | None:
        try:
            block = np.empty(size, np.uint8)
        except MemoryError:
            return None
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def _release(self, address: int) -> None:
        del self._blocks[address]

    def upload(self, address: int, array: np.ndarray) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array: np.ndarray, address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def clear(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    def load(self, source: Source) -> Loaded:
        return Loaded((source, adapter.simulated(source, _NAMES)), source.threads, False)

    def run(self, steps: Sequence[Step]) -> None:
        with self._lock:
            interval = sys.getswitchinterval()
            sys.setswitchinterval(_SWITCH_SECONDS)
            try:
                for step in steps:
                    assert isinstance(step, Launch)
                    _simulate(step)
            finally:
                sys.setswitchinterval(interval)

    def capture(self, steps: Sequence[Step]) -> Callable[[], None]:
        frozen = [step._replace(words=step.words.copy()) for step in steps]
        return lambda: self.run(frozen)


def _simulate(step: Launch) -> None:
    source, launch = step.kernel.handle
    arguments = list(_arguments(source, iter(step.words.tolist())))

    def run(kernel: Callable[..., None]) -> None:
        with np.errstate(all="ignore"):
            kernel(*arguments)

    launch(step.blocks, run)


def _arguments(source: Source, words: Iterator[int]) -> Iterator[Any]:
    def array(address: int, size: int, dtype: np.dtype[Any]) -> np.ndarray:
        memory: Any = (ctypes.c_char * size).from_address(address)
        return np.frombuffer(memory, dtype)

    for kind, dtype in source.parameters:
        if kind == ARRAY:
            _, _, count, itemsize, address, _, _ = (next(words) for _ in range(7))
            yield array(address, count * itemsize, dtype)
        else:
            yield array(next(words), _UNBOUNDED_BYTES, dtype) if kind == POINTER else next(words)
