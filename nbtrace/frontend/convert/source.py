"""Find a function's source, and compile it anew as `statements.converted` rewrites it.

Globals and closure variables need no conversion: the new function is given mirrors of them. The
code keeps its file and line numbers, so tracebacks show the user's own lines.
"""

import __future__

import ast
import dis
import functools
import itertools
import linecache
import sys
import types
from collections.abc import Iterator
from typing import Any

from nbtrace.frontend.convert.memos import stored_names
from nbtrace.frontend.convert.statements import converted
from nbtrace.frontend.convert.syntax import ADDED, HOOKS, copied

_Function = ast.FunctionDef | ast.Lambda
_FUTURE_FLAGS = __future__.annotations.compiler_flag

# Python's parser counts each term of a long sum against the recursion limit.
_DEEPEST_TREE = 7000


def converted_code(function: types.FunctionType) -> types.CodeType | None:
    """None if there is no source, or if it is no longer that of the code that is running."""
    code, namespace = function.__code__, function.__globals__
    if HOOKS in code.co_freevars:
        return code
    # A function that cloudpickle has brought from a script has lost its file's name.
    for file in code.co_filename, str(namespace.get("__file__", "")):
        for _ in ("as it is cached", "as it is now"):
            text = _joined(file, linecache.getlines(file, namespace))
            if new := text and _convert(
                code, file, code.co_qualname, text, "@pytest_ar" in namespace
            ):
                return new
            linecache.checkcache(file)
    return None


# By file: the lines that `linecache` gave last, and their text.
_texts: dict[str, tuple[list[str], str]] = {}


def _joined(file: str, lines: list[str]) -> str:
    """An eager derivative asks at each call of a function, however long its file is."""
    if (known := _texts.get(file)) is None or known[0] is not lines:
        known = _texts[file] = lines, "".join(lines)
    return known[1]


def why_no_source(function: types.FunctionType) -> str:
    if linecache.getlines(function.__code__.co_filename):
        return "its file has been edited since it was imported; reload the module"
    return "it has no source file; define it in a file or a notebook"


@functools.lru_cache(4096)
def _convert(
    code: types.CodeType, file: str, name: str, text: str, is_rewritten: bool
) -> types.CodeType | None:
    flags = code.co_flags & _FUTURE_FLAGS
    definitions, compiled, stored = _parse(file, text, flags, is_rewritten)
    same_place = (
        c for c in compiled if (c.co_name, c.co_firstlineno) == (code.co_name, code.co_firstlineno)
    )
    if _fingerprint(code) not in map(_fingerprint, same_place):
        return None
    if (node := _definition(definitions, code)) is None:
        return None

    node = copied(node)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if isinstance(node, ast.FunctionDef):
        # A name of its own would make a call of itself refer to the new function, unconverted.
        node.decorator_list, node.name = [], _CONVERTED
    node = converted(node, stored)
    # Inside a function its free variables stay free, and inside its class `__x` is mangled.
    parameters = ", ".join([HOOKS, *code.co_freevars])
    outer: Any = ast.parse(f"class {_class_name(name)}:\n def enclosing({parameters}): pass")
    outer.body[0].body[0].body = [node if isinstance(node, ast.stmt) else ast.Expr(node)]
    module = compile(ast.fix_missing_locations(outer), file, "exec", flags, dont_inherit=True)
    new = next(c for c in _nested(module) if c.co_name in (_CONVERTED, "<lambda>"))
    if not set(new.co_freevars) <= {HOOKS, *code.co_freevars}:
        return None
    return _named(new, code.co_name, name)


def _named(code: types.CodeType, name: str, qualified: str) -> types.CodeType:
    """In a traceback, the functions that conversion adds go by the name of the user's."""

    def inner(constant: Any) -> Any:
        if not isinstance(constant, types.CodeType):
            return constant
        if constant.co_name.startswith(ADDED):
            return _named(constant, name, qualified)
        return _named(constant, constant.co_name, f"{qualified}.<locals>.{constant.co_name}")

    constants = tuple(map(inner, code.co_consts))
    return code.replace(co_name=name, co_qualname=qualified, co_consts=constants)


_CONVERTED = "__converted__"


def _class_name(qualified: str) -> str:
    """That of the innermost class around a function. `_` mangles nothing."""
    parts = qualified.split(".")
    pairs = itertools.pairwise(parts)
    classes = [part for part, after in pairs if part.isidentifier() and after != "<locals>"]
    return classes[-1] if classes else "_"


@functools.lru_cache(64)
def _parse(
    file: str, text: str, flags: int, is_rewritten: bool
) -> tuple[list[_Function], list[types.CodeType], frozenset[str]]:
    """A file's functions, its code, and the names that it stores to."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _DEEPEST_TREE))
    try:
        tree, running = ast.parse(text, file), text
        if is_rewritten and (pytest := sys.modules.get("_pytest.assertion.rewrite")):
            pytest.rewrite_asserts(running := ast.parse(text, file), text.encode(), file)  # type: ignore[assignment]
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        compiled = list(_nested(compile(running, file, "exec", flags, dont_inherit=True)))
    except (SyntaxError, ValueError, RecursionError):
        return [], [], frozenset()
    finally:
        sys.setrecursionlimit(limit)
    return [x for x in ast.walk(tree) if isinstance(x, _Function)], compiled, stored_names(tree)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _nested(constant)


def _fingerprint(code: types.CodeType) -> list[Any]:
    """What the code does and where, whatever was compiled along with it.

    The compiler spells a method call differently if it sees the object being imported.
    """
    marks: list[Any] = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount]
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname.replace("METHOD", "ATTR"), instruction.argval
        if isinstance(value, types.CodeType):
            marks.append(_fingerprint(value))
        elif instruction.opcode in dis.hasjrel:
            marks.append((name, instruction.positions))
        elif name not in ("PUSH_NULL", "EXTENDED_ARG", "NOP"):
            marks.append((name, value if isinstance(value, frozenset) else repr(value)))
            marks += [instruction.positions] * name.startswith(("STORE", "RETURN"))
    return marks


def _definition(definitions: list[_Function], code: types.CodeType) -> _Function | None:
    """Of several lambdas on a line, the smallest that holds all of the code's instructions."""

    def span(node: Any) -> tuple[tuple[int, int], tuple[int, int]]:
        return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)

    places: list[Any] = [place for place in code.co_positions() if None not in place and place[3]]
    found: list[_Function] = []
    for node in definitions:
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found += [node] if first_line == code.co_firstlineno else []
        elif isinstance(node, ast.Lambda) and (code.co_name, code.co_firstlineno) == (
            "<lambda>",
            node.lineno,
        ):
            start, end = span(node)
            if places and all(start <= (p[0], p[2]) and (p[1], p[3]) <= end for p in places):
                found.append(node)
    # A lambda whose whole body is another lambda has its instructions inside that one too.
    lambdas = sum(c.co_name == "<lambda>" for c in (code, *_nested(code)))
    fitting = (n for n in found if sum(isinstance(x, ast.Lambda) for x in ast.walk(n)) >= lambdas)
    return max(fitting, key=span, default=None)
