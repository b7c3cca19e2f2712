"""Store an array with its last axis first, where loops mostly go down its columns.

    scan %a index=t {                        %0 = copy (transpose %a)
      %0 = slice %a starts=(0,t)     →       scan %0 index=t {
      %1 = update %a, ...                      %1 = slice %0 starts=(t,0)
    }                                          ...

A column then fills whole vectors and cache lines. All versions of an array, through its writes,
loops and branches, are one *family* with one layout. Any other op sees a transposed view.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from nbtrace.control.repeat import LOOPS
from nbtrace.control.scan import FEW_STEPS, scan
from nbtrace.ir import Builder, Graph, Node, Value, bounds, dims, literal
from nbtrace.ir.dims import Dim
from nbtrace.ir.rewriting import live_nodes
from nbtrace.ops.elementwise import copy
from nbtrace.ops.memory import write_back
from nbtrace.ops.nested_parts import part_of
from nbtrace.ops.shapes import transpose
from nbtrace.ops.slicing import slice_, update
from nbtrace.ops.sources import full
from nbtrace.passes.disjoint_sets import DisjointSets

T = TypeVar("T")

# A smaller array gains too little, as does one whose rows are short records, or a short column.
FEWEST_ELEMENTS, LONGEST_RECORD, SHORTEST_COLUMN = 1024, 4, 16

# Costs are counted in elements that are moved one by one. Transposing goes tile by tile.
TRANSPOSING = 0.75

# An argument that is written in part, and not in its own memory, is also copied and compared.
STORING_CHANGES = 6


def column_major(graph: Graph) -> Graph:
    if not any(node.op is scan for node in graph.walk()):
        return graph
    families = _Families(graph)
    chosen = {family for family, gain in families.gains().items() if gain > 0}
    turned = {x for x in families.members if families.of(x) in chosen}
    return _Rewrite(turned, families.passed).graph(graph) if turned else graph


def _kept(values: Sequence[Value], others: Sequence[Value]) -> list[bool]:
    """Which values go on as the same arrays in the last of `others`, and not as a stack's rows."""
    alike = [a.type == b.type for a, b in zip(values[::-1], others[::-1], strict=False)]
    return [False] * (len(values) - len(alike)) + alike[::-1]


def _kept_operands(node: Node) -> list[bool]:
    if node.regions:
        return _kept(node.operands, node.regions[0].inputs)
    return [at == 0 and node.op in (slice_, update) for at in range(len(node.operands))]


def _same_arrays(node: Node) -> Iterator[tuple[Value, Value]]:
    """Pairs of a value that the node or its region takes, and the next version of that array."""
    if node.op is update:
        yield node.operands[0], node.result
    for region in node.regions:
        pairs = [*zip(node.operands[::-1], region.inputs[::-1], strict=False)]
        pairs += zip(region.outputs, node.results, strict=True)
        pairs += zip(region.outputs, region.inputs[: node.attrs.get("carries", 0)], strict=False)
        yield from ((a, b) for a, b in pairs if a.type == b.type)  # not a stack and its row


def _may_turn(x: Value) -> bool:
    size, shape = x.type.size, x.type.shape
    is_large = isinstance(size, int) and size >= FEWEST_ELEMENTS and len(shape) > 1
    return is_large and dims.estimate(shape[-1]) > LONGEST_RECORD


def _surely(count: Dim) -> int:
    """On average over the loops around it; but 0 if only a call can tell."""
    is_known = dims.symbols(count) <= {*bounds.indices(count)}
    ends = (bounds.lowest(count), bounds.highest(count)) if is_known else ()
    return max(dims.estimate(count), 0) if ends and not dims.symbols(*ends) else 0


