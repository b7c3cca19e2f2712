"""Memory for large results, which comes back here when the last view of a result is gone.

The C library returns such blocks to the system, and touching fresh pages can take longer than the
kernel that fills them. A loop that drops its results therefore gets the same memory again.
"""

import contextlib
import ctypes
import functools
import math
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.ir.types import DType
from nbtrace.passes.buffer_planning import ALIGNMENT

# Below this the C library keeps its pages too, and NumPy's own allocation is quicker.
LEAST_BYTES = 128 * 1024

# Of the memory that nobody uses, the oldest is let go beyond these.
MOST_IDLE_BYTES = 512 * 1024 * 1024
MOST_IDLE_BLOCKS = 256

# Sizes that keep changing must not pile up: beyond this, a new block displaces as much idle memory.
UNCONTESTED_BYTES = 32 * 1024 * 1024


class _Block:
    __slots__ = ("address", "memory", "size")

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, np.empty(size + ALIGNMENT, np.uint8)
        self.address = -(-self.memory.ctypes.data // ALIGNMENT) * ALIGNMENT


# A lease can end on any thread and inside any allocation, so there is no lock: each change is one
# atomic operation of the deque.
_idle: deque[_Block] = deque(maxlen=MOST_IDLE_BLOCKS)


class _Lease:
    """It hangs on the buffer that is a result's `base`, and so ends when that does."""

    __slots__ = ("_block",)

    def __init__(self, block: _Block) -> None:
        self._block = block

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            _idle.append(self._block)
            keep_at_most(MOST_IDLE_BYTES)

    def __reduce__(self) -> Any:
        raise TypeError("a copy of a lease would give its memory back twice")


def _idle_bytes() -> int:
    return sum([block.size for block in _idle.copy()])


def keep_at_most(size: int) -> None:
    if (excess := _idle_bytes() - size) > 0:
        with contextlib.suppress(IndexError):
            while excess > 0:
                excess -= _idle.popleft().size


def _take(size: int) -> _Block:
    """The latest idle block of this size, which is the likeliest to be in a cache."""
    for block in reversed(_idle.copy()):
        if block.size == size:
            try:
                _idle.remove(block)
            except ValueError:  # another thread was quicker
                continue
            return block
    keep_at_most(max(_idle_bytes() - size, UNCONTESTED_BYTES))
    return _Block(size)


def owns_its_memory(array: np.ndarray) -> bool:
    """Then every view of that memory holds a reference to this array."""
    return array.base is None or type(getattr(array.base, "lease", None)) is _Lease


def allocator(shape: tuple[int, ...], dtype: DType) -> Callable[[], np.ndarray]:
    """A function that gives a new array each time, with anything in it."""
    size = math.prod(shape) * dtype.itemsize
    if size < LEAST_BYTES:
        return functools.partial(np.empty, shape, dtype)
    buffer_type: Any = ctypes.c_char * size

    def allocate() -> np.ndarray:
        block = _take(size)
        buffer = buffer_type.from_address(block.address)
        buffer.lease = _Lease(block)
        return np.ndarray(shape, dtype, buffer)

    return allocate
