"""Elementwise functions that are no ufuncs, and comparisons of whole arrays."""

import math
from typing import Any

import numpy as np

from nbtrace.core.errors import located
from nbtrace.frontend.overloads.numpy.complex_numbers import from_parts
from nbtrace.frontend.overloads.numpy.composite import Arr, Itself, composite, forbid
from nbtrace.frontend.overloads.numpy.indexing import within
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.values import as_array, lift, operand, result_dtype, wrap
from nbtrace.ops.special import polynomial


@composite(np.isposinf)
def isposinf(x: Arr, out: None = None) -> Any:
    return np.isinf(x) & ~np.signbit(x)


@composite(np.isneginf)
def isneginf(x: Arr, out: None = None) -> Any:
    return np.isinf(x) & np.signbit(x)


@composite(np.fix)
def fix(x: Arr, out: None = None) -> Any:
    return np.trunc(x)


@composite(np.round, np.around)
def round_(a: Arr, decimals: int = 0, out: None = None) -> Any:
    if a.type.is_complex:
        return from_parts(round_(a.real, decimals), round_(a.imag, decimals))[()]
    if a.dtype.kind in "iu" and decimals >= 0:
        return a[()]
    scale = 10.0 ** abs(int(decimals))
    rounded = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return rounded.astype(a.dtype)


@composite(np.sinc)
def sinc(x: Arr) -> Any:
    """Near 0 it is a series, whose derivatives do not cancel."""
    angle = np.pi * x
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)]
    series = polynomial(terms[::-1], angle * angle)
    return np.where(abs(angle) < 1, series, np.sin(angle) / angle)[()]


@composite(np.nan_to_num)
def nan_to_num(
    x: Arr, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if not copy and x.form is not Form.SCALAR:
        x[...] = nan_to_num(x, True, nan, posinf, neginf)
        return Itself(x) if x.ndim else x[()]
    if x.type.is_complex:
        return from_parts(*(nan_to_num(p, True, nan, posinf, neginf) for p in (x.real, x.imag)))[()]
    if x.dtype.kind != "f":
        return x[()]
    limits = np.finfo(x.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    others = np.where(np.isnan(x), nan, np.where(x > 0, high, low)).astype(x.dtype)
    return np.where(np.isfinite(x), x, others)[()]


@composite(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Any:
    a, b = (x if isinstance(x, int | float | complex) else as_array(x) for x in (a, b))
    b = b * 1.0
    is_close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return is_close | (np.isnan(a) & np.isnan(b)) if equal_nan else is_close


def _as_python_bool(x: Any) -> Any:
    return wrap(lift(x), Form.WEAK)


@composite(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Any:
    return _as_python_bool(np.all(isclose(a, b, rtol, atol, equal_nan)))


@composite(np.array_equal)
def array_equal(a1: Arr, a2: Arr, equal_nan: bool = False) -> Any:
    if a1.shape != a2.shape:
        return False
    return _as_python_bool(np.all((a1 == a2) | (np.isnan(a1) & np.isnan(a2) & equal_nan)))


# With more elements to look among, a search is quicker than comparing with each.
FEW_TESTS = 64


@composite(np.isin)
def isin(
    element: Arr, test_elements: Arr, assume_unique: bool = False, invert: bool = False
) -> Any:
    tests = as_array(test_elements.ravel())
    if isinstance(count := tests.type.size, int) and count <= FEW_TESTS:
        found = np.any(element[..., None] == tests, -1)
    else:
        tests = as_array(np.sort(tests))
        at = np.searchsorted(tests, element)
        padded = as_array(np.append(tests, np.zeros(1, tests.dtype)))
        found = (at < tests.size) & (padded[at] == element)
    return np.where(invert, ~found, found)


@composite(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(located("select needs as many cases as conditions, and one at least"))
    conditions, choices = [*map(as_array, condlist)], [*choicelist, default]
    if any(condition.dtype != bool for condition in conditions):
        raise TypeError(located("the conditions of select must be boolean arrays"))
    dtype = result_dtype(*map(operand, choices))
    result, *choices = (as_array(choice).astype(dtype) for choice in reversed(choices))
    for condition, choice in zip(reversed(conditions), choices, strict=True):
        result = np.where(condition, choice, result)
    return result


@composite(np.choose)
def choose(a: Arr, choices: Any, out: None = None, mode: str = "raise") -> Any:
    choices = list(choices)
    numbers = within(a, len(choices), mode)
    forbid((numbers < 0) | (numbers >= len(choices)), ValueError, "invalid entry in choice array")
    return select([numbers == number for number in range(len(choices))], choices, False)[()]


@composite(np.unwrap)
def unwrap(p: Arr, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    is_whole = p.dtype.kind != "f" and isinstance(period, int)
    p = np.moveaxis(p, axis, -1)
    steps, half = np.diff(p), period // 2 if is_whole else period / 2
    wrapped = (steps + half) % period - half
    if not is_whole or period % 2 == 0:
        wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    is_jump = ~(abs(steps) < (period / 2 if discont is None else discont))
    rest = p[..., 1:] + np.where(is_jump, wrapped - steps, 0).cumsum(-1)
    return np.moveaxis(np.concatenate([p[..., :1], rest], -1).astype(wrapped.dtype), -1, axis)
