"""`np.apply_along_axis`. NumPy's own loop is over an iterator of indices, which would unroll."""

from typing import Any

import numpy as np

from nbtrace.core.errors import located
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.functions import as_converted
from nbtrace.frontend.calls.libraries import needs_conversion
from nbtrace.frontend.tracers.registry import When, overload
from nbtrace.frontend.tracers.values import as_array


def _for_each_row(function: Any, rows: Any) -> Any:
    """This is converted like a user's code, so its loop is compiled."""
    first = np.asarray(function(rows[0]))
    results = np.zeros((len(rows), *first.shape), first.dtype)
    results[0] = first
    for i in range(1, len(rows)):
        results[i] = function(rows[i])
    return results


@overload(np.apply_along_axis, when=When.ALWAYS)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    if not needs_conversion(np.apply_along_axis, (func1d, arr, *args), kwargs):
        return hooks.without_overload(np.apply_along_axis)(func1d, axis, arr, *args, **kwargs)
    rows = as_array(np.moveaxis(as_array(arr), axis, -1))
    others, axis = rows.shape[:-1], axis % rows.ndim
    if 0 in others:
        raise ValueError(located("Cannot apply_along_axis when any iteration dimensions are 0"))
    results = as_converted(hooks, _for_each_row)(
        lambda row: hooks.callee(func1d)(row, *args, **kwargs), rows.reshape(-1, rows.shape[-1])
    )
    own = range(results.ndim - 1)
    results = results.reshape((*others, *results.shape[1:]))
    return np.moveaxis(results, [len(others) + i for i in own], [axis + i for i in own])
