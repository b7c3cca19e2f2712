"""The compiled functions beneath `scipy.signal`'s filters and convolutions."""

import functools
from typing import Any

import numpy as np

from nbtrace.core.errors import located, unsupported
from nbtrace.frontend.overloads.numpy.composite import floats, forbid
from nbtrace.frontend.overloads.scipy.banded import shifted
from nbtrace.frontend.overloads.scipy.routines import routine, scipy
from nbtrace.frontend.tracers.registry import register_name
from nbtrace.frontend.tracers.values import as_array

# Recursive filters. Time runs along the first axis, and `a[0]` is 1.


def _filtered(b: Any, a: Any, x: Any, state: Any) -> Any:
    """The adjoint of a filter is that filter, run backwards in time."""

    def adjoint(b: Any, a: Any, x: Any, state: Any, y: Any, bar: Any) -> list[Any]:
        def backwards(numerator: Any) -> Any:
            return _filtered(numerator, a.conj(), bar[::-1], np.zeros_like(state))[::-1]

        through_poles = functools.cache(lambda: backwards(np.eye(len(b), dtype=b.dtype)[0]))

        def lagged(signal: Any) -> Any:
            sums = ((through_poles() * shifted(signal, -k).conj()).sum() for k in range(len(b)))
            return np.stack([*sums])

        def of_state() -> Any:
            return _resized(through_poles(), len(state))

        return [lambda: lagged(x), lambda: -lagged(y), lambda: backwards(b.conj()), of_state]

    def run(b: Any, a: Any, x: Any, state: Any) -> Any:
        return scipy("signal.lfilter")(b, a, x, 0, state)[0]

    return routine("lfilter", run, [b, a, x, state], [x], adjoint)[0]


def _resized(x: Any, count: int) -> Any:
    return np.pad(x[:count], [(0, max(count - len(x), 0))] + [(0, 0)] * (x.ndim - 1))


def _with_final_state(b: Any, a: Any, x: Any, state: Any) -> tuple[Any, Any]:
    y, order = _filtered(b, a, x, state), len(b) - 1
    last_x, last_y = (_resized(own[::-1], order) for own in (x, y))
    weighed = functools.partial(np.tensordot, axes=1)
    final = [
        weighed(b[k:], last_x[: order + 1 - k]) - weighed(a[k:], last_y[: order + 1 - k])
        for k in range(1, order + 1)
    ]
    return y, np.stack(final) + shifted(state, len(x))


@register_name("scipy.signal._sigtools._linear_filter")
def _linear_filter(b: Any, a: Any, x: Any, axis: int, zi: Any = None) -> Any:
    given = [as_array(own) for own in (b, a, x, zi) if own is not None]
    b, a, x, *start = (as_array(own.astype(np.result_type(*map(floats, given)))) for own in given)
    forbid(a[0] == 0, ValueError, "the first coefficient of the denominator must not be 0")
    count, x = max(len(a), len(b)), np.moveaxis(x, axis, 0)
    b, a, shape = _resized(b / a[0], count), _resized(a / a[0], count), (count - 1, *x.shape[1:])
    if not start:
        return np.moveaxis(_filtered(b, a, x, np.zeros(shape, x.dtype)), 0, axis)
    if start[0].ndim != x.ndim or start[0].shape[axis] != shape[0]:
        raise ValueError(located("Unexpected shape for zi"))
    state = np.broadcast_to(np.moveaxis(start[0], axis, 0), shape)
    return tuple(np.moveaxis(own, 0, axis) for own in _with_final_state(b, a, x, state))


@register_name("scipy.signal._sosfilt._sosfilt")
def _sosfilt(sos: Any, x: Any, zi: Any) -> None:
    """In place, on rows of samples."""
    y = as_array(x).T
    for number, section in enumerate(as_array(sos)):
        y, final = _with_final_state(section[:3], section[3:], y, as_array(zi)[:, number].T)
        zi[:, number] = final.T
    x[...] = y.T


# Convolutions


def correlated(padded: Any, weights: Any) -> Any:
    """The weighted sum of each window that lies wholly inside."""
    windows = np.lib.stride_tricks.sliding_window_view(as_array(padded), weights.shape)
    return (windows * weights).sum(tuple(range(-weights.ndim, 0)))


_VALID, _SAME, _FULL = range(3)


@register_name("scipy.signal._sigtools._correlateND")
def _correlate(x: Any, weights: Any, out: Any, mode: int) -> Any:
    """Unless the mode is "valid", `x` has been padded at its ends to the full size."""
    before = [{_VALID: 0, _SAME: size // 2, _FULL: size - 1}[mode] for size in weights.shape]
    whole = correlated(np.pad(as_array(x), [(count, 0) for count in before]), np.conj(weights))
    return whole[tuple(map(slice, out.shape))].astype(np.result_type(x, weights))


@register_name("scipy.signal._sigtools._convolve2d")
def _convolve2d(x: Any, weights: Any, flips: int, mode: int, boundary: int, fill: Any) -> Any:
    dtype, weights = np.result_type(x, weights), as_array(weights)
    reaches = [size - 1 for size in weights.shape]
    same = [(n - n // 2, n // 2)[:: 1 if flips else -1] for n in reaches]
    widths = {_VALID: 0, _SAME: same, _FULL: [(n, n) for n in reaches]}[mode]
    how = (
        {"constant_values": fill}
        if not boundary
        else {"mode": {4: "symmetric", 8: "wrap"}[boundary]}
    )
    padded = np.pad(as_array(x).astype(dtype), widths, **how)  # type: ignore[call-overload]
    return correlated(padded, weights[::-1, ::-1] if flips else weights).astype(dtype)


@register_name("scipy.signal.upfirdn")
def upfirdn(
    h: Any,
    x: Any,
    up: int = 1,
    down: int = 1,
    axis: int = -1,
    mode: str = "constant",
    cval: Any = 0,
) -> Any:
    if mode != "constant" or cval != 0:
        raise unsupported("upfirdn cannot be traced with this padding.", "Pad the signal first.")
    h, x = floats(as_array(h)), np.moveaxis(floats(as_array(x)), axis, -1)
    spread = np.zeros_like(x, shape=(*x.shape[:-1], (x.shape[-1] - 1) * up + 2 * len(h) - 1))
    spread[..., len(h) - 1 : spread.shape[-1] - len(h) + 1 : up] = x
    windows = np.lib.stride_tricks.sliding_window_view(spread, len(h), -1)[..., ::down, :]
    return np.moveaxis((windows * h[::-1]).sum(-1), -1, axis)
