"""The properties and operators of a user's objects, which Python would call unconverted."""

import inspect
import types
from collections.abc import Callable
from typing import Any

from nbtrace.core.packages import is_users
from nbtrace.frontend.columns.calls import Plain, is_plain
from nbtrace.frontend.context import followed

_OPERATORS = "add sub mul truediv pow matmul getitem setitem"


def has_method(x: Any, name: str) -> bool:
    kind = type(x)
    return is_users(kind.__module__) and type(getattr(kind, name, None)) is types.FunctionType


def operand(x: Any, method: str) -> Any:
    """On the left of an operator. What the method declines goes on to Python's own rules."""
    if method == "__matmul__" and is_plain(x):
        return Plain(x)
    return _Operand(x) if has_method(x, method) else x


class _Operand:
    def __init__(self, thing: Any) -> None:
        self.thing = thing


def _operator(name: str) -> Callable[..., Any]:
    def method(self: _Operand, *others: Any) -> Any:
        result = followed(getattr(type(self.thing), f"__{name}__"))(self.thing, *others)
        if result is NotImplemented and hasattr(others[0], f"__r{name}__"):
            return getattr(others[0], f"__r{name}__")(self.thing)
        return result

    return method


for _name in _OPERATORS.split():
    setattr(_Operand, f"__{_name}__", _operator(_name))


class Properties:
    """In eager code, `hooks.of(x)` for an object that has some."""

    def __init__(self, thing: Any) -> None:
        object.__setattr__(self, "thing", thing)

    def __getattribute__(self, name: str) -> Any:
        thing = object.__getattribute__(self, "thing")
        member = inspect.getattr_static(type(thing), name, None)
        if type(member) is property and member.fget:
            return followed(member.fget)(thing)
        return getattr(thing, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "thing"), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(object.__getattribute__(self, "thing"), name)


def has_properties(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if is_users(base.__module__))
    return any(type(member) is property for base in bases for member in vars(base).values())
