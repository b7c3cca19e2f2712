"""Refuse a call by the name that the user gave it, and say which others would be refused next."""

import ast
import functools
import importlib.resources
import linecache
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from nbtrace.core.errors import TraceError, unsupported, users_frame
from nbtrace.frontend.tracers.registry import full_name, registered

FOR_GRADIENTS = (
    "Give it an overload with nt.register, wrap it in nt.Function, or use nt.stop_gradient."
)


class Call(NamedTuple):
    text: str
    line: int
    function: Any


def refusal_of(
    function: Any, cause: str, way_out: str, kind: type[TraceError] = TraceError
) -> TraceError:
    """`cause` goes on from the function's name."""
    name = full_name(function) if hasattr(function, "__name__") else "a library"
    calls = [*_calls_around(users_frame()[0])]
    written = next((call.text for call in calls if call.function is function), name)
    name = name if written == name else f"{written} ({name})"
    others = {
        call.text: f"{call.text} (line {call.line})"
        for call in calls
        if call.function is not function and _is_untraced(call.function)
    }
    if others:
        way_out += f"\nThe same function calls {', '.join(others.values())}, "
        way_out += "which cannot take traced values either."
    return unsupported(f"{name} {cause}", way_out, kind)


def retold(error: TraceError, function: Any, kind: type[TraceError]) -> TraceError:
    """A refusal from inside a library, as one of the call to it. The user can change only that."""
    place = f"It stops at {error.library}" if error.library else "It stops"
    cause = error.deepest or f"{place}: {error.cause}"
    refusal = refusal_of(function, f"cannot be traced. {cause}", FOR_GRADIENTS, kind)
    refusal.deepest = cause
    return refusal


@functools.cache
def untraced_names() -> frozenset[str]:
    """The public functions that `scripts/list_functions.py` has found to be refused."""
    file = importlib.resources.files(__package__) / "untraced.txt"
    return frozenset(file.read_text(encoding="utf-8").split())


def _is_untraced(function: Any) -> bool:
    is_named = isinstance(getattr(function, "__name__", None), str)
    return is_named and full_name(function) in untraced_names() and not registered(function)


def _calls_around(frame: types.FrameType | None) -> Iterator[Call]:
    """Those of dotted names, in the innermost function around a frame's line."""
    if frame is None:
        return
    module = sys.modules.get(frame.f_globals.get("__name__", ""))
    names = {**getattr(module, "__dict__", {}), **frame.f_locals}
    for node in ast.walk(_definition(frame)):
        if isinstance(node, ast.Call):
            first, *attributes = (text := ast.unparse(node.func)).split(".")
            found = names.get(first)
            for attribute in attributes:
                found = vars(found).get(attribute) if type(found) is types.ModuleType else None
            if callable(found):
                yield Call(text, node.lineno, found)


def _definition(frame: types.FrameType) -> ast.AST:
    with suppress(SyntaxError, ValueError, RecursionError):
        around = [
            node
            for node in ast.walk(_parsed("".join(linecache.getlines(frame.f_code.co_filename))))
            if isinstance(node, ast.FunctionDef | ast.Lambda)
            and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
        ]
        return around[-1] if around else ast.Pass()
    return ast.Pass()


@functools.lru_cache(4)
def _parsed(text: str) -> ast.AST:
    return ast.parse(text)
