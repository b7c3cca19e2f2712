"""The reference back end: interpret the optimised graph with NumPy."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nbtrace.core.staging import evaluate_graph
from nbtrace.ir.dims import Variable
from nbtrace.ir.graph import Graph
from nbtrace.ir.rewriting import substitute_sizes


class Interpreted:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def with_sizes(
        self, sizes: Mapping[Variable, int]
    ) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        graph = substitute_sizes(self._graph, sizes)

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            # Compiled code raises no floating-point warnings, so neither does its reference.
            with np.errstate(all="ignore"):
                return [np.array(result, order="C") for result in evaluate_graph(graph, arrays)]

        return run
