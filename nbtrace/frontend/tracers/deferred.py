"""Objects that traced code holds only through a proxy. Some exist only once the program runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

# From the values of a template's operands, of which it takes its own, to the object.
Builder = Callable[[Iterator[np.ndarray]], Any]


class Deferred(ABC):
    """An object that is no array, and that traced code holds only through a `Proxy`."""

    kind: type

    @abstractmethod
    def builder(self, template: Any) -> Builder:
        """How to get it at run time. Its parts are added to the `Template`."""

    @abstractmethod
    def specialised(self) -> Any:
        """The object itself, which later calls must share; or else a refusal."""


class Proxy:
    """Passes all that is done with it to the hooks. See `calls/proxies.py`."""

    __slots__ = ("_hooks", "_target")


def target_of(x: Any) -> Any:
    return object.__getattribute__(x, "_target") if issubclass(type(x), Proxy) else x


def deferred(x: Any) -> Deferred | None:
    target = target_of(x)
    return target if target is not x and issubclass(type(target), Deferred) else None


def unwrapped(x: Any) -> Any:
    """The object behind a proxy, if it exists yet."""
    return x if not issubclass(type(x), Proxy) or deferred(x) else target_of(x)
