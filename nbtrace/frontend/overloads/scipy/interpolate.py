"""The compiled functions beneath `scipy.interpolate`. Its classes convert as they are."""

import functools
import math
from typing import Any

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.overloads.numpy.composite import forbid, known
from nbtrace.frontend.overloads.scipy import splines
from nbtrace.frontend.overloads.scipy.routines import scipy
from nbtrace.frontend.tracers.registry import register_name
from nbtrace.frontend.tracers.values import as_array


def _compiled(name: str) -> Any:
    return lambda own: register_name(f"scipy.interpolate.{name}")(np.errstate(all="ignore")(own))


def _unless_outside(values: Any, x: Any, ends: tuple[Any, Any], extrapolate: Any) -> Any:
    if extrapolate:
        return values
    is_outside = (x < np.minimum(*ends)) | (x > np.maximum(*ends))
    return np.where(is_outside[..., None], np.nan, values)


# Piecewise polynomials. The coefficients' axes are the power, the interval and the output.


def _piece(breaks: Any, x: Any) -> Any:
    sign = np.where(breaks[-1] < breaks[0], -1, 1)
    return splines.interval_of(sign * breaks, sign * x)


@_compiled("_ppoly.evaluate")
def _evaluate(c: Any, x: Any, xp: Any, dx: int, extrapolate: Any, out: Any) -> None:
    if dx < 0:
        raise ValueError("Order of derivative cannot be negative")
    c, x, xp = map(as_array, (c, x, xp))
    piece = _piece(x, xp)
    values = splines.power_series(c[:, piece], (xp - x[piece])[:, None], int(dx))
    out[...] = _unless_outside(values, xp, (x[0], x[-1]), extrapolate)


@_compiled("_ppoly.evaluate_bernstein")
def _evaluate_bernstein(c: Any, x: Any, xp: Any, nu: int, extrapolate: Any, out: Any) -> None:
    c, x, xp = map(as_array, (c, x, xp))
    piece = _piece(x, xp)
    width, own = (x[piece + 1] - x[piece])[:, None], c[:, piece]
    share = (xp - x[piece])[:, None] / width
    own = math.perm(len(c) - 1, nu) * np.diff(own, nu, axis=0) / width**nu
    while len(own) > 1:
        own = own[:-1] * (1 - share) + own[1:] * share
    out[...] = _unless_outside(own.sum(0), xp, (x[0], x[-1]), extrapolate)


@_compiled("_ppoly.fix_continuity")
def _fix_continuity(c: Any, x: Any, order: int) -> None:
    """Each piece of an antiderivative starts where the one before it ends."""
    widths = np.diff(x)[:-1, None]
    for dx in range(order, -1, -1):
        row = len(c) - dx - 1
        c[row, 1:] = 0
        gains = splines.power_series(c[:, :-1], widths, dx) / math.factorial(dx)
        c[row, 1:] = np.cumsum(gains, 0)


@_compiled("_ppoly.integrate")
def _integrate(c: Any, x: Any, a: Any, b: Any, extrapolate: Any, out: Any) -> None:
    c, x, ends = as_array(c), as_array(x), as_array([a, b]).astype(float)
    whole, piece = splines.power_series(c, np.diff(x)[:, None], -1), _piece(x, ends)
    parts = splines.power_series(c[:, piece], (ends - x[piece])[:, None], -1)
    parts = _unless_outside(parts, ends, (x[0], x[-1]), extrapolate)
    passed = (np.arange(len(whole)) < piece[:, None])[..., None]
    between = np.where(passed[0] == passed[1], 0, np.where(passed[1], whole, -whole))
    out[...] = between.sum(0) + parts[1] - parts[0]


# B-splines


@_compiled("_dierckx.evaluate_spline")
def _evaluate_spline(t: Any, c: Any, k: int, x: Any, nu: int, extrapolate: Any) -> Any:
    values = splines.evaluated([t], [k], c, [x], [int(nu)])
    return _unless_outside(values, x, (t[k], t[len(t) - k - 1]), extrapolate)


