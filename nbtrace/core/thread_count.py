"""How many threads may be used."""

import os

_chosen: int | None = None


def get_num_threads() -> int:
    """The number of threads that a compiled function or an FFT uses, the calling one included.

    The default is the number of CPUs that the process may run on, or less if the environment
    variable `NUMBA_NUM_THREADS`, or else `OMP_NUM_THREADS`, says so.
    """
    if _chosen is not None:
        return _chosen
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        setting = os.environ.get(name, "").partition(",")[0].strip()
        if setting.isdecimal() and int(setting) > 0:
            return min(cpus, int(setting))
    return cpus


def choose(count: int) -> None:
    global _chosen
    _chosen = count
