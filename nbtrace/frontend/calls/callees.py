"""What converted code calls in place of a function: an overload, or else what the resolver says."""

import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.core.packages import is_users
from nbtrace.frontend.calls.attributes import member_of
from nbtrace.frontend.calls.effects import at_run_time
from nbtrace.frontend.calls.folding import (
    fold,
    looking_inside,
    refuse_unavailable,
)
from nbtrace.frontend.calls.functions import (
    Function,
    as_converted,
    of_python,
    rewrapped,
    wraps_users_function,
)
from nbtrace.frontend.calls.libraries import python_of
from nbtrace.frontend.calls.makers import note_maker
from nbtrace.frontend.calls.protocols import asks_operands, overridable, read_as_array
from nbtrace.frontend.calls.proxies import (
    PLAIN,
    Hooks,
    has_hidden_code,
    hooked,
    is_journalled,
    seen,
)
from nbtrace.frontend.calls.reading import read
from nbtrace.frontend.calls.resolver import (
    GENERIC,
    GIVING_NOTHING,
    LOOKING_INSIDE,
    Answer,
    has_python,
    is_convertible,
    is_function,
    names,
    only_holds,
    package_name,
    reads_the_clock,
    resolve,
)
from nbtrace.frontend.calls.sites import Manner
from nbtrace.frontend.calls.taints import has_gradient, pass_taint_on
from nbtrace.frontend.calls.texts import Text, specialised
from nbtrace.frontend.flow.branching import truth
from nbtrace.frontend.flow.snapshots import refuse_outer_iterators
from nbtrace.frontend.guards.journal import unbound
from nbtrace.frontend.guards.objects import BY_VALUE, class_member, is_library_class, is_ours
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.constants import leaves_of, mapped
from nbtrace.frontend.tracers.context import current_trace, name_of
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.dispatch import tracers_among
from nbtrace.frontend.tracers.grown_lists import with_arrays
from nbtrace.frontend.tracers.plain_ops import expanded, taped_result
from nbtrace.frontend.tracers.registry import (
    NUMPYS,
    OVERLOADS,
    REGISTERED,
    Overload,
    When,
    overloads_of,
)
from nbtrace.frontend.tracers.unavailable import is_grown

# These look at their caller's frame.
_CALLED_DIRECTLY = (super, locals, globals, dir, breakpoint)
# These take items as they are asked for, so an iterable that only the program has serves them.
_LAZY = names("zip enumerate map filter iter next islice chain")
# Their functions take a list as they would the array of it.
_OF_ARRAYS = ("numpy", "scipy")

# Builtins that only ask one special method, which may then give a tracer.
_ASKING = {len: "__len__", float: "__float__", int: "__int__", bool: "__bool__"}


def callee(hooks: Hooks, function: Any, is_used: bool = True) -> Any:
    if type(function) in NUMPYS and not current_trace() and function not in OVERLOADS:
        return functools.partial(_eagerly, hooks, function, is_used)
    if not current_trace() and _is_users_own(function):
        return as_converted(hooks, function)
    if type(function) is functools.partial and not current_trace() and function not in REGISTERED:
        return without_overload(hooks, function, is_used)
    return _callee(hooks, function, is_used)


def _is_users_own(function: Any) -> bool:
    """Whether it is a plain function that the long way would only convert."""
    if type(function) is not types.FunctionType or function in OVERLOADS or function in REGISTERED:
        return False
    is_coroutine = function.__code__.co_flags & inspect.CO_COROUTINE
    return is_users(function.__globals__.get("__name__")) and not is_coroutine


def _eagerly(hooks: Hooks, function: Any, is_used: bool, /, *args: Any, **kwargs: Any) -> Any:
    """One of NumPy's functions, by a short way to the tape if there is one."""
    is_plain = args and not kwargs and issubclass(type(args[0]), ArrayTracer)
    if is_plain and (value := taped_result(function, args, args[0])):
        return args[0]._like(value)
    result = expanded(function, args, kwargs)
    return _callee(hooks, function, is_used)(*args, **kwargs) if result is None else result


def _callee(hooks: Hooks, function: Any, is_used: bool) -> Any:
    function = seen(function)
    if deferred(function):
        return functools.partial(hooks.special, function, "__call__")
    if is_ours(function) or not callable(function) or any(function is x for x in _CALLED_DIRECTLY):
        return function
    if type(function) is types.MethodType and is_ours(function.__func__):
        return types.MethodType(function.__func__, seen(function.__self__))
    overloads = [*overloads_of(function)]
    own = (
        functools.partial(_overloaded, hooks, function, overloads, is_used)
        if overloads
        else without_overload(hooks, function, is_used)
    )
    return functools.partial(overridable, hooks, function, own) if asks_operands(function) else own


