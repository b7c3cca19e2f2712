"""Which exceptions a context manager may catch or replace, as far as its code shows."""

import contextlib
import dis
import inspect
import itertools
import types
from typing import Any

from nbtrace.core.packages import package_of


def caught_by(manager: Any) -> tuple[type, ...]:
    if isinstance(manager, contextlib.suppress):
        return manager._exceptions  # type: ignore[attr-defined]
    generator = getattr(manager, "__dict__", {}).get("gen")
    if isinstance(generator, types.GeneratorType):
        is_ours = generator.gi_frame and _is_ours(generator.gi_frame.f_globals)
        handles = not is_ours and _has_except(generator.gi_code)
    elif isinstance(exit := getattr(type(manager), "__exit__", None), types.FunctionType):
        handles = not _is_ours(exit.__globals__) and _heeds_errors(exit.__code__)
    else:
        handles = False
    return (BaseException,) if handles else ()


def _is_ours(namespace: dict[str, Any]) -> bool:
    return package_of(namespace.get("__name__")) == "nbtrace"


def _has_except(code: types.CodeType) -> bool:
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    return "CHECK_EXC_MATCH" in names or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)


def _heeds_errors(code: types.CodeType) -> bool:
    """Whether an `__exit__` reads what it is given, or can give True."""
    given = {*code.co_varnames[1 : code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)]}
    steps = [*dis.get_instructions(code)]
    loads = (step.argval for step in steps if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")))
    read = {name for x in loads for name in (x if type(x) is tuple else [x])}
    gives_true = any(
        first.argval is True and "RETURN" in first.opname + second.opname
        for first, second in itertools.pairwise([*steps, steps[-1]])
    )
    return gives_true or bool(given & read)
