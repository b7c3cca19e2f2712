"""Python functions and classes, as converted code calls them."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from nbtrace.core.errors import TraceError, users_frame
from nbtrace.core.packages import is_installed, is_users
from nbtrace.frontend.calls.attributes import member_of
from nbtrace.frontend.calls.effects import call_later
from nbtrace.frontend.calls.proxies import Hooks
from nbtrace.frontend.calls.refusals import retold
from nbtrace.frontend.calls.resolver import has_python, is_convertible, is_pure_module, module_of
from nbtrace.frontend.calls.sites import Manner, site_of
from nbtrace.frontend.calls.sourceless import without_source
from nbtrace.frontend.calls.taints import has_gradient, is_differentiated
from nbtrace.frontend.calls.texts import specialised
from nbtrace.frontend.convert.source import converted_code
from nbtrace.frontend.convert.syntax import HOOKS
from nbtrace.frontend.flow.raising import may_handle
from nbtrace.frontend.guards.objects import cell_contents, class_member, is_ours, is_plain_object
from nbtrace.frontend.tracers.constants import mapped
from nbtrace.frontend.tracers.context import active_trace, current_trace
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.dispatch import tracers_among
from nbtrace.frontend.tracers.holding import hides_gradient
from nbtrace.frontend.tracers.leftovers import note_holder
from nbtrace.frontend.tracers.tracer import Tracer

Function = Callable[..., Any]


def of_python(hooks: Hooks, function: Any, is_used: bool) -> Function:
    """For a function or a class that the resolver says to convert."""
    run, module = as_converted(hooks, function), module_of(function)
    is_of_library = current_trace() and is_installed(module) and is_users(module)
    is_of_library = is_of_library and function.__name__ != "__init__"  # its class's call decides
    return functools.partial(_of_library, hooks, function, run, is_used) if is_of_library else run


def as_converted(hooks: Hooks, function: Any) -> Function:
    if isinstance(function, type):
        return functools.partial(_instantiate, hooks, function)
    if type(function.__globals__) is not dict:
        return function  # it was defined in traced code
    code, trace = converted_code(function), current_trace()
    if trace:
        new = trace.objects.rebound(function, code or function.__code__, hooks)
    elif code is None or code is function.__code__:
        new = function
    else:
        cells = {HOOKS: types.CellType(hooks)}
        note_holder(function.__globals__)
        for position, cell in enumerate(function.__closure__ or ()):
            note_holder(cells.setdefault(function.__code__.co_freevars[position], cell))
        closure = (*map(cells.__getitem__, code.co_freevars),)
        new = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
        new.__kwdefaults__ = function.__kwdefaults__
    return new if code else functools.partial(without_source, hooks, function, new)


def _of_library(
    hooks: Hooks, function: Any, run: Function, is_used: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """A call into an installed package. If that cannot be traced, the program makes it instead."""
    trace = active_trace()
    tracers = [x for x in tracers_among((args, kwargs)) if isinstance(x, Tracer)]
    caller = users_frame()[0]
    if caller and is_installed(caller.f_globals.get("__name__")):
        return run(*args, **kwargs)
    if is_used and (has_gradient(tracers) or hides_gradient([*args, *kwargs.values()])):
        try:
            return run(*args, **kwargs)
        except TraceError as error:
            if type(error) is not TraceError or not error.library:
                raise
            raise retold(error, function, TraceError) from None
    label = site_of(function)
    is_left = label in trace.choices.at_run_time or (args and deferred(args[0]) and not tracers)
    if is_left or not (trace.choices.converts_libraries or tracers):
        return call_later(hooks, function, args, kwargs, Manner(is_used))
    outer, trace.effects.has_converted_libraries = trace.effects.library, True
    trace.effects.library = (
        None if is_differentiated([x.value for x in tracers]) and is_used else label
    )
    try:
        return run(*args, **kwargs)
    except Exception as error:
        note_failure(label, error, (*args, *kwargs.values()))
        raise
    finally:
        trace.effects.library = outer


def note_failure(label: str, error: Exception, args: Sequence[Any]) -> None:
    """The program may still be able to make this call, as long as no gradient must pass it."""
    if trace := current_trace():
        trace.effects.failed_library, trace.effects.library_error = label, error
        is_new = (is_plain_object(type(x)) and not trace.inputs.is_outside(x) for x in args)
        is_followed = has_gradient(args) or any(map(hides_gradient, args))
        trace.effects.library_is_needed = is_followed or any(is_new)


def wraps_users_function(thing: Any) -> bool:
    """Whether it is a library's decorator's function, with the decorated one in its closure."""
    if (
        type(thing) is not types.FunctionType
        or not hasattr(thing, "__wrapped__")
        or is_convertible(thing)
    ):
        return False
    is_held = any(cell_contents(cell) is thing.__wrapped__ for cell in thing.__closure__ or ())
    return is_held and is_users(thing.__module__) and is_pure_module(module_of(thing))


def rewrapped(hooks: Hooks, wrapper: Any) -> types.FunctionType:
    """Such a function, around the converted one. It may enter a manager that handles errors."""
    may_handle()
    cells = tuple(
        types.CellType(hooks.callee(wrapper.__wrapped__))
        if cell_contents(cell) is wrapper.__wrapped__
        else cell
        for cell in wrapper.__closure__
    )
    new = types.FunctionType(
        wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, cells
    )
    new.__kwdefaults__ = wrapper.__kwdefaults__
    return new


def _instantiate(hooks: Hooks, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_convertible(class_member(type(kind), "__call__")):
        return hooks.special(kind, "__call__", *args, **kwargs)
    if type(kind).__call__ is not type.__call__:  # an Enum's
        return kind(*mapped(specialised, args), **kwargs)
    return instance_of(hooks, kind, *args, **kwargs)


def instance_of(hooks: Hooks, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As `type.__call__`."""
    new, initialise = kind.__new__, member_of(kind, "__init__")
    if has_python(new) and not module_of(new).startswith("namedtuple_"):
        instance = hooks.callee(new)(kind, *args, **kwargs)
    else:
        is_bare = new is object.__new__ and initialise is not object.__init__
        instance = new(kind) if is_bare else new(kind, *args, **kwargs)
    own = instance.__class__ if is_ours(instance) else type(instance)
    initialise = member_of(own, "__init__")  # `__new__` may have chosen a subclass
    if isinstance(instance, kind) and initialise is not object.__init__:
        hooks.callee(initialise, False)(instance, *args, **kwargs)
    return instance
