"""`np.errstate(over="raise")` and its kin. Compiled code has no floating-point exceptions.

So each result is checked for the signs of one. If there are any, the program stops, and the call is
made again as plain Python, where NumPy decides.
"""

import functools
import operator
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from nbtrace.frontend.calls import hooks
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.registry import When, overload
from nbtrace.frontend.tracers.values import as_array, is_numeric, lift
from nbtrace.ops.effects import check

_WARNED = ("over", "divide", "invalid")
_MAY_UNDERFLOW = (np.exp, np.exp2, np.multiply, np.divide, np.power, np.square, np.reciprocal)


def _watching(function: Any, errors: Collection[str] = (), is_used: bool = True) -> Any:
    """An overload of a function that may turn floating-point errors into exceptions."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if (trace := current_trace()) and {"raise", "error"} & {
            *map(str, [*args, *kwargs.values()])
        }:
            trace.effects.watches_floats = trace.effects.has_handlers = True
            trace.effects.float_errors.update(errors)
        return hooks.without_overload(function, is_used)(*args, **kwargs)

    return call


overload(np.errstate, when=When.ALWAYS)(_watching(np.errstate))
for _function in (np.seterr, warnings.catch_warnings):
    overload(_function, when=When.ALWAYS)(_watching(_function, _WARNED))
for _filter in (warnings.simplefilter, warnings.filterwarnings):
    overload(_filter, when=When.ALWAYS)(_watching(_filter, _WARNED, is_used=False))


def check_floats(function: Any, args: Sequence[Any], result: Any, also: Collection[str]) -> None:
    errors = {name for name, mode in np.geterr().items() if mode == "raise"}.union(also)
    is_float = isinstance(result, ArrayTracer) and result.type.is_inexact
    if not errors or not is_float or result.viewing or function in (np.where, operator.getitem):
        return
    operands = [as_array(x) for x in args if is_numeric(x)]
    is_elementwise = isinstance(function, np.ufunc) and not function.signature

    def in_all(test: Any) -> Any:
        tests = (test(x) if is_elementwise else test(x).all() for x in operands)
        return functools.reduce(np.logical_and, tests, True)

    fault = np.zeros((), bool)
    if errors & {"over", "divide"}:
        fault = fault | (np.isinf(result) & in_all(np.isfinite))
    if "invalid" in errors:
        fault = fault | (np.isnan(result) & in_all(lambda x: ~np.isnan(x)))
    if "under" in errors and function in _MAY_UNDERFLOW:
        tiny = np.finfo(result.dtype).tiny
        fault = fault | ((abs(result) < tiny) & in_all(lambda x: x != 0))
    check(lift(~fault), error=FloatingPointError, message="a floating-point error")
