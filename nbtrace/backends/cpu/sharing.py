"""Whether a short program should share its tasks, which only trying tells.

To pass data between cores takes several times as long when they share no cache, and a virtual
machine's cores move. So now and then a few calls run each way. The results are the same.
"""

from time import perf_counter
from typing import Any

from nbtrace.backends.cpu import jit, pool

# Each way is tried for so many calls and seconds at least, which lets a worker wake.
TRIAL_CALLS, TRIAL_SECONDS = 3, 1e-3

# The better way is then kept for this many times as long as trying the worse one took.
REST = 40

# A passing load can spoil one trial. So running alone starts with this rest, which then doubles.
FIRST_REST_ALONE = 2.5

# A call of this length always gains from threads. A shorter one runs alone if it is clearly faster.
# A loop hands its data back and forth at each step, so there the limit is what a trial may cost.
LONG_SECONDS, LONG_LOOP_SECONDS = 5e-3, 5e-2
CLEARLY = 0.95


class Sharing:
    """Calls on several threads may mix their times up, which costs speed and nothing else."""

    def __init__(self, in_loop: bool = False) -> None:
        self._long = LONG_LOOP_SECONDS if in_loop else LONG_SECONDS
        self._enter, self._is_alone, self._untimed = jit.entry(), False, TRIAL_CALLS
        self._rest: float = REST
        self._times: dict[bool, list[float]] = {False: [], True: []}

    def run(self, main: int, table: int, workspace: Any) -> int:
        if self._untimed > 0 or workspace.pool.threads == 1:
            self._untimed -= workspace.pool.threads > 1
            workspace.words[pool.ALONE] = self._is_alone
            return self._enter(main, table, workspace.address)
        times, start = self._times, perf_counter()
        workspace.words[pool.ALONE] = is_alone = _are_enough(times[False])
        code = self._enter(main, table, workspace.address)
        times[is_alone].append(perf_counter() - start)
        shared, alone = times.values()
        if _are_enough(alone) or (shared and min(shared) > self._long):
            self._decide(shared, alone)
        return code

    def _decide(self, shared: list[float], alone: list[float]) -> None:
        self._times = {False: [], True: []}
        is_alone = bool(alone) and _settled(alone) < CLEARLY * _settled(shared)
        rest_alone = min(2 * self._rest, REST) if self._is_alone else FIRST_REST_ALONE
        self._is_alone, self._rest = is_alone, rest_alone if is_alone else REST
        better, worse = (alone, shared) if self._is_alone else (shared, alone)
        self._untimed = int(self._rest * sum(worse) / max(_settled(better), 1e-6))


def _are_enough(times: list[float]) -> bool:
    return len(times) >= TRIAL_CALLS and sum(times) >= TRIAL_SECONDS


def _settled(times: list[float]) -> float:
    """The first calls of a trial still move the data."""
    later = sorted(times[len(times) // 2 :])
    return later[(len(later) - 1) // 2]
