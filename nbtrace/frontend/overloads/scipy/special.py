"""`scipy.special`'s sums of exponentials."""

from typing import Any

import numpy as np

from nbtrace.frontend.overloads.numpy.composite import floats
from nbtrace.frontend.tracers.registry import register_name
from nbtrace.frontend.tracers.values import as_array
from nbtrace.frontend.transforms.derivatives import stop_gradient


def _shift(x: Any, axis: Any) -> Any:
    top = np.max(x.real, axis, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(top), top, 0)


@register_name("scipy.special.logsumexp")
def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """Where all terms are zero, so is the gradient."""
    a = np.atleast_1d(floats(as_array(a)))
    if b is not None:
        a, b = np.broadcast_arrays(a, b if isinstance(b, int | float | complex) else as_array(b))
    shift = _shift(stop_gradient(a if b is None else np.where(b == 0, -np.inf, a)), axis)
    terms = np.exp(a - shift)
    if b is not None:
        terms = np.where((b == 0) & ~np.isfinite(terms), 0, b * terms)
    # The largest terms are added apart, so that a total near 1 keeps the digits of the others.
    largest = np.where((a == shift) & np.isfinite(terms), stop_gradient(terms), 0)
    whole, rest = (x.sum(axis, keepdims=True) for x in (largest, terms - largest))
    total = whole + rest
    if total.dtype.kind == "c":
        total, shift = (x if keepdims else np.squeeze(x, axis)[()] for x in (total, shift))
        return (
            (np.log(abs(total)) + shift, np.sign(total)) if return_sign else np.log(total) + shift
        )
    flip = np.sign(total) if return_sign else 1
    excess = (flip * whole - 1) + flip * rest
    logarithm = np.log1p(excess)
    if b is not None:  # only weights can make the total much less than 1
        logarithm = np.where(abs(excess) < 0.5, logarithm, np.log(flip * total))
    result = np.where(total == 0, -np.inf, logarithm + shift)
    result, sign = (x if keepdims else np.squeeze(x, axis)[()] for x in (result, np.sign(total)))
    return (result, sign) if return_sign else result


@register_name("scipy.special.softmax")
def softmax(x: Any, axis: Any = None) -> Any:
    """The shift is differentiated too. So the largest entry's slope is minus the sum of the
    others', and not `p - p * p`, which cancels as `p` nears 1."""
    x = as_array(x)
    terms = np.exp(x - np.max(x, axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


@register_name("scipy.special.log_softmax")
def log_softmax(x: Any, axis: Any = None) -> Any:
    """The shift is differentiated too, as in `softmax`."""
    x = floats(as_array(x))
    shifted = x - _shift(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
