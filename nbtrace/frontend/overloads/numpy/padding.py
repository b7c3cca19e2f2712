"""`np.pad`, one axis after another."""

from typing import Any

import numpy as np

from nbtrace.core.errors import located, unsupported
from nbtrace.frontend.overloads.numpy.composite import Arr, along, composite
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.numbers import as_dim, python_size
from nbtrace.frontend.tracers.values import as_array, lift
from nbtrace.ops import slicing

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}

# The one keyword that each mode takes.
_KEYWORDS = {
    **dict.fromkeys(("edge", "wrap", "empty")),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
    "constant": "constant_values",
    "linear_ramp": "end_values",
}


def _pairs(given: Any, rank: int) -> list[list[Any]]:
    """For each axis, what is for before it and for after it."""
    if isinstance(given, dict):
        own = {axis % rank: _pairs(pair, 1)[0] for axis, pair in given.items()}
        return [own.get(axis, [0, 0]) for axis in range(rank)]

    def nested(x: Any) -> Any:
        if type(x) in (list, tuple) or getattr(x, "shape", ()) != ():
            return [nested(y) for y in x]
        leaves.append(x)
        return len(leaves) - 1

    leaves: list[Any] = []
    numbers = np.array(nested(given), int)
    numbers = numbers.ravel() if numbers.shape == (1, 2) else numbers
    return [[leaves[n] for n in pair] for pair in np.broadcast_to(numbers, (rank, 2))]


@composite(np.pad)
def pad(array: Arr, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    if callable(mode):
        cause = "np.pad with a function as its mode cannot be traced."
        raise unsupported(cause, "Join the edges with np.concatenate.")
    if mode not in _KEYWORDS or {*kwargs} - {_KEYWORDS[mode]}:
        raise ValueError(located(f"mode {mode!r} is not supported, or not with these keywords"))
    widths = _pairs(pad_width, array.ndim)
    if any(python_size(as_dim(width)) < 0 for pair in widths for width in pair):
        raise ValueError(located("index can't contain negative values"))
    setting = kwargs.get(_KEYWORDS[mode] or "", None if mode in _STATISTICS else 0)
    if mode == "empty" or (mode == "constant" and type(setting) is int and setting == 0):
        starts = tuple(as_dim(before) for before, _ in widths)
        shape = tuple(
            as_dim(sum(pair) + size) for pair, size in zip(widths, array.shape, strict=True)
        )
        return ArrayTracer(
            slicing.pad(lift(array), starts=starts, steps=(1,) * array.ndim, shape=shape)
        )
    for axis, (pair, settings) in enumerate(zip(widths, _pairs(setting, array.ndim), strict=True)):
        if sum(pair) == 0:
            continue
        if mode != "constant" and array.shape[axis] == 0:
            raise ValueError(located(f"can't extend empty axis {axis} in the mode {mode!r}"))
        if kwargs.get("reflect_type") == "odd":
            edges = _reflected_through_edges(array, axis, [*map(int, pair)], mode == "reflect")
        elif mode in ("wrap", "reflect", "symmetric"):
            size = int(array.shape[axis])
            sources = np.pad(np.arange(size), [*map(int, pair)], mode)
            edges = [
                _taken(array, own, axis)
                for own in np.split(sources, [pair[0], pair[0] + size])[::2]
            ]
        else:
            sides = zip((array, np.flip(array, axis)), pair, settings, strict=True)
            edges = [_before(x, axis, width, mode, own) for x, width, own in sides]
            edges[1] = np.flip(edges[1], axis)
        array = as_array(np.concatenate([edges[0], array, edges[1]], axis))
    return array


def _taken(array: Any, sources: np.ndarray, axis: int) -> Any:
    """As a slice where it can be, which fuses better and has a cheaper gradient."""
    (step, *others) = set(np.diff(sources).tolist()) or {1}
    if others or abs(step) != 1 or not len(sources):
        return np.take(array, sources, axis)
    return along(along(array, axis, slice(int(sources[0]), None, step)), axis, slice(len(sources)))


def _reflected_through_edges(
    array: Any, axis: int, widths: list[int], skips_edge: bool
) -> list[Any]:
    """Each round mirrors all the whole periods so far, as in NumPy: that decides which of the
    infinities meet and give NaN."""
    size, skip = len(rows := np.moveaxis(array, axis, 0)), int(skips_edge)
    if size == 1:
        return [_before(array, axis, width, "edge", None) for width in widths]
    missing = widths
    while any(missing):
        most = (len(rows) - skip) // (size - skip) * (size - skip)
        ends = zip((rows, rows[::-1]), missing, strict=True)
        before, after = (2 * x[:1] - x[skip : skip + min(n, most)] for x, n in ends)
        rows = np.concatenate([before[::-1], rows, after]).astype(array.dtype)
        missing = [max(n - most, 0) for n in missing]
    return [np.moveaxis(x, 0, axis) for x in (rows[: widths[0]], rows[widths[0] + size :])]


def _before(array: Any, axis: int, width: Any, mode: str, setting: Any) -> Any:
    shape = (*array.shape[:axis], width, *array.shape[axis + 1 :])
    if mode == "constant":
        return np.full_like(array, setting, shape=shape)
    if mode == "linear_ramp":
        edge = along(array, axis, 0)
        return np.linspace(as_array(setting), edge, width, False, dtype=array.dtype, axis=axis)
    edge = along(array, axis, slice(1 if mode == "edge" else setting))
    if mode != "edge":
        edge = _STATISTICS[mode](edge, axis, keepdims=True)
        edge = np.rint(edge) if array.dtype.kind in "iu" else edge
    return np.broadcast_to(edge.astype(array.dtype), shape)
