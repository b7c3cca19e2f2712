"""Do ops for every entry along a new first axis at once: an interpreter, and its rules' helpers."""

from collections.abc import Callable, Sequence

from nbtrace.core.errors import leaked_tracer
from nbtrace.core.primitive import (
    Array,
    Interpreter,
    Primitive,
    Wrapper,
    current_interpreter,
    interpreting,
    settled,
    shape_of,
)
from nbtrace.core.rules import Mapped
from nbtrace.core.staging import replay, stage
from nbtrace.ir.dims import Dim
from nbtrace.ir.graph import Attrs, Graph, Value
from nbtrace.ir.types import Type
from nbtrace.ops.reductions import broadcast_to


class Batched(Wrapper):
    """One entry, whichever it is, of a value that has them all along its first axis."""

    __slots__ = ()
    is_opaque = True

    def __init__(self, entries: Array, interpreter: "Batch") -> None:
        super().__init__(entries, interpreter)
        self.type = self.type.with_shape(self.type.shape[1:])

    def afterwards(self) -> Array:
        raise leaked_tracer()


class Batch(Interpreter):
    parent: Interpreter
    is_transform = True

    def __init__(self) -> None:
        self.nest_in(current_interpreter())
        self.scope = self

    def unwrapped(self, values: Sequence[Array]) -> Mapped:
        values = [*map(settled, values)]
        flags = [isinstance(x, Batched) and x.interpreter is self for x in values]
        return [x.primal if flag else x for x, flag in zip(values, flags, strict=True)], flags

    def wrapped(self, values: Sequence[Array], flags: Sequence[bool]) -> list[Array]:
        return [Batched(x, self) if flag else x for x, flag in zip(values, flags, strict=True)]

    def apply(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        values, flags = self.unwrapped(operands)
        if not any(flags):
            return self.parent.apply(primitive, values, attrs)
        with interpreting(self.parent):
            return self.wrapped(*bind_batched(primitive, values, flags, attrs))


def batch_size(values: Sequence[Array], flags: Sequence[bool]) -> Dim:
    return shape_of(values[list(flags).index(True)])[0]


def all_batched(
    values: Sequence[Array], flags: Sequence[bool], size: Dim, wanted: Sequence[bool] | None = None
) -> list[Array]:
    """With the new axis on every value, or on the wanted ones."""
    triples = zip(values, flags, [True] * len(values) if wanted is None else wanted, strict=True)
    return [broadcast_to(x, (size, *shape_of(x))) if need > has else x for x, has, need in triples]


def bind_batched(
    primitive: Primitive, operands: Sequence[Array], flags: Sequence[bool], attrs: Attrs
) -> Mapped:
    """The flagged operands, one at least, have the new axis. The others serve every entry."""
    batching = primitive.batching
    assert batching, f"{primitive} has no batching rule"
    if batching.selective:
        results = batching.rule(flags, *operands, **attrs)
    else:
        results = batching.rule(*all_batched(operands, flags, batch_size(operands, flags)), **attrs)
    if batching.mixed:
        return results
    results = results if primitive.variadic else [results]
    return results, [True] * len(results)


def map_over(
    function: Callable[..., Sequence[Array]], operands: Sequence[Array], flags: Sequence[bool]
) -> Mapped:
    """A function's results for every entry, and which of them have the new axis."""
    batch = Batch()
    try:
        with interpreting(batch):
            return batch.unwrapped(function(*batch.wrapped(operands, flags)))
    finally:
        batch.is_active = False


def batched_type(type: Type, size: Dim, flag: bool = True) -> Type:
    return type.with_shape((size, *type.shape)) if flag else type


def batch_graph(
    graph: Graph, flags: Sequence[bool], size: Dim, wanted: Sequence[bool] = ()
) -> tuple[Graph, list[bool]]:
    """The graph for a batch. Its first outputs get the new axis in any case, if `wanted`."""
    has_axis: list[bool] = []

    def run(*inputs: Array) -> list[Array]:
        outputs, own = map_over(lambda *entries: replay(graph, entries), inputs, flags)
        has_axis.extend(flag or any(wanted[i : i + 1]) for i, flag in enumerate(own))
        return all_batched(outputs, own, size, has_axis)

    pairs = zip(graph.inputs, flags, strict=True)
    inputs = [Value(batched_type(v.type, size, flag), name=v.name) for v, flag in pairs]
    return stage(graph.name, run, inputs)[0], has_axis
