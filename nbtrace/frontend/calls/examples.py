"""What staged values are in the call that is being traced. A call to Python needs them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, current_interpreter, innermost, is_concrete, on_host
from nbtrace.core.rooms import Room, present_sizes, with_enough_room
from nbtrace.core.staging import Stage, evaluate_graph
from nbtrace.frontend.calls.results import Surprise
from nbtrace.frontend.guards.choices import Retrace
from nbtrace.frontend.guards.journal import running
from nbtrace.frontend.tracers.context import Trace, active_trace, current_trace, eagerly
from nbtrace.frontend.tracers.tracer import Tracer
from nbtrace.frontend.tracers.values import lift
from nbtrace.ir import Graph, Node, Value, dims, guards
from nbtrace.ir.dims import Variable
from nbtrace.ir.rewriting import free_symbols, substitute_sizes
from nbtrace.ir.sizes import binders, mentioned
from nbtrace.ops.effects import in_room
from nbtrace.runtime.exchange import is_foreign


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


def _sources(node: Node) -> list[Value]:
    """Its operands, and the values of the late sizes that it mentions."""
    own = (active_trace().late.count(size) for size in _late_sizes(node))
    return [origin(x) for x in map(innermost, (*node.operands, *own)) if isinstance(x, Value)]


def _late_sizes(node: Node) -> set[Variable]:
    if not (trace := current_trace()) or not trace.late.has_sizes:
        return set()
    return mentioned(node) - binders(x for r in node.regions for x in r.walk()).keys()


def ancestry(values: Sequence[Array], stop: Callable[[Value], bool]) -> Iterator[Value]:
    """The staged values that these follow from, each after its own operands."""
    done: set[Value] = set()
    stack = [origin(v) for v in map(innermost, values) if isinstance(v, Value)]
    while stack:
        value = stack[-1]
        operands = () if value.node is None or stop(value) else _sources(value.node)
        if waiting := [operand for operand in operands if operand not in done]:
            stack += waiting
        elif stack.pop() not in done:
            done.add(value)
            yield value


def _given(trace: Trace, value: Value) -> np.ndarray | None:
    """What an input of the graph is, unless it is an entry of a batch or an outer transform's."""
    with eagerly():
        thing = trace.examples.get(value, value)
        known = on_host(lift(thing) if isinstance(thing, Tracer) or is_foreign(thing) else thing)
    return None if isinstance(known, Value) else np.asarray(known, value.type.dtype)


def _computed(
    node: Node, operands: Sequence[np.ndarray], late: Mapping[Variable, int] = {}
) -> list[np.ndarray]:
    graph = Graph("", inputs := list(dict.fromkeys(node.operands)), [node], node.results)
    symbols, known = free_symbols(graph), dict(zip(node.operands, operands, strict=True))
    others = (x for x in symbols if x not in late and type(x) is not Room)
    sizes = {x: guards.current_value(dims.from_variable(x)) for x in others} | {**late}

    def fitted(x: np.ndarray, shape: Any) -> np.ndarray:
        """A room may have grown since an operand was stowed in it."""
        return x if x.shape == shape else in_room(x, shape=shape)

    def attempt() -> list[np.ndarray]:
        own = substitute_sizes(graph, sizes | present_sizes(symbols))
        pairs = zip(inputs, own.inputs, strict=True)
        return evaluate_graph(own, [fitted(known[old], new.type.shape) for old, new in pairs])

    with eagerly(), np.errstate(all="ignore"):
        return with_enough_room(attempt)


def plausible(array: Array) -> np.ndarray:
    """A value as far as that can be known without any effect, and else ones."""
    if is_concrete(wanted := innermost(array)):
        return on_host(array)
    trace = current_trace()
    given = trace.examples if trace else {}
    known: dict[Value, np.ndarray] = {}
    for value in ancestry([wanted], stop=given.__contains__):
        node, sizes = value.node, value.type.shape
        is_open = [guards.is_late(x) or present_sizes(dims.symbols(x)) for x in sizes]
        shape = [1 if own else guards.concrete(x) for x, own in zip(sizes, is_open, strict=True)]
        own = free_symbols(Graph("", (), [node] if node else [], ()))
        if (
            trace
            and value in given
            and not any(is_open)
            and (found := _given(trace, value)) is not None
        ):
            known[value] = found
        elif (
            node is None
            or value in given
            or (node.regions and node.has_effect)
            or any(x.most is not None or type(x) is Room for x in own)
        ):
            known[value] = np.ones(shape, value.type.dtype)
        else:
            operands = [known[origin(v)] for v in node.operands]
            known[value] = _computed(node, operands)[node.results.index(value)]
    return known[origin(wanted)]


def actual(trace: Trace, arrays: Sequence[Array]) -> list[np.ndarray] | None:
    """Make the effects that are staged so far happen, and give these values as they then are.

    None if the program is in a branch, a loop or a batch here, or has stopped at an error before.
    """
    if current_interpreter().scope is not trace.stage or running.get() is None:
        return None
    known, nodes = trace.effects.actual, trace.stage.builder.nodes

    def compute(node: Node) -> None:
        sizes = [*_late_sizes(node)]
        counts = map(int, values_of([*map(trace.late.count, sizes)]))
        results = _computed(node, values_of(node.operands), dict(zip(sizes, counts, strict=True)))
        known.update(zip(node.results, results, strict=True))

    def values_of(wanted: Sequence[Array]) -> list[np.ndarray]:
        for value in ancestry(wanted, stop=known.__contains__):
            if value in known:
                continue
            if value.node:
                compute(value.node)
            elif (found := _given(trace, value)) is not None:
                known[value] = found
            else:
                raise LookupError(value)
        return [on_host(x) if is_concrete(innermost(x)) else known[innermost(x)] for x in wanted]

    try:
        for node in nodes[trace.effects.evaluated :]:
            if node.has_effect:
                compute(node)
            trace.effects.evaluated += 1
        return values_of(arrays)
    except Surprise:
        raise Retrace from None  # with what that call has added to the examples
    except Exception as error:
        trace.effects.has_stopped = type(error) is not LookupError
        return None
