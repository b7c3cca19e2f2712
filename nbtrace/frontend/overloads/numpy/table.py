"""NumPy's plug-in: the table of its functions' overloads, and how a call is bound to one."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import numpy as np

from nbtrace.core.errors import located
from nbtrace.core.nans import nan_origins
from nbtrace.core.packages import package_of
from nbtrace.core.primitive import is_staging, on_host
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.libraries import converted_call, python_of
from nbtrace.frontend.calls.resolver import module_of
from nbtrace.frontend.calls.taints import has_gradient, taint
from nbtrace.frontend.guards.journal import unbound
from nbtrace.frontend.overloads.numpy import expansions, layouts
from nbtrace.frontend.overloads.numpy.float_errors import check_floats
from nbtrace.frontend.overloads.numpy.plain import on_constants, without_overload
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.dispatch import (
    PLUGINS,
    Plugin,
    dispatch,
    has_traced,
    plugin_of,
    tensor_device,
    tracers_among,
)
from nbtrace.frontend.tracers.nans import refuse_nans
from nbtrace.frontend.tracers.registry import Overload, finder, full_name
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import (
    as_array,
    broadcast_shapes,
    form_of,
    lift,
    operand_shape,
    same_shape,
    shown,
)

F = TypeVar("F", bound=Callable[..., Any])

# For a parameter that an overload has only to keep NumPy's positions, and takes at its
# default.
Fixed = Annotated[Any, "fixed"]

GENERAL_WAY_OUT = (
    "Give it an overload with nt.register, compute it outside, or wrap it in nt.Function."
)

# The key of the overload for each of SciPy's ufuncs that has none of its own.
ANY_SPECIAL = "any of scipy.special's ufuncs"

IMPLEMENTATIONS: dict[Any, tuple[Callable[..., Any], inspect.Signature]] = {}


def implements(*functions: Any) -> Callable[[F], F]:
    """Register an overload. A function of an optional package is given by its full name."""

    def register(implementation: F) -> F:
        entry = implementation, inspect.signature(implementation)
        IMPLEMENTATIONS.update(dict.fromkeys(functions, entry))
        return implementation

    return register


def traced_names() -> list[str]:
    names = (key if isinstance(key, str) else full_name(key) for key in IMPLEMENTATIONS)
    return sorted(name for name in names if name.startswith(("np.", "scipy.")))


class _NumPy(Plugin):
    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        traced = functools.partial(_traced, function, args, kwargs)
        if not tensor_device.get() and not has_traced(args, kwargs):
            return _laid_out(function, args, kwargs, on_constants(function, args, kwargs, traced))
        result = _laid_out(function, args, kwargs, traced())
        if is_staging() and hasattr(type(result), "taken_by") and result.viewing:
            kept = _as_it_is_now([*args]), {k: _as_it_is_now(v) for k, v in kwargs.items()}
            result.taken_by = result.taken_by or (function, *kept)
        if function in (np.round, np.around) and has_gradient(args) and not is_staging():
            taint(np.asarray(on_host(lift(result))))  # as a cache's key often is
        if not is_staging() and function in IMPLEMENTATIONS:
            expansions.learn(dispatch, function, args, kwargs, result)
        if origins := nan_origins.get():
            refuse_nans(origins, result)
        if (trace := current_trace()) and trace.effects.watches_floats:
            check_floats(function, args, result, trace.effects.float_errors)
        return result


def _laid_out(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
    if (trace := current_trace()) and trace.choices.follows_layouts:
        layouts.follow(function, args, kwargs, result)
    return result


PLUGINS.append(_NumPy())

# Their first argument is not one array, is weakly typed, or is written.
_FIRST_AS_IT_IS = {
    *(np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.block),
    *(np.einsum, np.select, np.linalg.multi_dot, np.result_type, np.linspace, np.logspace),
    *(np.real, np.imag),
    *(np.isclose, np.allclose, np.copyto, np.put, np.putmask, np.put_along_axis, np.fill_diagonal),
}
_WRITING_METHODS = ("fill", "put", "sort", "partition", "resize")


@finder
def _find(function: Any) -> Overload | None:
    """NumPy asks only some arguments how to run: not those in lists, nor those of a method."""
    owner, name = getattr(function, "__self__", function), getattr(function, "__name__", None)
    if type(owner) is np.ndarray and name and name not in _WRITING_METHODS:
        return Overload(lambda *args, **kwargs: getattr(as_array(owner), name)(*args, **kwargs))
    if not name or type(function) is types.MethodType or not _is_listed(function):
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__objclass__", None) is np.ufunc:
            return dispatch(getattr(args[0], name), args[1:], kwargs)
        is_one_array = function not in _FIRST_AS_IT_IS and not isinstance(owner, np.ufunc)
        if not (args and is_one_array) or plugin_of(args[0]):
            return dispatch(function, args, kwargs)
        result = dispatch(function, (as_array(args[0]), *args[1:]), kwargs)
        if type(args[0]) is np.ndarray and function in IMPLEMENTATIONS:
            expansions.learn(dispatch, function, args, kwargs, result)
        return result

    return Overload(call)


def _is_listed(function: Any) -> bool:
    return package_of(module_of(unbound(function)[0])) in ("numpy", "scipy") and bool(
        _entry(function)
    )


def _as_it_is_now(argument: Any) -> Any:
    if type(argument) is slice:
        return slice(*map(_as_it_is_now, (argument.start, argument.stop, argument.step)))
    if type(argument) in (list, tuple):
        return type(argument)(map(_as_it_is_now, argument))
    return argument.copy() if type(argument) is np.ndarray else argument


def _traced(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    entry = _entry(function)
    if entry and isinstance(function, np.ufunc) and not kwargs:
        return entry[0](*args)
    try:
        given = _bound(function, args, kwargs)
    except _Refusal as refusal:
        cause, way_out = refusal.args
    else:
        return _call(function, entry[0], given, kwargs)
    if python_of(function) and not all(map(_is_plain, tracers_among((args, kwargs)))):
        return converted_call(hooks, function, args, kwargs)
    return without_overload(function, args, kwargs, cause, way_out)


def _is_plain(tracer: Any) -> bool:
    return tracer.is_settled and not tracer.carries_gradient


def _call(
    function: Any, traced: Callable[..., Any], given: inspect.BoundArguments, kwargs: Any
) -> Any:
    out = given.arguments.pop("out", kwargs.get("out"))
    result = traced(*given.args, **given.kwargs)
    if out is None:
        return result
    if _is_elementwise(function):
        if kwargs.get("casting") == "unsafe" and not isinstance(result, tuple):
            result = result.astype((out[0] if type(out) is tuple else out).dtype)
        return _into(out, result, kwargs.get("where", True))
    (out,) = out if isinstance(out, tuple) else (out,)
    if np.shape(out) != np.shape(result):
        raise ValueError(located(f"`out` must have the shape {np.shape(result)}"))
    # NumPy sums in the output's dtype, if that is the wider.
    is_wider = out.dtype != result.dtype and np.can_cast(result.dtype, out.dtype)
    if is_wider and "dtype" in given.signature.parameters and given.arguments.get("dtype") is None:
        given.arguments["dtype"] = out.dtype
        result = traced(*given.args, **given.kwargs)
    is_reduction = "keepdims" in given.signature.parameters  # which casts whatever it must
    return _into(out, result.astype(out.dtype) if is_reduction else result)


def _into(out: Any, result: Any, where: Any = True) -> Any:
    if isinstance(out, tuple):
        results = result if isinstance(result, tuple) else (result,)
        pairs = zip(out, results, strict=True)
        written = tuple(x if own is None else _into(own, x, where) for own, x in pairs)
        return written if len(written) > 1 else written[0]
    if form_of(out) not in (Form.ARRAY, Form.TENSOR):
        raise TypeError(located("`out` must be an array"))
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(located(f"cannot cast the result from {result.dtype} to {out.dtype}"))
    if not same_shape(
        broadcast_shapes(operand_shape(result), operand_shape(out)), operand_shape(out)
    ):
        shapes = shown(operand_shape(out)), shown(operand_shape(result))
        raise ValueError(located("an output of shape {} cannot take one of {}".format(*shapes)))
    result = result if where is True else np.where(where, result.astype(out.dtype), out)
    if isinstance(result, Tracer) and not isinstance(out, Tracer):
        way_out = "Write `a = a + b`, not `a += b` or `out=a`, or make `a` with np.zeros_like."
        result = result.concrete("a result that goes into a plain array", way_out, True)
    out[...] = result
    return out


def _entry(function: Any) -> Any:
    """A method has one entry for all the ufuncs that are traced, which takes the ufunc first."""
    entry = IMPLEMENTATIONS.get(function) or IMPLEMENTATIONS.get(full_name(function))
    if entry is None and type(function) is np.ufunc and full_name(function).startswith("scipy."):
        own = functools.partial(IMPLEMENTATIONS[ANY_SPECIAL][0], function)
        return (own, inspect.signature(own)) if not function.signature else None
    owner = getattr(function, "__self__", None)
    is_method = entry is None and isinstance(owner, np.ufunc) and _entry(owner)
    if is_method and (general := IMPLEMENTATIONS.get(getattr(np.ufunc, function.__name__))):
        method = functools.partial(general[0], owner)
        return method, inspect.signature(method)
    return entry


def _is_elementwise(function: Any) -> bool:
    is_outer = function.__name__ == "outer" and hasattr(function, "__self__")
    return isinstance(function, np.ufunc) or function is np.clip or is_outer


class _Refusal(Exception):
    """With the cause, which goes on from the function's name, and the way out."""


