"""The table of overloads: what converted code calls in place of a library's function."""

import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.core.packages import is_users
from nbtrace.frontend.guards.journal import unbound
from nbtrace.frontend.guards.objects import is_plain_object

F = TypeVar("F", bound=Callable[..., Any])


class When(enum.Enum):
    TRACED = "an argument is a tracer that is no constant"
    TRACER = "an argument is any tracer"
    ALWAYS = "the overload decides, since an iterator or an object may hold anything"
    RAW = "as ALWAYS, and it is given text that is made of traced values as it is"


class Overload(NamedTuple):
    function: Callable[..., Any]
    when: When = When.TRACED


Finder = Callable[[Any], Overload | None]

OVERLOADS: dict[Any, Overload] = {}
_BY_NAME: dict[str, dict[str, Callable[..., Any]]] = {}
_FINDERS: list[Finder] = []

# The user's own, and the functions whose own are running.
REGISTERED: dict[Any, Callable[..., Any]] = {}
overridden: ContextVar[tuple[Any, ...]] = ContextVar("overridden", default=())


def overload(*functions: Any, when: When = When.TRACED) -> Callable[[F], F]:
    def register(own: F) -> F:
        OVERLOADS.update(dict.fromkeys(functions, Overload(own, when)))
        return own

    return register


def register_name(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `overload`, for a function of a package that may never be imported."""
    module, _, own = name.rpartition(".")

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _BY_NAME.setdefault(own, {})[module] = functools.partial(if_it_fits, name, function)
        return function

    return register


def if_it_fits(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A library may have more options than its overload."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        cause = f"{name} cannot be traced with these arguments: {error}."
        raise unsupported(cause, "Leave out the optional ones.") from None
    return function(*args, **kwargs)


def finder(find: Finder) -> Finder:
    """Register a function that recognises some callables, such as a class's methods."""
    _FINDERS.append(find)
    return find


def registered(function: Any) -> Callable[..., Any] | None:
    """The user's overload, unless that is what is calling."""
    own = REGISTERED.get(function) if REGISTERED and _is_hashable(function) else None
    return None if own is None or function in overridden.get() else own


def _is_hashable(function: Any) -> bool:
    """Without running any code of the user's."""
    with suppress(TypeError):
        return not hasattr(type(function).__hash__, "__code__") and hash(function) is not None
    return False


def overloads_of(function: Any) -> Iterator[Overload]:
    """In the order in which they are tried."""
    if own := registered(function):
        yield Overload(own)
    is_lasting = type(function) in NUMPYS or _is_of_a_c_module(function)
    yield from (_remembered if is_lasting else _built_in)(function)


NUMPYS = (np.ufunc, type(np.sum))


def _is_of_a_c_module(function: Any) -> bool:
    is_built_in = type(function) is types.BuiltinFunctionType
    return is_built_in and type(function.__self__) is types.ModuleType


@functools.lru_cache(1024)
def _remembered(function: Any) -> tuple[Overload, ...]:
    return tuple(_built_in(function))


def _built_in(function: Any) -> Iterator[Overload]:
    if _is_hashable(function) and function in OVERLOADS:
        yield OVERLOADS[function]
    if type(function) is functools.partial:
        return
    if is_plain_object(type(function)) or is_users(
        getattr(unbound(function)[0], "__globals__", {}).get("__name__", "abc")
    ):
        return
    name = str(getattr(function, "__name__", "")).removeprefix("function ")  # which f2py adds
    for module, own in _BY_NAME.get(name, {}).items():
        if getattr(sys.modules.get(module), name, None) is function:
            yield Overload(own)
    yield from filter(None, (find(function) for find in _FINDERS))


def full_name(function: Any) -> str:
    """As the user would write it."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{full_name(owner)}.{function.__name__}"
    name = getattr(owner, "__name__", "") if function.__name__ == "__get__" else function.__name__
    if getattr(function, "__objclass__", None) is np.ufunc:
        return f"np.ufunc.{name}"
    if hasattr(type(member := function if owner is None else owner), "__objclass__"):
        kind = member.__objclass__
        is_array = issubclass(kind, np.ndarray | np.generic)
        return f"the attribute `{name}` of an array" if is_array else f"{kind.__name__}.{name}"
    if type(function) is types.FunctionType and re.fullmatch(r"\w+\.\w+", function.__qualname__):
        return function.__qualname__  # a method
    module = getattr(function, "__module__", None) or ""
    for public in ("scipy.special", "scipy.fft", module.partition("._")[0]):
        own = getattr(sys.modules.get(public), "__dict__", {}).get(name)
        if own is function is not vars(np).get(name):
            module = public
            break
    is_scipys_ufunc = vars(sys.modules.get("scipy.special._ufuncs", sys)).get(name) is function
    module = "scipy.special" if is_scipys_ufunc else module
    module = module.replace("numpy", "np", 1).replace("np.lib.scimath", "np.emath")
    return f"{module}.{name}".lstrip(".")
