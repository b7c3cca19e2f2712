"""Find the maxima that only keep a logsumexp in range, and so need no derivative.

    top = x.max()
    e = exp(x - top)            x - top moves by -t if top moves by t, so e grows by exp(-t)
    y = log(e.sum()) + top      and the logarithm of its sum moves by -t: y stays as it is

The cotangent of such a maximum is zero but for rounding. To leave it out spares the backward a
search for the winners, and two sums. In `e / e.sum()` it cancels too, but there it stays: it gives
the winner minus the sum of the others' slopes, which keeps its digits where `1 - p` would not.
"""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from nbtrace.autodiff.idioms.steps import Step
from nbtrace.autodiff.slopes import known_number
from nbtrace.core.primitive import shape_of
from nbtrace.ops import elementwise as ew
from nbtrace.ops.reductions import broadcast, max_, min_, sum_, without
from nbtrace.ops.shapes import reshape, transpose
from nbtrace.ops.slicing import slice_

EXTREMES = (max_, min_)


class Shift(NamedTuple):
    """If the `extreme` moves by t, a value moves by `rate * t`, or `grows` by `exp(rate * t)`.

    Each of the extreme's elements has its own t. `axes` gives, for each axis of the value, the
    extreme's axis that runs along it, or None. A value that `is_bare` is a multiple of the extreme.
    """

    extreme: Any
    rate: Fraction
    grows: bool
    axes: tuple[int | None, ...]
    is_bare: bool = True


def idle_extremes(entries: Iterable[Any], outputs: Iterable[object]) -> set[object]:
    """From a tape's entries and its outputs' slots, the slots of extremes that no output feels."""
    shifts: dict[object, tuple[Any, Shift]] = {}  # by slot, with the value that it describes
    found, felt = set[object](), set[object]()
    for entry in entries:
        reaching = [shifts[slot] for slot in entry.operands if slot in shifts]
        step, result = entry.step, entry.result
        if reaching:
            # An idiom may give a value the slot of another, of which it says nothing.
            known = {id(value): shift for value, shift in reaching}
            given = [known.get(id(x)) for x in step.operands] if step else []
            is_whole = sum(shift is not None for shift in given) == len(reaching)
            if not (is_whole and (shift := _shift(step, given, shape_of(result)))):
                felt.update(shift.extreme for _, shift in reaching)
            elif shift.rate:
                shifts[result.slot] = result, shift
        if step and step.primitive in EXTREMES:
            axes = tuple(None if size == 1 else axis for axis, size in enumerate(shape_of(result)))
            shifts[result.slot] = result, Shift(result.slot, Fraction(1), False, axes)
            found.add(result.slot)
    return found - felt - {shifts[slot][1].extreme for slot in outputs if slot in shifts}


def _shift(step: Step, given: Sequence[Shift | None], shape: Sequence[Any]) -> Shift | None:
    """That of a step's result, if it has such a form."""
    op, first = step.primitive, next(filter(None, given))
    if any(x and x._replace(rate=first.rate, is_bare=first.is_bare) != first for x in given):
        return None
    rates = [x.rate if x else Fraction() for x in given]
    joins, parts = (ew.multiply, ew.divide) if first.grows else (ew.add, ew.subtract)
    if op is joins or op is parts:
        rate = rates[0] + (rates[1] if op is joins else -rates[1])
        is_added_back = any(x and x.is_bare for x in given)
        return first._replace(rate=rate, is_bare=False) if rate or is_added_back else None
    if op is (ew.log if first.grows else ew.exp):
        return first._replace(grows=not first.grows, is_bare=False)
    if op is ew.negative:
        return first if first.grows else first._replace(rate=-first.rate)
    if op in (ew.add, ew.subtract):  # of two values that grow
        return first if rates[0] == rates[1] else None
    if op in (ew.multiply, ew.divide):  # of a value that moves
        return _scaled(step, given, first)
    axes = _axes(step, first, shape)
    return None if axes is None else first._replace(axes=axes)


def _scaled(step: Step, given: Sequence[Shift | None], shift: Shift) -> Shift | None:
    at = 0 if step.primitive is ew.multiply and given[1] else 1
    number = known_number(step.operands[at])
    if given[at] or not isinstance(number, np.floating) or not number or not np.isfinite(number):
        return None
    factor = Fraction(float(number))
    return shift._replace(rate=shift.rate * factor ** (1 if step.primitive is ew.multiply else -1))


def _axes(step: Step, shift: Shift, shape: Sequence[Any]) -> tuple[int | None, ...] | None:
    """For a step that only moves elements, or that sums some which grow alike."""
    op, axes, before = step.primitive, shift.axes, shape_of(step.operands[0])
    if op is broadcast:
        return (None,) * (len(shape) - len(axes)) + axes
    if op is transpose:
        return tuple(axes[axis] for axis in step.attrs["axes"])
    if op is reshape and [n for n in before if n != 1] == [n for n in shape if n != 1]:
        long = (axis for axis, size in zip(axes, before, strict=True) if size != 1)
        return tuple(None if size == 1 else next(long) for size in shape)
    if op is slice_:
        cuts = zip(axes, before, shape, step.attrs["steps"], strict=True)
        is_whole = (axis is None or (old, 1) == (new, by) for axis, old, new, by in cuts)
        return axes if all(is_whole) else None
    if op is sum_ and shift.grows and all(axes[axis] is None for axis in step.attrs["axes"]):
        return without(axes, step.attrs["axes"])
    return None
