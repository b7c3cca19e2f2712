"""Elementwise functions. NumPy itself says which dtypes each call computes in."""

import functools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nbtrace.core.errors import TraceError, located
from nbtrace.core.primitive import Array, type_of
from nbtrace.frontend.overloads.numpy.table import ANY_SPECIAL, IMPLEMENTATIONS, Fixed, implements
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.casts import converted
from nbtrace.frontend.tracers.tracer import OPERATORS, Form
from nbtrace.frontend.tracers.values import (
    broadcast_shapes,
    cast_operand,
    lift,
    operand,
    operand_shape,
    promotion_type,
    result_dtype,
    supported_dtype,
    wrap,
    writable,
)
from nbtrace.ir.graph import Op
from nbtrace.ir.types import BOOL, Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops import holomorphic
from nbtrace.ops.complex_parts import ComplexOp
from nbtrace.ops.effects import check
from nbtrace.ops.sources import filled
from nbtrace.ops.terms import compute, term

Rule = Callable[..., Array]
_MAY_OVERFLOW = (np.add, np.subtract, np.multiply, np.power, np.left_shift)
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


def _formula(rule: Rule) -> Rule:
    return lambda *values: compute(rule(*map(term, values)), type_of(values[0]))


def _on_floats(rule: Rule, otherwise: Rule) -> Rule:
    return lambda x: (rule if type_of(x).is_inexact else otherwise)(x)


def _always(truth: bool) -> Rule:
    return lambda x: filled(Type(BOOL, type_of(x).shape), truth)


def _on_bools(rule: Rule) -> Rule:
    return lambda *values: rule(*(ew.as_dtype(value, BOOL) for value in values))


def _power(x: Array, y: Array) -> Array:
    if type_of(y).dtype.kind == "i":
        message = "Integers to negative integer powers are not allowed."
        check(ew.less_equal(filled(type_of(y), 0), y), error=ValueError, message=message)
    return ew.power(x, y)


def _reciprocal(x: Array) -> Array:
    """Of an integer NumPy takes it as a float, and converts that back. C leaves 0's open."""
    if (type := type_of(x)).is_float:
        return ew.divide(filled(type, 1), x)
    with np.errstate(all="ignore"):
        of_zero = filled(type, np.reciprocal(type.dtype.type(0)))
    whole = ew.as_dtype(_reciprocal(ew.as_dtype(x, np.dtype(float))), type.dtype)
    return ew.where(ew.equal(x, filled(type, 0)), of_zero, whole)


def _by_ufunc(ops: Iterable[Any]) -> dict[Any, Rule]:
    """A primitive that NumPy implements with a ufunc is that ufunc's traced version."""
    elementwise = (op for op in ops if isinstance(op, ew.Elementwise))
    return {op.evaluate: op for op in elementwise if isinstance(op.evaluate, np.ufunc)}


# NumPy's other ufuncs that take complex numbers have one rule for those and for real ones.
ON_COMPLEX = _by_ufunc(op for op in Op.by_name.values() if isinstance(op, ComplexOp))

_RULES = _by_ufunc(op for op in Op.by_name.values() if not isinstance(op, ComplexOp))
_OTHER_RULES: dict[Any, Rule] = {
    np.greater: lambda x, y: ew.less(y, x),
    np.greater_equal: lambda x, y: ew.less_equal(y, x),
    np.logical_and: _on_bools(ew.bitwise_and),
    np.logical_or: _on_bools(ew.bitwise_or),
    np.logical_xor: _on_bools(ew.bitwise_xor),
    np.logical_not: _on_bools(ew.invert),
    **dict.fromkeys((np.positive, np.conjugate), lambda x: x),
    np.divmod: lambda x, y: (ew.floor_divide(x, y), ew.remainder(x, y)),
    np.fabs: ew.absolute,
    np.power: _power,
    np.float_power: ew.power,
    np.reciprocal: _reciprocal,
    np.isnan: _on_floats(ew.isnan, _always(False)),
    np.isinf: _on_floats(ew.isinf, _always(False)),
    np.isfinite: _on_floats(ew.isfinite, _always(True)),
    **{op.evaluate: _on_floats(op, lambda x: x) for op in (ew.floor, ew.ceil, ew.trunc)},
    **dict.fromkeys((np.deg2rad, np.radians), _formula(lambda x: x * (math.pi / 180))),
    **dict.fromkeys((np.rad2deg, np.degrees), _formula(lambda x: x * (180 / math.pi))),
}


