"""The hooks that converted code calls. It has this module in the closure variable `__nbtrace__`."""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from nbtrace.core.primitive import EVALUATE, current_interpreter, is_staging
from nbtrace.frontend.calls import attributes, callees, operators
from nbtrace.frontend.calls.caches import unless_cached  # noqa: F401
from nbtrace.frontend.calls.effects import at_run_time
from nbtrace.frontend.calls.folding import as_key
from nbtrace.frontend.calls.proxies import PLAIN, has_hidden_code, hooked, seen
from nbtrace.frontend.calls.reflection import Disguise, is_disguised
from nbtrace.frontend.calls.resolver import Answer, is_convertible, is_function, resolve
from nbtrace.frontend.calls.sites import Manner
from nbtrace.frontend.calls.subscripts import Updatable, subscripted
from nbtrace.frontend.calls.tables import as_table
from nbtrace.frontend.calls.texts import specialised, text_of
from nbtrace.frontend.flow import branching, copies, exits, looping
from nbtrace.frontend.flow.branching import (  # noqa: F401
    block,
    chain,
    either,
    if_,
    not_,
    proceed,
    result,
    returns,
    truth,
)
from nbtrace.frontend.flow.looping import while_  # noqa: F401
from nbtrace.frontend.flow.raising import (  # noqa: F401
    exception,
    is_ours_to_handle,
    may_handle,
    not_for_handlers,
    refuse_to_handle,
)
from nbtrace.frontend.flow.snapshots import iterated
from nbtrace.frontend.guards.journal import running
from nbtrace.frontend.guards.objects import MISSING, class_member, is_ours
from nbtrace.frontend.tracers import constants
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.constants import adopted  # noqa: F401
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.deferred import Proxy, deferred, unwrapped
from nbtrace.frontend.tracers.dispatch import plugin_of
from nbtrace.frontend.tracers.leftovers import note_holder
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.frontend.tracers.registry import REGISTERED, F, overridden
from nbtrace.frontend.tracers.unavailable import Maybe, available, is_growing, is_grown, present
from nbtrace.ir.scopes import setting

_hooks: Any = sys.modules[__name__]

BREAKS, CONTINUES = exits.certain(exits.BREAK), exits.certain(exits.CONTINUE)

callee = functools.partial(callees.callee, _hooks)
without_overload = functools.partial(callees.without_overload, _hooks)
special = functools.partial(operators.special, _hooks)
key = as_key


def convert(function: Any) -> Any:
    """What a transform calls in place of the user's function."""
    if current_trace() or constants.is_tracking():
        return callee(function)
    if current_interpreter() is EVALUATE and running.get() is None:
        return function

    def run(*args: Any, **kwargs: Any) -> Any:
        return constants.leaving_plain_arrays(
            copies.checked, lambda: callee(function)(*args, **kwargs)
        )

    return run


def register(foreign: Any) -> Callable[[F], F]:
    """A decorator: its function is called in place of `foreign`, wherever an argument is traced.

    So a model can call what nbtrace does not know, unedited. The overload is traced like any other
    code. Inside it, `foreign` is itself again.
    """
    if not callable(foreign):
        raise TypeError(f"register needs the function to overload, not {type(foreign).__name__}")

    def decorate(own: F) -> F:
        def run(*args: Any, **kwargs: Any) -> Any:
            with setting(overridden, (*overridden.get(), foreign)):
                return convert(own)(*args, **kwargs)

        REGISTERED[foreign] = run
        return own

    return decorate


# Attributes


def attribute(x: Any, name: str) -> Any:
    return attributes.attribute(_hooks, seen(x), name)


def set_attribute(x: Any, name: str, value: Any) -> None:
    attributes.set_attribute(_hooks, seen(x), name, unwrapped(value))


def of(x: Any) -> Any:
    """What has the attributes of `x`, as the trace sees them."""
    if type(x) is types.ModuleType and not current_trace():
        return x
    if is_disguised(x := present(x)):
        return Disguise(x)
    return _Attributes(x) if attributes.is_tracked(x := seen(x)) else x


