"""`implicit`, and the derivatives of any solver's solution."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.autodiff.forward import push_forward
from nbtrace.autodiff.reverse import or_zeros
from nbtrace.control import implicit as op
from nbtrace.core.errors import located
from nbtrace.core.primitive import EVALUATE, Array, current_interpreter, type_of
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.tracers.values import describe, lift, unpack
from nbtrace.frontend.transforms.closures import Closure, closure, tracer_of
from nbtrace.frontend.transforms.colouring import sparse_jacobian
from nbtrace.frontend.transforms.factors import Factors
from nbtrace.frontend.transforms.jacobians import by_columns
from nbtrace.frontend.transforms.opaque import without_gradient
from nbtrace.frontend.transforms.switches import has_jumps
from nbtrace.ir import Value
from nbtrace.ops import linalg
from nbtrace.ops.elementwise import derived_as

# With more unknowns, the Jacobian is sparse.
MOST_DENSE = 1500

# A solution counts as one if Newton's method would move it by no more than this share. Entries
# below `SMALL` count as that large.
CONVERGED, SMALL = 1e-3, 1e-3

# After a step of at most this share, the residual may be all rounding, and need not shrink.
ROUNDING = 1e-6

# A Jacobian is singular if a solve with it magnifies so much.
MOST_CONDITION = 1e14


def implicit(solve: Callable[..., Any], residual: Callable[..., Any]) -> Callable[..., Any]:
    """A function that returns `solve(*args)`, with the derivatives of `residual(x, *args) == 0`.

    `solve` may be any code, and its steps are not differentiated. `x` may be a container of arrays,
    and the residual must have as many numbers. If `x` is no solution, or the Jacobian by `x` is
    singular there, the derivatives are NaN.
    """

    def solved(*args: Any, **kwargs: Any) -> Any:
        found = without_gradient(solve, args, kwargs)
        values, packing = unpack(found)
        if not values or not all(type_of(x).is_inexact for x in values):
            raise TypeError(located("the solver must return floats, or a container of them"))
        if current_interpreter() is EVALUATE:
            return found
        x = _joined(values)

        def flat(x: Any) -> Any:
            own = _joined(
                unpack(convert(residual)(packing.rebuild(_cut(x, values)), *args, **kwargs))[0]
            )
            if own.shape != x.shape:
                sizes = f"{describe(lift(own))}, and the solution {describe(lift(x))}"
                raise ValueError(located(f"the residual is {sizes}"))
            return own

        return packing.rebuild(_cut(at_solution(x, closure(flat, [x], residual, args)), values))

    return solved


def _joined(values: Sequence[Array]) -> Any:
    """One vector of reals in double precision."""
    arrays = [tracer_of(x).ravel() for x in values]
    parts = (own for x in arrays for own in ([x.real, x.imag] if x.dtype.kind == "c" else [x]))
    return tracer_of(lift(np.concatenate([*parts]).astype(float)))


def _cut(x: Any, like: Sequence[Array]) -> list[Array]:
    types = [*map(type_of, like)]
    ends = [
        0,
        *itertools.accumulate(
            tracer_of(own).size * (1 + t.is_complex) for own, t in zip(like, types, strict=True)
        ),
    ]

    def part(own: Any, model: Any) -> Array:
        if model.type.is_complex:
            own = own[: model.size] + 1j * own[model.size :]
        return lift(own.reshape(model.shape).astype(model.dtype))

    return [
        part(x[a:b], tracer_of(own))
        for (a, b), own in zip(itertools.pairwise(ends), like, strict=True)
    ]


def at_solution(x: Any, residual: Closure, tolerance: Any = CONVERGED) -> Any:
    """A vector at which the residual is zero, with the derivatives that follow from that."""

    def solve(x: Array, operands: Sequence[Array], v: Array, is_adjoint: bool) -> Array:
        *captured, tolerance = operands
        with np.errstate(all="ignore"):
            own = residual.over(captured)
            point, given, most = map(tracer_of, (x, v, tolerance))
            return lift(_by_jacobian(own, point, given, most, is_adjoint))

    return _bound(x, residual, tolerance, op.Inverse("jacobian", solve))


def tolerance_if(success: Any) -> Any:
    """A solver's own test is trusted. Where that has failed, the point must be all but exact."""
    return np.where(success, np.inf, CONVERGED**2)


