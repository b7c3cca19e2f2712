"""Do the compiler's work on a repeated piece of a program once.

A helper that is called many times leaves many equal kernels. They share one body, which is then
lowered, scheduled, verified and printed once, while each call still fuses with its neighbours.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence

from nbtrace.ir.graph import Graph, Node, Value, node_key
from nbtrace.ir.rewriting import Builder


class Repeats:
    """Remembers the nodes that were made for some buffers, to make them again for others."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Graph] = {}

    def __call__(
        self, key: Hashable, buffers: Sequence[Value], make: Callable[[], Iterable[Node]]
    ) -> list[Node]:
        """`make` gives nodes with closed regions. They depend on `key`, and use only `buffers`."""
        numbers = {buffer: number for number, buffer in enumerate(dict.fromkeys(buffers))}
        key = key, *((numbers[buffer], buffer.type) for buffer in buffers)
        if key not in self._made:
            self._made[key] = Graph("", numbers, make(), ())
            return list(self._made[key].nodes)
        builder = Builder()
        builder.inline(self._made[key], numbers)
        return builder.nodes


def step_key(node: Node) -> Hashable:
    """What a node does, whatever its operands are. Its regions count by their identity."""
    return node_key(node.op, (), node.attrs), node.location


def once_each(rule: Callable[[Node], list[Node]]) -> Callable[[Node], list[Node]]:
    """A rule that replaces a step, and is asked once for each distinct one."""
    repeats = Repeats()
    return lambda step: repeats(step_key(step), step.operands, lambda: rule(step))


def graph_key(graph: Graph) -> Hashable:
    """Equal for closed graphs that do the same, for the same lines of the source."""
    values = [*graph.inputs, *(result for node in graph.nodes for result in node.results)]
    number = {value: position for position, value in enumerate(values)}.__getitem__
    nodes = ((step_key(node), *map(number, node.operands)) for node in graph.nodes)
    return *(value.type for value in graph.inputs), *nodes, *map(number, graph.outputs)
