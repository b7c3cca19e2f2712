"""`x[key]`: integers, slices, None and an ellipsis make a view, and index arrays gather from it."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from nbtrace.core.errors import located, unsupported, user_location
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.frontend.overloads.numpy.table import implements
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import active_trace
from nbtrace.frontend.tracers.numbers import Size, as_dim, python_size
from nbtrace.frontend.tracers.sizes import as_index, is_late
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import (
    as_array,
    broadcast_shapes,
    form_of,
    lift,
    operand_shape,
    same_shape,
    shown,
    wrap,
    wrap_view,
)
from nbtrace.ir import bounds, dims, guards
from nbtrace.ir.dims import Dim, Expr, Shape
from nbtrace.ir.types import BOOL, INDEX
from nbtrace.ops.elementwise import as_dtype
from nbtrace.ops.indexing import gather, out_of_bounds, wrap_index
from nbtrace.ops.masking import compress
from nbtrace.ops.reductions import broadcast_to, spread, without
from nbtrace.ops.shapes import reshaped, transposed
from nbtrace.ops.slicing import slice_, sliced
from nbtrace.ops.sources import iota, size_as_array
from nbtrace.runtime.exchange import is_foreign


class _Indices:
    """An index array, or a mask until it is replaced by one of them for each of its axes."""

    def __init__(self, value: Array, is_integer: bool = False, is_in_range: bool = False) -> None:
        self.is_in_range = is_in_range
        self.is_integer = is_integer  # a traced integer, which like a plain one gives a view
        self.value, self.is_mask = value, type_of(value).dtype == BOOL
        self.axes = len(shape_of(value)) if self.is_mask else 1


def _entry(item: Any) -> Any:
    """None, an ellipsis, a slice, a dim or `_Indices`."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if type(item) in (int, Size) or (not isinstance(item, Tracer) and isinstance(item, np.integer)):
        return as_dim(item)
    if isinstance(item, list | tuple):
        item = as_array(item) if len(item) else np.array(item, INDEX)
    if isinstance(item, range):
        item = np.array(item, INDEX)
    if not isinstance(item, Tracer):
        item = wrap(lift(item)) if is_foreign(item) else np.asanyarray(item)
    dtype = item.type.dtype if isinstance(item, Tracer) else item.dtype
    if dtype.kind not in "biu":
        raise IndexError(
            located("only integers, slices, `...`, None and integer or boolean arrays are indices")
        )
    if dtype == BOOL and isinstance(item, Tracer) and not is_late(item):
        way_out = "Keep the shape with np.where, or put nt.trace around the whole function."
        item = item.concrete("the shape of `x[mask]` depends on values: it", way_out)
    if dtype == BOOL and not operand_shape(item):
        raise unsupported("two single bools as an index cannot be traced.", "Join them with `&`.")
    return _Indices(
        lift(item), is_integer=form_of(item) is not Form.ARRAY and not operand_shape(item)
    )


