"""Take a traced graph through the passes, to what a back end runs."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nbtrace.backends.cpu import jit
from nbtrace.backends.cpu.executable import scheduling_passes
from nbtrace.ir import Graph
from nbtrace.ir.printer import format_graph
from nbtrace.ir.rewriting import free_symbols
from nbtrace.ir.verifier import InvalidGraph, verify_arrays, verify_loops
from nbtrace.passes import pipeline
from nbtrace.passes.target import Target

BACKENDS = ("auto", "cpu", "numpy")


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    opt_level: int = 2
    passes: Sequence[pipeline.Pass] | None = None

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise ValueError(f"backend must be one of {BACKENDS}, not {self.backend!r}")
        if self.opt_level not in (0, 1, 2):
            raise ValueError(f"opt_level must be 0, 1 or 2, not {self.opt_level!r}")
        if self.passes is not None:
            object.__setattr__(self, "passes", tuple(self.passes))
            if not all(map(callable, self.passes)):
                raise TypeError("each of `passes` must be a callable from graph to graph")


class Optimised(NamedTuple):
    """The last array-level graph, and the loop-level program unless NumPy interprets the first."""

    arrays: Graph
    loops: Graph | None


def optimise(traced: Graph, options: Options, observe: pipeline.Hook | None = None) -> Optimised:
    """`observe` sees the graph as traced and after each pass."""
    observers = [observer for observer in (observe, _dumper(traced.name)) if observer]
    sizes = free_symbols(traced)

    def hook(verify: Callable[[Graph], None], name: str, graph: Graph, seconds: float) -> None:
        try:
            if not isinstance(graph, Graph):
                raise InvalidGraph(f"it returned {type(graph).__name__}, not a graph")
            verify(graph)
        except InvalidGraph as error:
            raise InvalidGraph(f"the IR is invalid after the pass `{name}`: {error}") from None
        for observer in observers:
            observer(name, graph, seconds)

    def verify_interface(graph: Graph) -> None:
        verify_arrays(graph)
        if [v.type for v in graph.outputs] != [v.type for v in traced.outputs]:
            raise InvalidGraph("the types of the outputs have changed")
        if not set(graph.inputs) <= set(traced.inputs):
            raise InvalidGraph("it has an input that the traced graph has not")

    target = Target()
    after_array_pass = functools.partial(hook, verify_interface)
    after_array_pass("traced", traced, 0.0)
    passes = pipeline.array_passes(options.opt_level, options.passes, target)
    arrays = pipeline.run(passes, traced, after_array_pass)
    if options.backend == "numpy":
        return Optimised(arrays, None)
    passes = pipeline.loop_passes(target, scheduling_passes(jit.host()))
    after_loop_pass = functools.partial(hook, lambda graph: verify_loops(graph, sizes))
    return Optimised(arrays, pipeline.run(passes, arrays, after_loop_pass))


_dumps = itertools.count()


def _dumper(name: str) -> pipeline.Hook | None:
    """With `NBTRACE_DUMP` set, each program gets a folder there, with a file for each stage."""
    root = os.environ.get("NBTRACE_DUMP")
    if not root:
        return None
    folder = Path(root, f"{_file_name(name)}-{os.getpid()}-{next(_dumps)}")
    folder.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count()

    def dump(stage: str, graph: Graph, seconds: float) -> None:
        file = folder / f"{next(numbers):02}-{_file_name(stage)}.ir"
        file.write_text(format_graph(graph) + "\n", encoding="utf-8")

    return dump


def _file_name(name: str) -> str:
    return re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:64] or "function"