def _apply(ufunc: np.ufunc, key: Any, rule: Rule, inputs: tuple[Any, ...], dtype: Any) -> Any:
    if ufunc in (np.equal, np.not_equal) and any(x is None for x in inputs):
        shape = broadcast_shapes(*(operand_shape(x) for x in inputs))
        return wrap(filled(Type(BOOL, shape), ufunc is np.not_equal))
    operands = [operand(x) for x in inputs]
    shape = broadcast_shapes(*map(operand_shape, operands))
    signature = (*[None] * ufunc.nin, *[None if dtype is None else np.dtype(dtype)] * ufunc.nout)
    kinds = (*map(promotion_type, operands), *[None] * ufunc.nout)
    resolved = ufunc.resolve_dtypes(kinds, signature=signature)
    if ufunc in _COMPARISONS and (exact := _compare_exactly(ufunc, operands, shape)) is not None:
        return exact
    dtypes = [supported_dtype(dtype) for dtype in resolved]
    if dtypes[0].kind == "c":
        if isinstance(key, str) and key not in ON_COMPLEX:
            return IMPLEMENTATIONS[ANY_SPECIAL][0](ufunc, *inputs, dtype=dtype)
        rule = ON_COMPLEX.get(key, rule)
    if ufunc is np.power and type(operands[1]) in (int, float) and shape:
        # NumPy does these two without pow, and sqrt differs from it at -inf and -0.0.
        root = holomorphic.sqrt if dtypes[0].kind == "c" else ew.sqrt
        for exponent, op in [(2, ew.square), (0.5, root)]:
            if operands[1] == exponent:
                return wrap(op(cast_operand(operands[0], dtypes[0], shape)))
    results = rule(*(cast_operand(x, d, shape) for x, d in zip(operands, dtypes, strict=False)))
    return tuple(map(wrap, results)) if ufunc.nout > 1 else wrap(results)


def _compare_exactly(ufunc: np.ufunc, operands: list[Any], shape: Any) -> Any:
    """Integers compare by value, even where no dtype holds both. None if one does."""
    for position, (x, other) in enumerate([operands, operands[::-1]]):
        kind, other_kind = promotion_type(x), promotion_type(other)
        if isinstance(kind, type) or kind.kind not in "iu":
            continue
        if type(other) is int and not np.iinfo(kind).min <= other <= np.iinfo(kind).max:
            return wrap(
                filled(Type(BOOL, shape), ufunc(*[kind.type(0), other][:: 1 - 2 * position]))
            )
        if kind == np.uint64 and not isinstance(other_kind, type) and other_kind.kind == "i":
            signed = wrap(lift(other))
            as_unsigned = ufunc(*[x, signed.astype(kind)][:: 1 - 2 * position])
            return np.where(signed < 0, ufunc(*[0, -1][:: 1 - 2 * position]), as_unsigned)[()]
    return None


def register(key: Any, rule: Rule) -> None:
    """`rule` takes values in the dtypes that the ufunc computes in. SciPy's are given by name."""

    @implements(key)
    def traced(*inputs: Any, dtype: Any = None, casting: Fixed = "same_kind") -> Any:
        is_named = isinstance(key, str)
        ufunc = getattr(sys.modules["scipy.special"], key.rpartition(".")[2]) if is_named else key
        return _apply(ufunc, key, rule, inputs, dtype)


def on_arrays(function: Callable[..., Any]) -> Rule:
    """A rule that is written with NumPy's functions."""

    def rule(*values: Array) -> Any:
        with np.errstate(all="ignore"):
            results = function(*map(ArrayTracer, values))
        return tuple(map(lift, results)) if isinstance(results, tuple) else lift(results)

    return rule


for _ufunc, _rule in (_RULES | _OTHER_RULES).items():
    register(_ufunc, _rule)


