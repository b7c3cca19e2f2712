"""The context of one call at a time: its memory, and its way back into Python."""

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.backends.cpu import callbacks, pool
from nbtrace.backends.cpu.polling import SECONDS_BETWEEN_POLLS
from nbtrace.passes.buffer_planning import ALIGNMENT

# More memory than this is kept between calls only for a program that has needed it twice, and only
# while that program lives. Fresh pages take about as long to touch as a cheap kernel takes to run.
MOST_IDLE_BYTES = 64 * 1024 * 1024


class Workspace:
    """Its memory grows as calls need it, until it is trimmed."""

    def __init__(self, threads: pool.Pool) -> None:
        self.pool = threads
        self.words = np.zeros(pool.CONTEXT_WORDS, np.int64)
        self.address = self.words.ctypes.data
        self.slots = np.zeros((0, 2), np.int64)
        self.arena_bytes = self.scratch_bytes = -1
        self.hosts: Sequence[Callable[[Any], None]] = ()
        self._heap: dict[int, np.ndarray] = {}
        self._first_poll: tuple[int, float] | None = None
        self._callable = self._serve
        self.words[[pool.LAUNCH, pool.POOL]] = threads.launch, threads.address
        self.words[[pool.HOST, pool.CALLABLE]] = callbacks.address(), id(self._callable)
        self.words[pool.THREADS] = threads.threads

    def _serve(self) -> None:
        request, argument = self.words[pool.REQUEST : pool.REQUEST + 2].tolist()
        if request == callbacks.POLL:
            self._set_deadline(argument)
        elif request < 0:
            self._grow_slot(~request, argument)
        else:
            self.hosts[request](ctypes.cast(argument, ctypes.POINTER(ctypes.c_void_p)))

    def _set_deadline(self, ticks: int) -> None:
        """To run any Python is to handle signals. Two polls tell how fast the clock ticks."""
        now = time.perf_counter()
        first_ticks, first = self._first_poll = self._first_poll or (ticks, now)
        rate = (ticks - first_ticks) / max(now - first, SECONDS_BETWEEN_POLLS)
        self.words[pool.DEADLINE] = ticks + int(rate * SECONDS_BETWEEN_POLLS)

    def grow(self, arena_bytes: int, scratch_bytes: int) -> None:
        arena, scratch = max(arena_bytes, self.arena_bytes), max(scratch_bytes, self.scratch_bytes)
        self._memory, start = _aligned(arena + scratch * self.pool.threads)
        self.words[[pool.ARENA, pool.SCRATCH, pool.SCRATCH_STRIDE]] = start, start + arena, scratch
        self.arena_bytes, self.scratch_bytes = arena, scratch

    @property
    def is_large(self) -> bool:
        fixed = self.arena_bytes + self.scratch_bytes * self.pool.threads
        return fixed + sum(x.size for x in self._heap.values()) > MOST_IDLE_BYTES

    def trim(self) -> None:
        self.arena_bytes = self.scratch_bytes = -1
        self._memory, self.slots[...] = np.empty(0, np.uint8), 0
        self._heap.clear()

    def add_slots(self, count: int) -> None:
        self.slots = np.zeros((count, 2), np.int64)
        self.words[pool.HEAP] = self.slots.ctypes.data

    def _grow_slot(self, slot: int, size: int) -> None:
        """By half as much again, so that a size which creeps up needs few calls."""
        size += size // 2
        self._heap[slot], start = _aligned(size)
        self.slots[slot] = start, size


def _aligned(size: int) -> tuple[np.ndarray, int]:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory, -(-memory.ctypes.data // ALIGNMENT) * ALIGNMENT
