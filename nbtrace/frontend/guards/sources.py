"""Where a value from outside came from, and what later calls must find there.

Both are small records, which can be printed, and which write their own line of the function that
checks a call: `Attr(Item(globals, "cfg"), "k")` reads `cfg.k` again.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from nbtrace.core.errors import printable
from nbtrace.core.pytree import typed_key
from nbtrace.core.specialised import CodeWriter
from nbtrace.frontend.guards.objects import BY_VALUE, MISSING, NUMBERS


@dataclass(frozen=True, eq=False)
class Source:
    """The label is the user's name for it. A `Recorder` makes only one record of each kind."""

    label: str

    @property
    def step(self) -> tuple[Callable[..., Any], tuple["Source", ...]] | None:
        """The function that reads it, and the sources of that function's arguments."""
        return None


# A call's `(args, kwargs)`, and the list of their leaves.
ARGUMENTS, LEAVES = Source("the arguments"), Source("the arguments")


@dataclass(frozen=True, eq=False)
class Constant(Source):
    value: Any = field(repr=False)


ABSENT = Constant("nothing", MISSING)


@dataclass(frozen=True, eq=False)
class Attr(Source):
    """An attribute, or MISSING."""

    owner: Source
    name: Constant

    step = property(lambda self: (getattr, (self.owner, self.name, ABSENT)))


@dataclass(frozen=True, eq=False)
class Item(Source):
    """An entry of a dict, or MISSING."""

    owner: Source
    key: Constant

    step = property(lambda self: (dict.get, (self.owner, self.key, ABSENT)))


@dataclass(frozen=True, eq=False)
class Call(Source):
    """A pure function of other sources."""

    function: Callable[..., Any]
    operands: tuple[Source, ...]

    step = property(lambda self: (self.function, self.operands))


class Test(Protocol):
    def holds(self, value: Any) -> bool: ...

    def fails(self, code: CodeWriter, name: str) -> str:
        """An expression that is true unless the variable `name` passes."""


@dataclass(frozen=True)
class Is:
    thing: Any

    def holds(self, value: Any) -> bool:
        return value is self.thing

    def fails(self, code: CodeWriter, name: str) -> str:
        return f"{name} is not {code.constant(self.thing)}"


@dataclass(frozen=True)
class Equals:
    """Of the same type too, so that 1 is not 1.0."""

    thing: Any

    def holds(self, value: Any) -> bool:
        return value is self.thing or typed_key(value) == typed_key(self.thing)

    def fails(self, code: CodeWriter, name: str) -> str:
        return f"{name} is not {code.constant(self.thing)} and not {code.call(self.holds, name)}"


@dataclass(frozen=True)
class Gives:
    """A function of the value, such as its length, has this result."""

    function: Callable[[Any], Any]
    result: Any

    def holds(self, value: Any) -> bool:
        return self.function(value) == self.result

    def fails(self, code: CodeWriter, name: str) -> str:
        return f"{code.call(self.function, name)} != {code.constant(self.result)}"


@dataclass(frozen=True)
class Matches:
    """`compare(value, snapshot)` is true."""

    compare: Callable[[Any, Any], bool]
    snapshot: Any = field(repr=False)

    def holds(self, value: Any) -> bool:
        return self.compare(value, self.snapshot)

    def fails(self, code: CodeWriter, name: str) -> str:
        return f"not {code.call(self.compare, name, code.constant(self.snapshot))}"


@dataclass(frozen=True)
class Guard:
    source: Source
    test: Test


def same_contents(array: np.ndarray, snapshot: np.ndarray) -> bool:
    """Compare bit for bit, so that NaN equals itself and -0.0 is not 0.0."""
    array = np.asarray(array)
    if array.shape != snapshot.shape or array.dtype != snapshot.dtype:
        return False
    if array.dtype.kind not in "biuf" or array.itemsize > 8 or array.size < 1024:
        return array.tobytes() == snapshot.tobytes()
    bits = f"u{array.itemsize}"
    return np.array_equal(array.view(bits), snapshot.view(bits))


def checksum_of(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


def child_label(label: str, key: Any) -> str:
    if isinstance(key, str):
        return f"{label}.{printable(key)}"
    return f"{label}[{key if isinstance(key, BY_VALUE + NUMBERS) else type(key).__name__}]"
