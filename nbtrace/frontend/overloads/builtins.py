"""The builtins and `math`, on traced numbers. Their results are Python numbers, as ever."""

import builtins
import functools
import itertools
import math
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from nbtrace.control.extremes import with_first_zero
from nbtrace.core.errors import located
from nbtrace.core.primitive import current_interpreter
from nbtrace.core.staging import Stage
from nbtrace.frontend.calls.sites import site_of
from nbtrace.frontend.flow import iterables
from nbtrace.frontend.flow.branching import either, truth
from nbtrace.frontend.flow.growing import FEW_ITEMS
from nbtrace.frontend.flow.raising import may_handle
from nbtrace.frontend.guards.choices import Retrace
from nbtrace.frontend.overloads.numpy.composite import array_of, forbid
from nbtrace.frontend.overloads.numpy.table import implements
from nbtrace.frontend.tracers import long_lists
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import active_trace, current_trace
from nbtrace.frontend.tracers.dispatch import LibraryTracer, has_traced
from nbtrace.frontend.tracers.grown_lists import Table, as_item, length_of, table_of, with_arrays
from nbtrace.frontend.tracers.numbers import (
    PYTHON_TYPES,
    Size,
    are_known_numbers,
    as_dim,
    python_size,
)
from nbtrace.frontend.tracers.registry import When, overload
from nbtrace.frontend.tracers.rows import Row
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.unavailable import available, is_growing, is_grown
from nbtrace.frontend.tracers.values import (
    as_array,
    cast_operand,
    form_of,
    lift,
    operand,
    python_number,
    result_dtype,
    wrap,
)
from nbtrace.ir import guards
from nbtrace.ops import elementwise as ew
from nbtrace.ops import special

# Code that numba compiles gives NaN where `math` would raise.
in_numba: ContextVar[bool] = ContextVar("in_numba", default=False)


def as_scalar(x: Any) -> Any:
    if (x := as_array(x)).ndim:
        raise TypeError(located("only 0-dimensional arrays can be converted to Python scalars"))
    return x


def _weak(x: Any) -> Any:
    return wrap(lift(x), Form.WEAK)


def _as_number(x: Any, dtype: Any) -> Any:
    if dtype is not complex and isinstance(x, complex) and form_of(x) is Form.WEAK:
        raise TypeError(located("must be real number, not complex"))
    return as_scalar(x).astype(dtype)


def _float(x: Any) -> Any:
    return _weak(_as_number(x, float))


def _whole(rounding: np.ufunc, python: Callable[[Any], int]) -> Callable[[Any], Any]:
    def whole(x: Any) -> Any:
        if type(x) is Size:
            return x
        if x.is_settled:
            return python(x.concrete("", "").item())
        if (x := _as_number(x, float) if x.type.is_complex else as_scalar(x)).type.is_float:
            forbid(np.isnan(x), ValueError, "cannot convert float NaN to integer")
            forbid(
                abs(x) >= 2.0**63, OverflowError, "cannot convert so large a float to an integer"
            )
            x = rounding(x)
        return _weak(x.astype(int))

    return whole


