"""Code that asks what a value is, or has, gets the answer for what its tracer stands for."""

import functools
import types
import typing
from abc import ABCMeta
from typing import Any

import numpy as np

from nbtrace.core.errors import library_location, unsupported
from nbtrace.frontend.tracers.deferred import Proxy
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.unavailable import available


def is_disguised(x: Any) -> bool:
    """A Tensor is itself, in the plain function too."""
    return issubclass(type(x), Tracer) and x.form is not Form.TENSOR


def is_instance(x: Any, kinds: Any) -> bool:
    """An abstract class would also find the tracer's own methods, as a scalar's `__iter__`."""
    if not is_disguised(x) and not _passes_for_an_array(x):
        is_plain = type(x) is list or issubclass(type(x), Proxy)
        return isinstance(x if is_plain else available(x), kinds)
    if typing.get_origin(kinds) in (typing.Union, types.UnionType):
        kinds = typing.get_args(kinds)
    if type(kinds) is tuple:
        return any(is_instance(x, kind) for kind in kinds)
    if x.form is Form.TENSOR:
        x = _specimen(np.ndarray)
    elif isinstance(kinds, ABCMeta):
        x = _specimen(x.__class__)
    return isinstance(x, kinds)


def _passes_for_an_array(x: Any) -> bool:
    """A Tensor does so inside NumPy and SciPy, which would have made an array of it."""
    inner = issubclass(type(x), Tracer) and library_location()[1]
    return bool(inner and inner.file.startswith(("numpy", "scipy")))


def _specimen(kind: type) -> Any:
    return np.empty((0, 0)) if kind is np.ndarray else kind()


@functools.cache
def _names(kind: type) -> frozenset[str]:
    """NumPy still lists some names that it has removed."""
    return frozenset(name for name in dir(kind) if hasattr(_specimen(kind), name))


def has_attribute(tracer: Any, name: str) -> bool:
    return name in _names(tracer.__class__)


class Disguise:
    """`hooks.of(x)` for a tracer, whose own attributes are none of the user's."""

    __slots__ = ("tracer",)

    def __init__(self, tracer: Tracer) -> None:
        object.__setattr__(self, "tracer", tracer)

    def __getattribute__(self, name: str) -> Any:
        tracer = _owner(self, name)
        try:
            return getattr(tracer, name)
        except AttributeError:
            cause = f"`{tracer.__class__.__name__}.{name}` cannot be traced."
            raise unsupported(cause, "Use a NumPy function, or do this outside.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_owner(self, name), name, value)


def _owner(disguise: Disguise, name: str) -> Tracer:
    tracer = object.__getattribute__(disguise, "tracer")
    if name not in _names(kind := tracer.__class__):
        raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
    return tracer
