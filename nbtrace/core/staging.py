"""From Python code to a graph, and from a graph back to `bind` calls."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from nbtrace.core.errors import attributed_to, user_location
from nbtrace.core.limits import Tally
from nbtrace.core.nans import nan_origins
from nbtrace.core.primitive import (
    Array,
    Interpreter,
    Primitive,
    bind,
    current_interpreter,
    innermost,
    interpreting,
    is_concrete,
    is_staging,
    on_host,
    primitive_of,
    settled,
    type_of,
)
from nbtrace.core.rooms import present_sizes, with_enough_room
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Variable
from nbtrace.ir.graph import Attrs, Graph, Value
from nbtrace.ir.rewriting import (
    Builder,
    free_symbols,
    fresh_size,
    substitute_sizes,
    with_fresh_sizes,
    with_sizes,
)
from nbtrace.ir.sizes import attribute_symbols, is_binder

_NOWHERE = nullcontext()


class Stage(Interpreter):
    """Records what is bound. Values of other interpreters become further inputs of the graph."""

    is_transform = True

    def __init__(self, inputs: Sequence[Value]) -> None:
        self.parent, self.stage, self.scope = current_interpreter(), self, self
        self.builder = Builder()
        self.inputs = list(inputs)
        self.captured: dict[Array, Value] = {}
        self.own = set(inputs)
        self.tally: Tally | None = getattr(self.parent.stage, "tally", None)
        self.equal_sizes = (self.parent.stage or self).equal_sizes

    def add_input(self, value: Value) -> None:
        self.inputs.append(value)
        self.own.add(value)

    def lift(self, value: Array) -> Value:
        value = settled(value)
        if isinstance(value, np.ndarray):
            return self._constant(value)
        if value in self.own:
            return value
        if value not in self.captured:
            self.captured[value] = Value(type_of(value))
        return self.captured[value]

    def _constant(self, array: np.ndarray) -> Value:
        if array.size == 1 or (array.size and not any(array.strides)):
            return self.builder.emit("full", value=array.flat[0], shape=array.shape)
        frozen = np.array(array, order="C")
        frozen.flags.writeable = False
        return self.builder.emit("constant", value=frozen)

    def apply(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        self.builder.location = user_location()
        before, values = len(self.builder.nodes), [self.lift(operand) for operand in operands]
        if primitive.inlined:
            results = self.builder.inline(with_fresh_sizes(primitive.inlined(**attrs)), values)
        else:
            results = list(self.builder.emit_all(primitive, values, attrs))
        self.own.update(results)
        if self.tally:
            self.tally.add(len(self.builder.nodes) - before)
        return results


class Folding(Interpreter):
    """Computes at once what is bound on ndarrays alone, and passes on the rest."""

    parent: Interpreter

    def __init__(self) -> None:
        self.nest_in(current_interpreter())

    def apply(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        is_known = all(type(operand) is np.ndarray for operand in operands)
        if is_known and primitive.lowering and not attribute_symbols(tuple(attrs.values())):
            return primitive.compute(operands, attrs)
        return self.parent.apply(primitive, operands, attrs)


def folding() -> AbstractContextManager[Interpreter]:
    current = current_interpreter()
    return interpreting(current if type(current) is Folding else Folding())


def stage(
    name: str, function: Callable[..., Sequence[Array]], inputs: Sequence[Value]
) -> tuple[Graph, list[Array]]:
    """The graph of `function`, and the outside values that its last inputs stand for."""
    interpreter = Stage(inputs)
    try:
        with interpreting(interpreter):
            outputs = [interpreter.lift(output) for output in function(*inputs)]
    finally:
        interpreter.is_active = False
    all_inputs = [*interpreter.inputs, *interpreter.captured.values()]
    return Graph(name, all_inputs, interpreter.builder.nodes, outputs), list(interpreter.captured)


def stage_like(name: str, function: Callable[..., Sequence[Array]], like: Sequence[Array]) -> Graph:
    """The graph of a function that reads nothing but its arguments, which are like these."""
    graph, captured = stage(name, function, [Value(type_of(value)) for value in like])
    assert not captured
    return graph


def staged_into(
    builder: Builder, function: Callable[..., Sequence[Array]], operands: Sequence[Value]
) -> list[Value]:
    """For passes: add what `function` binds to a graph that is being built."""
    location = builder.location
    with attributed_to(location):
        graph = stage_like("", function, operands)
    results = builder.inline(graph, operands)
    builder.location = location
    return results


def replay(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    """Bind a graph's nodes under the current interpreter."""
    values = dict(zip(graph.inputs, arguments, strict=True))
    sizes: dict[Variable, Dim] = {}
    for node in graph.nodes:
        operands = [values[v] for v in node.operands]
        if is_binder(node):
            symbol, is_known = dims.variable(node.attrs["symbol"]), _is_known(operands[0])
            sizes[symbol] = int(on_host(operands[0])) if is_known else fresh_size(symbol)
            if is_known:
                continue
        with attributed_to(node.location):
            results = bind(primitive_of(node.op), operands, with_sizes(node.attrs, sizes))
        values.update(zip(node.results, results, strict=True))
    return [values[output] for output in graph.outputs]


def _is_known(count: Array) -> bool:
    return is_concrete(innermost(count)) and not is_staging()


def evaluate_in_rooms(graph: Graph, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    """As `evaluate_graph`, for a graph whose only free symbols are rooms."""
    rooms = free_symbols(graph)
    return with_enough_room(
        lambda: evaluate_graph(substitute_sizes(graph, present_sizes(rooms)), arguments)
    )


def evaluate_graph(graph: Graph, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run a graph without free symbols. Results may be views of arguments or each other."""
    values, origins = dict(zip(graph.inputs, arguments, strict=True)), nan_origins.get()
    sizes: dict[Variable, Dim] = {}
    for node in graph.nodes:
        operands = [values[v] for v in node.operands]
        if is_binder(node):
            sizes[dims.variable(node.attrs["symbol"])] = int(operands[0])
            continue
        try:
            with attributed_to(node.location) if origins else _NOWHERE:
                results = primitive_of(node.op).compute(operands, with_sizes(node.attrs, sizes))
        except Exception as error:
            is_check = node.op.effect and primitive_of(node.op).lowering
            if is_check and node.location and isinstance(node.attrs.get("error", type), type):
                error.args = (f"{node.location}: {error}",)
            raise
        values.update(zip(node.results, results, strict=True))
    outputs = [values[output] for output in graph.outputs]
    if origins:
        origins.returned(outputs)
    return outputs
