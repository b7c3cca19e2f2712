"""The cheapest set of vertices that separates the sources of a graph from its sinks."""

import math
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from itertools import pairwise
from typing import TypeVar

V = TypeVar("V", bound=Hashable)


def min_vertex_cut(
    costs: Mapping[V, int], edges: Iterable[tuple[V, V]], sources: Iterable[V], sinks: Iterable[V]
) -> list[V]:
    """Of equally cheap cuts, the one nearest the sinks. Sources and sinks may be cut too.

    Each vertex becomes an edge from an entrance to an exit, with its cost as the capacity. A
    greatest flow then fills exactly the cheapest cuts.
    """
    entrance = {vertex: 2 + 2 * number for number, vertex in enumerate(costs)}
    network = _Network(2 + 2 * len(costs))
    for vertex, cost in costs.items():
        network.connect(entrance[vertex], entrance[vertex] + 1, cost)
    for start, end in edges:
        network.connect(entrance[start] + 1, entrance[end], math.inf)
    for vertex in sources:
        network.connect(_SOURCE, entrance[vertex], math.inf)
    for vertex in sinks:
        network.connect(entrance[vertex] + 1, _SINK, math.inf)
    while _SOURCE in (distances := network.distances_to_sink()):
        network.fill_shortest_paths(distances)
    return [v for v, at in entrance.items() if at not in distances and at + 1 in distances]


_SOURCE, _SINK = 0, 1


class _Network:
    """Dinic's algorithm. `room[a][b]` is how much more can flow from a to b."""

    def __init__(self, size: int) -> None:
        self.room: list[dict[int, float]] = [{} for _ in range(size)]

    def connect(self, start: int, end: int, capacity: float) -> None:
        self.room[start][end] = capacity
        self.room[end].setdefault(start, 0)

    def distances_to_sink(self) -> dict[int, int]:
        distances, queue = {_SINK: 0}, deque([_SINK])
        while queue:
            end = queue.popleft()
            for start in self.room[end]:
                if start not in distances and self.room[start][end] > 0:
                    distances[start] = distances[end] + 1
                    queue.append(start)
        return distances

    def fill_shortest_paths(self, distances: dict[int, int]) -> None:
        onward = {
            a: [b for b in self.room[a] if distances.get(b) == n - 1] for a, n in distances.items()
        }
        path = [_SOURCE]
        while path:
            here = path[-1]
            if here == _SINK:
                flow = min(self.room[a][b] for a, b in pairwise(path))
                for a, b in pairwise(path):
                    self.room[a][b] -= flow
                    self.room[b][a] += flow
                path = [_SOURCE]
            elif not onward[here]:
                path.pop()
                if path:
                    onward[path[-1]].pop()
            elif self.room[here][onward[here][-1]] > 0:
                path.append(onward[here][-1])
            else:
                onward[here].pop()
