"""`cond`: run one of two graphs, as its first operand says. Both take all the other operands."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from nbtrace.autodiff import partition
from nbtrace.autodiff.batching import all_batched, batch_size, map_over
from nbtrace.autodiff.forward import push_region, with_tangents
from nbtrace.autodiff.joint import differentiate, influenced_outputs
from nbtrace.autodiff.masks import Masked, packed, unpacked
from nbtrace.autodiff.reverse import or_zeros, spread
from nbtrace.control.predication import guarded, selected
from nbtrace.control.scan import batch_region, each_in_turn, split
from nbtrace.core.primitive import Array, Primitive, Sample, shape_of, type_of
from nbtrace.core.rooms import rooms_taken
from nbtrace.core.rules import Batching, Custom, Linearized, Mapped, Pushed
from nbtrace.core.staging import evaluate_graph, replay, stage_like
from nbtrace.ir.graph import Graph, Node
from nbtrace.ir.loops import require
from nbtrace.ir.rewriting import substitute_sizes
from nbtrace.ir.types import BOOL, Type
from nbtrace.ops.elementwise import exp, invert, multiply, sin
from nbtrace.ops.fused import body_type
from nbtrace.ops.sampling import Generator, draw

Branch = Callable[..., Sequence[Array]]


def _cond_type(
    choice: Type, *operands: Type, then: Graph, otherwise: Graph, **_: Any
) -> list[Type]:
    results = body_type(*operands, body=then)
    require(choice == Type(BOOL), "the condition must be one bool")
    require(results == body_type(*operands, body=otherwise), "the branches' results differ")
    return results


def _branch(
    choice: Array, operands: Sequence[Array], then: Branch, otherwise: Branch
) -> list[Array]:
    first, second = stage_like("then", then, operands), stage_like("else", otherwise, operands)
    return cond(choice, *operands, then=first, otherwise=second)


def _either(first: Sequence[bool], second: Sequence[bool]) -> list[bool]:
    return [a or b for a, b in zip(first, second, strict=True)]


def _linearize(
    operands: Sequence[Array], needed: Sequence[bool], *, then: Graph, otherwise: Graph
) -> Linearized:
    """Each branch returns what it saves, and zeros in place of what the other would."""
    (choice, *inputs), needed, count = operands, needed[1:], len(then.outputs)
    varies = _either(*(influenced_outputs(graph, needed) for graph in (then, otherwise)))
    joints = [differentiate(graph, needed, varies) for graph in (then, otherwise)]
    splits = [partition.split(joint, 0, len(inputs), runs=1) for joint in joints]
    extras = [own.forward.outputs[count:] for own in splits]

    def forward(side: int) -> Branch:
        def run(*values: Array) -> list[Array]:
            results, saved = split(replay(splits[side].forward, values), count)
            blanks = [or_zeros(None, value) for value in extras[1 - side]]
            return results + (blanks + saved if side else saved + blanks)

        return run

    outputs = _branch(choice, inputs, forward(0), forward(1))
    results, *saved = split(outputs, count, len(extras[0]))
    declared = (x.type for x in (*then.outputs, *extras[0], *extras[1]))
    rooms = rooms_taken(declared, map(type_of, outputs))
    backwards = [substitute_sizes(own.backward, rooms) for own in splits]
    # By side: for each position among its forward's inputs and outputs, what its backward reads.
    reads = [
        {position: [*inputs, *results, *extra][position] for position in own.saved}
        for own, extra in zip(splits, saved, strict=True)
    ]

    def pullback(cotangents: Sequence[Masked | None]) -> list[Masked | None]:
        present = [c is not None and flag for c, flag in zip(cotangents, varies, strict=True)]
        pairs = zip(joints, backwards, strict=True)
        graphs = [partition.restricted(joint, backward, present) for joint, backward in pairs]
        reached = _either(graphs[0][1], graphs[1][1])

        def backward(side: int) -> Branch:
            def run(*values: Array) -> list[Array]:
                *own, given = split(values, *map(len, reads))
                graph, has_gradient = graphs[side]
                last = graph.inputs[len(graph.inputs) - len(given) :]
                graph = graph.replace(inputs=[*(graph.inputs[p] for p in reads[side]), *last])
                gradients = spread(unpacked(replay(graph, own[side] + given)), has_gradient)
                return packed(compress(gradients, reached), compress(then.inputs, reached))

            return run

        given = packed(compress(cotangents, present), compress(then.outputs, present))
        values = [*reads[0].values(), *reads[1].values(), *given]
        pulled = unpacked(_branch(choice, values, backward(0), backward(1)))
        return [None, *spread(pulled, reached)]

    return Linearized(results, pullback, varies, has_branch=True)


def _push(
    operands: Sequence[Array], tangents: Sequence[Masked | None], *, then: Graph, otherwise: Graph
) -> Pushed:
    given, graphs = [tangent is not None for tangent in tangents[1:]], (then, otherwise)
    varies = _either(*(influenced_outputs(graph, given) for graph in graphs))
    branches = [with_tangents(graph, given, varies) for graph in graphs]
    return push_region(
        lambda values: _branch(operands[0], values, *branches), operands[1:], tangents[1:], varies
    )


def _batch(flags: Sequence[bool], *operands: Array, then: Graph, otherwise: Graph) -> Mapped:
    size, graphs = batch_size(operands, flags), (then, otherwise)
    if not flags[0]:
        has_axis = _either(*(batch_region(graph, flags[1:], size)[1] for graph in graphs))
        first, second = (batch_region(graph, flags[1:], size, has_axis)[0] for graph in graphs)
        return cond(*operands, then=first, otherwise=second), has_axis
    # A branch that is not taken must not raise, print or loop for ever. And a large operand that
    # all entries share must not be repeated for each.
    shares_array = any(shape_of(x) and not flag for x, flag in zip(operands, flags, strict=True))
    if shares_array or any(map(_must_be_taken, (*then.nodes, *otherwise.nodes))):
        return each_in_turn(cond, operands, flags, {"then": then, "otherwise": otherwise})
    results, own = map_over(lambda *values: _selected(*values, graphs=graphs), operands, flags)
    return all_batched(results, own, size), [True] * len(results)


def _must_be_taken(node: Node) -> bool:
    return node.has_effect or bool(node.regions or node.op.declares)


def _selected(choice: Array, *inputs: Array, graphs: Sequence[Graph]) -> list[Array]:
    """Run both branches. Whatever gradient the one that is not taken has, even NaN, is dropped."""

    first, second = (
        replay(graph, [guarded(is_taken, x) for x in inputs])
        for graph, is_taken in zip(graphs, (choice, invert(choice)), strict=True)
    )
    return [selected(choice, x, y) for x, y in zip(first, second, strict=True)]


def _samples(rng: Generator) -> Iterator[Sample]:
    inputs = [draw(rng, 21), draw(rng, 21)]
    then = stage_like("then", lambda x, y: [multiply(sin(x), y), x], inputs)
    otherwise = stage_like("else", lambda x, y: [exp(y), multiply(x, x)], inputs)
    for choice in (True, False):
        yield [np.array(choice), *inputs], {"then": then, "otherwise": otherwise}


cond: Primitive = Primitive(
    "cond",
    infer=_cond_type,
    evaluate=lambda choice, *operands, then, otherwise, **_: evaluate_graph(
        then if choice else otherwise, operands
    ),
    derivative=Custom(_linearize, _push, takes_masks=True),
    batching=Batching(_batch, selective=True, mixed=True),
    samples=_samples,
    variadic=True,
)
