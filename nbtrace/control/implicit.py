"""`implicit`: a solution `x` of `residual(x, *operands) == 0`, which some solver has found.

The op only passes `x` on, and the final compile drops it. Its derivative is that of the implicit
function theorem: a linear solve with the residual's Jacobian by `x`. That solve is an `implicit`
again, so derivatives of any order follow, and no solver's steps are ever differentiated.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from nbtrace.autodiff.batching import all_batched, map_over
from nbtrace.autodiff.forward import push_forward
from nbtrace.autodiff.reverse import linearize_some, or_zeros
from nbtrace.control.scan import batch_region
from nbtrace.core.primitive import Array, Primitive, Sample, shape_of, type_of
from nbtrace.core.rules import Batching, Custom, Linearized, Pushed
from nbtrace.core.staging import replay, stage_like
from nbtrace.ir.graph import Graph
from nbtrace.ops.elementwise import negative, stop_gradient, subtract
from nbtrace.ops.sampling import Generator


@dataclass(frozen=True, eq=False, repr=False)
class Inverse:
    """`solve(x, operands, v, is_adjoint)` divides `v` by the Jacobian, or by its adjoint."""

    name: str
    solve: Callable[[Array, Sequence[Array], Array, bool], Array]

    def __repr__(self) -> str:
        return self.name


def without_derivative(x: Array) -> Array:
    return stop_gradient(x) if type_of(x).is_inexact else x


def _divided(
    v: Array, values: Sequence[Array], is_adjoint: bool, residual: Graph, inverse: Inverse
) -> Array:
    """`values` has the solution and the operands."""

    def linear(y: Array, v: Array, *values: Array) -> list[Array]:
        others = [None] * (len(values) - 1)
        if is_adjoint:
            needed = [True, *[False] * len(others)]
            product = linearize_some(lambda xs: replay(residual, xs), values, needed)[1]([y])[0]
        else:
            product = push_forward(lambda *xs: replay(residual, xs), values, [y, *others])[1][0]
        return [subtract(or_zeros(product, v), v)]

    def solve(_: Array, operands: Sequence[Array], w: Array, is_flipped: bool) -> Array:
        return inverse.solve(operands[1], operands[2:], w, is_flipped != is_adjoint)

    operands = [v, *values]
    y = solve(None, [*map(without_derivative, operands)], stop_gradient(v), False)
    graph = stage_like(f"{residual.name}_linear", linear, [y, *operands])
    return implicit(y, *operands, residual=graph, inverse=Inverse(inverse.name, solve))


def _linearize(
    operands: Sequence[Array], needed: Sequence[bool], *, residual: Graph, inverse: Inverse
) -> Linearized:
    values = [implicit(*operands, residual=residual, inverse=inverse), *operands[1:]]

    def pullback(cotangents: Sequence[Array]) -> Sequence[Array | None]:
        multipliers = _divided(negative(cotangents[0]), values, True, residual, inverse)
        flags = [False, *needed[1:]]
        return linearize_some(lambda xs: replay(residual, xs), values, flags)[1]([multipliers])

    return Linearized(values[:1], pullback)


def _push(
    operands: Sequence[Array], tangents: Sequence[Array], *, residual: Graph, inverse: Inverse
) -> Pushed:
    values = [implicit(*operands, residual=residual, inverse=inverse), *operands[1:]]
    (change,) = push_forward(lambda *xs: replay(residual, xs), values, [None, *tangents[1:]])[1]
    if change is None:
        return values[:1], [None]
    return values[:1], [_divided(negative(change.value), values, False, residual, inverse)]


def _batch(*operands: Array, residual: Graph, inverse: Inverse) -> Array:
    size = shape_of(operands[0])[0]

    def solve(x: Array, own: Sequence[Array], v: Array, is_adjoint: bool) -> Array:
        def of_one(x: Array, v: Array, *own: Array) -> list[Array]:
            return [inverse.solve(x, own, v, is_adjoint)]

        return all_batched(*map_over(of_one, [x, v, *own], [True] * (len(own) + 2)), size)[0]

    graph = batch_region(residual, [True] * len(operands), size, [True])[0]
    return implicit(*operands, residual=graph, inverse=Inverse(inverse.name, solve))


def _samples(rng: Generator) -> Iterator[Sample]:
    x = rng.random(21)
    graph = stage_like("difference", lambda x, p: [subtract(x, p)], [x, x])
    yield [x, x], {"residual": graph, "inverse": Inverse("identity", lambda x, own, v, _: v)}


implicit: Primitive = Primitive(
    "implicit",
    infer=lambda x, *operands, residual, inverse: x,
    evaluate=lambda x, *operands, residual, inverse: x,
    derivative=Custom(_linearize, _push),
    batching=Batching(_batch),
    samples=_samples,
)