def at_each_solution(x: Any, residual: Closure, has_converged: Any) -> Any:
    """As `at_solution`, where each element of the residual depends on that element alone."""

    def solve(x: Array, operands: Sequence[Array], v: Array, is_adjoint: bool) -> Array:
        *captured, has_converged = operands
        own = residual.over(captured)

        def with_slope(x: Any) -> list[Any]:
            ones = [lift(np.ones_like(x))]
            (error,), (slope,) = push_forward(lambda x: [lift(own(tracer_of(x)))], [lift(x)], ones)
            return [tracer_of(error), tracer_of(or_zeros(slope, error))]

        with np.errstate(all="ignore"):
            error, slope = with_slope(point := tracer_of(x))
            new_error, new_slope = with_slope(point - (step := error / slope))
            is_simple = abs(new_slope - slope) <= abs(slope) / 4
            is_simple &= (abs(new_error) <= abs(error) / 2) | _is_within(step, point, ROUNDING)
            return lift(
                np.where(is_simple & tracer_of(has_converged), tracer_of(v) / slope, np.nan)
            )

    return _bound(x, residual, has_converged, op.Inverse("slope", solve))


def _bound(x: Any, residual: Closure, verdict: Any, inverse: op.Inverse) -> Any:
    """The inverse gets the captured values, and then the `verdict`."""
    verdict = lift(verdict)
    graph = residual.graph.replace(inputs=[*residual.graph.inputs, Value(type_of(verdict))])
    solution = with_inverse(lift(x), Closure(graph, [*residual.captured, verdict]), inverse)
    if not has_jumps(graph):
        return solution
    # A solution at a jump moves with values that the residual's derivative knows nothing of.
    operands = [*map(op.without_derivative, residual.captured), verdict]
    tried = inverse.solve(op.without_derivative(lift(x)), operands, lift(np.ones_like(x)), False)
    is_lost, floats = (
        np.isnan(tracer_of(tried)),
        [x for x in map(tracer_of, residual.captured) if x.type.is_float],
    )
    lost = np.where(is_lost, sum((own.sum() for own in floats), 0.0), 0) * np.where(
        is_lost, np.nan, 0
    )
    return tracer_of(derived_as(lift(solution), lift((solution + lost).astype(solution.dtype))))


def with_inverse(x: Array, residual: Closure, inverse: op.Inverse) -> Any:
    """For a solver that has its own way to divide by the Jacobian."""
    operands = op.without_derivative(x), *residual.captured
    return tracer_of(op.implicit(*operands, residual=residual.graph, inverse=inverse))


def _by_jacobian(residual: Closure, x: Any, v: Any, tolerance: Any, is_adjoint: bool) -> Any:
    """NaN unless `x` is a simple root.

    Near one, a step of Newton's method leaves the Jacobian as it is, and shrinks the residual. Near
    a multiple root the Jacobian falls by half or more. At a jump the residual stays large.
    """
    function = lambda x: [lift(residual(tracer_of(x)))]  # noqa: E731
    divided, largest = (_dense if x.size <= MOST_DENSE else _sparse)(function, x)
    y, step = divided(v, is_adjoint), divided(error := residual(x), False)
    (new_error,), (change,) = push_forward(function, [lift(x - step)], [lift(step)])
    is_simple = abs(tracer_of(or_zeros(change, lift(x))) - error).max() <= abs(error).max() / 4
    shrinks = abs(tracer_of(new_error)).max() <= abs(error).max() / 2
    is_near = _is_within(step, x, np.where(shrinks, tolerance, ROUNDING)).all()
    is_regular = (largest[is_adjoint] * abs(y)).max() <= MOST_CONDITION * abs(v).max()
    return np.where(is_simple & is_near & is_regular, y, np.nan)


def _is_within(step: Any, x: Any, share: Any) -> Any:
    return abs(step) <= share * np.maximum(abs(x), SMALL)


def _dense(function: Callable[[Array], list[Array]], x: Any) -> tuple[Any, Any]:
    """A function that solves; and the largest entry of each column, and of each row."""
    matrix = by_columns(function, [lift(x)])[0][0]

    def divided(v: Any, is_adjoint: bool) -> Any:
        y, failed = linalg.solve(matrix, lift(v[:, None]), lower=False, transposed=is_adjoint)
        return np.where(tracer_of(failed), np.nan, tracer_of(y)[:, 0])

    return divided, [abs(tracer_of(matrix)).max(axis) for axis in (0, 1)]


def _sparse(function: Callable[[Array], list[Array]], x: Any) -> tuple[Any, Any]:
    pattern, entries = sparse_jacobian(function, lift(x))
    factors = Factors(pattern)
    token = factors.of(entries)

    def divided(v: Any, is_adjoint: bool) -> Any:
        return tracer_of(factors.divided(token, entries, lift(v), is_adjoint))

    return divided, [0.0, 0.0]