def _bound(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    """Any function may be given `out`, and an elementwise one `where` beside it."""
    if (entry := _entry(function)) is None:
        raise _Refusal("cannot be traced.", GENERAL_WAY_OUT)
    signature, general = entry[1], {"out", "subok"}  # a subclass does not get here
    if _is_elementwise(function) and kwargs.get("out") is not None:
        general |= {"where", *["casting"] * (kwargs.get("casting") == "unsafe")}
    parameters = signature.parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    try:
        given = signature.bind(
            *args, **{k: v for k, v in kwargs.items() if takes_any or k in parameters}
        )
    except TypeError as error:
        cause = f"cannot be traced with these arguments: {error}."
        raise _Refusal(cause, "Leave out the optional ones.") from None
    for name, value in {**given.arguments, **kwargs}.items():
        if name in general or (takes_any and name not in parameters):
            continue
        if name not in parameters or _differs(value, parameters[name]):
            way_out = (
                "Give `out=` too."
                if name == "where"
                else "Leave it out, and write its effect separately."
            )
            raise _Refusal(f"cannot be traced with `{name}=`.", way_out)
    return given


def _differs(value: Any, parameter: inspect.Parameter) -> bool:
    default = parameter.default
    return parameter.annotation is Fixed and not (type(value) is type(default) and value == default)
