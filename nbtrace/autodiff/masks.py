"""Tangents and cotangents, with what is known of their zeros.

An entry may be zero for good, because the result does not depend on it, or at this point alone, as
the slope of `y ** 2` is at 0. Only the first kind may beat an infinite slope further on: else
`np.sin(np.sqrt(v)) ** 2` would have the slope 0 at 0, and not 1. A mask tells the two apart. Few
ops ask for it, so it is computed only when one does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core.errors import attributed_to, user_location
from nbtrace.core.primitive import Array, bind, is_staging, type_of
from nbtrace.ir.types import BOOL, Type
from nbtrace.ops.chain import is_finite, is_nonzero, seed
from nbtrace.ops.elementwise import add
from nbtrace.ops.sources import filled

# Eagerly, a mask that is still to be computed keeps the arrays of at most so many ops alive.
LONGEST_DELAY = 16


class Lazy:
    """`function` of the values of other lazy ones, computed when it is first needed."""

    __slots__ = ("_function", "_location", "_operands", "_value", "depth")

    def __init__(self, function: Callable[..., Any], *operands: Lazy) -> None:
        self._function: Callable[..., Any] | None = function
        self._operands, self._value = operands, None
        self._location = user_location() if is_staging() else None
        self.depth = 1
        for operand in operands:
            self.depth = max(self.depth, operand.depth + 1)

    def __call__(self) -> Any:
        stack = [self]  # a chain may be longer than Python's recursion allows
        while stack:
            top = stack[-1]
            if waiting := [operand for operand in top._operands if operand._function]:
                stack += waiting
            elif function := stack.pop()._function:
                with attributed_to(top._location):
                    top._value = function(*(operand._value for operand in top._operands))
                top._function, top._operands, top.depth = None, (), 0
        return self._value


class Masked(NamedTuple):
    """A tangent or a cotangent. One that is absent is None in its place.

    Attributes:
        mask: Bools that are false where `value` is zero for good. None if they are all true.
        hides_nan: Whether entries may have been dropped, which can hold anything.
        reached: One bool, which is false if only branches that were not taken lead here. None if
            it is always true.
    """

    value: Array
    mask: Lazy | None = None
    hides_nan: bool = False
    reached: Array | None = None

    def mask_array(self) -> Array:
        return self.mask() if self.mask else filled(Type(BOOL, type_of(self.value).shape), True)

    def bounded(self) -> Masked:
        """The same, holding on to no more than `LONGEST_DELAY` allows."""
        if self.mask and self.mask.depth > LONGEST_DELAY and not is_staging():
            if type(self.value) is np.ndarray and self.value.all():
                return self._replace(mask=None)
            self.mask()
        return self


def masked(x: Masked | Array | None) -> Masked | None:
    return x if x is None or type(x) is Masked else Masked(x)


def dense(x: Masked | Array | None) -> Array | None:
    return x.value if type(x) is Masked else x


def is_finite_and_nonzero(x: Array) -> bool:
    """Whether that can be seen without running a program."""
    return type(x) is np.ndarray and is_finite(x) and bool(x.all())


def seeded(x: Array | None) -> Masked | None:
    """One that a caller gives. Its zeros say what the caller does not ask about."""
    if x is None:
        return None
    return Masked(seed(x, is_finite=True), Lazy(lambda: is_nonzero(x)), hides_nan=True)


def any_reached(terms: Iterable[Masked]) -> Array | None:
    flags = [term.reached for term in terms]
    return None if any(flag is None for flag in flags) else functools.reduce(add, flags)


def accumulate(total: Masked | None, more: Masked) -> Masked:
    """The sum of bools is their `or`. So masks add up as values do, and the same passes serve."""
    if total is None:
        return more
    return Masked(
        bind(add, (total.value, more.value), {})[0],
        total.mask and more.mask and Lazy(add, total.mask, more.mask),
        total.hides_nan and more.hides_nan,
        None if total.reached is None else any_reached([total, more]),
    )


# Across the boundary of a graph, each goes as so many arrays: its value, its mask and `reached`.
PARTS = 3


def part_types(type: Type) -> list[Type]:
    return [type, Type(BOOL, type.shape), Type(BOOL)]


def packed(terms: Iterable[Masked | None], like: Iterable[Array]) -> list[Array]:
    """One that is absent becomes zeros of the type of its partner in `like`."""
    arrays = []
    for term, partner in zip(terms, like, strict=True):
        if term is None:
            arrays += [filled(type, 0) for type in part_types(type_of(partner))]
        else:
            reached = filled(Type(BOOL), True) if term.reached is None else term.reached
            arrays += [term.value, term.mask_array(), reached]
    return arrays


def unpacked(arrays: Sequence[Array]) -> list[Masked]:
    return [
        Masked(value, Lazy(lambda mask=mask: mask), True, reached)
        for value, mask, reached in zip(*(arrays[i::PARTS] for i in range(PARTS)), strict=True)
    ]


def for_parts(flags: Iterable[bool]) -> list[bool]:
    return [flag for flag in flags for _ in range(PARTS)]
