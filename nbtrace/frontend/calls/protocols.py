"""NumPy's protocols for other array classes, such as quantities with units, that are converted.

NumPy would ask such an operand how to run a function. Overloads and converted calls bypass NumPy's
dispatch, so this asks first.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.frontend.calls.proxies import PLAIN, Hooks, seen
from nbtrace.frontend.calls.resolver import has_python, is_convertible
from nbtrace.frontend.guards.objects import class_member
from nbtrace.frontend.tracers.constants import leaves_of
from nbtrace.frontend.tracers.dispatch import has_traced, plugin_of
from nbtrace.frontend.tracers.holding import hides_tracer

_DISPATCHER = type(np.sum)


def asks_operands(function: Any) -> bool:
    return (
        type(function) is _DISPATCHER or type(getattr(function, "__self__", function)) is np.ufunc
    )


def _defines(x: Any, name: str, is_hooked: Callable[[Any], bool]) -> bool:
    """Subclasses of ndarray have a plug-in, which does this for them."""
    return type(x) not in PLAIN and is_hooked(class_member(type(x), name)) and not plugin_of(x)


def overridable(hooks: Hooks, function: Any, default: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and all(type(x) in PLAIN for x in args):
        return default(*args)
    is_ufunc = type(function) is not _DISPATCHER
    name = "__array_ufunc__" if is_ufunc else "__array_function__"
    operands = [*map(seen, leaves_of((args, kwargs)))]
    asked = {type(x): x for x in reversed(operands) if _defines(x, name, is_convertible)}
    if not asked or not (has_traced(operands) or any(map(hides_tracer, operands))):
        return default(*args, **kwargs)
    if is_ufunc:
        ufunc = getattr(function, "__self__", function)
        given = ufunc, "__call__" if ufunc is function else function.__name__, *args
        kwargs |= {"out": (out,)} if type(out := kwargs.get("out", ())) is not tuple else {}
    else:
        kinds = {x.__class__: None for x in operands if hasattr(x, name)}
        given, kwargs = (function, tuple(kinds), args, kwargs), {}
    for x in reversed(asked.values()):
        if (result := hooks.special(x, name, *given, **kwargs)) is not NotImplemented:
            return result
    raise TypeError(f"no implementation of {function.__name__} was found for these operands")


def read_as_array(hooks: Hooks, x: Any) -> Any:
    """What an object's `__array__` gives, if that may be a tracer. NumPy insists on an ndarray."""
    is_array = _defines(x, "__array__", has_python) and hides_tracer(x)
    return hooks.special(x, "__array__") if is_array else x
