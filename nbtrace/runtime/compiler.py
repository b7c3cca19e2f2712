"""Take a traced graph through the passes, to what a back end runs."""

import itertools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nbtrace.autodiff.joint import Joint
from nbtrace.autodiff.partition import Split
from nbtrace.backends.cpu import executable as cpu
from nbtrace.backends.cpu import jit
from nbtrace.backends.cuda import executable as cuda
from nbtrace.ir import Graph
from nbtrace.ir.printer import format_graph
from nbtrace.ir.rewriting import free_symbols
from nbtrace.ir.types import in_pairs
from nbtrace.ir.verifier import InvalidGraph, verify_arrays, verify_loops
from nbtrace.passes import pipeline
from nbtrace.passes.backward_opt import backward_opt
from nbtrace.passes.donation import Write, outputs_in_place, writes_back
from nbtrace.passes.split_complex import split_complex
from nbtrace.passes.target import Target
from nbtrace.runtime.devices import gpu_machine

BACKENDS = ("auto", "cpu", "cuda", "numpy")


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    opt_level: int = 2
    passes: Sequence[pipeline.Pass] | None = None
    memory_budget: int | None = None
    cuda_graph: bool = False

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise ValueError(f"backend must be one of {BACKENDS}, not {self.backend!r}")
        if self.opt_level not in (0, 1, 2):
            raise ValueError(f"opt_level must be 0, 1 or 2, not {self.opt_level!r}")
        if self.memory_budget is not None and not self.memory_budget >= 0:
            raise ValueError(f"memory_budget must be a number of bytes, not {self.memory_budget!r}")
        if self.passes is not None:
            if callable(self.passes) or not all(map(callable, listed := tuple(self.passes))):
                raise TypeError("`passes` must be a list of callables from graph to graph")
            object.__setattr__(self, "passes", listed)


class Optimised(NamedTuple):
    """The last array-level graph, and the loop-level program unless NumPy interprets the first.

    Both take the inputs at the positions `used`. `in_place` has, for some outputs, the position of
    the input in whose memory they are computed.
    """

    arrays: Graph
    loops: Graph | None
    used: list[int]
    in_place: dict[int, int]


Observer = Callable[[str, str, Graph, float], None]  # the program, the pass, its result, its time


class _Hooks:
    """What runs between passes: the verifier, and then whoever wants to see the graph."""

    def __init__(
        self, first: Graph, program: str, observe: Observer | None, has_users_passes: bool = False
    ) -> None:
        self._infers = has_users_passes  # ours never change a node
        self._program, self._sizes = program, free_symbols(first)
        self._observe, self._dump = observe, _dumper(f"{first.name}_{program}")
        self._verified: object = None  # most passes find nothing to change
        self._inputs, self._results = first.inputs, [value.type for value in first.outputs]
        self.positions = {value: position for position, value in enumerate(first.inputs)}

    def arrays(self, name: str, graph: Graph, seconds: float) -> None:
        if name == split_complex.__name__:  # it replaces the inputs, one for one
            self._results = [*map(in_pairs, self._results)]
            pairs = zip(self._inputs, graph.inputs, strict=True)
            self.positions = {new: self.positions[old] for old, new in pairs}
        self._run(self._verify_interface, name, graph, seconds)
        self._inputs = graph.inputs

    def loops(self, name: str, graph: Graph, seconds: float) -> None:
        self._run(lambda graph: verify_loops(graph, self._sizes, False), name, graph, seconds)

    def _run(
        self, verify: Callable[[Graph], None], name: str, graph: Graph, seconds: float
    ) -> None:
        try:
            if not isinstance(graph, Graph):
                raise InvalidGraph(f"it returned {type(graph).__name__}, not a graph")
            if (parts := (graph.inputs, graph.nodes, graph.outputs)) != self._verified:
                verify(graph)
                self._verified = parts
        except InvalidGraph as error:
            raise InvalidGraph(f"the IR is invalid after the pass `{name}`: {error}") from None
        if self._observe:
            self._observe(self._program, name, graph, seconds)
        if self._dump:
            self._dump(name, graph, seconds)

    def _verify_interface(self, graph: Graph) -> None:
        verify_arrays(graph, self._infers)
        if [v.type for v in graph.outputs] != self._results:
            raise InvalidGraph("the types of the outputs have changed")
        if not set(graph.inputs) <= self.positions.keys():
            raise InvalidGraph("it has an input that the traced graph has not")


def optimise(
    graph: Graph,
    options: Options,
    program: str = "main",
    observe: Observer | None = None,
    is_guarded: bool = False,
    writes: Sequence[Write] = (),
) -> Optimised:
    """`observe` sees the graph as it is given, and after each pass.

    Unless it `is_guarded`, a program for the CPU may raise `NeedsGuards`. On a GPU that check would
    have to be waited for.
    """
    machine = gpu_machine() if options.backend == "cuda" else None
    hooks = _Hooks(graph, program, observe, has_users_passes=options.passes is not None)
    target = machine.target if machine else Target()
    hooks.arrays("traced" if program == "main" else "backward_opt", graph, 0.0)
    is_for_cpu = options.backend not in ("cuda", "numpy") and options.opt_level > 0
    speculates = is_for_cpu and not is_guarded
    passes = pipeline.array_passes(options.opt_level, options.passes, target, speculates)
    if writes and is_for_cpu:
        passes.insert(0, pipeline.given(writes_back, writes=writes))
    arrays = pipeline.run(passes, graph, hooks.arrays)
    used = [hooks.positions[value] for value in arrays.inputs]
    in_place = {j: hooks.positions[x] for j, x in outputs_in_place(arrays).items()}
    if options.backend == "numpy":
        return Optimised(arrays, None, used, in_place)
    scheduling = cuda.scheduling_passes(machine) if machine else cpu.scheduling_passes(jit.host())
    passes = pipeline.loop_passes(target, scheduling)
    return Optimised(arrays, pipeline.run(passes, arrays, hooks.loops), used, in_place)


def derive(
    graph: Graph, needed: Sequence[bool], options: Options, observe: Observer | None = None
) -> tuple[Joint, Split]:
    """The forward and the backward graph. A user's passes need not keep derivatives, so wait.

    Under a budget, `observe` sees each attempt in turn, from its "differentiate" on.
    """

    def optimise_joint(joint: Graph) -> Graph:
        hooks = _Hooks(joint, "joint", observe)
        hooks.arrays("differentiate", joint, 0.0)
        passes = pipeline.simplifying_passes() if options.opt_level else []
        return pipeline.run(passes, joint, hooks.arrays)

    return backward_opt(graph, needed, optimise_joint, options.memory_budget)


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
