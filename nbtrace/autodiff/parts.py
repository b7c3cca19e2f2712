"""On an eager tape, read and write a small part of a large array without touching the rest.

Values never change, so a write would copy its array, and the cotangent of a read would be a whole
array of zeros. Here a write takes over the memory of the value that it replaces, and the sweep
keeps one cotangent for the array, which it changes in place.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbtrace.autodiff.idioms.steps import Step
from nbtrace.autodiff.masks import Lazy, Masked
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.ir.types import BOOL, Type
from nbtrace.ops.indexing import gather, scatter, scatter_add
from nbtrace.ops.slicing import slice_, update

# Copying fewer elements takes less time than the Python that would avoid it.
LEAST_ELEMENTS = 4096

# A part is small if the whole is at least this many times as large.
LEAST_RATIO = 8

_WRITES = (update, scatter, scatter_add)
ON_PARTS = frozenset({*_WRITES, slice_, gather})


class Part(NamedTuple):
    """`view` gives the part of any array of the shape of `whole`."""

    whole: Type
    view: Callable[[np.ndarray], np.ndarray]
    is_written: bool
    is_added_to: bool


def part_of(step: Step, primals: list[Array]) -> Part | None:
    """The small part of its first operand that a step reads or writes, if it does."""
    primitive, _, attrs = step
    is_written = primitive in _WRITES
    if primitive not in ON_PARTS:
        return None
    if not all(type(x) is np.ndarray for x in primals) or primals[0].size < LEAST_ELEMENTS:
        return None
    if primitive is slice_ or primitive is update:
        place = {**attrs, "shape": shape_of(primals[1])} if is_written else attrs
        view: Any = functools.partial(slice_.evaluate, **place)
    elif (indices := primals[1 + is_written :])[0].ndim == 0:
        view = operator.itemgetter((*map(int, indices), ...))
    else:
        return None
    if view(primals[0]).size * LEAST_RATIO > primals[0].size:
        return None
    return Part(type_of(primals[0]), view, is_written, primitive is scatter_add)


class Total:
    """A cotangent and its mask, in memory that belongs to the sweep."""

    def __init__(self, start: Masked | None, type: Type) -> None:
        shape: Any = type.shape
        self._value = np.array(start.value) if start else np.zeros(shape, type.dtype)
        self._mask = np.array(start.mask_array()) if start else np.zeros(shape, BOOL)

    def add(self, part: Part, amount: Masked) -> None:
        part.view(self._value)[...] += amount.value
        part.view(self._mask)[...] |= amount.mask_array()

    def take(self, part: Part) -> Masked:
        """The cotangent of what was written to a part. What that has replaced gets none."""
        value, mask = part.view(self._value), part.view(self._mask)
        taken = _with_mask(value.copy(), mask.copy())
        if not part.is_added_to:
            value[...], mask[...] = 0, False
        return taken

    def finished(self) -> Masked:
        return _with_mask(self._value, self._mask)


def _with_mask(value: np.ndarray, mask: np.ndarray) -> Masked:
    return Masked(value, None if mask.all() else Lazy(lambda: mask), hides_nan=True)
