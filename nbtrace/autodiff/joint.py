"""A graph and its derivative as one graph, and which of its values have derivatives at all."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from nbtrace.autodiff.masks import packed, part_types, unpacked
from nbtrace.autodiff.reverse import linearize_some, spread
from nbtrace.core.primitive import Array, primitive_of
from nbtrace.core.staging import replay, stage
from nbtrace.ir.graph import Graph, Node, Value


class Joint(NamedTuple):
    """`graph` maps the inputs and then the cotangents to the outputs and then the gradients.

    Both are packed, as `masks.py` says.

    Attributes:
        has_cotangent: For each output, whether the graph takes one.
        has_gradient: For each input, whether the graph gives one.
    """

    graph: Graph
    has_cotangent: list[bool]
    has_gradient: list[bool]


def differentiate(graph: Graph, needed: Sequence[bool], present: Sequence[bool] = ()) -> Joint:
    """By the `needed` inputs, with cotangents for the `present` outputs or else for all."""
    has_cotangent = list(present) or influenced_outputs(graph, needed)
    has_gradient: list[bool] = []

    def run(*values: Array) -> list[Array]:
        inputs, cotangents = values[: len(needed)], values[len(needed) :]
        outputs, pullback = linearize_some(lambda inputs: replay(graph, inputs), inputs, needed)
        gradients = pullback(spread(unpacked(cotangents), has_cotangent))
        has_gradient.extend(gradient is not None for gradient in gradients)
        return [*outputs, *packed(filter(None, gradients), compress(inputs, has_gradient))]

    inputs = [Value(value.type, name=value.name) for value in graph.inputs]
    cotangents = [
        Value(type, name=name)
        for output in compress(graph.outputs, has_cotangent)
        for type, name in zip(part_types(output.type), ("dy", "mask", "reached"), strict=True)
    ]
    return Joint(stage(graph.name, run, inputs + cotangents)[0], has_cotangent, has_gradient)


def has_branch(*graphs: Graph) -> bool:
    """Whether values decide which of the inputs are used at all."""
    return any(n.op.name in ("cond", "branch_where", "while") for g in graphs for n in g.walk())


def _passes_gradients(node: Node) -> bool:
    return primitive_of(node.op).derivative is not None


def influenced_outputs(graph: Graph, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs may have a derivative by the flagged inputs."""
    reached = set(compress(graph.inputs, inputs))
    for node in filter(_passes_gradients, graph.nodes):
        if not reached.isdisjoint(node.operands):
            reached.update(result for result in node.results if result.type.is_inexact)
    return [output in reached for output in graph.outputs]


def influencing_inputs(graph: Graph, outputs: Sequence[bool]) -> list[bool]:
    """Which inputs the flagged outputs may have a derivative by."""
    reached = set(compress(graph.outputs, outputs))
    for node in filter(_passes_gradients, reversed(graph.nodes)):
        if not reached.isdisjoint(node.results):
            reached.update(operand for operand in node.operands if operand.type.is_inexact)
    return [value in reached for value in graph.inputs]
