"""The parts of complex numbers, and arithmetic on those parts.

A cotangent of `z = x + iy` is `dL/dx + i dL/dy`. So these ops, which are linear over the reals,
have plain transposes, and reverse mode multiplies by the conjugate of a holomorphic slope.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, type_of
from nbtrace.core.rules import Linear
from nbtrace.ir.loops import require
from nbtrace.ir.types import BOOL, Type, complex_dtype, real_dtype
from nbtrace.ops import elementwise as ew
from nbtrace.ops.sampling import draw, dtypes_of
from nbtrace.ops.sources import filled
from nbtrace.ops.terms import Term


@dataclass(eq=False, repr=False)
class ComplexOp(ew.Elementwise):
    """An op that no back end knows. `passes/split_complex.py` puts `on_parts` in its place.

    Attributes:
        on_parts: From a `Pair` for each complex operand and a term for each other, to the result.
    """

    on_parts: Any = None
    is_lowered = False


class Vanishing(Term):
    """A value that is known to be zero, of either sign, or else NaN."""

    __slots__ = ()


@dataclass(frozen=True)
class Pair:
    """A complex number as two real terms. Each operator rounds and signs its zeros as NumPy's."""

    x: Term
    y: Term

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.x + other.x, self.y + other.y)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.x - other.x, self.y - other.y)

    def __neg__(self) -> Pair:
        return Pair(-self.x, -self.y)

    def __mul__(self, other: Pair) -> Pair:
        return Pair(self.x * other.x - self.y * other.y, self.x * other.y + self.y * other.x)

    def __truediv__(self, other: Pair) -> Pair:
        """By Smith's method, which squares nothing and so does not overflow early."""

        def by_size(if_real: Term, if_imaginary: Term) -> Term:
            if type(other.y) is Vanishing:
                return if_real
            return ew.where(ew.absolute(other.x) < ew.absolute(other.y), if_imaginary, if_real)

        large, small = by_size(other.x, other.y), by_size(other.y, other.x)
        ratio = small / ew.where(ew.equal(large, 0), 1, large)
        scale = 1 / (large + small * ratio + 0.0)
        first, second = by_size(self.x, self.y), by_size(self.y, self.x)
        cross = by_size(self.y - self.x * ratio, self.y * ratio - self.x)
        return Pair((first + second * ratio) * scale, cross * scale)

    def each(self, function: Callable[[Term], Term]) -> Pair:
        return Pair(function(self.x), function(self.y))

    def swapped(self) -> Pair:
        """Mirrored in the diagonal, which makes a circular function of a hyperbolic one."""
        return Pair(self.y, self.x)

    def conjugate(self) -> Pair:
        return Pair(self.x, -self.y)


def choice(condition: Term, if_true: Pair, if_false: Pair) -> Pair:
    sides = (if_true.x, if_false.x), (if_true.y, if_false.y)
    return Pair(*(ew.where(condition, *side) for side in sides))


def _linear(
    name: str,
    evaluate: Callable[..., Any],
    kinds: str,
    result: Callable[[Any], Any],
    transpose: Callable[[Array, int], Array],
    on_parts: Callable[..., Any],
) -> ComplexOp:
    """It takes one complex array, or else two real ones. A mask passes through it as it is."""
    arity = 1 if kinds == "c" else 2

    def infer(*operands: Type) -> Type:
        require(len(operands) == arity and len(set(operands)) == 1, "the operands' types differ")
        require(operands[0].dtype.kind in kinds, "it does not take this kind of dtype")
        return Type(result(operands[0].dtype), operands[0].shape)

    def pull(cotangent: Array, position: int, *operands: Array) -> Array:
        return cotangent if type_of(cotangent).dtype == BOOL else transpose(cotangent, position)

    def samples(rng: Any) -> list[Any]:
        return [([draw(rng, 21, dtype=d) for _ in range(arity)], {}) for d in dtypes_of(kinds)]

    return ComplexOp(name, infer, evaluate, samples, Linear(pull), on_parts=on_parts)


def _joined(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`x + 1j * y` would lose the sign of a zero, and make NaN of an infinity."""
    z = np.empty(np.shape(x), complex_dtype(x.dtype))
    z.real, z.imag = x, y
    return z


def _zeros(x: Array) -> Array:
    return filled(type_of(x), 0)


complex_: ComplexOp = _linear(
    "complex", _joined, "f", complex_dtype, lambda dz, at: (real, imag)[at](dz), Pair
)
real: ComplexOp = _linear(
    "real", lambda z: z.real, "c", real_dtype, lambda dx, _: complex_(dx, _zeros(dx)), lambda z: z.x
)
imag: ComplexOp = _linear(
    "imag", lambda z: z.imag, "c", real_dtype, lambda dy, _: complex_(_zeros(dy), dy), lambda z: z.y
)
conjugate: ComplexOp = _linear(
    "conjugate", lambda z: z.conj(), "c", np.dtype, lambda dz, _: conjugate(dz), Pair.conjugate
)


def conjugated(x: Array) -> Array:
    """A real array is its own conjugate."""
    return conjugate(x) if type_of(x).is_complex else x


def modulus(x: Array) -> Array:
    return ew.hypot(real(x), imag(x)) if type_of(x).is_complex else ew.absolute(x)
