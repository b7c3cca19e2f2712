"""The device's memory, which is kept for reuse since the driver takes long to give and to free it.

All work goes to one stream. So a block may be handed out again as soon as nothing in Python refers
to it: whatever still uses it was queued earlier.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

# Blocks come in this many sizes between two powers of two, so that similar requests share them.
SIZES_PER_DOUBLING = 8
SMALLEST_BLOCK = 256

# The pool holds at most so many times the most that was in use at once. A request takes an idle
# block of up to that many times its size, so a cycle of sizes settles within the bound.
SLACK = 2

# Below this it is not worth a wait to free anything.
FEW_BYTES = 1 << 22


class Memory:
    """Memory of another library, which `owner` keeps alive and whose work is on `stream`."""

    owner: Any = None
    stream: int | None = None

    def __init__(self, address: int, owner: Any = None, stream: int | None = None) -> None:
        self.address, self.owner, self.stream = address, owner, stream


class Pooled(Memory):
    def __init__(self, address: int, idle: list[int]) -> None:
        self.address, self._idle = address, idle

    def __del__(self) -> None:
        self._idle.append(self.address)


def block_size(size: int) -> int:
    unit = max((1 << size.bit_length()) // (2 * SIZES_PER_DOUBLING), SMALLEST_BLOCK)
    return -(-max(size, 1) // unit) * unit


class Pool:
    """`reserve` gives an address, or None if there is no room.

    Attributes:
        idle: The addresses of the blocks of each size. Any thread may pop one, without a lock.
    """

    def __init__(self, reserve: Callable[[int], int | None], free: Callable[[int], None]) -> None:
        self._reserve, self._free = reserve, free
        self.idle: dict[int, list[int]] = defaultdict(list)
        self._held = self._peak = 0
        self._sizes: dict[int, int] = {}  # of all blocks, by address, from the oldest on
        self._lock = threading.RLock()

    def reused(self, size: int) -> Memory | None:
        most = SLACK * size
        while size <= most:
            if idle := self.idle.get(size):
                with contextlib.suppress(IndexError):
                    return Pooled(idle.pop(), idle)
            size = block_size(size + 1)
        return None

    def new(self, size: int) -> Memory | None:
        with self._lock:
            in_use = self._held - sum(own * len(x) for own, x in self.idle.copy().items())
            self._peak = max(self._peak, in_use + size)
            self._shrink(max(SLACK * self._peak, FEW_BYTES) - size)
            if (address := self._reserve(size)) is None:
                return None
            self._held += size
            self._sizes[address] = size
            return Pooled(address, self.idle[size])

    def release_idle(self) -> None:
        with self._lock:
            self._shrink(0)
            self._peak = self._held

    def _shrink(self, most: int) -> None:
        """The oldest go first, so blocks that are no longer wanted cannot crowd out new ones."""
        for address, size in [*self._sizes.items()] if self._held > most else ():
            if self._held > most and address in self.idle[size]:
                with contextlib.suppress(ValueError):  # another thread has just taken it
                    self.idle[size].remove(address)
                    self._held -= self._sizes.pop(address)
                    self._free(address)
