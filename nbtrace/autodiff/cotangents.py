"""How each form of derivative rule pulls a cotangent back."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

from nbtrace.autodiff.masks import Lazy, Masked
from nbtrace.autodiff.slopes import contracted, is_flat_factor, product_labels, resolved, scaled
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.core.rules import Bilinear, Derivative, Linear, Partials, Selection, Slope, Weights
from nbtrace.ir.graph import Attrs, Value
from nbtrace.ir.types import BOOL, Type
from nbtrace.ops.complex_parts import conjugated
from nbtrace.ops.elementwise import bitwise_and, where
from nbtrace.ops.reductions import spread, sum_
from nbtrace.ops.sources import filled
from nbtrace.ops.terms import Term, term

Cotangents = Sequence[Masked | None]


def pullback_of(
    derivative: Derivative,
    operands: Sequence[Array],
    result: Array,
    attrs: Attrs,
    positions: tuple[int, ...],
    is_transposing: bool = False,
) -> Callable[[Cotangents], Cotangents]:
    """To the operands at `positions`. Unless it `is_transposing`, the others are constants.

    It holds only the values that the rule will read. The others' types stand in for them.
    """
    values, varying = [*operands, result], () if is_transposing else positions
    match derivative:
        case Partials(rule):
            arguments = rule, len(operands), positions, len(varying)
            read: Container[int] = read_by_partials(*arguments, **attrs)
        case Bilinear():
            read = [1 - position for position in positions]
        case Linear() | Selection():
            read = [i for i, operand in enumerate(operands) if not type_of(operand).is_inexact]
        case _:
            read = range(len(values))
    *operands, result = [x if i in read else Value(type_of(x)) for i, x in enumerate(values)]

    def pullback(cotangents: Any) -> Cotangents:
        return pull_back(derivative, operands, result, attrs, cotangents[0], positions, varying)

    return pullback


@functools.cache
def read_by_partials(
    rule: Callable[..., Any], arity: int, positions: tuple[int, ...], varying: int, **attrs: Any
) -> set[int]:
    partials = rule(*(Term(None, (), number) for number in range(arity + 1)), **attrs)
    read, stack = set(), [partials[position] for position in positions]
    while stack:
        if isinstance(formula := stack.pop(), Slope):
            stack += resolved(formula, varying)
        elif isinstance(formula, Term):
            stack += formula.operands
            read |= set() if formula.op else {formula.value}
    return read


def pull_back(
    derivative: Derivative,
    operands: Sequence[Array],
    result: Array,
    attrs: Attrs,
    x: Masked,
    positions: Sequence[int],
    varying: Sequence[int],
) -> Cotangents:
    match derivative:
        case Partials(rule):
            partials = rule(*map(term, operands), term(result), **attrs)
            return [
                scaled(x, partials[at], forwards=False, varying=len(varying)) for at in positions
            ]
        case Linear():
            return [_transposed(x, derivative, at, operands, attrs) for at in positions]
        case Selection(rule, is_branch):
            return [_selected(x, rule(at, *operands), is_branch) for at in positions]
        case Weights(rule):
            (operand,), axes = operands, attrs["axes"]
            repeat = functools.partial(spread, axes=axes, shape=shape_of(operand))
            repeated = x._replace(value=repeat(x.value), mask=x.mask and Lazy(repeat, x.mask))
            return [scaled(repeated, rule(operand, result, axes), forwards=False)]
        case Bilinear():
            left, right, own = product_labels(operands, attrs)
            labels = (own, right, left), (left, own, right)
            factors = [conjugated(y) if 1 - i in positions else y for i, y in enumerate(operands)]
            return [
                contracted(x, factors, at, labels[at], is_flat_factor(1 - at, varying, attrs))
                for at in positions
            ]
    raise AssertionError("a custom derivative brings its own pullback")


def _selected(x: Masked, taken: Array, is_branch: bool) -> Masked:
    mask, reached = Lazy(lambda: taken), x.reached
    if is_branch:
        is_taken = sum_(taken, axes=tuple(range(len(shape_of(taken)))))
        reached = is_taken if reached is None else bitwise_and(reached, is_taken)
    value = where(taken, x.value, filled(type_of(x.value), 0))
    return Masked(value, Lazy(bitwise_and, x.mask, mask) if x.mask else mask, True, reached)


def _transposed(
    x: Masked, rule: Linear, position: int, operands: Sequence[Array], attrs: Attrs
) -> Masked:
    """On bools, the same transpose says which entries the cotangent reaches."""
    value = rule.transpose(x.value, position, *operands, **attrs)
    drops = position == 0 and rule.drops
    if not (x.mask or drops):
        return Masked(value, None, x.hides_nan, x.reached)
    shape = shape_of(x.value)

    def pull(mask: Array) -> Array:
        like = (Value(Type(BOOL, shape_of(y))) if type_of(y).is_inexact else y for y in operands)
        return rule.transpose(mask, position, *like, **attrs)

    mask = Lazy(pull, x.mask or Lazy(lambda: filled(Type(BOOL, shape), True)))
    return Masked(value, mask, x.hides_nan or drops, x.reached).bounded()
