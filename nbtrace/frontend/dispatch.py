"""The table from NumPy's functions to their traced versions."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Annotated, Any, TypeVar

import numpy as np

from nbtrace.core.errors import DeviceError, located
from nbtrace.core.nans import nan_origins
from nbtrace.core.primitive import CPU, CUDA, is_staging
from nbtrace.frontend.nans import refuse_nans
from nbtrace.frontend.ways_round import way_round
from nbtrace.runtime.exchange import is_foreign

F = TypeVar("F", bound=Callable[..., Any])

# For a parameter that a traced version has only to keep NumPy's positions, and takes at its
# default.
Fixed = Annotated[Any, "fixed"]

IMPLEMENTATIONS: dict[Any, tuple[Callable[..., Any], inspect.Signature]] = {}


# For each function that a user has registered: gives its stand-in, unless that is running.
REGISTERED: dict[Any, Callable[[], Callable[..., Any] | None]] = {}


def implements(*functions: Any) -> Callable[[F], F]:
    """Register a traced version. A function of an optional package is given by its full name."""

    def register(implementation: F) -> F:
        entry = implementation, inspect.signature(implementation)
        IMPLEMENTATIONS.update(dict.fromkeys(functions, entry))
        return implementation

    return register


def unimplemented(function: Any, args: Any, kwargs: Any, cause: str, way_out: str) -> Any:
    """The key in the table of what is done with a call that has no traced version."""


def on_constants(function: Any, args: Any, kwargs: Any, traced: Callable[[], Any]) -> Any:
    """The key in the table of what is done with a call in which all stand-ins are constants."""


def on_labelled(function: Any, args: Any, kwargs: Any) -> Any:
    """The key in the table of what is done with a call that is given a Series or a DataFrame."""


def into(out: Any, result: Any, where: Any = True) -> Any:
    """The key in the table of what is done with a result, if the call has `out=`."""


def full_name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{full_name(owner)}.{function.__name__}"
    name = getattr(owner, "__name__", "") if function.__name__ == "__get__" else function.__name__
    if getattr(function, "__objclass__", None) is np.ufunc:
        return f"np.ufunc.{name}"
    if hasattr(function if owner is None else owner, "__objclass__"):
        return f"the attribute `{name}` of an array"
    is_scipys = getattr(sys.modules.get("scipy.special"), name, None) is function
    if is_scipys and getattr(np, name, None) is not function:
        return f"scipy.special.{name}"
    module = getattr(function, "__module__", None) or ""
    return f"{module.replace('numpy', 'np', 1)}.{name}".lstrip(".")


def traced_names() -> list[str]:
    names = (key if isinstance(key, str) else full_name(key) for key in IMPLEMENTATIONS)
    return sorted(name for name in names if name.startswith(("np.", "scipy.")))


# If the function that is running was given Tensors: their device, on which it returns Tensors.
tensor_device: ContextVar[str | None] = ContextVar("tensor_device", default=None)


def one_device(first: str | None, second: str | None) -> str | None:
    """The device of tensors that are used together. An ndarray has none, and goes where it must."""
    if first and second and first != second:
        cause = f"tensors on {first!r} and on {second!r} are used together."
        raise DeviceError(located(f"{cause}\nMove them to one device with `.to()`."))
    return first or second


def device_among(items: Iterable[Any], device: str | None = None) -> str | None:
    """The device of the tensors among some operands, if there are any."""
    for x in items:
        if type(x) in (list, tuple):
            device = device_among(x, device)
        elif hasattr(type(x), "is_tensor"):
            # A trace compares the devices of all its tensors, as it meets them.
            device = CPU if is_staging() else one_device(device, x.device)
        elif type(x) not in (np.ndarray, int, float, slice) and is_foreign(x):
            device = one_device(device, CUDA)
    return device


def dispatch(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if type(function) is np.ufunc and len(args) > function.nin:
        args, kwargs = args[: function.nin], {"out": tuple(args[function.nin :]), **kwargs}
    token = tensor_device.set(device_among([*args, *kwargs.values()]) or tensor_device.get())
    try:
        if not tensor_device.get() and all(x.is_constant for x in tracers_among((args, kwargs))):
            traced = functools.partial(_traced, function, args, kwargs)
            return IMPLEMENTATIONS[on_constants][0](function, args, kwargs, traced)
        stand_in = REGISTERED[function]() if function in REGISTERED else None
        result = stand_in(*args, **kwargs) if stand_in else _traced(function, args, kwargs)
        if is_staging() and hasattr(type(result), "taken_by") and result.viewing:
            kept = _as_it_is_now([*args]), {k: _as_it_is_now(v) for k, v in kwargs.items()}
            result.taken_by = result.taken_by or (function, *kept)
        if origins := nan_origins.get():
            refuse_nans(origins, result)
        return result
    finally:
        tensor_device.reset(token)


def _as_it_is_now(argument: Any) -> Any:
    if type(argument) is slice:
        return slice(*map(_as_it_is_now, (argument.start, argument.stop, argument.step)))
    if type(argument) in (list, tuple):
        return type(argument)(map(_as_it_is_now, argument))
    return argument.copy() if type(argument) is np.ndarray else argument


def tracers_among(things: Iterable[Any]) -> Iterator[Any]:
    """In lists, tuples, dicts and slices too."""
    for thing in things:
        kind = type(thing)
        if hasattr(kind, "is_settled"):
            yield thing
        elif kind is slice:
            yield from tracers_among((thing.start, thing.stop, thing.step))
        elif issubclass(kind, list | tuple | dict):
            yield from tracers_among(thing.values() if isinstance(thing, dict) else thing)


def is_labelled(x: Any) -> bool:
    """Whether it is a Series or a DataFrame, or stands for one."""
    return hasattr(type(x), "iloc") and hasattr(type(x), "__pandas_priority__")


def _has_labelled(things: Iterable[Any]) -> bool:
    return any(_has_labelled(x) if type(x) in (list, tuple) else is_labelled(x) for x in things)


def is_traced(function: Any) -> bool:
    return (
        hasattr(function, "__name__") and isinstance(function, Hashable) and bool(_entry(function))
    )


def _traced(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if "pandas" in sys.modules and _has_labelled([*args, *kwargs.values()]):
        return IMPLEMENTATIONS[on_labelled][0](function, args, kwargs)
    entry = _entry(function)
    if entry and isinstance(function, np.ufunc) and not kwargs:
        return entry[0](*args)
    try:
        given = _bound(function, args, kwargs)
    except _Refusal as refusal:
        cause, way_out = refusal.args
    else:
        return _call(function, entry[0], given, kwargs)
    return IMPLEMENTATIONS[unimplemented][0](function, args, kwargs, cause, way_out)


def _call(
    function: Any, traced: Callable[..., Any], given: inspect.BoundArguments, kwargs: Any
) -> Any:
    out = given.arguments.pop("out", kwargs.get("out"))
    result = traced(*given.args, **given.kwargs)
    if out is None:
        return result
    if _is_elementwise(function):
        return IMPLEMENTATIONS[into][0](out, result, kwargs.get("where", True))
    (out,) = out if isinstance(out, tuple) else (out,)
    if np.shape(out) != np.shape(result):
        raise ValueError(located(f"`out` must have the shape {np.shape(result)}"))
    # NumPy sums in the output's dtype, if that is the wider.
    is_wider = out.dtype != result.dtype and np.can_cast(result.dtype, out.dtype)
    if is_wider and "dtype" in given.signature.parameters and given.arguments.get("dtype") is None:
        given.arguments["dtype"] = out.dtype
        result = traced(*given.args, **given.kwargs)
    return IMPLEMENTATIONS[into][0](out, result)


def _entry(function: Any) -> Any:
    """A method has one entry for all the ufuncs that are traced, which takes the ufunc first."""
    entry = IMPLEMENTATIONS.get(function) or IMPLEMENTATIONS.get(full_name(function))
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
    """With the cause, and the way out."""


def _bound(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    """Any function may be given `out`, and an elementwise one `where` beside it."""
    if (entry := _entry(function)) is None:
        name = full_name(function)
        raise _Refusal(f"{name} cannot be traced.", way_round(name, traced_names()))
    signature, general = entry[1], {"out"}
    if _is_elementwise(function) and kwargs.get("out") is not None:
        general.add("where")
    parameters = signature.parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    try:
        given = signature.bind(
            *args, **{k: v for k, v in kwargs.items() if takes_any or k in parameters}
        )
    except TypeError as error:
        cause = f"{full_name(function)} cannot be traced with these arguments: {error}."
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
            raise _Refusal(f"`{name}=` of {full_name(function)} cannot be traced.", way_out)
    return given


def _differs(value: Any, parameter: inspect.Parameter) -> bool:
    default = parameter.default
    return parameter.annotation is Fixed and not (type(value) is type(default) and value == default)
