"""Which arrays a graph touches only in small parts, so that a loop's step need not cost their size.

An array is followed through the writes to it, and through the branches and loops that pass it on.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nbtrace.ir import Graph, Node, Value, dims, literal
from nbtrace.ops.elementwise import add
from nbtrace.ops.indexing import gather, scatter, scatter_add, scatter_max, scatter_min
from nbtrace.ops.slicing import pad, slice_, update

READS, WRITES = (slice_, gather), (update, scatter, scatter_add, scatter_max, scatter_min)

# A part is small if the array is so many times larger.
SPARSE = 8

# Going over the whole of a smaller array costs no more than avoiding it.
FEWEST_ELEMENTS = 256

# Besides an input, an array may start as zeros, as a gradient does, or be computed as a whole.
ZEROS, COMPUTED = -1, -2

Origins = frozenset[int]


class Footprint(NamedTuple):
    """
    Attributes:
        origins: For each output, the positions of the inputs that it may be, after small writes.
        swept: The positions of the inputs of which some version is used as a whole.
    """

    origins: list[Origins]
    swept: Origins


def is_large(value: Value) -> bool:
    return dims.estimate(value.type.size) >= FEWEST_ELEMENTS


def footprint(graph: Graph) -> Footprint:
    known = {value: frozenset([at]) for at, value in enumerate(graph.inputs)}
    swept: set[int] = set()
    for node in graph.nodes:
        given = [known[x] for x in node.operands]
        own = _of_node(node, [origins == {ZEROS} for origins in given])
        known.update(zip(node.results, (_through(x, given) for x in own.origins), strict=True))
        swept |= _through(own.swept, given)
    return Footprint([known[x] for x in graph.outputs], frozenset(swept))


def _through(origins: Origins, given: Sequence[Origins]) -> Origins:
    return frozenset(x for at in origins for x in (given[at] if at >= 0 else [at]))


def _of_node(node: Node, are_zeros: Sequence[bool]) -> Footprint:
    everything, computed = frozenset(range(len(node.operands))), frozenset([COMPUTED])
    if node.op.name in ("cond", "sized"):
        return _of_branches(node)
    if "carries" in node.attrs:
        return _of_loop(node)
    if node.op in READS and is_small(node.result, node.operands[0]):
        return Footprint([computed], everything - {0})
    if node.op in WRITES and is_small(node.operands[1], node.result):
        return Footprint([frozenset([0])], everything - {0})
    if node.op is add and any(are_zeros):
        return Footprint([frozenset([int(are_zeros[0])])], frozenset())
    is_blank = node.op.name == "full" and not literal(node.result)
    if is_blank or (node.op is pad and is_small(node.operands[0], node.result)):
        return Footprint([frozenset([ZEROS])], everything)
    return Footprint([computed] * len(node.results), everything)


def is_small(part: Value, whole: Value) -> bool:
    return dims.estimate(part.type.size) * SPARSE <= dims.estimate(whole.type.size)


def _of_branches(node: Node) -> Footprint:
    """The first operand is no input of the regions."""
    sides = [*map(footprint, node.regions)]
    operands = [frozenset([at]) for at in range(1, len(node.operands))]

    def of_any(*origins: Origins) -> Origins:
        return _through(frozenset().union(*origins), operands)

    origins = [*map(of_any, *(side.origins for side in sides))]
    return Footprint(origins, of_any(*(side.swept for side in sides)))


def _of_loop(node: Node) -> Footprint:
    step, carries = footprint(node.attrs["body"]), node.attrs["carries"]
    held, before = [frozenset([at]) for at in range(len(node.operands))], None
    while held != before:
        before = list(held)
        for at in range(carries):
            held[at] |= _through(step.origins[at], before)
    stacks = step.origins[carries:]
    sliced = range(carries, carries + node.attrs.get("slices", 0))
    swept = _through(step.swept.union(sliced, *stacks), held)
    return Footprint(held[:carries] + [frozenset([COMPUTED])] * len(stacks), swept)
