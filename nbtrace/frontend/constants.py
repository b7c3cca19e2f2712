"""The arrays that converted code makes are stand-ins, so traced values can be stored in them.

Until one is, such an array is a constant. What is computed from constants alone is computed at
once, by NumPy itself, and so can still decide a shape or go to any library.
"""

import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from nbtrace.core.primitive import EVALUATE, current_interpreter
from nbtrace.core.staging import folding
from nbtrace.frontend.arrays import ArrayTracer, assign
from nbtrace.frontend.context import current_trace
from nbtrace.frontend.conversion import in_form
from nbtrace.frontend.dispatch import implements, on_constants, tracers_among
from nbtrace.frontend.leftovers import replace_everywhere
from nbtrace.ir.scopes import setting
from nbtrace.ir.types import DTYPE_NAMES

# These write, or give a view only for some layouts, which a constant's value need not have.
_NEED_THE_CELL = (
    *(assign, operator.setitem, np.copyto, np.put, np.putmask, np.put_along_axis),
    *(np.fill_diagonal, np.reshape, np.ravel),
)

_made: ContextVar[list[Any] | None] = ContextVar("made", default=None)


def has_traced(*things: Any) -> bool:
    return not all(tracer.is_constant for tracer in tracers_among(things))


def adopted(x: Any) -> Any:
    """A stand-in for an array that is new, and that nothing else refers to."""
    if type(x) is not np.ndarray or x.dtype not in DTYPE_NAMES or not x.flags.writeable:
        return x
    trace = current_trace()
    if current_interpreter() is EVALUATE or (trace and trace.choices.is_literal):
        return x
    is_contiguous = x.flags.c_contiguous
    if x.size > 1 and ((bits := x.view(f"u{x.itemsize}")).flat[0] == bits.flat[-1]):
        x = np.broadcast_to(x.flat[0], x.shape) if bits.min() == bits.max() else x
    array = ArrayTracer(x)
    array.is_contiguous = is_contiguous
    return _noted(array)


def _noted(x: Any) -> Any:
    if type(x) is ArrayTracer and (made := _made.get()) is not None:
        made.append(weakref.ref(x))
    return x


def is_tracking() -> bool:
    return _made.get() is not None


def is_stand_in(x: Any) -> bool:
    return type(x) is ArrayTracer and x.is_constant


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Through lists, tuples and dicts. One in which nothing changes stays the same object."""
    if not isinstance(x, list | tuple | dict):
        return function(x)
    old = list(x.values() if isinstance(x, dict) else x)
    new = [mapped(function, item) for item in old]
    if all(map(operator.is_, old, new)):
        return x
    if isinstance(x, dict):
        return dict(zip(x, new, strict=True))
    return x._make(new) if hasattr(x, "_make") else type(x)(new)


def released(x: Any) -> Any:
    """A plain copy of a constant."""
    return in_form(np.array(x.value, order="C"), x.form) if is_stand_in(x) else x


def adopted_unless_shared(result: Any, given: Sequence[Any]) -> Any:
    def own(x: Any) -> Any:
        is_shared = type(x) is np.ndarray and any(
            x is y or np.may_share_memory(x, y) for y in given
        )
        return x if is_shared else adopted(x)

    return mapped(own, result)


@implements(on_constants)
def _on_constants(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], traced: Callable[[], Any]
) -> Any:
    given: list[np.ndarray] = []

    def read_only(x: Any) -> Any:
        if type(x) is np.ndarray:
            given.append(x)
        if not is_stand_in(x):
            return x
        given.append(view := x.value.view())
        view.flags.writeable = False
        return in_form(view, x.form)

    shared: list[bool] = []
    if function not in _NEED_THE_CELL and "out" not in kwargs and function.__name__ != "at":
        try:
            result = function(*mapped(read_only, args), **mapped(read_only, kwargs))
        except ValueError as error:
            if "read-only" not in str(error):
                raise
        else:
            mapped(lambda x: shared.append(type(x) is np.ndarray and not x.flags.writeable), result)
            if not any(shared):
                return adopted_unless_shared(result, given)
    with folding():
        return mapped(_noted, traced())


@contextmanager
def leaving_plain_arrays() -> Iterator[list[Any]]:
    """Around eager code. A constant that it stores outside becomes an ndarray again afterwards.

    What is put in the list does not count as outside.
    """
    kept: list[Any] = []
    with setting(_made, []) as made:
        yield kept
    own = {id(array) for tracer in tracers_among(kept) for array in getattr(tracer, "chain", ())}
    alive = (x for x in (ref() for ref in made or ()) if is_stand_in(x) and id(x) not in own)
    replace_everywhere((x, released(x)) for x in alive)
