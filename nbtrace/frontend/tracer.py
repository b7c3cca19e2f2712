"""The stand-in for an array that user code sees while it is traced or differentiated.

It only translates: each operator and method becomes the NumPy function of the same meaning, and
NumPy's dispatch protocols bring that back to the table in `dispatch`.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from nbtrace.autodiff.reverse import Taped
from nbtrace.core.errors import leaked_tracer, unsupported
from nbtrace.core.primitive import Array, current_interpreter, type_of
from nbtrace.frontend.dispatch import dispatch
from nbtrace.ir import dims, guards
from nbtrace.ir.dims import Dim
from nbtrace.ir.printer import format_type
from nbtrace.ir.types import INDEX, DType, Type
from nbtrace.ops.sources import size_as_array

PYTHON_TYPES = {"b": bool, "i": int, "f": float}


class Form(enum.Enum):
    """What the plain function would hold in a tracer's place."""

    ARRAY = "an ndarray"
    SCALAR = "a NumPy scalar"
    WEAK = "a Python number, which takes the dtype of the array that it meets"


class NeedsValue(BaseException):
    """Trace again with these Python float arguments static: Python code needs their values."""

    def __init__(self, positions: frozenset[int]) -> None:
        self.positions = positions


def python_operator(ufunc: np.ufunc, *operands: Any) -> Any:
    """The key in the dispatch table of operators among Python numbers."""


def assign(target: Any, value: Any) -> Any:
    """The key in the dispatch table of the store that ends an in-place operator."""


def _is_python_number(x: Any) -> bool:
    return x.form is Form.WEAK if isinstance(x, Tracer) else type(x) in (bool, int, float)


def _operate(ufunc: np.ufunc, *operands: Any) -> Any:
    if all(map(_is_python_number, operands)):
        return dispatch(python_operator, (ufunc, *operands), {})
    return ufunc(*operands)


