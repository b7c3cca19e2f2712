"""`x[key]`: integers, slices, None and an ellipsis make a view, and index arrays gather from it."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.frontend.arrays import ArrayTracer
from nbtrace.frontend.conversion import (
    broadcast_shapes,
    form_of,
    lift,
    operand_shape,
    shown,
    wrap,
    wrap_view,
)
from nbtrace.frontend.dispatch import implements
from nbtrace.frontend.numbers import Size, as_dim
from nbtrace.frontend.tracer import Form, Tracer
from nbtrace.ir import dims, guards
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.types import BOOL, INDEX
from nbtrace.ops.elementwise import as_dtype
from nbtrace.ops.indexing import gather, out_of_bounds, wrap_index
from nbtrace.ops.reductions import broadcast_to
from nbtrace.ops.shapes import reshaped, transposed
from nbtrace.ops.slicing import slice_
from nbtrace.runtime.exchange import is_foreign


class _Indices:
    """An index array, or a mask until it is replaced by one of them for each of its axes."""

    def __init__(self, value: Array, is_integer: bool = False) -> None:
        self.is_integer = is_integer  # a traced integer, which like a plain one gives a view
        self.value, self.is_mask = value, type_of(value).dtype == BOOL
        self.axes = len(shape_of(value)) if self.is_mask else 1


def _entry(item: Any) -> Any:
    """None, an ellipsis, a slice, a dim or `_Indices`."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if type(item) in (int, Size) or (not isinstance(item, Tracer) and isinstance(item, np.integer)):
        return as_dim(item)
    if isinstance(item, list | tuple | range) and not np.size(item):
        item = np.array(item, INDEX)
    if not isinstance(item, Tracer):
        item = wrap(lift(item)) if is_foreign(item) else np.asanyarray(item)
    dtype = item.type.dtype if isinstance(item, Tracer) else item.dtype
    if dtype.kind not in "biu":
        raise IndexError(
            located("only integers, slices, `...`, None and integer or boolean arrays are indices")
        )
    if dtype == BOOL and isinstance(item, Tracer):
        use = "the shape of `x[mask]` depends on the data: it"
        item = item.concrete(
            use, "Use np.where(mask, x, 0), or partial_trace to run this function eagerly."
        )
    if dtype == BOOL and not item.ndim:
        raise unsupported("a single bool as an index cannot be traced.", "Use None, or a slice.")
    return _Indices(lift(item), is_integer=form_of(item) in (Form.SCALAR, Form.WEAK))


