"""The table from NumPy's functions to their traced versions."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from nbtrace.core.errors import unsupported

F = TypeVar("F", bound=Callable[..., Any])

# A traced version lists these to keep NumPy's positions, and takes only their default values.
_DEFAULT_ONLY = ("out", "order", "subok", "casting", "mode", "writeable", "device", "where")

_WAYS_OUT = {
    "out": "Use the result instead: write `a = a + b`, not `a += b` or `out=a`.",
    "where": "Use np.where to choose the elements instead.",
}

IMPLEMENTATIONS: dict[Any, tuple[Callable[..., Any], inspect.Signature]] = {}


def implements(*functions: Any) -> Callable[[F], F]:
    """Register a traced version. A function of an optional package is given by its full name."""

    def register(implementation: F) -> F:
        entry = implementation, inspect.signature(implementation)
        IMPLEMENTATIONS.update(dict.fromkeys(functions, entry))
        return implementation

    return register


def full_name(function: Any) -> str:
    name = function.__name__
    if getattr(sys.modules.get("scipy.special"), name, None) is function:
        return f"scipy.special.{name}"
    module = getattr(function, "__module__", None) or ""
    return f"{module.replace('numpy', 'np', 1)}.{name}".lstrip(".")


def dispatch(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    entry = IMPLEMENTATIONS.get(function) or IMPLEMENTATIONS.get(full_name(function))
    if entry is None:
        raise unsupported(
            f"{full_name(function)} cannot be traced.",
            "Write it with the supported functions, or compute it outside and pass the result in.",
        )
    implementation, signature = entry
    known = {name: value for name, value in kwargs.items() if name in signature.parameters}
    try:
        given = signature.bind(*args, **known).arguments
    except TypeError as error:
        cause = f"{full_name(function)} cannot be traced with these arguments: {error}."
        raise unsupported(cause, "Leave out the optional ones.") from None
    for name, value in {**given, **kwargs}.items():
        if name not in given or (name in _DEFAULT_ONLY and _differs(value, signature, name)):
            way_out = _WAYS_OUT.get(name, "Leave it out, and write its effect separately.")
            raise unsupported(f"`{name}=` of {full_name(function)} cannot be traced.", way_out)
    return implementation(*args, **kwargs)


def _differs(value: Any, signature: inspect.Signature, name: str) -> bool:
    default = signature.parameters[name].default
    return not (type(value) is type(default) and value == default)