class _Families(DisjointSets):
    """The large arrays that are sliced or passed on, in sets that must share a layout.

    Attributes:
        passed: The members that come of another, and so need no transposing.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        self.members, self.passed = set[Value](), set[Value]()
        for node in graph.walk():
            if node.op is slice_ and _may_turn(node.operands[0]):
                self.members.add(node.operands[0])
            for old, new in (pair for pair in _same_arrays(node) if _may_turn(pair[0])):
                self.members |= {old, new}
                self.passed.add(new)
                self.join(old, new)

    def gains(self) -> dict[Value, float]:
        gains: dict[Value, float] = defaultdict(float)
        for x, gain in self._gains(self._graph, (), 1, 1):
            gains[self.of(x)] += gain
        return gains

    def _gains(
        self, graph: Graph, results: Sequence[Value], surely: int, likely: int
    ) -> Iterator[tuple[Value, float]]:
        """A gain counts as often as the graph `surely` runs, and a loss as it `likely` does."""
        made = (x for node in graph.nodes for x in node.results if literal(x) is None)
        for x in (*graph.inputs, *made):
            if x in self.members and x not in self.passed:
                yield x, -TRANSPOSING * likely * dims.estimate(x.type.size)
        yield from self._whole_uses(graph.outputs, _kept(graph.outputs, results), likely)
        for node in graph.nodes:
            if node.op in (slice_, update) and node.operands[0] in self.members:
                yield node.operands[0], _gain_of_part(node, surely, likely)
            is_compared = node.op is write_back and not node.attrs["is_whole"]
            times = likely * (STORING_CHANGES if is_compared else 1)
            yield from self._whole_uses(node.operands, _kept_operands(node), times)
            steps = node.attrs["length"] if node.op is scan else FEW_STEPS * (node.op in LOOPS)
            runs = surely * _surely(steps), likely * max(dims.estimate(steps), 1)
            for region in node.regions:
                yield from self._gains(region, node.results, *runs)

    def _whole_uses(
        self, values: Sequence[Value], kept: Sequence[bool], times: int
    ) -> Iterator[tuple[Value, float]]:
        for x, is_kept in zip(values, kept, strict=True):
            if x in self.passed and not is_kept:
                yield x, -TRANSPOSING * times * dims.estimate(x.type.size)


def _gain_of_part(access: Node, surely: int, likely: int) -> int:
    """A part of one column gains if it runs along the axis that would then be contiguous."""
    shape, whole = part_of(access).shape, access.operands[0].type.shape
    size = dims.product(shape)
    if shape[-1] != 1:
        return -likely * dims.estimate(size)
    counts = [count for count, extent in zip(shape[:-1], whole, strict=False) if extent != 1]
    is_column = _surely(size) >= SHORTEST_COLUMN and counts[-1] != 1
    return surely * _surely(size) * is_column


def _last_first(entries: Sequence[T]) -> tuple[T, ...]:
    return entries[-1], *entries[:-1]


class _Rewrite:
    """Builds one graph again, with the `turned` values in their new layout."""

    def __init__(self, turned: set[Value], passed: set[Value]) -> None:
        self._turned, self._passed = turned, passed & turned
        self._builder = Builder()
        self._plain: dict[Value, Value] = {}  # each value with its own order of axes
        self._stored: dict[Value, Value] = {}  # and with the last axis first

    def graph(self, graph: Graph, results: Sequence[Value] = ()) -> Graph:
        """`results` are those of the node whose region it is."""
        inputs = [self._input(x) for x in graph.inputs]
        for node in graph.nodes:
            self._builder.location = node.location
            for old, new in zip(node.results, self._node(node), strict=True):
                self._define(old, new)
        outputs = [*map(self._operand, graph.outputs, _kept(graph.outputs, results))]
        return Graph(graph.name, inputs, live_nodes(self._builder.nodes, outputs), outputs)

    def _input(self, x: Value) -> Value:
        turned = x in self._passed and x.type.with_shape(_last_first(x.type.shape))
        self._define(x, new := Value(turned, name=x.name) if turned else x)
        return new

    def _define(self, old: Value, new: Value) -> None:
        if old in self._passed:
            self._stored[old], new = new, self._turned_back(new)
        self._plain[old] = new

    def _operand(self, x: Value, is_kept: bool) -> Value:
        if not is_kept or x not in self._turned:
            return self._plain[x]
        if x not in self._stored and (value := literal(x)) is not None:
            return self._builder.emit(full, value=value, shape=_last_first(x.type.shape))
        if x not in self._stored:
            self._stored[x] = self._builder.emit(copy, self._turned_round(self._plain[x]))
        return self._stored[x]

    def _node(self, node: Node) -> Sequence[Value]:
        operands = [*map(self._operand, node.operands, _kept_operands(node))]
        if node.op in (slice_, update) and node.operands[0] in self._turned:
            place = {name: _last_first(entries) for name, entries in node.attrs.items()}
            array, parts = operands[0], map(self._turned_round, operands[1:])
            result = self._builder.emit(node.op, array, *parts, **place)
            return [self._turned_back(result) if node.op is slice_ else result]
        regions = {
            name: _Rewrite(self._turned, self._passed).graph(region, node.results)
            for name, region in node.attrs.items()
            if isinstance(region, Graph)
        }
        return self._builder.emit_all(node.op, operands, {**node.attrs, **regions})

    def _turned_round(self, x: Value) -> Value:
        return self._builder.emit(transpose, x, axes=_last_first(range(len(x.type.shape))))

    def _turned_back(self, x: Value) -> Value:
        return self._builder.emit(transpose, x, axes=(*range(1, len(x.type.shape)), 0))