def _unary(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self: _operate(ufunc, self)


def _binary(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    """The plain, reflected and in-place methods."""

    def plain(self: Tracer, other: Any) -> Any:
        # As ndarray does, leave the operator to a class that has opted out of ufuncs.
        declines = getattr(type(other), "__array_ufunc__", ...) is None
        return NotImplemented if declines else _operate(ufunc, self, other)

    def in_place(self: Tracer, other: Any) -> Any:
        if self.form is not Form.ARRAY:
            return NotImplemented  # scalars are immutable: Python rebinds the name instead
        return dispatch(assign, (self, ufunc(self, other)), {})

    return plain, lambda self, other: _operate(ufunc, other, self), in_place


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: dispatch(function, (self, *args), kwargs)


class Tracer:
    """
    Attributes:
        is_shared: Whether other arrays may share its memory, so that it must not be written to.
        origins: For a Python number, the float arguments that it follows from, if only those.
    """

    def __init__(
        self,
        value: Array,
        form: Form = Form.ARRAY,
        is_shared: bool = False,
        origins: frozenset[int] | None = None,
    ) -> None:
        self._value, self.form, self.is_shared, self.origins = value, form, is_shared, origins
        self.type: Type = type_of(value)
        self.interpreter = current_interpreter()

    @property
    def value(self) -> Array:
        if not self.interpreter.is_active:
            raise leaked_tracer()
        return self._value

    @value.setter
    def value(self, value: Array) -> None:
        self._value = value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` must answer as for the real thing, or user code would take another path."""
        if self.form is Form.ARRAY:
            return np.ndarray
        return self.dtype.type if self.form is Form.SCALAR else PYTHON_TYPES[self.dtype.kind]

    # What is known while tracing

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(python_size, self.type.shape))

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    size = property(lambda self: python_size(self.type.size))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: python_size(self.type.nbytes))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return guards.concrete(self.type.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        known = self._known()
        return f"Tracer({format_type(self.type) if known is None else known})"

    def __format__(self, spec: str) -> str:
        known = self._known()
        return repr(self) if known is None else format(known, spec)

    # What needs the value

    def _known(self) -> np.ndarray | None:
        """The value, if the program is running eagerly."""
        value = self._value
        while isinstance(value, Taped):
            value = value.primal
        return value if isinstance(value, np.ndarray) else None

    def _concrete(self, use: str, way_out: str, keeps_gradient: bool = False) -> np.ndarray:
        known = self._known() if self.value is not None else None
        if known is not None and not keeps_gradient:
            return known
        if self.origins:
            raise NeedsValue(self.origins)
        if known is None:
            raise unsupported(f"{use} needs a value that is not known while tracing.", way_out)
        way_out += " If no gradient should flow here, use nt.stop_gradient."
        raise unsupported(f"{use} would drop this value's gradient.", way_out)

    def __bool__(self) -> bool:
        way_out = "Use np.where(condition, a, b), np.maximum or np.minimum, or pass a Python bool."
        return bool(self._concrete("a branch on this array", way_out))

    def __int__(self) -> int:
        return int(self._concrete("int()", "Use x.astype(int), or pass a Python int."))

    def __index__(self) -> int:
        if self.dtype.kind == "f":
            raise TypeError(f"a {self.dtype} cannot be interpreted as an integer")
        way_out = (
            "Pass a Python int, or pass the indexed array as an argument so that it is traced."
        )
        return operator.index(self._concrete("a size, a slice or a plain index", way_out))

    def __float__(self) -> float:
        way_out = "Keep it as an array, and use np.* in place of math.*."
        return float(self._concrete("conversion to a Python number", way_out, keeps_gradient=True))

    def item(self) -> float:
        return self._concrete("item()", "Keep it as an array.", keeps_gradient=True).item()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        way_out = (
            "Use np.stack in place of np.array, drop np.asarray, and do not store into a plain "
            "array. To index a plain array with it, pass that array as an argument."
        )
        return self._concrete("conversion to a plain array", way_out, keeps_gradient=True)

    def __hash__(self) -> int:
        if self.form is Form.ARRAY:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self._concrete("hashing", "Use a Python int or a string as the key.").item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._concrete("round()", "Use np.rint.").item(), digits)

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            way_out = "Use np.sum, np.prod, np.max, np.min, np.cumsum or broadcasting instead."
            raise unsupported(f"np.{ufunc.__name__}.{method} cannot be traced.", way_out)
        return dispatch(ufunc, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch(function, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return dispatch(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        way_out = "Build the new array with np.where, np.concatenate or np.stack."
        raise unsupported("assignment into an array cannot be traced.", way_out)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        way_out = "Write it with the supported functions."
        raise unsupported(f"the attribute `{name}` of an array cannot be traced.", way_out)

    # Operators

    __add__, __radd__, __iadd__ = _binary(np.add)
    __sub__, __rsub__, __isub__ = _binary(np.subtract)
    __mul__, __rmul__, __imul__ = _binary(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(np.remainder)
    _power, __rpow__, __ipow__ = _binary(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _binary(np.matmul)
    __and__, __rand__, __iand__ = _binary(np.bitwise_and)
    __or__, __ror__, __ior__ = _binary(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _binary(np.right_shift)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = (
        _binary(ufunc)[0]
        for ufunc in (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
    )
    __neg__, __pos__, __abs__, __invert__ = map(
        _unary, (np.negative, np.positive, np.abs, np.invert)
    )

    def __pow__(self, other: Any) -> Any:
        is_square = type(other) is int and other == 2 and self.form is Form.ARRAY
        return np.square(self) if is_square else self._power(other)  # they differ for bools

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    # Methods

    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, argmax, argmin = map(_method, (np.max, np.min, np.argmax, np.argmin))
    any, all, cumsum, clip, dot = map(_method, (np.any, np.all, np.cumsum, np.clip, np.dot))
    ravel, squeeze, swapaxes, take = map(_method, (np.ravel, np.squeeze, np.swapaxes, np.take))
    T = property(_method(np.transpose))
    mT = property(_method(np.matrix_transpose))

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return dispatch(np.reshape, (self, shape[0] if len(shape) == 1 else shape), kwargs)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: Any, **kwargs: Any) -> Any:
        return dispatch(np.astype, (self, dtype), kwargs)

    def flatten(self, order: str = "C") -> Any:
        return dispatch(np.ravel, (self.copy(), order), {}).copy()

    def copy(self, order: str = "C") -> Tracer:
        if order not in ("C", "K"):
            raise unsupported("`order=` of copy cannot be traced.", "Leave it out.")
        return Tracer(self.value, self.form, origins=self.origins)

    def __copy__(self) -> Tracer:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tracer:
        return self.copy()


def _size_operator(name: str, function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: Size, other: Any) -> Any:
        if type(other) not in (int, bool, Size):
            return getattr(Tracer, name)(self, other)
        a, b = self.dim, as_dim(other)
        return function(b, a) if reflected else function(a, b)

    return method


def _size_arithmetic(name: str) -> tuple[Any, Any]:
    def function(a: Dim, b: Dim) -> Any:
        if name in ("floordiv", "mod") and not guards.at_least(b, 1):
            a, b = guards.concrete(a), guards.concrete(b)
        return python_size(getattr(operator, name)(a, b))

    return _size_operator(f"__{name}__", function), _size_operator(f"__r{name}__", function, True)


class Size(Tracer):
    """A symbolic size, as `x.shape[0]` gives it. It behaves as a Python int.

    Comparing it records a guard, and whatever needs its value makes it static.
    """

    def __init__(self, dim: dims.Expr) -> None:
        self.dim, self.type, self.interpreter = dim, Type(INDEX), current_interpreter()
        self._value, self.form, self.is_shared, self.origins = None, Form.WEAK, False, None

    @property  # type: ignore[misc]
    def value(self) -> Array:
        if not self.interpreter.is_active:
            raise leaked_tracer()
        return size_as_array(self.dim)

    def _concrete(self, use: str, way_out: str, keeps_gradient: bool = False) -> np.ndarray:
        if not self.interpreter.is_active:
            raise leaked_tracer()
        return np.asarray(guards.concrete(self.dim))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __bool__(self) -> bool:
        return not guards.equal(self.dim, 0)

    def __neg__(self) -> Any:
        return python_size(-self.dim)

    def __pow__(self, other: Any) -> Any:
        if type(other) is not int:
            return self._power(other)
        return python_size(dims.product([self.dim] * other)) if other >= 0 else self ** float(other)

    def __rpow__(self, other: Any) -> Any:
        return other ** int(self)  # a Python int may outgrow 64 bits

    def __rlshift__(self, other: Any) -> Any:
        return other << int(self)

    __add__, __radd__ = _size_arithmetic("add")
    __sub__, __rsub__ = _size_arithmetic("sub")
    __mul__, __rmul__ = _size_arithmetic("mul")
    __floordiv__, __rfloordiv__ = _size_arithmetic("floordiv")
    __mod__, __rmod__ = _size_arithmetic("mod")
    __eq__ = _size_operator("__eq__", guards.equal)
    __ne__ = _size_operator("__ne__", lambda a, b: not guards.equal(a, b))
    __ge__ = _size_operator("__ge__", guards.at_least)
    __le__ = _size_operator("__le__", guards.at_least, reflected=True)
    __gt__ = _size_operator("__gt__", lambda a, b: guards.at_least(a, b + 1))
    __lt__ = _size_operator("__lt__", lambda a, b: guards.at_least(b, a + 1))
    __hash__ = Tracer.__hash__


def python_size(dim: Dim) -> Any:
    return dim if isinstance(dim, int) else Size(dim)


def as_dim(size: Any) -> Dim:
    return size.dim if type(size) is Size else operator.index(size)
