"""Locks that a forked child can still take, whatever the parent's other threads were doing."""

import logging  # noqa: F401 - so that a fork takes its lock after ours, as a compile does
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Held while compiling, which runs no code of the user's but passes. A fork waits for it, since the
# compilers' own state, and that of their half-done imports, could not be repaired in the child.
compiling = threading.RLock()

_foreign: list[Any] = []
_taken: list[Any] = []
_renewed: "weakref.WeakSet[Lock]" = weakref.WeakSet()


def hold_across_forks(lock: Any) -> None:
    """For a library's lock, which is taken inside `compiling`."""
    _foreign.append(lock)


class Lock:
    """For work that leaves nothing half done. A child forgets that another thread held it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _renewed.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _renew(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


class cached_property(Generic[T]):
    """In Python 3.11, the standard one holds one lock for all instances."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def _take() -> None:
    compiling.acquire()
    _taken.append(compiling)
    for lock in _foreign:
        lock.acquire()
        _taken.append(lock)


def _release() -> None:
    for _ in range(len(_taken)):
        _taken.pop().release()


def _start_child() -> None:
    _release()
    for lock in list(_renewed):
        lock._renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take, after_in_parent=_release, after_in_child=_start_child)
