"""Give `abs` at 0 the slope of the side that the formula around it has chosen.

`where(x >= 0, 1, e) / (1 + e)` with `e = exp(-abs(x))` counts 0 among the positive numbers, so
there `abs(x)` is `x`. And `sign(x) * g(abs(x))` is `g(x)` to first order. Such a choice may come
after the `abs`, so the elementwise steps from there are kept, and taken again with that side.

Where no side is chosen, the slope of 0 is the mean of both sides' slopes. But their squares are
both 1, so the second derivative of `cos(abs(x))` needs the mean of both sides too.
"""

from typing import Any, NamedTuple

import numpy as np

from nbtrace.autodiff.idioms.steps import Followed, Level, Step, replayed
from nbtrace.autodiff.slopes import known_number
from nbtrace.core.primitive import Array, Primitive, shape_of
from nbtrace.ir import Value
from nbtrace.ops import elementwise as ew
from nbtrace.ops.terms import compute, term

# A kink is followed through so many ops, whose operands it keeps alive.
MOST_STEPS = 12

RECENT_COMPARISONS = 4

_ORDERS = (ew.less, ew.less_equal)
COMPARING = (*_ORDERS, ew.maximum, ew.minimum, ew.larger, ew.smaller)
CHOOSING = frozenset({ew.where, ew.branch_where, ew.multiply, ew.divide})


class Kink(NamedTuple):
    """An elementwise function of `x`.

    Attributes:
        step: What made it, if it holds an `abs` or a `sign` that could still be given a side.
        ops: Which of `absolute`, `sign` and `exp` it holds.
        side: The one-sided `abs` that fits a comparison that it holds.
        twins: For a second derivative: the same function with each of the one-sided `abs`.
    """

    x: Followed
    step: Step | None = None
    ops: frozenset[Primitive] = frozenset()
    side: Primitive | None = None
    depth: int = 0
    twins: tuple[Array, ...] = ()


def _is_made_from(value: Array, flags: Array) -> bool:
    """Whether it is these bools or their opposite, perhaps as 0 and 1, or as -1 and 1."""
    if type(value) is type(flags) is np.ndarray:  # eagerly, the user's code has had a copy
        forms = (form for own in (flags, ~flags) for form in (own, 2.0 * own - 1))
        return any(np.array_equal(value, form) for form in forms)
    while type(value) is Value and (node := value.node) and value is not flags:
        is_choice = node.op is ew.where and None not in map(known_number, node.operands[1:])
        if not (is_choice or node.op in (ew.cast, ew.invert)):
            break
        value = node.operands[0]
    return value is flags


class Kinks:
    def __init__(self) -> None:
        self.comparisons: list[tuple[Array, Kink]] = []  # of a value with 0, the latest first

    def note_comparison(self, level: Level, step: Step, result: Array) -> None:
        """`maximum(x, 0)` takes neither side, and suits an `abs` that takes none."""
        for position, operand in enumerate(step.operands):
            if (x := level.own(operand)) and known_number(step.operands[1 - position]) == 0:
                others = [pair for pair in self.comparisons if pair[1].x.number is not x.number]
                is_right = (step.primitive is ew.less) == (position == 0)  # x < 0, or 0 <= x
                kink = Kink(level.bare(x), side=ew.absolute_right if is_right else ew.absolute_left)
                latest = [(result, kink), *self.comparisons[: RECENT_COMPARISONS - 1]]
                self.comparisons = latest if step.primitive in _ORDERS else others

    def rewritten(self, level: Level, step: Step) -> tuple[Step, Kink | None]:
        """An elementwise step with the sides that it settles, and what its result then is."""
        primitive, operands, _ = step
        own = [level.own(operand) for operand in operands]
        if primitive in (ew.absolute, ew.sign):
            x = level.bare(own[0])
            return step, Kink(x, step._replace(operands=[x]), frozenset([primitive]))
        kinks = [x.kink if x and x.kink and x.kink.depth < MOST_STEPS else None for x in own]
        choice = self._choice(step, own, kinks)
        if not (first := next(filter(None, [choice, *kinks]), None)):
            return step, None
        kinks = [kink if kink and kink.x.number is first.x.number else None for kink in kinks]
        if odd := _as_odd_function(level, step, kinks):
            return odd, Kink(first.x, side=ew.absolute_right, depth=1)
        side = next((kink.side for kink in (choice, *kinks) if kink and kink.side), None)
        operands, ops = list(operands), set()
        for position, kink in enumerate(kinks):
            # `abs` beside a branch, as in a penalty, keeps its slope of 0.
            if kink and side and ew.absolute in kink.ops and (choice or ew.exp in kink.ops):
                operands[position] = _with_side(level, operands[position], side)
            elif kink:
                ops |= kink.ops
        ops |= {primitive} & {ew.exp} if ops else set()
        kept = [level.bare(x, kink=bool(kink)) for x, kink in zip(operands, kinks, strict=True)]
        made_by = step._replace(operands=kept) if ops else None
        depth = 1 + max(kink.depth if kink else 0 for kink in kinks)
        return step._replace(operands=operands), Kink(first.x, made_by, frozenset(ops), side, depth)

    def _choice(self, step: Step, own: list[Any], kinks: list[Kink | None]) -> Kink | None:
        """The comparison with 0 by which a step selects."""
        if step.primitive not in CHOOSING:
            return None
        plain = [operand for operand, x in zip(step.operands[:2], own, strict=False) if not x]
        # Eagerly, Python's `if` leaves no trace but its comparison. What follows is the sigmoid.
        is_quotient = step.primitive is ew.divide and not shape_of(step.operands[1])
        divisor = kinks[1] if is_quotient else None
        for flags, kink in self.comparisons:
            is_sigmoid = divisor and ew.exp in divisor.ops and divisor.x.number is kink.x.number
            if is_sigmoid or (plain and _is_made_from(plain[0], flags)):
                return kink
        return None


