"""Subclasses of ndarray that are written in Python, such as quantities with units.

A tracer of one has a plain array and the instance's attributes. What the class defines is
converted. What it inherits from ndarray is written here, with NumPy's protocols for subclasses.
"""

import functools
import operator
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy._core import _methods

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.packages import is_users
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls import attributes, hooks
from nbtrace.frontend.calls.libraries import converted_call, python_of
from nbtrace.frontend.calls.proxies import SPECIAL_METHODS
from nbtrace.frontend.calls.resolver import has_python
from nbtrace.frontend.guards.objects import MISSING, class_member, is_python_class
from nbtrace.frontend.overloads.numpy.complex_numbers import view_as
from nbtrace.frontend.overloads.numpy.table import IMPLEMENTATIONS, implements
from nbtrace.frontend.tracers.arrays import IN_PLACE, ArrayTracer
from nbtrace.frontend.tracers.constants import leaves_of, mapped
from nbtrace.frontend.tracers.deferred import unwrapped
from nbtrace.frontend.tracers.dispatch import PLUGINS, LibraryTracer, Plugin, dispatch, has_traced
from nbtrace.frontend.tracers.registry import Overload, When, finder, overload
from nbtrace.frontend.tracers.tracer import OPERATORS, Form, Tracer, note_tracer
from nbtrace.frontend.tracers.values import as_array, form_of, lift

_OURS = frozenset(
    {"_kind", "_array", "_is_outside", "__dict__", *vars(LibraryTracer)} - {"__doc__", "__module__"}
)

_UFUNCS = {python.__name__.strip("_"): ufunc for ufunc, python in OPERATORS.items()}
_UFUNCS |= {"gt": np.greater, "ge": np.greater_equal, "divmod": np.divmod}

# ndarray leaves these methods to Python, which calls ufuncs.
_IN_PYTHON = {x: f"_{x}" for x in ("sum", "prod", "mean", "var", "std", "any", "all", "clip")}
_IN_PYTHON |= {"max": "_amax", "min": "_amin"}

# Of NumPy's compiled functions, these give a result of their operand's class.
_KEEPING_THE_CLASS = (np.dot, np.inner, np.empty_like)


def is_subclass(kind: Any) -> bool:
    """But for the matrix, NumPy's own subclasses rest on more than the protocols."""
    if not (isinstance(kind, type) and issubclass(kind, np.ndarray)) or kind is np.ndarray:
        return False
    own = (base for base in kind.__mro__ if issubclass(base, np.ndarray) and base is not np.ndarray)
    return all(x is np.matrix or (is_python_class(x) and is_users(x.__module__)) for x in own)


