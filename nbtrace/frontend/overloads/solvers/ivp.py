"""`solve_ivp` and `odeint`, as one loop around the user's right-hand side.

The values come from SciPy's own steps. The derivatives are those of a second integration, whose
steps also suit a probe (`probes.py`). Where no derivative is taken, the passes remove that one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.control.repeat import first_rows
from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.overloads.numpy.composite import forbid
from nbtrace.frontend.overloads.scipy.routines import scipy, with_slopes_of
from nbtrace.frontend.overloads.solvers.calls import (
    NothingTraced,
    chosen_text,
    doubles,
    refuse_options,
    require_traced,
    solver,
    users,
    warn_if,
)
from nbtrace.frontend.overloads.solvers.loops import repeated
from nbtrace.frontend.overloads.solvers.methods import Rodas4, method_named
from nbtrace.frontend.overloads.solvers.stepping import (
    Event,
    Path,
    Problem,
    integrated,
    taken,
)
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.sizes import as_size
from nbtrace.frontend.tracers.values import as_array, lift, python_number
from nbtrace.frontend.transforms.closures import Closure, tracer_of
from nbtrace.frontend.transforms.derivatives import jvp
from nbtrace.frontend.transforms.probes import fixed
from nbtrace.ops.effects import check

# An event's time takes so many bisections. Each of Newton's steps from there doubles the order up
# to which its derivatives are right.
BISECTIONS, NEWTON_STEPS = 60, 3

# These only help SciPy's stiff methods to find a Jacobian, or to choose an order.
_HINTS = ("jac", "jac_sparsity", "lband", "uband")


class Solution:
    """The state at any times, which is along the first axis, as SciPy's `OdeSolution` gives it."""

    def __init__(self, path: Path, model: Path, end: Any) -> None:
        self.path, self.model, start = path, model, model.problem.start
        self.t_min, self.t_max = np.minimum(start, end), np.maximum(start, end)

    def at(self, times: Any) -> Any:
        """With the state along a last axis."""
        if self.model is self.path:
            return self.path.at(times)
        values = self.path.at(fixed(times))
        # If only the second integration has failed, the derivatives beyond that are not known.
        sign, final = self.path.problem.sign, self.model.final
        is_lost = final.has_failed & (sign * fixed(times) > sign * fixed(final.t))
        return with_slopes_of(
            values, self.model.at(times) * np.where(is_lost, np.nan, 1)[..., None]
        )

    def __call__(self, t: Any) -> Any:
        if (t := doubles(t)).ndim > 1:
            raise ValueError(located("`t` must be a float or a 1-D array."))
        return self.at(t).T


def _problem(method: Any, slope: Any, span: Sequence[Any], y: Any, **options: Any) -> Problem:
    rtol, atol = (fixed(doubles(options.pop(name))) for name in ("rtol", "atol"))
    if atol.ndim and atol.shape != y.shape:
        raise ValueError(located("`atol` has wrong shape."))
    forbid(atol < 0, ValueError, "`atol` must be positive.")
    forbid(~np.isfinite(y), ValueError, "All components of the initial state `y0` must be finite.")
    sizes: Any = {name: x if x is None else fixed(doubles(x)) for name, x in options.items()}
    forbid(sizes["max_step"] <= 0, ValueError, "`max_step` must be positive.")
    if (first := sizes["first_step"]) is not None:
        forbid(first <= 0, ValueError, "`first_step` must be positive.")
        forbid(first > abs(span[1] - span[0]), ValueError, "`first_step` exceeds bounds.")
    rtol = np.maximum(rtol, 100 * np.finfo(float).eps)
    return Problem(method, slope, span[0], span[1], y, rtol, atol, **sizes)


def _for_derivatives(problem: Problem) -> Path:
    """Without the right-hand side's checks: the first has made them, and they are never dead."""
    graph = problem.slope.graph
    unchecked = graph.replace(nodes=[node for node in graph.nodes if node.op is not check])
    return integrated(
        problem._replace(slope=Closure(unchecked, problem.slope.captured), events=()), True
    )


def _paths(problem: Problem) -> tuple[Path, Path | None]:
    """A stiff method need not follow SciPy's steps, so under a derivative one run serves both."""
    given = (problem.y, problem.start, *map(tracer_of, problem.slope.captured))
    if problem.method.is_stiff and any(x.carries_gradient for x in given):
        return (path := integrated(problem, True)), path
    return integrated(problem.stopped(), False), None


def _state_like(y0: Any) -> Any:
    return lambda dy: np.broadcast_to(doubles(dy).astype(y0.dtype), y0.shape)