def _overloaded(
    hooks: Hooks,
    function: Any,
    overloads: Sequence[Overload],
    is_used: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    args = tuple(map(seen, args))
    if overloads[0].when is When.RAW:
        return overloads[0].function(*args, **kwargs)
    if function is bool and args and is_grown(args[0]):
        return truth(args[0])
    if (
        args
        and (asked := _ASKING.get(function))
        and has_python(class_member(args[0].__class__, asked))
    ):
        return hooks.special(args[0], asked)
    if (
        (trace := current_trace())
        and trace.has_grown_lists
        and package_name(function) in _OF_ARRAYS
    ):
        may_be_empty = name_of(function) in ("array", "asarray", "sum", "diff", "cumsum", "sort")
        args, kwargs = (
            with_arrays(args, may_be_empty),
            {k: with_arrays(v) for k, v in kwargs.items()},
        )
    if package_name(function) in _OF_ARRAYS:
        args = tuple(read_as_array(hooks, x) for x in args)
    tracers = [*tracers_among((args, kwargs))]
    is_traced = not all(tracer.is_constant for tracer in tracers)
    is_late = any(map(is_journalled, args)) and name_of(function) not in _LAZY
    for own, when in overloads:
        if when is When.ALWAYS and (is_traced or not is_late):
            return _on_anything(hooks, function, own, args, kwargs)
        if is_traced or (tracers and when is When.TRACER and not is_late):
            refuse_unavailable(args)
            if package_name(function) == "math":
                args = tuple(_as_float(hooks, x) for x in args)
            return own(*(_as_numbers(hooks, x) for x in args), **kwargs)
    return without_overload(hooks, function, is_used)(*args, **kwargs)


def _on_anything(hooks: Hooks, function: Any, own: Function, args: Any, kwargs: Any) -> Any:
    refuse_outer_iterators(args)
    if package_name(function) not in GENERIC:
        return own(*args, **kwargs)
    args = tuple(hooked(hooks, x) for x in args)
    kwargs = {k: hooks.callee(v) if k == "key" else v for k, v in kwargs.items()}
    if name_of(function) in LOOKING_INSIDE:
        return looking_inside(hooks, own, args, kwargs)
    return own(*args, **kwargs)


def _as_float(hooks: Hooks, x: Any) -> Any:
    return (
        hooks.special(x, "__float__") if has_python(class_member(x.__class__, "__float__")) else x
    )


def _as_numbers(hooks: Hooks, x: Any) -> Any:
    """An array or a string in the place of an object that an overload could not look into."""
    if type(x) in PLAIN or issubclass(type(x), np.ndarray):
        return x
    if has_python(class_member(type(x), "__array__")):
        return hooks.special(x, "__array__")
    if deferred(x) and isinstance(x, str):
        return specialised(x)
    is_array = (is_journalled(x) or has_hidden_code(x)) and (
        isinstance(x, list) or hasattr(type(x), "__array__")
    )
    return without_overload(hooks, np.asarray)(x) if is_array else x


def without_overload(hooks: Hooks, function: Any, is_used: bool = True) -> Function:
    if type(function) is functools.partial:
        return functools.partial(
            hooks.callee(function.func, is_used), *function.args, **function.keywords
        )
    own, receiver = unbound(function)
    if receiver:
        owner = seen(receiver[0])
        if is_ours(owner) and not deferred(owner) and not is_convertible(own):
            return function
        return functools.partial(hooks.callee(own, is_used), owner)
    if not is_function(function) or is_library_class(type(function)):
        call = member_of(type(function), "__call__")
        return (
            function if is_ours(call) else functools.partial(hooks.callee(call, is_used), function)
        )
    if (answer := resolve(function)) is Answer.CONVERT:
        return of_python(hooks, function, is_used)
    if wraps_users_function(function):
        return rewrapped(hooks, function)
    is_used &= not (
        name_of(function) in GIVING_NOTHING and package_name(function) in (*GENERIC, "queue")
    )
    return functools.partial(_foreign, hooks, function, answer, is_used)


def _foreign(
    hooks: Hooks, function: Any, answer: Answer, is_used: bool, /, *args: Any, **kwargs: Any
) -> Any:
    args, trace = tuple(map(seen, args)), current_trace()
    if answer is Answer.REFUSE and trace:
        cause = f"`{function.__qualname__}` cannot be compiled."
        raise unsupported(cause, "Call it outside the function.")
    if answer in (Answer.RUN, Answer.REFUSE) or reads_the_clock(function, args):
        return at_run_time(hooks, function, args, kwargs, Manner(is_used))
    is_on_late = bool(args) and hasattr(function, "__objclass__") and is_journalled(args[0])
    if is_on_late or not (only_holds(function) or name_of(function) in _LAZY):
        args, kwargs = mapped(_if_known, (args, kwargs))
        late = [x for x in (*args, *leaves_of((args, kwargs))) if is_journalled(x)]
        must_convert = late and python_of(function) and has_gradient(args, kwargs)
        if late and not must_convert:
            is_pure = answer is Answer.FOLD and all(isinstance(x, BY_VALUE) for x in late)
            manner = Manner(is_used, rehearse=function if is_pure else None, is_pure=is_pure)
            return at_run_time(hooks, function, args, kwargs, manner)
    if answer is Answer.READ and trace:
        return read(trace, function, args, kwargs)
    result = fold(hooks, function, args, kwargs, is_used)
    pass_taint_on(function, args, result)
    if trace:
        note_maker(trace, function, result)
    return result


def _if_known(x: Any) -> Any:
    own = deferred(x)
    return own.specialised() if isinstance(own, Text) and own.is_known else x
