"""Call Python from a compiled program: for prints, random draws and foreign code."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import (
    Array,
    current_interpreter,
    innermost,
    is_concrete,
    on_host,
    primitive_of,
)
from nbtrace.core.staging import Stage
from nbtrace.frontend.context import current_trace, eagerly
from nbtrace.frontend.conversion import Packing, in_form, is_numeric, unpack
from nbtrace.frontend.tracer import Form, Tracer
from nbtrace.ir import Graph, Value, dims, guards
from nbtrace.ir.rewriting import free_symbols
from nbtrace.ops.effects import host_call


def call_on_host(
    name: str, function: Callable[..., Any], args: Any, rehearse: Callable[..., Any] | None = None
) -> Any:
    """Stage `function(*args)`, with ndarrays and numbers in place of the tracers among `args`.

    To learn the types of its results, `rehearse`, or else the function itself, is run once now.
    """
    operands, given = unpack(args, lambda leaf: isinstance(leaf, Tracer))

    def plain(arrays: Sequence[np.ndarray]) -> Any:
        rest = iter(arrays)
        forms = (Form.ARRAY if slot is Form.TENSOR else slot for slot in given.slots)
        return pytree.unflatten(
            given.structure, [in_form(next(rest), f) if type(f) is Form else f for f in forms]
        )

    examples = [np.array(_example(operand)) for operand in operands]
    with eagerly(), np.errstate(all="ignore"):
        results, packing = unpack((rehearse or function)(*plain(examples)))
    _refuse_objects(name, packing)

    def run(*arrays: np.ndarray) -> list[Array]:
        with eagerly():
            return unpack(function(*plain(arrays)))[0]

    types = tuple((result.dtype, result.shape) for result in results)
    outputs = host_call(*operands, function=run, types=types, name=name)
    if trace := current_trace():
        trace.examples.update(zip(map(innermost, outputs), results, strict=True))
    return packing.rebuild(outputs)


def _refuse_objects(name: str, packing: Packing) -> None:
    for slot in packing.slots:
        if slot is not None and type(slot) is not Form and not is_numeric(slot):
            cause = f"{name} gives a {type(slot).__name__}, which a compiled program cannot hold."
            raise unsupported(cause, "Let it give arrays and numbers alone.")


def origin(value: Value) -> Value:
    """For an input of an inner graph, the value of an outer one that it is known to be."""
    trace = current_trace()
    stages = [stage for stage in current_interpreter().lineage() if isinstance(stage, Stage)]
    while value.node is None:
        outer = next((o for s in stages for o, inner in s.captured.items() if inner is value), None)
        outer = trace.origins.get(value) if outer is None and trace else outer
        # An entry of a batch has no value of its own, and gets a new one each time.
        if not isinstance(found := innermost(outer), Value) or found is not innermost(outer):
            break
        value = found
    return value


def ancestry(values: Sequence[Array], stop: Callable[[Value], bool]) -> Iterator[Value]:
    """The staged values that these follow from, each after its own operands."""
    done: set[Value] = set()
    stack = [origin(v) for v in map(innermost, values) if isinstance(v, Value)]
    while stack:
        value = stack[-1]
        operands = () if value.node is None or stop(value) else map(origin, value.node.operands)
        if waiting := [operand for operand in operands if operand not in done]:
            stack += waiting
        elif stack.pop() not in done:
            done.add(value)
            yield value


def _example(array: Array) -> np.ndarray:
    """Its value in the call that is being traced, as far as that is known: else ones."""
    if is_concrete(wanted := innermost(array)):
        return on_host(array)
    trace = current_trace()
    given = trace.examples if trace else {}
    known: dict[Value, np.ndarray] = {}
    for value in ancestry([wanted], stop=given.__contains__):
        node, shape = value.node, tuple(map(guards.concrete, value.type.shape))
        own = free_symbols(Graph("", (), [node] if node else [], ()))
        if value in given:
            known[value] = trace.example(value)
        elif (
            node is None
            or (node.regions and node.has_effect)
            or any(x.most is not None for x in own)
        ):
            known[value] = np.ones(shape, value.type.dtype)
        else:
            for variable in own:
                guards.concrete(dims.from_variable(variable))
            with np.errstate(all="ignore"):
                results = primitive_of(node.op).compute(
                    [known[origin(v)] for v in node.operands], node.attrs
                )
            known[value] = results[node.results.index(value)]
    return known[origin(wanted)]
