"""What fusion and lowering need to know of a back end."""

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
    """

    short_axis: int = 4
    most_unrolled: int = 12
    most_fused: int = 200
    cache_bytes: int = 32 * 1024
    memory_bytes: int = 16 * 1024 * 1024
    run_bytes: int = 256
