"""The tracer for a Series of numbers.

To `pytree`, a Series is a container of its values and its index. So it is an argument, a captured
value, a carry or a result as any container is, and is built again as a `Column` around a tracer.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import located
from nbtrace.frontend.overloads.numpy.composite import forbid
from nbtrace.frontend.overloads.pandas.opaque import (
    Opaque,
    is_labelled,
    is_traceable,
    pandas,
    refuse,
)
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.constants import is_constant_array, released
from nbtrace.frontend.tracers.dispatch import LibraryTracer, dispatch
from nbtrace.frontend.tracers.held import Held
from nbtrace.frontend.tracers.tracer import Tracer, note_tracer
from nbtrace.frontend.tracers.values import as_array, python_number, same_shape

OPERATORS: dict[np.ufunc, Any] = {
    **{np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul},
    **{np.divide: operator.truediv, np.floor_divide: operator.floordiv},
    **{np.remainder: operator.mod, np.power: operator.pow, np.matmul: operator.matmul},
    **{np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor},
}


class Labelled(LibraryTracer):
    """What the tracers for a Series and a DataFrame share."""

    # pandas leaves its operators to whatever outranks it.
    __pandas_priority__, __array_priority__ = Tracer.__pandas_priority__, Tracer.__array_priority__
    __array_ufunc__: Any = Tracer.__array_ufunc__
    __array_function__: Any = Tracer.__array_function__
    __hash__: Any = None

    to_numpy: Callable[..., Any]
    values = property(lambda self: self.to_numpy())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.to_numpy(), dtype)

    def __bool__(self) -> bool:
        raise ValueError(located(f"The truth value of a {self.__class__.__name__} is ambiguous."))

    def __repr__(self) -> str:
        return f"<traced {self.__class__.__name__}>"

    def __setitem__(self, key: Any, value: Any) -> None:
        refuse(f"assignment to a {self.__class__.__name__}")

    def __setattr__(self, name: str, value: Any) -> None:
        refuse(f"setting `{name}` of a {self.__class__.__name__}")

    def dot(self, other: Any) -> Any:
        return dispatch(np.matmul, (self, other), {})


def _operator(ufunc: np.ufunc, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: dispatch(ufunc, operands[:: -1 if is_reflected else 1], {})


for _ufunc, _python in OPERATORS.items():
    setattr(Labelled, _python.__name__.rstrip("_").join(["__", "__"]), _operator(_ufunc))
    setattr(Labelled, _python.__name__.rstrip("_").join(["__r", "__"]), _operator(_ufunc, True))
for _name, _ufunc in {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "abs": np.absolute, "invert": np.invert},
}.items():
    setattr(Labelled, f"__{_name}__", _operator(_ufunc))


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def method(self: "Column", other: Any) -> Any:
        result = dispatch(ufunc, (self, other), {})
        if result.dtype != self.dtype:
            refuse("an in-place operator that changes the dtype of a Series")
        self.cell[...] = result.cell
        return self

    return method


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Of pandas' options, it takes those that it names, and those that NumPy passes unset."""
    code = method.__code__
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]

    @functools.wraps(method)
    def run(self: "Column", *args: Any, **options: Any) -> Any:
        own = {name: options.pop(name) for name in names if name in options}
        if options.get("axis") in (0, "index"):
            del options["axis"]
        unknown = [name for name, value in options.items() if value is not None]
        if unknown or len(args) >= code.co_argcount:
            which = f"`{unknown[0]}=`" if unknown else "this argument"
            refuse(f"{which} of `Series.{method.__name__}`")
        return method(self, *args, **own)

    return run


def _named(operation: str) -> Any:
    """An operator as a method."""
    return lambda self, other: getattr(self, f"__{operation}__")(other)


