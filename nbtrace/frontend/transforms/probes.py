"""Let an adaptive method see the derivatives, as well as the solution.

Steps that suit the solution need not suit its derivatives: a state may be at rest, while any change
of a parameter would make it swing. So a *probe* goes along. That is the tangent in one arbitrary
direction of all the parameters, and its error must be small too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.autodiff.forward import push_forward
from nbtrace.autodiff.reverse import or_zeros
from nbtrace.control.implicit import without_derivative
from nbtrace.core.primitive import Array, type_of
from nbtrace.frontend.tracers.values import lift
from nbtrace.frontend.transforms.closures import has_room, tracer_of
from nbtrace.ir import guards


def fixed(x: Any) -> Any:
    return tracer_of(without_derivative(lift(x)))


def directions(values: Sequence[Array]) -> list[Array | None]:
    """In proportion to each value. Under a derivative, only for those that have one."""
    floats = [type_of(x).is_inexact and not tracer_of(x).is_constant for x in values]
    followed = [tracer_of(x).carries_gradient for x in values]
    rng = np.random.default_rng(0)

    def direction(x: Any) -> Array:
        shape = [1 if has_room(size) else guards.concrete(size) for size in x.type.shape]
        weights = rng.uniform(0.5, 1, shape)
        signed = weights * rng.choice([-1, 1], weights.shape)
        return lift((np.where(x == 0, 1, x) * signed).astype(x.dtype))

    return [
        direction(tracer_of(without_derivative(x))) if is_probed else None
        for x, is_probed in zip(values, followed if any(followed) else floats, strict=True)
    ]


def with_probe(
    function: Callable[..., Sequence[Any]], values: Sequence[Array], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """The results, and their tangents. Those have no derivatives, and are 0 where not finite."""

    def run(*own: Array) -> list[Array]:
        return [*map(lift, function(*own))]

    results, pushed = push_forward(run, values, tangents)
    probes = (tracer_of(without_derivative(x)) for x in map(or_zeros, pushed, results))
    return [*map(tracer_of, results)], [np.where(np.isfinite(x), x, 0)[()] for x in probes]
