"""While one step of a loop reads a row of a large array, ask for the next step's row.

The CPU foresees a stream of addresses by itself, but not the jump to another stream. That costs
most where a step reads only a part of its row, as in a triangular solve.
"""

from nbtrace.backends.cpu.assembler import I32, VOID, Register
from nbtrace.backends.cpu.frame import Buffer, Frame
from nbtrace.ir import Node, bounds, dims, loops

LINE_BYTES = 64

# A smaller array stays in the second-level cache, and longer rows would not fit in the first.
LEAST_BYTES, LONGEST_ROW_BYTES = 1 << 20, 1 << 14


def prefetch(place: Register, writes: bool, is_near: bool) -> None:
    """Into the first-level cache if it `is_near`, and else into the second."""
    flags = (place.function.constant(I32, n) for n in (writes, 2 + is_near, 1))
    place.function.call(VOID, "llvm.prefetch.p0", place, *flags)


def prefetch_next_row(load: Node, buffer: Buffer, frame: Frame) -> None:
    address, array = loops.address(load), load.operands[0].type
    steps = bounds.indices(address)
    if frame.mask is not None or not steps or dims.symbols(address) - {*steps} != {frame.along}:
        return
    ahead, size = dims.stride(address, steps[-1]), buffer.dtype.itemsize
    is_row = isinstance(ahead, int) and frame.lanes < abs(ahead) <= LONGEST_ROW_BYTES // size
    if is_row and frame.step(address) == 1 and dims.estimate(array.nbytes) > LEAST_BYTES:
        start, _ = frame.locate(buffer, address + ahead)
        for offset in range(0, frame.lanes * size, LINE_BYTES):
            prefetch(start.offset("i8", offset), writes=False, is_near=True)
