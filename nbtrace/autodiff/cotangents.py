"""How each form of derivative rule pulls a cotangent back."""

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtrace.autodiff.masks import Lazy, Masked
from nbtrace.autodiff.plain_pullbacks import plain_formulas, pulled_plainly, pulled_through_product
from nbtrace.autodiff.slopes import contracted, is_flat_factor, product_labels, resolved, scaled
from nbtrace.core.nans import nan_origins
from nbtrace.core.primitive import EVALUATE, Array, current_interpreter, shape_of, type_of
from nbtrace.core.rules import Bilinear, Derivative, Linear, Partials, Selection, Slope, Weights
from nbtrace.ir.graph import Attrs, Value
from nbtrace.ir.types import BOOL, Type
from nbtrace.ops.complex_parts import conjugated
from nbtrace.ops.elementwise import bitwise_and, where
from nbtrace.ops.reductions import spread, sum_
from nbtrace.ops.sources import filled
from nbtrace.ops.terms import Term, term

Cotangents = Sequence[Masked | None]


@dataclass(slots=True)
class EagerPullback:
    """A pullback of real ndarrays. Both forms take what it has `kept` first.

    The `unguarded` one takes a bare cotangent and gives bare ones, which may be NaN in place of 0.
    """

    guarded: Callable[[Any, Cotangents], Cotangents]
    unguarded: Callable[[Any, Array], Sequence[Array]]
    kept: Any

    def __call__(self, cotangents: Cotangents) -> Cotangents:
        return self.guarded(self.kept, cotangents)


def pullback_of(
    derivative: Derivative,
    operands: Sequence[Array],
    result: Array,
    attrs: Attrs,
    positions: tuple[int, ...],
    is_transposing: bool,
) -> Callable[[Cotangents], Cotangents]:
    """To the operands at `positions`. Unless it `is_transposing`, the others are constants.

    It holds only the values that the rule will read. The others' types stand in for them.
    """
    values = [*operands, result]
    is_eager = type(result) is np.ndarray and result.dtype.kind == "f" and not is_transposing
    if is_eager and type(derivative) is Partials and not attrs:
        unread, guarded, unguarded = _eager_rule(derivative.rule, len(values), positions)
        for position in unread:
            values[position] = None
        if unguarded:
            return EagerPullback(guarded, unguarded, values)
        return functools.partial(guarded, values)
    varying = () if is_transposing else positions
    if type(derivative) is Linear:
        kept = derivative, [*map(_for_its_type, operands)], attrs, positions
        if is_eager:
            return EagerPullback(_pull_linear, _transposes, kept)
        return functools.partial(_pull_linear, kept)
    match derivative:
        case Partials(rule):
            arguments = rule, len(operands), positions, len(varying)
            read: Container[int] = _read_by_partials(*arguments, **attrs)
        case Bilinear():
            read = [1 - position for position in positions]
        case Selection():
            read = [i for i, operand in enumerate(operands) if not type_of(operand).is_inexact]
        case _:
            read = range(len(values))
    *operands, result = [x if i in read else Value(type_of(x)) for i, x in enumerate(values)]

    def pullback(cotangents: Any) -> Cotangents:
        return _pull_back(derivative, operands, result, attrs, cotangents[0], positions, varying)

    return pullback


# A linear op's rule, its operands and attributes, and the positions of the operands that vary.
_LinearStep = tuple[Linear, Sequence[Array], Attrs, Sequence[int]]


def _pull_linear(step: _LinearStep, arriving: Any) -> Cotangents:
    rule, operands, attrs, positions = step
    return [_transposed(arriving[0], rule, at, operands, attrs) for at in positions]


def _transposes(step: _LinearStep, x: Array) -> list[Array]:
    rule, operands, attrs, positions = step
    return [rule.transpose(np.asarray(x), at, *operands, **attrs) for at in positions]


def _for_its_type(x: Array) -> Array:
    """What stands in for a float array whose elements nobody reads. Indices stay as they are."""
    if type(x) is np.ndarray:
        return _of_type(x.dtype, x.shape) if x.dtype.kind in "fc" else x
    return Value(x.type) if x.type.is_inexact else x


_of_type = functools.lru_cache(256)(lambda dtype, shape: Value(Type(dtype, shape)))


@functools.cache
def _eager_rule(
    rule: Callable[..., Any], count: int, positions: tuple[int, ...]
) -> tuple[set[int], Callable[..., Cotangents], Callable[..., Sequence[Array]] | None]:
    """For real ndarrays: which of the operands and the result go unread, and the pullbacks."""
    formulas = plain_formulas(rule, count, positions)

    def pull(values: list[Any], cotangents: Any) -> Cotangents:
        (x,) = cotangents
        if _is_eager(x) and (pulled := pulled_plainly(formulas, values, x)):
            return pulled
        *operands, result = (Value(type_of(x.value)) if y is None else y for y in values)
        return _pull_back(Partials(rule), operands, result, {}, x, positions, positions)

    products = [product for product, _, _ in formulas]

    def unguarded(values: list[Any], x: Array) -> list[Array]:
        # A choice between constants is made in double precision.
        return [np.asarray(f(x, *values), x.dtype) if f else x for f in products]

    read = _read_by_partials(rule, count - 1, positions, len(positions))
    return {*range(count)} - read, pull, unguarded if formulas else None


def _is_eager(x: Masked) -> bool:
    is_plain = type(x.value) is np.ndarray and current_interpreter() is EVALUATE
    return is_plain and not nan_origins.get()


@functools.cache
def _read_by_partials(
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


def _pull_back(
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
        case Selection(rule, is_branch):
            return [_selected(x, rule(at, *operands), is_branch) for at in positions]
        case Weights(rule):
            (operand,), axes = operands, attrs["axes"]
            repeat = functools.partial(spread, axes=axes, shape=shape_of(operand))
            repeated = x._replace(value=repeat(x.value), mask=x.mask and Lazy(repeat, x.mask))
            return [scaled(repeated, rule(operand, result, axes), forwards=False)]
        case Bilinear():
            if _is_eager(x) and (attrs["batch"], attrs["depth"]) == (0, 1):
                pulled = [pulled_through_product(operands, at, x) for at in positions]
                if all(pulled):
                    return pulled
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
