"""`scipy.fft`. A compiled transform has nbtrace's threads, whatever `workers` says."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.errors import located
from nbtrace.frontend.overloads.numpy import fft
from nbtrace.frontend.overloads.numpy.complex_numbers import from_parts
from nbtrace.frontend.overloads.numpy.composite import Arr, Itself, composite, known, refuse_complex
from nbtrace.frontend.overloads.numpy.table import Fixed
from nbtrace.frontend.tracers.registry import register_name
from nbtrace.ir.types import complex_dtype
from nbtrace.ops.fourier import unit_roots


def _lengths(x: Any, sizes: Any, axes: Any, is_halved: bool = False) -> fft.Lengths:
    """Unlike NumPy, SciPy takes single numbers for these, and each axis only once."""
    sizes, axes = (y if y is None or np.iterable(y) else [y] for y in (sizes, axes))
    lengths = fft.lengths_of(x, sizes, axes, is_halved)
    if len(dict(lengths)) < len(lengths):
        raise ValueError(located("all axes must be unique"))
    return lengths


def _register_fourier(name: str, transform: fft.Transform) -> None:
    def over(usual_axes: Any) -> Callable[..., Any]:
        def along_several(
            x: Arr,
            s: Any = None,
            axes: Any = usual_axes,
            norm: Any = None,
            overwrite_x: bool = False,
            workers: Any = None,
            *,
            plan: Fixed = None,
        ) -> Any:
            lengths = _lengths(x, s, axes, name in fft.TAKING_HALVES)
            if not lengths and name not in ("fft", "ifft"):
                raise ValueError(located("at least 1 axis must be transformed"))
            return transform(fft.inexact(x), lengths, norm) if lengths else Itself(x)

        return along_several

    @composite(f"scipy.fft.{name}")
    def along_one(
        x: Arr,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
        *,
        plan: Fixed = None,
    ) -> Any:
        return getattr(np.fft, name)(x, n, axis, norm)

    composite(f"scipy.fft.{name}2")(over((-2, -1)))
    composite(f"scipy.fft.{name}n")(over(None))


for _name, _transform in fft.TRANSFORMS.items():
    _register_fourier(_name, _transform)

composite("scipy.fft.fftshift")(fft.fftshift.__wrapped__)  # type: ignore[attr-defined]
composite("scipy.fft.ifftshift")(fft.ifftshift.__wrapped__)  # type: ignore[attr-defined]
register_name("scipy.fft.fftfreq")(fft.fftfreq)
register_name("scipy.fft.rfftfreq")(fft.rfftfreq)

# Cosine and sine transforms. Of n elements, result k is twice the sum over j of element j times the
# cosine or sine of 2 pi (k + a / 2) (j + b / 2) / period. By type: a, b, and period - 2 n.
_COSINES = {1: (0, 0, -2), 2: (0, 1, 0), 3: (1, 0, 0), 4: (1, 1, 0)}
_SINES = {1: (2, 2, 2), 2: (2, 1, 0), 3: (1, 2, 0), 4: (1, 1, 0)}


def _trigonometric(x: Any, is_sine: bool, type: int, norm: Any, orthogonalize: bool) -> Any:
    """Along the last axis. An element that is its own mirror image counts once."""
    if x.dtype.kind == "c":
        parts = (_trigonometric(p, is_sine, type, norm, orthogonalize) for p in (x.real, x.imag))
        return from_parts(*parts)
    a, b, excess = (_SINES if is_sine else _COSINES)[type]
    j = np.arange(n := int(x.shape[-1]))
    if not (period := 2 * n + excess):
        raise RuntimeError(located("a cosine transform of type 1 needs two elements"))
    single_in, single_out = ((2 * j + shift) % period == 0 for shift in (b, a))
    root = math.sqrt(2) if orthogonalize else 1
    before = np.where(single_in, root, 2) * unit_roots(a * j, 2 * period)
    after = np.where(single_out, 1 / root, 1) * unit_roots((2 * j + a) * b, 4 * period)
    after *= fft.scale_of(norm, period, inverse=False) * (1j if is_sine else 1)
    dtype = complex_dtype(x.dtype)
    spectrum = fft.unscaled(x * before.astype(dtype), [(x.ndim - 1, period)], inverse=False)
    return (spectrum[..., :n] * after.astype(dtype)).real


def _register_trigonometric(name: str) -> None:
    @composite(f"scipy.fft.{name}n")
    def along_several(
        x: Arr,
        type: int = 2,
        s: Any = None,
        axes: Any = None,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Any:
        if type not in _COSINES:
            raise ValueError(located(f"there is no transform of type {type}"))
        orthogonalize = norm == "ortho" if orthogonalize is None else orthogonalize
        if orthogonalize != (norm == "ortho"):  # which SciPy ignores for complex numbers
            refuse_complex("`orthogonalize=`", "Transform `.real` and `.imag`.", x)
        if name.startswith("i"):
            type, norm = {2: 3, 3: 2}.get(type, type), fft.opposite(norm)
        if not (lengths := _lengths(x, s, axes)):
            return Itself(x)
        x = fft.inexact(x)
        for axis, n in lengths:
            rows = np.moveaxis(fft.fitted(x, axis, n), axis, -1)
            x = np.moveaxis(_trigonometric(rows, "s" in name, type, norm, orthogonalize), -1, axis)
        return x

    @composite(f"scipy.fft.{name}")
    def along_one(
        x: Arr,
        type: int = 2,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Any:
        return along_several(x, type, [n], [axis], norm, orthogonalize=orthogonalize)


for _name in ("dct", "idct", "dst", "idst"):
    _register_trigonometric(_name)


def _register_hankel(name: str, sign: int) -> None:
    def hankel(a: Any, *settings: Any) -> Any:
        """Between two power laws it is a circular convolution, whose kernel SciPy itself gives."""
        dln, mu, offset, bias = known(settings, f"a setting of {name}")
        steps = (np.arange(n := int(a.shape[-1])) - (n - 1) / 2) * dln
        laws = np.exp(-sign * bias * steps), np.exp(-sign * bias * (steps + offset))
        before, after = laws[::sign]
        response = getattr(sys.modules["scipy.fft"], name)(np.eye(1, n)[0], dln, mu, offset, bias)
        kernel = np.fft.rfft((response / after)[::-1]) / before[0]
        result = np.fft.irfft(np.fft.rfft(a * before) * kernel, n)[..., ::-1] * after
        return result if bias else result.astype(fft.inexact(a).dtype)

    def forward(a: Arr, dln: Any, mu: Any, offset: Any = 0.0, bias: Any = 0.0) -> Any:
        return hankel(a, dln, mu, offset, bias)

    def inverse(A: Arr, dln: Any, mu: Any, offset: Any = 0.0, bias: Any = 0.0) -> Any:
        return hankel(A, dln, mu, offset, bias)

    composite(f"scipy.fft.{name}")(forward if sign == 1 else inverse)


_register_hankel("fht", 1)
_register_hankel("ifht", -1)
