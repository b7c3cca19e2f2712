"""Special methods, as an operator or a builtin calls them."""

import copy
import functools
import operator
import types
from collections import deque
from typing import Any

from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls.attributes import member_of
from nbtrace.frontend.calls.effects import at_run_time
from nbtrace.frontend.calls.proxies import Hooks, hooked, seen
from nbtrace.frontend.calls.sites import Manner
from nbtrace.frontend.calls.texts import ASKS, Text, specialised, text_of
from nbtrace.frontend.guards.journal import running
from nbtrace.frontend.guards.objects import (
    BY_VALUE,
    MISSING,
    class_member,
    contents_of,
    is_plain_object,
)
from nbtrace.frontend.tracers.constants import mapped
from nbtrace.frontend.tracers.context import active_trace, current_trace
from nbtrace.frontend.tracers.deferred import deferred

_CONTAINERS = (list, dict, set, deque)
_MAKING_TEXT = ("__add__", "__radd__", "__mul__", "__mod__")


def special(hooks: Hooks, x: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    x, args = seen(x), tuple(map(seen, args))
    late = deferred(x)
    kind = late.kind if late else type(x)
    member = member_of(kind, name)
    if kind is str and name in _MAKING_TEXT:
        return text_of(hooks, _prefixed if member is MISSING else member, x, *args)
    if late and (isinstance(late, Text) or (name == "__hash__" and issubclass(kind, BY_VALUE))):
        return operator.methodcaller(name, *mapped(specialised, args))(late.specialised())
    if member is MISSING:  # every proxy has these
        if name == "__radd__":
            return hooks.callee(operator.add)(*args, x)
        return _copy(hooks, x, *args)
    if name == "__iter__" and _is_taken_whole(x, kind):
        return iter(hooks.callee(tuple)(x))
    if member is class_member(object, name) and name not in ASKS.values():
        return member(x, *args)
    if not hasattr(type(member), "__get__") or isinstance(member, staticmethod):
        return hooks.callee(getattr(member, "__func__", member))(*args, **kwargs)
    gives_itself = late and name in ("__iadd__", "__ior__") and kind in _CONTAINERS
    is_used = not gives_itself and name not in ("__setitem__", "__delitem__")
    result = hooks.callee(types.MethodType(member, x), is_used)(*args, **kwargs)
    return x if gives_itself else result


def _is_taken_whole(x: Any, kind: type) -> bool:
    """A block is traced without making its calls, so a loop that took items there would not end."""
    if deferred(x):
        return kind in _CONTAINERS or current_interpreter().scope is not active_trace().stage
    run = running.get()
    return bool(run and not current_trace() and run.journal.awaits(tuple, x))


def _prefixed(text: Any, prefix: Any) -> Any:
    return prefix + text


def _copy(hooks: Hooks, x: Any, memo: dict[int, Any] | None = None) -> Any:
    """What `copy`, or with a `memo` `deepcopy`, makes of an object that has no method for that."""
    kind: Any = type(x)
    if not is_plain_object(kind) or isinstance(x, list | dict | set | tuple):
        return at_run_time(hooks, copy.deepcopy, (x,), {}, Manner(only_looks=True))
    new, trace = kind.__new__(kind), current_trace()
    for name, value in (trace.objects.attributes(x) if trace else contents_of(x)).items():
        if value is not MISSING:
            part = mapped(functools.partial(hooked, hooks), value) if memo is not None else None
            object.__setattr__(new, name, value if memo is None else copy.deepcopy(part, memo))
    return new
