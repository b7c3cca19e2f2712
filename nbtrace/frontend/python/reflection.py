"""Code that asks what a value is, or has, gets the answer for what its stand-in stands for."""

import functools
import types
import typing
from abc import ABCMeta
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.frontend.columns.held import Opaque
from nbtrace.frontend.columns.series import Labelled
from nbtrace.frontend.python.unavailable import available
from nbtrace.frontend.tracer import Form, Tracer

_STAND_INS = (Tracer, Labelled, Opaque)


def is_disguised(x: Any) -> bool:
    """A Tensor is itself, in the plain function too."""
    return issubclass(type(x), Tracer) and x.form is not Form.TENSOR


def type_of(function: Callable[[Any], Any], x: Any) -> Any:
    """`type(x)`, unless the user has given that name to another function."""
    return x.__class__ if function is type and isinstance(available(x), _STAND_INS) else function(x)


def is_instance(x: Any, kinds: Any) -> bool:
    """An abstract class would also find the stand-in's own methods, as a scalar's `__iter__`."""
    if not is_disguised(x):
        return isinstance(x if type(x) is list else available(x), kinds)
    if typing.get_origin(kinds) in (typing.Union, types.UnionType):
        kinds = typing.get_args(kinds)
    if type(kinds) is tuple:
        return any(is_instance(x, kind) for kind in kinds)
    if isinstance(kinds, ABCMeta):
        x = _specimen(x.__class__)
    return isinstance(x, kinds)


def _specimen(kind: type) -> Any:
    return np.empty((0, 0)) if kind is np.ndarray else kind()


@functools.cache
def _names(kind: type) -> frozenset[str]:
    """NumPy still lists some names that it has removed."""
    return frozenset(name for name in dir(kind) if hasattr(_specimen(kind), name))


def has_attribute(x: Any, name: str) -> bool:
    return name in _names(x.__class__) if is_disguised(x) else hasattr(x, name)


def attribute(x: Any, name: str, *default: Any) -> Any:
    return getattr(Disguise(x) if is_disguised(x) else x, name, *default)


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
