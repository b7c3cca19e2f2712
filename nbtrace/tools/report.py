"""`inspect`: the IR after each pass, and the kernels that come of it."""

import dataclasses
import difflib
import functools
import types
from collections.abc import Callable
from typing import Any

from nbtrace.backends.cpu import jit
from nbtrace.backends.cpu.driver import step_module
from nbtrace.frontend.capture import Arguments, capture
from nbtrace.frontend.tracing import Traced, symbolic_axes, trace
from nbtrace.ir import Graph, Node, loops
from nbtrace.ir.printer import format_graph, format_node
from nbtrace.runtime.compiler import optimise


@dataclasses.dataclass(frozen=True, repr=False)
class Stage:
    """The IR after one pass. `str(stage)` is its text."""

    name: str
    program: str
    graph: Graph
    seconds: float
    _previous: "Stage | None"

    def __str__(self) -> str:
        return format_graph(self.graph)

    def __repr__(self) -> str:
        return f"<stage {self.name}: {sum(1 for _ in self.graph.walk())} nodes>"

    def diff(self) -> str:
        """What the pass changed, as a unified diff; empty if nothing."""
        before, name = (str(self._previous), self._previous.name) if self._previous else ("", "")
        lines = before.splitlines(), str(self).splitlines()
        return "\n".join(difflib.unified_diff(*lines, name, self.name, lineterm=""))


class Kernel:
    """One kernel or matrix product: its loop IR as `source`, and the `llvm` and `asm` of that."""

    def __init__(self, name: str, node: Node) -> None:
        self.name, self.source, self._node = name, format_node(node), node

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    @functools.cached_property
    def _listings(self) -> tuple[str, str]:
        return jit.listings(step_module(self.name, self._node, jit.host()), jit.host())

    @property
    def llvm(self) -> str:
        return self._listings[0]

    @property
    def asm(self) -> str:
        return self._listings[1]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """`stages` runs from "traced" to the loop IR, and `report[name]` is the last of that name."""

    stages: list[Stage]
    kernels: list[Kernel]

    def __getitem__(self, name: str) -> Stage:
        for stage in reversed(self.stages):
            if stage.name == name:
                return stage
        raise KeyError(f"no stage is called {name!r}; there are {[s.name for s in self.stages]}")

    def __repr__(self) -> str:
        return f"<report: {len(self.stages)} stages, {len(self.kernels)} kernels>"

    def __str__(self) -> str:
        sections, previous = [], None
        for stage in self.stages:
            text, nodes = str(stage), sum(1 for _ in stage.graph.walk())
            head = f"== {stage.name}: {nodes} nodes, {stage.seconds * 1e3:.1f} ms"
            sections.append(f"{head}, no change" if text == previous else f"{head}\n{text}")
            previous = text
        if self.kernels:
            sections.append("== kernels: " + ", ".join(kernel.name for kernel in self.kernels))
        return "\n\n".join(sections)


def inspect(fn: Callable[..., Any], **trace_options: Any) -> Callable[..., Report]:
    """A function that takes `fn`'s arguments, and reports how `fn` compiles for them.

    `fn` may be traced or plain. The options are those of `trace`, and override a traced function's
    own. Nothing is run, and a traced function's variants and counters stay as they are.
    """
    if isinstance(fn, types.MethodType) and isinstance(fn.__func__, Traced):
        return functools.partial(inspect(fn.__func__, **trace_options), fn.__self__)
    if isinstance(fn, Traced):
        trace_options = {**vars(fn._options), "dynamic": fn._dynamic, **trace_options}
        fn = fn.__wrapped__
    traced = trace(fn, **trace_options)

    def report(*args: Any, **kwargs: Any) -> Report:
        arguments = Arguments(args, kwargs)
        graph = capture(fn, arguments, symbolic_axes(traced._dynamic, arguments, set())).graph
        stages: list[Stage] = []

        def observe(program: str, name: str, graph: Graph, seconds: float) -> None:
            stages.append(Stage(name, "main", graph, seconds, stages[-1] if stages else None))

        program = optimise(graph, traced._options, "main", observe).loops
        steps = (
            [n for n in program.walk() if n.op in (loops.kernel, loops.product)] if program else []
        )
        names = (node.regions[0].name if node.regions else node.op.name for node in steps)
        return Report(stages, [Kernel(f"{name}_{i}", steps[i]) for i, name in enumerate(names)])

    return report
