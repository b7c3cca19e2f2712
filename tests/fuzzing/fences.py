"""Put a compiled call's memory beside protected pages, so that a stray access crashes."""

import ctypes
import math
import mmap
from contextlib import contextmanager
from unittest import mock

import numpy as np

from nbtrace.backends.cpu import pool, results, workspace
from nbtrace.runtime import threads

# As a float it is a NaN, and as an index it is far out of any range.
POISON = np.frombuffer(b"\xa5\xa5\xff\x7f", np.uint8)

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def fenced(shape, dtype, at_end):
    """A poisoned array that ends at a protected page, or starts after one."""
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    memory.view(np.uint32)[:] = POISON.view(np.uint32)
    for start in (0, page + room):
        assert _protect(memory.ctypes.data + start, page, 0) == 0
    return np.ndarray(shape, dtype, memory, page + (room - size) * at_end)


def fenced_copy(array, at_end):
    """Other layouts stay as they are: a kernel sees only a copy of those."""
    if not (array.flags.c_contiguous and array.flags.aligned):
        return array
    copy = fenced(array.shape, array.dtype, at_end)
    copy[...] = array
    return copy


@contextmanager
def fences(at_end):
    """For functions that are first called within it: each call gets a workspace of its own."""

    def aligned(size):
        memory = fenced((-(-size // 64) * 64,), np.uint8, at_end)
        return memory, memory.ctypes.data

    def grow(self, arena_bytes, scratch_bytes):
        arena, scratch = max(arena_bytes, self.arena_bytes), max(scratch_bytes, self.scratch_bytes)
        self._memory = aligned(arena), aligned(scratch * self.pool.threads)
        places = [pool.ARENA, pool.SCRATCH, pool.SCRATCH_STRIDE]
        self.words[places] = self._memory[0][1], self._memory[1][1], scratch
        self.arena_bytes, self.scratch_bytes = arena, scratch

    def allocator(shape, dtype):
        return lambda: fenced(shape, dtype, at_end)

    borrow = threads.borrow

    def fresh():
        threads.give_back(usual := borrow())
        return workspace.Workspace(usual.pool)

    with (
        mock.patch.object(workspace, "_aligned", aligned),
        mock.patch.object(workspace.Workspace, "grow", grow),
        mock.patch.object(results, "allocator", allocator),
        mock.patch.object(threads, "borrow", fresh),
        mock.patch.object(threads, "give_back", lambda used: None),
    ):
        yield
