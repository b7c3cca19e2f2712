"""Calls of code that is not the user's: find what stands in for it, or give it plain arrays."""

import dataclasses
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nbtrace.core.errors import TraceError, unsupported
from nbtrace.core.packages import package_of
from nbtrace.frontend import constants
from nbtrace.frontend.columns import calls as columns
from nbtrace.frontend.constants import has_traced, mapped
from nbtrace.frontend.context import current_trace
from nbtrace.frontend.conversion import as_array, unlabelled
from nbtrace.frontend.dispatch import dispatch, full_name, is_labelled, is_traced, tracers_among
from nbtrace.frontend.mapping import vmap
from nbtrace.frontend.numbers import are_known_numbers
from nbtrace.frontend.outside.watch import cell_contents, is_jitted, same_contents
from nbtrace.frontend.python import copies, iterables, numeric
from nbtrace.frontend.python.creation import CONSTRUCTORS
from nbtrace.frontend.python.state import refuse_outer_iterators
from nbtrace.frontend.python.unavailable import available
from nbtrace.frontend.registry import stand_in_for
from nbtrace.frontend.tracer import FOR_FOREIGN_CODE
from nbtrace.ir.scopes import setting

Function = Callable[..., Any]

# Their first argument is not one array, is weakly typed, or is written.
_FIRST_AS_IT_IS = {
    *(np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.block),
    *(np.einsum, np.select, np.linalg.multi_dot, np.result_type, np.linspace, np.logspace),
    *(np.isclose, np.allclose, np.copyto, np.put, np.putmask, np.put_along_axis, np.fill_diagonal),
}
# These only hold and pass on the objects that they are given, so stand-ins serve.
_GENERIC = ("builtins", "collections", "functools", "heapq", "itertools", "operator", "types")
_FOREIGN = "Give it a stand-in with nt.register, wrap it in nt.Function, or use nt.stop_gradient."
_WRITING_METHODS = ("fill", "put", "sort", "partition", "resize")


def _lookup(table: dict[Any, Function], function: Any) -> Function | None:
    return table.get(function) if isinstance(function, Hashable) else None


def replacement(function: Any, follow: Callable[[Any], Function]) -> Function | None:
    """For the builtins and numba's functions. `follow` converts a user's function."""
    if own := _lookup(numeric.ALWAYS, function):
        return functools.partial(_builtin, own)
    if function is dataclasses.replace:
        return functools.partial(_replaced, follow)
    if function is getattr(sys.modules.get("numba"), "prange", range):
        return iterables.range_
    if type(function) is np.vectorize and not (function.signature or function.excluded):
        return functools.partial(_vectorised, function, follow(function.pyfunc))
    if not is_jitted(function):
        return None
    if hasattr(function, "py_func"):
        return functools.partial(_jitted, function, follow(function.py_func))
    return functools.partial(
        _jitted, function, functools.partial(_each, follow(function.__wrapped__))
    )


def _replaced(follow: Callable[[Any], Function], old: Any, /, **changes: Any) -> Any:
    names = (field.name for field in dataclasses.fields(old) if field.init)
    return follow(type(old))(**{name: getattr(old, name) for name in names} | changes)


