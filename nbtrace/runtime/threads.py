"""The process's thread pool, and the workspaces that calls borrow with it."""

import operator
import os

from nbtrace.backends.cpu.pool import Pool
from nbtrace.backends.cpu.workspace import Workspace
from nbtrace.core.forking import Lock

_lock = Lock()
_count: int | None = None
_pool: Pool | None = None
_idle: list[Workspace] = []


def get_num_threads() -> int:
    """The number of threads that a compiled function uses, the calling one included.

    The default is the number of CPUs that the process may run on, or less if the environment
    variable `NUMBA_NUM_THREADS`, or else `OMP_NUM_THREADS`, says so.
    """
    if _count is not None:
        return _count
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        setting = os.environ.get(name, "").partition(",")[0].strip()
        if setting.isdecimal() and int(setting) > 0:
            return min(cpus, int(setting))
    return cpus


def set_num_threads(n: int) -> None:
    """Use `n` threads from now on. Results are identical on any number."""
    global _count, _pool
    if operator.index(n) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {n}")
    with _lock:
        _count = operator.index(n)
        if _pool is not None and _pool.threads != _count:
            _pool.stop()
            _pool = None


def borrow() -> Workspace:
    """A workspace that no other call is using."""
    global _pool
    try:
        while (workspace := _idle.pop()).pool is not _pool:
            pass
    except IndexError:
        with _lock:
            _pool = _pool or Pool(get_num_threads())
            return Workspace(_pool)
    return workspace


give_back = _idle.append


def is_current(workspace: Workspace) -> bool:
    """For one that is kept: whether its pool is still the process's."""
    return workspace.pool is _pool


def _forget_pool() -> None:
    """A forked child has none of the workers."""
    global _pool
    _pool = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)
