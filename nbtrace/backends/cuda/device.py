"""What the runtime needs of a device."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.cuda.pool import Memory, Pool, Pooled, block_size
from nbtrace.backends.cuda.printer import Source
from nbtrace.core.errors import located
from nbtrace.ir import Node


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
        self.pool = Pool(self._reserve, self._release)
        self._returned: list[Memory] = []

    def __enter__(self) -> "Device":
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def allocate(self, size: int) -> Memory:
        if memory := self.pool.reused(rounded := block_size(size)):
            return memory
        self._reclaim()
        if not (memory := self.pool.reused(rounded) or self.pool.new(rounded)):
            self.release_idle()
        if not (memory := memory or self.pool.new(rounded)):
            raise MemoryError(located(f"the GPU has no room for another {size:,} bytes."))
        return memory

    def allocator(self, sizes: Sequence[int]) -> Callable[[], list[Memory]]:
        """A function that allocates these sizes, and is quick where their blocks are idle."""
        requests = [(self.pool.idle[block_size(size)], size) for size in sizes]

        def allocate() -> list[Memory]:
            blocks: list[Memory] = []
            for idle, size in requests:
                try:
                    blocks.append(Pooled(idle.pop(), idle))
                except IndexError:
                    blocks.append(self.allocate(size))
            return blocks

        return allocate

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
        self.pool.release_idle()

    def wait(self) -> None:  # noqa: B027
        """Until the queued work is done."""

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
