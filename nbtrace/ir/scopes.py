"""State that holds for the time of a `with` block, on one thread or in one task."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


class setting(AbstractContextManager[T]):
    __slots__ = ("_token", "_value", "_variable")

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> T:
        self._token = self._variable.set(self._value)
        return self._value

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Ctrl-C can strand a generator in this block until it is collected. The blocks around it
        # have ended by then, and their state must not come back.
        if kind is not GeneratorExit or self._variable.get() is self._value:
            self._variable.reset(self._token)
