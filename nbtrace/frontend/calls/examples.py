"""What staged values are in the call that is being traced. A call to Python needs them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nbtrace.core.primitive import Array, current_interpreter, innermost, is_concrete, on_host
from nbtrace.core.staging import Stage, evaluate_graph
from nbtrace.frontend.calls.results import Surprise
from nbtrace.frontend.guards.choices import Retrace
from nbtrace.frontend.guards.journal import running
from nbtrace.frontend.tracers.context import Trace, current_trace, eagerly
from nbtrace.frontend.tracers.tracer import Tracer
from nbtrace.frontend.tracers.values import lift
from nbtrace.ir import Graph, Node, Value, dims, guards
from nbtrace.ir.rewriting import free_symbols, substitute_sizes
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


def _given(trace: Trace, value: Value) -> np.ndarray | None:
    """What an input of the graph is, unless it is an entry of a batch or an outer transform's."""
    with eagerly():
        thing = trace.examples.get(value, value)
        known = on_host(lift(thing) if isinstance(thing, Tracer) or is_foreign(thing) else thing)
    return None if isinstance(known, Value) else np.asarray(known, value.type.dtype)


def _computed(node: Node, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    graph = Graph("", inputs := list(dict.fromkeys(node.operands)), [node], node.results)
    sizes = {x: guards.current_value(dims.from_variable(x)) for x in free_symbols(graph)}
    known = dict(zip(node.operands, operands, strict=True))
    with eagerly(), np.errstate(all="ignore"):
        return evaluate_graph(substitute_sizes(graph, sizes), [known[x] for x in inputs])


def plausible(array: Array) -> np.ndarray:
    """A value as far as that can be known without any effect, and else ones."""
    if is_concrete(wanted := innermost(array)):
        return on_host(array)
    trace = current_trace()
    given = trace.examples if trace else {}
    known: dict[Value, np.ndarray] = {}
    for value in ancestry([wanted], stop=given.__contains__):
        node, shape = value.node, tuple(map(guards.concrete, value.type.shape))
        own = free_symbols(Graph("", (), [node] if node else [], ()))
        if trace and value in given and (found := _given(trace, value)) is not None:
            known[value] = found
        elif (
            node is None
            or value in given
            or (node.regions and node.has_effect)
            or any(x.most is not None for x in own)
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

    def values_of(wanted: Sequence[Array]) -> list[np.ndarray]:
        for value in ancestry(wanted, stop=known.__contains__):
            if value in known:
                continue
            if value.node:
                results = _computed(value.node, [known[x] for x in value.node.operands])
                known.update(zip(value.node.results, results, strict=True))
            elif (found := _given(trace, value)) is not None:
                known[value] = found
            else:
                raise LookupError(value)
        return [on_host(x) if is_concrete(innermost(x)) else known[innermost(x)] for x in wanted]

    try:
        for node in nodes[trace.effects.evaluated :]:
            if node.has_effect:
                results = _computed(node, values_of(node.operands))
                known.update(zip(node.results, results, strict=True))
            trace.effects.evaluated += 1
        return values_of(arrays)
    except Surprise:
        raise Retrace from None  # with what that call has added to the examples
    except Exception:
        return None
