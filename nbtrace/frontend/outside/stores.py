"""What a compiled call changes outside, once its program has run."""

import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbtrace.frontend.conversion import lift
from nbtrace.frontend.outside.reads import Recalled, Slots
from nbtrace.frontend.outside.watch import same_contents
from nbtrace.frontend.tensor import Tensor


class Store(NamedTuple):
    """`write(owner, key, value)`, with the owner in a slot. `read` gets the value back.

    An array has no key. If the function may leave some of its elements alone, it has in that place
    a `Recalled` copy, which the program reads in its stead.
    """

    write: Callable[[Any, Any, Any], None]
    read: Callable[[Any, Any], Any]
    owner: int
    key: Any
    label: str

    def commit(self, slots: Slots, value: Any) -> None:
        key = slots[self.key.slot] if type(self.key) is Recalled else self.key
        self.write(slots[self.owner], key, value)


def overwrite(array: Any, before: Any, value: Any) -> None:
    """Only what has changed, since another thread or process may be writing the other elements."""
    if type(array) is Tensor:
        array.write(lift(value))
    elif before is None or type(value) is not np.ndarray:
        array[...] = value
    else:
        bits = f"u{value.itemsize}"
        np.copyto(array, value, where=value.view(bits) != before.view(bits))


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    """Any `__setattr__` of the user's has had its say in the trace."""
    base: Any = threading.local if isinstance(owner, threading.local) else object
    (setattr if isinstance(owner, type) else base.__setattr__)(owner, name, value)


def unless_kept(store: Store, owner: Any, key: Any, value: Any) -> None:
    old = store.read(owner, key)
    if not (type(old) is type(value) is np.ndarray and same_contents(old, value)):
        store.write(owner, key, value)


_Access = tuple[Callable[..., None], Callable[..., Any]]
ITEM: _Access = operator.setitem, operator.getitem
ATTRIBUTE: _Access = _set_attribute, getattr
CONTENTS: _Access = overwrite, lambda array, _: array