def _round(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return _whole(np.rint, round)(number)
    return wrap(lift(np.round(as_scalar(number), ndigits)), form_of(number))


def _as_rows(items: Any) -> Any:
    """An array or a list that a loop has filled, which need not be run through one by one."""
    if is_grown(items):
        return with_arrays(items) if table_of(items).structure is None else available(items)
    available(items)
    is_filled = type(items) is list and any(type(x) is Row for x in items[-1:])
    return as_array(items) if is_filled or (isinstance(items, ArrayTracer) and items.ndim) else None


def _extreme(builtin: Any, op: ew.Elementwise, of_dims: Any) -> Callable[..., Any]:
    """A tie shares the gradient, as in `np.maximum`."""

    def pair(a: Any, b: Any) -> Any:
        if not has_traced(a, b):
            return builtin(a, b)
        if {type(a), type(b)} <= {int, Size}:
            return python_size(of_dims(as_dim(a), as_dim(b)))
        if all(not isinstance(x, Tracer) or x.source is not None for x in (a, b)):
            return builtin(a, b)
        if any(isinstance(x, list | tuple) or np.ndim(x) for x in (a, b)):
            return builtin(a, b)
        if result_dtype(a, b).kind == "c":
            return np.where(a < b if builtin is max else b < a, b, a)[()]
        is_weak, dtype = form_of(a) is form_of(b) is Form.WEAK, result_dtype(a, b)
        result = op(*(cast_operand(operand(x), dtype, ()) for x in (a, b)))
        return wrap(result, Form.WEAK if is_weak else Form.SCALAR)

    def extreme(*args: Any, **options: Any) -> Any:
        items = args[0] if len(args) == 1 else args
        items = available(items) if options else items
        if (rows := _as_rows(items)) is not None and rows.ndim == 1 and not options:
            forbid(rows.size == 0, ValueError, f"{builtin.__name__}() arg is an empty sequence")
            best = getattr(np, f"nan{builtin.__name__}")(rows)
            if rows.dtype.kind == "f":
                signed = with_first_zero(lift(best), lift(rows))
                best = wrap(ew.derived_as(signed, lift(best)), form_of(best))
            return as_item(items, np.where(np.isnan(rows[0]), rows[0], best)[()])
        if not args or "key" in options or not (items := list(available(items))):
            return builtin(*map(available, args), **options)
        return functools.reduce(pair, items)

    return extreme


def _sum(iterable: Any, /, start: Any = 0) -> Any:
    rows = _as_rows(iterable)
    if rows is None or (rows.dtype.kind in "iu" and rows.dtype.itemsize < 8):
        return sum(available(iterable), start)
    return start + as_item(iterable, rows.sum(0))


def _numbers_in(x: Any) -> Any:
    return x.numbers if issubclass(type(x), LibraryTracer) else None


def _at_once(builtin: Any, general: Callable[..., Any]) -> Callable[..., Any]:
    """For a long list from outside or a Series, neither of which is run through item by item."""

    def run(*args: Any, **options: Any) -> Any:
        if len(args) == 1 and not options and (found := long_lists.among(args[0])):
            return active_trace().inputs.number(found[0].read(builtin, found[1]), varies=True)
        if (
            len(args) == 1
            and not options
            and (own := _numbers_in(args[0])) is not None
            and own.size
        ):
            return python_number(
                general(own.astype(PYTHON_TYPES[own.dtype.kind.replace("u", "i")]))
            )
        return general(*args, **options)

    return run


_COMPUTING = (types.GeneratorType, map)


def _logical(reduction: Any, decisive: bool) -> Callable[[Any], Any]:
    def logical(iterable: Any) -> Any:
        if (rows := _as_rows(iterable)) is not None and rows.ndim == 1:
            return truth(reduction(rows))
        choices, unknown = map(truth, available(iterable)), []
        for choice in choices:
            if choice is decisive:
                return decisive
            if type(choice) is not bool and type(iterable) in _COMPUTING and current_trace():
                return _until(decisive, choice, choices)
            unknown += [] if type(choice) is bool else [choice]
        return truth(reduction(as_array(unknown))) if unknown else not decisive

    return logical


def _until(decisive: bool, answer: Any, choices: Iterator[Any]) -> Any:
    """The rest of `any` or `all`, which must not compute an item once an earlier one decides.

    Items are computed regardless, and so without branches, unless one stores or calls Python.
    """
    trace, label, stage = active_trace(), site_of(any), current_interpreter().stage
    assert isinstance(stage, Stage)
    if label not in trace.choices.short_circuits:
        count, calls = len(stage.builder.nodes), trace.effects.calls
        stored = dict(trace.objects.stores())
        for choice in choices:
            answer = answer | choice if decisive else answer & choice
            if choice is decisive:
                break
        has_stored = any(stored.get(store) is not x for store, x in trace.objects.stores())
        if not has_stored and calls == trace.effects.calls:
            if any(node.has_effect for node in stage.builder.nodes[count:]):
                may_handle()  # an item may raise an error that the plain function does not get to
            return answer
        trace.choices.short_circuits.add(label)
        raise Retrace
    has_ended = False

    def following() -> Any:
        nonlocal has_ended
        has_ended = (choice := next(choices, None)) is None or choice is decisive
        return not decisive if choice is None else choice

    # The branch sees no variables in these, and so leaves the generator alone.
    sides = functools.partial(bool, decisive), functools.partial(following)
    while not has_ended:
        answer = either(answer, *sides[:: 1 if decisive else -1])
    return answer


@implements(np.ndarray.item)
def _item(a: Any, *index: Any) -> Any:
    if a.is_settled and not a.carries_gradient:
        return a.concrete("", "").item(*index)
    if not index and not guards.equal(a.type.size, 1):
        raise ValueError(located("can only convert an array of size 1 to a Python scalar"))
    key = index[0] if len(index) == 1 else index or 0
    return python_number(a[key] if type(key) is tuple else as_array(a.ravel())[key])


@implements(np.ndarray.tolist)
def _tolist(a: Any) -> Any:
    if a.is_settled and not a.carries_gradient:
        return a.concrete("", "").tolist()
    if not a.ndim:
        return python_number(a)
    count, trace = a.type.shape[0], current_trace()
    is_few = isinstance(count, int) and count <= FEW_ITEMS
    if a.ndim > 1 or is_few or not trace or trace.choices.expands_lists:
        return [_tolist(as_array(row)) for row in a]
    numbers = a.astype(PYTHON_TYPES[a.dtype.kind.replace("u", "i")])
    return [Table(None, [Form.WEAK], [as_array(numbers)]).as_items()]


def _len(x: Any) -> Any:
    if is_growing(x) or is_grown(x):
        return length_of(x) if is_growing(x) else table_of(x, promotes=True).count
    return (
        x.shape[0]
        if issubclass(type(available(x)), ArrayTracer | LibraryTracer) and x.ndim
        else len(x)
    )


def checked(
    function: Callable[..., Any], at_pole: type[Exception] | None = None, dtype: Any = float
) -> Callable[..., Any]:
    """With `at_pole`, it raises that for an infinite result, and ValueError outside its domain."""

    def traced(*args: Any) -> Any:
        numbers = [_as_number(x, dtype) for x in args]
        with np.errstate(all="ignore"):
            result = function(*numbers)
        if at_pole and not in_numba.get():
            all_numbers = functools.reduce(np.logical_and, [~np.isnan(x) for x in numbers])
            all_finite = functools.reduce(np.logical_and, map(np.isfinite, numbers))
            forbid(all_numbers & np.isnan(result), ValueError, "math domain error")
            message = "math domain error" if at_pole is ValueError else "math range error"
            forbid(all_finite & np.isinf(result), at_pole, message)
        return _weak(result)

    return traced


def _primitive(op: Any) -> Callable[[Any], Any]:
    return lambda x: array_of(op(lift(x)))


def _gamma(x: Any) -> Any:
    return np.where(x == 0, np.nan, _primitive(special.gamma)(x))


def _remainder(x: Any, y: Any) -> Any:
    """After the nearest multiple, and at a tie the even one. Each step is exact."""
    rest, size = abs(np.fmod(x, 2 * y)), abs(y)
    turns = np.where(2 * rest > size, np.where(2 * (rest - size) >= size, 2, 1), 0)
    rest = np.where(turns == 0, np.fmod(x, 2 * y), np.copysign(1, x) * (rest - turns * size))
    return rest[()]


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    gap = np.abs(a - b)
    margin = np.maximum(rel_tol * np.maximum(np.abs(a), np.abs(b)), abs_tol)
    return _weak((a == b) | (np.isfinite(gap) & (gap <= margin)))


_TOTAL = "atan atan2 asinh tanh fabs copysign degrees radians cbrt isnan isinf isfinite"
_PARTIAL = "sqrt log2 log10 log1p sin cos tan asin acos acosh atanh fmod"
_GROWING = "exp exp2 expm1 sinh cosh"

# The overload of each of these where an argument is traced.
ON_TRACED: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): checked(getattr(np, name)) for name in _TOTAL.split()},
    **{getattr(math, name): checked(getattr(np, name), ValueError) for name in _PARTIAL.split()},
    **{getattr(math, name): checked(getattr(np, name), OverflowError) for name in _GROWING.split()},
    math.log: checked(
        lambda x, *base: np.log(x) / np.log(*base) if base else np.log(x), ValueError
    ),
    math.pow: checked(np.power, OverflowError),
    math.hypot: checked(lambda *sides: functools.reduce(np.hypot, sides[1:], abs(sides[0]))),
    math.erf: checked(_primitive(ew.erf)),
    math.erfc: checked(_primitive(special.erfc)),
    math.lgamma: checked(_primitive(special.gammaln), ValueError),
    math.gamma: checked(_gamma, OverflowError),
    math.dist: lambda p, q: _weak(np.linalg.norm(as_array(p).astype(float) - as_array(q))),
    math.isclose: _isclose,
    math.remainder: checked(_remainder, ValueError),
    math.ldexp: lambda x, i: checked(lambda y: np.ldexp(y, as_array(i)), OverflowError)(x),
    math.frexp: lambda x: tuple(map(_weak, np.frexp(_as_number(x, float)))),
    math.modf: lambda x: tuple(map(_weak, np.modf(_as_number(x, float)))),
    math.nextafter: checked(np.nextafter),
    math.floor: _whole(np.floor, math.floor),
    math.ceil: _whole(np.ceil, math.ceil),
    math.trunc: _whole(np.trunc, math.trunc),
    builtins.int: _whole(np.trunc, int),
    builtins.float: _float,
    builtins.bool: truth,
    builtins.round: _round,
}

