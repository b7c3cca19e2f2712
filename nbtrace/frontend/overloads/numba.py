"""`numba.njit`, `numba.vectorize` and `np.vectorize`: their functions are traced from source."""

import copy
import dis
import functools
import sys
import types
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from nbtrace.core.packages import is_users, library_of
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.effects import NeededForEach, at_run_time, is_one_for_all
from nbtrace.frontend.calls.lending import on_plain_arrays
from nbtrace.frontend.calls.resolver import CHANGING, Answer, is_convertible, module_of, resolve
from nbtrace.frontend.calls.sites import Manner
from nbtrace.frontend.flow import iterables
from nbtrace.frontend.flow.snapshots import names_in
from nbtrace.frontend.guards.journal import unbound
from nbtrace.frontend.guards.objects import cell_contents
from nbtrace.frontend.overloads.builtins import in_numba
from nbtrace.frontend.overloads.numpy import creation
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.dispatch import has_traced
from nbtrace.frontend.tracers.registry import Overload, When, finder
from nbtrace.frontend.tracers.values import as_array
from nbtrace.frontend.transforms.mapping import vmap
from nbtrace.ir.scopes import setting

Function = Callable[..., Any]


def _is_jitted(thing: Any) -> bool:
    kind = type(thing)
    return library_of(kind.__module__) == "numba" and (
        hasattr(thing, "py_func") or kind.__name__ == "DUFunc"
    )


@finder
def _find(function: Any) -> Overload | None:
    # numba takes long to import, and a program that uses it has done that.
    if function is getattr(sys.modules.get("numba"), "prange", None):
        return Overload(iterables.range_, When.ALWAYS)
    if type(function) is np.vectorize:
        return Overload(functools.partial(_vectorised, function), When.ALWAYS)
    return (
        Overload(functools.partial(_jitted, function), When.ALWAYS)
        if _is_jitted(function)
        else None
    )


def _vectorised(vectorised: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its function may have traced values in its closure."""
    function = hooks.callee(vectorised.pyfunc)
    cells = getattr(function, "__closure__", None) or ()
    is_traced = has_traced(args, kwargs, [cell_contents(cell) for cell in cells])
    if not is_traced or vectorised.signature or vectorised.excluded:
        own = copy.copy(vectorised)
        own.pyfunc, own._ufunc = function, {}
        return on_plain_arrays(own, args, kwargs, adopts=True)
    function = functools.partial(function, **kwargs)
    result = _each(function, vectorised.pyfunc, args, not (vectorised.otypes or vectorised.cache))
    return creation.array(result, vectorised.otypes and vectorised.otypes[0])


def _each(function: Function, python: Any, args: Any, tries_first: bool = False) -> Any:
    """All elements at once; or one by one, if each has effects of its own.

    `np.vectorize` `tries_first`: it calls the function once more, to learn the result's dtype.
    """
    arrays = np.broadcast_arrays(*map(as_array, args))
    columns, shape = [x.flatten() for x in arrays], arrays[0].shape
    if not (columns[0].size and _may_store(unbound(python)[0], set())):
        with suppress(NeededForEach), setting(is_one_for_all, bool(columns[0].size)):
            return as_array(vmap(function)(*columns)).reshape(shape)[()]
    places = [*[0] * tries_first, *range(columns[0].size)]
    results = [function(*(x[i] for x in columns)) for i in places]
    return as_array(results[tries_first:]).reshape(shape)[()]


def _may_store(function: Any, entered: set[Any]) -> bool:
    """Whether it, or a function that it names, may change a variable or an object outside."""
    if not is_convertible(function) or function in entered:
        return False
    entered.add(function)
    code = function.__code__
    return (
        not CHANGING.isdisjoint(code.co_names)
        or any(
            x.opname in ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL")
            or (x.opname == "STORE_DEREF" and x.argval in code.co_freevars)
            for x in dis.get_instructions(code)
        )
        or any(_may_store(x, entered) for x in _named(function).values())
    )


def _jitted(dispatcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    python = getattr(dispatcher, "py_func", None) or dispatcher.__wrapped__
    if not has_traced(args, kwargs):
        if _has_effects(python, set()) or any(map(deferred, args)):
            return at_run_time(hooks, dispatcher, args, kwargs, Manner())
        return on_plain_arrays(dispatcher, args, kwargs, adopts=True)
    function = hooks.callee(_as_compiled(dispatcher, python))
    with setting(in_numba, True):
        return (
            function(*args, **kwargs)
            if hasattr(dispatcher, "py_func")
            else _each(function, python, args)
        )


def _named(function: types.FunctionType) -> dict[str, Any]:
    """The globals and the closure variables that it reads."""
    cells = zip(
        function.__code__.co_freevars, map(cell_contents, function.__closure__ or ()), strict=True
    )
    names = function.__globals__.keys() & {*names_in(function.__code__)}
    return {name: function.__globals__[name] for name in names} | dict(cells)


def _has_effects(function: types.FunctionType, entered: set[Any]) -> bool:
    """Whether it, or anything that it may call, draws, prints or leaves numba."""
    entered.add(function)
    names = {*names_in(function.__code__)}
    if names & {"random", "print", "objmode"}:
        return True
    things = [*_named(function).values()]
    things += [
        vars(x).get(name)
        for x in things
        if type(x) is types.ModuleType and is_users(x.__name__)
        for name in names
    ]
    callables: list[Any] = [*filter(callable, things)]
    for thing in callables:
        if _is_jitted(thing):
            inner = getattr(thing, "py_func", None) or thing.__wrapped__
            if inner not in entered and _has_effects(inner, entered):
                return True
        elif (
            library_of(module_of(thing)) != "numba"
            and resolve(unbound(thing)[0]) is not Answer.FOLD
        ):
            return True
    return False


_compiled: weakref.WeakKeyDictionary[Any, types.FunctionType] = weakref.WeakKeyDictionary()


def _as_compiled(dispatcher: Any, python: types.FunctionType) -> types.FunctionType:
    """The function with the values that numba has frozen into it, if it has compiled it."""
    compiled = getattr(dispatcher, "_dispatcher", dispatcher).overloads
    if trace := current_trace():
        trace.recorder.guard_on(trace.recorder.constant(python.__name__, compiled), bool)
    if not compiled:
        return python
    if python not in _compiled:
        values = _named(python)
        # What is loaded from numba's cache has no IR.
        for block in getattr(next(iter(compiled.values())).type_annotation, "blocks", {}).values():
            reads: Any = (vars(statement).get("value") for statement in block.body)
            values |= {
                x.name: x.value
                for x in reads
                if type(x).__name__ in ("Global", "FreeVar") and x.name in values
            }
        values = {name: x.copy() if type(x) is np.ndarray else x for name, x in values.items()}
        cells = tuple(types.CellType(values[name]) for name in python.__code__.co_freevars)
        namespace = python.__globals__ | values
        _compiled[python] = types.FunctionType(
            python.__code__, namespace, None, python.__defaults__, cells
        )
    return _compiled[python]


@functools.cache
def in_numbas_stream(module: types.ModuleType, name: str) -> Function:
    """numba has generators of its own, which only compiled code can draw from."""
    function = getattr(module, name)
    compiled = sys.modules["numba"].njit(lambda *args: function(*args))

    def draw(*args: Any, **kwargs: Any) -> Any:
        return compiled(*args, *(x for x in kwargs.values() if x is not None))

    draw.__qualname__ = draw.__name__ = f"numba's {name}"
    return draw
