"""Admit a long list of numbers as a whole, with a few guards whatever its length."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrace.core.primitive import interpreting
from nbtrace.core.pytree import typed_key
from nbtrace.frontend.arrays import ArrayTracer
from nbtrace.frontend.entries import NUMBER_TYPES, Table, flattened, is_even, layout_of
from nbtrace.frontend.outside.mirrors import Container, Mirrors
from nbtrace.frontend.rows import Row
from nbtrace.frontend.tracer import Form


def mirror_of(trace: Mirrors, slot: int, varies: bool) -> list[Any] | None:
    """None if the list must be taken item by item. If it `varies`, floats are inputs at once."""
    reads, choices = trace.reads, trace.choices
    items, label = reads.values[slot], reads.labels[slot]
    layout, kinds = layout_of(items), {*map(type, flattened(items))} if is_even(items) else set()
    has_rows = len(layout) > 1
    if not kinds or not kinds <= NUMBER_TYPES or (has_rows and choices.is_literal):
        return None
    has_changed = label in choices.varying and choices.numbers_may_vary
    is_input = has_changed or (varies and kinds != {int})
    are_pythons = kinds <= {int, float}
    if is_input and not are_pythons and (has_rows or len(kinds) > 1):
        return None
    reads.guard(slot, lambda now: type(now) is list and layout_of(now) == layout)
    flat = reads.add(label, flattened, slot)
    if is_input:
        reads.guard(flat, lambda now: {*map(type, now)} == kinds)
        trace.has_varying_numbers |= has_changed
        mirror = Table(flat, kinds).entries() if are_pythons else _scalars(trace, flat)
    else:
        mirror = list(reads.values[flat])
        trace.static_numbers.add(label)
        reads.guard(flat, functools.partial(_are_same, tuple(mirror)))
    if has_rows:
        kind, width = type(items[0]), len(items[0])
        mirror = [kind(mirror[i : i + width]) for i in range(0, len(mirror), width)]
        # Rows have no slots to store into. If one is changed, the last resort gives them some.
        trace.copied_rows += [(label, row, tuple(row)) for row in mirror if kind is list]
    trace.containers.append(Container(slot, mirror, None, list(mirror)))
    return mirror


def _scalars(trace: Mirrors, slot: int) -> list[Any]:
    array = trace.array(trace.reads.add(trace.reads.labels[slot], np.array, slot))
    with interpreting(trace.stage):
        return Row.all_of(array, Form.SCALAR) if type(array) is ArrayTracer else list(array)


def _are_same(before: Sequence[Any], now: Sequence[Any]) -> bool:
    if all(map(operator.is_, before, now)):
        return True
    return all(map(operator.eq, map(typed_key, before), map(typed_key, now)))
