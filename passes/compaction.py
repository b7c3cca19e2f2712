"""Find the positions of a mask's true elements in parallel. This is part of `decompose`.

    %y = compress %x, %mask      →      %at = (the positions)
                                        %y  = gather %x, %at

The mask is cut into blocks. A true element's rank is the number of those before it in its block,
plus the total of the earlier blocks, and its position is stored at that rank.
"""

from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops.cumulative import recurrence
from nbtrace.ops.indexing import gather
from nbtrace.ops.masking import place
from nbtrace.ops.reductions import broadcast_to, spread, sum_
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import pad, sliced
from nbtrace.ops.sources import filled, iota, size_as_array
from nbtrace.passes.target import Target

# Long enough to repay a loop, and short enough for a GPU's threads to have one each.
BLOCK = 256


def _in_blocks(x: Array) -> Array:
    """A vector as rows, of which the last is filled up with zeros."""
    (length,) = shape_of(x)
    width = min(max(length, 1), BLOCK) if isinstance(length, int) else BLOCK
    count = dims.ceil_divide(length, width)
    if count * width != length:
        x = pad(x, starts=(0,), steps=(1,), shape=(count * width,))
    return reshaped(x, (count, width))


def _totals_before(x: Array) -> Array:
    """For rows of counts, the sum of all that comes before each element."""
    totals = sum_(x, axes=(1,))
    (count,) = shape_of(totals)
    if dims.estimate(count) > 4 * BLOCK:
        before = _totals_before(_in_blocks(totals))
        earlier = sliced(reshaped(before, (type_of(before).size,)), 0, 0, count)
    else:
        earlier = _sums_before(totals)
    return ew.add(_sums_before(x), spread(earlier, (1,), shape_of(x)))


def _sums_before(x: Array) -> Array:
    return ew.subtract(recurrence(filled(type_of(x), 1), x, axis=len(shape_of(x)) - 1), x)


def nonzero(target: Target, mask: Array, *, size: Dim) -> list[Array]:
    if (length := type_of(mask).size) == 0:
        return [filled(Type(INDEX, (size,)), 0)]
    rows = _in_blocks(reshaped(mask, (length,)))
    count, width = shape = shape_of(rows)

    def everywhere(dim: Dim, shape: dims.Shape = shape) -> Array:
        return broadcast_to(size_as_array(dim), shape)

    # A false element goes to a spare place, of which each thread has its own.
    positions = reshaped(iota(shape=(count * width,)), shape)
    spares = count * width if target.spreads_rows else count
    own = positions if target.spreads_rows else spread(iota(shape=(count,)), (1,), shape)
    spare = ew.add(own, everywhere(size))
    # A mask that a backward pass has recomputed may differ by rounding from the one that was
    # counted, so ranks and positions are kept in range.
    at = ew.where(rows, ew.minimum(_totals_before(ew.as_dtype(rows, INDEX)), spare), spare)
    placed = place(positions, at, size=size + spares)
    found = ew.maximum(sliced(placed, 0, 0, size), everywhere(0, (size,)))
    return [ew.minimum(found, everywhere(length - 1, (size,)))]


def compress(target: Target, x: Array, mask: Array, *, size: Dim) -> list[Array]:
    rows = reshaped(x, (type_of(mask).size, *shape_of(x)[len(shape_of(mask)) :]))
    return [gather(rows, *nonzero(target, mask, size=size))]


def expand(target: Target, x: Array, mask: Array) -> list[Array]:
    (size, *rest), rank = shape_of(x), len(shape_of(mask))
    shape = (*shape_of(mask), *rest)
    placed = reshaped(place(x, *nonzero(target, mask, size=size), size=type_of(mask).size), shape)
    chosen = spread(mask, tuple(range(rank, len(shape))), shape)
    return [ew.where(chosen, placed, filled(type_of(placed), 0))]
