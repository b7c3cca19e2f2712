"""Remove data that no output needs: nodes, results and carries of loops, and unused inputs.

    graph f(%x, %y) {                  graph f(%x) {
      %0 = exp %x                        %0 = exp %x
      %1 = log %y              →         return %0
      return %0                        }
    }

Nodes with effects stay, with whatever they read.
"""

from collections.abc import Callable, Sequence
from itertools import compress

from nbtrace.control.checkpoint import checkpoint
from nbtrace.control.scan import scan, settle, split
from nbtrace.ir import Builder, Graph, Node, Value
from nbtrace.ir.graph import Op


def dead_data(graph: Graph) -> Graph:
    pruned, used = prune(graph, [True] * len(graph.outputs))
    return pruned.replace(inputs=compress(graph.inputs, used))


def prune(graph: Graph, wanted: Sequence[bool]) -> tuple[Graph, list[bool]]:
    """The graph with only the wanted outputs, and which of its inputs it still reads."""
    outputs = list(compress(graph.outputs, wanted))
    live = set(outputs)
    renamed: dict[Value, Value] = {}
    kept: list[tuple[Node, list[Value]]] = []
    for node in reversed(graph.nodes):
        if live.isdisjoint(node.results) and not node.has_effect:
            continue
        smaller, results = _PRUNERS.get(node.op, _whole)(node, live)
        live.update(smaller.operands)
        kept.append((smaller, results))
    builder = Builder()
    for node, results in reversed(kept):
        builder.replay([node], renamed)
        renamed.update(zip(results, [renamed[v] for v in node.results], strict=True))
    pruned = graph.replace(nodes=builder.nodes, outputs=[renamed.get(v, v) for v in outputs])
    return pruned, [value in live for value in graph.inputs]


def _whole(node: Node, live: set[Value]) -> tuple[Node, list[Value]]:
    return node, list(node.results)


def _prune_checkpoint(node: Node, live: set[Value]) -> tuple[Node, list[Value]]:
    wanted = [result in live for result in node.results]
    body, used = prune(node.attrs["body"], wanted)
    attrs = {"body": body.replace(inputs=compress(body.inputs, used))}
    smaller = Node(checkpoint, compress(node.operands, used), attrs, node.location)
    return smaller, list(compress(node.results, wanted))


def _prune_scan(node: Node, live: set[Value]) -> tuple[Node, list[Value]]:
    """A smaller scan, and the old results that its results stand for."""
    body, count = node.attrs["body"], node.attrs["carries"]
    carried, stacked = split([result in live for result in node.results], count)
    # A carry is live too if a live output reads it in a later step.
    carried = settle(carried, lambda flags: prune(body, flags + stacked)[1])
    body, used = prune(body, carried + stacked)
    used[:count] = carried
    attrs = {
        **node.attrs,
        "body": body.replace(inputs=compress(body.inputs, used)),
        "carries": sum(carried),
        "slices": sum(used[count : count + node.attrs["slices"]]),
    }
    smaller = Node(scan, compress(node.operands, used), attrs, node.location)
    return smaller, list(compress(node.results, carried + stacked))


_PRUNERS: dict[Op, Callable[[Node, set[Value]], tuple[Node, list[Value]]]] = {
    scan: _prune_scan,
    checkpoint: _prune_checkpoint,
}