class Subclassed(LibraryTracer):
    __slots__ = ("_array", "_is_outside", "_kind")

    def __init__(self, kind: type, array: Any) -> None:
        self._kind, self._array, self._is_outside = kind, array, False
        note_tracer(self)

    def as_outside(self) -> None:
        self._is_outside = True

    def __getattribute__(self, name: str) -> Any:
        if name in _OURS:
            return object.__getattribute__(self, name)
        if name == "__class__":
            return self._kind
        if name in vars(self) and not hasattr(type(class_member(self._kind, name)), "__set__"):
            return vars(self)[name]
        try:
            return inherited(self, name, self._kind.__mro__)
        except AttributeError:
            if not has_python(fallback := class_member(self._kind, "__getattr__")):
                raise
        return hooks.callee(fallback)(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OURS:
            object.__setattr__(self, name, value)
        else:
            inherited(self, "__setattr__", self._kind.__mro__)(name, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch(function, args, kwargs)


def _forwarding(name: str) -> Any:
    return lambda self, /, *args, **kwargs: getattr(self, name)(*args, **kwargs)


for _name in (SPECIAL_METHODS & {*vars(np.ndarray)}) - {*vars(Subclassed), "__hash__"}:
    setattr(Subclassed, _name, _forwarding(_name))


def inherited(x: Subclassed, name: str, bases: Sequence[type]) -> Any:
    """An attribute of `x` as the first of these classes to have it defines it."""
    if (owner := next((base for base in bases if name in vars(base)), None)) is None:
        raise AttributeError(f"{x._kind.__name__!r} object has no attribute {name!r}")
    if owner in (np.ndarray, object):
        return _of_ndarray(x, name)
    member = vars(owner)[name]
    if type(member) is types.FunctionType:
        return functools.partial(hooks.callee(member), x)
    if has_python(class_member(type(member), "__get__")):
        return hooks.special(member, "__get__", x, x._kind)
    if isinstance(member, property):
        return hooks.callee(member.fget)(x)
    if isinstance(member, classmethod | staticmethod):
        return member.__get__(None, x._kind)
    return attributes.member_of(owner, name)


def viewed(array: Any, kind: type, parent: Any) -> Any:
    """An array as one of a subclass, which then takes what it wants from the `parent`."""
    if kind is np.ndarray:
        return array
    if form_of(array) is not Form.ARRAY or not isinstance(array, Tracer):
        array = ArrayTracer(lift(array))
    new = Subclassed(kind, array)
    new.__array_finalize__(parent)
    return new


def _traced(x: Any) -> Any:
    if not is_subclass(type(own := unwrapped(x))):
        return x
    new = Subclassed(type(own), as_array(np.ndarray.view(own, np.ndarray)))
    new._array.protected_as, new._is_outside = "an array from outside the function", True
    vars(new).update(getattr(own, "__dict__", {}))
    return new


def _plain(tree: Any) -> Any:
    return mapped(lambda x: x._array if type(x := _traced(x)) is Subclassed else x, tree)


# What ndarray does


def _of_ndarray(x: Subclassed, name: str) -> Any:
    if name in _OWN_METHODS:
        return functools.partial(_OWN_METHODS[name], x)
    if name in _IN_PYTHON:
        return lambda *args, **kwargs: converted_call(
            hooks, getattr(_methods, _IN_PYTHON[name]), (x, *args), kwargs
        )
    word = name.strip("_") if name.startswith("__") else ""
    if word in _UFUNCS or (word[:1] in ("r", "i") and word[1:] in _UFUNCS):
        return functools.partial(_operated, x, word)
    if not callable(member := getattr(x._array, name)):
        return _derived(member, x)
    return lambda *args, **kwargs: _derived(member(*_plain(args), **_plain(kwargs)), x)


def _derived(result: Any, parent: Subclassed) -> Any:
    is_array = isinstance(result, Tracer | np.ndarray) and form_of(result) is Form.ARRAY
    return viewed(result, parent._kind, parent) if is_array else result


def _operated(x: Subclassed, word: str, *others: Any) -> Any:
    if word in _UFUNCS:
        defers = any(x._array.defers_to(other) for other in others if not _owns(other))
        return NotImplemented if defers else _ufunc(_UFUNCS[word], (x, *others), {})
    args, kwargs = ((*others, x), {}) if word[0] == "r" else ((x, *others), {"out": (x,)})
    return _ufunc(_UFUNCS[word[1:]], args, kwargs)


def view(x: Any, dtype: Any = None, **options: Any) -> Any:
    """`ndarray.view`, of a plain array too. A class may stand in the place of the dtype."""
    kind = options.get("type")
    if isinstance(dtype, type) and issubclass(dtype, np.ndarray):
        dtype, kind = None, dtype
    if kind not in (None, np.ndarray) and not is_subclass(kind):
        cause = f"a {kind.__module__}.{kind.__name__} cannot be traced."
        raise unsupported(cause, "Work on plain arrays.")
    array = view_as(_plain(x), dtype)
    return viewed(array, kind or x.__class__, x) if kind or _owns(x) else array


implements(np.ndarray.view)(view)


@overload(np.matrix)
def _matrix(data: Any, dtype: Any = None, copy: bool = True) -> Any:
    array = hooks.callee(np.array)(_plain(data), dtype, copy=copy or None, ndmin=2)
    if array.ndim > 2:
        raise ValueError("matrix must be 2-dimensional")
    return viewed(array, np.matrix, None)


def _set_attribute(x: Subclassed, name: str, value: Any) -> None:
    member = class_member(x._kind, name)
    if isinstance(member, property) and member.fset:
        hooks.callee(member.fset)(x, value)
    elif name == "shape" and member is vars(np.ndarray)[name] and not x._is_outside:
        x._array = x._array.reshape(value)
    elif name in vars(np.ndarray) and member is vars(np.ndarray)[name]:
        setattr(x._array, name, _plain(value))
    elif x._is_outside and vars(x).get(name, MISSING) is not value:
        cause = f"setting `{name}` of a {x._kind.__name__} from outside cannot be traced."
        raise unsupported(cause, "Set it on a copy.")
    else:
        vars(x)[name] = value


def _overrides(operands: Sequence[Any], name: str) -> list[Subclassed]:
    """One operand of each class that defines a protocol's method, subclasses before their bases."""
    own = (x for x in operands if type(x) is Subclassed and has_python(class_member(x._kind, name)))
    by_kind: dict[type, Subclassed] = {}
    for x in own:
        by_kind.setdefault(x._kind, x)
    return sorted(by_kind.values(), key=lambda x: -sum(map(x._kind.__mro__.count, by_kind)))


def _ufunc(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    args, kwargs = mapped(_traced, (tuple(args), dict(kwargs)))
    if type(kwargs.get("out")) not in (tuple, type(None)):
        kwargs["out"] = (kwargs["out"],)
    is_method = not isinstance(function, np.ufunc)
    ufunc, method = (function.__self__, function.__name__) if is_method else (function, "__call__")
    if method in ("reduce", "accumulate"):  # NumPy passes their options on by name
        options = dict(
            zip(("axis", "dtype", "out", "keepdims", "initial", "where"), args[1:], strict=False)
        )
        options["out"] = out if (out := options.get("out")) is None else (out,)
        given = {k: v for k, v in (options | kwargs).items() if v is not np._NoValue}
        args, kwargs = args[:1], {k: v for k, v in given.items() if k != "out" or v is not None}
    overriding = _overrides([*args, *(kwargs.get("out") or ())], "__array_ufunc__")
    for x in overriding:
        if (result := x.__array_ufunc__(ufunc, method, *args, **kwargs)) is not NotImplemented:
            return result
    if overriding:
        raise TypeError(f"operand type(s) all returned NotImplemented from {ufunc.__name__}")
    return _plain_ufunc(None, ufunc, method, *args, **kwargs)


def _plain_ufunc(_: Any, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """On plain arrays. The operand of the highest priority then wraps each result."""
    outs = kwargs.get("out") or ()
    if _overrides([*args, *outs], "__array_ufunc__"):
        return NotImplemented
    function = hooks.callee(ufunc if method == "__call__" else getattr(ufunc, method))
    results = function(*_plain(args), **_plain(kwargs))
    if outs or not (own := [x for x in args if type(x) is Subclassed]):
        return results if not outs else outs[0] if len(outs) == 1 else outs
    first = max(own, key=lambda x: x.__array_priority__)

    def wrapped(result: Any, position: int) -> Any:
        context = (ufunc, args, position) if method == "__call__" else None
        return first.__array_wrap__(ArrayTracer(lift(result)), context, not np.ndim(result))

    if type(results) is tuple:
        return tuple(map(wrapped, results, range(len(results))))
    return results if results is None else wrapped(results, 0)


def _function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    args, kwargs = mapped(_traced, (tuple(args), dict(kwargs)))
    leaves = leaves_of((args, kwargs))
    kinds = tuple(dict.fromkeys(x.__class__ for x in leaves if isinstance(x, np.ndarray)))
    for x in _overrides(leaves, "__array_function__"):
        if (result := x.__array_function__(function, kinds, args, kwargs)) is not NotImplemented:
            return result
        raise TypeError(f"no implementation found for {function.__name__}")
    return _plain_function(None, function, kinds, args, kwargs)


def _plain_function(_: Any, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
    if not (own := [x for x in leaves_of((args, kwargs)) if type(x) is Subclassed]):
        return hooks.callee(function)(*args, **kwargs)
    is_linear_algebra = function.__module__ == "numpy.linalg" and function in IMPLEMENTATIONS
    if python_of(function) and not is_linear_algebra:
        return converted_call(hooks, function, args, kwargs)
    result = hooks.callee(function)(*_plain(args), **_plain(kwargs))
    if is_linear_algebra:  # its matrices have the class of its last operand
        last = _traced(args[function is np.linalg.solve])
        least = 1 if function is np.linalg.solve else 2
        keeps_class = lambda x: _owns(last) and np.ndim(x) >= least  # noqa: E731
        return mapped(lambda x: last.__array_wrap__(x) if keeps_class(x) else x, result)
    first = max(own, key=lambda x: x.__array_priority__)
    keeps = function in _KEEPING_THE_CLASS and kwargs.get("subok", True)
    keeps |= function is np.concatenate and first.__array_priority__ > 0
    return _derived(result, first) if keeps else result


_OWN_METHODS: dict[str, Any] = {
    "view": view,
    "__setattr__": _set_attribute,
    "__array_finalize__": lambda x, parent: None,
    "__array_wrap__": lambda x, array, *_, **__: viewed(_plain(array), x._kind, x),
    "__array_ufunc__": _plain_ufunc,
    "__array_function__": _plain_function,
    "__array__": lambda x, *args, **kwargs: hooks.callee(np.asarray)(x._array, *args, **kwargs),
    "__iter__": lambda x: (x[i] for i in range(len(x._array))),
    "cumsum": lambda x, axis=None, dtype=None, out=None: _ufunc(
        np.add.accumulate, (x.ravel() if axis is None else x, axis or 0, dtype, out), {}
    ),
    **{
        f"__{kind.__name__}__": lambda x, kind=kind: hooks.callee(kind)(x._array)
        for kind in (float, int, complex, bool, len)
    },
}


def _owns(x: Any) -> bool:
    return type(x) is Subclassed or is_subclass(type(unwrapped(x)))


class _Subclasses(Plugin):
    def owns(self, x: Any) -> bool:
        return _owns(x)

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if isinstance(getattr(function, "__self__", function), np.ufunc):
            return _ufunc(function, args, kwargs)
        if function in IN_PLACE:
            return _ufunc(_UFUNCS[IN_PLACE[function].__name__.strip("_")], args, {"out": args[:1]})
        if function in (operator.getitem, operator.setitem) or hasattr(function, "__objclass__"):
            return dispatch(function, _plain(tuple(args)), _plain(dict(kwargs)))
        return _function(function, args, kwargs)

    def values(self, x: Any) -> Any:
        return _traced(x)._array

    def operand(self, x: Any) -> Any:
        return _traced(x) if current_interpreter().is_transform else x

    def inherited(self, x: Any, name: str, bases: Sequence[type]) -> Any:
        return inherited(x, name, bases) if type(x) is Subclassed else MISSING


PLUGINS.insert(0, _Subclasses())


@finder
def _find(function: Any) -> Overload | None:
    """A method of ndarray that is called by its name, as in `np.ndarray.view(self, cls)`."""
    is_bound = hasattr(function, "__self__")
    if is_bound or getattr(function, "__objclass__", None) is not np.ndarray:
        return None

    def call(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _owns(x) and (type(x) is Subclassed or current_interpreter().is_transform):
            return _of_ndarray(_traced(x), function.__name__)(*args, **kwargs)
        if not has_traced(x, args, kwargs) and not isinstance(x, Tracer):
            return hooks.without_overload(function)(x, *args, **kwargs)
        return getattr(as_array(x), function.__name__)(*args, **kwargs)

    return Overload(call, When.ALWAYS)


# To `pytree`, an instance holds its array and its attributes.


def _built(kind: type, names: tuple[str, ...], children: list[Any]) -> Any:
    array, *values = children
    is_traced = any(isinstance(x, Tracer) for x in children)
    new: Any = Subclassed(kind, as_array(array)) if is_traced else np.asarray(array).view(kind)
    getattr(new, "__dict__", {}).update(zip(names[1:], values, strict=True))
    return new


@functools.lru_cache(256)
def _details(kind: type, names: tuple[str, ...]) -> pytree.Custom:
    return pytree.Custom(("array", *names), functools.partial(_built, kind))


def _split(x: Any) -> Any:
    if type(x) is not Subclassed and not is_subclass(type(x)):
        return None
    own = getattr(x, "__dict__", {})
    array = x._array if type(x) is Subclassed else np.ndarray.view(x, np.ndarray)
    return _details(x.__class__, tuple(own)), [array, *own.values()]


pytree.SPLITTERS.update(dict.fromkeys(("Subclassed", pytree.ANY_SUBCLASS), _split))
