"""What NumPy's functions do with a Series or a DataFrame, as pandas has them do it."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.overloads.numpy.plain import on_constants
from nbtrace.frontend.overloads.numpy.writes import assign
from nbtrace.frontend.overloads.pandas import frames
from nbtrace.frontend.overloads.pandas.frames import frame
from nbtrace.frontend.overloads.pandas.opaque import Opaque, is_labelled, pandas, refuse
from nbtrace.frontend.overloads.pandas.series import (
    OPERATORS,
    Column,
    Labelled,
    column,
    is_series,
    series,
)
from nbtrace.frontend.tracers.arrays import IN_PLACE, ArrayTracer
from nbtrace.frontend.tracers.constants import mapped, released
from nbtrace.frontend.tracers.context import active_trace
from nbtrace.frontend.tracers.dispatch import (
    PLUGINS,
    Plugin,
    dispatch,
    has_traced,
    tensor_device,
)
from nbtrace.frontend.tracers.held import Held
from nbtrace.frontend.tracers.registry import Overload, finder, full_name, register_name
from nbtrace.frontend.tracers.values import as_array, python_number, result_dtype, unlabelled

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
    *(np.nanmax, np.nanmin, np.nanstd, np.nanvar, np.nanmedian, np.nanpercentile, np.nanquantile),
    *(np.percentile, np.quantile, np.trapezoid, np.gradient, np.histogram, np.digitize, np.roll),
    *(np.polyfit, np.count_nonzero, np.array_equal, np.nan_to_num, np.fft.fft, np.fft.rfft),
    *(np.nansum, np.nanmean, operator.getitem, operator.setitem),
}
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)


class _Pandas(Plugin):
    def owns(self, x: Any) -> bool:
        return is_labelled(x)

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        traced = functools.partial(_call, function, args, kwargs)
        is_traced = tensor_device.get() or has_traced(args, kwargs)
        return traced() if is_traced else on_constants(function, args, kwargs, traced)

    def values(self, x: Any) -> Any:
        return x.to_numpy()

    def wrap_input(self, source: Source) -> Any:
        is_container = pytree.split(active_trace().recorder.values[source]) is not None
        return None if is_container else frames.tracer_of(source)

    def operand(self, x: Any) -> Any:
        return x if isinstance(x, Labelled) else Plain(x)


PLUGINS.insert(0, _Pandas())


@finder
def _find(function: Any) -> Overload | None:
    """A method of a real Series or DataFrame, which would take a tracer for an ndarray."""
    owner = getattr(function, "__self__", None)
    if not is_labelled(owner) or isinstance(owner, Labelled):
        return None
    return Overload(lambda *args, **kwargs: method_of(owner, function.__name__)(*args, **kwargs))


def _call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if function is np.matmul and not kwargs:
        return _product(*args)
    if function in IN_PLACE:
        return _assigned(args[0], IN_PLACE[function](*args))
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
    assign(target, value.cell)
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


# The hooks of converted code, for where pandas would meet a tracer and take it for an ndarray


def method_of(owner: Any, name: str) -> Callable[..., Any]:
    """Of a real Series or DataFrame, for traced arguments."""
    return getattr(column(owner) if is_series(owner) else frame(owner), name)


class Plain:
    """A real Series or DataFrame, before a subscript, `@`, `%` or an in-place operator."""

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


def _operator(function: Any) -> Callable[[Plain, Any], Any]:
    def apply(self: Plain, other: Any) -> Any:
        if function in IN_PLACE and has_traced(other):
            cause = f"a plain {type(self._thing).__name__} cannot take a traced value in place."
            raise unsupported(
                cause, "Write `a = a + b` in place of `a += b`, or use `.to_numpy()`."
            )
        return function(self._thing, other)

    return apply


for _function in (*IN_PLACE, *IN_PLACE.values()):
    if _function is not operator.matmul:
        setattr(Plain, f"__{_function.__name__.rstrip('_')}__", _operator(_function))