@solver("integrate.solve_ivp")
def solve_ivp(
    fun: Any,
    t_span: Any,
    y0: Any,
    method: Any = "RK45",
    t_eval: Any = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    **options: Any,
) -> Any:
    (start, end), y, args = map(doubles, t_span), doubles(y0), tuple(() if args is None else args)
    own = method_named(getattr(method, "__name__", method))
    if y.ndim != 1 or not y.size or (own is None and isinstance(method, str)):
        raise NothingTraced  # SciPy says what is wrong
    column = lambda t, y, *args: hooks.convert(fun)(t, y[:, None], *args)  # noqa: E731
    shaped = _state_like(y)
    slope = users(
        column if vectorized else fun,
        [start, y],
        args,
        lambda dy: shaped(np.ravel(doubles(dy)) if vectorized else dy),
    )
    listed = [_event(x, [start, y], args) for x in ([events] if callable(events) else events or ())]
    require_traced(slope, t_span, y0, t_eval, *(x.function for x in listed))
    settings = {"rtol": 1e-3, "atol": 1e-6, "max_step": np.inf, "first_step": None}
    unknown: dict[str, Any] = dict.fromkeys(options.keys() - {*settings, *_HINTS}, True)
    refuse_options("solve_ivp", method=own is None, **unknown)
    settings = {name: options.get(name, default) for name, default in settings.items()}
    problem = _problem(own, slope, (start, end), y, **settings)._replace(events=listed)
    times = None if t_eval is None else _checked_times(doubles(t_eval), problem)
    path, model = _paths(problem)
    final, sign = path.final, problem.sign
    crossings = [_crossings(path, number) for number in range(len(listed))]
    stop, is_stopped = np.where(final.has_failed, fixed(final.t), end)[()], np.False_
    for event, (found, is_found) in zip(listed, crossings, strict=True):
        if event.is_terminal:
            stop = np.where(is_found[0] & (sign * found[0] <= sign * stop), found[0], stop)[()]
            is_stopped = is_stopped | is_found[0]
    model = model or _for_derivatives(problem._replace(end=fixed(stop)))
    last, event_times = stop, []
    for event, (found, is_found) in zip(listed, crossings, strict=True):
        counts = is_found & (sign * found <= sign * fixed(stop))
        found = _with_slopes(event, model, found)
        last = np.where(counts[0], found[0], last)[()] if event.is_terminal else last
        event_times.append(_selected(found, counts))
    # When an integration fails depends on the parameters, in a way that no step shows.
    lost = np.where(final.has_failed, model.final.y.real.sum(), 0)
    lost = lost * np.where(final.has_failed, np.nan, 0)
    solution = Solution(path, model, last)
    if times is None:
        times = _times_of_steps(path, start, last)
        states = solution.at(times)
        times = with_slopes_of(times, times + np.where(times == last, lost, 0))
    else:
        is_reached = (sign * fixed(times) <= sign * fixed(stop)) & (final.last >= 0)
        times, states = _leading(is_reached, bool(listed), times, solution.at(times))
    status = python_number(np.where(final.has_failed, -1, is_stopped.astype(int)))
    failure = scipy("integrate.OdeSolver").TOO_SMALL_STEP
    steps, by_jacobian = python_number(path.count), int(problem.method.is_stiff)
    return scipy("integrate._ivp.ivp.OdeResult")(
        t=times,
        y=states.T,
        sol=solution if dense_output else None,
        t_events=None if events is None else event_times,
        y_events=None if events is None else [*map(solution.at, event_times)],
        nfev=1 + (settings["first_step"] is None) + steps * problem.method.evaluations,
        njev=steps * by_jacobian,
        nlu=steps * by_jacobian,
        status=status,
        message=chosen_text({-1: failure, **scipy("integrate._ivp.ivp.MESSAGES")}, status),
        success=status >= 0,
    )


def _checked_times(times: Any, problem: Problem) -> Any:
    if times.ndim != 1:
        raise ValueError(located("`t_eval` must be 1-dimensional."))
    ends = problem.start, problem.end
    is_outside = (times < np.minimum(*ends)) | (times > np.maximum(*ends))
    forbid(is_outside, ValueError, "Values in `t_eval` are not within `t_span`.")
    is_unsorted = (problem.sign * np.diff(times) <= 0) & (ends[0] != ends[1])
    forbid(is_unsorted, ValueError, "Values in `t_eval` are not properly sorted.")
    return times


def _can_have_late_sizes() -> bool:
    return bool(current_trace()) or current_interpreter().scope is None


def _leading(is_kept: Any, may_stop: bool, *arrays: Any) -> list[Any]:
    """As many first rows as the integration has reached."""
    if not _can_have_late_sizes() and not may_stop:
        forbid(
            ~is_kept, RuntimeError, "The integration has failed, so its result would be shorter."
        )
        return [*arrays]
    count = is_kept.sum()
    return [as_array(x)[:count] for x in arrays]


def _selected(x: Any, mask: Any) -> Any:
    return as_array(x)[mask]


def _steps_taken(path: Path, stack: Any) -> Any:
    if not _can_have_late_sizes():
        cause = "under vmap, each entry would take another number of steps."
        raise unsupported(cause, "Give `t_eval` and only terminal events, or use nt.trace.")
    return tracer_of(first_rows(lift(stack), as_size(path.count)))


