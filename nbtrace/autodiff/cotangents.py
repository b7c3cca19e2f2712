"""Cotangents, and how each form of derivative rule pulls one back.

A cotangent is absent (None), dense (an array) or masked. `where` starts a mask, and elementwise
rules pass it on, so a NaN partial in the branch that was not taken is dropped, not multiplied by 0.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.core.rules import Derivative, Linear, Partials, Pullback, Selection, Weights
from nbtrace.ir.graph import Attrs, Value
from nbtrace.ops.elementwise import add, bitwise_and, bitwise_or, multiply, negative, where
from nbtrace.ops.reductions import spread
from nbtrace.ops.sources import filled
from nbtrace.ops.terms import Term, compute, term


class Masked(NamedTuple):
    """Zero where `mask` is false. `value` may hold anything there, unless it is `clean`."""

    value: Array
    mask: Array
    clean: bool = False


Cotangent = Any  # None, an array, or Masked


def dense(cotangent: Cotangent) -> Array:
    if not isinstance(cotangent, Masked):
        return cotangent
    value, mask, clean = cotangent
    return value if clean else where(mask, value, filled(type_of(value), 0))


def accumulate(total: Cotangent, more: Cotangent) -> Cotangent:
    if total is None:
        return more
    if not (isinstance(total, Masked) and isinstance(more, Masked)):
        return add(dense(total), dense(more))
    if total.mask is more.mask:
        return Masked(add(total.value, more.value), total.mask, total.clean and more.clean)
    return Masked(add(dense(total), dense(more)), bitwise_or(total.mask, more.mask), clean=True)


def pullback_of(
    derivative: Derivative,
    operands: Sequence[Array],
    result: Array,
    attrs: Attrs,
    positions: tuple[int, ...],
) -> Pullback:
    """It holds only the values that the rule will read. The others' types stand in for them."""
    values = [*operands, result]
    match derivative:
        case Partials(rule):
            read: Container[int] = _read_by_partials(rule, len(operands), positions)
        case Linear(bilinear=True):
            read = [1 - position for position in positions]
        case Linear() | Selection():
            read = [i for i, operand in enumerate(operands) if not type_of(operand).is_float]
        case _:
            read = range(len(values))
    *operands, result = (x if i in read else Value(type_of(x)) for i, x in enumerate(values))
    return lambda cotangents: _pull_back(
        derivative, operands, result, attrs, cotangents[0], positions
    )


@functools.cache
def _read_by_partials(rule: Callable[..., Any], arity: int, positions: tuple[int, ...]) -> set[int]:
    partials = rule(*(Term(None, (), number) for number in range(arity + 1)))
    read, stack = set(), [partials[position] for position in positions]
    while stack:
        if isinstance(formula := stack.pop(), Term):
            stack += formula.operands
            read |= set() if formula.op else {formula.value}
    return read


def _pull_back(
    derivative: Derivative,
    operands: Sequence[Array],
    result: Array,
    attrs: Attrs,
    cotangent: Cotangent,
    positions: Sequence[int],
) -> list[Cotangent]:
    """The cotangents of the operands at `positions`."""
    mask = cotangent.mask if isinstance(cotangent, Masked) else None
    value = cotangent if mask is None else cotangent.value
    match derivative:
        case Partials(rule):
            partials = rule(*map(term, operands), term(result))
            terms = [scaled(value, partials[position]) for position in positions]
            return [x if x is None or mask is None else Masked(x, mask) for x in terms]
        case Selection(rule):
            taken = [rule(position, *operands) for position in positions]
            return [Masked(value, t if mask is None else bitwise_and(mask, t)) for t in taken]
        case Weights(rule):
            (operand,), axes = operands, attrs["axes"]
            weights = rule(operand, result, axes)
            return [multiply(spread(dense(cotangent), axes, shape_of(operand)), weights)]
        case Linear(transpose, carry_mask):
            value = dense(cotangent)
            pulled = [transpose(value, position, *operands, **attrs) for position in positions]
            if mask is None or carry_mask is None:
                return pulled
            return [Masked(pulled[0], carry_mask(mask, *operands, **attrs), clean=True)]
    raise AssertionError("a custom derivative brings its own pullback")


def scaled(cotangent: Array, partial: Term | int) -> Array | None:
    if isinstance(partial, Term):
        return multiply(cotangent, compute(partial, type_of(cotangent)))
    assert partial in (-1, 0, 1)
    return negative(cotangent) if partial == -1 else cotangent if partial else None
