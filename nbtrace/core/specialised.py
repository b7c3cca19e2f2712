"""Write a Python function for one case, where a general one would spend its time on deciding.

The fixed cost of a compiled call is made of such functions. Whatever they need enters as a
constant under a made-up name, so no text of the user's ever becomes source.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

# The same text serves every size of a signature, and Python takes long to compile it.
_compiled = functools.lru_cache(64)(functools.partial(compile, filename=__file__, mode="exec"))


class CodeWriter:
    def __init__(self, *parameters: str) -> None:
        self._lines = [f"def specialised({', '.join(parameters)}):"]
        self._constants: dict[str, Any] = {}
        self._serials = itertools.count()

    def constant(self, value: Any) -> str:
        name = f"c{next(self._serials)}"
        self._constants[name] = value
        return name

    def variable(self, expression: str = "") -> str:
        """A new local, with the value of `expression` if there is one."""
        name = f"v{next(self._serials)}"
        if expression:
            self.add(f"{name} = {expression}")
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def add(self, *lines: str) -> None:
        self._lines += [f"    {line}" for line in lines]

    def function(self) -> Callable[..., Any]:
        exec(_compiled("\n".join(self._lines)), self._constants)
        return self._constants.pop("specialised")  # left there, it would be a cycle


def as_tuple(expressions: Iterable[str]) -> str:
    return f"({''.join(f'{expression}, ' for expression in expressions)})"
