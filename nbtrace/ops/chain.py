"""The products of the chain rule, in which a zero may beat a NaN or an infinity.

A tangent or a cotangent that is zero times a partial that is infinite is 0 for some programs and
unknown for others, and so is the reverse. `Slope` has the kinds of partial that settle it. These
ops are differentiated as plain products, and `passes/zero_guards.py` expands them.
"""

import cmath
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbtrace.core.primitive import (
    EVALUATE,
    Array,
    Primitive,
    Sample,
    interpreting,
    type_of,
)
from nbtrace.core.rules import Batching, Linear, Partials, Slope
from nbtrace.ops import elementwise as ew
from nbtrace.ops.sampling import Generator, draw
from nbtrace.ops.sources import filled
from nbtrace.ops.terms import Term, compute, term

# The name of the operand that is false where the first one is zero for good.
MASK = "mask"

Condition = Term | None  # None holds nowhere


def either(*conditions: Condition) -> Condition:
    present = [condition for condition in conditions if condition]
    return functools.reduce(ew.bitwise_or, present) if present else None


def _named(partial: Term, conditions: Sequence[Term], kinds: Sequence[str]) -> dict[str, Any]:
    """The kinds that have no operand come last, and hold wherever the partial is zero."""
    return dict.fromkeys(kinds, ew.equal(partial, 0)) | dict(zip(kinds, conditions, strict=False))


def guarded_product(
    linear: Array,
    partial: Array,
    *conditions: Array,
    kinds: Sequence[str],
    forwards: bool,
    beats_nan: bool,
    has_zeros: bool = True,
    has_infinities: bool = True,
) -> Array:
    """`chain` in plain ops. What `linear` is known not to have needs no guard."""
    x, p = term(linear), term(partial)
    given = _named(p, [*map(term, conditions)], kinds).get
    singular = either(given("pole"), given("steep"), None if forwards else given("root"))
    unbeaten = either(singular, None if beats_nan else ew.isnan(p))
    by_zero = ew.equal(x, 0) & ew.invert(unbeaten) if unbeaten else ew.equal(x, 0)
    mask, level = given(MASK), given("level")
    by_mask = singular & ew.invert(mask) if singular and mask else None
    by_level = level & ew.isinf(x) if forwards and level else None
    even = None if forwards else given("even")  # it may hold where a square has underflowed
    by_partial = either(given("flat"), even and even & ew.invert(ew.isfinite(x)))
    if forwards and (pole := given("pole")):  # or else a `level` would hide it later
        p = ew.where(pole, np.nan, p)
    is_zero = either(
        by_zero if has_zeros else None, by_mask, by_level, by_partial if has_infinities else None
    )
    return compute(ew.where(is_zero, 0, x * p) if is_zero else x * p, type_of(linear))


def is_finite(x: np.ndarray) -> bool:
    """It may also say no where a sum overflows."""
    return cmath.isfinite(np.add.reduce(x, None))


def is_nonzero(x: Array) -> Array:
    return ew.not_equal(x, filled(type_of(x), 0))


def _chain(linear: np.ndarray, partial: np.ndarray, *conditions: np.ndarray, **attrs: Any) -> Any:
    with np.errstate(all="ignore"), interpreting(EVALUATE):
        if is_finite(product := linear * partial):
            return product
        return guarded_product(linear, partial, *conditions, **attrs)


def _chain_partials(
    linear: Term, partial: Term, *rest: Term, kinds: Sequence[str], forwards: bool, beats_nan: bool
) -> tuple[Any, ...]:
    conditions = rest[:-1]
    given: dict[str, Any] = dict.fromkeys(kinds, True) | dict(zip(kinds, conditions, strict=False))
    given.pop(MASK, None)
    # An infinite slope that was beaten at a kink leaves no second derivative.
    other = ew.where(ew.isinf(linear), np.nan, linear) if "even" in kinds else linear
    # Where a zero has beaten an ordinary partial, the result stays the same all around.
    singular = either(*map(given.get, ("root", "steep", "pole")))
    is_beaten = ew.equal(linear, 0) & ew.invert(either(ew.isfinite(partial), singular))
    if given.get("level") is not True:
        given["level"] = either(is_beaten, given.get("level"))
    return (
        Slope(ew.where(is_beaten, 0, partial), **given, is_transposed=not forwards),
        Slope(other, flat=True, nested=True),
        *[0] * len(conditions),
    )


def _chain_samples(rng: Generator) -> Iterator[Sample]:
    for forwards in (False, True):
        operands = [draw(rng, 21), draw(rng, 21), np.zeros(21, bool), np.ones(21, bool)]
        yield operands, {"kinds": ("root", MASK, "flat"), "forwards": forwards, "beats_nan": True}


# A tangent (`forwards`) or a cotangent, times a partial. The `kinds` name the further operands,
# which say where the partial is of each kind. Only if it `beats_nan` does zero times NaN give 0.
chain: Primitive = Primitive(
    "chain",
    infer=lambda linear, *_, **attrs: linear,
    evaluate=_chain,
    derivative=Partials(_chain_partials),
    batching=Batching(lambda *operands, **attrs: chain(*operands, **attrs)),
    samples=_chain_samples,
)


# A tangent or a cotangent from outside the program. It may hold zeros that drop entries.
seed: Primitive = Primitive(
    "seed",
    infer=lambda x, *, is_finite: x,
    evaluate=lambda x, *, is_finite: x,
    derivative=Linear(lambda cotangent, _, x, *, is_finite: cotangent),
    batching=Batching(lambda x, **attrs: seed(x, **attrs)),
    samples=lambda rng: [([draw(rng, 21)], {"is_finite": True})],
    portable=True,
)
