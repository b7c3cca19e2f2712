"""Give each op an identity, so that a report can say what a pass has made of it.

A pass gives each new node the location of the node that it rewrites. So a number in that location
is inherited too, and the passes need know nothing of it.
"""

from collections.abc import Iterator

from nbtrace.ir import Graph, Node
from nbtrace.ir.graph import Location


class Lineage:
    def __init__(self) -> None:
        self._parents: dict[Node, Node | None] = {}
        self._numbered: list[Node | None] = [None]

    def number(self, graph: Graph) -> None:
        """Note whose number each new node has inherited, and give it one of its own."""
        for node in graph.walk():
            if node not in self._parents and (location := node.location):
                self._parents[node] = self._parent(location)
                node.location = location._replace(origin=len(self._numbered))
                self._numbered.append(node)

    def _parent(self, location: Location) -> Node | None:
        """A graph that outlives a report, as a cached one does, keeps that report's numbers."""
        node = self._numbered[location.origin] if location.origin < len(self._numbered) else None
        return node if node and node.location and node.location[:2] == location[:2] else None

    def ancestry(self, node: Node | None) -> Iterator[Node]:
        """The node, then the one that it was made from, and so on."""
        while node:
            yield node
            node = self._parents.get(node)
