"""Which exceptions a context manager may catch or replace, as far as its code shows."""

import builtins
import contextlib
import dis
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any

from nbtrace.core.packages import package_of


def caught_by(manager: Any) -> tuple[type, ...]:
    if isinstance(manager, contextlib.suppress):
        return manager._exceptions  # type: ignore[attr-defined]
    if isinstance(manager, contextlib.ExitStack):
        exits = (exit for _, exit in manager._exit_callbacks)  # type: ignore[attr-defined]
        return tuple(kind for exit in exits for kind in caught_by(getattr(exit, "__self__", None)))
    generator = getattr(manager, "__dict__", {}).get("gen")
    if isinstance(generator, types.GeneratorType):
        is_ours = generator.gi_frame and _is_ours(generator.gi_frame.f_globals)
        return () if is_ours else tuple(_excepted(generator.gi_code))
    exit = getattr(type(manager), "__exit__", None)
    is_python = isinstance(exit, types.FunctionType) and not _is_ours(exit.__globals__)
    return (BaseException,) if exit and is_python and _may_handle(exit.__code__) else ()


def _is_ours(namespace: dict[str, Any]) -> bool:
    return package_of(namespace.get("__name__")) == "nbtrace"


def _excepted(code: types.CodeType) -> Iterator[type]:
    """An `except` that names anything but one built-in class counts as catching all."""
    for first, second in itertools.pairwise(dis.get_instructions(code)):
        if second.opname == "CHECK_EXC_MATCH":
            name = first.argval if first.opname == "LOAD_GLOBAL" else ""
            yield getattr(builtins, name, BaseException)
        elif (first.opname, second.opname) == ("PUSH_EXC_INFO", "POP_TOP"):
            yield BaseException


def _may_handle(code: types.CodeType) -> bool:
    """Whether an `__exit__` can give what is true, or reads the error and can raise another."""
    steps = [*dis.get_instructions(code)]
    given = code.co_varnames[1 : code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)]
    loads = (step.argval for step in steps if step.opname.startswith("LOAD_FAST"))
    reads = any(name in given for x in loads for name in (x if type(x) is tuple else [x]))
    for first, second in itertools.pairwise(steps):
        if second.opname == "RAISE_VARARGS" and reads:
            return True
        if second.opname == "RETURN_CONST" and second.argval:
            return True
        if second.opname == "RETURN_VALUE" and ("CONST" not in first.opname or first.argval):
            return True
    return False
