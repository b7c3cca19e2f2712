"""A call's arguments as traced code sees them. Their structure has selected the variant already."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.frontend.capture.arguments import Arguments, parameter_names
from nbtrace.frontend.capture.inputs import TraceInputs
from nbtrace.frontend.guards.objects import BY_VALUE
from nbtrace.frontend.guards.sources import ARGUMENTS, LEAVES, Source
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import Trace
from nbtrace.frontend.tracers.long_lists import looks_long
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import form_of
from nbtrace.ir import Value
from nbtrace.ir.scopes import setting


def mirrored(
    trace: Trace, inputs: TraceInputs, fn: Any, arguments: Arguments, values: Sequence[Value]
) -> list[Any]:
    """The positional ones, and then any keywords. `values` are their inputs of the graph."""
    by_position = dict(zip(arguments.positions, values, strict=True))
    leaves = ((i, by_position.get(i)) for i in range(len(arguments.leaves)))
    visit = functools.partial(_visit, trace, inputs, arguments, leaves)
    args, *kwargs = arguments.tree
    names = [parameter_names(fn, len(args)), *map(list, kwargs)]
    parts = (
        trace.recorder.call("the arguments", operator.itemgetter(i), ARGUMENTS)
        for i in range(len(names))
    )
    with setting(pytree.field_reader, None):
        return [inputs.mirror(source, visit, own) for source, own in zip(parts, names, strict=True)]


def _visit(
    trace: Trace,
    inputs: TraceInputs,
    arguments: Arguments,
    leaves: Iterator[tuple[int, Value | None]],
    source: Source,
) -> Any:
    """`leaves` gives each leaf's position, and its input of the graph if it has one."""
    thing = trace.recorder.values[source]
    if pytree.split(thing) is None or arguments.is_whole(thing):
        position, value = next(leaves)
        source = trace.recorder.call(
            source.label, operator.itemgetter(position), LEAVES
        )  # a shorter way to it
        if value is not None:
            return _input_tracer(trace, inputs, source, value)
        return thing if isinstance(thing, BY_VALUE) else inputs.wrap(source, looks_long(thing))
    is_alias = not isinstance(thing, tuple) and inputs.is_alias(source)
    if not is_alias and not inputs.is_left_to_run_time(source):
        return inputs.know(
            source,
            inputs.mirror(source, functools.partial(_visit, trace, inputs, arguments, leaves)),
        )
    for _ in pytree.flatten(thing, arguments.is_whole)[0]:
        next(leaves)
    return inputs.view_of(thing) if is_alias else inputs.know(source, inputs.handle(source))


def _input_tracer(trace: Trace, inputs: TraceInputs, source: Source, value: Value) -> Any:
    leaf, value.name = trace.recorder.values[source], source.label
    trace.examples[value] = leaf
    if not isinstance(leaf, Tracer):
        if form_of(leaf) is Form.WEAK:
            return Number(value, source)
        if form_of(leaf) is Form.SCALAR:
            scalar = ArrayTracer(value, Form.SCALAR)
            scalar.source = source if isinstance(leaf, np.integer) else None
            return scalar
    return (
        inputs.view_of(leaf)
        if inputs.is_alias(source)
        else inputs.know(source, inputs.holder(source, value))
    )
