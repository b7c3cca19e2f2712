"""The standard library: output, caches, locks, the clock and the environment."""

import contextlib
import dataclasses
import functools
import io
import json
import logging
import operator
import os
import pathlib
import pickle
import pprint
import time
import types
import warnings
import weakref
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.packages import is_users
from nbtrace.core.primitive import EVALUATE, current_interpreter
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.effects import at_run_time
from nbtrace.frontend.calls.proxies import has_hidden_code, seen
from nbtrace.frontend.calls.reading import read
from nbtrace.frontend.calls.resolver import is_convertible, module_of
from nbtrace.frontend.calls.sites import Manner
from nbtrace.frontend.calls.texts import Text, specialised, text_of
from nbtrace.frontend.guards.journal import unbound
from nbtrace.frontend.tracers.context import current_trace, name_of
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.dispatch import tracers_among
from nbtrace.frontend.tracers.registry import Overload, When, finder, overload
from nbtrace.frontend.tracers.tracer import Tracer

# Output

_SHOWING = Manner(is_used=False, only_shows=True)
_LEVELS = {
    **{
        name: getattr(logging, name.upper())
        for name in ("debug", "info", "warning", "error", "critical")
    },
    "exception": logging.ERROR,
}
_SAVING = (
    *(warnings.warn, pickle.dump, json.dump, pprint.pprint, time.sleep),
    *(np.save, np.savez, np.savez_compressed, np.savetxt),
)


