"""What a compiled call changes outside once its program has run, and what it returns."""

import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbtrace.frontend.guards.recorder import Values
from nbtrace.frontend.guards.sources import Source, same_contents
from nbtrace.runtime.writes import store_changes


class Recalled(NamedTuple):
    """In place of a leaf that is returned or stored: whatever this source holds."""

    source: Source


class Repeated(NamedTuple):
    """In place of a leaf that is the same object as an earlier one."""

    position: int


class Computed(NamedTuple):
    """In place of a leaf that is an object which the program has got from Python."""

    key: object


class Stowed(NamedTuple):
    """An array in its rooms. Its sizes along these axes are the next outputs."""

    form: Any
    axes: tuple[int, ...]


class Listed(NamedTuple):
    """A list of items that are built alike. Each of their leaves is a column, or a constant."""

    structure: Any
    leaves: tuple[Any, ...]


class IfPresent:
    """In place of a tensor that the plain function may have as None. A further output says."""


class Before(Source):
    """The key of a write to a part of an array. A call may keep a copy of that array under it."""


class Store(NamedTuple):
    """`write(owner, key, value)`. `read` gets the value back.

    An array has no key. If the function may leave some of its elements alone, it has in that place
    a `Recalled` copy, which the program reads in its stead.
    """

    write: Callable[[Any, Any, Any], None]
    read: Callable[[Any, Any], Any]
    owner: Source
    key: Any
    label: str

    def commit(self, values: Values, value: Any) -> None:
        key = values[self.key.source] if type(self.key) is Recalled else self.key
        key = values.get(key) if type(key) is Before else key
        self.write(values[self.owner], key, value)


def overwrite(array: Any, before: Any, value: Any) -> None:
    """The value is None if the program has stored it."""
    if hasattr(type(array), "is_tensor"):
        array.write(value.value if hasattr(type(value), "is_settled") else np.array(value))
    elif value is not None:
        store_changes(array, before if type(value) is np.ndarray else None, value)


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    """Any `__setattr__` of the user's has had its say in the trace."""
    base: Any = threading.local if isinstance(owner, threading.local) else object
    (setattr if isinstance(owner, type) else base.__setattr__)(owner, name, value)


def unless_kept(store: Store, owner: Any, key: Any, value: Any) -> None:
    """Store a new array, unless it has the contents of the one that is there."""
    old = store.read(owner, key)
    if not (type(old) is type(value) is np.ndarray and same_contents(old, value)):
        store.write(owner, key, value)


def has_own(owner: Any, name: str) -> bool:
    return name in getattr(owner, "__dict__", (name,))


def _set_if_taken(owner: Any, name: str, pair: tuple[Any, Any]) -> None:
    if pair[0]:
        _set_attribute(owner, name, pair[1])


_Access = tuple[Callable[..., None], Callable[..., Any]]
ITEM: _Access = operator.setitem, operator.getitem
ATTRIBUTE: _Access = _set_attribute, getattr
# For an attribute that only some paths set, and that is otherwise the class's. It takes a flag too.
OPTIONAL: _Access = _set_if_taken, lambda owner, name: (has_own(owner, name), getattr(owner, name))
CONTENTS: _Access = overwrite, lambda array, _: array
