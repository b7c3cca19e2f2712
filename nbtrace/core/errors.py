"""The errors that users see, and the line of their code that each is about."""

import functools
import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NoReturn

from nbtrace.core.packages import is_installed, is_users, library_of
from nbtrace.ir.graph import Location
from nbtrace.ir.scopes import setting

_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

_on_behalf_of: ContextVar[Location | None] = ContextVar("location", default=None)


def user_location() -> Location | None:
    """The innermost line on the stack that is the user's, unless `attributed_to` names another."""
    if location := _on_behalf_of.get():
        return location
    frame, _ = users_frame()
    if frame is None:
        return None
    file = frame.f_code.co_filename
    if not _is_installed(file, frame.f_globals.get("__name__")):
        return Location(file, frame.f_lineno)
    outer, inner = _lines_around(frame)
    return _line_of(frame)._replace(caller=str(outer) if inner else "")


def warn_user(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=users_frame()[1])


def users_frame() -> tuple[FrameType | None, int]:
    """The innermost, and its level, where the caller's is 1."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    # Most frames on the way are nbtrace's own, which their files tell at less cost.
    while frame and (
        (file := frame.f_code.co_filename).startswith(_FOLDER)
        or not _is_users(file, frame.f_globals.get("__name__"))
    ):
        frame, level = frame.f_back, level + 1
    return frame, level


# Each op asks. With its file, a module's name always means the same module.
_is_users = functools.lru_cache(1024)(lambda file, module: is_users(module))
_is_installed = functools.lru_cache(1024)(lambda file, module: is_installed(module))


def attributed_to(location: Location | None) -> AbstractContextManager[Location | None]:
    """For work done on behalf of an earlier line, such as that line's derivative."""
    return setting(_on_behalf_of, location)


def library_location() -> tuple[str, Location | None]:
    """The innermost line that is in no installed package; and if one is running, that of its."""
    if line := _on_behalf_of.get():
        return line.caller or str(line), _within_package(line) if line.caller else None
    outer, inner = _lines_around(sys._getframe(1))
    return str(outer or user_location() or ""), inner


def _lines_around(frame: FrameType | None) -> tuple[Location | None, Location | None]:
    inner = None
    while frame:
        module = frame.f_globals.get("__name__")
        # That module has `np.errstate`, which is the decorator of some overloads.
        is_ours = (
            frame.f_code.co_filename.startswith(_FOLDER) or module == "numpy._core._ufunc_config"
        )
        if not is_ours and library_of(module) != "nbtrace" and is_installed(module):
            inner = inner or _within_package(_line_of(frame))
        elif not is_ours and is_users(module):
            return _line_of(frame), inner
        frame = frame.f_back
    return None, None


def _within_package(line: Location) -> Location:
    return Location(line.file.rpartition(f"-packages{os.sep}")[2], line.line)


def _line_of(frame: FrameType) -> Location:
    return Location(frame.f_code.co_filename, frame.f_lineno)


def located(message: str) -> str:
    """With the user's line first, and then a library's."""
    location, inner = library_location()
    message = f"in {inner}: {message}" if inner else message
    return f"{location}: {message}" if location else message


def printable(name: str) -> str:
    """A user's name or key, which must not break a line of a log or steer a terminal."""
    return name if name.isprintable() else repr(name)


class Error(Exception):
    """The base of nbtrace's own errors."""

    __module__ = "nbtrace"


class TraceError(Error):
    """The code cannot be compiled or differentiated as it is written."""

    __module__ = "nbtrace"

    # What a refusal's message is made of, so that a library's caller can tell it in its own terms.
    cause = deepest = ""
    location: Location | None = None
    library: Location | None = None


class NotDifferentiable(Error, TypeError):
    """The gradient that was asked for is not defined."""


class OverBudget(TraceError, ValueError):
    """No choice of saved values fits `memory_budget`. Running eagerly would keep even more."""


class BeyondLimit(TraceError):
    """The program is too large, and another way to trace it would be no better."""


class Ragged(TraceError):
    """A size differs from one entry of a batch to the next."""


class TraceMismatchError(Error):
    """With `check=True`: the compiled function and the plain one disagree."""

    __module__ = "nbtrace"


class DeviceError(Error):
    """The device that was asked for cannot be used."""

    __module__ = "nbtrace"


class TapeError(Error, RuntimeError):
    """A `GradManager` was asked for something that its state does not allow."""


class MissingExtra(Error, ImportError):
    """An optional package is not installed."""


def optional(module: str, extra: str) -> Any:
    """A module that one of nbtrace's extras brings."""
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second without a library
        way_out = f'Install nbtrace[{extra}]: `pip install ".[{extra}]"` in a clone.'
        raise MissingExtra(located(f"this needs {module}: {error}\n{way_out}")) from error


class FallbackWarning(UserWarning):
    """A function under `partial_trace` could not be compiled, and runs eagerly."""

    __module__ = "nbtrace"


_refusals: ContextVar[list[TraceError] | None] = ContextVar("refusals", default=None)


def unsupported(cause: str, way_out: str, kind: type[TraceError] = TraceError) -> TraceError:
    error = kind(located(f"{cause}\n{way_out}"))
    error.cause, error.location, error.library = cause, user_location(), library_location()[1]
    if (refusals := _refusals.get()) is not None:
        refusals.append(error)
    return error


@contextmanager
def surfacing_refusals() -> Iterator[None]:
    """Raise a refusal that was caught or replaced on its way out.

    NumPy replaces some with a ValueError. And a user's `except Exception` would otherwise send the
    trace down a path that the plain function never takes.
    """
    refusals: list[TraceError] = []
    try:
        with setting(_refusals, refusals):
            yield
    except Exception as error:
        if refusals and not isinstance(error, TraceError):
            raise refusals[-1] from None
        raise
    if refusals:
        raise refusals[0]


def refuse_ragged(*_: Any, **__: Any) -> NoReturn:
    """Whoever can loop over the entries instead catches it, so it is not noted as a refusal."""
    cause = "under vmap, this size depends on values that differ from entry to entry."
    raise Ragged(located(f"{cause}\nKeep the shape with np.where, or loop over the entries."))


def leaked_tracer() -> TraceError:
    return unsupported(
        "this array belongs to a trace, a transform or a loop's step that has ended.",
        "Return it from the function that made it, instead of storing it outside.",
    )