@_compiled("_dierckx.evaluate_ndbspline")
def _evaluate_tensor_spline(
    xi: Any, t: Any, lengths: Any, k: Any, nu: Any, extrapolate: Any, c: Any, *_: Any
) -> Any:
    lengths, k, nu = ([*map(int, known(x, "a spline's order"))] for x in (lengths, k, nu))
    knots = [as_array(t)[axis, :count] for axis, count in enumerate(lengths)]
    c = as_array(c).reshape(*(count - own - 1 for count, own in zip(lengths, k, strict=True)), -1)
    values = splines.evaluated(knots, k, c, [*as_array(xi).T], nu)
    for own, degree, x in zip(knots, k, xi.T, strict=True):
        values = _unless_outside(values, x, (own[degree], own[-degree - 1]), extrapolate)
    return values


@_compiled("_dierckx.find_interval")
def _find_interval(t: Any, k: int, x: Any, *_: Any) -> Any:
    return splines.knot_interval(t, k, as_array(x))[()]


@_compiled("_dierckx.evaluate_all_bspl")
def _evaluate_all(t: Any, k: int, x: Any, interval: Any, nu: int = 0) -> Any:
    return np.stack(splines.basis(t, k, as_array(x), interval, int(nu)))


@_compiled("_dierckx._coloc")
def _collocate(x: Any, t: Any, k: int, band: Any, offset: int = 0) -> None:
    """Each point's B-splines go in its row of a matrix, whose band is transposed here."""
    interval = splines.knot_interval(t, k, x := as_array(x))
    for j, values in enumerate(splines.basis(t, k, x, interval)):
        column = interval - k + j
        band[column, 2 * k + np.arange(len(x)) + offset - column] = values


def _interpolating(points: Any, values: Any, degrees: Any) -> tuple[list[Any], Any]:
    """The knots and the coefficients of a tensor-product spline through values on a grid."""
    knots, make = [], hooks.callee(scipy("interpolate.make_interp_spline"))
    for axis, (x, k) in enumerate(zip(points, degrees, strict=True)):
        spline = make(x, values, k, axis=axis, check_finite=False)
        knots.append(hooks.attribute(spline, "t"))
        values = np.moveaxis(hooks.attribute(spline, "c"), 0, axis)
    return knots, values


@_compiled("_ndbspline.make_ndbspl")
def _make_tensor_spline(points: Any, values: Any, k: Any = 3, **solver: Any) -> Any:
    """SciPy iterates to a tolerance, where this solves exactly."""
    degrees = (k,) * len(points) if isinstance(k, int) else tuple(k)
    knots, c = _interpolating(points, values, degrees)
    return hooks.callee(scipy("interpolate.NdBSpline"))(tuple(knots), c, degrees)


@_compiled("make_lsq_spline")
def _fit_spline(
    x: Any, y: Any, t: Any, k: int = 3, w: Any = None, axis: int = 0, check_finite: bool = True
) -> Any:
    x, t, y = as_array(x), as_array(t), as_array(np.moveaxis(as_array(y), axis, 0))
    design = splines.evaluated([t], [k], np.eye(len(t) - k - 1), [x], [0])
    weights = np.ones((len(x), 1)) if w is None else as_array(w)[:, None]
    q, r = np.linalg.qr(design * weights)
    c = np.linalg.solve(r, q.T @ (y.reshape(len(x), -1) * weights)).reshape(-1, *y.shape[1:])
    return hooks.callee(scipy("interpolate.BSpline"))(t, np.moveaxis(c, 0, axis), k, axis=axis)


# FITPACK


def _only_interpolating(smoothing: Any, *ends: Any) -> None:
    if smoothing is None or smoothing != 0 or any(x is not None for x in ends):
        cause = "of FITPACK's fits, only plain interpolation can be traced."
        raise unsupported(
            cause, "Use s=0 alone; or CubicSpline, make_interp_spline or make_lsq_spline."
        )


@_compiled("_fitpack_impl.splev")
def _splev(x: Any, tck: Any, der: int = 0, ext: int = 0) -> Any:
    (t, c, k), x = tck, as_array(x).astype(float)
    if type(c) is list:
        return [_splev(x, (t, own, k), der, ext) for own in c]
    if not 0 <= der <= k or ext not in range(4):
        raise ValueError("`der` must be between 0 and k, and `ext` between 0 and 3")
    low, high = t[k], t[len(t) - k - 1]
    is_outside = (x < low) | (x > high)
    if ext == 2:
        forbid(is_outside, ValueError, "Found x value not in the domain")
    x = np.where(x < low, low, np.where(x > high, high, x)) if ext == 3 and not der else x
    values = splines.evaluated([t], [int(k)], as_array(c)[:, None], [x], [der])[..., 0]
    return np.where(is_outside & (ext == 1), 0, values)


