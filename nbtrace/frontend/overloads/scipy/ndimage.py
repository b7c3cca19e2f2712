"""The compiled functions beneath `scipy.ndimage`'s filters and interpolation.

Each computes in double precision, and writes to an `output`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.frontend.overloads.numpy.composite import known
from nbtrace.frontend.overloads.scipy.routines import routine, scipy
from nbtrace.frontend.overloads.scipy.signal import correlated
from nbtrace.frontend.tracers.registry import register_name
from nbtrace.frontend.tracers.values import as_array

# How an image goes on beyond its edges, in SciPy's numbering; and NumPy's names for the same.
NEAREST, WRAP, REFLECT, MIRROR, CONSTANT, GRID_WRAP, GRID_CONSTANT = range(7)
_PADDING = ("edge", "wrap", "symmetric", "reflect", "constant", "wrap", "constant")


def _compiled(name: str) -> Any:
    return register_name(f"scipy.ndimage._nd_image.{name}")


def _doubles(x: Any) -> Any:
    return as_array(as_array(x).astype(float))


# Filters


def _padded(image: Any, sizes: Sequence[int], origins: Sequence[int], mode: int, cval: Any) -> Any:
    widths = [(n // 2 + at, n - 1 - n // 2 - at) for n, at in zip(sizes, origins, strict=True)]
    options = {"constant_values": cval} if _PADDING[mode] == "constant" else {}
    return np.pad(_doubles(image), widths, _PADDING[mode], **options)  # type: ignore[call-overload]


def _along(image: Any, axis: int, own: int, others: int) -> list[int]:
    return [int(own) if other == axis % image.ndim else others for other in range(image.ndim)]


@_compiled("correlate")
def _correlate(image: Any, weights: Any, output: Any, mode: int, cval: Any, origins: Any) -> None:
    """Unlike the filter along one axis, it skips whatever has no weight, a NaN too."""
    padded = _padded(image, weights.shape, origins, mode, cval)
    windows = np.lib.stride_tricks.sliding_window_view(as_array(padded), weights.shape)
    counted = np.where((weights == 0) & ~np.isfinite(windows), 0, windows)
    output[...] = (counted * weights).sum(tuple(range(-weights.ndim, 0)))


@_compiled("correlate1d")
def _correlate1d(
    image: Any, weights: Any, axis: int, output: Any, mode: int, cval: Any, origin: int
) -> None:
    weights = weights.reshape(_along(image, axis, len(weights), 1))
    padded = _padded(image, weights.shape, _along(image, axis, origin, 0), mode, cval)
    output[...] = correlated(padded, weights)


def _of_windows(
    image: Any, size: int, axis: int, output: Any, mode: int, cval: Any, origin: int, how: Any
) -> None:
    padded = _padded(
        image, _along(image, axis, size, 1), _along(image, axis, origin, 0), mode, cval
    )
    output[...] = how(np.lib.stride_tricks.sliding_window_view(padded, int(size), axis), -1)


_compiled("uniform_filter1d")(functools.partial(_of_windows, how=np.mean))
_compiled("min_or_max_filter1d")(
    lambda *args: functools.partial(_of_windows, how=np.min if args[-1] else np.max)(*args[:-1])
)


# The coefficients of interpolating splines

# On shorter lines, how SciPy starts its recursions shows in the result. There it is a matrix.
SHORT_LINE = 64
_MODES = ("nearest", "wrap", "reflect", "mirror", "constant", "grid-wrap", "grid-constant")


def _prefiltered(lines: Any, order: int, mode: int) -> Any:
    """Along the last axis. Its matrix is symmetric, but that a mirror counts the ends by half."""
    own = functools.partial(scipy("ndimage.spline_filter1d"), order=order, mode=_MODES[mode])
    if (count := lines.shape[-1]) <= SHORT_LINE:
        return lines @ own(np.eye(int(count)))
    weights = np.ones(int(count))
    weights[[0, -1]] = 1 if mode in (NEAREST, REFLECT, GRID_WRAP) else 0.5

    def adjoint(lines: Any, result: Any, bar: Any) -> list[Any]:
        return [weights * _prefiltered(bar / weights, order, mode)]

    return routine("spline_filter1d", own, [lines], [lines], adjoint)[0]


@_compiled("spline_filter1d")
def _spline_filter1d(image: Any, order: int, axis: int, output: Any, mode: int) -> None:
    lines = np.moveaxis(_doubles(image), axis, -1)
    output[...] = np.moveaxis(_prefiltered(lines, order, mode), -1, axis)


# Interpolation


def _folded(at: Any, size: int, mode: int) -> Any:
    """An index of the extended image, as one of the image."""
    if size == 1 or mode in (NEAREST, GRID_CONSTANT):
        return np.clip(at, 0, size - 1)
    if mode == GRID_WRAP:
        return at % size
    period = 2 * size if mode == REFLECT else 2 * size - 2
    return np.minimum(at % period, period - (mode == REFLECT) - at % period)


def _inside(x: Any, size: int, mode: int, order: int) -> Any:
    """A coordinate that is brought into the image, where the mode does that before it rounds."""
    if mode == WRAP:
        return np.where((x < 0) | (x > size - 1), x % max(size - 1, 1), x)
    if order == 0 and mode in (REFLECT, MIRROR) and size > 1:
        half = 0.5 * (mode == REFLECT)
        period = 2 * (size - 1 + 2 * half)
        return np.minimum((x + half) % period, period - (x + half) % period) - half
    return x


def _taps(x: Any, order: int) -> tuple[Any, Any]:
    """The indices around a coordinate, and the weights that a B-spline gives them."""
    start = np.floor(x + 0.5 * (order % 2 == 0))
    share, weights = x + 0.5 * (order % 2 == 0) - start, [np.ones_like(x)]
    for degree in range(1, order + 1):
        pairs = enumerate(zip([0.0, *weights], [*weights, 0.0], strict=True))
        weights = [((share + degree - j) * a + (j + 1 - share) * b) / degree for j, (a, b) in pairs]
    first = np.where(abs(start) < 2.0**62, start, 0).astype(int) - order // 2
    return first[..., None] + np.arange(order + 1), np.stack(weights, -1)


def _sample(image: Any, coordinates: Any, output: Any, order: int, mode: int, cval: Any) -> None:
    image, rank = _doubles(image), image.ndim
    places, weights, is_beyond, is_outside = [], 1.0, False, False
    for axis, (x, size) in enumerate(zip(coordinates, image.shape, strict=True)):
        own = (..., *(slice(None) if other == axis else None for other in range(rank)))
        at, factors = _taps(_inside(x := as_array(x), size, mode, order), order)
        places.append(_folded(at, size, mode)[own])
        weights, is_beyond = weights * factors[own], is_beyond | ((at < 0) | (at >= size))[own]
        is_outside = is_outside | ~((x >= 0) & (x <= size - 1))
    values = image[tuple(places)]
    values = np.where(is_beyond, cval, values) if mode == GRID_CONSTANT else values
    values = (values * weights).sum(tuple(range(-rank, 0)))
    values = np.where(is_outside, cval, values) if mode == CONSTANT else values
    if output.dtype.kind in "iu":
        limits = np.iinfo(output.dtype)
        values = np.clip(np.trunc(values + np.copysign(0.5, values)), limits.min, limits.max)
    output[...] = values


def _positions(output: Any) -> Any:
    return np.ogrid[tuple(slice(float(size)) for size in known(output.shape, "an image's shape"))]


@_compiled("geometric_transform")
def _geometric_transform(
    image: Any,
    mapping: Any,
    coordinates: Any,
    matrix: Any,
    offset: Any,
    output: Any,
    order: int,
    mode: int,
    cval: Any,
    padding: int,
    *_: Any,
) -> None:
    if mapping is not None:
        cause = "a mapping that is a function cannot be traced."
        raise unsupported(cause, "Compute the coordinates, and use map_coordinates.")
    if coordinates is None:
        rows = zip(matrix, offset, strict=True)
        coordinates = [sum(map(np.multiply, row, _positions(output)), start) for row, start in rows]
    _sample(image, [_doubles(x) + padding for x in coordinates], output, order, mode, cval)


@_compiled("zoom_shift")
def _zoom_shift(
    image: Any,
    zooms: Any,
    shifts: Any,
    output: Any,
    order: int,
    mode: int,
    cval: Any,
    padding: int,
    is_of_cells: bool,
) -> None:
    half, coordinates = 0.5 * is_of_cells, []
    for axis, x in enumerate(_positions(output)):
        x = x if shifts is None else x + shifts[axis]
        coordinates.append((x if zooms is None else (x + half) * zooms[axis] - half) + padding)
    _sample(image, coordinates, output, order, mode, cval)