@implements(np.where)
def where(condition: Any, *sides: Any) -> Any:
    if not sides:
        return np.nonzero(condition)
    if len(sides) != 2:
        raise ValueError(located("either both or neither of x and y should be given"))
    condition, x, y = map(operand, (condition, *sides))
    shape = broadcast_shapes(*map(operand_shape, (condition, x, y)))
    dtype = supported_dtype(result_dtype(x, y))
    # Unlike a ufunc, `where` wraps a Python int that does not fit.
    x, y = (lift(side) if type(side) is int and dtype.kind in "iu" else side for side in (x, y))
    values = [cast_operand(side, dtype, shape) for side in (x, y)]
    return wrap(ew.where(cast_operand(condition, BOOL, shape), *values), Form.ARRAY)


@implements(np.clip)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: None = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    if not (a_min is a_max is None or min is max is None):
        raise ValueError(located("np.clip takes either a_min and a_max, or min and max"))
    result = wrap(lift(a))
    low, high = (a_min, a_max) if min is max is None else (min, max)
    if result.dtype.kind in "iu":  # a Python int beyond the dtype's range is no bound
        low = None if type(low) is int and low <= np.iinfo(result.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(result.dtype).max else high
    if low is None or high is None:
        result = result if low is None else np.maximum(result, low)
        return result if high is None else np.minimum(result, high)
    low, high = operand(low), operand(high)
    result = result.astype(result_dtype(result, low, high), copy=False)
    if operand_shape(low) or operand_shape(high):
        return np.minimum(np.maximum(result, low), high)
    # Of 0.0 and -0.0 these ufuncs give the second. Between two numbers `clip` keeps the element.
    return np.minimum(high, np.maximum(low, result))


@implements(np.astype)
def astype(x: Any, dtype: Any, *, copy: bool = True, order: Fixed = "K") -> Any:
    dtype = supported_dtype(dtype)
    if not copy and dtype == x.dtype:
        return x
    form = Form.ARRAY if x.form is Form.ARRAY else Form.SCALAR
    return writable(wrap(converted(lift(x), dtype), form))


def _python_operator(ufunc: np.ufunc, *numbers: Any) -> Any:
    """Python's arithmetic differs from NumPy's in its bools, and in raising errors."""
    is_logic = ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
    operands = [wrap(lift(x)) for x in numbers]
    operands = [x.astype(int) if x.dtype == BOOL and not is_logic else x for x in operands]
    if ufunc in (np.less, np.less_equal) and any(x.dtype.kind == "c" for x in operands):
        raise TypeError(located("Python's complex numbers have no order"))
    with np.errstate(all="ignore"):
        result = ufunc(*operands)

    def forbid(fault: Any, error: type[Exception], message: str) -> None:
        check(lift(~fault), error=error, message=message)

    if ufunc in (np.divide, np.floor_divide, np.remainder):
        forbid(operands[1] == 0, ZeroDivisionError, "division by zero")
    if ufunc is np.power and result.dtype.kind == "f":
        x, y = operands
        finite = np.isfinite(x) & np.isfinite(y)
        forbid(finite & (x == 0) & (y < 0), ZeroDivisionError, "zero to a negative power")
        forbid(finite & np.isinf(result), OverflowError, "the power is out of range")
        message = "this power of a negative Python float is complex. Convert it with complex()."
        forbid(finite & np.isnan(result), TraceError, message)
    if ufunc is np.power and result.dtype.kind == "c":
        x, y = operands
        is_pole = (x == 0) & ((y.real < 0) | (y.imag != 0))
        forbid(is_pole, ZeroDivisionError, "zero to a negative or complex power")
        forbid(np.isinf(result), OverflowError, "complex exponentiation")
    if result.dtype.kind == "i" and ufunc in _MAY_OVERFLOW:
        x, y = (x.astype(float) for x in operands)
        size = x * np.exp2(y) if ufunc is np.left_shift else ufunc(x, y)
        message = "this Python int outgrows 64 bits, which compiled code cannot hold.\nUse a float."
        forbid(abs(size) >= 2.0**63, TraceError, message)
    return wrap(lift(result), Form.WEAK)


# Among numbers that the program computes, each of Python's operators.
for _ufunc, _operator in OPERATORS.items():
    implements(_operator)(functools.partial(_python_operator, _ufunc))
