"""What the schedules assume of a GPU. None of it depends on the model, so neither do results."""

from dataclasses import dataclass

from nbtrace.passes.target import Target


@dataclass(frozen=True)
class Machine:
    """
    Attributes:
        warp: The threads that can shuffle values among themselves.
        most_threads: In a block; a power of four. With 256, each may have all 255 registers.
        wanted_threads: About as many as a large GPU holds at once.
        small_work: In the units of `loops.COSTS`, what one block does in the time of a launch.
        shared_bytes: For a block's buffers. A kernel may declare 48 KB in all.
        has_blas: Whether large matrix products can be left to cuBLAS.
        has_fft: Whether Fourier transforms can be left to cuFFT.
    """

    warp: int = 32
    most_threads: int = 256
    wanted_threads: int = 1 << 18
    small_work: int = 200_000
    shared_bytes: int = 40 * 1024
    has_blas: bool = False
    has_fft: bool = False

    def threads_for(self, count: int) -> int:
        """The smallest block that has so many threads, or else the largest."""
        return min(max(self.warp, 1 << max(count - 1, 0).bit_length()), self.most_threads)

    @property
    def target(self) -> Target:
        return Target(
            calls_scipy=False,
            transforms_lines=False,
            calls_cufft=self.has_fft,
            spreads_rows=True,
            most_serial=2 * self.most_threads,
            stack_bytes=0,
            small_carry=8 * self.most_threads,
            fewest_rows=self.wanted_threads // self.most_threads // 4,
            longest_row=16 * self.most_threads,
        )


# numba's simulator starts a Python thread for each of a GPU's.
SIMULATED = Machine(warp=2, most_threads=4, wanted_threads=16, small_work=4000)
