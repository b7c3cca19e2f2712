"""Large scatters in forms that have atomic instructions, for the `decompose` pass.

A GPU has those for sums, and for the extremes of integers, of at least four bytes. Each form here
also sweeps the whole array, so it pays only where there are many updates.
"""

import numpy as np

from nbtrace.core.primitive import Array, Primitive, shape_of, type_of
from nbtrace.ir.types import BOOL, INDEX, DType, Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops.indexing import gather, scatter, scatter_add, scatter_max, scatter_min
from nbtrace.ops.reductions import spread
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.sources import filled, iota

SCATTERS = (scatter, scatter_add, scatter_max, scatter_min)


def is_atomic(op: Primitive, dtype: DType) -> bool:
    return op is not scatter and dtype.itemsize >= 4 and (op is scatter_add or dtype.kind != "f")


def in_parallel(op: Primitive, base: Array, updates: Array, *indices: Array) -> list[Array]:
    dtype = type_of(base).dtype
    if op is scatter:
        return [_last_of_each_place(base, updates, *indices)]
    if dtype.kind == "f":
        keys = (as_ordered(x, op is scatter_max) for x in (base, updates))
        return [ew.reinterpret(_flipped(op(*keys, *indices)), dtype=dtype)]
    op = scatter_max if dtype == BOOL and op is scatter_add else op
    wide = op(*(ew.as_dtype(x, np.dtype(np.int32)) for x in (base, updates)), *indices)
    return [ew.as_dtype(wide, dtype)]


def _last_of_each_place(base: Array, updates: Array, *indices: Array) -> Array:
    shape, count, rank = shape_of(base), type_of(indices[0]).size, len(indices)
    numbers = reshaped(iota(shape=(count,)), shape_of(indices[0]))
    lasts = scatter_max(filled(Type(INDEX, shape[:rank]), -1), numbers, *indices)
    zeros = filled(type_of(lasts), 0)
    new = gather(reshaped(updates, (count, *shape[rank:])), ew.maximum(lasts, zeros))
    is_written = spread(ew.less_equal(zeros, lasts), tuple(range(rank, len(shape))), shape)
    return ew.where(is_written, new, base)


def as_ordered(x: Array, is_nan_greatest: bool) -> Array:
    """Integers in the order of the floats."""
    integer = np.dtype(f"i{type_of(x).dtype.itemsize}")
    keys, limits = _flipped(ew.reinterpret(x, dtype=integer)), np.iinfo(integer)
    for_nan = filled(type_of(keys), limits.max if is_nan_greatest else limits.min)
    return ew.where(ew.isnan(x), for_nan, keys)


def _flipped(bits: Array) -> Array:
    """A negative float's other bits grow as it falls. This is its own inverse."""
    type = type_of(bits)
    mirrored = ew.bitwise_xor(bits, filled(type, np.iinfo(type.dtype).max))
    return ew.where(ew.less(bits, filled(type, 0)), mirrored, bits)
