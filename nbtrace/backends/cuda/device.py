"""What the runtime needs of a device, and the pool from which it takes the device's memory.

All work goes to one stream. So memory may be handed out again as soon as nothing in Python refers
to it: whatever still uses it was queued earlier.
"""

import gc
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.cuda.printer import Source
from nbtrace.core.errors import located
from nbtrace.ir import Node

# Blocks come in this many sizes between two powers of two, so that similar requests share them.
SIZES_PER_DOUBLING = 8
SMALLEST_BLOCK = 256


class Memory:
    """Memory of another library, which `owner` keeps alive and whose work is on `stream`."""

    def __init__(self, address: int, owner: Any = None, stream: int | None = None) -> None:
        self.address, self.owner, self.stream = address, owner, stream


class _Pooled(Memory):
    def __init__(self, address: int, idle: list[int]) -> None:
        super().__init__(address)
        self._idle = idle

    def __del__(self) -> None:
        self._idle.append(self.address)


class Loaded(NamedTuple):
    handle: Any
    threads: int
    is_from_disk: bool


class Launch(NamedTuple):
    """`words` are the kernel's arguments, and `pointers` is the address of their addresses."""

    node: Node
    kernel: Loaded
    blocks: int
    words: np.ndarray
    pointers: int


class Multiply(NamedTuple):
    """A strided, batched GEMM. `words` are the addresses of its three matrices."""

    node: Node
    dtype: np.dtype[Any]
    transposes: tuple[bool, ...]
    sizes: tuple[int, ...]  # m, n, k and the batch
    leading: tuple[int, ...]
    strides: tuple[int, ...]
    words: np.ndarray


class Transform(NamedTuple):
    """A batch of Fourier transforms. `words` are the addresses of the operand and the result."""

    node: Node
    dtype: np.dtype[Any]  # of each part
    lengths: tuple[int, ...]
    batch: int
    inverse: bool
    words: np.ndarray


Step = Launch | Multiply | Transform


class Device(ABC):
    """Its methods are called within `with device:`. They queue work, and copies may wait for it."""

    machine: Machine
    stream: int | None = None
    ordinal = 0

    def __init__(self) -> None:
        self._idle: dict[int, list[int]] = defaultdict(list)
        self._returned: list[Memory] = []

    def __enter__(self) -> "Device":
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def allocate(self, size: int) -> Memory:
        unit = max((1 << size.bit_length()) // (2 * SIZES_PER_DOUBLING), SMALLEST_BLOCK)
        rounded = -(-max(size, 1) // unit) * unit
        idle = self._idle[rounded]
        if not idle:
            self._reclaim()
        try:
            return _Pooled(idle.pop(), idle)
        except IndexError:
            address = self._reserve(rounded)
        if address is None:
            self.release_idle()
            address = self._reserve(rounded)
        if address is None:
            raise MemoryError(located(f"the GPU has no room for another {size:,} bytes."))
        return _Pooled(address, idle)

    def take_back(self, memory: Memory) -> None:
        """Keep memory that another library has dropped, until `_reclaim` finds it safe to reuse.

        The library may have queued reads of it, on a stream that may no longer exist.
        """
        self._returned.append(memory)

    def _reclaim(self) -> None:
        if self._returned:
            returned, self._returned = self._returned, []
            self._wait_for_all_streams()
            returned.clear()

    def _wait_for_all_streams(self) -> None:  # noqa: B027
        """Wait for the work of every library on this device."""

    def release_idle(self) -> None:
        gc.collect()
        self._reclaim()
        for idle in list(self._idle.values()):
            try:
                while True:  # another thread may be taking from it too
                    self._release(idle.pop())
            except IndexError:
                pass

    @abstractmethod
    def _reserve(self, size: int) -> int | None:
        """An address, or None if there is no room."""

    @abstractmethod
    def _release(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, array: np.ndarray) -> None:
        """The array is contiguous, and may be changed as soon as this returns."""

    @abstractmethod
    def download(self, array: np.ndarray, address: int) -> None: ...

    @abstractmethod
    def copy(self, destination: int, source: int, size: int) -> None: ...

    @abstractmethod
    def clear(self, address: int, size: int) -> None: ...

    @abstractmethod
    def load(self, source: Source) -> Loaded: ...

    @abstractmethod
    def run(self, steps: Sequence[Step]) -> None: ...

    @abstractmethod
    def capture(self, steps: Sequence[Step]) -> Callable[[], None]:
        """A function that runs the steps as one graph, with the arguments that they have now."""

    def borrow(self, memory: Memory) -> None:  # noqa: B027
        """Wait for the work that another library has queued on its memory."""

    def give_back(self, memory: Memory) -> None:  # noqa: B027
        """Make the library wait for what has been queued here since."""
