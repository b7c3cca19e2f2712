"""Copy to the device without waiting for it, through a ring of pinned memory.

From ordinary memory the driver may first wait for the stream. And the user may change an array as
soon as the call returns, so a pinned one of theirs would not do either.
"""

import ctypes
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

# An upload waits only once the ring is full of copies that the device has not yet made.
SEGMENT_BYTES, SEGMENTS = 1 << 22, 16


class _Segment(NamedTuple):
    """The event comes after the last copy out of it."""

    address: int
    event: Any


class Uploads:
    """`checked` raises a call's error, or gives its result."""

    def __init__(self, cu: Any, checked: Callable[..., Any], stream: Any) -> None:
        self._cu, self._checked, self._stream = cu, checked, stream
        self._ring: deque[_Segment] = deque()
        self._room = 0

    def send(self, destination: int, source: int, size: int) -> None:
        while size:
            if not self._room:
                self._advance()
            part, staged = (
                min(size, self._room),
                self._ring[-1].address + SEGMENT_BYTES - self._room,
            )
            self._room -= part
            ctypes.memmove(staged, source, part)
            self._checked(*self._cu.cuMemcpyHtoDAsync(destination, staged, part, self._stream))
            destination, source, size = destination + part, source + part, size - part

    def _advance(self) -> None:
        cu, checked, ring = self._cu, self._checked, self._ring
        if ring:
            checked(*cu.cuEventRecord(ring[-1].event, self._stream))
        if len(ring) < SEGMENTS:
            address = int(checked(*cu.cuMemHostAlloc(SEGMENT_BYTES, 0)))
            event = checked(*cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            ring.append(_Segment(address, event))
        else:
            checked(*cu.cuEventSynchronize(ring[0].event))
            ring.rotate(-1)
        self._room = SEGMENT_BYTES

    def release(self) -> None:
        """The stream must be idle."""
        self._room = 0
        while self._ring:
            address, event = self._ring.pop()
            self._checked(*self._cu.cuEventDestroy(event))
            self._checked(*self._cu.cuMemFreeHost(address))
