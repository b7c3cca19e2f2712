"""Convert the Python of NumPy, SciPy and scikit-learn, where a call involves what is traced.

On constants such a call folds, and the library runs as it is. Otherwise its code is traced like
anyone's, down to the compiled functions, which need overloads.
"""

import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtrace.core.errors import TraceError, user_location
from nbtrace.frontend.calls.functions import as_converted, note_failure
from nbtrace.frontend.calls.lending import TakesNoTracer
from nbtrace.frontend.calls.proxies import Hooks
from nbtrace.frontend.calls.refusals import retold
from nbtrace.frontend.calls.resolver import is_library_class, is_library_python, module_of
from nbtrace.frontend.calls.sites import site_of
from nbtrace.frontend.convert.syntax import HOOKS
from nbtrace.frontend.guards.objects import cell_contents, contents_of, is_plain_object
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.deferred import unwrapped
from nbtrace.frontend.tracers.dispatch import tracers_among
from nbtrace.frontend.tracers.tracer import NeedsPlainValue, Tracer

# How far into objects, and the functions that they hold, to look for a tracer.
DEPTH = 6


# The derivative of a solver's steps is not that of its solution, so these need overloads.
_SOLVERS = ("scipy.optimize.", "scipy.integrate._ivp.", "scipy.sparse.linalg.")


def python_of(function: Any) -> Any:
    """The function or the class to convert for a library's callable, or None if it is compiled."""
    own = getattr(function, "_implementation", function)  # inside NumPy's dispatcher
    if not (is_library_python(own) or is_library_class(own)):
        return None
    is_solver = str(own.__module__).startswith(_SOLVERS) and not own.__name__.startswith("rosen")
    return None if is_solver else own


def needs_conversion(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether an argument is traced, or is an object or a function with a tracer inside it."""
    given, trace = [*args, *kwargs.values()], current_trace()
    if any(map(hides_tracer, given)):
        return True
    if module_of(function).endswith(".array_api_extra._lib._at"):
        return any(True for _ in tracers_among(given))  # `at` keeps an array, to write to it later
    tracers = [x for x in tracers_among(given) if not x.is_constant]
    if trace and tracers and all(isinstance(x, Tracer) and x.source is None for x in tracers):
        trace.inputs.freeze([x.value for x in tracers], only_steady=True)  # then the call folds
    return bool(tracers)


def hides_tracer(x: Any) -> bool:
    return _hides_tracer(x, DEPTH, set())


def _hides_tracer(x: Any, depth: int, seen: set[int], is_inside: bool = False) -> bool:
    """Even a constant counts there, since a folded call could not get a plain array for it."""
    if hasattr(type(x := unwrapped(x)), "is_settled"):
        return is_inside
    if not depth or id(x) in seen:
        return False
    seen.add(id(x))
    if (trace := current_trace()) and trace.inputs.is_itself(x):
        return trace.objects.has_stores(x)
    is_inside = is_inside or not issubclass(type(x), list | tuple | dict)
    return any(_hides_tracer(part, depth - 1, seen, is_inside) for part in _parts(x))


def _parts(x: Any) -> Iterator[Any]:
    kind = type(x)
    if issubclass(kind, list | tuple | dict):
        yield from dict.values(x) if issubclass(kind, dict) else x
    elif kind is types.FunctionType and HOOKS in x.__code__.co_freevars:
        yield from (*map(cell_contents, x.__closure__), *(x.__defaults__ or ()))
    elif kind is np.ndarray and x.dtype == object:
        yield from x.flat
    elif kind is types.MethodType:
        yield x.__self__
    elif kind.__name__ == "partial":
        yield from (x.func, x.args, x.keywords)
    elif (is_plain_object(kind) or is_library_class(kind)) and type(own := contents_of(x)) is dict:
        yield from own.values()


def converted_call(hooks: Hooks, function: Any, args: Any, kwargs: Any) -> Any:
    """A refusal from inside the library becomes one of the call that the user has written."""
    location, label = user_location(), site_of(function)
    try:
        return as_converted(hooks, python_of(function))(*args, **kwargs)
    except Exception as error:
        is_refusal = type(error) in (TraceError, NeedsPlainValue, TakesNoTracer)
        if not (is_refusal and isinstance(error, TraceError) and error.location == location):
            note_failure(label, error)
            raise
        refusal = retold(error, function, TakesNoTracer)
        note_failure(label, refusal)
        raise refusal from None
