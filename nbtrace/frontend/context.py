"""The trace in progress, for the objects that behave differently during one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from nbtrace.core.primitive import EVALUATE, current_interpreter, interpreting
from nbtrace.frontend.dispatch import IMPLEMENTATIONS
from nbtrace.ir.scopes import setting

# An `outside.Outside`, which lies above the classes that ask for it.
_trace: ContextVar[Any] = ContextVar("trace", default=None)
current_trace = _trace.get

# While the exception of a staged `raise` is made: the tracers in its text, with their formats.
formatted_later: ContextVar[list[tuple[Any, str]] | None] = ContextVar("texts", default=None)

# Whether text is being made only for a print or a log message.
only_reporting: ContextVar[bool] = ContextVar("only_reporting", default=False)

# During an eager derivative: weak references to the tracers that have been made.
born: ContextVar[list[Any] | None] = ContextVar("born", default=None)


def tracing(trace: Any) -> AbstractContextManager[Any]:
    return setting(_trace, trace)


@contextmanager
def eagerly() -> Iterator[None]:
    """Step outside every trace and tape."""
    with tracing(None), interpreting(EVALUATE):
        yield


def followed(function: Any) -> Any:
    """A user's callable with its source converted. A trace then sees its outside reads and stores.

    This is also the key in the dispatch table of how that is done without a trace.
    """
    if trace := _trace.get():
        return trace.callee(function)
    return function if current_interpreter() is EVALUATE else IMPLEMENTATIONS[followed][0](function)


def name_of(fn: Any) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def without_stores(region: str) -> AbstractContextManager[None]:
    """Refuse the outside stores of code that is staged into an inner graph."""
    trace = _trace.get()
    return trace.without_stores(region) if trace else nullcontext()


class Stateful:
    """An object of nbtrace's that may outlive a trace, and then is outside state to it."""

    def __init__(self) -> None:
        trace = _trace.get()
        self._born_in = trace and trace.token

    def _outside_to(self) -> Any:
        """The current trace, unless there is none or it made this object."""
        trace = _trace.get()
        return None if trace is None or self._born_in is trace.token else trace


class Attribute:
    """An attribute of a `Stateful`, which a compiled call reads and stores as the plain one would.

    If it `varies`, a number in it is a run-time input from the first trace on.
    """

    def __init__(self, varies: bool = False) -> None:
        self._varies = varies

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"_stored_{name}"

    def __get__(self, instance: Stateful | None, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if trace := instance._outside_to():
            return trace.get(instance, self._name, self._varies)
        return getattr(instance, self._name)

    def __set__(self, instance: Stateful, value: Any) -> None:
        if trace := instance._outside_to():
            trace.put(instance, self._name, value)
        else:
            setattr(instance, self._name, value)
