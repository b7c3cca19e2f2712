"""Calls of pure functions. They run while tracing, on whatever later calls are sure to share."""

import copy
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.core.packages import CONVERTED_AT_NEED
from nbtrace.core.primitive import current_interpreter, is_staging
from nbtrace.frontend.calls.effects import at_run_time, call_later
from nbtrace.frontend.calls.functions import note_failure
from nbtrace.frontend.calls.lending import TakesNoTracer, on_plain_arrays
from nbtrace.frontend.calls.libraries import converted_call, needs_conversion, python_of
from nbtrace.frontend.calls.proxies import Hooks, hooked, seen
from nbtrace.frontend.calls.reading import is_opaque, on_outside_objects, watched
from nbtrace.frontend.calls.resolver import (
    CHANGING,
    GENERIC,
    LOOKING_INSIDE,
    Answer,
    is_function,
    only_holds,
    package_name,
    resolve,
)
from nbtrace.frontend.calls.sealing import Foreign, may_be_discrete, on_plain_values
from nbtrace.frontend.calls.sites import Manner, site_of
from nbtrace.frontend.calls.taints import is_tainted
from nbtrace.frontend.calls.texts import specialised
from nbtrace.frontend.flow.snapshots import refuse_outer_iterators
from nbtrace.frontend.guards.journal import unbound
from nbtrace.frontend.guards.objects import is_ours, is_plain_object
from nbtrace.frontend.tracers.constants import leaves_of, mapped
from nbtrace.frontend.tracers.context import Trace, current_trace, is_unconverted, name_of
from nbtrace.frontend.tracers.deferred import deferred, unwrapped
from nbtrace.frontend.tracers.dispatch import LibraryTracer, has_traced, plugin_of, tracers_among
from nbtrace.frontend.tracers.grown_lists import table_of, with_arrays
from nbtrace.frontend.tracers.leftovers import note_holder
from nbtrace.frontend.tracers.registry import full_name
from nbtrace.frontend.tracers.unavailable import assigned, available, is_growing, is_grown, present
from nbtrace.ir.scopes import setting

_CALLING_THEIR_FIRST = (map, filter, functools.reduce, defaultdict)


def fold(hooks: Hooks, function: Any, args: Any, kwargs: Any, is_used: bool) -> Any:
    """A method has its object first among the arguments."""
    trace, package = current_trace(), package_name(function)
    if trace and trace.choices.at_run_time and site_of(function) in trace.choices.at_run_time:
        return call_later(hooks, function, args, kwargs, Manner(is_used))
    if _reads_memory(function, (args, kwargs)):
        if function is memoryview:
            raise unsupported("a traced array has no memory to view.", "Use `bytes` of it.")
        return at_run_time(hooks, function, args, kwargs, Manner(is_used))
    if args and package in GENERIC and name_of(function) in CHANGING:
        note_holder(args[0])
        if trace and trace.inputs.is_outside(args[0]):
            trace.inputs.hand_over(args[0])
            if deferred(handle := seen(args[0])):
                return call_later(hooks, function, (handle, *args[1:]), kwargs, Manner(is_used))
    if getattr(function, "__objclass__", None) is dict and any(map(_is_mirror, args[:2])):
        return _of_mirrors(function.__name__, *args, **kwargs)
    is_method = "." in getattr(function, "__qualname__", "") and not isinstance(function, type)
    compared = args[:2] if name_of(function) in ("__eq__", "__ne__") else args[:1]
    is_on_outside = trace and is_method and any(is_opaque(trace, x) for x in compared)
    if only_holds(function) and not (is_on_outside and function.__objclass__ is not object):
        return _held(function, args, kwargs)

    if function is list and args and is_grown(args[0]) and not is_growing(args[0]):
        return [*args[0]]
    if function is list.extend and len(args) == 2 and type(args[1]) is list:
        return function(args[0], args[1] if is_grown(args[1]) else available(args[1]))
    refuse_outer_iterators(args)
    refuse_unavailable(args)
    if type(function) in (type(np.sum), np.ufunc):
        args, kwargs = mapped(_as_operand, (args, kwargs))
        if any(isinstance(x, LibraryTracer) for x in tracers_among((args, kwargs))):
            return function(*args, **kwargs)  # which asks that library's plug-in
    if python_of(function) and needs_conversion(function, args, kwargs):
        call = functools.partial(converted_call, hooks, function, args, kwargs)
        return _or_on_plain_values(call, function, args, kwargs)
    calls_back = package != "inspect" and not only_holds(function)
    given = functools.partial(_through_hooks, hooks, package in GENERIC, calls_back)
    first = args[:1] if is_method else [*map(given, args[:1])]
    if function in _CALLING_THEIR_FIRST and args and callable(args[0]):
        first = [hooks.callee(args[0])]
    args, kwargs = (*first, *map(given, args[1:])), {k: given(v) for k, v in kwargs.items()}
    if (
        package in GENERIC
        and not is_on_outside
        and (function is not copy.deepcopy or has_traced(args))
    ):
        return _generic(hooks, function, args, kwargs)
    call = functools.partial(_of_a_library, trace, function, args, kwargs)
    return _or_on_plain_values(call, function, args, kwargs)


def _reads_memory(function: Any, args: Any) -> bool:
    """Whether a builtin takes an array as raw bytes. A tracer it would take element by element."""
    owner = getattr(function, "__objclass__", function)
    is_binary = owner in (bytes, bytearray, memoryview) or function == int.from_bytes
    return is_binary and any(isinstance(x, np.ndarray | np.generic) for x in tracers_among(args))


