"""Python calls special methods without any hook seeing it, but those of a proxy are hooks."""

import operator
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from nbtrace.core.packages import is_users
from nbtrace.frontend.calls.resolver import has_python, is_function, is_singleton
from nbtrace.frontend.guards.journal import running
from nbtrace.frontend.guards.objects import CODE, MISSING, class_member, is_library_class, is_ours
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.deferred import Deferred, Proxy, deferred, target_of, unwrapped
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.frontend.tracers.unavailable import present

_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift divmod"
_OTHERS = (
    "lt le gt ge eq ne hash neg pos abs invert round floor ceil trunc bool int float complex index "
    "len iter next reversed contains getitem setitem delitem str repr format fspath call "
    "enter exit array array_ufunc array_function copy deepcopy"
)
SPECIAL_METHODS = frozenset(
    f"__{name}__"
    for name in (*_OTHERS.split(), *(side + x for x in _BINARY.split() for side in ("", "r", "i")))
)
# Python insists on a plain result of these.
_PLAIN_RESULTS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("__len__", "__index__", "__hash__"), operator.index),
    **dict.fromkeys(("__str__", "__repr__", "__format__", "__fspath__"), str),
    **{"__bool__": bool, "__int__": int, "__float__": float, "__array__": np.asarray},
}
# NumPy and `dataclasses` look for these on an object's class.
_SHOWN = ("__array_priority__", "__dataclass_fields__", "__match_args__")


class Hooks(Protocol):
    """What the parts of `calls` need of the whole. See `hooks.py`."""

    def callee(self, function: Any, is_used: bool = True) -> Any: ...
    def attribute(self, x: Any, name: str) -> Any: ...
    def set_attribute(self, x: Any, name: str, value: Any) -> None: ...
    def special(self, x: Any, name: str, /, *args: Any, **kwargs: Any) -> Any: ...


def _forwarding(name: str) -> Callable[..., Any]:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        result = _hooks_of(self).special(unwrapped(self), name, *args, **kwargs)
        if name in ("__iter__", "__reversed__"):  # Python goes on to call the result's `__next__`
            return hooked(_hooks_of(self), result)
        if name not in _PLAIN_RESULTS:
            return result
        own = deferred(result)
        return _PLAIN_RESULTS[name](own.specialised() if own else result)

    return method


def _hooks_of(proxy: Proxy) -> Hooks:
    return object.__getattribute__(proxy, "_hooks")


class _Forwarding(Proxy):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return own.kind if (own := deferred(self)) else target_of(self).__class__
        if name in ("__array__", "__copy__", "__deepcopy__"):  # libraries ask the object for these
            return object.__getattribute__(self, name)
        if name in ("__array_interface__", "__array_struct__"):
            raise AttributeError(name)
        return _hooks_of(self).attribute(unwrapped(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        _hooks_of(self).set_attribute(unwrapped(self), name, value)

    def __delattr__(self, name: str) -> None:
        _hooks_of(self).set_attribute(unwrapped(self), name, MISSING)


_CLASSES: weakref.WeakKeyDictionary[type, tuple[Any, type]] = weakref.WeakKeyDictionary()


def _class_for(kind: type) -> type:
    """It has just those special methods that `kind` has, since Python and NumPy ask which."""
    names = SPECIAL_METHODS.intersection(name for base in kind.__mro__ for name in vars(base))
    names |= {"__copy__", "__deepcopy__", *["__radd__"] * (kind in (str, list))}
    if _CLASSES.get(kind, (None,))[0] != names:
        own = {name: class_member(kind, name) for name in (*names, *_SHOWN)}
        members: dict[str, Any] = {x: None if own[x] is None else _forwarding(x) for x in names}
        members |= {x: own[x] for x in _SHOWN if type(own[x]) in (int, float, dict, tuple)}
        _CLASSES[kind] = names, type(kind.__name__, (_Forwarding,), {**members, "__slots__": ()})
        for pattern in (Mapping, Sequence):  # for `match`
            if issubclass(kind, pattern) and not issubclass(kind, str | bytes):
                pattern.register(_CLASSES[kind][1])
    return _CLASSES[kind][1]


def proxy(hooks: Hooks, target: Any) -> Any:
    new: Proxy = object.__new__(
        _class_for(target.kind if isinstance(target, Deferred) else type(target))
    )
    object.__setattr__(new, "_hooks", hooks)
    object.__setattr__(new, "_target", target)
    return new


PLAIN = frozenset({int, float, bool, str, type(None), np.ndarray, np.float64, ArrayTracer, Number})


def seen(x: Any) -> Any:
    """An object as the hooks take it: without its proxy, or else as the trace now sees it."""
    if type(x) in PLAIN:
        return x
    trace, x = current_trace(), present(x)
    return trace.inputs.view_of(unwrapped(x)) if trace else unwrapped(x)


def is_journalled(x: Any) -> bool:
    """Whether only the running program can say what this object holds. Eagerly, its journal can."""
    if deferred(x):
        return True
    run = running.get()
    return run is not None and id(x) in run.journal.objects and not current_trace()


def has_hidden_code(x: Any) -> bool:
    """Whether Python might, in using this object, run code or read state that a trace must see."""
    kind = type(x)
    if kind in PLAIN or kind is tuple or issubclass(kind, (Proxy, *CODE)):
        return False
    if kind is np.matrix:
        return True
    is_written_in_python = is_users(kind.__module__) or (
        is_library_class(kind) and not is_singleton(x)
    )
    if is_written_in_python and any(
        has_python(vars(base)[name])
        for base in kind.__mro__
        for name in SPECIAL_METHODS.intersection(vars(base))
    ):
        return True
    trace = current_trace()
    if trace is None:
        return is_journalled(x)
    if issubclass(kind, os.PathLike):
        return True  # it may be joined to deferred text
    return trace.inputs.is_itself(x) and not (is_ours(x) or is_function(x) or is_singleton(x))


def hooked(hooks: Hooks, x: Any) -> Any:
    """An object, in a proxy if it needs one."""
    return proxy(hooks, x) if has_hidden_code(x) else x
