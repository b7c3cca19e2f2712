"""Take a long list of numbers as a whole, with a few guards whatever its length."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core.primitive import interpreting
from nbtrace.core.pytree import typed_key
from nbtrace.frontend.guards.sources import Matches, Source
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import Trace
from nbtrace.frontend.tracers.long_lists import NUMBER_TYPES, Table, flattened, is_even, layout_of
from nbtrace.frontend.tracers.rows import Row
from nbtrace.frontend.tracers.tracer import Form


class Mirror(NamedTuple):
    items: list[Any]
    is_input: bool


def mirror_of(trace: Trace, source: Source, varies: bool) -> Mirror | None:
    """None if the list must be taken item by item. If it `varies`, it is an input at once."""
    recorder, choices = trace.recorder, trace.choices
    items, label = recorder.values[source], source.label
    layout, kinds = layout_of(items), {*map(type, flattened(items))} if is_even(items) else set()
    has_rows = len(layout) > 1
    if not kinds or not kinds <= NUMBER_TYPES or (has_rows and choices.is_literal):
        return None
    is_input = (varies or label in choices.varying) and choices.numbers_may_vary
    are_pythons = kinds <= {int, float}
    if is_input and not are_pythons and (has_rows or len(kinds) > 1):
        return None
    recorder.guard_on(source, type)
    recorder.guard_on(source, layout_of)
    flat = recorder.call(label, flattened, source)
    if is_input:
        recorder.guard_on(flat, _kinds)
        mirror = Table(flat, kinds).entries() if are_pythons else _scalars(trace, flat)
    else:
        mirror = list(recorder.values[flat])
        recorder.guard(flat, Matches(_are_same, tuple(mirror)))
    if has_rows:
        kind, width = type(items[0]), len(items[0])
        mirror = [kind(mirror[i : i + width]) for i in range(0, len(mirror), width)]
    return Mirror(mirror, is_input)


def _kinds(items: Sequence[Any]) -> set[type]:
    return {*map(type, items)}


def _scalars(trace: Trace, source: Source) -> list[Any]:
    array = trace.inputs.array(trace.recorder.call(source.label, np.array, source))
    with interpreting(trace.stage):
        return (
            Row.all_of(array, Form.SCALAR, len(array))
            if type(array) is ArrayTracer
            else list(array)
        )


def _are_same(before: Sequence[Any], now: Sequence[Any]) -> bool:
    if all(map(operator.is_, before, now)):
        return True
    return all(map(operator.eq, map(typed_key, before), map(typed_key, now)))
