"""Differentiate a graph, and divide the work between a forward and a backward graph.

The forward saves the results that are costly to compute. The backward recomputes the cheap ones
from those and from the inputs.
"""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

from nbtrace.autodiff.reverse import linearize
from nbtrace.core.primitive import Array, primitive_of
from nbtrace.core.rules import Fold, Map
from nbtrace.core.staging import replay, stage
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.ir.rewriting import Builder, needed_nodes, outline
from nbtrace.ops.elementwise import Elementwise


class Backward(NamedTuple):
    """From the inputs, the saved values and the cotangents to the gradients that exist."""

    graph: Graph
    has_gradient: list[bool]

    def spread(self, gradients: Iterable[Array]) -> list[Array | None]:
        """One entry for each input of the differentiated graph."""
        rest = iter(gradients)
        return [next(rest) if exists else None for exists in self.has_gradient]


class Differentiated:
    """A graph's derivative by its `needed` inputs.

    What follows from the `invariant` inputs alone is never saved: a loop would save it once a step.

    Attributes:
        forward: Has the graph's inputs, and its outputs followed by the saved values.
    """

    def __init__(
        self, graph: Graph, needed: Sequence[bool], invariant: Sequence[bool] = ()
    ) -> None:
        def run(*inputs: Array) -> list[Array]:
            def body(*taped: Array) -> list[Array]:
                rest = iter(taped)
                merged = [next(rest) if need else x for x, need in zip(inputs, needed, strict=True)]
                return replay(graph, merged)

            outputs, self._pullback = linearize(body, list(compress(inputs, needed)))
            return outputs

        self._needed = needed
        self._primal, _ = stage(graph.name, run, [Value(v.type, name=v.name) for v in graph.inputs])
        fixed = set(compress(self._primal.inputs, invariant))
        costly: set[Value] = set()
        for node in self._primal.nodes:
            if fixed.issuperset(node.operands) and not node.has_effect:
                fixed.update(node.results)
            elif not _is_cheap(node):
                costly.update(node.results)
        _, reads, _ = self._stage_pullback([value.type.is_float for value in graph.outputs])
        recomputed = needed_nodes(self._primal.nodes, reads, costly)
        used = {*reads, *(operand for node in recomputed for operand in node.operands)} & costly
        self._saved = [v for node in self._primal.nodes for v in node.results if v in used]
        self.forward = self._primal.replace(outputs=[*self._primal.outputs, *self._saved])

    def backward(self, present: Sequence[bool]) -> Backward:
        """The backward for the outputs whose cotangents are `present`."""
        graph, reads, has_gradient = self._stage_pullback(present)
        cotangents = graph.inputs[: sum(present)]
        builder = Builder()
        gradients = builder.inline(graph, [*cotangents, *reads])
        nodes = needed_nodes([*self._primal.nodes, *builder.nodes], gradients, self._saved)
        inputs = [*self._primal.inputs, *self._saved, *cotangents]
        return Backward(outline(graph.name, inputs, nodes, gradients), has_gradient)

    def _stage_pullback(self, present: Sequence[bool]) -> tuple[Graph, list[Value], list[bool]]:
        """The pullback's graph, the forward values that it reads, and which gradients it has."""
        has_gradient: list[bool] = []

        def run(*cotangents: Array) -> list[Array]:
            rest = iter(cotangents)
            gradients = iter(self._pullback([next(rest) if here else None for here in present]))
            by_input = [next(gradients) if need else None for need in self._needed]
            has_gradient.extend(gradient is not None for gradient in by_input)
            return list(compress(by_input, has_gradient))

        cotangents = [Value(output.type) for output in compress(self._primal.outputs, present)]
        graph, reads = stage(f"{self._primal.name}_backward", run, cotangents)
        used = {v for n in needed_nodes(graph.nodes, graph.outputs) for v in n.operands}
        used.update(graph.outputs)
        is_read = [True] * len(cotangents) + [v in used for v in graph.inputs[len(cotangents) :]]
        trimmed = graph.replace(
            inputs=compress(graph.inputs, is_read), nodes=needed_nodes(graph.nodes, graph.outputs)
        )
        return trimmed, list(compress(reads, is_read[len(cotangents) :])), has_gradient


def _is_cheap(node: Node) -> bool:
    if isinstance(node.op, Elementwise):
        return node.op.is_cheap
    lowering = primitive_of(node.op).lowering
    sweeps = isinstance(lowering, Fold) or (isinstance(lowering, Map) and lowering.recurrent)
    return not (sweeps or node.regions or node.has_effect)


def _passes_gradients(node: Node) -> bool:
    return primitive_of(node.op).derivative is not None


def influenced_outputs(graph: Graph, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs may have a derivative by the flagged inputs."""
    reached = set(compress(graph.inputs, inputs))
    for node in filter(_passes_gradients, graph.nodes):
        if not reached.isdisjoint(node.operands):
            reached.update(result for result in node.results if result.type.is_float)
    return [output in reached for output in graph.outputs]


def influencing_inputs(graph: Graph, outputs: Sequence[bool]) -> list[bool]:
    """Which inputs the flagged outputs may have a derivative by."""
    reached = set(compress(graph.outputs, outputs))
    for node in filter(_passes_gradients, reversed(graph.nodes)):
        if not reached.isdisjoint(node.results):
            reached.update(operand for operand in node.operands if operand.type.is_float)
    return [value in reached for value in graph.inputs]
