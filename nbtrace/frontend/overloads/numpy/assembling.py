"""Functions that repeat, split, join and rearrange arrays, and those of a matrix's diagonals."""

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nbtrace.core.errors import located
from nbtrace.core.primitive import Array, shape_of
from nbtrace.frontend.overloads.numpy import selecting
from nbtrace.frontend.overloads.numpy.composite import Arr, along, arange, composite, known
from nbtrace.frontend.overloads.numpy.table import Fixed, implements
from nbtrace.frontend.tracers.dispatch import has_traced
from nbtrace.frontend.tracers.numbers import as_dim, python_size
from nbtrace.frontend.tracers.sizes import as_size, is_late
from nbtrace.frontend.tracers.tracer import Tracer
from nbtrace.frontend.tracers.values import as_array, broadcast_shapes, operand_shape, wrap_view
from nbtrace.ir import dims, guards
from nbtrace.ops.indexing import gather
from nbtrace.ops.reductions import broadcast, without
from nbtrace.ops.shapes import transposed
from nbtrace.ops.slicing import sliced
from nbtrace.ops.sources import iota

# Views


def _at_least(new_axes: dict[int, tuple[int, ...]]) -> Any:
    """By the rank of an array, where it gets new axes."""

    def one(x: Any) -> Any:
        x = as_array(x) if isinstance(x, Tracer) else np.asarray(x)
        return np.expand_dims(x, new_axes[x.ndim]) if x.ndim in new_axes else x

    return lambda *arys: one(*arys) if len(arys) == 1 else tuple(map(one, arys))


implements(np.atleast_1d)(_at_least({0: (0,)}))
implements(np.atleast_2d)(_at_least({0: (0, 1), 1: (0,)}))
implements(np.atleast_3d)(_at_least({0: (0, 1, 2), 1: (0, 2), 2: (2,)}))
implements(np.linalg.matrix_transpose)(lambda x: np.matrix_transpose(x))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: Fixed = False) -> Any:
    arrays = [as_array(x) if isinstance(x, Tracer) else np.asarray(x) for x in args]
    shape = tuple(map(python_size, broadcast_shapes(*map(operand_shape, arrays))))
    return tuple(x[...] if x.shape == shape else _repeated(x, shape) for x in arrays)


def _repeated(x: Any, shape: tuple[Any, ...]) -> Any:
    """Unlike `np.broadcast_to`, NumPy lets this be written, so a write is no user's error."""
    view = as_array(np.broadcast_to(as_array(x), shape))
    view.protected_as = "an array that np.broadcast_arrays has repeated"
    return view


def _needs(a: Any, rank: int) -> Any:
    if a.ndim < rank:
        raise ValueError(located(f"this needs an array of {rank} or more dimensions"))
    return a


implements(np.flipud)(lambda m: _needs(m, 1)[::-1])
implements(np.fliplr)(lambda m: _needs(m, 2)[:, ::-1])


