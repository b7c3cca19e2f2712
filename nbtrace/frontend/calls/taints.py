"""No gradient passes through Python's text, files and objects, so none may be lost there unseen.

Whatever a value with a gradient goes into is tainted. A float that comes out of it is refused a
derivative, and so is a use of it as a key.
"""

import decimal
import fractions
import io
import os
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from nbtrace.autodiff.reverse import NoGrad
from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import (
    EVALUATE,
    Array,
    Wrapper,
    current_interpreter,
    innermost,
    settled,
    type_of,
)
from nbtrace.core.staging import Stage
from nbtrace.frontend.calls.proxies import is_journalled
from nbtrace.frontend.calls.refusals import FOR_GRADIENTS
from nbtrace.frontend.calls.resolver import is_function
from nbtrace.frontend.calls.results import Handle
from nbtrace.frontend.guards.objects import BY_VALUE
from nbtrace.frontend.tracers.context import Trace, current_trace, eager_run, name_of
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.dispatch import has_traced, tracers_among
from nbtrace.frontend.tracers.registry import full_name
from nbtrace.frontend.tracers.templates import Template
from nbtrace.frontend.tracers.tracer import NUMERAL, Tracer
from nbtrace.frontend.tracers.values import is_numeric

# Of the values that went into one object. One with a gradient says as much as many.
MOST_TAINTS = 8

_SPELLED = (str, decimal.Decimal, fractions.Fraction)


def refuse_gradient(function: Any) -> NoReturn:
    name = full_name(function) if hasattr(function, "__name__") else name_of(function)
    raise unsupported(
        f"{name} is foreign code, and no gradient can pass through it.", FOR_GRADIENTS
    )


def files_among(args: Sequence[Any]) -> list[str]:
    """The files that a call's first arguments may name. `np.save` adds a suffix of its own."""
    things = (own.example if isinstance(own := deferred(x), Handle) else x for x in args[:2])
    names: Any = (getattr(x, "name", 0) if issubclass(type(x), io.IOBase) else x for x in things)
    return [
        os.path.splitext(x)[0]
        for x in names
        if issubclass(type(x), str | os.PathLike) and not deferred(x)
    ]


# In a trace


def is_differentiated(values: Sequence[Array]) -> bool:
    """Whether a gradient may pass through one of them, in the trace or around it."""
    floats = [settled(x) for x in values if type_of(x).is_inexact and not isinstance(x, np.ndarray)]
    if isinstance(current_interpreter(), NoGrad) or not floats:
        return False
    if any(isinstance(x, Wrapper) and x.has_derivative for x in floats):
        return True
    trace = current_trace()
    return bool(trace and trace.require("whether it is differentiated", _is_transformed))


def _is_transformed() -> bool:
    return current_interpreter() is not EVALUATE


def reaching(
    trace: Trace, template: Template, args: Sequence[Any], shared: Sequence[Hashable], is_pure: bool
) -> list[Array]:
    """All floats that may reach a call's result. Those that it is given go on into its objects."""
    handles = [x for x in template.handles if isinstance(x, Handle)]
    places: list[Hashable] = [x.key for x in handles if not issubclass(x.kind, BY_VALUE)]
    places += [trace.inputs.source_of(x) for x in template.outside if not is_function(x)]
    places += [*shared, *([] if is_pure else files_among(args))]
    given = [x for x in template.operands if type_of(x).is_inexact]
    given += [x for handle in handles for x in handle.depends]
    found, taints = given, trace.effects.taints
    for place in places:
        found = [*found, *taints.get(place, ())]
        taints[place] = _few([*taints.get(place, ()), *given])
    return _few(found)


def _few(values: list[Array]) -> list[Array]:
    unique = {id(x): x for x in values}.values()
    return sorted(unique, key=lambda x: isinstance(x, Wrapper))[-MOST_TAINTS:]


def is_in_scope(value: Array) -> bool:
    """Whether it is not of a branch or a loop that has ended."""
    stages = (x for x in current_interpreter().lineage() if isinstance(x, Stage))
    return any(innermost(value) in stage.own for stage in stages)


# Eagerly, where text is plain text, and is known again by the numbers in it


def has_gradient(*things: Any) -> bool:
    return any(isinstance(x, Tracer) and x.carries_gradient for x in tracers_among(things))


def _marks(x: Any) -> list[Hashable]:
    if type(x) in (list, tuple):
        return [mark for item in x for mark in _marks(item)]
    if issubclass(type(x), complex | np.complexfloating):
        return _marks([x.real, x.imag])
    if issubclass(type(x), float | np.floating):
        return [x] if x else []
    if issubclass(type(x), bytes):
        return [x, *NUMERAL.findall(x.decode("latin-1"))] if x else []
    numerals = NUMERAL.findall(str(x)) if type(x) in _SPELLED else []
    is_kept = is_journalled(x) or type(x) in (io.StringIO, io.BytesIO)
    return [*numerals, *files_among([x]), *[("object", id(x))] * is_kept]


def taint(*things: Any) -> None:
    """Of an array, its elements and its bytes."""
    if run := eager_run.get():
        for x in things:
            run.taints.update(_marks([*x.ravel(), x.tobytes()] if type(x) is np.ndarray else x))


def is_tainted(x: Any) -> bool:
    run = eager_run.get()
    return bool(run and run.taints and not run.taints.isdisjoint(_marks(x)))


def pass_taint_on(function: Any, args: Sequence[Any], result: Any) -> None:
    """After a call of foreign code. A number that has only been rounded is no secret."""
    if any(is_tainted(x) for x in args if not is_numeric(x)):
        leaves = pytree.flatten(result)[0]
        arrays = (np.asarray(x) for x in leaves if _is_numbers(x) and not has_traced(x))
        if any(x.dtype.kind in "fc" for x in arrays):
            refuse_gradient(function)
        taint(*(x for x in [result] if is_journalled(x) or type(x) in (bytes, *_SPELLED)))


def _is_numbers(x: Any) -> bool:
    return is_numeric(x) or hasattr(type(x), "__array__")
