"""Tracers for arrays, with the operators, attributes and methods of an ndarray."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from nbtrace.autodiff.taped import Taped
from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import (
    CUDA,
    Array,
    current_interpreter,
    device_of,
)
from nbtrace.frontend.tracers.cells import REBIND, Cell
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.dispatch import dispatch
from nbtrace.frontend.tracers.numbers import python_size
from nbtrace.frontend.tracers.plain_ops import expanded, taped_element, taped_result, with_element
from nbtrace.frontend.tracers.tracer import HASHING, Form
from nbtrace.ir import guards
from nbtrace.ir.types import DType
from nbtrace.runtime.exchange import interface_of

# Each in-place operator, and the plain one.
IN_PLACE = {
    getattr(operator, f"i{name.rstrip('_')}"): getattr(operator, name)
    for name in "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift".split()  # noqa: SIM905
}


# Whether `** 2` of bools is `np.square`, as it is only in some versions of NumPy.
_SQUARES_BOOLS = np.square(np.ones(1, bool)).dtype == (np.ones(1, bool) ** 2).dtype


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: dispatch(function, (self, *args), kwargs)


def _part_setter(part: Callable[[Any], Any]) -> Callable[[Any, Any], None]:
    def set_part(self: ArrayTracer, value: Any) -> None:
        if self.is_scalar:
            raise AttributeError(located(f"`{part.__name__}` of a scalar is not writable"))
        if part is np.imag and not self.type.is_complex:
            raise TypeError(located("array does not have imaginary part to set"))
        part(self)[...] = value

    return set_part


def _refuse_to_set(name: str) -> None:
    raise unsupported(f"setting `{name}` of an array cannot be traced.", REBIND)


def _read_only(name: str) -> property:
    """An attribute that NumPy lets one set."""
    return property(lambda self: self.__getattr__(name), lambda self, _: _refuse_to_set(name))


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: ArrayTracer, other: Any) -> Any:
        if self.is_scalar:
            return NotImplemented  # scalars are immutable: Python rebinds the name instead
        return dispatch(function, (self, other), {})

    return method


class ArrayTracer(Cell):
    _exports: Collection[Array] = ()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` must answer as for the real thing, or user code would take another path."""
        return {Form.ARRAY: np.ndarray, Form.TENSOR: type(self)}.get(self.form) or self.dtype.type

    # What is known while tracing

    @property
    def is_constant(self) -> bool:
        root = self.root if self.viewing else self
        if type(self) is not ArrayTracer or type(root._value) is not np.ndarray:
            return False
        return type(self.value) is np.ndarray

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @dtype.setter
    def dtype(self, _: Any) -> None:
        _refuse_to_set("dtype")

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(python_size, self.type.shape))

    @shape.setter
    def shape(self, shape: Any) -> None:
        if not self._is_private:
            _refuse_to_set("shape")
        self._value = ArrayTracer(self.value).reshape(shape).value

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    size = property(lambda self: python_size(self.type.size))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: python_size(self.type.nbytes))
    strides, data = map(_read_only, ("strides", "data"))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return guards.concrete(self.type.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return (self[i] for i in range(len(self)))

    # What needs the value

    def item(self, *index: int) -> Any:
        return dispatch(np.ndarray.item, (self, *index), {})

    def exported(self) -> Any:
        """The value, for another library to read where it is."""
        return self._known_value("handing it to another library", "Do that outside.", True)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if device_of(self._value) != CUDA:
            raise AttributeError("only an array on the GPU has __cuda_array_interface__")
        # A consumer keeps only this object alive, and a write would give it other memory.
        self._exports = {*self._exports, value := self.exported()}
        return interface_of(value)

    def __hash__(self) -> int:
        if self.form is Form.ARRAY:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self.concrete(HASHING, "Use a Python int or a string as the key.", True).item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.concrete("round()", "Use np.rint.")[()], digits)

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    # Indexing and attributes

    def __setitem__(self, key: Any, new: Any) -> None:
        if self.form is Form.ARRAY and (written := with_element(self, key, new)):
            self.write(written)
        else:
            dispatch(operator.setitem, (self, key, new), {})

    def __getitem__(self, key: Any) -> Any:
        if element := taped_element(self, key):
            return self._like(element)
        return dispatch(operator.getitem, (self, key), {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        attribute = getattr(np.ndarray, name)
        if callable(attribute):
            return lambda *args, **kwargs: dispatch(attribute, (self, *args), kwargs)
        return dispatch(attribute.__get__, (self,), {})

    def __array_namespace__(self, **version: Any) -> Any:
        return np.empty(0).__array_namespace__(**version)

    @property
    def _is_private(self) -> bool:
        """Whether the function has made it, in this very block, and no other array shares it."""
        trace = current_trace()
        is_input = trace and any(x.tracer is self for x in trace.effects.arrays)
        is_shared = self.viewing or self._has_views or self.maybe_same or self.protected_as
        is_here = self.interpreter.scope is current_interpreter().scope
        return (
            type(self) is ArrayTracer
            and self.form is Form.ARRAY
            and is_here
            and not (is_input or is_shared)
        )

    # Operators and methods

    __iadd__, __isub__, __imul__, __itruediv__, __ifloordiv__, __imod__, __ipow__ = map(
        _in_place, list(IN_PLACE)[:7]
    )
    __imatmul__, __iand__, __ior__, __ixor__, __ilshift__, __irshift__ = map(
        _in_place, list(IN_PLACE)[7:]
    )

    def _like(self, value: Array) -> ArrayTracer:
        """The result of an op on it, which is a scalar if it has no dimensions."""
        return ArrayTracer(value, Form.ARRAY if value.type.shape else Form.SCALAR)

    def _operate(self, ufunc: np.ufunc, python: Callable[..., Any], *operands: Any) -> Any:
        if result := taped_result(ufunc, operands, self):
            return self._like(result)
        if type(self._value) is Taped and (result := expanded(ufunc, operands, {})) is not None:
            return result
        return super()._operate(ufunc, python, *operands)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and (result := taped_result(ufunc, inputs, self)):
            return self._like(result)
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def __pow__(self, other: Any) -> Any:
        is_square = type(other) is int and other == 2 and self.form is not Form.SCALAR
        if is_square and (_SQUARES_BOOLS or self.dtype.kind != "b"):
            return self.__array_ufunc__(np.square, "__call__", self)
        return super().__pow__(other)

    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, argmax, argmin = map(_method, (np.max, np.min, np.argmax, np.argmin))
    any, all, cumsum, dot = map(_method, (np.any, np.all, np.cumsum, np.dot))
    ravel, squeeze, swapaxes, take = map(_method, (np.ravel, np.squeeze, np.swapaxes, np.take))
    argsort, argpartition, cumprod = map(_method, (np.argsort, np.argpartition, np.cumprod))
    choose, diagonal, nonzero, put = map(_method, (np.choose, np.diagonal, np.nonzero, np.put))
    repeat, round, trace = map(_method, (np.repeat, np.round, np.trace))
    searchsorted = _method(np.searchsorted)
    T, mT = (property(_method(f)) for f in (np.transpose, np.matrix_transpose))
    real, imag = (property(_method(f), _part_setter(f)) for f in (np.real, np.imag))

    def conjugate(self) -> Any:
        return np.conjugate(self) if self.type.is_complex else self

    conj = conjugate

    @property
    def flat(self) -> Any:
        return _Flat(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        self.flat[:] = values

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return dispatch(np.reshape, (self, shape[0] if len(shape) == 1 else shape), kwargs)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def clip(self, min: Any = None, max: Any = None, **kwargs: Any) -> Any:
        return dispatch(np.clip, (self, min, max), kwargs)

    def astype(self, dtype: Any, *, casting: Any = "unsafe", **kwargs: Any) -> Any:
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(located(f"cannot cast {self.dtype} to {dtype} by the rule {casting!r}"))
        return dispatch(np.astype, (self, dtype), kwargs)

    def flatten(self, order: str = "C") -> Any:
        return dispatch(np.ravel, (self, order), {}).copy()

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return dispatch(np.compress, (condition, self, *args), kwargs)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, *args, **kwargs)

    view = _method(np.ndarray.view)

    def tolist(self) -> Any:
        return dispatch(np.ndarray.tolist, (self,), {})

    def fill(self, value: Any) -> None:
        self[...] = value

    def copy(self, order: str = "C") -> Any:
        if order not in ("C", "K", "F"):
            raise unsupported(f"order={order!r} of copy cannot be traced.", 'Use "C" or "F".')
        if order == "F" and self.ndim > 1:
            return self.T.copy().T
        own = self.astype(self.dtype)
        if order != "K" and isinstance(own, ArrayTracer):
            own.is_contiguous, own.shadow = True, None
        return own

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.copy("K")


class _Flat:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        return self._array.size

    def __getitem__(self, key: Any) -> Any:
        return self._array.flatten()[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        self._array.put(ArrayTracer(np.arange(len(self)))[key], values)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._array, dtype).flatten()
