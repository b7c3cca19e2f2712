"""Make one part of a part of a part, so that `a[i][j]` is read and written as `a[i, j]` is."""

from typing import NamedTuple

from nbtrace.ir import Builder, Graph, Node, Value, bounds, dims
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.rewriting import rewrite_level
from nbtrace.ops.shapes import reshape
from nbtrace.ops.slicing import slice_, update

# So many elements stay in the first-level cache, where a second copy of them costs little.
SMALL_PART = 1024


class Part(NamedTuple):
    starts: Shape
    steps: Shape
    shape: Shape


def part_of(node: Node) -> Part:
    shape = (node.result if node.op is slice_ else node.operands[1]).type.shape
    return Part(node.attrs["starts"], node.attrs["steps"], shape)


def ranges(part: Part) -> list[tuple[Dim, Dim]]:
    """The least and the greatest position on each axis."""
    axes = zip(*part, strict=True)
    ends = ((start, start + step * (count - 1), step) for start, step, count in axes)
    return [(a, b) if dims.is_nonnegative(step) else (b, a) for a, b, step in ends]


def are_disjoint(one: Part, other: Part) -> bool:
    """Whether, along some axis, one ends before the other starts."""
    axes = zip(ranges(one), ranges(other), strict=True)
    gaps = (gap for (a, b), (c, d) in axes for gap in (c - b, a - d))
    return any(dims.is_nonnegative(bounds.lowest(gap - 1)) for gap in gaps)


def under_reshapes(value: Value) -> Value:
    while value.node and value.node.op is reshape:
        (value,) = value.node.operands
    return value


def _composed(outer: Part, seen_as: Shape, inner: Part) -> Part | None:
    """The inner part is of the outer one, which may have gained or lost axes of one element."""
    axes, own = ([a for a, size in enumerate(x) if size != 1] for x in (outer.shape, seen_as))
    if [outer.shape[a] for a in axes] != [seen_as[a] for a in own] or 0 in inner.shape:
        return None
    if any(inner.shape[a] != 1 for a in range(len(seen_as)) if a not in own):
        return None
    starts, steps, shape = map(list, outer)
    for axis, other in zip(axes, own, strict=True):
        starts[axis] += steps[axis] * inner.starts[other]
        steps[axis], shape[axis] = steps[axis] * inner.steps[other], inner.shape[other]
    return Part(tuple(starts), tuple(steps), tuple(shape))


def _within_slice(node: Node) -> tuple[Node, Part | None] | None:
    """For a slice or an update of a slice: that one, and the part of its operand."""
    seen = node.operands[0]
    outer = under_reshapes(seen).node
    if outer is None or outer.op is not slice_:
        return None
    return outer, _composed(part_of(outer), seen.type.shape, part_of(node))


def written_back(builder: Builder, node: Node) -> Value | None:
    """Python ends `a[i] += x` with a second store, of what is already there."""
    base, part = node.operands[0], under_reshapes(node.operands[1])
    if (write := base.node) and write.op is update and under_reshapes(write.operands[1]) is part:
        return base if part_of(write) == part_of(node) else None
    read = part.node
    is_same = read and read.op is slice_ and read.operands[0] is base
    return base if read and is_same and part_of(read) == part_of(node) else None


def just_written(builder: Builder, node: Node) -> Value | None:
    """A small part that is read back need not wait for its store, nor be saved a second time."""
    write = node.operands[0].node
    if not write or write.op is not update or part_of(write) != part_of(node):
        return None
    return write.operands[1] if dims.estimate(node.result.type.size) <= SMALL_PART else None


def _rule(builder: Builder, node: Node) -> Value | None:
    if node.op is slice_ and (written := just_written(builder, node)):
        return written
    if node.op is update and (base := written_back(builder, node)):
        return base
    if node.op is slice_ and (found := _within_slice(node)) and found[1]:
        part = builder.emit(slice_, found[0].operands[0], **found[1]._asdict())
        return builder.emit(reshape, part, shape=node.result.type.shape)
    inner = under_reshapes(node.operands[1]).node if node.op is update else None
    if inner is None or inner.op is not update or not (found := _within_slice(inner)):
        return None
    read, whole = found
    if whole is None or read.operands[0] is not node.operands[0] or part_of(read) != part_of(node):
        return None
    part = builder.emit(reshape, inner.operands[1], shape=whole.shape)
    return builder.emit(update, node.operands[0], part, starts=whole.starts, steps=whole.steps)


def with_single_parts(graph: Graph) -> Graph:
    """A part that is read twice is then one value too, which a loop's backward saves once."""
    reads: dict[object, Value] = {}

    def rule(builder: Builder, node: Node) -> Value | None:
        if (simpler := _rule(builder, node)) or node.op is not slice_:
            return simpler
        first = reads.setdefault((node.operands[0], part_of(node)), node.result)
        return None if first is node.result else first

    return rewrite_level(graph, rule)
