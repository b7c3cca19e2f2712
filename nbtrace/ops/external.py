"""`external`: a pure function that SciPy computes, with a derivative that is written in NumPy.

The derivative is bound only when it is needed. So it can use the function itself, as the adjoint of
a linear solve does, and derivatives of any order follow.
"""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from nbtrace.core.primitive import Array, Primitive, shape_of
from nbtrace.core.rules import Batching, Custom, Linearized
from nbtrace.ir.types import BOOL, Type
from nbtrace.ops.reductions import broadcast_to


class Routine(Protocol):
    def evaluate(self, *operands: np.ndarray) -> Sequence[Any]: ...

    def pullback(self, needed: Any, operands: Any, results: Any, cotangents: Any) -> Sequence[Any]:
        """From the results' masked cotangents to the operands'."""

    def mapped(self) -> "Routine":
        """The same for each entry along a first axis."""


def _evaluate(*operands: np.ndarray, routine: Routine, types: Any) -> list[np.ndarray]:
    try:
        with np.errstate(all="ignore"):
            results, failed = routine.evaluate(*map(np.array, operands)), False
    except ValueError:  # of which LinAlgError is one
        results, failed = [np.nan if dtype.kind in "fc" else 0 for dtype, _ in types], True
    pairs = zip(results, types, strict=True)
    own = (np.array(np.broadcast_to(x, shape), dtype, order="C") for x, (dtype, shape) in pairs)
    return [*own, np.array(failed)]


def _linearize(operands: Sequence[Array], needed: Sequence[bool], **attrs: Any) -> Linearized:
    results = external(*operands, **attrs)
    pullback = functools.partial(attrs["routine"].pullback, needed, operands, results[:-1])
    return Linearized(results, lambda cotangents: pullback(cotangents[:-1]))


def _batch(*operands: Array, routine: Routine, types: Any) -> list[Array]:
    size = shape_of(operands[0])[0]
    stacked = tuple((dtype, (size, *shape)) for dtype, shape in types)
    *results, failed = external(*operands, routine=routine.mapped(), types=stacked)
    return [*results, broadcast_to(failed, (size,))]


class _Reversal:
    """For the tests of every primitive. It is its own transpose."""

    def evaluate(self, *operands: np.ndarray) -> Sequence[Any]:
        return [operands[0][..., ::-1]]

    def pullback(self, needed: Any, operands: Any, results: Any, cotangents: Any) -> Sequence[Any]:
        value, types = (
            getattr(cotangents[0], "value", cotangents[0]),
            ((np.dtype(float), shape_of(results[0])),),
        )
        return external(value, routine=self, types=types)[:1]

    def mapped(self) -> Routine:
        return self


# `types` has the dtype and the shape of each result. A last result says whether the routine has
# failed, and the others are then NaN. Raising is left to a check, so that this op is pure.
external: Primitive = Primitive(
    "external",
    infer=lambda *operands, routine, types: [*(Type(*type) for type in types), Type(BOOL)],
    evaluate=_evaluate,
    derivative=Custom(_linearize, takes_masks=True),
    batching=Batching(_batch),
    samples=lambda rng: [
        ([rng.random((3, 4))], {"routine": _Reversal(), "types": ((np.dtype(float), (3, 4)),)})
    ],
    variadic=True,
)
