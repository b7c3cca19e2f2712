"""The arrays that converted code makes are tracers, so traced values can be stored in them.

Until one is, such an array is a constant. What is computed from constants alone is computed at
once, by NumPy itself, and so can still decide a shape or go to any library.
"""

import operator
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from nbtrace.core.primitive import EVALUATE, current_interpreter
from nbtrace.frontend.guards.objects import is_python_class
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import EagerRun, current_trace, eager_run
from nbtrace.frontend.tracers.dispatch import tracers_among
from nbtrace.frontend.tracers.leftovers import replace_everywhere
from nbtrace.frontend.tracers.tracer import in_form
from nbtrace.ir.scopes import setting
from nbtrace.ir.types import DTYPE_NAMES

_made: ContextVar[list[Any] | None] = ContextVar("made", default=None)


def adopted(x: Any) -> Any:
    """A tracer for an array that is new, and that nothing else refers to."""
    if type(x) is not np.ndarray or x.dtype not in DTYPE_NAMES or not x.flags.writeable:
        return x
    trace = current_trace()
    if current_interpreter() is EVALUATE or (trace and trace.choices.is_literal):
        return x
    is_contiguous = x.flags.c_contiguous
    if x.size > 1 and _is_uniform(x.real) and (x.dtype.kind != "c" or _is_uniform(x.imag)):
        x = np.broadcast_to(x.flat[0], x.shape)
    array = ArrayTracer(x)
    array.is_contiguous = is_contiguous
    return noted(array)


def _is_uniform(x: np.ndarray) -> bool:
    bits = x.view(f"u{x.itemsize}")
    return bool(bits.flat[0] == bits.flat[-1] and bits.min() == bits.max())


def noted(x: Any) -> Any:
    if type(x) is ArrayTracer and (made := _made.get()) is not None:
        made.append(weakref.ref(x))
    return x


def is_tracking() -> bool:
    return _made.get() is not None


def is_constant_array(x: Any) -> bool:
    return type(x) is ArrayTracer and x.is_constant


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Through lists, tuples and dicts. One in which nothing changes stays the same object."""
    kind = type(x)
    is_container = kind in (list, dict, OrderedDict, defaultdict) or issubclass(kind, tuple)
    if not is_container and kind.__name__ != "DictMirror":
        return function(x)
    old = list(x.values() if isinstance(x, dict) else x)
    new = [mapped(function, item) for item in old]
    if all(map(operator.is_, old, new)):
        return x
    if isinstance(x, dict):
        return dict(zip(x, new, strict=True))
    if kind is list or not is_python_class(kind):
        return kind(new)
    own = tuple.__new__(kind, new)  # its class may take other arguments, and keep more fields
    getattr(own, "__dict__", {}).update(mapped(function, getattr(x, "__dict__", {})))
    return own


def leaves_of(x: Any) -> list[Any]:
    """What `mapped` would give its function."""
    leaves: list[Any] = []
    mapped(lambda leaf: [leaves.append(leaf), leaf][1], x)  # type: ignore[func-returns-value]
    return leaves


def released(x: Any) -> Any:
    """A plain copy of a constant."""
    return in_form(np.array(x.value, order="C"), x.form) if is_constant_array(x) else x


def adopted_unless_shared(result: Any, given: Sequence[Any]) -> Any:
    def own(x: Any) -> Any:
        is_shared = type(x) is np.ndarray and any(
            x is y or np.may_share_memory(x, y) for y in given
        )
        return x if is_shared else adopted(x)

    return mapped(own, result)


def leaving_plain_arrays(function: Callable[..., Any], *args: Any) -> Any:
    """Call eager code. A constant that it returns, or stores outside, becomes an ndarray again."""
    if (run := eager_run.get()) is None:
        with setting(eager_run, EagerRun()):
            return leaving_plain_arrays(function, *args)
    with setting(_made, []) as made:
        result = mapped(released, function(*args))
    if made:
        own = {id(array) for x in tracers_among([result]) for array in getattr(x, "chain", ())}
        alive = (x for x in (ref() for ref in made) if is_constant_array(x) and id(x) not in own)
        replace_everywhere([weakref.ref(x) for x in alive], released, run.holders)
    return result