def _shown(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return at_run_time(hooks, function, args, kwargs, _SHOWING)


def _with_its_own_text(x: Any) -> Any:
    """An object's `__str__` must see what the function has stored so far."""
    return text_of(hooks, str, x) if has_hidden_code(x) and is_users(type(x).__module__) else x


@overload(print, when=When.RAW)
def _print(*args: Any, **kwargs: Any) -> None:
    _shown(print, *map(_with_its_own_text, args), **kwargs)


for _function in _SAVING:
    overload(_function, when=When.RAW)(functools.partial(_shown, _function))


def _log(logger: Any, name: str, /, *args: Any, **kwargs: Any) -> None:
    """Below the logger's level it leaves only a guard."""
    trace, level = current_trace(), _LEVELS.get(name) or args[0]
    if trace and not deferred(logger) and type(level) is int:
        source = trace.inputs.source_of(logger)
        if not trace.recorder.guard_on(source, operator.methodcaller("isEnabledFor", level)):
            return
    _shown(getattr(logger.__class__, name), logger, *map(_with_its_own_text, args), **kwargs)


for _name in (*_LEVELS, "log"):
    overload(getattr(logging, _name), when=When.RAW)(
        lambda *args, name=_name, **kwargs: _log_to_root(name, *args, **kwargs)
    )


def _log_to_root(name: str, /, *args: Any, **kwargs: Any) -> None:
    if not logging.root.handlers:
        _shown(logging.basicConfig)
    _log(logging.root, name, *args, **kwargs)


@finder
def _find_output(function: Any) -> Overload | None:
    own, receiver = unbound(function)
    if not receiver or is_convertible(own):
        return None
    owner, name = seen(receiver[0]), name_of(own)
    if isinstance(owner, logging.Logger | logging.LoggerAdapter) and name in (*_LEVELS, "log"):
        return Overload(functools.partial(_log, owner, name), When.RAW)
    if isinstance(owner, io.IOBase | pathlib.Path) and name in ("write", "write_text"):
        return Overload(functools.partial(_write, own, owner), When.RAW)
    if isinstance(owner, io.IOBase) and name in ("flush", "writelines", "close"):
        return Overload(functools.partial(_shown, own, owner), When.RAW)
    if type(owner) is str and name in ("format", "join", "format_map"):
        return Overload(functools.partial(_formatted, own, owner), When.RAW)
    if isinstance(deferred(owner), Text):
        if name in _KEEPING_TEXT:
            return Overload(functools.partial(text_of, hooks, own, owner), When.RAW)
        return Overload(
            lambda *args, **kwargs: hooks.callee(own)(specialised(owner), *args, **kwargs), When.RAW
        )
    return None


_KEEPING_TEXT = "strip lstrip rstrip ljust rjust center upper lower replace zfill".split()  # noqa: SIM905


def _write(method: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It gives a count, of which any will do as an example."""
    manner = Manner(only_shows=True, rehearse=lambda *args, **kwargs: 0)
    return at_run_time(hooks, method, (owner, *args), kwargs, manner)


def _formatted(method: Any, text: str, /, *args: Any, **kwargs: Any) -> Any:
    if method is str.join and args:
        args = ([*hooks.operand(args[0])],)
    return text_of(hooks, method, text, *args, **kwargs)


for _maker in (str, repr, ascii, format, json.dumps, pprint.pformat):
    overload(_maker, when=When.RAW)(functools.partial(text_of, hooks, _maker))


# The clock and the environment

for _clock in ("time", "perf_counter", "monotonic", "process_time"):
    for _function in (getattr(time, _clock), getattr(time, f"{_clock}_ns")):
        overload(_function, when=When.RAW)(
            functools.partial(at_run_time, hooks, _function, (), {}, Manner(rehearse=_function))
        )


@overload(os.getenv, when=When.RAW)
def _getenv(key: Any, default: Any = None) -> Any:
    return hooks.callee(hooks.attribute(hooks.attribute(os, "environ"), "get"))(key, default)


# Caches

_CACHED = type(functools.cache(len))
_results: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


@finder
def _find_cache(function: Any) -> Overload | None:
    if type(function) is _CACHED:
        return Overload(functools.partial(_cached, function), When.RAW)
    if (
        type(owner := getattr(function, "__self__", None)) is _CACHED
        and name_of(function) == "cache_clear"
    ):
        return Overload(functools.partial(_clear, owner), When.RAW)
    if (
        type(function) is types.FunctionType
        and module_of(function) == "functools"
        and hasattr(function, "dispatch")
    ):
        return Overload(
            lambda x, *args, **kwargs: hooks.callee(function.dispatch(x.__class__))(
                x, *args, **kwargs
            ),
            When.RAW,
        )
    return None


def _clear(cache: Any) -> None:
    if trace := current_trace():
        trace.effects.cleared_caches.add(cache)
    for results in _results.values():
        results.pop(cache, None)
    _shown(_CACHED.cache_clear, cache)


def _cached(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What it holds for a traced argument has no gradient, so then it is bypassed."""
    trace, function = current_trace(), cache.__wrapped__
    is_inner = type(getattr(function, "__globals__", {})) is not dict
    tracers = [x for x in tracers_among((args, kwargs)) if not x.is_constant]
    is_traced = not all(isinstance(x, int) and getattr(x, "is_known", False) for x in tracers)
    if is_traced or (trace and cache in trace.effects.cleared_caches):
        # A recursion may count on the cache for its speed.
        leaves, structure = pytree.flatten((args, kwargs))
        key = structure, *(id(x) if isinstance(x, Tracer) else pytree.typed_key(x) for x in leaves)
        results = _results.setdefault(current_interpreter(), {}).setdefault(cache, {})
        if current_interpreter() is EVALUATE:
            return hooks.callee(function)(*args, **kwargs)
        if key not in results:
            results[key] = hooks.callee(function)(*args, **kwargs), leaves
        return results[key][0]
    if trace is None or is_inner:
        return cache(*args, **kwargs)
    if current_interpreter().scope is trace.stage and not trace.effects.calls:
        return read(trace, cache, args, kwargs)
    return at_run_time(hooks, cache, args, kwargs, Manner(only_looks=True))


# Locks

_LOCKS = ("lock", "RLock", "Semaphore", "Condition", "SemLock")


@finder
def _find_lock(function: Any) -> Overload | None:
    """A compiled call reads first and stores last, so it holds its locks throughout."""
    trace, (own, receiver) = current_trace(), unbound(function)
    change = {"acquire": 1, "__enter__": 1, "release": -1, "__exit__": -1}.get(name_of(own))
    if not (trace and change and receiver and trace.inputs.is_itself(lock := receiver[0])):
        return None
    if not any(x.__name__ in _LOCKS and not is_users(x.__module__) for x in type(lock).__mro__):
        return None

    def hold(*args: Any, **kwargs: Any) -> Any:
        if name_of(own) == "acquire" and (args or kwargs):
            cause = "whether this lock is free cannot be known in a compiled function."
            raise unsupported(cause, "Use `with`, or take the lock outside the function.")
        source = trace.inputs.source_of(lock)
        trace.effects.locks[source] = trace.effects.locks.get(source, 0) + change
        return change > 0 or None

    return Overload(hold, When.RAW)


# Helpers that would call the user's code unconverted


@overload(dataclasses.replace, when=When.RAW)
def _replace(old: Any, /, **changes: Any) -> Any:
    names = (field.name for field in dataclasses.fields(old.__class__) if field.init)
    kept = {name: hooks.attribute(old, name) for name in names if name not in changes}
    return hooks.callee(old.__class__)(**kept | changes)


@finder
def _find_stack(function: Any) -> Overload | None:
    if getattr(function, "__func__", None) is not contextlib.ExitStack.enter_context:
        return None
    return Overload(lambda manager: function(hooks.managed(manager)), When.RAW)
