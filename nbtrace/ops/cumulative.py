"""The first-order linear recurrence, which running sums and products are cases of."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, Primitive, primitive_of, shape_of, type_of
from nbtrace.core.rules import Batching, Custom, Elements, Linearized, Map, Scalars
from nbtrace.ir.dims import Shape
from nbtrace.ir.graph import Op
from nbtrace.ir.loops import require
from nbtrace.ir.types import Type
from nbtrace.ops.chain import chain, is_nonzero
from nbtrace.ops.complex_parts import conjugated
from nbtrace.ops.elementwise import bitwise_or, equal, isfinite, where
from nbtrace.ops.sampling import draw
from nbtrace.ops.shapes import replaced, reshaped
from nbtrace.ops.slicing import flipped, roll
from nbtrace.ops.sources import filled, iota


def _recurrence_type(factors: Type, terms: Type, *, axis: int) -> Type:
    require(factors == terms, "the operands' types differ")
    return terms


def _recurrence(factors: np.ndarray, terms: np.ndarray, *, axis: int) -> np.ndarray:
    result = terms.copy()
    if np.all(factors == 1):
        return np.cumsum(terms, axis, terms.dtype)
    factors, steps = np.moveaxis(factors, axis, 0), np.moveaxis(result, axis, 0)
    for i in range(1, len(steps)):
        steps[i : i + 1] += factors[i] * steps[i - 1 : i]
    return result


def _recurrence_element(
    scalars: Scalars, index: Shape, factors: Elements, terms: Elements, result: Elements, axis: int
) -> Any:
    def later() -> Any:
        previous = result[replaced(index, axis, index[axis] - 1)]
        carried = scalars.apply("multiply", factors[index], previous)
        return scalars.apply("add", carried, terms[index])

    return scalars.branch(index[axis] - 1, later, lambda: terms[index])


def _linearize(operands: Sequence[Array], needed: Sequence[bool], *, axis: int) -> Linearized:
    factors, terms = operands
    result = recurrence(factors, terms, axis=axis)

    def from_the_end(steps: Array, x: Array) -> Array:
        return flipped(recurrence(steps, flipped(x, axis), axis=axis), axis)

    def reached(mask: Array) -> Array:
        return from_the_end(filled(type_of(mask), True), mask)

    def pullback(cotangents: Sequence[Array]) -> list[Array]:
        # The same recurrence from the far end, where each step has the factor of the one after.
        (cotangent,), steps = cotangents, conjugated(factors)
        if needed[0]:  # past the last element that is used, a factor may be NaN
            counts = bitwise_or(reached(is_nonzero(cotangent)), isfinite(factors))
            steps = where(counts, steps, filled(type_of(factors), 0))
        total = from_the_end(roll(flipped(steps, axis), shift=1, axis=axis), cotangent)
        if not needed[0]:
            return [None, total]
        pair = total, roll(conjugated(result), shift=1, axis=axis)
        slopes = chain(*pair, kinds=(), forwards=False, beats_nan=True)
        return [where(is_first(total, axis), filled(type_of(total), 0), slopes), total]

    return Linearized([result], pullback, mask=lambda mask, position: reached(mask))


# result[i] = factors[i] * result[i - 1] + terms[i] along an axis; factors[0] is unused.
recurrence: Primitive = Primitive(
    "recurrence",
    infer=_recurrence_type,
    evaluate=_recurrence,
    derivative=Custom(_linearize),
    lowering=Map(_recurrence_element, recurrent=True),
    batching=Batching(lambda factors, terms, *, axis: recurrence(factors, terms, axis=axis + 1)),
    samples=lambda rng: [
        ([draw(rng, *shape, dtype=dtype, between=(-1, 1)) for _ in range(2)], {"axis": axis})
        for shape, axis, dtype in [((6, 9), 0, "f8"), ((6, 9), 1, "f8"), ((3,), 0, "c16")]
    ],
)


def is_first(x: Array, axis: int) -> Array:
    """Unlike a slice of all but the first element, this suits an axis that may be empty."""
    numbers = iota(shape=(shape_of(x)[axis],))
    flags = equal(numbers, filled(type_of(numbers), 0))
    column = reshaped(flags, replaced((1,) * len(shape_of(x)), axis, shape_of(x)[axis]))
    return primitive_of(Op.by_name["broadcast"])(column, shape=shape_of(x))


def products_up_to(x: Array, axis: int) -> Array:
    """A term of -0.0 changes no product, not even one of -0.0."""
    return recurrence(x, where(is_first(x, axis), x, filled(type_of(x), -0.0)), axis=axis)


def products_before(x: Array, axis: int) -> Array:
    """The product of the elements before each one, without division."""
    seed = where(is_first(x, axis), filled(type_of(x), 1), filled(type_of(x), 0))
    return recurrence(roll(x, shift=1, axis=axis), seed, axis=axis)