def _times_of_steps(path: Path, start: Any, last: Any) -> Any:
    """Only the two ends have derivatives."""
    sign = path.problem.sign
    reached, is_accepted = (
        _steps_taken(path, x) for x in (path.rows.reached, path.rows.is_accepted)
    )
    inner = _selected(fixed(reached), is_accepted)
    inner = np.where(inner >= sign * fixed(last), last, sign * inner)
    return np.concatenate([as_array(start)[None], inner])


# Events


def _event(function: Any, like: Sequence[Any], args: Any) -> Event:
    terminal, direction = (hooks.callee(getattr)(function, x, 0) for x in ("terminal", "direction"))
    refuse_options("solve_ivp", "Make it True or False.", terminal=terminal not in (0, 1, None))
    level = users(function, like, args, lambda g: doubles(g).reshape(()))
    return Event(level, bool(terminal), float(direction))


class _Bracket(NamedTuple):
    goes: Any
    low: Any
    high: Any
    count: Any


def _crossings(path: Path, number: int) -> tuple[Any, Any]:
    """Times, and whether each is one at which the event occurs. A terminal event has just one."""
    event, crossed = path.problem.events[number], path.rows.crossed[number]
    if event.is_terminal:
        steps = np.maximum(path.final.last, 0)[None]
    else:
        steps = np.flatnonzero(_steps_taken(path, crossed))
    own = path.piece(steps)
    piece, level = own._replace(t=fixed(own.t), terms=fixed(own.terms)), event.function.stopped()

    def side(times: Any) -> Any:
        return np.sign(level.for_each(times, piece(times)))

    def halve(own: _Bracket) -> _Bracket:
        middle = (own.low + own.high) / 2
        is_before = (side(middle) == first) & (first != 0)
        ends = np.where(is_before, middle, own.low), np.where(is_before, own.high, middle)
        return _Bracket(own.count < BISECTIONS, *ends, own.count + 1)

    first = side(piece.t)
    return repeated(halve, _Bracket(True, piece.t, piece.t + piece.h, 1)).high, taken(
        crossed, steps
    )


def _with_slopes(event: Event, model: Path, times: Any) -> Any:
    piece, root = model.piece(model.steps_at(times)), times
    for _ in range(NEWTON_STEPS):
        level, slope = jvp(
            lambda t: event.function.for_each(t, piece(t)), [root], [np.ones_like(root)]
        )
        root = root - level / slope
    return with_slopes_of(times, root)


@solver("integrate.odeint")
def odeint(
    func: Any,
    y0: Any,
    t: Any,
    args: Any = (),
    Dfun: Any = None,
    col_deriv: Any = 0,
    full_output: Any = 0,
    ml: Any = None,
    mu: Any = None,
    rtol: Any = None,
    atol: Any = None,
    tcrit: Any = None,
    h0: Any = 0.0,
    hmax: Any = 0.0,
    hmin: Any = 0.0,
    ixpr: Any = 0,
    mxstep: Any = 0,
    mxhnil: Any = 0,
    mxordn: Any = 12,
    mxords: Any = 5,
    printmessg: Any = 0,
    tfirst: bool = False,
) -> Any:
    """Where it fails, SciPy leaves whatever was in memory. Here that is NaN."""
    y, times = tracer_of(lift(np.atleast_1d(doubles(y0).real))), doubles(t)
    if y.ndim != 1 or times.ndim != 1 or not isinstance(args, tuple):
        raise NothingTraced  # SciPy says what is wrong
    start, end = times[0], times[-1]
    swapped = lambda t, y, *args: hooks.convert(func)(y, t, *args)  # noqa: E731
    slope = users(
        func if tfirst else swapped, [start, y], args, lambda dy: doubles(dy).reshape(y.shape)
    )
    require_traced(slope, y0, t)
    refuse_options("odeint", full_output=full_output, printmessg=printmessg, hmin=hmin)
    steps = np.diff(times)
    message = "The values in t must be monotonically increasing or monotonically decreasing."
    forbid((steps < 0).any() & (steps > 0).any(), ValueError, message)
    tolerances = {
        name: 1.49012e-8 if x is None else x for name, x in [("rtol", rtol), ("atol", atol)]
    }
    sizes = {"max_step": hmax or np.inf, "first_step": abs(h0) or None}
    problem = _problem(
        Rodas4(), slope, (tracer_of(lift(start)), tracer_of(lift(end))), y, **tolerances, **sizes
    )
    path, model = _paths(problem)
    states = Solution(path, model or _for_derivatives(problem), end).at(times)
    message = "The step size has become too small, and the later states are NaN."
    warn_if(path.final.has_failed, message, scipy("integrate.ODEintWarning"))
    is_lost = problem.sign * fixed(times) > problem.sign * fixed(path.final.t)
    return states * np.where(is_lost, np.nan, 1)[:, None]
