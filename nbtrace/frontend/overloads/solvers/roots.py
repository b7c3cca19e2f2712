"""Roots of systems. SciPy finds them, and calls the user's functions as compiled code."""

from typing import Any

import numpy as np

from nbtrace.frontend.overloads.scipy.routines import scipy
from nbtrace.frontend.overloads.solvers.calls import (
    as_tuple,
    doubles,
    in_scipy,
    refuse_options,
    require_traced,
    solver,
    users,
    warn_if,
)
from nbtrace.frontend.tracers.values import python_number
from nbtrace.frontend.transforms.closures import Closure, closure
from nbtrace.frontend.transforms.implicit import at_solution, tolerance_if
from nbtrace.frontend.transforms.jacobians import jacobian


def flat(y: Any) -> Any:
    return doubles(y).ravel()


def with_slopes(function: Any, slopes: Any, x: Any, args: Any, shaped: Any) -> list[Closure]:
    """The function; and its derivative, if that is given as a function or as a second result."""
    if isinstance(slopes, str) and slopes == "cs":  # complex steps, which approach these
        own = users(function, [x], args, shaped)
        return [own, closure(jacobian(own), [x])]
    if slopes is True:
        return [
            users(function, [x], args, lambda y, at=at, own=own: own(y[at]))  # type: ignore[misc]
            for at, own in enumerate((shaped, doubles))
        ]
    return [
        users(function, [x], args, shaped),
        *([users(slopes, [x], args)] if callable(slopes) else []),
    ]


@solver("optimize.root")
def root(
    fun: Any,
    x0: Any,
    args: Any = (),
    method: str = "hybr",
    jac: Any = None,
    tol: Any = None,
    callback: Any = None,
    options: Any = None,
) -> Any:
    start = flat(x0) if method.lower() in ("hybr", "lm") else doubles(x0)
    functions = with_slopes(fun, jac, start, as_tuple(args), doubles)
    require_traced(*functions, x0)
    refuse_options("root", callback=callback)
    refuse_options("root", "Give it real numbers.", x0=start.type.is_complex)
    (level,) = functions[0].graph.outputs
    refuse_options("root", "Use least_squares.", fun=level.type.size != start.type.size)

    def solve(f: Any, *rest: Any) -> list[Any]:
        slopes = rest[0] if len(rest) > 1 else None
        own = scipy("optimize.root")(f, rest[-1], (), method, slopes, tol, None, options)
        return [own.x, own.success, own.get("status", 0), own.get("nfev", 0), own.message]

    x, success, status, calls, message = in_scipy(
        "root", solve, functions, [start], [start, True, 0, 0, str]
    )
    residual = closure(lambda x: flat(functions[0](x.reshape(start.shape))), [flat(x)])
    x = at_solution(flat(x), residual, tolerance_if(success)).reshape(start.shape)
    numbers = {"success": success, "status": status, "nfev": calls}
    return scipy("optimize.OptimizeResult")(
        x=x,
        fun=residual(flat(x)).reshape(start.shape),
        message=message,
        method=method,
        **{name: python_number(own) for name, own in numbers.items()},
    )


@solver("optimize.fsolve")
def fsolve(
    func: Any,
    x0: Any,
    args: Any = (),
    fprime: Any = None,
    full_output: Any = 0,
    col_deriv: Any = 0,
    xtol: Any = 1.49012e-8,
    maxfev: Any = 0,
    band: Any = None,
    epsfcn: Any = None,
    factor: Any = 100,
    diag: Any = None,
) -> Any:
    options = {"col_deriv": col_deriv, "xtol": xtol, "maxfev": maxfev, "band": band}
    options |= {"eps": epsfcn, "factor": factor, "diag": diag}
    own = root(func, x0, args, jac=fprime, options=options)
    if full_output:
        return own.x, {"nfev": own.nfev, "fvec": own.fun}, own.status, own.message
    warn_if(own.status != 1, "The iteration has not converged.", RuntimeWarning)
    return own.x


@solver("optimize.fixed_point")
def fixed_point(
    func: Any, x0: Any, args: Any = (), xtol: Any = 1e-8, maxiter: Any = 500, method: str = "del2"
) -> Any:
    start = doubles(x0)
    own = users(func, [start], args, lambda y: np.broadcast_to(doubles(y), start.shape))
    require_traced(own, x0)
    refuse_options("fixed_point", "Give it real numbers.", x0=start.type.is_complex)

    def solve(f: Any, start: Any) -> list[Any]:
        return [scipy("optimize.fixed_point")(f, start, (), xtol, maxiter, method)]

    x = flat(in_scipy("fixed_point", solve, [own], [start], [start])[0])
    residual = closure(lambda x: flat(own(x.reshape(start.shape))) - x, [x])
    return at_solution(x, residual, np.inf).reshape(start.shape)
