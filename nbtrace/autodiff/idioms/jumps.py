"""An angle jumps at the origin, and a radius of 0 must not hide that.

A factor of 0 drops the other factor's slope, which is right if the other is continuous. But
`hypot(x, y) * cos(arctan2(y, x))` is `x`, and at the origin both of its terms would be 0. So an
angle is followed to its first product with something that varies, where no zero drops its slope.
"""

from nbtrace.autodiff.idioms.steps import Followed, Level, Step
from nbtrace.ops import elementwise as ew
from nbtrace.ops.reductions import broadcast
from nbtrace.ops.shapes import reshape
from nbtrace.ops.terms import compute, term


def may_jump(level: Level, step: Step) -> bool:
    primitive, own = step.primitive, filter(None, map(level.own, step.operands))
    keeps_entries = isinstance(primitive, ew.Elementwise) or primitive in (broadcast, reshape)
    return primitive is ew.arctan2 or (keeps_entries and any(x.jumps for x in own))


def noted(level: Level, step: Step, result: Followed) -> Followed:
    """The result of a step that `may_jump`."""
    own = [*map(level.own, step.operands)]
    if step.primitive is not ew.multiply or not all(own) or all(x.jumps for x in own):
        result.jumps = True
        return result
    angle, radius = own if own[0].jumps else own[::-1]
    hidden = compute(ew.where(ew.equal(term(radius), 0), term(angle), 0), result.type)
    # This adds 0 to a slope that is finite, and NaN to any other.
    return level.derived_as(result, ew.add(result, ew.subtract(hidden, hidden)))
