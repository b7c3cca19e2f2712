"""Kinds of outside objects, and the one way to list what an object holds."""

import array
import contextlib
import datetime
import decimal
import enum
import fractions
import io
import operator
import pathlib
import re
import types
from collections import deque
from typing import Any

import numpy as np

from nbtrace.core.packages import CONVERTED_AT_NEED, is_users, library_of, package_of

MISSING = object()

# These cannot change, so an equal one is as good as the same one.
BY_VALUE: tuple[type, ...] = (
    *(type(None), bool, str, bytes, range, np.dtype, enum.Enum, type(...), re.Pattern),
    *(pathlib.PurePath, fractions.Fraction, decimal.Decimal, datetime.date, datetime.timedelta),
    np.datetime64,
)
NUMBERS = (int, float, complex, np.number, np.bool_)
CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, np.ufunc)

# A search through what objects refer to stops at these.
DEAD_ENDS = (*BY_VALUE, *NUMBERS, types.FrameType, types.TracebackType, types.CodeType)

# These hold bytes, and no other objects.
BUFFERS = (np.ndarray, bytearray, array.array, io.StringIO, io.BytesIO)

# The standard library's classes whose instances only hold attributes. The last is `threading`'s.
_NAMESPACES = ("SimpleNamespace", "Namespace", "_local")


# Flags of a class, which tell one that a `class` statement has made from one that is compiled.
# These classes of `collections` only pass on to containers, and are converted like a user's.
WRAPPING = ("ChainMap",)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_python_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def is_plain_object(kind: type) -> bool:
    """Whether all the state of its instances is in attributes, which converted code changes."""
    if kind.__module__ == "collections" and kind.__name__ in WRAPPING:
        return True
    if not (is_python_class(kind) and is_users(kind.__module__)):
        return kind.__name__ in _NAMESPACES
    return any("__dict__" in vars(base) or "__slots__" in vars(base) for base in kind.__mro__)


def is_library_class(kind: Any) -> bool:
    """Whether a converted library has written it in Python, with no compiled base but `object`."""
    if not isinstance(kind, type) or library_of(kind.__module__) not in CONVERTED_AT_NEED:
        return False
    return all(map(is_python_class, kind.__mro__[:-1]))


def is_ours(thing: Any) -> bool:
    """Whether it is a function, a class or an instance of nbtrace's."""
    if type(thing) is types.FunctionType:
        if thing.__globals__ is vars(contextlib):  # what `contextmanager` made of a generator
            return is_ours(getattr(thing, "__wrapped__", None))
        return package_of(thing.__globals__.get("__name__")) == "nbtrace"
    kind = thing if issubclass(type(thing), type) else type(thing)
    return package_of(kind.__module__) == "nbtrace"


def cell_contents(cell: types.CellType, default: Any = MISSING) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return default


def class_member(kind: type, name: str) -> Any:
    """What a class or its bases define under a name, or MISSING. No descriptor runs."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def slot_names(kind: type) -> list[str]:
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def attributes_of(holder: Any) -> dict[str, Any]:
    """An object's own attributes by their names. A slot that is not set has MISSING."""
    slots = {name: getattr(holder, name, MISSING) for name in slot_names(type(holder))}
    return slots | dict(getattr(holder, "__dict__", {}))


def contents_of(holder: Any) -> Any:
    """A shallow copy of what an object holds: a dict by keys or names, or else a list."""
    if isinstance(holder, types.CellType):
        return {"cell_contents": cell_contents(holder)}
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, io.StringIO | io.BytesIO):
        return [] if holder.closed else [holder.getvalue(), holder.tell()]
    if isinstance(holder, np.ndarray | bytearray | array.array):
        is_array = issubclass(type(holder), np.ndarray)  # whose class may have its own `tobytes`
        return [np.ndarray.tobytes(holder) if is_array else bytes(holder)]  # type: ignore[arg-type]
    if isinstance(holder, list | set | deque):
        return list(holder)
    return attributes_of(holder)


def has_contents(holder: Any, before: Any) -> bool:
    """Whether it still holds the very objects that `contents_of` gave."""
    now = contents_of(holder)
    if isinstance(now, dict):
        return now.keys() == before.keys() and all(now[key] is before[key] for key in now)
    compare = operator.eq if isinstance(holder, BUFFERS) else operator.is_
    return len(before) == len(now) and all(map(compare, before, now))
