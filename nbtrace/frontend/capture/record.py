"""What one trace leaves: a graph, all that the graph assumes, and how a call uses its outputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbtrace.core.forking import cached_property
from nbtrace.core.primitive import Array
from nbtrace.frontend.calls.homes import Home
from nbtrace.frontend.capture.arguments import Arguments
from nbtrace.frontend.guards.recorder import Guards, Values
from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.guards.stores import Before, Store
from nbtrace.frontend.tracers.values import Packing
from nbtrace.ir import Graph, dims
from nbtrace.ir.dims import Shape, Variable
from nbtrace.ir.graph import Location
from nbtrace.ir.guards import Condition
from nbtrace.passes.donation import Write
from nbtrace.runtime.compiler import Options

# Sizes 0 and 1 change what NumPy does (broadcasting, empty reductions), so they are never symbolic.
LEAST_SYMBOLIC_SIZE = 2


@dataclass
class Capture:
    """The graph's inputs are the arguments' values, then those of `inputs`, then the `captured`.

    Attributes:
        captured: Values of an enclosing `grad` that came by no way that the trace could see.
        results: Builds the result, and then each store's value, from the graph's outputs.
        writes: The stores into arrays that the program can make itself.
        homes: By their positions in `results`, of the stored arrays that foreign code may keep.
        calls_python: Whether the program does.
        calls_unknown: Whether one of those calls might write to any memory.
        needs_run: Whether those calls use outside objects or give results, which a `Run` holds.
        checks_results: Whether such a call may give what this variant has not foreseen.
        has_handlers: Whether the plain function may catch an error at which the program stops.
        unrolled: Each loop that was, with the reason and its line.
        token: Tells this trace from any other.
        device: That of its tensors, if it has any. Tensors among the results are there too.
        options: With the back end that runs it in place of "auto".
    """

    graph: Graph
    inputs: Sequence[Source]
    captured: list[Array]
    results: Packing
    stores: Sequence[Store]
    writes: tuple[Write, ...]
    homes: Mapping[int, Home]
    shapes: Sequence[Shape]
    size_guards: Collection[Condition]
    guards: Guards
    locks: Sequence[Source]
    calls_python: bool
    calls_unknown: bool
    needs_run: bool
    checks_results: bool
    has_handlers: bool
    unrolled: Collection[tuple[str, str, Location | None]]
    token: object
    device: str | None
    options: Options

    def sizes_for(self, shapes: Sequence[Shape]) -> Mapping[Variable, int] | None:
        """The symbols' values, if the graph serves inputs of these shapes."""
        pairs: Any = [
            p for both in zip(self.shapes, shapes, strict=True) for p in zip(*both, strict=True)
        ]
        sizes = {dims.variable(dim): size for dim, size in pairs if dims.is_symbol(dim)}
        fits = (
            all(size >= LEAST_SYMBOLIC_SIZE for size in sizes.values())
            and all(dims.evaluate(dim, sizes) == size for dim, size in pairs)
            and all(guard.test(sizes) for guard in self.size_guards)
        )
        return sizes if fits else None

    def values_for(self, arguments: Arguments) -> Values | None:
        """What a call reads from outside, if that is as the graph assumes."""
        return self.guards.run(arguments.tree, arguments.leaves)

    def operands(self, arguments: Arguments, values: Values) -> list[Any]:
        """The objects behind the graph's inputs, but for the `captured`."""
        given = [arguments.leaves[position] for position in arguments.positions]
        return given + [values[source] for source in self.inputs]

    @cached_property
    def copied(self) -> dict[Source, Source]:
        """The arrays of which only a part is written, by the keys of their copies."""
        return {s.key: s.owner for s in self.stores if type(s.key) is Before}
