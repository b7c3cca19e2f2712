"""Minima and fits. SciPy finds them, and their derivatives follow from the gradient being zero."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.frontend.calls import hooks
from nbtrace.frontend.overloads.numpy.composite import forbid
from nbtrace.frontend.overloads.scipy.linalg import cholesky, solve_triangular
from nbtrace.frontend.overloads.scipy.routines import scipy
from nbtrace.frontend.overloads.solvers.calls import (
    as_tuple,
    doubles,
    in_scipy,
    refuse_options,
    require_traced,
    solver,
    users,
)
from nbtrace.frontend.overloads.solvers.roots import flat, with_slopes
from nbtrace.frontend.tracers.values import python_number
from nbtrace.frontend.transforms.closures import Closure, closure
from nbtrace.frontend.transforms.derivatives import grad
from nbtrace.frontend.transforms.implicit import at_solution, tolerance_if
from nbtrace.frontend.transforms.jacobians import jacobian
from nbtrace.frontend.transforms.probes import fixed

# A bound is active if the point is within this share of it, and the gradient pushes against it.
NEAR_BOUND = 1e-4

_BY_IMPLICIT = "Write the conditions that the solution meets, and use nt.implicit."


def _scalar(y: Any) -> Any:
    return doubles(y).reshape(())


def _at_minimum(x: Any, cost: Callable[[Any], Any], bounds: Any, success: Any) -> Any:
    """An unknown at an active bound moves with that bound."""
    slope = closure(grad(cost), [x])
    if bounds is None:
        return at_solution(x, slope, tolerance_if(success))
    pushes, room = slope.stopped()(fixed(x)), NEAR_BOUND * np.maximum(abs(fixed(x)), 1)
    # A bound that is near holds if it stops the point before the gradient would have vanished.
    low, high = map(fixed, bounds)
    at_low = (x - low <= room) & (slope.stopped()(np.maximum(low, x - room)) > 0) & (pushes > 0)
    at_high = (high - x <= room) & (slope.stopped()(np.minimum(high, x + room)) < 0) & (pushes < 0)
    at_low |= low == high

    def residual(x: Any) -> Any:
        return np.where(at_low, x - bounds[0], np.where(at_high, x - bounds[1], slope(x)))

    return at_solution(x, closure(residual, [x]), tolerance_if(success))


def _ends(bounds: Any, x: Any) -> list[Any]:
    """From SciPy's `Bounds`, or from a pair of arrays."""
    if isinstance(bounds, scipy("optimize.Bounds")):
        bounds = [hooks.attribute(bounds, name) for name in ("lb", "ub")]
    return [doubles(np.broadcast_to(doubles(own), x.shape)) for own in bounds]


def _from_pairs(bounds: Any, x: Any) -> list[Any]:
    if isinstance(bounds, scipy("optimize.Bounds")):
        return _ends(bounds, x)
    filled = [[-np.inf if a is None else a, np.inf if b is None else b] for a, b in bounds]
    return _ends(doubles(filled).T, x)


def _result(message: Any, numbers: dict[str, Any], **arrays: Any) -> Any:
    own = {name: python_number(x) for name, x in numbers.items()}
    return scipy("optimize.OptimizeResult")(message=message, **own, **arrays)


_COUNTS = ("status", "nit", "nfev")


