"""Make one function of a run of ops that recurs, as those of a helper do at each of its calls.

    %0 = sin %x                        %1 = invoke %x sin_multiply(%a) {
    %1 = multiply %0, %x                 %0 = sin %a
    %2 = sin %1                →         return (multiply %0, %a)
    %3 = multiply %2, %1               }
                                       %3 = invoke %1 sin_multiply

It is then fused, lowered and compiled once. Runs are found in the graph and not in the source, so
the derivative of a helper is one too, and so is the body of an unrolled loop.

Nothing fuses across a call. So this is only for long programs on small arrays, which would take
thousands of times as long to compile as to run.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from nbtrace.ir import Builder, Graph, Node, Value, dims
from nbtrace.ir.graph import node_key
from nbtrace.ir.rewriting import live_nodes
from nbtrace.ir.sizes import binders
from nbtrace.ops.fused import invoke
from nbtrace.ops.indexing import is_in_place
from nbtrace.ops.memory import write_back
from nbtrace.passes.fusion import name_after
from nbtrace.passes.statements import is_free, is_opaque, is_whole_product, source_of

# A shorter program compiles in about a second anyway. These counts leave out views.
LEAST_NODES = 800

# The share of them that it must save, since what lies between calls is cut into more kernels.
LEAST_SHARE = 0.35

SHORTEST_RUN, LONGEST_RUN = 16, 512

# What one call costs the compiler, in nodes.
CALL_COST = 6

# A value that crosses a call must be stored. Up to this many elements, it stays in the cache.
MOST_ELEMENTS = 16_384

# The nodes of each call of one function.
Runs = list[Sequence[Node]]

# A function, and which of its runs.
_Call = tuple["_Function", int]


def outlining(graph: Graph) -> Graph:
    steps = [node for node in graph.nodes if not is_free(node)]
    if len(steps) < LEAST_NODES or binders(graph.nodes):
        return graph
    found = [*_recurring(steps)]
    if sum(_gain(len(runs), len(runs[0])) for runs in found) <= LEAST_SHARE * len(steps):
        return graph
    readers: dict[Value, set[Node | None]] = defaultdict(set)
    for node, operands in [*((node, node.operands) for node in steps), (None, graph.outputs)]:
        for operand in operands:
            readers[source_of(operand)].add(node)
    calls: dict[Node, _Call | None] = {}
    for runs in found:
        function = _Function(runs, readers)
        for number, run in enumerate(runs):
            calls |= dict.fromkeys(run) | {run[-1]: (function, number)}
    return _with_calls(graph, steps, calls)


def _with_calls(graph: Graph, steps: Sequence[Node], calls: dict[Node, _Call | None]) -> Graph:
    """Each call stands in the place of its last node. A view is made where it is first read."""
    builder, values = Builder(), {value: value for value in graph.inputs}

    def copy(node: Node) -> None:
        for operand in node.operands:
            value_of(operand)
        builder.replay([node], values)

    def value_of(x: Value) -> Value:
        if x not in values:
            assert x.node
            copy(x.node)
        return values[x]

    for node in steps:
        if node not in calls:
            copy(node)
        elif call := calls[node]:
            function, number = call
            operands = [value_of(each[number]) for each in function.operands]
            builder.location = node.location
            results = builder.emit_all(invoke, operands, {"body": function.body})
            values.update(zip((each[number] for each in function.results), results, strict=True))
    outputs = [*map(value_of, graph.outputs)]
    return graph.replace(nodes=live_nodes(builder.nodes, outputs), outputs=outputs)


class _Function:
    """What some runs have in common. A value of its body stands for one value of each run.

    Attributes:
        operands, results: For each of the body's inputs and outputs, those values.
    """

    def __init__(self, runs: Runs, readers: dict[Value, set[Node | None]]) -> None:
        self._builder, self._values = Builder(), dict[tuple[Value, ...], Value]()
        self.operands: list[tuple[Value, ...]] = []
        self.results: list[tuple[Value, ...]] = []
        self._own, members = {node.result for node in runs[0]}, [*map(set, runs)]
        for nodes in zip(*runs, strict=True):
            self._add(nodes)
            each = tuple(node.result for node in nodes)
            if any(not readers[x] <= own for x, own in zip(each, members, strict=True)):
                self.results.append(each)
        inputs, outputs = ([self._values[x] for x in xs] for xs in (self.operands, self.results))
        self.body = Graph(name_after(runs[0]), inputs, self._builder.nodes, outputs)

    def _add(self, nodes: Sequence[Any]) -> None:
        operands = [*map(self._value, zip(*(node.operands for node in nodes), strict=True))]
        self._builder.location = nodes[0].location
        result = self._builder.emit(nodes[0].op, *operands, **nodes[0].attrs)
        self._values[tuple(node.result for node in nodes)] = result

    def _value(self, each: tuple[Value, ...]) -> Value:
        """Views and literals that all runs have alike go inside, so that they need no memory."""
        if each not in self._values:
            first, is_alike = each[0], len({_view_key(x) for x in each}) == 1
            is_inside = source_of(first) in self._own or not _is_part(first)
            if is_alike and _view_key(first) and is_inside:
                self._add([x.node for x in each])
            else:
                self._values[each] = Value(first.type)
                self.operands.append(each)
        return self._values[each]


def _view_key(x: Value) -> Hashable:
    if not x.node or not is_free(x.node):
        return None
    return node_key(x.node.op, (), x.node.attrs), *(y.type for y in x.node.operands)


def _is_part(view: Value) -> bool:
    """To pass the whole in its place could keep that from being written in place."""
    return dims.estimate(view.type.size) < dims.estimate(source_of(view).type.size)


def _is_small(x: Value) -> bool:
    return dims.estimate(x.type.size) <= MOST_ELEMENTS


def _token(node: Node) -> Hashable:
    """Equal for nodes that do the same for the same line. One that must stay equals no other."""
    if is_whole_product(node):
        is_movable = all(_is_small(x) or not _is_part(x) for x in node.operands)
    else:
        is_special = node.has_effect or node.op is write_back or is_in_place(node)
        is_movable = not (is_special or is_opaque(node)) and all(map(_is_small, node.operands))
        is_movable = is_movable and _is_small(node.result)
    if not is_movable:
        return node
    line = node.location and node.location._replace(origin=0)
    return node_key(node.op, (), node.attrs), line, *(x.type for x in node.operands)


def _recurring(steps: Sequence[Node]) -> Iterator[Runs]:
    """Runs that do not overlap, the earliest first."""
    numbers: dict[Hashable, int] = {}
    tokens: list[Any] = [numbers.setdefault(_token(node), len(numbers)) for node in steps]
    windows: dict[Hashable, list[int]] = defaultdict(list)
    for start in range(len(tokens) - SHORTEST_RUN + 1):
        windows[tuple(tokens[start : start + SHORTEST_RUN])].append(start)
    for window, starts in windows.items():
        starts = [at for at in starts if window == tuple(tokens[at : at + SHORTEST_RUN])]
        starts, length = _best_length(tokens, starts)
        alike = defaultdict(list)
        for start in starts:
            alike[_wiring(steps[start : start + length])].append(start)
        for own in (own for own in alike.values() if _gain(len(own), length) > 0):
            yield [steps[start : start + length] for start in own]
            for start in own:
                tokens[start : start + length] = [None] * length


def _gain(calls: int, length: int) -> int:
    return (calls - 1) * length - calls * CALL_COST


def _best_length(tokens: Sequence[int | None], starts: list[int]) -> tuple[list[int], int]:
    """Lengthen runs that begin alike, and go on with most of them where they part."""
    best: tuple[list[int], int] = [], 0
    for length in range(SHORTEST_RUN, LONGEST_RUN):
        apart: list[int] = []
        for start in starts:
            apart += [start] * (not apart or start >= apart[-1] + length)
        if len(apart) < 2:
            break
        if _gain(len(apart), length) > _gain(len(best[0]), best[1]):
            best = apart, length
        following = {at: tokens[at + length] for at in starts if at + length < len(tokens)}
        ((most, _),) = Counter(following.values()).most_common(1)
        starts = [at for at, token in following.items() if token == most and most is not None]
    return best


def _wiring(run: Sequence[Node]) -> Hashable:
    """Which results of a run its operands are, and through which views."""
    positions = {node.result: position for position, node in enumerate(run)}

    def path(x: Value) -> Hashable:
        assert x.node
        return positions[x] if x in positions else (_view_key(x), path(x.node.operands[0]))

    operands = (x for node in run for x in node.operands)
    return tuple(path(x) if source_of(x) in positions else None for x in operands)
