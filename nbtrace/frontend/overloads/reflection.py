"""The builtins that ask about an object, or change it, by a name."""

import types
from typing import Any

from nbtrace.core.errors import users_frame
from nbtrace.frontend.calls import attributes, hooks
from nbtrace.frontend.calls.functions import instance_of
from nbtrace.frontend.calls.reflection import has_attribute, is_disguised, is_instance
from nbtrace.frontend.calls.sourceless import Scope
from nbtrace.frontend.calls.taints import pass_taint_on
from nbtrace.frontend.calls.texts import specialised
from nbtrace.frontend.guards.objects import MISSING, is_ours
from nbtrace.frontend.tracers.constants import mapped
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.deferred import unwrapped
from nbtrace.frontend.tracers.registry import When, overload
from nbtrace.frontend.tracers.unavailable import assigned


def _raw(*functions: Any) -> Any:
    return overload(*functions, when=When.RAW)


_raw(isinstance)(is_instance)


@_raw(type)
def _type(x: Any, *parts: Any) -> Any:
    if parts:
        members = {"__module__": _frame().f_globals.get("__name__"), **parts[1]}
        return hooks.defined(type(x, parts[0], members))
    return x.__class__ if is_ours(assigned(x)) else type(x)


@_raw(getattr)
def _getattr(x: Any, name: Any, *default: Any) -> Any:
    try:
        return hooks.attribute(x, specialised(name))
    except AttributeError:
        if default:
            return default[0]
        raise


@_raw(hasattr)
def _hasattr(x: Any, name: Any) -> bool:
    if is_disguised(x):
        return has_attribute(x, name)
    return assigned(_getattr(x, name, MISSING)) is not MISSING


_raw(setattr)(lambda x, name, value: hooks.set_attribute(x, specialised(name), value))
_raw(delattr)(lambda x, name: hooks.set_attribute(x, specialised(name), MISSING))


@_raw(vars)
def _vars(*x: Any) -> Any:
    return hooks.attribute(x[0], "__dict__") if x else _frame().f_locals


@_raw(id)
def _id(x: Any) -> int:
    trace = current_trace()
    return id(trace.inputs.original(x) if trace else x)


# What a class's own `__getattribute__`, `__setattr__` or metaclass passes on.
_raw(object.__getattribute__)(lambda x, name: attributes.own_attribute(hooks, x, name))
_raw(object.__setattr__)(lambda x, name, value: attributes.set_own_attribute(hooks, x, name, value))
_raw(object.__delattr__)(lambda x, name: attributes.set_own_attribute(hooks, x, name, MISSING))
_raw(type.__call__)(lambda kind, *args, **kwargs: instance_of(hooks, kind, *args, **kwargs))


def _frame() -> types.FrameType:
    frame = users_frame()[0]
    assert frame
    return frame


def _running_text(function: Any) -> Any:
    def run(source: Any, outer: Any = None, inner: Any = None) -> Any:
        if outer is None:
            outer, inner = _frame().f_globals, _frame().f_locals if inner is None else inner
        if not current_trace():
            pass_taint_on(function, [source], result := function(source, outer, inner))
            return result
        scope = Scope(hooks)
        own = scope.namespace(outer)
        own["__name__"] = _frame().f_globals.get("__name__")
        names = own if inner is None else _Locals(scope, inner, own)
        return scope.run(lambda: function(specialised(source), own, names))

    return run


class _Locals(dict[str, Any]):
    def __init__(self, scope: Scope, inner: Any, outer: Any) -> None:
        self._scope, self._inner, self._outer = scope, inner, outer

    def __missing__(self, name: str) -> Any:
        return self._scope.wrap(self._inner[name]) if name in self._inner else self._outer[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._inner[name] = mapped(unwrapped, value)


for _function in (eval, exec):
    _raw(_function)(_running_text(_function))