# These decide for themselves, since an iterator may hold anything.
ALWAYS: dict[Any, Callable[..., Any]] = {
    builtins.len: _len,
    builtins.sum: _at_once(sum, _sum),
    builtins.max: _at_once(max, _extreme(max, ew.larger, guards.larger)),
    builtins.min: _at_once(min, _extreme(min, ew.smaller, guards.smaller)),
    builtins.any: _logical(np.any, decisive=True),
    builtins.all: _logical(np.all, decisive=False),
    builtins.range: iterables.range_,
    builtins.enumerate: iterables.enumerate_,
    builtins.reversed: iterables.reversed_,
    builtins.zip: iterables.zip_,
    itertools.product: iterables.product,
    itertools.count: iterables.count,
    np.ndindex: iterables.ndindex,
    math.fsum: lambda items: (
        _float(_sum(x)) if has_traced(x := _listed(items)) or is_grown(x) else math.fsum(x)
    ),
}


def _listed(items: Any) -> Any:
    return items if isinstance(items, ArrayTracer) or is_grown(items) else list(items)


def on_numbers(function: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Python itself computes what follows from numbers that each call knows before it runs."""
    if (trace := current_trace()) and not kwargs and are_known_numbers(args):
        return trace.inputs.computed(function, args)
    return own(*args, **kwargs)


for _function, _own in ON_TRACED.items():
    overload(_function)(functools.partial(on_numbers, _function, _own))
for _function, _own in ALWAYS.items():
    overload(_function, when=When.ALWAYS)(_own)
