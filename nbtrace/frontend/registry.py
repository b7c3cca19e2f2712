"""What stands in for a foreign function where that is called on traced values."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from nbtrace.frontend.context import followed
from nbtrace.frontend.dispatch import REGISTERED
from nbtrace.ir.scopes import setting

F = TypeVar("F", bound=Callable[..., Any])

# For packages that must not be imported: from a function to its stand-in, if they know one.
FINDERS: list[Callable[[Any], Callable[..., Any] | None]] = []
_BY_NAME: dict[str, dict[str, Callable[..., Any]]] = {}

_running: ContextVar[tuple[Any, ...]] = ContextVar("running", default=())


def register(foreign: Any) -> Callable[[F], F]:
    """A decorator: its function stands in for `foreign`, wherever that is called on traced values.

    So a model can call what nbtrace does not know, unedited. The stand-in is traced like any other
    code. Inside it, `foreign` is itself again.
    """
    if not callable(foreign):
        raise TypeError(
            f"register needs the function to stand in for, not {type(foreign).__name__}"
        )

    def decorate(stand_in: F) -> F:
        def run(*args: Any, **kwargs: Any) -> Any:
            with setting(_running, (*_running.get(), foreign)):
                return followed(stand_in)(*args, **kwargs)

        REGISTERED[foreign] = lambda: None if foreign in _running.get() else run
        return stand_in

    return decorate


def register_name(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `register`, for a function of a package that may never be imported."""
    module, _, own = name.rpartition(".")
    return lambda stand_in: _BY_NAME.setdefault(own, {}).setdefault(module, stand_in)


def stand_in_for(function: Any) -> Callable[..., Any] | None:
    try:
        if function in REGISTERED:
            return REGISTERED[function]()
    except TypeError:  # it cannot be hashed
        return None
    name = getattr(function, "__name__", None) if callable(function) else None
    for module, stand_in in _BY_NAME.get(name or "", {}).items():
        if getattr(sys.modules.get(module), name or "", None) is function:
            return stand_in
    return next(filter(None, (find(function) for find in FINDERS)), None)
