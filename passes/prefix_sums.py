"""A long running sum in parallel, for the `decompose` pass.

The axis is cut into blocks. Each element gets the running sum within its block, plus the running
sum of the earlier blocks' totals, which is the same problem at a smaller size.
"""

from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.ir import dims
from nbtrace.ops import elementwise as ew
from nbtrace.ops.complex_parts import complex_, imag, real
from nbtrace.ops.cumulative import is_first, recurrence
from nbtrace.ops.reductions import spread, sum_
from nbtrace.ops.shapes import replaced, reshaped
from nbtrace.ops.slicing import pad, roll, sliced
from nbtrace.ops.sources import filled

# One thread sums a block, which takes one or two lines of the cache.
BLOCK = 32

# For a size that is not known. After so many levels, 10 ** 9 elements have become a thousand.
MOST_LEVELS = 4


def running_sum(ones: Array, x: Array, *, axis: int) -> list[Array]:
    if type_of(x).is_complex:
        return [complex_(*(_in_levels(part(x), axis, MOST_LEVELS) for part in (real, imag)))]
    return [_in_levels(x, axis, MOST_LEVELS)]


def _in_levels(x: Array, axis: int, levels: int) -> Array:
    shape = shape_of(x)
    length, rank = shape[axis], len(shape)
    if not levels or (isinstance(length, int) and length <= 4 * BLOCK):
        return _serially(x, axis)
    count = dims.ceil_divide(length, BLOCK)
    whole = replaced(shape, axis, count * BLOCK)
    padded = x if whole == shape else pad(x, starts=(0,) * rank, steps=(1,) * rank, shape=whole)
    blocks = reshaped(padded, (*shape[:axis], count, BLOCK, *shape[axis + 1 :]))
    totals = roll(_in_levels(sum_(blocks, axes=(axis + 1,)), axis, levels - 1), shift=1, axis=axis)
    earlier = ew.where(is_first(totals, axis), filled(type_of(totals), -0.0), totals)
    sums = ew.add(_serially(blocks, axis + 1), spread(earlier, (axis + 1,), shape_of(blocks)))
    return sliced(reshaped(sums, whole), axis, 0, length)


def _serially(x: Array, axis: int) -> Array:
    return recurrence(filled(type_of(x), 1), x, axis=axis)
