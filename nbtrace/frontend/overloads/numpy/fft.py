"""`np.fft`, as formulas over one primitive that is complex and does not scale."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from nbtrace.core.errors import located
from nbtrace.frontend.overloads.numpy.complex_numbers import from_parts
from nbtrace.frontend.overloads.numpy.composite import Arr, Itself, along, arange, composite, forbid
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.numbers import Size
from nbtrace.frontend.tracers.registry import overload
from nbtrace.frontend.tracers.values import lift
from nbtrace.ir import guards
from nbtrace.ir.types import complex_dtype
from nbtrace.ops.fourier import fft, unit_roots

# For a shorter real line, half the work is not worth a step that untangles the result.
SHORTEST_PAIRED = 16

# The length of the transform along each of some axes. Real transforms halve the last of them.
Lengths = list[tuple[int, Any]]
Transform = Callable[[Any, Lengths, Any], Any]


def _length(n: Any) -> Any:
    """Only a length that is fixed gets a plan of its own, so one stays open only if it must."""
    n = n if type(n) is Size and guards.is_late(n.dim) else operator.index(n)
    forbid(n < 1, ValueError, "Invalid number of FFT data points")
    return n


def lengths_of(a: Any, sizes: Any, axes: Any, is_halved: bool = False) -> Lengths:
    """From the arguments `s` and `axes`. If `a` `is_halved`, it is half of a spectrum."""
    if axes is None:
        axes = range(a.ndim) if sizes is None else range(-len(sizes), 0)
    axes = [normalize_axis_index(axis, a.ndim) for axis in axes]
    if sizes is not None and len(sizes) != len(axes):
        raise ValueError(located("Shape and axes have different lengths."))
    given = [None] * len(axes) if sizes is None else [*sizes]
    if is_halved and axes and given[-1] is None:
        given[-1] = 2 * (a.shape[axes[-1]] - 1)
    pairs = zip(axes, given, strict=True)
    return [(axis, _length(a.shape[axis] if n is None or n == -1 else n)) for axis, n in pairs]


def fitted(a: Any, axis: int, n: Any) -> Any:
    """Cut short, or filled up with zeros."""
    if a.shape[axis] >= n:
        return a if a.shape[axis] == n else along(a, axis, slice(n))
    return np.pad(a, [(0, n - a.shape[axis] if own == axis else 0) for own in range(a.ndim)])


def scale_of(norm: Any, count: Any, inverse: bool) -> Any:
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(located(f'norm must be "backward", "ortho" or "forward", not {norm!r}'))
    return count**-0.5 if norm == "ortho" else 1 / count if (norm == "forward") != inverse else 1


def opposite(norm: Any) -> Any:
    """The norm that scales one direction as this one scales the other."""
    return {None: "forward", "backward": "forward", "forward": "backward"}.get(norm, norm)


def _scaled(a: Any, lengths: Lengths, norm: Any, inverse: bool) -> Any:
    scale = scale_of(norm, math.prod(n for _, n in lengths), inverse)
    if type(scale) is int or not lengths:
        return a
    return from_parts(a.real * scale, a.imag * scale) if a.dtype.kind == "c" else a * scale


def inexact(a: Any) -> Any:
    return a if a.dtype.kind in "fc" else a.astype(float)


def unscaled(a: Any, lengths: Lengths, inverse: bool) -> Any:
    axes = [axis for axis, _ in lengths]
    if len(set(axes)) < len(axes):
        return unscaled(unscaled(a, lengths[1:], inverse), lengths[:1], inverse)
    for axis, n in lengths:
        a = fitted(a, axis, n)
    if not axes:
        return a
    z = lift(a.astype(complex_dtype(inexact(a).dtype)))
    return ArrayTracer(fft(z, axes=tuple(sorted(axes)), inverse=inverse))


def _is_own_mirror(half: Any, axis: int, n: Any) -> Any:
    """Which of the frequencies of a real signal have no partner, and so are real themselves."""
    numbers = arange(half.shape[axis]).reshape(-1, *[1] * (half.ndim - 1 - axis))
    return (numbers == 0) | (2 * numbers == n)


def _complex(a: Any, lengths: Lengths, norm: Any, inverse: bool) -> Any:
    return _scaled(unscaled(a, lengths, inverse), lengths, norm, inverse)


def _takes_pairs(n: Any) -> bool:
    """Whether a real line goes as half as many complex numbers, each made of two neighbours."""
    return type(n) is int and n % 2 == 0 and n >= SHORTEST_PAIRED


def _mixed(z: Any, mirrored: Any, axis: int, n: int, sign: int) -> Any:
    """Between a real line's spectrum and that of its pairs. Either way it comes out doubled."""
    roots = sign * 1j * unit_roots(-sign * np.arange(z.shape[axis]), n)
    roots = roots.astype(z.dtype).reshape(-1, *[1] * (z.ndim - 1 - axis))
    return z + mirrored.conj() + roots * (z - mirrored.conj())


