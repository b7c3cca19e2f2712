"""Find the tracers that a call's arguments hold inside objects, closures and bound methods."""

import gc
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtrace.frontend.convert.syntax import HOOKS
from nbtrace.frontend.guards.objects import (
    CODE,
    DEAD_ENDS,
    cell_contents,
    contents_of,
    is_library_class,
    is_ours,
    is_plain_object,
)
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.deferred import deferred, unwrapped
from nbtrace.frontend.tracers.instances import parts_of

# How far into objects, and the functions that they hold, to look for a tracer.
DEPTH = 6

_OVERLOADS = ("nbtrace.frontend.overloads.sparse.solving", "nbtrace.frontend.overloads.solvers")


def hides_tracer(x: Any) -> bool:
    """Even a constant counts there, since a folded call could not get a plain array for it."""
    return any(True for _ in _hidden(x, DEPTH, set()))


def hides_gradient(x: Any) -> bool:
    found = _hidden(x, DEPTH, set())
    return any(hasattr(type(own), "carries_gradient") and own.carries_gradient for own in found)


def leads_to_tracer(x: Any) -> bool:
    """Whether code that is given this very object could get a tracer out of it, by any means."""
    waiting, seen, trace = [x], dict[int, Any](), current_trace()
    while waiting:
        kind = type(x := unwrapped(waiting.pop()))
        if hasattr(kind, "is_settled") or deferred(x):
            return True
        if id(x) in seen or issubclass(kind, DEAD_ENDS) or (trace and trace.inputs.is_itself(x)):
            continue
        seen[id(x)] = x
        if issubclass(kind, (*CODE, np.ndarray)):
            waiting += _parts(x)
        elif issubclass(kind, BaseException):  # not its context, nor the object that lacked a name
            waiting += parts_of(x).values()
        elif not is_ours(x) or kind.__module__.startswith("nbtrace.frontend.overloads"):
            waiting += gc.get_referents(x)
    return False


def arrays_inside(x: Any, depth: int = 3) -> Iterator[np.ndarray]:
    """The plain arrays that an object holds, of which its methods may give one away."""
    if type(x) is np.ndarray:
        yield x
    elif depth:
        for part in _parts(x):
            yield from arrays_inside(part, depth - 1)


def _hidden(x: Any, depth: int, seen: set[int], is_inside: bool = False) -> Iterator[Any]:
    """An outside object stands for whatever the trace has stored in it."""
    if hasattr(type(x := unwrapped(x)), "is_settled"):
        yield from [x] * is_inside
    elif depth and id(x) not in seen:
        seen.add(id(x))
        if (trace := current_trace()) and trace.inputs.is_itself(x):
            yield from [x] * trace.objects.has_stores(x)
            return
        is_inside = is_inside or not issubclass(type(x), list | tuple | dict)
        for part in _parts(x):
            yield from _hidden(part, depth - 1, seen, is_inside)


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
    elif _has_attributes(kind) and type(own := contents_of(x)) is dict:
        yield from own.values()


def _has_attributes(kind: type) -> bool:
    """An overload's object, such as a matrix's factors, stands for one of its library's."""
    is_overloads = kind.__module__.startswith(_OVERLOADS)
    return is_plain_object(kind) or is_library_class(kind) or is_overloads
