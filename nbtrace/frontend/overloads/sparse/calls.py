"""Where SciPy's own matrices meet what is traced, and how NumPy and `pytree` see traced ones."""

import functools
import types
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.overloads.sparse.matrices import Sparse, as_sparse
from nbtrace.frontend.overloads.sparse.storage import FORMATS, is_real, scipy_sparse, splitter
from nbtrace.frontend.tracers.context import name_of
from nbtrace.frontend.tracers.deferred import unwrapped
from nbtrace.frontend.tracers.dispatch import PLUGINS, Plugin, tracers_among
from nbtrace.frontend.tracers.registry import Overload, When, finder

_CHANGING = ("__setitem__", "setdiag")

# The real matrices that each interpreter has seen made, by their identities.
_made: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _noted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = hooks.without_overload(function)(*args, **kwargs)
    if is_real(result) and result is not getattr(function, "__self__", None):
        result = _changeable(result) if type(result).__name__ == "lil_array" else result
        _made.setdefault(current_interpreter(), weakref.WeakValueDictionary())[id(result)] = result
    return result


class _Plain:
    """Python lets an object change its class only to one whose first base is laid out alike."""


@functools.cache
def _changeable_class(kind: Any) -> type:
    members = {"stands_for": kind, "__reduce_ex__": lambda self, _: (kind, (self.tocsr(),))}
    return type(kind)(kind.__name__, (_Plain, kind), {**members, "__module__": kind.__module__})


def _changeable(matrix: Any) -> Any:
    own: Any = object.__new__(_changeable_class(scipy_sparse().lil_array))
    vars(own).update(vars(matrix))
    return own


def _become_traced(matrix: Any) -> None:
    """Each name for it must see the assignment, so the object itself changes its class."""
    if id(matrix) not in _made.get(current_interpreter(), {}) or matrix.format == "dok":
        cause = (
            "a traced value can be assigned only into a LIL matrix that this very block has made."
        )
        raise unsupported(cause, "Collect rows, columns and values, and make a coo_array of them.")
    own = vars(as_sparse(matrix))
    matrix.__class__, matrix.__dict__ = Sparse, own


def _method(matrix: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name in _CHANGING:
        _become_traced(matrix)
    if name.startswith("__i"):
        cause = "a constant sparse matrix cannot take a traced value in place."
        if name not in ("__iadd__", "__isub__"):  # for which SciPy makes a new one
            raise unsupported(cause, "Write `a = a * b` in place of `a *= b`.")
        name = f"__{name[3:]}"
    return getattr(as_sparse(matrix), name)(*args, **kwargs)


@finder
def _find(function: Any) -> Overload | None:
    name, owner = name_of(function), unwrapped(getattr(function, "__self__", None))
    is_method = type(function) is types.MethodType and is_real(owner)
    if (is_method and name in ("tolil", "copy")) or (
        isinstance(function, type) and function.__module__ == "scipy.sparse._lil"
    ):
        return Overload(functools.partial(_noted, function), When.ALWAYS)
    return Overload(functools.partial(_method, owner, name)) if is_method else None


class _Sparse(Plugin):
    def owns(self, x: Any) -> bool:
        return type(x) is Sparse

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        own = next(x for x in tracers_among((args, kwargs)) if type(x) is Sparse)
        if not hasattr(function, "_implementation"):
            own.refuse(f"{name_of(function)} of a sparse matrix")
        return own.__array_function__(function, (), args, kwargs)

    def values(self, x: Any) -> Any:
        return x.__array__()


PLUGINS.insert(0, _Sparse())

_NAMES = ["Sparse", *(f"{format}_{family}" for format in FORMATS for family in ("array", "matrix"))]
pytree.SPLITTERS.update(dict.fromkeys(_NAMES, splitter(Sparse)))
