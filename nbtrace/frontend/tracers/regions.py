"""The stage of a Python branch or loop, in which outer arrays may be written."""

from collections.abc import Collection, Sequence
from typing import Any

from nbtrace.control.selections import with_selections
from nbtrace.core.limits import MOST_NESTING, beyond_limit
from nbtrace.core.primitive import (
    Array,
    Interpreter,
    current_interpreter,
    interpreting,
    sizes_as_they_are,
    type_of,
)
from nbtrace.core.staging import Stage
from nbtrace.ir import Graph, Value
from nbtrace.ir.rewriting import live_nodes
from nbtrace.ir.scopes import setting
from nbtrace.ir.types import Type
from nbtrace.ops.nested_parts import with_single_parts
from nbtrace.ops.sizes import resize


class Region(Stage):
    """
    Attributes:
        journal: By identity, the outer arrays that were written, with the values that they had.
        doubted: The outer arrays that a write to another may have changed.
        iterators: The identities of the outer iterators that the block can reach.
    """

    def __init__(self, iterators: Collection[int]) -> None:
        outer = current_interpreter().stage
        super().__init__([])
        self.journal: dict[int, tuple[Any, Array]] = {}
        self.doubted: list[Any] = []
        self.iterators = iterators
        self.depth: int = getattr(outer, "depth", 0) + 1
        if self.depth > MOST_NESTING:
            cause = f"loops and branches on values nest more than {MOST_NESTING} deep here."
            raise beyond_limit(cause, "Use a loop for a recursion, and np.select for many `elif`s.")

    def renamed(self, value: Array, type: Type) -> Array:
        """With its sizes' outer names, where the region has found them to equal others."""
        if type_of(value) == type:
            return value
        with interpreting(self), setting(sizes_as_they_are, True):
            return resize(value, shape=type.shape)

    def closed(self, name: str, outputs: Sequence[Array]) -> tuple[Graph, list[Array]]:
        """The graph without dead nodes, and the outer values that its last inputs stand for."""
        with interpreting(self):
            results = [*map(self.lift, outputs)]
        self.is_active, graph = (
            False,
            with_single_parts(Graph(name, (), self.builder.nodes, results)),
        )
        graph = with_selections(graph.replace(inputs=[*self.inputs, *self.captured.values()]))
        nodes, results = live_nodes(graph.nodes, graph.outputs), list(graph.outputs)
        used: set[Value] = {*results, *(operand for node in nodes for operand in node.operands)}
        captured = {outer: inner for outer, inner in self.captured.items() if inner in used}
        return Graph(name, [*self.inputs, *captured.values()], nodes, results), [*captured]


def can_write(scope: Interpreter | None, home: Interpreter | None) -> bool:
    """Whether only regions lie between the current scope and that in which an array was made."""
    while isinstance(scope, Region) and scope is not home:
        assert scope.parent
        scope = scope.parent.scope
    return scope is home
