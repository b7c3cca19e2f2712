"""Functions that reshape, reorder, join and fill arrays."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.frontend.overloads.numpy.table import Fixed, implements
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.numbers import as_dim, python_size
from nbtrace.frontend.tracers.rows import Row, blocks
from nbtrace.frontend.tracers.sizes import as_size, require_memory
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import (
    as_array,
    broadcast_shapes,
    cast_operand,
    lift,
    operand,
    operand_shape,
    promotion_sample,
    result_dtype,
    same_shape,
    shown,
    supported_dtype,
    wrap,
    wrap_view,
    writable,
)
from nbtrace.ir import bounds, dims, guards
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.types import Type
from nbtrace.ops import reductions, slicing
from nbtrace.ops.elementwise import as_dtype
from nbtrace.ops.reductions import with_rank
from nbtrace.ops.shapes import merges_axes, replaced, reshaped, transposed
from nbtrace.ops.windows import windows

implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])


@implements(np.copy)
def copy(a: Any, order: Fixed = "K", subok: Fixed = False) -> Any:
    return wrap(lift(a), Form.ARRAY)


@implements(np.result_type)
def result_type(*items: Any) -> Any:
    return np.result_type(*(promotion_sample(x) if isinstance(x, Tracer) else x for x in items))


def _sizes(sizes: Any, as_one: Callable[[Any], Dim] = as_dim) -> Shape:
    return tuple(map(as_one, sizes)) if np.iterable(sizes) else (as_one(sizes),)


def _nonnegative_sizes(sizes: Any) -> Shape:
    shape = _sizes(sizes, as_size)
    if not all(guards.at_least(size, 0) for size in shape):
        raise ValueError(located("negative dimensions are not allowed"))
    return shape


def _as_array(a: Any) -> Any:
    return wrap(lift(a), Form.ARRAY) if a.form is Form.SCALAR else a


def _reshaped(a: Any, shape: Shape, certain: bool = True) -> Any:
    """NumPy copies if it must merge axes that are not contiguous."""
    certain = certain and (a.is_contiguous or not merges_axes(a.type.shape, shape))
    result = wrap_view(a, lambda x: reshaped(x, shape), certain=certain)
    if isinstance(result, Tracer):
        result.is_contiguous = a.is_contiguous
    return result


def _is_fortran(order: str) -> bool:
    if order not in ("C", "F"):
        raise unsupported(f"order={order!r} depends on an array's layout.", 'Use "C" or "F".')
    return order == "F"


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C", *, copy: Fixed = None) -> Any:
    if _is_fortran(order):
        return transpose(reshape(transpose(a), [*map(python_size, _sizes(shape)[::-1])]))
    x, wanted = lift(a), _sizes(shape)
    unknown = [axis for axis, size in enumerate(wanted) if not guards.at_least(size, 0)]
    if len(unknown) > 1:
        raise ValueError(located("can only specify one unknown dimension"))
    sizes, known = wanted, list(reductions.without(wanted, tuple(unknown)))
    if unknown and not guards.equal(dims.product(known), 0):
        rest = list(shape_of(x))
        for size in [size for size in known if not isinstance(size, int)]:
            if size in rest:  # cancelled here, since dims do not divide polynomials
                rest.remove(size)
                known.remove(size)
        sizes, unknown = replaced(wanted, unknown[0], dims.product(rest) // dims.product(known)), []
    if unknown or not guards.equal(dims.product(sizes), type_of(x).size):
        size = guards.current_value(type_of(x).size)
        raise ValueError(located(f"cannot reshape array of size {size} into shape {shown(wanted)}"))
    return _reshaped(a, sizes)


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Any:
    a = transpose(a) if _is_fortran(order) else a
    return _reshaped(a, (a.type.size,), certain=a.is_contiguous)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError(located("axes don't match array"))
    return wrap_view(a, lambda x: transposed(x, order))


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    first, second = (normalize_axis_index(axis, a.ndim) for axis in (axis1, axis2))
    return transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@implements(np.matrix_transpose)
def matrix_transpose(x: Any) -> Any:
    if x.ndim < 2:
        raise ValueError(located("a matrix transpose needs at least 2 dimensions"))
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    sources, destinations = (normalize_axis_tuple(axes, a.ndim) for axes in (source, destination))
    if len(sources) != len(destinations):
        raise ValueError(
            located("`source` and `destination` must have the same number of elements")
        )
    moved, rest = (
        dict(zip(destinations, sources, strict=True)),
        iter(reductions.without(range(a.ndim), sources)),
    )
    return transpose(a, [moved[axis] if axis in moved else next(rest) for axis in range(a.ndim)])


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    rank = a.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new, sizes = normalize_axis_tuple(axis, rank), iter(a.type.shape)
    return _reshaped(a, tuple(1 if i in new else next(sizes) for i in range(rank)))


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    shape = a.type.shape
    named = normalize_axis_tuple(axis, a.ndim) if axis is not None and shape else range(a.ndim)
    ones = tuple(i for i in named if guards.equal(shape[i], 1))
    axes = (
        ones
        if axis is None or (not shape and axis in (0, -1))
        else normalize_axis_tuple(axis, a.ndim)
    )
    if not set(axes) <= set(ones):
        raise ValueError(
            located("cannot select an axis to squeeze out which has size not equal to one")
        )
    return _reshaped(a, reductions.without(shape, axes))


def _fits(shape: Shape, target: Shape) -> None:
    if not same_shape(broadcast_shapes(shape, target), target):
        raise ValueError(located(f"cannot broadcast shape {shown(shape)} to {shown(target)}"))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: Fixed = False) -> Any:
    target = _nonnegative_sizes(shape)
    _fits(array.type.shape, target)
    return wrap_view(_as_array(array), lambda x: reductions.broadcast(x, shape=target))


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return wrap(reshaped(lift(roll(a.flatten(), shift, 0)), a.type.shape), Form.ARRAY)
    x, shifts = lift(a), _sizes(shift)
    axes = normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)
    for which, along in np.broadcast(range(len(shifts)), axes):
        size, amount = shape_of(x)[along], shifts[which]
        if guards.is_late(size):
            x = slicing.roll(x, shift=amount % dims.maximum(size, 1), axis=int(along))
            continue
        if guards.equal(size, 0):
            continue
        if bounds.unknowns(amount):
            amount %= size
        if not guards.at_least(amount, 0):
            amount += size
        if not (guards.at_least(amount, 0) and guards.at_least(size, amount)):
            amount %= size
        x = slicing.roll(x, shift=amount, axis=int(along))
    return wrap(x, Form.ARRAY)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: Fixed = False, writeable: Fixed = False
) -> Any:
    sizes = _nonnegative_sizes(window_shape)
    axes = (
        tuple(range(x.ndim))
        if axis is None
        else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    )
    if len(axes) != len(sizes):
        raise ValueError(located("window_shape must have one size for each axis"))
    room: list[Dim] = list(x.type.shape)
    for along, size in zip(axes, sizes, strict=True):
        if not guards.at_least(room[along], size):
            raise ValueError(located("window shape cannot be larger than input array shape"))
        room[along] -= size - 1
    return wrap_view(_as_array(x), lambda x: windows(x, sizes=sizes, axes=axes) if axes else x)


def _join(parts: Sequence[Array], axis: int, dtype: Any) -> Any:
    if not shape_of(parts[0]):
        raise ValueError(located("zero-dimensional arrays cannot be concatenated"))
    axis = normalize_axis_index(axis, len(shape_of(parts[0])))
    for part in parts:
        first, own = shape_of(parts[0]), shape_of(part)
        if len(own) != len(first) or not same_shape(
            replaced(own, axis, 0), replaced(first, axis, 0)
        ):
            raise ValueError(
                located(f"cannot join shapes {shown(first)} and {shown(own)} along axis {axis}")
            )
    dtypes = [type_of(part).dtype for part in parts]
    dtype = supported_dtype(np.result_type(*set(dtypes)) if dtype is None else dtype)
    if not all(np.can_cast(own, dtype, "same_kind") for own in dtypes):
        raise TypeError(located(f"cannot cast every array to {dtype} under the rule 'same_kind'"))
    return wrap(slicing.concatenate(*(as_dtype(part, dtype) for part in parts), axis=axis))


def _in_blocks(arrays: Any, axis: int, rank: int = 0) -> Iterator[Array]:
    """Each array with at least that rank. Those that a compiled loop has appended come as one."""
    is_array = isinstance(arrays, ArrayTracer)
    for block, is_run in [(arrays, True)] if is_array else blocks(list(arrays)):
        x = lift(block)
        own = shape_of(x)[is_run:]
        own = with_rank(own, rank)
        if is_run and own:
            count, at = shape_of(x)[0], normalize_axis_index(axis, len(own))
            order = (*range(1, at + 1), 0, *range(at + 1, len(own) + 1))
            x, own = (
                transposed(reshaped(x, (count, *own)), order),
                replaced(own, at, count * own[at]),
            )
        yield reshaped(x, own) if own or not is_run else lift(block[0])


@implements(np.concatenate)
def concatenate(
    arrays: Any, axis: Any = 0, out: None = None, *, dtype: Any = None, casting: Fixed = "same_kind"
) -> Any:
    if axis is not None:
        return _join([*_in_blocks(arrays, axis)], axis, dtype)
    operands = [operand(array) for array in arrays]
    common = supported_dtype(result_dtype(*operands))
    parts = [cast_operand(x, common, operand_shape(x)) for x in operands]
    return _join([reshaped(part, (type_of(part).size,)) for part in parts], 0, dtype)


@implements(np.stack)
def stack(
    arrays: Any, axis: int = 0, out: None = None, *, dtype: Any = None, casting: Fixed = "same_kind"
) -> Any:
    if (isinstance(arrays, ArrayTracer) or any(type(x) is Row for x in arrays)) and dtype is None:
        return moveaxis(as_array(arrays), 0, axis).copy()
    parts = [lift(array) for array in arrays]
    shape = shape_of(parts[0])
    if not all(same_shape(shape_of(part), shape) for part in parts):
        raise ValueError(located("all input arrays must have the same shape"))
    axis = normalize_axis_index(axis, len(shape) + 1)
    return _join([reshaped(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis, dtype)


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None, casting: Fixed = "same_kind") -> Any:
    return _join([*_in_blocks(tup, 0, 2)], 0, dtype)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None, casting: Fixed = "same_kind") -> Any:
    axis = int(as_array(tup[0]).ndim > 1)
    return _join([*_in_blocks(tup, axis, 1)], axis, dtype)


@implements(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Fixed = "K",
    subok: Fixed = True,
    shape: Any = None,
) -> Any:
    fill, sizes = operand(fill_value), a.type.shape if shape is None else _nonnegative_sizes(shape)
    _fits(operand_shape(fill), sizes)
    if shape is not None:
        require_memory(Type(np.dtype(a.dtype if dtype is None else dtype), sizes))
    value = cast_operand(fill, supported_dtype(a.dtype if dtype is None else dtype), sizes)
    return writable(wrap(value, Form.ARRAY))


def _filled_like(value: int) -> Callable[..., Any]:
    def like(
        a: Any, dtype: Any = None, order: Fixed = "K", subok: Fixed = True, shape: Any = None
    ) -> Any:
        return full_like(a, value, dtype, shape=shape)

    return like


implements(np.zeros_like, np.empty_like)(_filled_like(0))
implements(np.ones_like)(_filled_like(1))
