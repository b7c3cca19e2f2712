"""Integrate with SciPy's control of the step size, and keep each step's interpolant.

The whole integration is one `while`, in which a rejected step is one that changes nothing. No
derivative passes through the step sizes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core.primitive import Array
from nbtrace.frontend.overloads.solvers.loops import recorded, repeated
from nbtrace.frontend.overloads.solvers.methods import Method, Step, rms
from nbtrace.frontend.tracers.values import lift
from nbtrace.frontend.transforms.closures import Closure, tracer_of
from nbtrace.frontend.transforms.probes import directions, fixed, with_probe
from nbtrace.frontend.transforms.switches import Switches
from nbtrace.ops.indexing import gather

SAFETY, LEAST_FACTOR, MOST_FACTOR = 0.9, 0.2, 10.0

# Switches that are crossed within this share of the whole span count as crossed at once.
INSTANT = 1e-9


class Event(NamedTuple):
    function: Closure
    is_terminal: bool
    direction: float

    def has_crossed(self, before: Any, after: Any) -> Any:
        rises, falls = (before <= 0) & (after >= 0), (before >= 0) & (after <= 0)
        return rises if self.direction > 0 else falls if self.direction < 0 else rises | falls


class Problem(NamedTuple):
    method: Method
    slope: Closure
    start: Any
    end: Any
    y: Any
    rtol: Any
    atol: Any
    max_step: Any = np.inf
    first_step: Any = None
    events: Sequence[Event] = ()

    @property
    def sign(self) -> Any:
        return np.where(fixed(self.end) < fixed(self.start), -1.0, 1.0)[()]

    def stopped(self) -> "Problem":
        return self._replace(slope=self.slope.stopped(), start=fixed(self.start), y=fixed(self.y))


class State(NamedTuple):
    """
    Attributes:
        last: The number of the last step that was accepted, or -1.
        probe: The tangents of `y` and `f`, if there is a probe.
        levels: The values of the events' functions.
    """

    goes: Any
    t: Any
    y: Any
    f: Any
    size: Any
    number: Any
    last: Any
    has_failed: Any
    probe: list[Any]
    levels: list[Any]


class Row(NamedTuple):
    """A step. `reached` is the time after it, signed so that it never falls."""

    t: Any
    h: Any
    reached: Any
    is_accepted: Any
    terms: Any
    crossed: list[Any]


class Piece(NamedTuple):
    """The interpolants of some steps. Each is evaluated at a time of its own."""

    method: Method
    t: Any
    h: Any
    terms: Any

    def __call__(self, times: Any) -> Any:
        x = (times - self.t) / np.where(self.h == 0, 1, self.h)
        y, *terms = (self.terms[..., i, :] for i in range(self.terms.shape[-2]))
        return self.method.interpolated(y, terms, x[..., None])


class _Search(NamedTuple):
    goes: Any
    first: Any
    count: Any


class Path(NamedTuple):
    problem: Problem
    final: State
    rows: Row
    count: Any

    def piece(self, numbers: Any) -> Piece:
        parts = (self.rows.t, self.rows.h, self.rows.terms)
        return Piece(self.problem.method, *(taken(x, numbers) for x in parts))

    def steps_at(self, times: Any) -> Any:
        """The first step that reaches each time, by bisection."""
        keys, reached = self.problem.sign * fixed(times), fixed(self.rows.reached)

        def halve(own: _Search) -> _Search:
            middle, rest = own.first + (half := own.count // 2), own.count - half
            return _Search(
                rest > 1, np.where(taken(reached, middle - 1) < keys, middle, own.first), rest
            )

        count = self.final.last + 1
        return repeated(halve, _Search(count > 1, np.zeros_like(keys, int), count)).first

    def at(self, times: Any) -> Any:
        """With the state along a last axis."""
        return self.piece(self.steps_at(times))(times)


def taken(stack: Any, numbers: Any) -> Any:
    """Rows that are known to be in range."""
    return tracer_of(gather(lift(stack), lift(numbers)))


def _first_size(problem: Problem, f: Any) -> Any:
    """Hairer, Nørsett and Wanner (1993), section II.4."""
    own, f = problem.stopped(), fixed(f)
    scale, span = own.atol + abs(own.y) * own.rtol, abs(fixed(own.end) - own.start)
    size, speed = rms(own.y / scale), rms(f / scale)
    h = np.minimum(np.where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed), span)
    bend = rms((own.slope(own.start + h * own.sign, own.y + h * own.sign * f) - f) / scale) / h
    by_order = (0.01 / np.fmax(speed, bend)) ** (1 / (own.method.order + 1))
    guess = np.where((speed <= 1e-15) & (bend <= 1e-15), np.maximum(1e-6, h * 1e-3), by_order)
    return np.fmin(np.fmin(100 * h, guess), np.fmin(span, own.max_step))


def integrated(problem: Problem, is_probed: bool) -> Path:
    method, sign, end = problem.method, problem.sign, fixed(problem.end)
    captured = [*problem.slope.captured]
    tangents: list[Any] = []
    switches = is_probed and Switches(problem.slope)
    if is_probed:  # even an empty span has a derivative by its end
        end = np.where(end == fixed(problem.start), end + 1e-8 * (1 + abs(end)), end)[()]

    def slope_with(values: Sequence[Array]) -> Closure:
        return problem.slope.over(values)

    def tried(state: State, h: Any) -> tuple[Step, Any, list[Any]]:
        """The step, the norm of its error, and the new probe."""
        steps: list[Step] = []

        def run(y: Array, f: Array, *values: Array) -> list[Any]:
            steps.append(
                own := method.step(slope_with(values), state.t, tracer_of(y), tracer_of(f), h)
            )
            return [own.y, own.f, *own.errors, *own.terms]

        def norm(before: Any, after: Any, errors: Sequence[Any]) -> Any:
            scale = problem.atol + np.maximum(abs(fixed(before)), abs(fixed(after))) * problem.rtol
            return method.error_norm([fixed(x) / scale for x in errors])

        values = [lift(state.y), lift(state.f), *captured]
        if not is_probed:
            run(*values)
            return steps[0], norm(state.y, steps[0].y, steps[0].errors), []
        (y, f, *rest), probe = with_probe(run, values, [*map(lift, state.probe), *tangents])
        count = len(steps[0].errors)
        errors = (
            norm(state.y, y, rest[:count]),
            norm(state.probe[0], probe[0], probe[2 : 2 + count]),
        )
        worst = np.where(errors[1] > errors[0], errors[1], errors[0])
        if switches:  # a step across a jump must be short, and cross only one
            ends = (state.t, state.y), (state.t + h, y)
            is_long = abs(h) > INSTANT * abs(end - fixed(problem.start))
            aim = state.t + h, state.y + h * state.f
            term, jump, is_ambiguous = switches.crossing(
                *ends, [None, state.probe[0], *tangents], ~is_long, aim=aim
            )
            worst = np.maximum(
                worst, norm(state.y, y, [h * jump] * count) + 1e3 * (is_ambiguous & is_long)
            )
            y = y + term
        return Step(y, f, rest[:count], rest[count:]), worst, probe[:2]

    def step(state: State) -> tuple[State, Row]:
        now, is_retry = fixed(state.t), state.last < state.number - 1
        least = 10 * np.spacing(abs(now))
        size = np.where(state.size > problem.max_step, problem.max_step, np.fmax(state.size, least))
        later = now + np.where(is_retry, state.size, size) * sign
        later = np.where(sign * (later - end) > 0, end, later)
        h = later - now
        new, error, probe = tried(state, h)
        is_accepted, wish = error < 1, SAFETY * error ** (-1 / (method.order + 1))
        most = np.where(is_retry, 1.0, MOST_FACTOR)
        size = abs(h) * np.where(is_accepted, np.fmin(most, wish), np.fmax(LEAST_FACTOR, wish))
        levels = [x.function.stopped()(later, fixed(new.y)) for x in problem.events]
        triples = zip(problem.events, state.levels, levels, strict=True)
        crossed = [is_accepted & x.has_crossed(a, b) for x, a, b in triples]
        has_failed = ~is_accepted & (size < least)
        has_ended = has_failed | (is_accepted & (later == end))
        for event, own in zip(problem.events, crossed, strict=True):
            has_ended = has_ended | (own & event.is_terminal)

        def kept(after: Any, before: Any) -> Any:
            return np.where(is_accepted, after, before)[()]

        # The value of the new time, with the derivative of the old.
        t = kept(later + (state.t - now), state.t)
        last = kept(state.number, state.last)
        reached = np.where(last < 0, -np.inf, sign * fixed(t))
        return State(
            *(~has_ended, t, kept(new.y, state.y), kept(new.f, state.f), size),
            *(state.number + 1, last, has_failed),
            *([*map(kept, probe, state.probe)], [*map(kept, levels, state.levels)]),
        ), Row(state.t, h, reached, is_accepted, np.stack([state.y, *new.terms]), crossed)

    f, probe = problem.slope(problem.start, problem.y), []
    if is_probed:
        of_y, *tangents = directions([lift(problem.y), *captured])
        probe = with_probe(
            lambda y, *values: [y := tracer_of(y), slope_with(values)(fixed(problem.start), y)],
            [lift(problem.y), *captured],
            [of_y, *tangents],
        )[1]
    size = (
        _first_size(problem._replace(end=end), f)
        if problem.first_step is None
        else problem.first_step
    )
    levels = [x.function.stopped()(fixed(problem.start), fixed(problem.y)) for x in problem.events]
    first = State(True, problem.start, problem.y, f, size, 0, -1, False, probe, levels)
    return Path(problem, *recorded(step, first))
