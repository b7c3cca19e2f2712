"""`quad` and its kin: an adaptive Gauss rule, compiled around the integrand.

A loop without derivatives finds the intervals, as shares of the range. The rule on those then gives
the derivatives. Its nodes move with the limits, so a singularity at a limit keeps its place.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core.primitive import Array
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.overloads.scipy.routines import scipy, with_slopes_of
from nbtrace.frontend.overloads.solvers.calls import (
    as_tuple,
    doubles,
    refuse_options,
    require_traced,
    solver,
    users,
    warn_if,
)
from nbtrace.frontend.overloads.solvers.loops import recorded, repeated
from nbtrace.frontend.overloads.solvers.stepping import taken
from nbtrace.frontend.tracers.values import as_array, lift, python_number
from nbtrace.frontend.transforms.closures import Closure, closure, for_each, tracer_of
from nbtrace.frontend.transforms.probes import directions, fixed, with_probe
from nbtrace.frontend.transforms.switches import Switches
from nbtrace.ir import guards
from nbtrace.ops.indexing import scatter

TOLERANCE = 1.49e-8

# The finer rule gives the value, and the coarser its error.
_FINE, _COARSE = (np.polynomial.legendre.leggauss(n) for n in (21, 10))
_NODES = (np.concatenate([_FINE[0], _COARSE[0]]) + 1) / 2

# SciPy extrapolates at a singularity, where this subdivides. So `limit` is multiplied.
MORE_INTERVALS = 4

# A probe moves a limit and a parameter apart, though they may be one. So beside a limit that moves
# its integral may not exist, and it asks for no narrower interval than this.
NARROW = 1 / 256

# Within this share of a limit, rounding may put a node on a singularity.
AT_THE_END = 1e-5

# Only a jump or a singularity makes an interval as narrow as this.
AT_A_JUMP = 1e-5


def _point(u: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """From [0, 1] to the range, with the slope. It is flat at both ends, to tame singularities."""
    share, rest = (v * v * (3 - 2 * v) for v in (u, 1 - u))
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    low, high = np.where(has_low, low, 0), np.where(has_high, high, 0)
    width = high - low
    between = np.where(u < 0.5, low + width * share, high - width * rest)

    def chosen(both: Any, only_low: Any, only_high: Any, neither: Any) -> Any:
        return np.where(
            has_low, np.where(has_high, both, only_low), np.where(has_high, only_high, neither)
        )

    x = chosen(between, low + share / rest, high - rest / share, 1 / rest - 1 / share)
    return x, 6 * u * (1 - u) * chosen(width, rest**-2, share**-2, rest**-2 + share**-2)


def _samples(f: Closure, ends: Sequence[Any], start: Any, width: Any, nodes: np.ndarray) -> Any:
    """The integrand over `u`, times the width, with the nodes along a last axis."""
    x, slope = _point(u := start + width * nodes, *ends)
    values = np.moveaxis(f.for_each(x), 0, -1)
    is_lost = (np.minimum(u, 1 - u) < AT_THE_END) & ~np.isfinite(values)
    return np.where(is_lost, 0, values) * (slope * width)


def _estimates(samples: Any) -> tuple[Any, Any]:
    """The integral, and its error as QUADPACK judges that."""
    fine = samples[..., : len(_FINE[0])]
    value = (fine * _FINE[1]).sum(-1) / 2
    error = abs(value - (samples[..., len(_FINE[0]) :] * _COARSE[1]).sum(-1) / 2)
    spread = (abs(fine - value[..., None]) * _FINE[1]).sum(-1) / 2
    scaled = np.where(spread > 0, spread * np.minimum(1, (200 * error / spread) ** 1.5), error)
    return value, np.maximum(scaled, 50 * np.finfo(float).eps * abs(value))


class _Intervals(NamedTuple):
    """Arrays with room for all. `errors` has a column for the integrand, and one for its probe."""

    goes: Any
    count: Any
    starts: Any
    widths: Any
    errors: Any
    values: Any
    probes: Any
    worst: Any


def _subdivided(
    f: Closure, ends: Sequence[Any], tolerances: Sequence[Any], most: int
) -> _Intervals:
    """Halve the interval whose error is the largest, until their sum is small."""
    given, numbers = [*map(lift, ends), *f.captured], np.arange(most)
    tangents, given = directions(given), [lift(fixed(tracer_of(x))) for x in given]
    moves = [x is not None for x in tangents[:2]]
    zeros, shape = np.zeros(most), f.graph.outputs[0].type.shape

    def measured(own: _Intervals, number: Any, start: Any, width: Any) -> _Intervals:
        def sampled(low: Array, high: Array, *values: Array) -> list[Any]:
            return [_samples(f.over(values), [*map(tracer_of, (low, high))], start, width, _NODES)]

        (samples,), (probe,) = with_probe(sampled, given, tangents)
        (value, error), (slope, slope_error) = _estimates(samples), _estimates(probe)
        is_beside = ((start == 0) & moves[0]) | ((start + width == 1) & moves[1])
        slope_error = np.where(is_beside & (width <= NARROW), 0, slope_error)
        row = start, width, np.stack([error.max(), slope_error.max()]), value, slope
        pairs = zip(own[2:-1], row, strict=True)
        arrays = (tracer_of(scatter(lift(x), lift(entry), lift(number))) for x, entry in pairs)
        return _Intervals._make([own.goes, own.count, *arrays, own.worst])

    def halve(own: _Intervals) -> _Intervals:
        start, width = taken(own.starts, own.worst), taken(own.widths, own.worst) / 2
        own = measured(measured(own, own.worst, start, width), own.count, start + width, width)
        sizes = np.stack([abs(x.sum(0)).max() for x in (own.values, own.probes)])
        shares = own.errors / np.maximum(np.maximum(tolerances[0], tolerances[1] * sizes), 1e-300)
        goes = (shares.sum(0) > 1).any() & (own.count + 1 < most)
        return own._replace(goes=goes, count=own.count + 1, worst=shares.max(1).argmax())

    values = np.zeros((most, *map(guards.concrete, shape)), f.graph.outputs[0].type.dtype)
    first = _Intervals(True, 1, zeros, 1.0 * (numbers == 0), np.zeros((most, 2)), values, values, 0)
    return repeated(halve, first)


class _Sum(NamedTuple):
    goes: Any
    number: Any
    total: Any


def _across_switches(f: Closure, ends: Sequence[Any], start: Any, width: Any) -> Any:
    """What the jumps in an interval add to the derivatives."""
    if not (switches := Switches(f)):
        return 0.0
    u = start + width * np.r_[0, _NODES[: len(_FINE[0])], 1]
    tangents = directions([*map(lift, ends), *f.captured])

    def points(*own: Array) -> list[Any]:
        inner = _point(np.clip(u, 1e-100, 1 - 1e-16), *map(tracer_of, own))[0]
        for share, end in enumerate(map(tracer_of, own)):
            inner = np.where((u == share) & np.isfinite(end), end, inner)
        return [inner]

    (x,), (moved,) = with_probe(points, [*map(lift, ends)], tangents[:2])
    # A kink at a limit is taken to move with it.
    bends = ((u[:-1] > 0) | (tangents[0] is None)) & ((u[1:] < 1) | (tangents[1] is None))

    def term(a: Any, b: Any, moved: Any, bends: Any) -> Any:
        return switches.crossing([a], [b], [moved, *tangents[2:]], width < AT_A_JUMP, bends).term

    return for_each(term, x[:-1], x[1:], moved[1:], bends).sum(0)


def _piece(
    f: Closure, a: Any, b: Any, tolerances: Sequence[Any], limit: int
) -> tuple[Any, Any, Any]:
    """The integral, its error, and whether that is within the tolerances."""
    sign = np.where(is_reversed := a > b, -1, 1)
    ends = (
        [a, b]
        if a.is_constant and b.is_constant and not is_reversed
        else [doubles(np.where(is_reversed, *x)) for x in [(b, a), (a, b)]]
    )
    found = _subdivided(f, ends, tolerances, max(MORE_INTERVALS * limit, 2))
    value, error = sign * found.values.sum(0), found.errors[:, 0].sum()
    is_met = error <= np.maximum(tolerances[0], tolerances[1] * abs(value).max())

    def add(own: _Sum) -> tuple[_Sum, tuple[()]]:
        start, width = (taken(x, own.number) for x in (found.starts, found.widths))
        samples = _samples(f, ends, start, width, _NODES[: len(_FINE[0])])
        total = own.total + (samples * _FINE[1]).sum(-1) / 2
        total = total + _across_switches(f, ends, start, width)
        return _Sum(own.number + 1 < found.count, own.number + 1, total), ()

    model = recorded(add, _Sum(True, 0, np.zeros_like(value)))[0].total
    model = model * np.where(is_met, sign, np.nan)
    return with_slopes_of(as_array(value), model)[()], error, is_met


def _integral(
    f: Closure, limits: Any, points: Any, tolerances: Sequence[Any], limit: int
) -> tuple[Any, Any]:
    a, b = (doubles(x).reshape(()) for x in limits)
    a, b = map(doubles, (a, b))
    inner = [*np.sort(doubles([*points]))] if points is not None and len(points) else []
    cuts = [
        np.clip(np.where(a > b, *pair), np.minimum(a, b), np.maximum(a, b))
        for pair in zip(inner[::-1], inner, strict=True)
    ]
    cuts = [a, *map(doubles, cuts), b]
    pieces = [_piece(f, *ends, tolerances, limit) for ends in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    values, errors, are_met = zip(*pieces, strict=True)
    message = "The integral has not converged within the limit of subdivisions."
    warn_if(
        ~functools.reduce(np.logical_and, are_met), message, scipy("integrate.IntegrationWarning")
    )
    return sum(values[1:], values[0]), sum(errors[1:], errors[0])


@solver("integrate.quad")
def quad(
    func: Any,
    a: Any,
    b: Any,
    args: Any = (),
    full_output: Any = 0,
    epsabs: Any = TOLERANCE,
    epsrel: Any = TOLERANCE,
    limit: int = 50,
    points: Any = None,
    weight: Any = None,
    wvar: Any = None,
    wopts: Any = None,
    maxp1: Any = 50,
    limlst: Any = 50,
    complex_func: bool = False,
) -> Any:
    dtype = complex if complex_func else float
    f = users(func, [0.0], as_tuple(args), lambda y: doubles(y).reshape(()).astype(dtype))
    require_traced(f, a, b)
    refuse_options("quad", full_output=full_output)
    refuse_options("quad", "Multiply the integrand by it.", weight=weight)
    return tuple(map(python_number, _integral(f, (a, b), points, (epsabs, epsrel), limit)))


@solver("integrate.quad_vec")
def quad_vec(
    f: Any,
    a: Any,
    b: Any,
    epsabs: Any = 1e-200,
    epsrel: Any = 1e-8,
    norm: Any = "2",
    cache_size: Any = None,
    limit: int = 10000,
    workers: Any = 1,
    points: Any = None,
    quadrature: Any = None,
    full_output: bool = False,
    *,
    args: Any = (),
) -> Any:
    own = users(f, [0.0], as_tuple(args))
    require_traced(own, a, b)
    refuse_options("quad_vec", full_output=full_output)
    value, error = _integral(own, (a, b), points, (epsabs, epsrel), min(limit, 100))
    return value, python_number(error)


def _nested(function: Any, limits: Sequence[Any], args: Any, tolerances: Sequence[Any]) -> Any:
    """The limits are pairs, outermost first. Each may be a function of the outer variables."""

    def over(outer: tuple[Any, ...]) -> Any:
        if len(outer) == len(limits):
            return doubles(hooks.convert(function)(*outer[::-1], *args)).reshape(()), 0.0
        ends = [hooks.convert(x)(*outer) if callable(x) else x for x in limits[len(outer)]]
        f = closure(lambda x: over((*outer, x))[0], [0.0], function)
        if not outer:
            require_traced(f, ends)
        return _integral(f, ends, None, tolerances, 50)

    return tuple(map(python_number, over(())))


@solver("integrate.tplquad")
def tplquad(
    func: Any,
    a: Any,
    b: Any,
    gfun: Any,
    hfun: Any,
    qfun: Any,
    rfun: Any,
    args: Any = (),
    epsabs: Any = TOLERANCE,
    epsrel: Any = TOLERANCE,
) -> Any:
    return _nested(func, [(a, b), (gfun, hfun), (qfun, rfun)], args, (epsabs, epsrel))


@solver("integrate.dblquad")
def dblquad(
    func: Any,
    a: Any,
    b: Any,
    gfun: Any,
    hfun: Any,
    args: Any = (),
    epsabs: Any = TOLERANCE,
    epsrel: Any = TOLERANCE,
) -> Any:
    return _nested(func, [(a, b), (gfun, hfun)], args, (epsabs, epsrel))