class _Attributes:
    __slots__ = ("owner",)

    def __init__(self, owner: Any) -> None:
        object.__setattr__(self, "owner", owner)

    def __getattribute__(self, name: str) -> Any:
        return attribute(object.__getattribute__(self, "owner"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        set_attribute(object.__getattribute__(self, "owner"), name, value)

    def __delattr__(self, name: str) -> None:
        set_attribute(object.__getattribute__(self, "owner"), name, MISSING)


target = _Attributes


def defined(kind: type) -> type:
    if trace := current_trace():
        trace.objects.defined(kind)
    return kind


# Operators and subscripts


def operand(x: Any) -> Any:
    """What Python applies an operator to or unpacks, in the place of `x`."""
    return available(x) if type(x) is list and (is_grown(x) or is_growing(x)) else as_a_whole(x)


def term(x: Any) -> Any:
    """As `operand`, for arithmetic. That joins and repeats lists, whatever is in them."""
    if type(x) in PLAIN:
        return x
    return available(x) if is_growing(x) else as_a_whole(x)


def as_a_whole(x: Any) -> Any:
    """As `operand`, for the hooks that can take a list with `Items` in it."""
    if type(x) in PLAIN:
        return x
    x = seen(x)
    if type(x) is types.FunctionType:
        return as_key(x)
    return hooked(_hooks, x)


def for_(items: Any, *blocks: Any) -> Any:
    return looping.for_(as_table(_hooks, items), *blocks)


def listed(items: Any, *parts: Any) -> Any:
    return looping.listed(as_table(_hooks, items), *parts)


def unpacked(items: Any) -> Any:
    """For a loop that unpacks each item."""
    is_plain = type(items := as_a_whole(items)) not in (list, tuple) or not any(
        map(has_hidden_code, items[:1])
    )
    return items if is_plain else [*map(operand, items)]


def binary(left: Any, name: str, right: Any) -> Any:
    if name in ("mod", "imod") and isinstance(left, str):
        return text_of(_hooks, operator.mod, left, right)
    if type(left) is list and name == "iadd" and (is_grown(left) or is_growing(left)):
        return operator.iadd(left, term(right))
    if plugin := plugin_of(left):
        left = plugin.operand(left)
    return unwrapped(getattr(operator, f"__{name}__")(term(left), term(right)))


def in_turn(value: Any, *steps: Any) -> Any:
    """A long chain of operators. Each step is an operator's name, and what gives its operand."""
    for name, right in zip(steps[::2], steps[1::2], strict=True):
        value = binary(value, name, right())
    return value


def contains(item: Any, container: Any) -> Any:
    container = operand(iterated(container))
    if type(container) in (list, tuple) and is_convertible(class_member(type(item), "__eq__")):
        return any(x is item or operand(item) == operand(x) for x in container)
    if issubclass(type(container), Proxy) and hasattr(type(container), "__contains__"):
        return special(container, "__contains__", item)
    return (
        item if type(container) in (list, tuple) and type(item) is str else as_key(item)
    ) in container


def indexable(x: Any) -> Any:
    if type(x) is ArrayTracer:
        return x
    plugin = plugin_of(x := present(x))
    return subscripted(as_a_whole(plugin.operand(x) if plugin else x))


def indexed_target(x: Any) -> Any:
    note_holder(x)
    return indexable(x)


def updatable(holder: Any) -> Any:
    return Updatable(holder, operand)


def is_(left: Any, right: Any) -> Any:
    for x, other in ((left, right), (right, left)):
        if type(x) is Maybe and other is None and x.is_else_none:
            return not_(Number(x.presence))
    left, right = seen(left), seen(right)
    if deferred(left) and deferred(right) and left is not right:
        return at_run_time(_hooks, operator.is_, (left, right), {}, Manner(only_looks=True))
    if (trace := current_trace()) and all(callable(x) and is_function(x) for x in (left, right)):
        left, right = map(trace.inputs.original, (left, right))
    return branching.is_(left, right)


def is_not(left: Any, right: Any) -> Any:
    return not_(is_(left, right))


def and_(first: Any, second: Callable[[], Any]) -> Any:
    return either(as_a_whole(first), second, lambda: first)


def or_(first: Any, second: Callable[[], Any]) -> Any:
    return either(as_a_whole(first), lambda: first, second)


def subject(x: Any) -> Any:
    """Of a `match`, whose `case True` asks `is`."""
    x = specialised(operand(x))
    if type(x) in (list, tuple) and any(map(has_hidden_code, available(x))):
        return type(x)(map(operand, x))
    return bool(x) if isinstance(available(x), bool) else x


class boxed:
    """A dotted name of a pattern, which is read only if the match gets as far."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    value = property(lambda self: self._read())


# Text

_CONVERSIONS = {"s": str, "r": repr, "a": ascii, "f": format}


def text(conversion: str, *args: Any) -> Any:
    return text_of(_hooks, _CONVERSIONS[conversion], *args)


def joined(*parts: Any) -> Any:
    return text_of(_hooks, "".join, parts)


# `with`


class managed:
    """A manager whose methods go through the hooks, and that cannot swallow a refusal."""

    def __init__(self, manager: Any, is_used: bool = True) -> None:
        self._manager, self._is_used = seen(manager), is_used
        if not all(hasattr(self._manager.__class__, x) for x in ("__enter__", "__exit__")):
            kind = self._manager.__class__.__name__
            raise TypeError(f"{kind!r} object does not support the context manager protocol")

    def _method(self, name: str) -> Any:
        return types.MethodType(attributes.member_of(self._manager.__class__, name), self._manager)

    def __enter__(self) -> Any:
        if not is_ours(self._manager) or deferred(self._manager):
            may_handle()
        return callee(self._method("__enter__"), self._is_used)()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        method = self._method("__exit__")
        is_later = is_staging() and (
            deferred(seen(self._manager)) or resolve(method.__func__) is Answer.RUN
        )
        if is_ours_to_handle(error) and is_later:
            return False
        is_handled = callee(method, False)(kind, error, None if is_later else traceback)
        if error is None or is_ours_to_handle(error) or not is_handled:
            return False
        refuse_to_handle(error)
        return True
