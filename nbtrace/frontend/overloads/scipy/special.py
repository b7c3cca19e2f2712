"""Those functions of `scipy.special` that are no ufuncs, and are better written anew."""

from typing import Any

import numpy as np

from nbtrace.frontend.overloads.numpy.composite import floats
from nbtrace.frontend.overloads.scipy.routines import scipy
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


@register_name("scipy.special.sph_harm_y")
def sph_harm_y(n: Any, m: Any, theta: Any, phi: Any) -> Any:
    """By Gegenbauer's polynomial, which unlike Legendre's function has a slope at the poles."""
    n, m, theta = as_array(n), as_array(m), floats(as_array(theta))
    order, sine, gammaln = abs(m), np.sin(theta), scipy("special.gammaln")
    degree = np.maximum(n - order, 0)
    ratio = (gammaln(degree + 1) - gammaln(n + order + 1)) / 2 + gammaln(order + 0.5)
    scale = np.exp(ratio + order * np.log(2)) * np.sqrt(2 * n + 1) / (2 * np.pi)
    scale = np.where(order > n, 0, np.where((m > 0) & (m % 2 == 1), -scale, scale))
    polynomial = scipy("special.eval_gegenbauer")(degree, order + 0.5, np.cos(theta))
    return scale * np.where(sine < 0, -sine, sine) ** order * polynomial * np.exp(1j * m * phi)


@register_name("scipy.special.legendre_p")
def legendre_p(n: Any, z: Any) -> Any:
    return scipy("special.eval_legendre")(n, as_array(z))[None]