def _vectorised(vectorised: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Its function may have traced values in its closure."""
    cells = getattr(function, "__closure__", None) or ()
    if not has_traced(args, kwargs, [cell_contents(cell) for cell in cells]):
        return _on_plain_arrays(vectorised, args, kwargs, adopts=True)
    result = _each(functools.partial(function, **kwargs), *args)
    return CONSTRUCTORS[np.array](result, vectorised.otypes and vectorised.otypes[0])


def _each(function: Function, *args: Any) -> Any:
    arrays = np.broadcast_arrays(*map(as_array, args))
    return as_array(vmap(function)(*(x.flatten() for x in arrays))).reshape(arrays[0].shape)[()]


def _builtin(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    refuse_outer_iterators(args)
    return function(*args, **kwargs)


def _jitted(dispatcher: Any, python: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not has_traced(args, kwargs):
        return _on_plain_arrays(dispatcher, args, kwargs, adopts=True)
    with setting(numeric.in_numba, True):
        return python(*args, **kwargs)


def home_of(function: Any) -> str:
    """The package of a function, a method or a callable object."""
    owner = getattr(function, "__self__", function)
    return package_of(getattr(function, "__module__", None) or type(owner).__module__)


def call(function: Any, args: Any, kwargs: Any) -> Any:
    """Call a library's function, or what stands in for it."""
    refuse_outer_iterators([*args, getattr(function, "__self__", None)])
    for container in (x for x in args if issubclass(type(x), list | dict)):
        available(container)
    tracers, trace = list(tracers_among((args, kwargs))), current_trace()
    is_any_traced = not all(tracer.is_constant for tracer in tracers)
    if is_any_traced and (own := stand_in_for(function)):
        return own(*args, **kwargs)
    if is_any_traced and (own := _lookup(numeric.ON_TRACED, function)):
        if trace and not kwargs and are_known_numbers(args):
            return trace.computed(function, args)
        return own(*args, **kwargs)
    if tracers and (own := _lookup(CONSTRUCTORS, function)):
        return own(*map(unlabelled, args), **kwargs)
    owner = getattr(function, "__self__", function)
    if is_any_traced and is_labelled(owner):
        return columns.method_of(owner, function.__name__)(*args, **kwargs)
    if is_any_traced and type(owner) is np.ndarray and function.__name__ not in _WRITING_METHODS:
        return getattr(as_array(owner), function.__name__)(*args, **kwargs)
    if is_any_traced and is_traced(function):
        is_one_array = function not in _FIRST_AS_IT_IS and not isinstance(owner, np.ufunc)
        if args and is_one_array and not is_labelled(args[0]):
            args = as_array(args[0]), *args[1:]
        return dispatch(function, args, kwargs)
    package = home_of(function)
    asks_arguments = isinstance(owner, np.ufunc | type(np.sum))
    if package.lstrip("_") in _GENERIC or (tracers and asks_arguments):
        return function(*args, **kwargs)
    is_numpys = package in ("numpy", "scipy", "copy")
    return _on_plain_arrays(np.zeros if function is np.empty else function, args, kwargs, is_numpys)


def _on_plain_arrays(function: Any, args: Any, kwargs: Any, adopts: bool) -> Any:
    """It gets copies of constants. If it keeps one, neither that nor the constant may change."""
    columns.refuse_stand_ins(function, args, kwargs)
    result, loans = _lending(function, args, kwargs, adopts)
    if any(copy() is not None for _, copy in loans):
        gc.collect(1)
    for stand_in, copy in loans:
        if (kept := copy()) is not None:
            stand_in.root.protected_as = "an array that a library's object holds"
            copies.lend(kept)
    return result


def _lending(function: Any, args: Any, kwargs: Any, adopts: bool) -> tuple[Any, list[Any]]:
    """Also gives each stand-in with a weak reference to its copy, whose writes it gets."""
    lent: dict[int, tuple[Any, Any]] = {}
    given = [x for x in [getattr(function, "__self__", None)] if type(x) is np.ndarray]

    def plain(x: Any) -> Any:
        if type(x) is np.ndarray:
            given.append(x)
        if constants.is_stand_in(x) and id(x) not in lent:
            lent[id(x)] = x, constants.released(x)
        return lent[id(x)][1] if id(x) in lent else x

    try:
        result = function(*mapped(plain, args), **mapped(plain, kwargs))
    except TraceError as error:
        if FOR_FOREIGN_CODE not in str(error) or not hasattr(function, "__name__"):
            raise
        cause = f"{full_name(function)} is foreign code, and cannot take a traced value."
        raise unsupported(cause, _FOREIGN) from None
    for stand_in, copy in lent.values():
        if type(copy) is np.ndarray and not same_contents(copy, np.asarray(stand_in.value)):
            stand_in[...] = copy
    originals = {id(copy): x for x, copy in lent.values() if type(copy) is np.ndarray}
    result = mapped(lambda x: originals.get(id(x), x), result) if originals else result
    given += [copy for _, copy in lent.values()]
    loans = [(x, weakref.ref(copy)) for x, copy in lent.values() if type(copy) is np.ndarray]
    return constants.adopted_unless_shared(result, given) if adopts else result, loans
