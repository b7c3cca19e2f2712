"""Save what a loop overwrites, in place of what it reads, where that is far less.

    for j in range(n):
        a[j:, j] -= a[j:, :j] @ a[j, :j]

Each step reads a block, and writes a column. The backward loop starts from the last `a`, and puts
each old column back. So it finds every block in the array itself.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbtrace.core.primitive import Array
from nbtrace.ir import bounds, dims
from nbtrace.ir.dims import Dim
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.ops.nested_parts import part_of
from nbtrace.ops.slicing import slice_, update

# A carry is undone only if that saves this many times less.
CLEARLY = 2


class History(NamedTuple):
    """The versions of a carry within a step, the first first. Each update makes one of another."""

    position: int
    versions: list[Value]

    @property
    def writes(self) -> list[Node]:
        return [x.node for x in self.versions if x.node]

    def overwritten(self) -> list[Node]:
        """New nodes that read what each write replaces."""
        return [Node(slice_, x.operands[:1], part_of(x)._asdict(), x.location) for x in self.writes]

    def undone(self, last: Array, parts: Sequence[Array]) -> list[Array]:
        """The versions, from the last one and what `overwritten` has read."""
        found = [last]
        for write, part in zip(self.writes[::-1], parts[::-1], strict=True):
            found.append(update(found[-1], part, **write.attrs))
        return found[::-1]


def histories(body: Graph, carries: int, length: Dim) -> Iterator[History]:
    """Of the carries of which a step reads much more than it writes."""
    for position in range(carries):
        versions = [body.outputs[position]]
        while (node := versions[-1].node) and node.op is update:
            versions.append(node.operands[0])
        own = History(position, versions[::-1])
        reads = (n.result for n in body.nodes if n.op is slice_ and n.operands[0] in versions)
        is_chain = versions[-1] is body.inputs[position] and own.writes
        if is_chain and CLEARLY * cost_of(own, length) < bytes_of(list(reads)):
            yield own


def cost_of(history: History, length: Dim) -> float:
    """In bytes for each step. A loop around this one may have to save the last version."""
    last = dims.estimate(history.versions[0].type.nbytes) / max(dims.estimate(length), 1)
    return last + bytes_of([write.operands[1] for write in history.writes])


def bytes_of(values: Sequence[Value]) -> int:
    """As rows of stacks, which are as wide as their widest."""
    return sum(math.prod(map(_widest, x.type.shape)) * x.type.dtype.itemsize for x in values)


def _widest(size: Dim) -> int:
    return dims.estimate(bounds.highest(size))
