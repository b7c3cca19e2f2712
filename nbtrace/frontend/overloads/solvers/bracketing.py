"""The root of a function of one variable. These solvers are compiled loops."""

from typing import Any, NamedTuple

import numpy as np

from nbtrace.core.errors import located
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.overloads.numpy.composite import forbid
from nbtrace.frontend.overloads.scipy.routines import scipy
from nbtrace.frontend.overloads.solvers.calls import (
    as_tuple,
    chosen_text,
    doubles,
    refuse_options,
    require_traced,
    solver,
    users,
    warn_if,
)
from nbtrace.frontend.overloads.solvers.loops import repeated
from nbtrace.frontend.tracers.values import python_number
from nbtrace.frontend.transforms.closures import Closure
from nbtrace.frontend.transforms.derivatives import jvp
from nbtrace.frontend.transforms.implicit import at_each_solution
from nbtrace.frontend.transforms.probes import fixed

XTOL, RTOL = 2e-12, 4 * float(np.finfo(float).eps)


class _Bracket(NamedTuple):
    """`x` is the best point, `before` the one before it, and `across` one of the other sign."""

    goes: Any
    x: Any
    f: Any
    before: Any
    f_before: Any
    across: Any
    f_across: Any
    step: Any
    step_before: Any
    count: Any
    has_converged: Any


def _bracketed(f: Closure, a: Any, b: Any, xtol: Any, rtol: Any, most: Any, bisects: bool) -> Any:
    """Brent (1973), chapter 4: interpolate while that halves the step in two rounds, or bisect."""

    def settled(own: _Bracket) -> _Bracket:
        """With the best point in `x`, and the test made."""
        swaps = abs(own.f_across) < abs(own.f)
        swapped = own._replace(
            x=own.across, f=own.f_across, before=own.x, f_before=own.f, across=own.x, f_across=own.f
        )
        own = _Bracket(
            *(np.where(swaps, new, old)[()] for new, old in zip(swapped, own, strict=True))
        )
        has_converged = (own.f == 0) | (abs(own.across - own.x) < xtol + rtol * abs(own.x))
        goes = ~has_converged & (own.count < most) & ~np.isnan(own.f)
        return own._replace(goes=goes, has_converged=has_converged)

    def advance(own: _Bracket) -> _Bracket:
        least, half = (xtol + rtol * abs(own.x)) / 2, (own.across - own.x) / 2
        near = (own.f_before - own.f) / (own.before - own.x)
        far = (own.f_across - own.f) / (own.across - own.x)
        curved = (own.f_across * far - own.f_before * near) / (
            far * near * (own.f_across - own.f_before)
        )
        guess = -own.f * np.where(own.before == own.across, 1 / near, curved)
        is_good = (abs(own.step_before) > least) & (abs(own.f) < abs(own.f_before)) & (not bisects)
        is_good &= 2 * abs(guess) < np.minimum(abs(own.step_before), 3 * abs(half) - least)
        step, step_before = np.where(is_good, guess, half), np.where(is_good, own.step, half)
        x = (own.x + np.where(abs(step) > least, step, np.copysign(least, half)))[()]
        has_passed = np.signbit(level := f(x)) != np.signbit(own.f)
        across = (
            np.where(has_passed, *pair) for pair in [(own.x, own.across), (own.f, own.f_across)]
        )
        steps = (np.where(has_passed, x - own.x, size) for size in (step, step_before))
        return settled(
            _Bracket._make([True, x, level, own.x, own.f, *across, *steps, own.count + 1, False])
        )

    low, high = f(a), f(b)
    forbid(np.sign(low) * np.sign(high) > 0, ValueError, "f(a) and f(b) must have different signs")
    last = repeated(
        advance, settled(_Bracket(True, b, high, a, low, a, low, b - a, b - a, 0, False))
    )
    message = "A function value is NaN; solver cannot continue."
    forbid(np.isnan(low) | np.isnan(high) | np.isnan(last.f), ValueError, message)
    return last


def _scalar(y: Any) -> Any:
    return doubles(y).reshape(())


def _results(root: Any, last: Any, calls: Any, method: str) -> Any:
    """SciPy's own class, whose constructor would ask for the flag's value."""
    results = dict.__new__(scipy("optimize.RootResults"))
    flags = "convergence error", "converged"
    results.update(
        root=root, iterations=python_number(last.count), function_calls=python_number(calls)
    )
    converged = python_number(last.has_converged)
    results.update(converged=converged, flag=chosen_text(flags, converged), method=method)
    return results


def _in_a_bracket(method: str) -> Any:
    def solve(
        f: Any,
        a: Any,
        b: Any,
        args: Any = (),
        xtol: Any = XTOL,
        rtol: Any = RTOL,
        maxiter: Any = 100,
        full_output: bool = False,
        disp: bool = True,
    ) -> Any:
        own = users(f, [0.0], as_tuple(args), _scalar)
        require_traced(own, a, b)
        forbid(np.less_equal(xtol, 0) | np.less(rtol, RTOL), ValueError, "a tolerance is too small")
        ends = (fixed(_scalar(x)) for x in (a, b))
        last = _bracketed(own.stopped(), *ends, xtol, rtol, maxiter, method == "bisect")  # type: ignore[call-arg]
        if disp:
            forbid(
                ~last.has_converged, RuntimeError, f"Failed to converge after {maxiter} iterations."
            )
        root = python_number(at_each_solution(last.x, own, last.has_converged))
        return (root, _results(root, last, last.count + 2, method)) if full_output else root

    return solver(f"optimize.{method}")(solve)


