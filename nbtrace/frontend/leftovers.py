"""A stand-in that eager code has stored outside becomes the plain value again afterwards."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.primitive import is_staging, settled
from nbtrace.frontend.arrays import ArrayTracer
from nbtrace.frontend.context import born, current_trace
from nbtrace.frontend.conversion import in_form
from nbtrace.frontend.dispatch import is_labelled
from nbtrace.frontend.numbers import Number
from nbtrace.ir.scopes import setting


def replace_everywhere(pairs: Iterable[tuple[Any, Any]]) -> None:
    """In each list, dict and object that holds the first of a pair. This reads the whole heap."""
    known = {id(pair[0]): pair for pair in pairs}
    for holder in gc.get_referrers(*(old for old, _ in known.values())) if known else ():
        entries = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", None)
        if entries is None or isinstance(holder, ArrayTracer | type):
            continue
        for key, x in list(entries.items() if isinstance(entries, dict) else enumerate(entries)):
            if id(x) in known:
                entries[key] = known[id(x)][1]


@contextmanager
def leaving_no_tracers() -> Iterator[None]:
    """Around a derivative. Once the outermost has its results, whatever still lives was stored."""
    if born.get() is not None or current_trace() or is_staging():
        yield
        return
    with setting(born, []) as made:
        yield
    alive = (x for x in (ref() for ref in made or ()) if type(x) in (ArrayTracer, Number))
    values = ((x, _last_value(x)) for x in alive)
    replace_everywhere(
        (x, in_form(np.array(value), x.form)) for x, value in values if type(value) is np.ndarray
    )
    # A Series that is built again around a plain array is a real one.
    columns = (x for x in (ref() for ref in made or ()) if is_labelled(x))
    replace_everywhere((x, pytree.tree_map(lambda leaf: leaf, x)) for x in columns)


def _last_value(tracer: Any) -> Any:
    """A view is read again, since its base may have been written."""
    root, *views = getattr(tracer, "chain", [tracer])
    value = settled(root._value)
    for view in views if type(value) is np.ndarray else ():
        value = view.viewing.read(value)
    return value