@implements(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = np.swapaxes(np.flip(m, second), first, second)
    return m[...]


@implements(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    axis = normalize_axis_index(axis, a.ndim)
    start = normalize_axis_index(start + a.ndim if start < 0 else start, a.ndim + 1)
    return np.moveaxis(a, axis, start - (axis < start))


@implements(np.unstack)
def unstack(x: Any, *, axis: int = 0) -> Any:
    return tuple(np.moveaxis(_needs(x, 1), axis, 0))


@composite(np.array_split, view=True)
def array_split(ary: Arr, indices_or_sections: Any, axis: int = 0) -> Any:
    size, cuts = ary.shape[axis], indices_or_sections
    cuts = list(cuts) if np.ndim(cuts) else known(cuts, "the number of parts")
    if not np.iterable(cuts):
        if cuts <= 0:
            raise ValueError(located("number sections must be larger than 0."))
        each, extra = divmod(size, int(cuts))
        cuts = [each * number + min(extra, number) for number in range(1, int(cuts))]
    return [along(ary, axis, slice(*pair)) for pair in itertools.pairwise([0, *cuts, size])]


@composite(np.split, view=True)
def split(ary: Arr, indices_or_sections: Any, axis: int = 0) -> Any:
    if not np.iterable(indices_or_sections) and ary.shape[axis] % indices_or_sections != 0:
        raise ValueError(located("array split does not result in an equal division"))
    return array_split(ary, indices_or_sections, axis)


implements(np.hsplit)(
    lambda ary, indices_or_sections: split(_needs(ary, 1), indices_or_sections, int(ary.ndim > 1))
)
implements(np.vsplit)(
    lambda ary, indices_or_sections: split(_needs(ary, 2), indices_or_sections, 0)
)
implements(np.dsplit)(
    lambda ary, indices_or_sections: split(_needs(ary, 3), indices_or_sections, 2)
)

# Joining

implements(np.dstack)(lambda tup: np.concatenate([np.atleast_3d(x) for x in tup], 2))


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return np.concatenate([x if np.ndim(x) > 1 else np.atleast_2d(x).T for x in tup], 1)


@composite(np.append)
def append(arr: Arr, values: Arr, axis: Any = None) -> Any:
    return np.concatenate(
        [arr.ravel(), values.ravel()] if axis is None else [arr, values], axis or 0
    )


@composite(np.block)
def block(arrays: Any) -> Any:
    def leaves(nested: Any, depth: int = 0) -> list[tuple[Any, int]]:
        if type(nested) is tuple:
            raise TypeError(located("only lists can arrange blocks, not tuples"))
        if type(nested) is not list:
            return [(nested, depth)]
        if not nested:
            raise ValueError(located("a list of blocks cannot be empty"))
        return [leaf for item in nested for leaf in leaves(item, depth + 1)]

    blocks, depths = zip(*leaves(arrays), strict=True)
    if len(set(depths)) > 1:
        raise ValueError(located("the lists of blocks have different depths"))
    rank = max(depths[0], *map(np.ndim, blocks))

    def joined(nested: Any, axis: int) -> Any:
        if axis == 0:
            return np.expand_dims(as_array(nested), tuple(range(rank - np.ndim(nested))))
        return np.concatenate([joined(item, axis + 1) for item in nested], axis)

    return joined(arrays, -depths[0])


@composite(np.meshgrid)
def meshgrid(*xi: Any, copy: Fixed = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError(located("Valid values for `indexing` are 'xy' and 'ij'."))
    axes = list(range(len(xi)))
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    grids = [
        np.expand_dims(as_array(x).ravel(), without(range(len(xi)), (axis,)))
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(grids if sparse else np.broadcast_arrays(*grids))


# Repeating, inserting and deleting


def _spread_over(a: Any, sizes: list[Any], counts: list[Any], is_inner: bool) -> Any:
    """Give each axis a partner of so many copies, and merge the two."""
    pairs = [
        (size, count)[:: 1 if is_inner else -1] for size, count in zip(sizes, counts, strict=True)
    ]
    apart = [own for size in sizes for own in (size, 1)[:: 1 if is_inner else -1]]
    copies = np.broadcast_to(a.reshape(apart), [own for pair in pairs for own in pair])
    return copies.reshape([first * second for first, second in pairs])


@composite(np.tile)
def tile(A: Arr, reps: Any) -> Any:
    counts = list(reps) if np.iterable(reps) else [reps]
    rank = max(len(counts), A.ndim)
    sizes, counts = ([1] * (rank - len(own)) + list(own) for own in (A.shape, counts))
    return _spread_over(A, sizes, counts, is_inner=False)


def _needs_values(arr: Any, positions: Any) -> bool:
    """Whether only the running program can say where the result's elements come from."""
    is_traced = has_traced(positions) and not isinstance(positions, slice)
    return guards.is_late(*arr.type.shape) or (is_traced and is_late(as_array(positions)))


@composite(np.repeat)
def repeat(a: Arr, repeats: Any, axis: Any = None) -> Any:
    a = as_array(a.ravel()) if axis is None or not a.ndim else a
    axis = normalize_axis_index(axis or 0, a.ndim)
    if isinstance(repeats, int) and not is_late(repeats):
        counts = [repeats if own == axis else 1 for own in range(a.ndim)]
        return _spread_over(a, list(a.shape), counts, is_inner=True)
    if _needs_values(a, repeats):
        return np.take(a, selecting.repeated_positions(as_array(repeats), a.shape[axis]), axis)
    return np.take(a, np.repeat(np.arange(a.shape[axis]), known(repeats, "`repeats`")), axis)


@composite(np.resize)
def resize(a: Arr, new_shape: Any) -> Any:
    if a.size == 0:
        return np.zeros_like(a, shape=new_shape)
    shape = [*map(as_size, new_shape if np.iterable(new_shape) else [new_shape])]
    if not all(guards.at_least(size, 0) for size in shape):
        raise ValueError(located("all elements of `new_shape` must be non-negative"))
    places = arange(python_size(dims.product(shape))) % a.size
    return np.take(a, places.reshape([*map(python_size, shape)]))[...]


@composite(np.delete)
def delete(arr: Arr, obj: Any, axis: Any = None) -> Any:
    arr = as_array(arr.ravel()) if axis is None else arr
    axis = normalize_axis_index(axis or 0, arr.ndim)
    if _needs_values(arr, obj):
        obj = arange(arr.shape[axis])[obj] if isinstance(obj, slice) else obj
        return selecting.deleted(arr, as_array(obj), axis)
    return np.take(arr, np.delete(np.arange(arr.shape[axis]), known(obj, "what is deleted")), axis)


@composite(np.insert)
def insert(arr: Arr, obj: Any, values: Arr, axis: Any = None) -> Any:
    """NumPy itself says where each element comes from, if it can."""
    if _needs_values(arr, obj) or guards.is_late(*values.type.shape):
        arr = as_array(arr.ravel()) if axis is None else arr
        axis = normalize_axis_index(axis or 0, arr.ndim)
        obj = arange(arr.shape[axis])[obj] if isinstance(obj, slice) else obj
        return selecting.inserted(arr, as_array(obj), values, axis)
    numbers = np.arange(arr.size + values.size)
    old, new = numbers[: arr.size].reshape(arr.shape), numbers[arr.size :].reshape(values.shape)
    sources = np.insert(old, known(obj, "where values are inserted"), new, axis)
    return np.take(np.concatenate([arr.ravel(), values.ravel().astype(arr.dtype)]), sources)


# Diagonals


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    axes = normalize_axis_tuple((axis1, axis2), _needs(a, 2).ndim)
    starts = max(-offset, 0), max(offset, 0)
    count = max(min(a.shape[axis] - start for axis, start in zip(axes, starts, strict=True)), 0)
    count = as_dim(count)

    def read(x: Array) -> Array:
        indices = (sliced(iota(shape=(start + count,)), 0, start, count) for start in starts)
        x = gather(transposed(x, (*axes, *without(range(a.ndim), axes))), *indices)
        x = transposed(x, (*range(1, a.ndim - 1), 0))
        return broadcast(x, shape=shape_of(x))  # which makes it read-only, as NumPy's is

    return wrap_view(a, read)


implements(np.linalg.diagonal)(lambda x, *, offset=0: diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@composite(np.trace)
def trace(
    a: Arr, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None
) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


def _offsets(rows: Any, columns: Any) -> Any:
    """Which diagonal each element of a matrix is on."""
    return arange(columns) - arange(rows)[:, None]


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError(located("Input must be 1- or 2-d."))
    return diagonal(v, k) if v.ndim == 2 else diagflat(v, k)


@composite(np.diagflat)
def diagflat(v: Arr, k: int = 0) -> Any:
    columns = np.pad(v.ravel(), (max(k, 0), max(-k, 0)))
    return np.where(_offsets(*columns.shape * 2) == k, columns, v.dtype.type(0))


@composite(np.tril)
def tril(m: Arr, k: int = 0) -> Any:
    return np.where(_offsets(*(m.shape * 2)[-2:]) <= k, m, m.dtype.type(0))


@composite(np.triu)
def triu(m: Arr, k: int = 0) -> Any:
    return np.where(_offsets(*(m.shape * 2)[-2:]) >= k, m, m.dtype.type(0))
