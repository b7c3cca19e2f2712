"""What NumPy's functions do with a Series or a DataFrame, as pandas has them do it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.core.packages import package_of
from nbtrace.frontend.arrays import ArrayTracer, assign
from nbtrace.frontend.columns.frames import frame
from nbtrace.frontend.columns.held import Held, Opaque, pandas, refuse
from nbtrace.frontend.columns.series import OPERATORS, Column, Labelled, column, is_series, series
from nbtrace.frontend.constants import has_traced, mapped, released
from nbtrace.frontend.conversion import as_array, python_number, result_dtype, unlabelled
from nbtrace.frontend.dispatch import (
    dispatch,
    full_name,
    implements,
    is_labelled,
    on_labelled,
    tracers_among,
)
from nbtrace.frontend.registry import register_name

# NumPy leaves these to the method of the same name.
_METHODS: dict[Any, str] = {
    **{getattr(np, x): x for x in "sum prod mean var std max min any all cumsum clip".split()},  # noqa: SIM905
    **{np.amax: "max", np.amin: "min"},
}

# These make arrays of their arguments before anything else.
_CONVERTING = {
    *(np.where, np.select, np.dot, np.vdot, np.inner, np.outer, np.einsum, np.tensordot),
    *(np.stack, np.vstack, np.hstack, np.column_stack, np.concatenate, np.append, np.tile),
    *(np.zeros_like, np.ones_like, np.empty_like, np.full_like, np.shape, np.ndim, np.size),
    *(np.diff, np.interp, np.polyval, np.convolve, np.average, np.median, np.sort, np.cov),
    *(np.corrcoef, np.diag, np.vander, np.bincount, np.atleast_1d, np.atleast_2d, np.copy),
    *(np.expand_dims, np.linalg.norm, np.linalg.solve, np.linalg.lstsq, np.allclose),
    *(np.nansum, np.nanmean, operator.getitem, operator.setitem),
}
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)


@implements(on_labelled)
def _call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if function is np.matmul and not kwargs:
        return _product(*args)
    if function is assign:
        return _assigned(*args)
    if function in _CONVERTING and "out" not in kwargs:
        return dispatch(function, mapped(unlabelled, args), mapped(unlabelled, kwargs))
    if function in _METHODS and args and is_series(args[0]):
        options = {"ddof": 0} if function in (np.var, np.std) else {}
        return getattr(column(args[0]), _METHODS[function])(*args[1:], **options | dict(kwargs))
    is_elementwise = isinstance(function, np.ufunc) and not function.signature
    if is_elementwise and function.nout == 1 and not kwargs and any(map(is_series, args)):
        return _elementwise(function, args)
    kind = "Series" if any(map(is_series, args)) else "Series or a DataFrame"
    refuse(f"this call of {full_name(function)} on a {kind}")


def _elementwise(ufunc: np.ufunc, args: Sequence[Any]) -> Any:
    args = [column(x) if is_series(x) else x for x in args]
    first, *others = (x for x in args if type(x) is Column)
    operands = [*map(first.beside, args)]
    name = first.name if all(x.name == first.name for x in others) else None
    if ufunc not in OPERATORS:
        return series(ufunc(*operands), first.labels, name)
    # To pandas' arithmetic, a NumPy scalar is a Python number.
    operands = [
        python_number(x) if isinstance(x, ArrayTracer) and not x.ndim else x for x in operands
    ]
    kind = result_dtype(*operands).kind
    is_division = ufunc in (np.floor_divide, np.remainder)  # by zero it would change the dtype
    if (kind != "b" if ufunc in _BITWISE else is_division and kind != "f") or (
        kind == "b" and ufunc in (np.divide, np.power)
    ):
        refuse(f"{full_name(ufunc)} on a Series of dtype {first.dtype}")
    return series(OPERATORS[ufunc](*operands), first.labels, name)


def _product(a: Any, b: Any) -> Any:
    if is_series(a) and is_series(b):
        return np.dot((a := column(a)).cell, a.beside(b))
    if is_labelled(b) and (is_labelled(a) or not is_series(b)):
        refuse("this product with a DataFrame")
    result = np.matmul(as_array(a), as_array(b))
    if not is_labelled(a) or is_series(a):
        return result
    if result.ndim != 1:
        refuse("a product that gives a DataFrame")
    return series(result, frame(a).index.held, None)


def _assigned(target: Any, value: Any) -> Any:
    """`array += series` writes to the array, and gives a Series that shares its memory."""
    value = column(value)
    dispatch(assign, (target, value.cell), {})
    result = Column(target.copy(), value.labels, value.name)
    result.cell.may_be(target.root)
    return result


@register_name("pandas.Series")
def _new_series(data: Any = None, index: Any = None, *, name: Any = None, **options: Any) -> Any:
    if options or is_labelled(data) or isinstance(data, dict) or np.ndim(as_array(data)) != 1:
        refuse("this way to make a Series")
    values = as_array(data).copy()
    if isinstance(index, Opaque):
        labels = index.held.derived(pandas().Index)
    else:
        labels = Held(pandas().Index(range(len(values)) if index is None else index))
    if labels.fact(len) != values.size:
        raise ValueError("Length of values does not match length of index")
    return series(values, labels, name)


# The hooks of converted code, for where pandas would meet a stand-in and take it for an ndarray


def is_plain(x: Any) -> bool:
    return is_labelled(x) and not isinstance(x, Labelled)


def method_of(owner: Any, name: str) -> Callable[..., Any]:
    """Of a real Series or DataFrame, for traced arguments."""
    return getattr(column(owner) if is_series(owner) else frame(owner), name)


class Plain:
    """A real Series or DataFrame, before a subscript or `@`."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def __matmul__(self, other: Any) -> Any:
        return _product(self._thing, other) if has_traced(other) else self._thing @ other

    def __getitem__(self, key: Any) -> Any:
        if has_traced(key):
            return method_of(self._thing, "__getitem__")(key)
        return self._thing[mapped(released, key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        if has_traced(key, value):
            refuse(f"assignment of a traced value to a {type(self._thing).__name__}")
        self._thing[mapped(released, key)] = released(value)

    def __delitem__(self, key: Any) -> None:
        del self._thing[key]


def refuse_stand_ins(function: Any, *arguments: Any) -> None:
    """A library would treat one differently from the real thing."""
    if package_of(getattr(function, "__module__", None)) == "nbtrace":
        return
    for x in tracers_among(arguments):
        if isinstance(x, Labelled):
            name = full_name(function) if hasattr(function, "__name__") else "a library"
            refuse(f"giving a {x.__class__.__name__} to {name}")


def augmented(target: Any, value: Any) -> Any:
    """The value in `target += value` and its kin."""
    if is_plain(target) and has_traced(value):
        cause = f"a plain {type(target).__name__} cannot take a traced value in place."
        raise unsupported(cause, "Write `a = a + b` in place of `a += b`, or use `.to_numpy()`.")
    return value