@solver("optimize.minimize")
def minimize(
    fun: Any,
    x0: Any,
    args: Any = (),
    method: Any = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: Any = None,
    callback: Any = None,
    options: Any = None,
) -> Any:
    start, args = flat(x0), as_tuple(args)
    cost, *slopes = with_slopes(fun, jac, start, args, _scalar)
    ends = [] if bounds is None else _from_pairs(bounds, start)
    require_traced(cost, x0, ends)
    refuse_options("minimize", _BY_IMPLICIT, constraints=constraints)
    refuse_options("minimize", callback=callback, method=callable(method), hess=hess == "cs")
    given = {"jac": slopes[0]} if slopes else {}
    given |= {"hess": users(hess, [start], args)} if inspect.isroutine(hess) else {}
    given |= {"hessp": users(hessp, [start, start], args)} if hessp else {}

    def solve(f: Any, *rest: Any) -> list[Any]:
        start, *ends = rest[len(given) :]
        own = {"jac": jac, "hess": hess} | dict(zip(given, rest, strict=False))
        own |= {"bounds": scipy("optimize.Bounds")(*ends) if ends else None}
        found = scipy("optimize.minimize")(f, start, (), method, tol=tol, options=options, **own)
        return [found.x, found.success, *(found.get(name, 0) for name in _COUNTS), found.message]

    like = [start, True, 0, 0, 0, str]
    x, success, *counts, message = in_scipy(
        "minimize", solve, [cost, *given.values()], [start, *ends], like
    )
    x = _at_minimum(x, cost, ends or None, success)
    numbers = {"success": success, **dict(zip(_COUNTS, counts, strict=True))}
    return _result(message, numbers, x=x, fun=cost(x), jac=grad(cost)(x))


@solver("optimize.minimize_scalar")
def minimize_scalar(
    fun: Any,
    bracket: Any = None,
    bounds: Any = None,
    args: Any = (),
    method: Any = None,
    tol: Any = None,
    options: Any = None,
) -> Any:
    cost, points = users(fun, [0.0], as_tuple(args), _scalar), bracket if bounds is None else bounds
    require_traced(cost, points)
    refuse_options("minimize_scalar", method=callable(method))
    points = [] if points is None else [*map(_scalar, points)]

    def solve(f: Any, *points: Any) -> list[Any]:
        own = {"bracket" if bounds is None else "bounds": points or None}
        found = scipy("optimize.minimize_scalar")(f, method=method, tol=tol, options=options, **own)
        return [found.x, found.success, found.nit, found.nfev, found.message]

    x, success, steps, calls, message = in_scipy(
        "minimize_scalar", solve, [cost], points, [0.0, True, 0, 0, str]
    )
    ends = None if bounds is None else [own[None] for own in points]
    x = _at_minimum(x[None], lambda x: cost(x[0]), ends, success)[0]
    return _result(message, {"success": success, "nit": steps, "nfev": calls}, x=x, fun=cost(x))


