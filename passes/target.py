"""What fusion and lowering need to know of a back end."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """The defaults suit a CPU.

    Attributes:
        short_axis: An axis of at most this size is unrolled, since it cannot fill a vector.
        most_unrolled: The most copies of one op that unrolling may make.
        most_fused: The most ops in one kernel. LLVM's time grows faster than a function's size.
        cache_bytes: An array of at most this size is cheap to store and to read again.
        memory_bytes: An array beyond this size does not stay in any cache.
        run_bytes: Memory is read at full speed in contiguous runs of at least this length.
        calls_scipy: Whether compiled code can call SciPy's LAPACK and special functions itself.
        transforms_lines: Whether it has Fourier transforms of its own.
        calls_cufft: Whether it has those of cuFFT.
        spreads_rows: Whether the elements of one row go to different threads.
        most_serial: A running sum or a scatter of more steps than this takes a parallel form.
        stack_bytes: A buffer of fewer bytes than this goes on the stack.
        small_carry: A loop's carry of at most so many elements is copied, and keeps its address.
        fewest_rows: A kernel is split if its shared loops have fewer iterations than this ...
        longest_row: ... and each of those holds more inner iterations than this.
    """

    short_axis: int = 4
    most_unrolled: int = 12
    most_fused: int = 200
    cache_bytes: int = 32 * 1024
    memory_bytes: int = 16 * 1024 * 1024
    run_bytes: int = 256
    calls_scipy: bool = True
    transforms_lines: bool = True
    calls_cufft: bool = False
    spreads_rows: bool = False
    most_serial: float = math.inf
    stack_bytes: int = 257
    small_carry: int = 12
    fewest_rows: int = 0
    longest_row: int = 0
