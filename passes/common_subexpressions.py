"""Compute each value once. Nodes with effects are never merged.

%0 = multiply %x, %y               %0 = multiply %x, %y
%1 = multiply %y, %x       →       %2 = add %0, %0
%2 = add %0, %1
"""

from collections.abc import Sequence
from typing import Any

from nbtrace.ir import Builder, Graph, Node, Value
from nbtrace.ir.graph import node_key
from nbtrace.ir.rewriting import map_regions, rewrite_level
from nbtrace.ops import elementwise as ew

_COMMUTATIVE = (ew.add, ew.multiply, ew.equal, ew.not_equal, ew.bitwise_and, ew.bitwise_or)


def common_subexpressions(graph: Graph) -> Graph:
    first: dict[Any, Node] = {}

    def merge(builder: Builder, node: Node) -> Sequence[Value] | None:
        if node.has_effect:
            return None
        operands = sorted(node.operands, key=id) if node.op in _COMMUTATIVE else node.operands
        earlier = first.setdefault(node_key(node.op, operands, node.attrs), node)
        return None if earlier is node else earlier.results

    return rewrite_level(map_regions(graph, common_subexpressions), merge)
