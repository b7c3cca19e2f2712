"""Watch a call that is listed as pure, and stop it before it does anything that is not."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbtrace.core.packages import is_installed, is_users, package_of
from nbtrace.frontend.convert.syntax import HOOKS

_IMPURE_MODULES = frozenset({"random", "secrets", "uuid", "subprocess", "socket", "tempfile"})
_IMPURE_BUILTINS = frozenset({"posix", "nt", "time", "io", "_io", "_random", "_warnings"})
_HARMLESS = frozenset({"fspath", "getpid", "cpu_count", "sched_getaffinity", "_filters_mutated"})
_GENERATORS = frozenset({"rng", "random_state"})


class Impure(BaseException):
    """No library may catch it, hence its base."""


def _is_impure(frame: FrameType) -> bool:
    """Code of the user's counts too, since it has no hooks here to say what it reads."""
    code, module = frame.f_code, frame.f_globals.get("__name__")
    if is_users(module):  # but for what a library has made with `exec`
        is_generated = module not in sys.modules and code.co_filename == "<string>"
        return not (is_installed(module) or is_generated)
    if code.co_name == "check_random_state":  # a distribution keeps a generator, drawn from or not
        return bool(
            frame.f_back and frame.f_back.f_code.co_name not in ("__init__", "random_state")
        )
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    draws = code.co_name != "__init__" and not _GENERATORS.isdisjoint(parameters)
    return (
        draws
        or package_of(module) in _IMPURE_MODULES
        or (module, code.co_name) == ("logging", "_log")
    )


def _is_impure_builtin(function: Any) -> bool:
    if function.__name__ in _HARMLESS:
        return False
    return (
        function is print or function.__name__ == "now" or function.__module__ in _IMPURE_BUILTINS
    )


def monitored(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make the call, or raise `Impure`. Python reports each call inside it before that is made."""
    trusted: FrameType | None = None  # ours, converted code, or an import

    def on_event(frame: FrameType, event: str, callee: Any) -> None:
        nonlocal trusted
        if trusted:
            trusted = None if frame is trusted and event == "return" else trusted
        elif event == "call":
            module = package_of(frame.f_globals.get("__name__"))
            is_hooked = HOOKS in frame.f_code.co_freevars or type(frame.f_globals) is not dict
            if is_hooked or module in ("nbtrace", "importlib", "_frozen_importlib"):
                trusted = frame
            elif _is_impure(frame):
                raise Impure
        elif event == "c_call" and _is_impure_builtin(callee):
            raise Impure

    before: Any = sys.getprofile()
    sys.setprofile(on_event)
    try:
        return function(*args, **kwargs)
    finally:
        if before is None or callable(before):
            sys.setprofile(before)
        else:
            before.enable()  # cProfile's, up to Python 3.11
