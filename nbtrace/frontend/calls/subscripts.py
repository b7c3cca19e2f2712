"""`x[key]` where x is no tracer, but the key or what is stored may be traced."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.frontend.tracers import grown_lists
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.deferred import unwrapped
from nbtrace.frontend.tracers.dispatch import has_traced
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.unavailable import available, is_growing, is_grown
from nbtrace.frontend.tracers.values import as_array, form_of, lift, wrap

_JOINERS = (type(np.r_), type(np.c_))


def subscripted(x: Any) -> Any:
    return _Subscripted(x) if type(x) in (list, tuple, np.ndarray, *_JOINERS) else x


class _Subscripted:
    __slots__ = ("_items",)

    def __init__(self, items: Any) -> None:
        self._items = items

    def __getitem__(self, key: Any) -> Any:
        items = self._items
        if type(items) in _JOINERS:
            return _joined(items, key) if has_traced(key) else items[key]
        if is_grown(items):
            return grown_lists.subscript(items, key)
        if type(items) is np.ndarray:
            if not has_traced(key):
                return items[key]
            if items.dtype.kind in "OUS" and isinstance(key, Tracer):
                return items[key.concrete("an index of objects or text", "Index numbers.")[()]]
            table = as_array(items)
            table.protected_as = "a plain array at a traced index"
            return table[key]
        if is_growing(items):
            ends = (key.start, key.stop or -1) if isinstance(key, slice) else (key,)
            if not all(type(end) is int and -len(items) < end < 0 for end in ends):
                available(items)
        if issubclass(type(key), Tracer) and not key.is_settled and _are_alike(items):
            element = as_array(items)[key]
            if form_of(items[0]) is Form.WEAK:
                return wrap(lift(element), Form.WEAK)
            element.root.protected_as = "a list's item at a traced index"
            for item in items if form_of(items[0]) is not Form.SCALAR else ():
                if isinstance(item, ArrayTracer):
                    element.root.may_be(item.root)
            return element
        return items[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        holds_numbers = type(self._items) is np.ndarray and not _is_element_of_objects(
            self._items, key
        )
        if holds_numbers and (has_traced(key) or has_traced(value)):
            parts = [x for x in (value, key) if isinstance(x, Tracer)]
            if not parts or any(x.carries_gradient or not x.is_settled for x in parts):
                cause = (
                    "what is traced cannot be stored in a plain array from outside the function."
                )
                raise unsupported(cause, "Store it in a copy, or in an array from np.zeros.")
        available(self._items)[key] = value

    def __delitem__(self, key: Any) -> None:
        del available(self._items)[key]


def _is_element_of_objects(items: Any, key: Any) -> bool:
    """An array of objects that the function has made holds a tracer as a list would."""
    if items.dtype != object:
        return False
    places, trace = key if type(key) is tuple else (key,), current_trace()
    is_element = len(places) == items.ndim and all(type(x) is int for x in places)
    return is_element and not (trace and trace.inputs.is_outside(items))


class Updatable:
    """What `x` becomes in `x[key] += y` and `x.name += y`. It gives the operator an `operand`."""

    def __init__(self, holder: Any, operand: Callable[[Any], Any]) -> None:
        own = _Updated(holder) if issubclass(type(holder), ArrayTracer) else holder
        object.__setattr__(self, "parts", (own, holder, operand))

    def __getattribute__(self, name: str) -> Any:
        _, holder, operand = _parts(self)
        return operand(getattr(holder, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_parts(self)[1], name, unwrapped(value))

    def __getitem__(self, key: Any) -> Any:
        items, _, operand = _parts(self)
        return operand(items[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        _parts(self)[0][key] = unwrapped(value)


def _parts(updatable: Updatable) -> Any:
    return object.__getattribute__(updatable, "parts")


class _Updated:
    """`x[mask] += scalar` needs no array of the selected elements, whose shape is not known."""

    def __init__(self, array: Any, mask: Any = None) -> None:
        self._array, self._mask = array, mask

    def __getitem__(self, key: Any) -> Any:
        is_mask = issubclass(type(key), ArrayTracer) and key.dtype == bool and not key.is_settled
        if is_mask and key.ndim and key.shape == self._array.shape[: key.ndim]:
            return _Updated(self._array, key)
        return self._array[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if value is not None:
            self._array[key] = value

    def _update(self, other: Any, operation: Any) -> None:
        array, mask = self._array, self._mask
        if np.ndim(other) > array.ndim - mask.ndim:
            array[mask] = operation(array[mask], other)
        else:
            mask = mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim))
            array[...] = np.where(mask, operation(array.copy(), other), array)


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    _method = functools.partialmethod(_Updated._update, operation=getattr(operator, f"i{_name}"))
    setattr(_Updated, f"__i{_name}__", _method)


def _are_alike(items: Any) -> bool:
    """Whether they are numbers or arrays of one type, and so can be one array."""

    def kind(x: Any) -> Any:
        if isinstance(x, Tracer):
            return x.form, x.type.dtype, x.type.shape
        is_numeric = isinstance(x, int | float | complex | np.number | np.ndarray)
        return (form_of(x), np.result_type(x), np.shape(x)) if is_numeric else None

    return bool(items) and kind(items[0]) is not None and len({*map(kind, items)}) == 1


def _joined(joiner: Any, key: Any) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, str) for part in parts):
        raise unsupported(
            "np.r_ and np.c_ cannot be traced with a directive.", "Use np.concatenate."
        )
    parts = tuple(np.r_[x] if isinstance(x, slice) else x for x in parts)
    dtype = np.result_type(*(x if form_of(x) is Form.WEAK else as_array(x) for x in parts))
    arrays = [np.atleast_1d(as_array(part).astype(dtype)) for part in parts]
    return np.concatenate(arrays) if joiner is np.r_ else np.column_stack(arrays)
