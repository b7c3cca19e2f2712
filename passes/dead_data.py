"""Remove data that no output needs: nodes, results and carries of loops, and unused inputs.

    graph f(%x, %y) {                  graph f(%x) {
      %0 = exp %x                        %0 = exp %x
      %1 = log %y              →         return %0
      return %0                        }
    }

Nodes with effects stay, with whatever they read.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress

from nbtrace.control.checkpoint import checkpoint
from nbtrace.control.cond import cond
from nbtrace.control.repeat import LOOPS, sized, while_
from nbtrace.control.scan import scan, settle, split
from nbtrace.ir import Builder, Graph, Node, Value
from nbtrace.ir.graph import Op
from nbtrace.ir.sizes import binders, mentioned

Prune = Callable[[Graph, Sequence[bool]], tuple[Graph, list[bool]]]


def dead_data(graph: Graph) -> Graph:
    pruned, used = prune(graph, [True] * len(graph.outputs))
    return pruned.replace(inputs=compress(graph.inputs, used))


def prune(graph: Graph, wanted: Sequence[bool]) -> tuple[Graph, list[bool]]:
    """The graph with only the wanted outputs, and which of its inputs it still reads."""

    # A loop prunes its body several times. Without the cache that would double with each level.
    @functools.cache
    def cached(region: Graph, flags: tuple[bool, ...]) -> tuple[Graph, list[bool]]:
        return _pruned(region, flags, inner)

    def inner(region: Graph, flags: Sequence[bool]) -> tuple[Graph, list[bool]]:
        return cached(region, tuple(flags))

    try:
        return inner(graph, wanted)
    finally:
        cached.cache_clear()


def _pruned(graph: Graph, wanted: Sequence[bool], prune: Prune) -> tuple[Graph, list[bool]]:
    outputs = list(compress(graph.outputs, wanted))
    live, bound, relied_on = set(outputs), binders(graph.nodes), set[Node]()
    renamed: dict[Value, Value] = {}
    kept: list[tuple[Node, list[Value]]] = []
    for node in reversed(graph.nodes):
        if live.isdisjoint(node.results) and not node.has_effect and node not in relied_on:
            continue
        smaller, results = _PRUNERS.get(node.op, _whole)(node, live, prune)
        live.update(smaller.operands)
        relied_on.update(bound[x] for x in (mentioned(smaller) if bound else ()) if x in bound)
        kept.append((smaller, results))
    builder = Builder()
    for node, results in reversed(kept):
        builder.replay([node], renamed)
        renamed.update(zip(results, [renamed[v] for v in node.results], strict=True))
    pruned = graph.replace(nodes=builder.nodes, outputs=[renamed.get(v, v) for v in outputs])
    return pruned, [value in live for value in graph.inputs]


def _whole(node: Node, live: set[Value], prune: Prune) -> tuple[Node, list[Value]]:
    return node, list(node.results)


def _prune_regions(node: Node, live: set[Value], prune: Prune) -> tuple[Node, list[Value]]:
    """For ops whose regions take their last operands, and give their results."""
    wanted = [result in live for result in node.results]
    pruned = {k: prune(v, wanted) for k, v in node.attrs.items() if isinstance(v, Graph)}
    used = [any(flags) for flags in zip(*(used for _, used in pruned.values()), strict=True)]
    regions = {
        k: graph.replace(inputs=compress(graph.inputs, used)) for k, (graph, _) in pruned.items()
    }
    operands = compress(node.operands, [True] * (len(node.operands) - len(used)) + used)
    smaller = Node(node.op, operands, {**node.attrs, **regions}, node.location)
    return smaller, list(compress(node.results, wanted))


def _prune_loop(node: Node, live: set[Value], prune: Prune) -> tuple[Node, list[Value]]:
    """A smaller loop, and the old results that its results stand for."""
    body, count = node.attrs["body"], node.attrs["carries"]
    carried, stacked = split([result in live for result in node.results], count)
    if node.op is while_:
        carried[0] = True  # the condition
    # A carry is live too if a live output reads it in a later step.
    carried = settle(carried, lambda flags: prune(body, flags + stacked)[1])
    body, used = prune(body, carried + stacked)
    used = carried + used[count:]
    attrs = {
        **node.attrs,
        "body": body.replace(inputs=compress(body.inputs, used)),
        "carries": sum(carried),
    }
    if node.op is scan:
        attrs["slices"] = sum(used[count : count + node.attrs["slices"]])
    elif not any(stacked):
        attrs = {name: attr for name, attr in attrs.items() if name not in ("length", "room")}
    smaller = Node(node.op, compress(node.operands, used), attrs, node.location)
    return smaller, list(compress(node.results, carried + stacked))


_PRUNERS: dict[Op, Callable[[Node, set[Value], Prune], tuple[Node, list[Value]]]] = {
    **dict.fromkeys(LOOPS, _prune_loop),
    **dict.fromkeys((checkpoint, cond, sized), _prune_regions),
}
