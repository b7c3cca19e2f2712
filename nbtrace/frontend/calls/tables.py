"""Loop over integers that foreign code has given, such as a set of pairs, as over an array."""

from typing import Any

import numpy as np

from nbtrace.frontend.calls.effects import call_later
from nbtrace.frontend.calls.proxies import Hooks
from nbtrace.frontend.calls.results import Handle
from nbtrace.frontend.calls.sites import Manner
from nbtrace.frontend.tracers.context import active_trace
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.grown_lists import table_of_one
from nbtrace.frontend.tracers.values import as_array


def as_table(hooks: Hooks, items: Any) -> Any:
    """A list with `Items` in the place of such a container, and anything else as it is."""
    handle = deferred(items)
    if not isinstance(handle, Handle) or handle.kind not in (set, list) or not handle.example:
        return items
    first = next(iter(handle.example))
    width = len(first) if type(first) is tuple else None
    if active_trace().choices.expands_lists or integers(handle.example, width) is None:
        return items
    if (rows := call_later(hooks, integers, (items, width), {}, Manner(only_looks=True))) is None:
        return items
    columns = [as_array(rows)[:, column] for column in range(width or 1)]
    return [table_of_one(first, None)._replace(columns=columns).as_items()]


def integers(items: Any, width: int | None) -> np.ndarray | None:
    """A row for each int, or for each tuple of so many. None if there is anything else."""
    rows = [(x,) for x in items] if width is None else [*items]
    if not all(type(x) is tuple and len(x) == (width or 1) for x in rows):
        return None
    is_whole = all(type(n) is int and abs(n) < 2**63 for row in rows for n in row)
    return np.array(rows, int).reshape(len(rows), width or 1) if is_whole else None
