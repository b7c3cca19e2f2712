"""Divide a joint graph into a forward and a backward graph, so that the least data is saved.

Whatever does not depend on a cotangent can be computed on either side. The backward must be able to
reach all that it reads of that from the saved values, by recomputing; so the saved values are a cut
between the inputs and those reads, and the best are a minimum cut.

What is recomputed must come out the same to the bit, since the backward may compare it with a saved
value: the gradient of `x.max()` goes to where `x` equals it. Products, factorisations and long sums
may round differently in another program, so they are saved. Where one is recomputed after all,
under a budget or from a loop's constants, so is a maximum or minimum that follows from it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from nbtrace.autodiff.joint import Joint
from nbtrace.autodiff.masks import PARTS, for_parts
from nbtrace.autodiff.min_cut import min_vertex_cut
from nbtrace.autodiff.reverse import spread
from nbtrace.core.primitive import primitive_of
from nbtrace.core.rules import Fold
from nbtrace.ir import dims
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.ir.rewriting import Builder, live_nodes, needed_nodes, outline
from nbtrace.ir.sizes import binders, mentioned
from nbtrace.ops.chain import seed
from nbtrace.ops.chain_matmul import chain_matmul
from nbtrace.ops.elementwise import add
from nbtrace.ops.external import external
from nbtrace.ops.fourier import fft
from nbtrace.ops.indexing import gather
from nbtrace.ops.linalg import LINEAR_ALGEBRA
from nbtrace.ops.nested_parts import under_reshapes
from nbtrace.ops.products import matmul
from nbtrace.ops.reductions import max_, min_
from nbtrace.ops.shapes import barrier, transpose
from nbtrace.ops.sizes import rooms_for, stow, stowing, unstow
from nbtrace.ops.slicing import slice_
from nbtrace.ops.sources import full
from nbtrace.ops.sparse import sparse_product

# Saving a value that fusion would never store costs a store too: this much more, in percent.
STORE_PENALTY = 25

# A reduction with this many terms for each element of its result is not worth repeating.
GREAT_REDUCTION = 4

EFFECT = "an effect cannot be repeated"
REGION = "a loop, a checkpoint or a custom op is not run again"
PRODUCT = "a matrix product, a factorisation or an FFT is not recomputed"
PART = "reading a few elements again would keep their whole array"
REDUCTION = "a reduction is small to keep and costly to recompute"


class Saved(NamedTuple):
    """A value of the forward graph that the backward is given, and why."""

    value: Value
    reason: str


class Split(NamedTuple):
    """
    Attributes:
        forward: From the inputs to the outputs, and then the saved values that are neither.
        backward: From all the forward's inputs and outputs, and the cotangents, to the gradients.
        saved: Those of them that the backward reads, by their position there.
    """

    forward: Graph
    backward: Graph
    saved: dict[int, Saved]

    @property
    def saved_bytes(self) -> dims.Dim:
        return dims.total(saved.value.type.nbytes for saved in self.saved.values())


def _ban(node: Node, runs: dims.Dim | None = None) -> str | None:
    """Why a node is not recomputed, if it is not. In a loop or a branch it `runs` so often."""
    if runs is not None and node.op in (gather, slice_):
        whole, part = (dims.estimate(v.type.size) for v in (node.operands[0], node.result))
        return PART if whole > GREAT_REDUCTION * part * dims.estimate(runs) else None
    if node.has_effect:
        return EFFECT
    if node.regions:
        return REGION
    if node.op is matmul and _is_outer_product(node):
        return None
    if node.op in (matmul, chain_matmul, sparse_product, fft, external, *LINEAR_ALGEBRA):
        return PRODUCT
    is_mask = node.is_backward and not any(x.type.is_inexact for x in node.results[:1])
    if isinstance(fold := primitive_of(node.op).lowering, Fold) and not is_mask:
        terms = dims.product(fold.domain(*(x.type for x in node.operands), **node.attrs))
        before, after = map(dims.estimate, (terms, node.result.type.size))
        return REDUCTION if before >= GREAT_REDUCTION * after else None
    return None


def _is_outer_product(node: Node) -> bool:
    """It sums nothing, so it is as cheap and as exact as an elementwise product."""
    shape = node.operands[0].type.shape
    return dims.product(shape[len(shape) - node.attrs["depth"] :]) == 1


def split(
    joint: Joint,
    carries: int | None = None,
    slices: int = 0,
    lifted: Collection[str] = (),
    penalty: int = STORE_PENALTY,
    runs: dims.Dim | None = None,
    keeps_parts: bool = False,
    free: Collection[Value] = (),
) -> Split:
    """The bans in `lifted` do not apply, and the `free` values cost nothing to save.

    Of the inputs of a loop's step only the `carries` cost anything to keep. Its `slices` are in
    memory anyway, and what follows from its constants alone is the same in every step. If it
    `keeps_parts`, the few elements that it reads of a large constant are saved even so, since a
    loop around it might have to save the whole.
    """
    graph, first, second = joint.graph, len(joint.has_gradient), len(joint.has_cotangent)
    inputs, cotangents = graph.inputs[:first], graph.inputs[first:]
    outputs, gradients = graph.outputs[:second], graph.outputs[second:]
    early, late, reads = _phases(graph, cotangents, outputs, gradients)
    percents = [100] * first if carries is None else [100] * carries + [0] * slices
    costs = dict(zip(inputs, percents, strict=False)) | dict.fromkeys(free, 0)
    cut = _cheapest_cut(early, costs, outputs, reads, lifted, penalty, runs, keeps_parts)

    needed = needed_nodes([*early, *late], gradients, cut, roots=late)
    stows, nodes = _with_rooms([*early, *late], needed, cut)
    cut = [stows[value].result if value in stows else value for value in cut]
    results = [*outputs, *(value for value in cut if value not in inputs and value not in outputs)]
    forward = Graph(graph.name, inputs, live_nodes([*early, *stows.values()], results), results)
    builder, values = Builder(), dict[Value, Value]()
    for node, replaced in nodes:
        builder.replay([node], values)
        values |= {replaced: builder.nodes[-1].result} if replaced else {}
    gradients = tuple(values.get(value, value) for value in gradients)
    used = {*gradients, *(operand for node in builder.nodes for operand in node.operands)}
    # A value that stands twice among the forward's inputs and outputs is read at its first place.
    unread = {*cut, *inputs} & used
    parameters, saved = [], {}
    for position, value in enumerate([*inputs, *results]):
        parameters.append(value if value in unread else Value(value.type, name=value.name))
        if value in unread:
            unread.remove(value)
            saved[position] = Saved(value, _reason(value, outputs))
    backward = outline(
        f"{graph.name}_backward", [*parameters, *cotangents], builder.nodes, gradients
    )
    return Split(forward, backward, saved)


def _with_rooms(
    everything: Sequence[Node], needed: Sequence[Node], cut: Sequence[Value]
) -> tuple[dict[Value, Node], list[tuple[Node, Value | None]]]:
    """A saved value whose size the graph binds is stowed, and taken out where it was computed.

    Returns the forward's nodes for that; and all of the backward's, each with what it replaces.
    """
    inner, kept = binders(everything), set(needed)
    stows = {
        x: Node(stow, [x], stowing(x.type.shape, rooms), x.node.location if x.node else None)
        for x in cut
        if inner and any(rooms := rooms_for(x.type.shape, inner))
    }
    nodes: list[tuple[Node, Value | None]] = []
    for node in everything:
        nodes += [(node, None)] * (node in kept)
        for x in (x for x in node.results if x in stows):
            nodes.append(
                (Node(unstow, stows[x].results, {"shape": x.type.shape}, node.location), x)
            )
    return stows, nodes


def _phases(
    graph: Graph, cotangents: Sequence[Value], outputs: Sequence[Value], gradients: Sequence[Value]
) -> tuple[list[Node], list[Node], set[Value]]:
    """The nodes that could run early, those that must run late, and the early values they read."""
    late_values, forward_work = set(cotangents), set(needed_nodes(graph.nodes, outputs))
    early: list[Node] = []
    late: list[Node] = []
    operands_of = _with_counts(graph.nodes)
    for node in graph.nodes:
        starts_recomputing = node.op is barrier and node not in forward_work
        if starts_recomputing or not late_values.isdisjoint(operands_of(node)):
            late.append(node)
            late_values.update(node.results)
        else:
            early.append(node)
    late = live_nodes(late, gradients)
    return early, late, {*gradients, *(v for n in late for v in operands_of(n))} - late_values


def _with_counts(nodes: Sequence[Node]) -> Callable[[Node], Sequence[Value]]:
    """From a node to its operands, and the values of the sizes that it mentions."""
    if not (counts := {symbol: node.operands[0] for symbol, node in binders(nodes).items()}):
        return lambda node: node.operands
    return lambda node: [*node.operands, *(counts[x] for x in mentioned(node) if x in counts)]


def _cheapest_cut(
    nodes: Sequence[Node],
    inputs: Mapping[Value, int],
    outputs: Sequence[Value],
    reads: set[Value],
    lifted: Collection[str],
    penalty: int,
    runs: dims.Dim | None,
    keeps_parts: bool,
) -> list[Value]:
    """Costs are in percent of the bytes. What follows from none of `inputs` is recomputed."""
    percents, sources = dict(inputs), list(inputs)
    edges: list[tuple[Value, Value]] = []
    inexact: set[Value] = set()
    operands_of, counts = _with_counts(nodes), {n.operands[0] for n in binders(nodes).values()}
    for node in nodes:
        operands, ban = [x for x in operands_of(node) if x in percents], _ban(node, runs)
        # Saved arrays have the forward's sizes, so the backward must not count for itself.
        is_count = not counts.isdisjoint(node.results)
        if ban and ban != PART and not operands and not node.has_effect:
            inexact.update(node.results)
        elif not inexact.isdisjoint(node.operands) and (not ban or node.op in (max_, min_)):
            inexact.update(node.results)
            ban = None
        is_token = node.op is external and not node.results[0].type.shape  # as of sparse factors
        is_kept = node.has_effect or is_count or is_token or (keeps_parts and ban == PART)
        for result in (x for x in node.results if (operands or is_kept) and x not in inputs):
            percents[result] = 100 if ban or result in outputs else 100 + penalty
            if is_count or (ban and ban not in lifted):
                sources.append(result)
            else:
                edges += [(operand, result) for operand in operands]
    costs = {v: percent * dims.estimate(v.type.nbytes) + 1 for v, percent in percents.items()}
    # An array is quicker to store as it lies than transposed.
    made = {v: under_reshapes(v).node for v in costs}
    costs |= {v: costs[v] + 1 for v, node in made.items() if node and node.op is transpose}
    if lifted:  # for a budget, which a size that values decide might outgrow
        total = sum(costs.values())
        costs |= {v: total for v in costs if not isinstance(v.type.nbytes, int)}
    return min_vertex_cut(costs, edges, sources, [value for value in costs if value in reads])


def _reason(value: Value, outputs: Sequence[Value]) -> str:
    if value.node and value.node.op is stow and value not in outputs:
        (value,) = value.node.operands
    if value.node is None or value in outputs:
        return f"{'a result' if value.node else 'an input'} that the backward reads"
    return _ban(value.node) or "the least data from which the backward can recompute what it reads"


def restricted(joint: Joint, backward: Graph, present: Sequence[bool]) -> tuple[Graph, list[bool]]:
    """The backward for the `present` outputs' cotangents alone, and which inputs get a gradient.

    An absent cotangent is not an array of zeros: that times an infinite partial would be NaN.
    """
    cotangents = backward.inputs[len(backward.inputs) - PARTS * sum(joint.has_cotangent) :]
    flowing = set(compress(cotangents, for_parts(compress(present, joint.has_cotangent))))
    missing = set(cotangents) - flowing
    inputs = [value for value in backward.inputs if value not in missing]
    values = {value: value for value in inputs}
    builder = Builder()

    def or_zeros(value: Value) -> Value:
        if value in missing:
            return builder.emit(full, value=value.type.dtype.type(0), shape=value.type.shape)
        return values[value]

    for node in backward.nodes:
        flows, builder.location = not flowing.isdisjoint(node.operands), node.location
        is_sum = node.op is add and not missing.issuperset(node.operands)  # a mask may be early
        if not missing.isdisjoint(node.operands) and not (flows or is_sum):
            missing.update(node.results)
            continue
        terms = [values[operand] for operand in node.operands if operand not in missing]
        if not (node.op is add and len(terms) == 1):
            terms = list(builder.emit_all(node.op, [*map(or_zeros, node.operands)], node.attrs))
        values.update(zip(node.results, terms, strict=True))
        flowing.update(node.results if flows else ())
    exists = [output not in missing for output in backward.outputs[::PARTS]]
    outputs = [*map(or_zeros, compress(backward.outputs, for_parts(exists)))]
    return Graph(backward.name, inputs, builder.nodes, outputs), [
        bool(e) for e in spread(exists, joint.has_gradient)
    ]


# For each cotangent of a backward, whether it comes with a mask, and with `reached`.
Parts = tuple[tuple[bool, bool], ...]


def with_parts(graph: Graph, parts: Parts, is_seeded: bool) -> Graph:
    """Of a graph whose last inputs are packed cotangents. The parts that are not given are true.

    If it `is_seeded`, the cotangents may hold zeros and infinities that need guards.
    """
    count = len(graph.inputs) - PARTS * len(parts)
    builder, cotangents = Builder(), graph.inputs[count:]
    is_given = [flag for own in parts for flag in (True, *own)]
    inputs = [Value(x.type, name=x.name) for x in compress(cotangents, is_given)]
    values = {}
    for old, new in zip(cotangents, spread(inputs, is_given), strict=True):
        if new is None:
            new = builder.emit(full, value=np.True_, shape=old.type.shape)
        elif is_seeded and new.type.is_inexact:
            new = builder.emit(seed, new, is_finite=False)
        values[old] = new
    builder.replay(graph.nodes, values)
    outputs = [values.get(x, x) for x in graph.outputs]
    nodes = live_nodes(builder.nodes, outputs)
    return Graph(graph.name, [*graph.inputs[:count], *inputs], nodes, outputs)


def unmasked(joint: Joint, backward: Graph) -> Graph:
    """A backward from plain cotangents, which hold no zeros or infinities, to plain gradients."""
    graph = backward.replace(outputs=backward.outputs[::PARTS])
    return with_parts(graph, ((False, False),) * sum(joint.has_cotangent), is_seeded=False)