class Column(Labelled):
    """
    Attributes:
        cell: The values. No other object gets this very array, since `+=` writes to it.
    """

    cell: Any
    labels: Held
    name: Any
    ndim = 1

    def __init__(self, values: Any, labels: Held, name: Any) -> None:
        vars(self).update(cell=as_array(values), labels=labels, name=name)
        note_tracer(self)

    numbers = property(lambda self: self.cell)

    def as_outside(self) -> None:
        self.cell.protected_as = "a Series from outside"

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return pandas().Series

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(pandas().Series, name):
            refuse(f"`Series.{name}`")
        if name.startswith("_") or not self.labels.fact(lambda index: name in index):
            raise AttributeError(f"'Series' object has no attribute {name!r}")
        return self[name]

    def like(self, values: Any) -> Any:
        return series(values, self.labels, self.name)

    def beside(self, other: Any) -> Any:
        """Another operand's values, one for each of these or one for all."""
        if is_series(other):
            other = column(other)
            if other.labels is not self.labels and other.labels != self.labels:
                refuse("aligning two Series whose indexes differ")
            other = other.cell
        if hasattr(type(other), "__pandas_priority__") and not isinstance(other, Tracer):
            refuse(f"an operation between a Series and a {other.__class__.__name__}")
        if type(other) in (bool, int, float) or (isinstance(other, Tracer) and not np.ndim(other)):
            return other
        other = as_array(other)
        if other.ndim and not same_shape(other.type.shape, self.cell.type.shape):
            refuse("an operation between a Series and an array of another shape")
        return other

    # Its values

    dtype, shape, size = (
        property(operator.attrgetter(f"cell.{name}")) for name in ("dtype", "shape", "size")
    )
    index = property(lambda self: Opaque(self.labels, "this use of an index"))
    iloc = property(lambda self: _ByPosition(self))

    @_checked
    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        array = self.cell.astype(self.dtype if dtype is None else dtype)
        if not copy and array.dtype == self.dtype:
            array.protected_as = "the values of a Series"
        return array

    def __len__(self) -> int:
        return len(self.cell)

    def __iter__(self) -> Iterator[Any]:
        return map(python_number, self.cell)

    def __contains__(self, label: Any) -> bool:
        return self.labels.fact(lambda index: label in index)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice:
            if self.labels.fact(lambda index: index.dtype.kind == "f"):
                refuse("a slice of a Series with an index of floats")
            return self.iloc[key]
        if isinstance(key, int | np.integer) and self.labels.fact(_counts_from_zero):
            forbid((key < 0) | (key >= self.size), KeyError, "the Series has no such label")
            return self.cell[key]
        if type(key) not in (str, int):
            refuse("this key of a Series")
        position = self.labels.derived(operator.methodcaller("get_loc", key))
        if position.fact(type) is not int:
            refuse("a label that stands for several entries")
        return self.cell[position.wrapped()]

    # Elementwise

    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__ = map(_in_place, (np.divide, np.floor_divide))
    __imod__, __ipow__, __iand__ = map(_in_place, (np.remainder, np.power, np.bitwise_and))
    __ior__, __ixor__ = map(_in_place, (np.bitwise_or, np.bitwise_xor))
    abs = _operator(np.absolute)

    def __neg__(self) -> Any:
        return self.like(~self.cell if self.dtype == bool else -self.cell)

    @_checked
    def copy(self) -> Any:
        return self.like(self.cell.copy())

    __pos__ = copy

    @_checked
    def astype(self, dtype: Any) -> Any:
        if not is_traceable(dtype := pandas().api.types.pandas_dtype(dtype)):
            refuse(f"a Series of dtype {dtype}")
        if self.dtype.kind == "f" and dtype.kind in "iu":
            forbid(~np.isfinite(self.cell), ValueError, "Cannot convert non-finite values to int")
        return self.like(self.cell.astype(dtype))

    def isna(self) -> Any:
        return self.like(np.isnan(self.cell))

    def notna(self) -> Any:
        return self.like(~np.isnan(self.cell))

    isnull, notnull = isna, notna
    add, sub, mul, truediv, pow = map(_named, ("add", "sub", "mul", "truediv", "pow"))
    subtract, multiply, div, divide = sub, mul, truediv, truediv

    def rename(self, name: Any) -> Any:
        if callable(name) or isinstance(name, dict):
            refuse("renaming the labels of a Series")
        return series(self.cell.copy(), self.labels, name)

    def _doubles(self, method: str) -> Any:
        """For the methods whose dtype otherwise depends on the values."""
        if self.dtype != np.float64:
            refuse(f"`Series.{method}` for dtype {self.dtype}")
        return self.cell

    @_checked
    def fillna(self, value: Any) -> Any:
        x = self._doubles("fillna")
        return self.like(np.where(np.isnan(x), self.beside(value), x))

    @_checked
    def where(self, cond: Any, other: Any = np.nan) -> Any:
        if np.result_type(cond := self.beside(cond)) != np.dtype(bool):
            refuse("a condition that is not of bools")
        return self.like(np.where(cond, self._doubles("where"), self.beside(other)))

    @_checked
    def clip(self, lower: Any = None, upper: Any = None) -> Any:
        """A bound that is NaN is none, and two numbers may come in either order."""
        x = self._doubles("clip")
        low, high = (self.beside(np.nan if b is None else b) for b in (lower, upper))
        if np.ndim(low) or np.ndim(high):
            refuse("`Series.clip` with arrays as bounds")
        low, high = np.where(low > high, high, low), np.where(low > high, low, high)
        x = np.maximum(x, np.where(np.isnan(low), -np.inf, low))
        return self.like(np.minimum(x, np.where(np.isnan(high), np.inf, high)))

    @_checked
    def shift(self, periods: int = 1) -> Any:
        x, periods = self._doubles("shift"), operator.index(periods)
        gap = np.full(min(abs(periods), self.size), np.nan)
        parts = (gap, x[: self.size - len(gap)]) if periods > 0 else (x[len(gap) :], gap)
        return self.like(np.concatenate(parts))

    @_checked
    def diff(self, periods: int = 1) -> Any:
        return self - self.shift(periods)

    # Reductions, which skip NaN

    def _filled(self, value: Any, skipna: bool) -> Any:
        x = self.cell
        return np.where(np.isnan(x), value, x) if skipna and x.dtype.kind == "f" else x

    def _count(self, skipna: bool, dtype: Any) -> Any:
        return (~np.isnan(self.cell) | (not skipna)).sum().astype(dtype)

    def _float_dtype(self) -> Any:
        return self.dtype if self.dtype.kind == "f" else np.dtype(float)

    def count(self) -> Any:
        return self._count(True, np.int64)

    @_checked
    def sum(self, *, skipna: bool = True) -> Any:
        return self._filled(0, skipna).sum()

    @_checked
    def prod(self, *, skipna: bool = True) -> Any:
        return self._filled(1, skipna).prod()

    @_checked
    def cumsum(self, *, skipna: bool = True) -> Any:
        sums = self._filled(0, skipna).cumsum()
        is_float = self.dtype.kind == "f"
        return self.like(np.where(np.isnan(self.cell), np.nan, sums) if is_float else sums)

    @_checked
    def mean(self, *, skipna: bool = True) -> Any:
        dtype = self._float_dtype()
        return _quotient(self._filled(0, skipna).sum(dtype=dtype), self._count(skipna, dtype))

    @_checked
    def var(self, *, skipna: bool = True, ddof: int = 1) -> Any:
        wide = Column(self.cell.astype(float), self.labels, None)
        squares = np.square(wide.cell - wide.mean(skipna=skipna))
        total = np.where(np.isnan(wide.cell) & skipna, 0, squares).sum()
        return _quotient(total, self._count(skipna, float) - ddof).astype(self._float_dtype())

    @_checked
    def std(self, *, skipna: bool = True, ddof: int = 1) -> Any:
        return np.sqrt(self.var(skipna=skipna, ddof=ddof))

    def _extreme(self, reduction: Any, neutral: float, skipna: bool) -> Any:
        if not self.size:
            refuse("an extreme of an empty Series")
        best = reduction(self._filled(neutral, skipna))
        return np.where(self.count() > 0, best, np.nan)[()] if self.dtype.kind == "f" else best

    @_checked
    def max(self, *, skipna: bool = True) -> Any:
        return self._extreme(np.max, -np.inf, skipna)

    @_checked
    def min(self, *, skipna: bool = True) -> Any:
        return self._extreme(np.min, np.inf, skipna)

    @_checked
    def any(self, *, skipna: bool = True) -> Any:
        return self._filled(0, skipna).any()

    @_checked
    def all(self, *, skipna: bool = True) -> Any:
        return self.cell.all()


