"""The parts of the user's files that the IR came from.

Only the functions that hold a traced line are shown, and a file goes by the end of its path: a page
gets passed around, and should not take more with it.
"""

import ast
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nbtrace.ir.graph import Location

_NOWHERE = -1


class Sources:
    """Numbers the lines that are asked for. Such a number is a *place*."""

    def __init__(self, lines: Mapping[str, list[str]]) -> None:
        self._lines = lines
        self._places: dict[tuple[str, int], int] = {}

    def place(self, location: Location | None) -> int:
        return self._number(location.file, location.line) if location else _NOWHERE

    def place_named(self, name: str) -> int:
        file, _, line = name.rpartition(":")
        return self._number(file, int(line)) if line.isdecimal() else _NOWHERE

    def _number(self, file: str, line: int) -> int:
        return self._places.setdefault((file, line or 0), len(self._places))

    def files(self) -> list[dict[str, Any]]:
        """Each has a name, and lines as [number, text or None, place]."""
        places: dict[str, dict[int, int]] = {}
        for (file, line), place in self._places.items():
            places.setdefault(file, {})[line] = place
        files = []
        for file, name in zip(places, _short_names(list(places)), strict=True):
            lines = self._lines.get(file, [])
            texts = {number: text.rstrip() for number, text in enumerate(lines, 1)}
            shown = sorted(_with_context(places[file], lines))
            rows = [(n, texts.get(n), places[file].get(n, _NOWHERE)) for n in shown]
            files.append({"name": name, "lines": rows})
        return files


def _short_names(files: Sequence[str]) -> list[str]:
    """As few of each path's last parts as tell it from the others."""
    paths = [file.split(os.sep) for file in files]
    names = []
    for path in paths:
        count = 1
        while any(other is not path and other[-count:] == path[-count:] for other in paths):
            count += 1
        names.append(os.sep.join(path[-count:]))
    return names


def _with_context(numbers: Collection[int], lines: list[str]) -> set[int]:
    """Each line, with the outermost function around it, or else its statement."""
    shown = set(numbers)
    try:
        with warnings.catch_warnings(action="ignore"):
            statements: list[ast.AST] = list(ast.parse("".join(lines)).body)
    except (SyntaxError, ValueError):  # a notebook's cell with magics
        return shown
    while statements:
        statement = statements.pop()
        if not isinstance(statement, ast.stmt):
            continue
        first = min(s.lineno for s in (statement, *getattr(statement, "decorator_list", ())))
        span = range(first, (statement.end_lineno or first) + 1)
        if isinstance(statement, ast.FunctionDef) or not hasattr(statement, "body"):
            shown.update(span if any(number in numbers for number in span) else ())
        else:
            statements += ast.iter_child_nodes(statement)
    return shown