@_compiled("_fitpack_impl.splrep")
def _splrep(
    x: Any,
    y: Any,
    w: Any = None,
    xb: Any = None,
    xe: Any = None,
    k: int = 3,
    task: int = 0,
    s: Any = None,
    t: Any = None,
    full_output: int = 0,
    per: int = 0,
    quiet: int = 1,
) -> Any:
    _only_interpolating(
        0 if s is None and w is None else s, xb, xe, t, task or full_output or per or None
    )
    (knots,), c = _interpolating([x], as_array(y), [k])
    return knots, np.pad(c, (0, k + 1)), k


@_compiled("_dfitpack.fpcurf0")
def _fit_curve(x: Any, y: Any, k: int, w: Any, xb: Any, xe: Any, s: Any) -> tuple[Any, ...]:
    """All that FITPACK keeps of a fit. Its status of -1 says that the spline interpolates."""
    knots, c, _ = _splrep(x, y, w, xb, xe, k, s=-1 if s is None else s)
    w = np.ones(len(x)) if w is None else w
    return x, y, w, x[0], x[-1], k, s, len(knots), knots, c, 0.0, None, None, -1


@_compiled("_dfitpack.regrid_smth")
def _fit_grid(x: Any, y: Any, z: Any, *options: Any) -> tuple[Any, ...]:
    *ends, kx, ky, s, _ = options
    _only_interpolating(s, *ends)
    (tx, ty), c = _interpolating([x, y], as_array(z).reshape(len(x), len(y)), [kx, ky])
    return len(tx), tx, len(ty), ty, c.ravel(), 0.0, -1


def _surface(is_grid: bool, tx: Any, ty: Any, c: Any, kx: int, ky: int, *rest: Any) -> Any:
    """FITPACK moves a point that is outside to the edge."""
    *orders, x, y = rest
    points = [
        np.where(own < t[k], t[k], np.where(own > t[-k - 1], t[-k - 1], own))
        for own, t, k in [(as_array(x), tx, kx), (as_array(y), ty, ky)]
    ]
    points = [*np.meshgrid(*points, indexing="ij")] if is_grid else points
    c = as_array(c).reshape(len(tx) - kx - 1, len(ty) - ky - 1, 1)
    return splines.evaluated([tx, ty], [kx, ky], c, points, orders or [0, 0])[..., 0], 0


for _name in ("bispev", "parder", "bispeu", "pardeu"):
    _compiled(f"_dfitpack.{_name}")(functools.partial(_surface, not _name.endswith("u")))


# Regular grids


@_compiled("_interpnd._ndim_coords_from_arrays")
def _as_points(points: Any, ndim: Any = None) -> Any:
    """A tuple has an array for each coordinate."""
    if type(points) is tuple and len(points) > 1:
        return np.stack(np.broadcast_arrays(*map(as_array, points)), -1).astype(float)
    points = as_array(points[0] if type(points) is tuple else points)
    return points.reshape(-1, ndim or 1) if points.ndim == 1 else points


@_compiled("_rgi_cython.find_indices")
def _find_indices(grid: Any, xi: Any) -> tuple[Any, Any]:
    """Each point's cell, and how far through that it is."""
    cells, shares = [], []
    for breaks, x in zip(map(as_array, grid), as_array(xi), strict=True):
        cells.append(cell := splines.interval_of(breaks, x) - (len(breaks) == 1))
        width = breaks[cell + 1] - breaks[cell]
        shares.append((x - breaks[cell]) / width if len(breaks) > 1 else 0 * x)
    return np.stack(cells), np.stack(shares)


@_compiled("_rgi_cython.evaluate_linear_2d")
def _bilinear(values: Any, cells: Any, shares: Any, grid: Any, out: Any) -> Any:
    values, (i, j), (u, v) = as_array(values), cells, shares
    lower, upper = (values[row, j] * (1 - v) + values[row, j + 1] * v for row in (i, i + 1))
    return lower * (1 - u) + upper * u