def _range(part: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The start, count and step of a slice, as `slice.indices` has them."""
    step = 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise ValueError(located("slice step cannot be zero"))
    if any([*map(is_late, (part.start, part.stop))]):
        return (*_late_range(part, size, step), step)
    if guards.is_late(size) and step > 0 and {type(part.start), type(part.stop)} <= {int, NoneType}:
        # In this form, `x[1:]` and `x[:-1]` have the same length.
        first, last = part.start or 0, size if part.stop is None else part.stop
        first = first if first >= 0 else dims.maximum(size + first, 0)
        last = size + last if (part.stop or 0) < 0 else dims.minimum(last, size)
        return first, dims.ceil_divide(dims.maximum(last - first, 0), step), step
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: Dim) -> Dim:
        if bound is None:
            return default
        position = as_dim(bound)
        if (is_forward := guards.decide(position, ">=")) is None:
            position += size * dims.minimum(dims.maximum(-position, 0), 1)
            return dims.minimum(dims.maximum(position, low), high)
        if is_forward:
            return position if _at_least(high, position) else _smaller(position, high)
        return (
            position + size
            if _at_least(position + size, low)
            else -_smaller(-position - size, -low)
        )

    start = clamped(part.start, low if step > 0 else high)
    stop = clamped(part.stop, high if step > 0 else low)
    span = stop - start if step > 0 else start - stop
    if span == 0 or (has_elements := guards.decide(span, ">=")) is False:
        return 0, 0, 1
    return start, dims.ceil_divide(span if has_elements else dims.maximum(span, 0), abs(step)), step


def _late_range(part: slice, size: Dim, step: int) -> tuple[Dim, Dim]:
    """The start and the count, where a bound is a value."""
    trace, ends = active_trace(), (part.start, part.stop)
    low, high = map(python_size, (0, size) if step > 0 else (-1, size - 1))

    def clamped(bound: Any, default: Any) -> Any:
        if bound is None:
            return wrap(as_index(default))
        position = wrap(as_index(bound))
        return np.clip(np.where(position < 0, position + python_size(size), position), low, high)

    start, stop = map(clamped, ends, (low, high) if step > 0 else (high, low))
    count = np.maximum((stop - start + step - (1 if step > 0 else -1)) // step, 0)
    if isinstance(size, int) and all(getattr(x, "source", True) for x in ends):
        # Each call knows these bounds before it runs. The length of a batch seldom changes.
        sources = (getattr(x, "source", None) or trace.recorder.constant("", x) for x in ends)
        label = f"the length of the slice at {user_location()}"
        length = trace.recorder.call(label, functools.partial(_length, size, step), *sources)
        count = trace.inputs.number(length)
    is_from_zero = part.start is None and step > 0
    first = 0 if is_from_zero else trace.late.size_of(lift(np.maximum(start, 0)), size)
    return first, count if type(count) is int else trace.late.size_of(lift(count), size)


def _length(size: int, step: int, start: Any, stop: Any) -> int:
    return len(range(size)[start:stop:step])


def _at_least(a: Dim, b: Dim) -> bool:
    return bool(guards.decide(a - b, ">="))


def _smaller(a: Dim, b: Dim) -> Dim:
    return b if _at_least(a, b) else dims.minimum(a, b)


def _position(index: Dim, size: Dim, axis: int) -> Dim | None:
    """None if only each step of a loop can tell."""
    position = index + size if guards.decide(index, ">=") is False else index
    if _at_least(position, 0) and _at_least(size - 1, position):
        return position
    if bounds.unknowns(position, size):
        return None
    raise IndexError(located(out_of_bounds(axis).format(*map(guards.current_value, (index, size)))))


def _checked(indices: Array, size: Dim, axis: int) -> Array:
    if not (isinstance(indices, np.ndarray) and isinstance(size, int)):
        return wrap_index(as_dtype(indices, INDEX), size=size, axis=axis)
    try:
        return wrap_index.compute([indices.astype(INDEX)], {"size": size, "axis": axis})[0]
    except IndexError as error:
        raise IndexError(located(str(error))) from None


def require_fit(mask: Array, covered: Shape) -> None:
    if not same_shape(covered, shape_of(mask)):
        message = f"a mask of shape {shown(shape_of(mask))} does not match axes {shown(covered)}"
        raise IndexError(located(message))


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
            require_fit(entry.value, covered)
            is_known = type(entry.value) is np.ndarray
            found = np.nonzero(entry.value if is_known else ArrayTracer(entry.value))
            spelt += (_Indices(x if is_known else lift(x), is_in_range=True) for x in found)
        else:
            spelt.append(entry)
    return spelt


def _entries(key: Any) -> list[Any]:
    return [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]


class Key:
    """A key that has been checked against a shape.

    Attributes:
        arrays: Its index arrays, by their axis in the view that the other entries make.
        common: Their shape.
        shape: Of what it selects.
        gathered_axis: Where those arrays' axis is in what `indices` select.
    """

    def __init__(self, key: Any, shape: Shape) -> None:
        self.entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
        self.is_view = all(e.is_integer for e in self.entries if isinstance(e, _Indices))
        self.arrays: dict[int, Array] = {}
        self.whole = shape
        self._view_shape: list[Dim] = []
        self._ranges: list[tuple[Dim, Dim, int]] = []
        self._view_axes: list[int | None] = []  # for each axis, unless an integer takes it away
        for entry in _one_per_axis(self.entries, shape):
            if entry is None:
                self._view_shape.append(1)
                continue
            axis = len(self._ranges)
            if isinstance(entry, int | Expr):
                position = _position(entry, shape[axis], axis)
                entry = _Indices(size_as_array(entry)) if position is None else position
            if isinstance(entry, _Indices):
                own = entry.value if entry.is_in_range else _checked(entry.value, shape[axis], axis)
                self.arrays[len(self._view_shape)] = own
                entry = slice(None)
            self._view_axes.append(len(self._view_shape) if isinstance(entry, slice) else None)
            if isinstance(entry, slice):
                self._ranges.append(_range(entry, shape[axis]))
                self._view_shape.append(self._ranges[-1][1])
            else:
                self._ranges.append((entry, 1, 1))
        self.common = broadcast_shapes((), *map(shape_of, self.arrays.values()), error=IndexError)
        self._others = [axis for axis in range(len(self._view_shape)) if axis not in self.arrays]
        # The gathered axes stay first, unless the index arrays and integers stand together.
        marks = "".join("i" if isinstance(e, _Indices | int | Expr) else "-" for e in self.entries)
        self.place = 0 if "-" in marks.strip("-") else min(self.arrays, default=0)
        rest = [self._view_shape[axis] for axis in self._others]
        self.shape = (*rest[: self.place], *self.common, *rest[self.place :])
        self.indexed_sizes = tuple(self._view_shape[axis] for axis in self.arrays)
        self.gathered_axis = sum(axis in self._others[: self.place] for axis in self._view_axes)

    def read(self, x: Array) -> Array:
        if self.arrays and not self.common:  # whose gradient then goes straight to its place
            return reshaped(gather(x, *self.indices()[0]), self.shape)
        if self._ranges != [(0, size, 1) for size in self.whole]:
            starts, counts, steps = zip(*self._ranges, strict=True)
            x = slice_(x, starts=starts, steps=steps, shape=counts)
        x = reshaped(x, self._view_shape)
        if not self.arrays:
            return x
        indices = (broadcast_to(index, self.common) for index in self.arrays.values())
        x = gather(transposed(x, [*self.arrays, *self._others]), *indices)
        count, rest = len(self.common), range(len(self.common), len(self.shape))
        return transposed(x, [*rest[: self.place], *range(count), *rest[self.place :]])

    def indices(self) -> tuple[list[Array], Shape]:
        """An index array for each axis but the whole ones at the end, and what they select.

        That has one axis for all of the index arrays', and none for a `None`.
        """
        axes = list(range(len(self.whole)))
        slices = [a for a in axes if self._view_axes[a] in self._others]
        first = self.gathered_axis
        sizes = [self._ranges[a][1] for a in slices]
        shape = (*sizes[:first], *[dims.product(self.common)] * bool(self.common), *sizes[first:])
        while axes[-1] in slices[first:] and self._ranges[axes[-1]] == (0, self.whole[axes[-1]], 1):
            axes.pop()
        leading = shape[: len(shape) - len(self.whole) + len(axes)]

        def index(axis: int) -> Array:
            start, count, step = self._ranges[axis]
            if (own := self.arrays.get(self._view_axes[axis])) is not None:  # type: ignore[arg-type]
                if not self.common:
                    return broadcast_to(own, leading)
                along, own = first, reshaped(broadcast_to(own, self.common), (shape[first],))
            elif axis in slices:
                along = slices.index(axis) + (bool(self.common) and axis in slices[first:])
                own = sliced(iota(shape=(self.whole[axis],)), 0, start, count, step)
            else:
                return broadcast_to(size_as_array(start), leading)
            return spread(own, without(range(len(leading)), (along,)), leading)

        return [*map(index, axes)], shape


def is_basic(item: Any) -> bool:
    if type(item) in (int, Size) or item is None or item is Ellipsis:
        return True
    return not isinstance(item, Tracer) and isinstance(item, slice | np.integer)


class Selection:
    """A key with one mask that only the program knows, among slices and integers.

    Attributes:
        rest: The key with whole slices in the place of the mask.
        axes: Where the mask's axes are in what that selects.
        order: All of its axes, with those first.
        place: Where the mask's one axis is in what the key itself selects.
    """

    def __init__(self, items: Sequence[Any], at: int, shape: Shape) -> None:
        self.mask = mask = items[at].value
        rank = len(shape_of(mask))
        self.rest = Key((*items[:at], *[slice(None)] * rank, *items[at + 1 :]), shape)
        before, after = (
            sum(item is None or isinstance(item, slice) for item in side)
            for side in (items[:at], items[at + 1 :])
        )
        if any(item is Ellipsis for item in items[:at]):
            before = len(self.rest.shape) - after - rank
        require_fit(mask, self.rest.shape[before : before + rank])
        self.axes = tuple(range(before, before + rank))
        self.order = (*self.axes, *without(range(len(self.rest.shape)), self.axes))
        marks = "".join("-" if x is None or x is ... or type(x) is slice else "i" for x in items)
        self.place = 0 if "-" in marks.strip("-") else before

    @staticmethod
    def of(key: Any, shape: Shape, is_unknown: Callable[[Any], bool]) -> "Selection | None":
        items = key if isinstance(key, tuple) else (key,)
        others = [at for at, item in enumerate(items) if not is_basic(item)]
        if len(others) != 1 or not isinstance(mask := items[others[0]], ArrayTracer):
            return None
        is_mask = mask.dtype == BOOL and mask.ndim and is_unknown(mask)
        return Selection(items, others[0], shape) if is_mask else None

    def moved(self) -> list[int]:
        """The order that takes the selected elements from the first axis to their place."""
        others = range(1, len(self.order) - len(self.axes) + 1)
        return [*others[: self.place], 0, *others[self.place :]]

    def read(self, x: Array) -> Array:
        size = active_trace().late.count_of(self.mask)
        selected = compress(transposed(self.rest.read(x), self.order), self.mask, size=size)
        return transposed(selected, self.moved())


def without_single_bool(a: Any, key: Any) -> tuple[Any, Any]:
    """A single bool selects from a new axis of length 1. This gives the view with that axis."""
    items = key if isinstance(key, tuple) else (key,)
    is_bool = [
        type(x) is bool or (getattr(x, "dtype", None) == BOOL and not np.ndim(x)) for x in items
    ]
    if sum(is_bool) != 1:
        return a, key
    before, mask, after = items[: (at := is_bool.index(True))], items[at], items[at + 1 :]
    is_from_end = any(x is Ellipsis for x in before)
    entries = _entries(after if is_from_end else before)
    taken = (slice(None),) * sum(getattr(x, "axes", 1) for x in entries if x is not None)
    wider = a[(..., None, *taken) if is_from_end else (*taken, None, ...)]
    return wider, (*before, as_array(mask).reshape(1), *after)


@implements(operator.getitem)
def getitem(a: ArrayTracer, key: Any) -> Any:
    a, key = without_single_bool(a, key)
    if selection := Selection.of(key, a.type.shape, is_late):
        return wrap(selection.read(lift(a)))
    own = Key(key, a.type.shape)
    form = Form.ARRAY if any(entry is Ellipsis for entry in own.entries) else Form.SCALAR
    if not own.is_view or (form is Form.ARRAY and getattr(a, "form", None) is Form.SCALAR):
        return wrap(own.read(lift(a)), form)
    result = wrap_view(a, own.read, form)
    if isinstance(result, ArrayTracer):
        if form is Form.SCALAR and not result.ndim:
            result.viewing = None  # an element is a copy, even as a Tensor
        takes_rows = len(own.entries) == 1 and getattr(own.entries[0], "step", None) is None
        result.is_contiguous = a.is_contiguous and takes_rows
    return result


def within(indices: Any, size: Any, mode: str) -> Any:
    """Indices as `take`, `put` and `choose` bring them into range."""
    if not isinstance(indices, Tracer) and not np.size(indices):
        indices = np.asarray(indices, INDEX)
    indices = as_array(indices)
    if indices.dtype.kind in "fc":
        raise TypeError(located("indices must be integers"))
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(located("mode must be one of 'clip', 'raise' or 'wrap'"))
    indices = indices.astype(INDEX)
    return (
        indices
        if mode == "raise"
        else indices % size
        if mode == "wrap"
        else indices.clip(0, size - 1)
    )


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: None = None, mode: str = "raise") -> Any:
    a = as_array(a)
    if axis is None or not a.ndim:
        a, axis = as_array(a.flatten()), axis or 0
    axis = normalize_axis_index(axis, a.ndim)
    key = (*[slice(None)] * axis, within(indices, a.shape[axis], mode))
    return wrap(Key(key, a.type.shape).read(lift(a)))
