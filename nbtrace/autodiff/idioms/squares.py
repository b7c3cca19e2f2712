"""Squares of `abs`, `sqrt` and `hypot`, and so of norms, get the derivatives of what is under them.

`norm(r) ** 2` is smooth at 0, where `norm` is not. The root may be scaled, indexed or clipped
before it is squared, as in `(d[i] / h) ** 2` or `-0.5 * d * d`.
"""

from typing import NamedTuple

import numpy as np

from nbtrace.autodiff.idioms.steps import Followed, Level, Step
from nbtrace.autodiff.slopes import known_number
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.ops import elementwise as ew
from nbtrace.ops.indexing import gather
from nbtrace.ops.products import matmul
from nbtrace.ops.reductions import broadcast, broadcast_to, max_, min_, sum_
from nbtrace.ops.shapes import reshape, transpose
from nbtrace.ops.slicing import roll, slice_
from nbtrace.ops.terms import compute, term

ROOTS = (ew.absolute, ew.sqrt, ew.hypot)
_SCALINGS = (ew.multiply, ew.divide, ew.negative, broadcast)
_COPIES = (reshape, transpose, slice_, roll, gather, ew.cast, ew.copy)

# A root is followed through so many ops, whose operands it keeps alive.
MOST_STEPS = 8


class Root(NamedTuple):
    """The step that made a root, or that scaled or copied the one at `position`.

    Attributes:
        stage: How far the value is on the way to `log(1 + exp(root))`: 1 is `exp`, 2 is `1 + exp`.
        is_positive: Whether it has not been scaled, and so is not negative.
        is_simple: Whether it is a root itself, and of no other root.
    """

    step: Step
    position: int = 0
    depth: int = 0
    stage: int = 0
    is_positive: bool = True
    is_simple: bool = False


def note(level: Level, step: Step, result: Followed) -> None:
    primitive, operands, _ = step
    if primitive in ROOTS or (primitive is ew.power and known_number(operands[1]) == 0.5):
        # `hypot(hypot(x, y), z)` is one root.
        inner = [_root_of(level, x) if primitive is ew.hypot else None for x in operands]
        kept = [
            level.bare(x, root=bool(root and root.is_simple))
            for x, root in zip(operands, inner, strict=True)
        ]
        result.root = Root(step._replace(operands=kept), is_simple=not any(inner))
        return
    for position, x in enumerate(operands):
        if (root := _root_of(level, x)) is None or root.depth == MOST_STEPS:
            continue
        is_linear = primitive in (*_SCALINGS, *_COPIES) and (
            primitive is ew.multiply or not position
        )
        is_linear |= root.is_positive and _keeps_order(step, position)
        adds_one = primitive is ew.add and known_number(operands[1 - position]) == 1
        if (is_linear or primitive is ew.exp) if root.stage == 0 else adds_one and root.stage == 1:
            kept = [level.bare(y, root=at == position) for at, y in enumerate(operands)]
            stage = root.stage + (not is_linear)
            is_positive = root.is_positive and primitive not in (
                ew.multiply,
                ew.divide,
                ew.negative,
            )
            result.root = Root(
                step._replace(operands=kept), position, root.depth + 1, stage, is_positive
            )
            return


def _keeps_order(step: Step, position: int) -> bool:
    """Whether it picks among values that are not negative, as it would among their squares."""
    if step.primitive not in (ew.minimum, ew.maximum):
        return step.primitive in (min_, max_)
    bound = known_number(step.operands[1 - position])
    return bound is not None and bound >= 0


def _root_of(level: Level, x: Array) -> Root | None:
    return own.root if (own := level.own(x)) else None


def model(level: Level, step: Step, result: Array) -> Array | None:
    """A smooth formula for the result of a step, if that completes an idiom."""
    primitive, operands, attrs = step
    if primitive is matmul:
        batch, rank = attrs["batch"], attrs["batch"] + attrs["depth"]
        is_dot = are_same(level, *operands) and len(shape_of(operands[0])) == rank
        return sum_(ew.square(operands[0]), axes=tuple(range(batch, rank))) if is_dot else None
    roots = [_root_of(level, x) for x in operands]
    if not any(roots):
        return None
    stages = [root and root.stage for root in roots]
    if primitive is ew.multiply and stages == [0, 0]:
        return _product(level, *operands)
    if primitive is ew.square and stages[0] == 0:
        return _square(operands[0])
    if primitive is ew.power and stages[0] == 0:
        return _power(*operands)
    if (primitive, stages[0]) in ((ew.log1p, 1), (ew.log, 2)):
        return _softplus(result, operands[0])
    if (
        primitive is ew.logaddexp
        and 0 in stages
        and known_number(operands[1 - stages.index(0)]) == 0
    ):
        return _softplus(result, operands[stages.index(0)])
    return None


def are_same(level: Level, x: Array, y: Array) -> bool:
    first, second = level.own(x), level.own(y)
    return bool(first and second and first.number is second.number)


def _square(x: Followed) -> Array:
    step, position, depth, *_ = x.root
    primitive, operands, _ = step
    if primitive is ew.absolute:
        return ew.square(*operands)
    if primitive is ew.hypot:
        return ew.add(*map(ew.square, operands))
    if not depth:  # what is outside a square root's domain stays NaN
        return compute(term(operands[0]) * ew.where(ew.isnan(term(x)), np.nan, 1), x.type)
    square = _square(operands[position])
    if primitive is ew.negative or (
        primitive is ew.maximum and not known_number(operands[1 - position])
    ):
        return square
    if primitive in (ew.multiply, ew.divide, ew.minimum, ew.maximum):
        return primitive(square, ew.square(operands[1 - position]))
    return step.again([square, *operands[1:]])[0]


def _scalings(x: Followed) -> tuple[Followed, list[Root]]:
    """What `x` is a multiple of, and the steps from there."""
    found = []
    while x.root.step.primitive in _SCALINGS:
        found.append(x.root)
        x = x.root.step.operands[x.root.position]
    return x, found


def _product(level: Level, x: Followed, y: Followed) -> Array | None:
    (core, first), (other, second) = _scalings(x), _scalings(y)
    if not are_same(level, core, other):
        return None
    product = broadcast_to(_square(core), shape := shape_of(x))
    for (primitive, operands, _), position, *_ in first + second:
        if primitive is ew.negative:
            product = ew.negative(product)
        elif primitive is not broadcast:
            product = primitive(product, broadcast_to(operands[1 - position], shape))
    return product


def _power(x: Followed, exponent: Array) -> Array | None:
    number = known_number(exponent)
    if number == 2:
        return _square(x)
    is_positive = not x.root.depth and x.root.step.primitive is not ew.absolute
    if number is not None and number > 2 and (is_positive or number % 2 == 0):
        return compute(ew.power(term(_square(x)), float(number) / 2), x.type)
    return None


def _softplus(result: Array, x: Followed) -> Array:
    """`log(1 + exp(u))` is `log(2) + u / 2 + u ** 2 / 8 - u ** 4 / 192` and so on.

    Where the root `u` is 0 its slope is taken to be 0, which loses the even terms.
    """
    while x.root.stage:
        x = x.root.step.operands[x.root.position]
    square = ew.where(ew.equal(term(x), 0), term(_square(x)), 0)
    return compute(term(result) + square * (1 / 8 - square * (1 / 192)), type_of(result))
