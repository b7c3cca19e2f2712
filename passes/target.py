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
    """

    short_axis: int = 4
    most_unrolled: int = 12
    most_fused: int = 160
    cache_bytes: int = 32 * 1024
