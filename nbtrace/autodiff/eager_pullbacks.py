"""Pullbacks of steps on real ndarrays, which use plain NumPy while all stays finite.

Where a product is not finite, the general rule decides which zero beats which infinity.
"""

import cmath
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtrace.autodiff.cotangents import Cotangents, pull_back, pullback_of, read_by_partials
from nbtrace.autodiff.masks import Lazy, Masked
from nbtrace.autodiff.slopes import known_number
from nbtrace.autodiff.written_partials import Formula, Written, written_partials
from nbtrace.core.nans import nan_origins
from nbtrace.core.primitive import EVALUATE, Array, current_interpreter, shape_of, type_of
from nbtrace.core.rules import Bilinear, Linear, Partials
from nbtrace.ir.graph import Attrs, Value
from nbtrace.ir.types import Type
from nbtrace.ops.chain import is_finite
from nbtrace.ops.elementwise import bitwise_and

# Up to so many elements, a pass over an array takes less time than a few lines of Python.
SMALL = 2048

# An op's rule, its operands and attributes, and the positions of the operands that vary.
_Step = tuple[Any, Sequence[Array], Attrs, Sequence[int]]


@dataclass(slots=True)
class EagerPullback:
    """Both forms take what it has `kept` first.

    The `unguarded` one takes a bare cotangent and gives bare ones, which may be NaN in place of 0.
    """

    guarded: Callable[[Any, Masked], Cotangents]
    unguarded: Callable[[Any, Array], Sequence[Array]]
    kept: Any

    def __call__(self, cotangents: Any) -> Cotangents:
        return self.guarded(self.kept, cotangents[0])


def eager_pullback(
    derivative: Any, values: list[Any], attrs: Attrs, positions: tuple[int, ...]
) -> Callable[[Cotangents], Cotangents]:
    """As `pullback_of`. It takes over `values`, which are the operands and the result."""
    kind = type(derivative)
    if (
        kind is Partials
        and not attrs
        and (own := _of_partials(derivative.rule, positions, len(values)))
    ):
        unread, guarded, unguarded = own
        for position in unread:
            values[position] = None
        return EagerPullback(guarded, unguarded, values)
    result = values.pop()
    if kind is Linear:
        step = derivative, [*map(_for_its_type, values)], attrs, positions
        return EagerPullback(_generally, _transposes, step)
    if kind is Bilinear and _is_plain_product(values, attrs):
        factors = [x if 1 - i in positions else _for_its_type(x) for i, x in enumerate(values)]
        return EagerPullback(_checked_products, _products, (derivative, factors, attrs, positions))
    return pullback_of(derivative, values, result, attrs, positions)


def _for_its_type(x: np.ndarray) -> Array:
    """What stands in for a float array whose elements nobody reads. Indices stay as they are."""
    return _of_type(x.dtype, x.shape) if x.dtype.kind in "fc" else x


_of_type = functools.lru_cache(256)(lambda dtype, shape: Value(Type(dtype, shape)))


def _generally(step: _Step, x: Masked) -> Cotangents:
    rule, operands, attrs, positions = step
    return pull_back(rule, operands, None, attrs, x, positions, positions)


def _transposes(step: _Step, x: Array) -> list[Array]:
    rule, operands, attrs, positions = step
    return [rule.transpose(np.asarray(x), at, *operands, **attrs) for at in positions]


# Elementwise ops


@functools.cache
def _of_partials(rule: Callable[..., Any], positions: tuple[int, ...], count: int) -> Any:
    """Which of `count` values go unread, and both pullbacks. None if the rule has no formulas."""
    if not (written := written_partials(rule, count, positions)):
        return None
    formulas, products = written

    def guarded(values: list[Any], x: Masked) -> Cotangents:
        if _is_eager(x) and (pulled := _by_formulas(formulas, values, x)):
            return pulled
        *operands, result = (Value(type_of(x.value)) if y is None else y for y in values)
        return pull_back(Partials(rule), operands, result, {}, x, positions, positions)

    read = read_by_partials(rule, count - 1, positions, len(positions))
    return [*{*range(count)} - read], guarded, products


def _by_formulas(formulas: Sequence[Formula], values: Sequence[Array], x: Masked) -> list[Masked]:
    """Empty if the general rule must decide."""
    pulled = []
    for product, flat, other in formulas:
        if product is None:
            pulled.append(x)
            continue
        (value,) = product(values, x.value)
        if not is_plainly_finite(value := np.asarray(value)):
            return []
        mask = x.mask
        if (mask or flat) and _has_no_zeros(value):
            mask = None
        elif flat and not (other is not None and known_number(values[other])):
            own = Lazy(functools.partial(_is_not, flat, x.value.shape, values))
            mask = Lazy(bitwise_and, mask, own) if mask else own
        amount = Masked(value, mask, x.hides_nan, x.reached)
        pulled.append(amount.bounded() if mask else amount)
    return pulled


def _is_not(condition: Written, shape: tuple[int, ...], values: Sequence[Array]) -> np.ndarray:
    return np.broadcast_to(~condition(values, None)[0], shape)


# Products of matrices and vectors


def _is_plain_product(factors: Sequence[np.ndarray], attrs: Attrs) -> bool:
    return (attrs["batch"], attrs["depth"]) == (0, 1) and max(x.ndim for x in factors) <= 2


def _products(step: _Step, x: Array) -> list[Array]:
    _, factors, _, positions = step
    pulled = []
    for position in positions:
        other = factors[1 - position]
        multiply, other = (np.matmul, other.T) if other.ndim == 2 else (np.multiply.outer, other)
        pulled.append(multiply(other, x) if position else multiply(x, other))
    return pulled


def _checked_products(step: _Step, x: Masked) -> Cotangents:
    if _is_eager(x) and all(math.prod(shape_of(y)) <= SMALL for y in step[1]):
        pulled = _products(step, x.value)
        if all(is_plainly_finite(y) and _has_no_zeros(y) for y in pulled):
            return [Masked(y, None, x.hides_nan, x.reached) for y in pulled]
    return _generally(step, x)


def _is_eager(x: Masked) -> bool:
    is_plain = type(x.value) is np.ndarray and current_interpreter() is EVALUATE
    return is_plain and not nan_origins.get()


def is_plainly_finite(x: np.ndarray) -> bool:
    """As `is_finite`, whose sum takes longer to start. A large product would wake the BLAS."""
    if not x.ndim:
        return cmath.isfinite(x)
    return cmath.isfinite(np.vdot(x, x)) if x.size <= SMALL else is_finite(x)


def _has_no_zeros(x: np.ndarray) -> bool:
    """Then it needs no mask. For a large array, that is cheaper to put off than to find out."""
    return bool(x) if not x.ndim else x.size <= SMALL and np.count_nonzero(x) == x.size
