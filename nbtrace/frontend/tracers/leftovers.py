"""A tracer that eager code has stored outside becomes the plain value again afterwards."""

import gc
import types
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.primitive import is_staging, settled
from nbtrace.frontend.guards.objects import MISSING, cell_contents, is_ours, slot_names
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import EagerRun, current_trace, eager_run
from nbtrace.frontend.tracers.dispatch import LibraryTracer
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.frontend.tracers.tracer import in_form
from nbtrace.ir.scopes import setting

T = TypeVar("T")

# Converted code notes so many of the objects that it has stored into last.
MOST_HOLDERS = 1024


def note_holder(holder: Any) -> None:
    if (run := eager_run.get()) and not hasattr(type(holder), "is_settled"):
        run.holders[id(holder)] = holder
        if len(run.holders) > MOST_HOLDERS:
            del run.holders[next(iter(run.holders))]


def replace_everywhere(
    references: list[Any], replacement: Callable[[Any], Any], holders: dict[int, Any]
) -> None:
    """Replace the objects that are still alive, wherever they are held.

    Most are in the noted `holders`. The whole heap is searched only for any that remain.
    """
    for is_noted in (True, False):
        # A name bound with `:=` would outlive the list, and keep its last object alive.
        olds = [x for x in (reference() for reference in references) if x is not None]
        news = {id(old): new for old in olds if (new := replacement(old)) is not old}
        olds = [old for old in olds if id(old) in news]
        if not olds:
            return
        for holder in list(holders.values()) if is_noted else gc.get_referrers(*olds):
            if holder is not olds:
                _replace_in(holder, news)
        del olds


def _replace_in(holder: Any, news: dict[int, Any]) -> None:
    def new(x: Any) -> Any:
        if type(x) is tuple and any(id(item) in news for item in x):
            return tuple(map(new, x))
        return news.get(id(x), x)

    if type(holder) is types.CellType and cell_contents(holder) is not MISSING:
        holder.cell_contents = new(holder.cell_contents)
    kind = type(holder)
    if is_ours(holder) or issubclass(kind, type):
        return
    for name in slot_names(kind):
        if (value := new(x := getattr(holder, name, None))) is not x:
            object.__setattr__(holder, name, value)
    entries = holder if issubclass(kind, dict | list | deque) else getattr(holder, "__dict__", None)
    if entries is not None:
        for key, x in list(entries.items() if isinstance(entries, dict) else enumerate(entries)):
            if (value := new(x)) is not x:
                entries[key] = value


def leaving_no_tracers(derivative: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a derivative. Once the outermost has its results, whatever still lives was stored."""
    outer = eager_run.get()
    if (outer and outer.tracers is not None) or current_trace() or is_staging():
        return derivative(*args, **kwargs)
    with setting(eager_run, run := EagerRun([])):
        results = derivative(*args, **kwargs)
    if alive := [reference for reference in run.tracers or () if reference() is not None]:
        replace_everywhere(alive, _plain, run.holders)
        # A library's value that is built again around plain arrays is a real one.
        replace_everywhere(alive, _rebuilt, run.holders)
    return results


def _plain(x: Any) -> Any:
    value = _last_value(x) if type(x) in (ArrayTracer, Number) else None
    return in_form(np.array(value), x.form) if type(value) is np.ndarray else x


def _rebuilt(x: Any) -> Any:
    return pytree.tree_map(lambda leaf: leaf, x) if isinstance(x, LibraryTracer) else x


def _last_value(tracer: Any) -> Any:
    """A view is read again, since its base may have been written."""
    root, *views = getattr(tracer, "chain", [tracer])
    value = settled(root._value)
    for view in views if type(value) is np.ndarray else ():
        value = view.viewing.read(value)
    return value