def _without_idle_parts(half: Any, axis: int, n: Any) -> Any:
    return from_parts(half.real, np.where(_is_own_mirror(half, axis, n), 0, half.imag))


def _from_real(a: Any, lengths: Lengths, norm: Any) -> Any:
    if a.dtype.kind == "c":
        raise TypeError(located("this transform takes real numbers"))
    axis, n = lengths[-1]
    if _takes_pairs(n):
        a = 0.5 * fitted(inexact(a), axis, n)
        pairs = from_parts(*(along(a, axis, slice(start, None, 2)) for start in (0, 1)))
        z = unscaled(pairs, [(axis, n // 2)], False)
        z = np.concatenate([z, along(z, axis, slice(1))], axis)
        half = _mixed(z, np.flip(z, axis), axis, n, -1)
    else:
        half = fitted(unscaled(a, lengths[-1:], False), axis, n // 2 + 1)
    half = unscaled(_without_idle_parts(half, axis, n), lengths[:-1], False)
    return _scaled(half, lengths, norm, False)


def _to_real(a: Any, lengths: Lengths, norm: Any) -> Any:
    """A frequency and its partner together give twice the real part of either."""
    axis, n = lengths[-1]
    half = unscaled(fitted(inexact(a), axis, n // 2 + 1), lengths[:-1][::-1], True)
    half = _without_idle_parts(half, axis, n)
    if _takes_pairs(n):
        z = _mixed(along(half, axis, slice(-1)), along(half, axis, slice(-1, 0, -1)), axis, n, 1)
        z = unscaled(z, [(axis, n // 2)], True)
        line = np.stack([z.real, z.imag], axis + 1).reshape(
            *z.shape[:axis], n, *z.shape[axis + 1 :]
        )
    else:
        x = np.where(_is_own_mirror(half, axis, n), half.real, 2 * half.real)
        line = unscaled(from_parts(x, 2 * half.imag), lengths[-1:], True).real
    return _scaled(line, lengths, norm, True)


# By the name of the transform along one axis.
TRANSFORMS: dict[str, Transform] = {
    "fft": functools.partial(_complex, inverse=False),
    "ifft": functools.partial(_complex, inverse=True),
    "rfft": _from_real,
    "irfft": _to_real,
    "hfft": lambda a, lengths, norm: _to_real(a.conj(), lengths, opposite(norm)),
    "ihfft": lambda a, lengths, norm: _from_real(a, lengths, opposite(norm)).conj(),
}
TAKING_HALVES = ("irfft", "hfft")


def _register(name: str, transform: Transform) -> None:
    def along_all(
        a: Arr, s: Any = None, axes: Any = None, norm: Any = None, out: None = None
    ) -> Any:
        lengths = lengths_of(a, s, axes, name in TAKING_HALVES)
        return transform(a, lengths, norm) if lengths or name not in ("fft", "ifft") else Itself(a)

    def along_two(
        a: Arr, s: Any = None, axes: Any = (-2, -1), norm: Any = None, out: None = None
    ) -> Any:
        return along_all(a, s, axes, norm)

    def along_one(a: Arr, n: Any = None, axis: int = -1, norm: Any = None, out: None = None) -> Any:
        return along_all(a, [n if n is None else _length(n)], [axis], norm)

    definitions: dict[str, Any] = {"": along_one, "2": along_two, "n": along_all}
    for ending, definition in definitions.items():
        if hasattr(np.fft, name + ending):
            composite(getattr(np.fft, name + ending))(definition)


for _name, _transform in TRANSFORMS.items():
    _register(_name, _transform)


def _shifted(x: Any, axes: Any, sign: int) -> Any:
    own: Any = range(x.ndim) if axes is None else axes if np.iterable(axes) else [axes]
    if not x.ndim and axes is None:
        raise ValueError(located("a 0-dimensional array has no axis to shift"))
    return np.roll(x, [sign * (x.shape[axis] // 2) for axis in own], tuple(own))


@composite(np.fft.fftshift)
def fftshift(x: Arr, axes: Any = None) -> Any:
    return _shifted(x, axes, 1)


@composite(np.fft.ifftshift)
def ifftshift(x: Arr, axes: Any = None) -> Any:
    return _shifted(x, axes, -1)


@overload(np.fft.fftfreq)
def fftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Any:
    numbers = arange(n := _length(n))
    return np.where(2 * numbers < n, numbers, numbers - n) * (1.0 / (n * d))


@overload(np.fft.rfftfreq)
def rfftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Any:
    return arange((n := _length(n)) // 2 + 1) * (1.0 / (n * d))
