"""Keep arrays that swap places in a loop as the rows of one array, and swap only their numbers.

    scan %a, %b {                    scan %rows, 0, 1 {
      %1 = scatter %b, %x, %i   →      %1 = scatter %rows, %x, %b, %i
      return %1, %a                    return %1, %b, %a

A step that touches only a few elements then copies no array. The swap may be in a branch, or in an
inner loop.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nbtrace.control.cond import cond
from nbtrace.control.footprints import READS, WRITES, footprint, is_large
from nbtrace.control.repeat import LOOPS, sized
from nbtrace.core.primitive import Array, primitive_of, shape_of
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value
from nbtrace.ir.rewriting import map_regions, rewrite_level
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops.indexing import counting, gather, scatter
from nbtrace.ops.nested_parts import part_of
from nbtrace.ops.reductions import broadcast_to
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import concatenate, slice_, update
from nbtrace.ops.sources import filled, full, size_as_array
from nbtrace.passes.ownership import reads_first


class _Shared(Exception):
    """An array is needed as it was before a write, or in two places, so one row cannot hold it."""


class _Region(NamedTuple):
    """A rewritten region, whose last input is the rows.

    Attributes:
        rows: As they are at its end.
        returned: The positions of the outputs that are numbers of rows.
        spent: The positions of the inputs that it overwrites or returns.
    """

    graph: Graph
    rows: Value
    returned: list[int]
    spent: set[int]

    @property
    def writes(self) -> bool:
        return self.rows is not self.graph.inputs[-1]


def swaps(graph: Graph) -> Graph:
    return map_regions(rewrite_level(graph, _rule), swaps)


def _rule(builder: Builder, loop: Node) -> Sequence[Value] | None:
    if loop.op not in LOOPS:
        return None
    large = [at for at in range(loop.attrs["carries"]) if is_large(loop.operands[at])]
    if len(large) < 2:
        return None
    origins, swept = footprint(loop.attrs["body"])
    moving = [at for at in large if origins[at] != {at} and origins[at] <= {*large}]
    group = [at for at in moving if loop.operands[at].type == loop.operands[moving[0]].type]
    if len(group) < 2 or not swept.isdisjoint(group):
        return None
    own, operands = Builder(), list(loop.operands)
    own.location = loop.location
    (rows,) = staged_into(own, _stacked, [operands[at] for at in group])
    for number, at in enumerate(group):
        operands[at] = own.emit(full, value=INDEX.type(number), shape=())
    walk = _Walk(own, rows, [operands[at] for at in group])
    try:
        results = walk.loop(loop, operands)
    except _Shared:
        return None
    values = {x: own.emit(gather, walk.rows, x) for x in results if x in walk.arrays}
    replayed: dict[Value, Value] = {}
    builder.replay(own.nodes, replayed)  # which offers the loop again, for arrays of other types
    return [replayed[values.get(x, x)] for x in results]


def _stacked(*arrays: Array) -> list[Array]:
    return [concatenate(*(reshaped(x, (1, *shape_of(x))) for x in arrays), axis=0)]


class _Walk:
    """Rewrites the nodes of one graph. The number of its row stands for each array.

    Attributes:
        arrays: Those numbers. Each version of an array has a value of its own among them.
        spent: The versions that have been overwritten, or that a region has passed on.
    """

    def __init__(self, builder: Builder, rows: Value, numbers: Sequence[Value]) -> None:
        self.builder, self.rows = builder, rows
        self.arrays, self.spent = set(numbers), set[Value]()

    def _among(self, values: Sequence[Value]) -> list[int]:
        found = [at for at, x in enumerate(values) if x in self.arrays]
        if len({values[at] for at in found} - self.spent) != len(found):
            raise _Shared
        return found

    def node(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        self.builder.location = node.location
        if not (found := self._among(operands)):
            return self.builder.emit_all(node.op, operands, node.attrs)
        if node.op in LOOPS:
            return self.loop(node, operands)
        if node.op in (cond, sized):
            return self._branch(node, operands)
        if found != [0] or node.op not in (*READS, *WRITES):
            raise _Shared
        access = functools.partial(_access, node)
        results = staged_into(self.builder, access, [self.rows, *operands])
        if node.op in READS:
            return results
        self.rows, number = results[0], self.builder.emit(ew.copy, operands[0])
        self._replace(operands[:1], [number])
        return [number]

    def _replace(self, old: Collection[Value], new: Collection[Value]) -> None:
        self.spent.update(old)
        self.arrays.update(new)

    def _region(self, graph: Graph, found: Sequence[int]) -> _Region:
        values = {x: Value(Type(INDEX)) if at in found else x for at, x in enumerate(graph.inputs)}
        inputs = [*values.values(), Value(self.rows.type)]
        walk = _Walk(Builder(), inputs[-1], [inputs[at] for at in found])
        for node in reads_first(graph).nodes:
            results = walk.node(node, [values[x] for x in node.operands])
            values.update(zip(node.results, results, strict=True))
        outputs = [values[x] for x in graph.outputs]
        spent = {at for at in found if inputs[at] in walk.spent or inputs[at] in outputs}
        rewritten = Graph(graph.name, inputs, walk.builder.nodes, outputs)
        return _Region(rewritten, walk.rows, walk._among(outputs), spent)

    def _branch(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        found = self._among(operands[1:])
        sides = {k: self._region(x, found) for k, x in node.attrs.items() if isinstance(x, Graph)}
        returned, *others = (side.returned for side in sides.values())
        if any(other != returned for other in others):
            raise _Shared
        writes, attrs = any(side.writes for side in sides.values()), dict(node.attrs)
        for name, (graph, rows, _, _) in sides.items():
            attrs[name] = graph.replace(outputs=[*graph.outputs, *[rows] * writes])
        results = list(self.builder.emit_all(node.op, [*operands, self.rows], attrs))
        self.rows = results.pop() if writes else self.rows
        spent = [operands[1 + at] for side in sides.values() for at in side.spent]
        self._replace(spent, [results[at] for at in returned])
        return results

    def loop(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        """The rows become its last carry if it writes to them, and its last constant if not."""
        found, count = self._among(operands), node.attrs["carries"]
        step = self._region(node.attrs["body"], found)
        carried = [at for at in found if at < count + node.attrs.get("slices", 0)]
        if step.returned != carried or any(at >= count for at in (*carried, *step.spent)):
            raise _Shared

        def moved(values: Sequence[Value]) -> Sequence[Value]:
            return [*values[:count], values[-1], *values[count:-1]] if step.writes else values

        outputs = moved([*step.graph.outputs, *[step.rows] * step.writes])
        body = step.graph.replace(inputs=moved(step.graph.inputs), outputs=outputs)
        attrs = {**node.attrs, "body": body, "carries": count + step.writes}
        results = list(self.builder.emit_all(node.op, moved([*operands, self.rows]), attrs))
        self.rows = results.pop(count) if step.writes else self.rows
        self._replace([operands[at] for at in carried], [results[at] for at in carried])
        return results


def _access(node: Node, rows: Array, number: Array, *rest: Array) -> list[Array]:
    """The node's read or write, in that row."""
    new, indices = ((), rest) if node.op in READS else (rest[:1], rest[1:])
    if node.op in (slice_, update):
        starts, steps, shape = part_of(node)
        indices = tuple(
            ew.add(
                broadcast_to(size_as_array(start), shape),
                ew.multiply(counting(axis, shape), filled(Type(INDEX, shape), step)),
            )
            for axis, (start, step) in enumerate(zip(starts, steps, strict=True))
        )
    op = {slice_: gather, update: scatter}.get(primitive_of(node.op), primitive_of(node.op))
    return [op(rows, *new, broadcast_to(number, shape_of(indices[0])), *indices)]
