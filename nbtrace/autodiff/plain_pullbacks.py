"""Pull an ndarray back through an elementwise op with plain NumPy, while all stays finite.

Each op's partials are written out once as a Python function. Where a product is not finite, the
general rule decides which zero beats which infinity.
"""

import cmath
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.autodiff.masks import Lazy, Masked
from nbtrace.autodiff.slopes import known_number, resolved
from nbtrace.core.primitive import Array, primitive_of, shape_of
from nbtrace.core.rules import Slope
from nbtrace.core.specialised import CodeWriter
from nbtrace.ops import elementwise as ew
from nbtrace.ops.chain import either, is_finite
from nbtrace.ops.terms import Term

# Up to so many elements, a pass over an array takes less time than a few lines of Python.
SMALL = 2048

# From a cotangent, and the operands and the result, to one operand's cotangent.
Product = Callable[..., Any]


# For one operand: the product, unless the partial is 1; where the partial is flat, if it can be;
# and which of the values the partial is, if it is just that.
Formula = tuple[Product | None, Product | None, int | None]


def pulled_plainly(formulas: Sequence[Formula], values: Sequence[Array], x: Masked) -> list[Masked]:
    """`values` are the operands and the result. Empty if the general rule must decide."""
    pulled = []
    for product, flat, other in formulas:
        if product is None:
            pulled.append(x)
            continue
        value = np.asarray(product(x.value, *values))
        if value.dtype != x.value.dtype or not is_plainly_finite(value):
            return []
        mask = x.mask
        if (mask or flat) and _has_no_zeros(value):
            mask = None
        elif flat and not (other is not None and known_number(values[other])):
            own = Lazy(functools.partial(_is_not, flat, x.value.shape, values))
            mask = Lazy(ew.bitwise_and, mask, own) if mask else own
        amount = Masked(value, mask, x.hides_nan, x.reached)
        pulled.append(amount.bounded() if mask else amount)
    return pulled


def pulled_through_product(factors: Sequence[Array], position: int, x: Masked) -> Masked | None:
    """To one of two matrices or vectors. None if the general rule must decide."""
    other, cotangent = factors[1 - position], x.value
    if type(other) is not np.ndarray or other.dtype.kind != "f" or cotangent.size > SMALL:
        return None
    if other.size > SMALL or other.ndim > 2 or len(shape_of(factors[position])) > 2:
        return None
    multiply, other = (np.matmul, other.T) if other.ndim == 2 else (np.multiply.outer, other)
    value = multiply(other, cotangent) if position else multiply(cotangent, other)
    is_plain = is_plainly_finite(value) and _has_no_zeros(value)
    return Masked(value, None, x.hides_nan, x.reached) if is_plain else None


def is_plainly_finite(x: np.ndarray) -> bool:
    """As `is_finite`, whose sum takes longer to start. A large product would wake the BLAS."""
    if not x.ndim:
        return cmath.isfinite(x)
    return cmath.isfinite(np.vdot(x, x)) if x.size <= SMALL else is_finite(x)


def _has_no_zeros(x: np.ndarray) -> bool:
    """Then it needs no mask. For a large array, that is cheaper to put off than to find out."""
    return bool(x) if not x.ndim else x.size <= SMALL and np.count_nonzero(x) == x.size


def _is_not(condition: Product, shape: tuple[int, ...], values: Sequence[Array]) -> np.ndarray:
    return np.broadcast_to(~condition(None, *values), shape)


def plain_formulas(
    rule: Callable[..., Any], count: int, positions: tuple[int, ...]
) -> list[Formula]:
    """One for each position, or none if the rule cannot be written out."""
    partials, found = rule(*(Term(None, (), number) for number in range(count))), list[Any]()
    for partial in (partials[at] for at in positions):
        if isinstance(partial, int):
            if not partial:
                return []
            found.append((None if partial > 0 else lambda x, *_: -x, None, None))
            continue
        slope: Any = (
            resolved(partial, len(positions)) if isinstance(partial, Slope) else Slope(partial)
        )
        other, product, flat = slope.value.value, Term(None, (), -1), None
        while slope:
            product = product * slope.value
            flat = either(
                flat, ew.equal(slope.value, 0) if slope.flat is True else slope.flat or None
            )
            slope, other = slope.inner, None if slope.inner else other
        try:
            found.append((_written(product, count), flat and _written(flat, count), other))
        except _HasAttributes:
            return []
    return found


class _HasAttributes(Exception):
    """A formula casts, and so needs to know its dtype."""


def _written(formula: Term, count: int) -> Product:
    """The leaves of the formula are numbered. The cotangent is -1."""
    names = [*(f"value{number}" for number in range(count)), "cotangent"]
    code, known = CodeWriter(names[-1], *names[:-1]), dict[int, str]()

    def name_of(x: Any) -> str:
        if not isinstance(x, Term):
            return code.constant(x)
        if x.op is None:
            return names[x.value]
        if x.op is ew.cast:
            raise _HasAttributes
        if id(x) not in known:
            call = code.call(primitive_of(x.op).evaluate, *map(name_of, x.operands))
            known[id(x)] = code.variable(call)
        return known[id(x)]

    code.add(f"return {name_of(formula)}")
    return code.function()
