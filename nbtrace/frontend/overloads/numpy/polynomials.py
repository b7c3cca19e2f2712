"""Polynomials as arrays of coefficients, the highest power first."""

import traceback
from typing import Any

import numpy as np

from nbtrace.control.scan import scan_over
from nbtrace.core.errors import library_location, located
from nbtrace.core.primitive import is_staging
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.overloads.numpy.composite import (
    Arr,
    Itself,
    composite,
    decided,
    floats,
    known,
)
from nbtrace.frontend.overloads.numpy.table import Fixed
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.registry import overload, register_name
from nbtrace.frontend.tracers.tracer import Tracer
from nbtrace.frontend.tracers.values import as_array, lift, wrap
from nbtrace.frontend.transforms.derivatives import stop_gradient
from nbtrace.ir import bounds, dims
from nbtrace.ops.elementwise import derived_as

# Horner's rule with more coefficients than this is a loop. With fewer it fuses into one kernel.
MOST_UNROLLED = 24


@composite(np.polyval)
def polyval(p: Arr, x: Arr) -> Any:
    def step(total: Any, coefficient: Any) -> list[Any]:
        return [lift(ArrayTracer(total) * x + ArrayTracer(coefficient))]

    total = np.zeros_like(x)
    is_long = is_staging() and p.ndim == 1 and dims.estimate(p.type.shape[0]) > MOST_UNROLLED
    if is_long and not bounds.unknowns(length := p.type.shape[0]):
        start = lift(total.astype(np.result_type(p, x)))
        return ArrayTracer(scan_over("polyval", step, [start], [lift(p)], [], length, False)[0])[()]
    for coefficient in p:
        total = total * x + coefficient
    return total


@composite(np.vander)
def vander(x: Arr, N: Any = None, increasing: bool = False) -> Any:
    if x.ndim != 1:
        raise ValueError(located("x must be a one-dimensional array or sequence."))
    count, x = int(x.shape[0] if N is None else N), x.astype(np.promote_types(x.dtype, int))
    columns = [np.ones_like(x)]
    while len(columns) < count:
        columns.append(columns[-1] * x)
    return np.stack(columns if increasing else columns[::-1], 1)[:, :count]


@composite(np.polyfit)
def polyfit(
    x: Arr,
    y: Arr,
    deg: Any,
    rcond: Any = None,
    full: Fixed = False,
    w: Arr = None,
    cov: Fixed = False,
) -> Any:
    x, y, count = x + 0.0, y + 0.0, int(known(deg, "the degree")) + 1
    if count < 1:
        raise ValueError(located("expected deg >= 0"))
    if x.ndim != 1 or x.size == 0 or y.ndim not in (1, 2) or x.shape[0] != y.shape[0]:
        raise TypeError(located("expected a vector x that is not empty, and a y of that length"))
    powers = as_array(np.vander(x, count))
    if w is not None:
        powers, y = powers * w[:, None], (y.T * w).T.astype(y.dtype)
    scale = np.sqrt((powers * powers).sum(0))
    cutoff = x.shape[0] * np.finfo(x.dtype).eps if rcond is None else rcond
    return (np.linalg.lstsq(powers / scale, y, cutoff)[0].T / scale).T


@composite(np.polyder)
def polyder(p: Arr, m: int = 1) -> Any:
    if m < 0:
        raise ValueError(located("the order of a derivative must not be negative"))
    if m == 0:
        return Itself(p)
    for _ in range(m):
        p = np.arange(len(p) - 1, 0, -1) * p[:-1]
    return p


def _aligned(a: Any, b: Any) -> list[Any]:
    a, b = np.atleast_1d(a, b)
    return [np.pad(x, (max(len(a), len(b)) - len(x), 0)) for x in (a, b)]


@composite(np.polyadd)
def polyadd(a1: Arr, a2: Arr) -> Any:
    return np.add(*_aligned(a1, a2))


@composite(np.polysub)
def polysub(a1: Arr, a2: Arr) -> Any:
    return np.subtract(*_aligned(a1, a2))


# Each of Newton's steps doubles the order up to which derivatives are right.
NEWTON_STEPS = 3


@composite(np.roots)
def roots(p: Arr) -> Any:
    """The eigenvalues of the companion matrix, without the zeros at either end of `p`."""
    if not p.ndim:
        raise TypeError(located("np.roots takes a sequence of coefficients"))
    if (p := floats(p)).ndim != 1:
        raise ValueError(located("Input must be a rank-1 array."))

    def zeros_before(coefficients: Any) -> int:
        way_out = "Give np.linalg.eigvals the companion matrix, as complex numbers."
        nonzero = (at for at, x in enumerate(coefficients) if decided(x != 0, way_out))
        return next(nonzero, len(p))

    if (leading := zeros_before(p)) == len(p):
        return np.zeros(0)
    kept = p[leading : len(p) - (trailing := zeros_before(p[::-1]))]
    below = np.eye(max(len(kept) - 2, 0), len(kept) - 1, dtype=p.dtype)
    companion = np.concatenate([-kept[None, 1:] / kept[0], below])
    found = np.linalg.eigvals(companion) if len(kept) > 1 else np.zeros(0)
    if not leading and not trailing:
        return found
    # The coefficients that were left out have slopes too.
    found = model = stop_gradient(as_array(np.append(found, np.zeros(trailing, found.dtype))))
    for _ in range(NEWTON_STEPS):
        model = model - polyval(p, model) / polyval(polyder(p), model)
    model = model if found.dtype.kind == "c" else model.real
    return wrap(derived_as(lift(found), lift(model.astype(found.dtype))))


# NumPy drops a polynomial's highest coefficients if they are zero, and their slopes with them.

_NEEDING_THE_DEGREE = ("roots", "companion", "div", "trim")


def _trimmed(coefficients: Any, count: int) -> Any:
    """The first so many. If the others turn out to have derivatives, those are NaN."""
    kept, dropped = coefficients[:count], coefficients[count:]
    if not len(dropped) or kept.dtype.kind not in "fc":
        return kept
    return wrap(derived_as(lift(kept), lift(kept + dropped.sum() * np.nan)))


def _keeps_zeros(coefficients: Any) -> bool:
    """Under a derivative they stay, unless a caller divides by the highest."""
    callers = (frame for frame, _ in traceback.walk_stack(None))
    names = (x.f_code.co_name for x in callers if "polynomial" in x.f_globals.get("__name__", ""))
    own = (name for name in names if not name.startswith("_trim"))
    return coefficients.carries_gradient and not any(
        x in name for name in own for x in _NEEDING_THE_DEGREE
    )


@register_name("numpy.polynomial.polyutils.trimseq")
def _trim_series(seq: Any) -> Any:
    if _keeps_zeros(seq := as_array(seq)) or not len(seq) or seq[-1] != 0:
        return seq
    return _trimmed(seq, int(np.max(np.arange(len(seq)) * (seq != 0))) + 1)


@overload(np.trim_zeros)
def _trim_zeros(filt: Any, *args: Any, **kwargs: Any) -> Any:
    inner = library_location()[1]
    if not (inner and inner.file.endswith("_polynomial_impl.py")):
        return (
            np.trim_zeros if isinstance(filt, Tracer) else hooks.without_overload(np.trim_zeros)
        )(filt, *args, **kwargs)
    return _trim_series(filt[::-1])[::-1]