_BRACKETING = {name: _in_a_bracket(name) for name in ("brentq", "brenth", "ridder", "bisect")}


class _Iterate(NamedTuple):
    goes: Any
    x: Any
    before: Any
    f_before: Any
    count: Any
    has_converged: Any


@solver("optimize.newton")
def newton(
    func: Any,
    x0: Any,
    fprime: Any = None,
    args: Any = (),
    tol: Any = 1.48e-8,
    maxiter: Any = 50,
    fprime2: Any = None,
    x1: Any = None,
    rtol: Any = 0.0,
    full_output: bool = False,
    disp: bool = True,
) -> Any:
    """By secants, by Newton's method or by Halley's. For an array, each element is a problem."""
    start = fixed(doubles(x0))
    shaped = lambda y: np.broadcast_to(doubles(y), start.shape)  # noqa: E731
    own, *slopes = (
        users(x, [start], args, shaped) for x in (func, fprime, fprime and fprime2) if x
    )
    require_traced(own, x0)
    refuse_options("newton", "Give it real numbers.", x0=start.type.is_complex)
    refuse_options("newton", full_output=full_output and start.size > 1)
    f, slopes = own.stopped(), [x.stopped() for x in slopes]

    def advance(own: _Iterate) -> _Iterate:
        level = f(own.x)
        slope = slopes[0](own.x) if slopes else (level - own.f_before) / (own.x - own.before)
        step = np.where(level == 0, 0, level / slope)
        if len(slopes) > 1:
            bend = step * slopes[1](own.x) / slope / 2
            step = np.where(abs(bend) < 1, step / (1 - bend), step)
        step = np.where(own.has_converged, 0, step)
        is_stuck = ~np.isfinite(step)
        has_converged = abs(step) <= tol + rtol * abs(own.x)
        goes = (~has_converged & ~is_stuck).any() & (own.count + 1 < maxiter)
        return _Iterate(
            goes, own.x - np.where(is_stuck, 0, step), own.x, level, own.count + 1, has_converged
        )

    first, second, level = start, start, start
    if not slopes:
        second = (
            start * 1.0001 + np.where(start >= 0, 1e-4, -1e-4) if x1 is None else fixed(doubles(x1))
        )
        levels = f(first), f(second)
        swaps = abs(levels[1]) < abs(levels[0])
        first, second = np.where(swaps, second, first), np.where(swaps, first, second)
        level = np.where(swaps, levels[1], levels[0])
    last = repeated(advance, _Iterate(True, second, first, level, 0, np.zeros(start.shape, bool)))
    if disp or start.size > 1:
        forbid(
            (~last.has_converged).all(),
            RuntimeError,
            f"Failed to converge after {maxiter} iterations.",
        )
    if start.size > 1:
        warn_if((~last.has_converged).any(), "some failed to converge", RuntimeWarning)
    root = at_each_solution(last.x, own, last.has_converged)
    method, calls = ("secant", "newton", "halley")[len(slopes)], last.count * (1 + len(slopes))
    return (root, _results(root, last, calls + (not slopes), method)) if full_output else root


@solver("optimize.root_scalar")
def root_scalar(
    f: Any,
    args: Any = (),
    method: Any = None,
    bracket: Any = None,
    fprime: Any = None,
    fprime2: Any = None,
    x0: Any = None,
    x1: Any = None,
    xtol: Any = None,
    rtol: Any = None,
    maxiter: Any = None,
    options: Any = None,
) -> Any:
    given = {"xtol": xtol, "rtol": rtol, "maxiter": maxiter}
    settings = {k: v for k, v in given.items() if v is not None} | dict(options or {})
    settings |= {"args": as_tuple(args), "full_output": True, "disp": False}
    refuse_options(
        "root_scalar", "Pass a function of its own.", fprime=fprime is True, fprime2=fprime2 is True
    )
    by_slopes = "secant" if x1 is not None and not fprime else "halley" if fprime2 else "newton"
    method = (method or ("brentq" if bracket is not None else by_slopes)).lower()
    if method in (*_BRACKETING, "toms748") and bracket is not None:
        return _BRACKETING.get(method, _BRACKETING["brentq"])(
            f, bracket[0], bracket[1], **settings
        )[1]
    if method not in ("secant", "newton", "halley") or x0 is None:
        raise ValueError(located(f"the method {method!r} is unknown, or lacks its starting values"))
    if "xtol" in settings:
        settings["tol"] = settings.pop("xtol")
    if method == "newton" and not fprime:
        fprime = lambda x, *args: jvp(lambda x: hooks.convert(f)(x, *args), [x], [1.0])[1]  # noqa: E731
    slopes = {"secant": {"x1": x1}, "newton": {"fprime": fprime}}.get(
        method, {"fprime": fprime, "fprime2": fprime2}
    )
    return newton(f, x0, **slopes, **settings)[1]