def _or_on_plain_values(call: Callable[[], Any], function: Any, args: Any, kwargs: Any) -> Any:
    """A function that takes no tracer loses no gradient if it gives integers or objects."""
    try:
        return call()
    except TakesNoTracer as refusal:
        if current_interpreter().scope is None:
            with suppress(Exception):  # then the refusal says more
                foreign = Foreign(full_name(function), str(refusal))
                if may_be_discrete(result := on_plain_values(function, foreign, args, kwargs)):
                    return result
        note_failure(site_of(function), refusal, (*args, *kwargs.values()))
        raise


def _of_a_library(trace: Trace | None, function: Any, args: Any, kwargs: Any) -> Any:
    parts, package = leaves_of((args, kwargs)), package_name(function)
    if trace and any(is_opaque(trace, x) for x in parts):
        return on_outside_objects(trace, function, args, kwargs)
    asks_arguments = isinstance(function, np.ufunc | type(np.sum))
    asks_arguments |= getattr(function, "__objclass__", None) is np.ufunc
    if asks_arguments and any(True for _ in tracers_among(parts)):
        return function(*args, **kwargs)
    call = np.zeros if function is np.empty else function
    if trace and package not in ("numpy", "math"):
        call = functools.partial(watched, trace, function)
    return on_plain_arrays(call, args, kwargs, package in (*CONVERTED_AT_NEED, "copy"), function)


def refuse_unavailable(args: Any) -> None:
    for container in (x for x in args if issubclass(type(x), list | dict)):
        available(container)


def _through_hooks(hooks: Hooks, is_generic: bool, calls_back: bool, x: Any) -> Any:
    """Whatever a pure function calls back, or does with an object, must go through the hooks."""
    is_code = callable(x) and is_function(x) and not isinstance(x, type)
    if type(x) in (types.MethodType, functools.partial) or is_code:
        own, receiver = unbound(x)
        is_pure = not is_generic and not receiver and resolve(own) is Answer.FOLD and is_code
        return hooks.callee(x) if calls_back and not is_pure else x
    if not calls_back and issubclass(type(x), dict):
        return x  # a method of `dict` reads its entries alone
    return hooked(hooks, x) if is_generic or is_plain_object(type(x)) else x


def _as_operand(x: Any) -> Any:
    """An instance of a subclass of ndarray has methods for NumPy to call, which need converting."""
    plugin = plugin_of(x) if issubclass(type(x), np.ndarray) else None
    return plugin.operand(x) if plugin else x


def _is_mirror(x: Any) -> bool:
    return type(x).__name__ in ("DictMirror", "Globals")


def _of_mirrors(name: str, first: Any, /, *rest: Any, **kwargs: Any) -> Any:
    """Called by its name, a method of `dict` would see only the entries that have been read."""
    if name in ("__eq__", "__ne__", "__or__", "__ror__", "__ior__", "update"):
        rest = tuple(x.copy() if _is_mirror(x) else x for x in rest)
    return getattr(type(first) if _is_mirror(first) else dict, name)(first, *rest, **kwargs)


def _held(function: Any, args: Any, kwargs: Any) -> Any:
    if getattr(function, "__objclass__", None) is list and function.__name__ != "append":
        available(args[0])
    if getattr(function, "__objclass__", None) is dict:
        if function.__name__ in ("keys", "items", "values"):
            available(args[0])
        if function.__name__ in ("get", "pop", "setdefault"):
            return assigned(function(args[0], as_key(args[1]), *args[2:]))
    return function(*args, **kwargs)


def as_key(x: Any) -> Any:
    """For what is hashed, and compared with other keys."""
    if type(x := present(x)) is tuple:
        return tuple(map(as_key, x))
    if is_grown(x):
        return with_arrays(x).astype(int, copy=False) if _holds_integers(x) else available(x)
    if is_tainted(x):
        cause = "this key is made of a value with a gradient, which what it finds would not have."
        raise unsupported(cause, "Use functools.cache, which is bypassed; or nt.stop_gradient.")
    x, trace = specialised(unwrapped(x)), current_trace()
    return trace.inputs.original(x) if trace and trace.inputs.is_itself(x) and not is_ours(x) else x


def _holds_integers(items: list[Any]) -> bool:
    return all(column.dtype.kind in "iu" for column in table_of(items).columns)


def _generic(hooks: Hooks, function: Any, args: Any, kwargs: Any) -> Any:
    if name_of(function) in LOOKING_INSIDE:
        return looking_inside(hooks, function, args, kwargs)
    with setting(is_unconverted, is_staging()):
        return unwrapped(function(*args, **kwargs))


def looking_inside(hooks: Hooks, function: Any, args: Any, kwargs: Any) -> Any:
    """For a function that applies operators to the items of its first argument."""
    hook_items = functools.partial(mapped, functools.partial(hooked, hooks))
    items, *rest = args or [None]
    if type(items) is not list:
        is_lazy = isinstance(items, Iterator) and not deferred(items)
        first = [map(hook_items, items) if is_lazy else hook_items(items)] * bool(args)
        return mapped(unwrapped, function(*first, *rest, **kwargs))
    own = hook_items(items)
    try:
        return mapped(unwrapped, function(own, *rest, **kwargs))
    finally:
        if own is not items:  # it may have been sorted
            items[:] = mapped(unwrapped, own)
