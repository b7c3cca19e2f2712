"""One step of each method for an initial value problem, with its error and its interpolant."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.autodiff.forward import push_forward
from nbtrace.autodiff.reverse import or_zeros
from nbtrace.frontend.overloads.scipy.routines import scipy
from nbtrace.frontend.tracers.values import lift
from nbtrace.frontend.transforms.closures import tracer_of
from nbtrace.frontend.transforms.jacobians import by_columns
from nbtrace.ops import linalg

Slope = Callable[[Any, Any], Any]


class Step(NamedTuple):
    """The new state and its slope; estimates of its error; and the terms of its interpolant."""

    y: Any
    f: Any
    errors: list[Any]
    terms: list[Any]


def rms(x: Any) -> Any:
    return np.sqrt(np.mean(np.square(abs(x))))


def _combined(weights: Sequence[float], stages: Sequence[Any]) -> Any:
    terms = [float(w) * k for w, k in zip(weights, stages, strict=False) if w]
    return sum(terms[1:], terms[0])


class Method:
    """
    Attributes:
        order: That of its error estimate.
        evaluations: Of the right-hand side, in each step.
        alternates: Whether its interpolant nests with `x` and `1 - x` in turn, or with `x` alone.
    """

    order: int
    evaluations: int
    alternates = True
    is_stiff = False

    def step(self, slope: Slope, t: Any, y: Any, f: Any, h: Any) -> Step:
        raise NotImplementedError

    def error_norm(self, errors: Sequence[Any]) -> Any:
        return rms(errors[0])

    def interpolated(self, y: Any, terms: Sequence[Any], x: Any) -> Any:
        """At the share `x` of a step from `y`."""
        total = 0.0
        for power, term in reversed([*enumerate(terms)]):
            total = (total + term) * (1 - x if self.alternates and power % 2 else x)
        return y + total


class RungeKutta(Method):
    """An explicit pair, with the tableau of SciPy's class of that name."""

    alternates = False

    def __init__(self, name: str) -> None:
        self.tableau = scipy(f"integrate.{name}")
        self.order, self.evaluations = self.tableau.error_estimator_order, self.tableau.n_stages

    def stages(self, slope: Slope, t: Any, y: Any, f: Any, h: Any) -> tuple[Any, list[Any]]:
        stages = [f]
        for a, c in zip(self.tableau.A[1:], self.tableau.C[1:], strict=True):
            stages.append(slope(t + float(c) * h, y + _combined(a, stages) * h))
        new = y + h * _combined(self.tableau.B, stages)
        return new, [*stages, slope(t + h, new)]

    def step(self, slope: Slope, t: Any, y: Any, f: Any, h: Any) -> Step:
        new, stages = self.stages(slope, t, y, f, h)
        terms = [h * _combined(column, stages) for column in self.tableau.P.T]
        return Step(new, stages[-1], [_combined(self.tableau.E, stages) * h], terms)


class DormandPrince853(RungeKutta):
    """Hairer, Nørsett and Wanner (1993), section II.10. Its interpolant takes three more stages."""

    alternates = True

    def step(self, slope: Slope, t: Any, y: Any, f: Any, h: Any) -> Step:
        own, (new, stages) = self.tableau, self.stages(slope, t, y, f, h)
        last, errors = stages[-1], [_combined(row, stages) * h for row in (own.E5, own.E3)]
        change = h * _combined(own.B, stages)
        for a, c in zip(own.A_EXTRA, own.C_EXTRA, strict=True):
            stages.append(slope(t + float(c) * h, y + _combined(a, stages) * h))
        terms = [change, h * f - change, 2 * change - h * (last + f)]
        return Step(new, last, errors, [*terms, *(h * _combined(row, stages) for row in own.D)])

    def error_norm(self, errors: Sequence[Any]) -> Any:
        fifth, third = (np.square(rms(x)) for x in errors)
        return np.where(fifth + third == 0, 0, fifth / np.sqrt(fifth + 0.01 * third))


class Rodas4(Method):
    """An L-stable Rosenbrock method of order 4: Hairer and Wanner (1996), section VI.4.

    It needs no iteration. Each stage is a linear solve with the exact Jacobian.
    """

    order, evaluations, is_stiff = 3, 6, True

    GAMMA = 0.25
    TIMES = 0.386, 0.21, 0.63, 1.0, 1.0
    BY_TIME = 0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0
    _LAST = 1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950
    A = (
        (1.544,),
        (0.9466785280815826, 0.2557011698983284),
        (3.314825187068521, 2.896124015972201, 0.9986419139977817),
        _LAST,
        (*_LAST, 1.0),
    )
    C = (
        (-5.6688,),
        (-2.430093356833875, -0.2063599157091915),
        (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
        (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160),
        (
            8.083246795921522,
            -7.981132988064893,
            -31.52159432874371,
            16.31930543123136,
            -6.058818238834054,
        ),
    )
    DENSE = (
        (
            10.12623508344586,
            -7.487995877610167,
            -34.80091861555747,
            -7.992771707568823,
            1.025137723295662,
        ),
        (
            -0.6762803392801253,
            6.087714651680015,
            16.43084320892478,
            24.76722511418386,
            -6.594389125716872,
        ),
    )

    def step(self, slope: Slope, t: Any, y: Any, f: Any, h: Any) -> Step:
        jacobian = by_columns(lambda y: [lift(slope(t, tracer_of(y)))], [lift(y)])[0][0]
        pushed = push_forward(lambda t: [lift(slope(tracer_of(t), y))], [lift(t)], [lift(1.0)])
        by_time, identity = pushed[1][0], np.eye(len(y), dtype=y.dtype)
        # A slope that is not finite, as that of a root at 0, would stop the first step.
        matrix = identity - self.GAMMA * h * _finite(tracer_of(jacobian))
        inverse = tracer_of(linalg.solve(lift(matrix), identity, lower=False, transposed=False)[0])

        def stage(f: Any, rest: Any, share: float) -> Any:
            if by_time is not None and share:
                f = f + share * h * _finite(tracer_of(or_zeros(by_time, lift(y))))
            return self.GAMMA * (inverse @ (h * f + rest))

        stages = [stage(f, 0.0, self.BY_TIME[0])]
        for a, c, time, share in zip(self.A, self.C, self.TIMES, self.BY_TIME[1:], strict=True):
            own = slope(t + time * h, y + _combined(a, stages))
            stages.append(stage(own, _combined(c, stages), share))
        new = y + (change := _combined((*self.A[-1], 1.0), stages))
        terms = [change, *(_combined(row, stages) for row in self.DENSE)]
        return Step(new, slope(t + h, new), stages[-1:], terms)


def _finite(x: Any) -> Any:
    return np.where(np.isfinite(x), x, 0)


def method_named(name: Any) -> Method | None:
    if name in ("RK23", "RK45", "DOP853"):
        return (DormandPrince853 if name == "DOP853" else RungeKutta)(name)
    return Rodas4() if name in ("Radau", "BDF", "LSODA") else None
