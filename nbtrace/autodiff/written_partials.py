"""Write an elementwise op's partials out as Python functions, for an eager tape to call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.autodiff.slopes import resolved
from nbtrace.core.primitive import Array, primitive_of
from nbtrace.core.rules import Slope
from nbtrace.core.specialised import CodeWriter, as_tuple
from nbtrace.ops import elementwise as ew
from nbtrace.ops.chain import either
from nbtrace.ops.terms import Term

# From a step's values (its operands and its result) and a cotangent, to the values of some terms.
Written = Callable[[Sequence[Array], Any], tuple[Any, ...]]

_COTANGENT = Term(None, (), -1)


class Formula(NamedTuple):
    """How one operand gets its cotangent.

    Attributes:
        product: The cotangent times the partial. None if the partial is 1.
        flat: Where the partial is flat, if it can be.
        other: Which of the values the partial is, if it is just that.
    """

    product: Written | None
    flat: Written | None
    other: int | None


def written_partials(
    rule: Callable[..., Any], count: int, positions: tuple[int, ...]
) -> tuple[list[Formula], Written] | None:
    """A formula for each position, and all their products in one. Not every rule has them."""
    partials = rule(*(Term(None, (), number) for number in range(count)))
    if any(isinstance(partials[at], int) and not partials[at] for at in positions):
        return None
    terms = [_terms(partials[at], len(positions)) for at in positions]
    try:
        formulas = [
            Formula(None if x is _COTANGENT else _written([x]), flat and _written([flat]), other)
            for x, flat, other in terms
        ]
    except _HasAttributes:
        return None
    return formulas, _written([product for product, _, _ in terms])


def _terms(partial: Any, varying: int) -> tuple[Term, Any, int | None]:
    """The parts of a `Formula`, before they are written out."""
    if isinstance(partial, int):
        return _COTANGENT if partial > 0 else -_COTANGENT, None, None
    slope: Any = resolved(partial, varying) if isinstance(partial, Slope) else Slope(partial)
    other, product, flat = slope.value.value, _COTANGENT, None
    while slope:
        product = product * slope.value
        flat = either(flat, ew.equal(slope.value, 0) if slope.flat is True else slope.flat or None)
        slope, other = slope.inner, None if slope.inner else other
    return product, flat, other


class _HasAttributes(Exception):
    """A formula casts, and so needs to know its dtype."""


def _written(terms: Sequence[Term]) -> Written:
    code, known = CodeWriter("values", "cotangent"), dict[int, str]()

    def name_of(x: Any) -> str:
        if not isinstance(x, Term):
            return code.constant(x)
        if x.op is None:
            return "cotangent" if x is _COTANGENT else f"values[{x.value}]"
        if x.op is ew.cast:
            raise _HasAttributes
        if id(x) not in known:
            call = code.call(primitive_of(x.op).evaluate, *map(name_of, x.operands))
            known[id(x)] = code.variable(call)
        return known[id(x)]

    def result(x: Term) -> str:
        if x.op is not ew.multiply:
            return name_of(x)
        # A partial that chooses between constants is in double precision.
        return code.call(np.asarray, name_of(x), "cotangent.dtype")

    code.add(f"return {as_tuple([*map(result, terms)])}")
    return code.function()
