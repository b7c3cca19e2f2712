"""The parts of complex arrays, the ufuncs on them, and `np.emath`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, shape_of
from nbtrace.frontend.overloads.numpy.composite import Arr, Itself, composite, decided
from nbtrace.frontend.overloads.numpy.table import implements
from nbtrace.frontend.overloads.numpy.ufuncs import ON_COMPLEX, on_arrays
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.constants import adopted
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.values import as_array, lift, wrap_view
from nbtrace.ir import guards
from nbtrace.ir.types import complex_dtype, real_dtype
from nbtrace.ops import elementwise as ew
from nbtrace.ops import holomorphic
from nbtrace.ops.complex_parts import complex_, conjugate, imag, modulus, real
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import concatenate, sliced


def from_parts(x: Any, y: Any) -> Any:
    """`x + 1j * y` would lose the sign of a zero, and make NaN of an infinity."""
    x, y = np.broadcast_arrays(x, y)
    dtype = real_dtype(complex_dtype(np.result_type(x, y)))
    return ArrayTracer(complex_(*(ew.as_dtype(lift(part), dtype) for part in (x, y))))


# Parts, which are views


def _part(z: Any, read: Callable[[Array], Array], write: Callable[[Array, Array], Array]) -> Any:
    """That of a scalar is no view."""
    part = wrap_view(z, read, write=write)
    return part[()] if z.is_scalar else part


@implements(np.real)
def real_part(val: Any) -> Any:
    if isinstance(val, Number):
        return val.real
    if not (val := as_array(val)).type.is_complex:
        return val
    return _part(val, real, lambda z, x: complex_(x, imag(z)))


@implements(np.imag)
def imaginary_part(val: Any) -> Any:
    if isinstance(val, Number):
        return val.imag
    if (val := as_array(val)).type.is_complex:
        return _part(val, imag, lambda z, y: complex_(real(z), y))
    return np.zeros_like(val)[()] if val.form is Form.SCALAR else np.zeros_like(val)


def _interleaved(z: Array) -> Array:
    *rows, count = shape_of(z)
    columns = (reshaped(part(z), (*rows, count, 1)) for part in (real, imag))
    return reshaped(concatenate(*columns, axis=len(rows) + 1), (*rows, 2 * count))


def _paired(x: Array) -> Array:
    *rows, count = shape_of(x)
    pairs = reshaped(x, (*rows, count // 2, 2))
    columns = (sliced(pairs, len(rows) + 1, at, 1) for at in (0, 1))
    return complex_(*(reshaped(column, (*rows, count // 2)) for column in columns))


def view_as(a: Any, dtype: Any = None) -> Any:
    if dtype is None or (dtype := np.dtype(dtype)) == a.dtype:
        return a[()] if a.is_scalar else a[...]
    if real_dtype(dtype) != real_dtype(a.dtype):
        cause = "only a view between complex numbers and their two parts can be traced."
        raise unsupported(cause, "Convert with astype.")
    if not a.ndim or not (a.type.is_complex or guards.equal(a.type.shape[-1] % 2, 0)):
        raise ValueError(located(f"the last axis does not hold a whole number of {dtype}"))
    read, write = (_interleaved, _paired) if a.type.is_complex else (_paired, _interleaved)
    return wrap_view(a, read, write=lambda _, new: write(new))


def _everywhere(x: Any, answer: bool) -> Any:
    """A constant if its shape is one, so that Python can branch on it."""
    if all(type(size) is int for size in x.shape):
        return adopted(np.full(x.shape, answer))[()]
    return np.full_like(x, answer, bool)


implements(np.isrealobj)(lambda x: not x.type.is_complex)
implements(np.iscomplexobj)(lambda x: x.type.is_complex)
implements(np.isreal)(lambda x: x.imag == 0 if x.type.is_complex else _everywhere(x, True))
implements(np.iscomplex)(lambda x: x.imag != 0 if x.type.is_complex else _everywhere(x, False))


def _without_slope_at_zero(x: Any, z: Any) -> Any:
    """A phase jumps at 0. A slope of 0 there would be wrong for `abs(z) * exp(1j * angle(z))`."""
    is_zero = z == 0
    steep = np.sqrt(np.where(is_zero, z.real + z.imag, 1))
    return ArrayTracer(ew.derived_as(lift(x), lift(np.where(is_zero, steep, x))))


@composite(np.angle)
def angle(z: Arr, deg: bool = False) -> Any:
    radians = np.arctan2(z.imag if z.type.is_complex else 0, z.real)
    radians = _without_slope_at_zero(radians, z)[()] if z.type.is_complex else radians
    return radians * (180 / np.pi) if deg else radians


@composite(np.real_if_close, view=True)
def real_if_close(a: Arr, tol: Any = 100) -> Any:
    if not a.type.is_complex:
        return Itself(a) if a.ndim else a[...]
    limit = np.finfo(a.dtype).eps * tol if tol > 1 else tol
    return a.real[...] if decided((abs(a.imag) < limit).all(), "Take `.real`.") else a[...]


@composite(np.sort_complex)
def sort_complex(a: Arr) -> Any:
    is_single = a.dtype == np.complex64 or a.dtype.char in "bhBH"
    return np.sort(a).astype(np.complex64 if is_single else complex)


# Ufuncs. Complex numbers are ordered by their real parts first.


def _before(compare: np.ufunc) -> Callable[[Any, Any], Any]:
    def before(z: Any, w: Any) -> Any:
        are_numbers = ~(np.isnan(z.imag) | np.isnan(w.imag))
        return (z.real < w.real) & are_numbers | (z.real == w.real) & compare(z.imag, w.imag)

    return before


def _sign(z: Any) -> Any:
    size = abs(z)
    scale = np.where((size == 0) | np.isinf(size), 1, size)
    x, y = (np.where(np.isinf(size), np.isinf(p) * np.sign(p), p) / scale for p in (z.real, z.imag))
    sign = from_parts(_without_slope_at_zero(x, z), _without_slope_at_zero(y, z))
    return np.where(np.isinf(z.real) & np.isinf(z.imag), complex(np.nan, np.nan), sign)


def _log1p(z: Any) -> Any:
    """SciPy's keeps the digits of a small number, which NumPy's does not."""
    x, y = z.real, z.imag
    near = from_parts(0.5 * np.log1p(x * (2 + x) + y * y), np.arctan2(y, 1 + x))
    return np.where(abs(z) < 0.5, near, np.log1p(z))


def _erfcx(z: Any) -> Any:
    return ArrayTracer(holomorphic.wofz(lift(from_parts(-z.imag, z.real))))


def _erfc(z: Any) -> Any:
    right = np.where(z.real < 0, -z, z)
    tail = np.exp(-z * z) * _erfcx(right)
    return np.where(z.real < 0, 2 - tail, tail)


def _erf(z: Any) -> Any:
    """Near 0, `1 - erfc(z)` would cancel."""
    series = np.polyval(
        [(-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(13)][::-1], z * z
    )
    return np.where(abs(z) < 0.5, 2 / math.sqrt(math.pi) * z * series.astype(z.dtype), 1 - _erfc(z))


_COMPOSED: dict[Any, Callable[..., Any]] = {
    np.less: _before(np.less),
    np.less_equal: _before(np.less_equal),
    np.greater: lambda z, w: w < z,
    np.greater_equal: lambda z, w: w <= z,
    np.maximum: lambda z, w: np.where(np.isnan(z) | (z >= w), z, w),
    np.minimum: lambda z, w: np.where(np.isnan(z) | (z <= w), z, w),
    np.fmax: lambda z, w: np.where(np.isnan(w) | (z >= w), z, w),
    np.fmin: lambda z, w: np.where(np.isnan(w) | (z <= w), z, w),
    np.rint: lambda z: from_parts(np.rint(z.real), np.rint(z.imag)),
    np.sign: _sign,
    "scipy.special.log1p": _log1p,
    "scipy.special.expm1": np.expm1,
    "scipy.special.erfcx": _erfcx,
    "scipy.special.erfc": _erfc,
    "scipy.special.erf": _erf,
}
ON_COMPLEX |= {ufunc: on_arrays(function) for ufunc, function in _COMPOSED.items()}
ON_COMPLEX |= {np.absolute: modulus, np.conjugate: conjugate, np.float_power: holomorphic.power}


# np.emath gives complex results if any element lies outside the real function's domain.


def _widened(x: Any, is_outside: Callable[[Any], Any]) -> Any:
    if x.type.is_complex or not decided(is_outside(x).any(), "Convert it with `.astype(complex)`."):
        return x
    return x.astype(np.complex64 if x.dtype.char in "fbhBH" else complex)


def _is_negative(x: Any) -> Any:
    return x < 0


def _extend(name: str, is_outside: Callable[[Any], Any]) -> None:
    @composite(getattr(np.emath, name))
    def extended(x: Arr) -> Any:
        return getattr(np, name)(_widened(x, is_outside))


for _name in ("sqrt", "log", "log2", "log10"):
    _extend(_name, _is_negative)
for _name in ("arcsin", "arccos", "arctanh"):
    _extend(_name, lambda x: abs(x) > 1)


@composite(np.emath.logn)
def logn(n: Arr, x: Arr) -> Any:
    return np.log(_widened(x, _is_negative)) / np.log(_widened(n, _is_negative))


@composite(np.emath.power)
def power(x: Arr, p: Arr) -> Any:
    if not p.type.is_inexact and decided((p < 0).any(), "Convert the exponent to float."):
        p = p * 1.0
    return np.power(_widened(x, _is_negative), p)