def _range(part: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The start, count and step of a slice, as `slice.indices` has them."""
    step = 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise ValueError(located("slice step cannot be zero"))
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: Dim) -> Dim:
        if bound is None:
            return default
        position = as_dim(bound)
        if guards.at_least(position, 0):
            return position if guards.at_least(high, position) else high
        return position + size if guards.at_least(position + size, low) else low

    start = clamped(part.start, low if step > 0 else high)
    stop = clamped(part.stop, high if step > 0 else low)
    span = stop - start if step > 0 else start - stop
    if span == 0 or not guards.at_least(span, 0):
        return 0, 0, 1
    return start, dims.ceil_divide(span, abs(step)), step


def _position(index: Dim, size: Dim, axis: int) -> Dim:
    position = index if guards.at_least(index, 0) else index + size
    if not (guards.at_least(position, 0) and guards.at_least(size - 1, position)):
        numbers = map(guards.current_value, (index, size))
        raise IndexError(located(out_of_bounds(axis).format(*numbers)))
    return position


def _checked(indices: Array, size: Dim, axis: int) -> Array:
    if not (isinstance(indices, np.ndarray) and isinstance(size, int)):
        return wrap_index(as_dtype(indices, INDEX), size=size, axis=axis)
    try:
        return wrap_index.compute([indices.astype(INDEX)], {"size": size, "axis": axis})[0]
    except IndexError as error:
        raise IndexError(located(str(error))) from None


def _one_per_axis(entries: list[Any], shape: Shape) -> list[Any]:
    """Spell out the ellipsis and the masks, so that each entry but None takes one axis."""
    taken = sum(getattr(e, "axes", 1) for e in entries if e is not None and e is not Ellipsis)
    if taken > len(shape):
        message = (
            f"too many indices: the array is {len(shape)}-dimensional, but {taken} were indexed"
        )
        raise IndexError(located(message))
    ellipses = sum(entry is Ellipsis for entry in entries)
    if ellipses > 1:
        raise IndexError(located("an index can only have a single ellipsis ('...')"))
    spelt: list[Any] = []
    for entry in entries if ellipses else [*entries, Ellipsis]:
        if entry is Ellipsis:
            spelt += [slice(None)] * (len(shape) - taken)
        elif isinstance(entry, _Indices) and entry.is_mask:
            covered = shape[sum(e is not None for e in spelt) :][: entry.axes]
            if not all(map(guards.equal, covered, entry.value.shape)):
                message = (
                    f"a mask of shape {entry.value.shape} does not match axes {shown(covered)}"
                )
                raise IndexError(located(message))
            spelt += map(_Indices, np.nonzero(entry.value))
        else:
            spelt.append(entry)
    return spelt


def _entries(key: Any) -> list[Any]:
    return [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]


def _reader(entries: list[Any], shape: Shape) -> Callable[[Array], Array]:
    """Check a key against a shape, and return the function that applies it."""
    ranges: list[tuple[Dim, Dim, int]] = []
    view_shape: list[Dim] = []
    arrays: dict[int, Array] = {}  # by their axis in the view
    for entry in _one_per_axis(entries, shape):
        if entry is None:
            view_shape.append(1)
            continue
        axis = len(ranges)
        if isinstance(entry, _Indices):
            arrays[len(view_shape)] = _checked(entry.value, shape[axis], axis)
            entry = slice(None)
        if isinstance(entry, slice):
            ranges.append(_range(entry, shape[axis]))
            view_shape.append(ranges[-1][1])
        else:
            ranges.append((_position(entry, shape[axis], axis), 1, 1))

    def view(x: Array) -> Array:
        if ranges != [(0, size, 1) for size in shape]:
            starts, counts, steps = zip(*ranges, strict=True)
            x = slice_(x, starts=starts, steps=steps, shape=counts)
        return reshaped(x, view_shape)

    if not arrays:
        return view
    common = broadcast_shapes(*map(shape_of, arrays.values()), error=IndexError)
    others = [axis for axis in range(len(view_shape)) if axis not in arrays]
    # The gathered axes stay first, unless the index arrays and integers stand together in the key.
    marks = "".join(
        "-" if e is None or e is Ellipsis or isinstance(e, slice) else "i" for e in entries
    )
    place = 0 if "-" in marks.strip("-") else min(arrays)
    rest = range(len(common), len(common) + len(others))

    def gathered(x: Array) -> Array:
        indices = (broadcast_to(index, common) for index in arrays.values())
        x = gather(transposed(view(x), [*arrays, *others]), *indices)
        return transposed(x, [*rest[:place], *range(len(common)), *rest[place:]])

    return gathered


@implements(operator.getitem)
def getitem(a: ArrayTracer, key: Any) -> Any:
    entries = _entries(key)
    read = _reader(entries, a.type.shape)
    form = Form.ARRAY if any(entry is Ellipsis for entry in entries) else Form.SCALAR
    if not all(entry.is_integer for entry in entries if isinstance(entry, _Indices)):
        return wrap(read(lift(a)), form)
    result = wrap_view(a, read, form)
    if isinstance(result, ArrayTracer):
        if form is Form.SCALAR and not result.ndim:
            result.view = None  # an element is a copy, even as a Tensor
        takes_rows = len(entries) == 1 and getattr(entries[0], "step", None) is None
        result.is_contiguous = a.is_contiguous and takes_rows
    return result


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: None = None, mode: str = "raise") -> Any:
    if axis is None:
        a, axis = a.flatten(), 0
    if not isinstance(indices, Tracer):
        indices = np.asarray(indices, None if np.size(indices) else INDEX)
    indices = wrap(lift(indices))
    if indices.dtype.kind == "f":
        raise TypeError(located("indices must be integers"))
    key = (slice(None),) * normalize_axis_index(axis, a.ndim) + (indices.astype(INDEX),)
    return wrap(_reader(_entries(key), operand_shape(a))(lift(a)))