def _quotient(total: Any, count: Any) -> Any:
    return total / np.where(count > 0, count, np.nan)[()]


def _counts_from_zero(index: Any) -> bool:
    return type(index) is pandas().RangeIndex and index.start == 0 and index.step == 1


class _ByPosition:
    def __init__(self, owner: Column) -> None:
        self._owner = owner

    def __getitem__(self, key: Any) -> Any:
        owner = self._owner
        if isinstance(key, int | np.integer):
            return owner.cell[key]
        bounds = (key.start, key.stop, key.step) if type(key) is slice else (key,)
        if not all(isinstance(x, int | np.integer | None) for x in bounds):
            refuse("this key of a Series")
        key = slice(*(x if x is None else operator.index(x) for x in bounds))
        labels = owner.labels.derived(operator.itemgetter(key))
        return series(owner.cell[key].copy(), labels, owner.name)

    def __setitem__(self, key: Any, value: Any) -> None:
        refuse("assignment to a Series")


def is_series(x: Any) -> bool:
    return is_labelled(x) and isinstance(x, pandas().Series)


def column(x: Any) -> Column:
    """For a Series or its tracer."""
    if type(x) is Column:
        return x
    if _split(x) is None:
        refuse(describe(x))
    return Column(x.values, Held(x.index), x.name)


def describe(x: Any) -> str:
    return f"a {type(x).__name__}" + (f" of dtype {x.dtype}" if is_series(x) else "")


def series(values: Any, labels: Held, name: Any) -> Any:
    """A real one if it can be. What has other axes, such as a Jacobian, loses its labels."""
    if not isinstance(values, np.ndarray | ArrayTracer) or values.ndim != 1:
        return values
    if labels.source is not None or (isinstance(values, Tracer) and not is_constant_array(values)):
        return Column(values, labels, name)
    values = released(values)
    return pandas().Series(values, labels.thing, name=name, copy=not values.flags.writeable)


def _built(keys: tuple[Any, ...], children: list[Any]) -> Any:
    return series(children[0], children[1], keys[0][1])


def _details(name: Any) -> pytree.Custom:
    """The name is in a key, so that paths on which it differs are not joined."""
    return pytree.Custom((("name", name, type(name).__name__), "index"), _built)


def _split(x: Any) -> tuple[pytree.Custom, tuple[Any, Held]] | None:
    if type(x) is Column:
        return _details(x.name), (x.cell, x.labels)
    if type(x) is not getattr(sys.modules.get("pandas"), "Series", None):
        return None
    values = x.values
    if type(values) is not np.ndarray or not is_traceable(values.dtype):
        return None
    return _details(x.name), (values, Held(x.index))


pytree.SPLITTERS["Series"] = pytree.SPLITTERS["Column"] = _split
