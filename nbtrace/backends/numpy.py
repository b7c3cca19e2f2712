"""The reference back end: interpret the optimised graph with NumPy."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nbtrace.core.staging import evaluate_graph
from nbtrace.ir.dims import Variable
from nbtrace.ir.graph import Graph
from nbtrace.ir.rewriting import substitute_sizes
from nbtrace.ir.types import Type, native
from nbtrace.ops.effects import as_complex, as_pairs


class Interpreted:
    """Of a call's arrays it reads those at the positions `used`."""

    def __init__(self, graph: Graph, used: Sequence[int], results: Sequence[Type]) -> None:
        self._graph, self._used, self._results = graph, used, results

    def with_sizes(self, sizes: Mapping[Variable, int]) -> Callable[..., Sequence[np.ndarray]]:
        graph = substitute_sizes(self._graph, sizes)

        def run(*arrays: np.ndarray) -> list[np.ndarray]:
            inputs = [as_pairs(native(arrays[position])) for position in self._used]
            # Compiled code raises no floating-point warnings, so neither does its reference.
            with np.errstate(all="ignore"):
                pairs = zip(evaluate_graph(graph, inputs), self._results, strict=True)
            return [np.array(as_complex(x) if t.is_complex else x, order="C") for x, t in pairs]

        return run
