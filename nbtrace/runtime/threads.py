"""The process's thread pool, and the workspaces that calls borrow with it."""

import contextlib
import operator
import os

from nbtrace.backends.cpu.pool import Pool
from nbtrace.backends.cpu.workspace import Workspace
from nbtrace.core import thread_count
from nbtrace.core.forking import Lock
from nbtrace.core.thread_count import get_num_threads

_lock = Lock()

_pool: Pool | None = None
_idle: list[Workspace] = []


def set_num_threads(n: int) -> None:
    """Use `n` threads from now on. Results are identical on any number."""
    global _pool
    if operator.index(n) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {n}")
    with _lock:
        thread_count.choose(operator.index(n))
        if _pool is not None and _pool.threads != n:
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


def trim(only_large: bool = True) -> None:
    """Free the memory of idle workspaces. Each is taken out first, as a call would take it."""
    for workspace in _idle.copy():
        with contextlib.suppress(ValueError):
            _idle.remove(workspace)
            if workspace.is_large or not only_large:
                workspace.trim()
            _idle.append(workspace)


def is_current(workspace: Workspace) -> bool:
    """For one that is kept: whether its pool is still the process's."""
    return workspace.pool is _pool


def _forget_pool() -> None:
    """A forked child has none of the workers."""
    global _pool
    _pool = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)