def with_twins(level: Level, step: Step, kink: Kink) -> Kink:
    """For what a step makes of an `abs` that has no side."""
    if step.primitive is ew.absolute:
        return kink._replace(twins=(ew.absolute_left(kink.x), ew.absolute_right(kink.x)))
    assert kink.step
    operands = kink.step.operands
    kinks = [own.kink if (own := level.own(x)) else None for x in operands]

    def twin(side: int) -> Array:
        pairs = zip(operands, kinks, strict=True)
        return step.again([k.twins[side] if k and k.twins else x for x, k in pairs])[0]

    return kink._replace(twins=(twin(0), twin(1)))


def _with_side(level: Level, value: Array, side: Primitive, is_odd: Array | None = None) -> Array:
    """With a one-sided `abs`, and with a `sign` of 1 where it `is_odd`."""
    number = level.own(value).kink.x.number

    def kink_of(y: Array) -> Kink | None:
        own = level.own(y)
        return own.kink if own and own.kink and own.kink.x.number is number else None

    def step_of(y: Array) -> Step | None:
        return kink.step if (kink := kink_of(y)) and kink.depth else None

    def leaf(y: Array) -> Array:
        if not ((kink := kink_of(y)) and kink.step):
            return y
        if kink.step.primitive is ew.absolute:
            return side(kink.x)
        return y if is_odd is None else compute(ew.where(term(is_odd), 1, term(y)), kink.x.type)

    return replayed(value, step_of, leaf)


def _as_odd_function(level: Level, step: Step, kinks: list[Kink | None]) -> Step | None:
    """`sign(x) * g(abs(x))`, where `g` is 0 at 0."""
    if step.primitive not in (ew.multiply, ew.copysign):
        return None
    for at, kink in enumerate(kinks):
        if not kink or ew.absolute not in kink.ops or ew.sign in kink.ops:
            continue
        size, other, of_other = step.operands[at], step.operands[1 - at], kinks[1 - at]
        if step.primitive is ew.multiply:
            has_sign = of_other is not None and ew.sign in of_other.ops
        else:
            has_sign = at == 0 and getattr(other, "number", None) is kink.x.number
        if not has_sign:
            continue
        is_odd = compute(ew.equal(term(kink.x), 0) & ew.equal(term(size), 0), kink.x.type)
        size = _with_side(level, size, ew.absolute_right)
        if step.primitive is ew.copysign:
            signed = step.again([size, other])[0]
            return Step(ew.where, [is_odd, level.derived_as(signed, size), signed], {})
        return step._replace(operands=[_with_side(level, other, ew.absolute_right, is_odd), size])
    return None
