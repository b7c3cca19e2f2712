"""Stable sorts along the last axis as whole-array ops, for the `decompose` pass.

Both find each element's rank, which is the number of those that come before it. A short sort
compares all pairs. A long one merges runs of doubling width, where each element finds by bisection
how many of the other run's come before it.
"""

from nbtrace.control.repeat import while_
from nbtrace.control.scan import scan_over
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.core.staging import stage_like
from nbtrace.ir.dims import Dim
from nbtrace.ir.types import BOOL, INDEX, Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops.indexing import counting, gather
from nbtrace.ops.masking import place
from nbtrace.ops.matrices import Matrix, apply
from nbtrace.ops.reductions import broadcast_to, sum_
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.sources import filled, iota, size_as_array
from nbtrace.passes.scatters import as_ordered

# No device has the memory to sort a longer row.
MOST_BITS = 33


def by_all_pairs(x: Array) -> list[Array]:
    other, last = Matrix.row(x), (len(shape_of(x)),)
    own, numbers = other.T, Matrix.row(iota(shape=shape_of(x)[-1:]))
    is_less, is_tied = apply(ew.less, other, own), apply(ew.equal, other, own)
    if type_of(x).is_float:
        is_last, has_nan = apply(ew.isnan, own), apply(ew.isnan, other)
        is_less = apply(ew.bitwise_or, is_less, apply(ew.less, has_nan, is_last))
        is_tied = apply(ew.bitwise_or, is_tied, apply(ew.bitwise_and, has_nan, is_last))
    is_earlier = apply(ew.bitwise_and, is_tied, apply(ew.less, numbers, numbers.T))
    is_before = apply(ew.bitwise_or, is_less, is_earlier)
    ranks = sum_(ew.as_dtype(is_before.value, INDEX), axes=last)
    chosen = apply(ew.where, apply(ew.equal, Matrix.row(ranks), numbers.T), numbers, 0)
    return [sum_(chosen.value, axes=last)]


def by_merging(x: Array) -> list[Array]:
    """All rows lie in one vector."""
    length, size = shape_of(x)[-1], type_of(x).size
    levels = (length - 1).bit_length() if isinstance(length, int) else MOST_BITS
    positions = reshaped(counting(len(shape_of(x)) - 1, shape_of(x)), (size,))
    first = [reshaped(_as_integers(x), (size,)), positions]

    def merged(keys: Array, order: Array, width: Array) -> list[Array]:
        at = _merged_places(keys, width, length, levels)
        return [place(own, at, size=size) for own in (keys, order)]

    def merged_further(_: Array, width: Array, keys: Array, order: Array) -> list[Array]:
        wider = ew.add(width, width)
        return [ew.less(wider, size_as_array(length)), wider, *merged(keys, order, width)]

    if isinstance(length, int):
        widths = ew.left_shift(filled(Type(INDEX, (levels,)), 1), iota(shape=(levels,)))
        last = scan_over("merged", merged, first, [widths], (), levels, False)
    else:
        first = [filled(Type(BOOL), True), filled(Type(INDEX), 1), *first]
        last = while_(*first, body=stage_like("merged", merged_further, first), carries=len(first))
    return [reshaped(last[-1], shape_of(x))]


def _as_integers(x: Array) -> Array:
    """In the same order, with the two zeros tied."""
    if not type_of(x).is_float:
        return x
    return as_ordered(ew.where(ew.equal(x, zeros := filled(type_of(x), 0)), zeros, x), True)


def _merged_places(keys: Array, width: Array, length: Dim, levels: int) -> Array:
    """Each element's place, once its run is merged with the one beside it in its row."""
    index = iota(shape=shape_of(keys))
    width, row_length = (broadcast_to(x, shape_of(keys)) for x in (width, size_as_array(length)))

    def moved(x: Array, by: int) -> Array:
        return ew.add(x, filled(type_of(x), by))

    own = index if shape_of(keys) == (length,) else ew.remainder(index, row_length)
    row, other = ew.subtract(index, own), ew.bitwise_xor(own, width)
    start, is_earlier = ew.bitwise_and(other, ew.negative(width)), ew.less(other, own)
    last = moved(ew.add(row, ew.minimum(ew.add(start, width), row_length)), -1)
    # The last element of the other run that comes before this one. It starts at none.
    found = before_run = moved(ew.add(row, start), -1)
    for level in reversed(range(levels)):
        key = gather(keys, at := ew.minimum(moved(found, 1 << level), last))
        is_before = ew.where(is_earlier, ew.less_equal(key, keys), ew.less(key, keys))
        found = ew.where(is_before, at, found)
    rank = ew.subtract(ew.maximum(found, before_run), before_run)
    return ew.add(ew.where(is_earlier, ew.subtract(index, width), index), rank)