def _minimiser(name: str, method: str, *parameters: str) -> None:
    """One of SciPy's older names for `minimize_scalar`, which gives the point alone."""

    def solve(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(scipy(f"optimize.{name}")).bind(*args, **kwargs).arguments
        refuse_options(name, full_output=given.pop("full_output", False))
        given.pop("disp", None)
        function, args, *points = (
            given.pop("func"),
            given.pop("args", ()),
            *(given.pop(x, None) for x in parameters),
        )
        where = {"bounds": points} if len(points) > 1 else {"bracket": points[0]}
        options = {_OLD_OPTIONS[name].get(key, key): x for key, x in given.items()}
        return minimize_scalar(function, args=args, method=method, options=options, **where).x

    solver(f"optimize.{name}")(solve)


_OLD_OPTIONS = {"fminbound": {"xtol": "xatol", "maxfun": "maxiter"}, "brent": {"tol": "xtol"}}
_minimiser("fminbound", "bounded", "x1", "x2")
_minimiser("brent", "brent", "brack")

# Of the squared residual.
_LOSSES: dict[str, Callable[[Any], Any]] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


@solver("optimize.least_squares")
def least_squares(
    fun: Any,
    x0: Any,
    jac: Any = "2-point",
    bounds: Any = (-np.inf, np.inf),
    method: str = "trf",
    *,
    loss: Any = "linear",
    f_scale: Any = 1.0,
    args: Any = (),
    kwargs: Any = None,
    **options: Any,
) -> Any:
    start = flat(x0)
    own = [functools.partial(x, **kwargs) if kwargs and callable(x) else x for x in (fun, jac)]
    functions, ends = with_slopes(*own, start, args, flat), _ends(bounds, start)  # type: ignore[call-arg]
    require_traced(*functions, x0, ends, f_scale)
    refuse_options("least_squares", loss=callable(loss), callback=options.get("callback"))
    return _fitted(
        functions, start, ends, f_scale, {"jac": jac, "method": method, "loss": loss, **options}
    )


def _fitted(functions: list[Closure], start: Any, ends: Any, scale: Any, options: Any) -> Any:
    def solve(f: Any, *rest: Any) -> list[Any]:
        *slopes, start, low, high, scale = rest
        own = (
            options
            | {"bounds": (low, high), "f_scale": scale}
            | dict(zip(["jac"], slopes, strict=False))
        )
        found = scipy("optimize.least_squares")(f, start, **own)
        return [found.x, found.active_mask, found.success, found.status, found.nfev, found.message]

    def cost(x: Any) -> Any:
        return scale**2 / 2 * np.sum(_LOSSES[options["loss"]](np.square(functions[0](x) / scale)))

    like = [start, np.zeros(start.shape, int), True, 0, 0, str]
    x, active, success, status, calls, message = in_scipy(
        "least_squares", solve, functions, [start, *ends, doubles(scale)], like
    )
    x = _at_minimum(x, cost, ends, success)
    arrays = {"x": x, "cost": cost(x), "fun": functions[0](x), "grad": grad(cost)(x)}
    arrays["jac"] = jacobian(functions[0])(x)
    if options["loss"] != "linear":  # SciPy scales each row as its robust step does
        z = np.square(arrays["fun"] / scale)
        slope = grad(lambda z: _LOSSES[options["loss"]](z).sum())
        weights = slope(z) + 2 * z * grad(lambda z: slope(z).sum())(z)
        arrays["jac"] = arrays["jac"] * np.sqrt(np.maximum(weights, np.finfo(float).eps))[:, None]
    numbers = {"success": success, "status": status, "nfev": calls}
    return _result(message, numbers, active_mask=active, **arrays)


@solver("optimize.curve_fit")
def curve_fit(
    f: Any,
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: Any = None,
    bounds: Any = (-np.inf, np.inf),
    method: Any = None,
    jac: Any = None,
    **options: Any,
) -> Any:
    is_array = isinstance(xdata, list | tuple | np.ndarray)
    xdata, ydata = doubles(xdata) if is_array else xdata, doubles(ydata)
    start = flat(np.ones(len(inspect.signature(f).parameters) - 1) if p0 is None else p0)
    low, high = ends = _ends(bounds, start)
    if p0 is None:
        middle = np.where(np.isfinite(high), (low + high) / 2, low + 1)
        start = doubles(
            np.where(np.isfinite(low), middle, np.where(np.isfinite(high), high - 1, 1))
        )
    weights = None if sigma is None else doubles(sigma)
    root = cholesky(weights, lower=True) if weights is not None and weights.ndim == 2 else None

    def residual(p: Any) -> Any:
        own = flat(hooks.convert(f)(xdata, *p) - ydata)
        if root is not None:
            return solve_triangular(root, own, lower=True, check_finite=False)
        return own if weights is None else own / weights

    own = closure(residual, [start], f)
    require_traced(own, p0, ends)
    refuse_options(
        "curve_fit",
        full_output=options.pop("full_output", 0),
        nan_policy=options.pop("nan_policy", 0),
    )
    for x in (xdata, ydata) if check_finite is not False and is_array else ():
        forbid(~np.isfinite(x), ValueError, "array must not contain infs or NaNs")
    is_bounded = type(bounds) is not tuple or any(
        np.ndim(x) or x not in (-np.inf, np.inf) for x in bounds
    )
    if "maxfev" in options:
        options["max_nfev"] = options.pop("maxfev")
    options = {"loss": "linear", "method": method or ("trf" if is_bounded else "lm"), **options}
    refuse_options("curve_fit", loss=options["loss"] != "linear")
    found = _fitted([own], start, ends, 1.0, options)
    forbid(np.logical_not(found.success), RuntimeError, "Optimal parameters not found.")
    inverse, spare = np.linalg.pinv(found.jac), found.jac.shape[0] - start.size
    if absolute_sigma:
        return found.x, inverse @ inverse.T
    return found.x, inverse @ inverse.T * 2 * found.cost / spare if spare > 0 else np.full(
        (start.size,) * 2, np.inf
    )
