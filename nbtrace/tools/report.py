"""`inspect`: the IR after each pass, and the kernels that come of it."""

import linecache
import os
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nbtrace.autodiff.partition import Saved, unmasked
from nbtrace.backends.timings import kernel_names
from nbtrace.core import pytree
from nbtrace.core.errors import NotDifferentiable, located
from nbtrace.core.primitive import CUDA
from nbtrace.frontend.capture.arguments import Arguments
from nbtrace.frontend.capture.attempts import OnlyPlainly, Refused
from nbtrace.frontend.capture.record import Capture
from nbtrace.frontend.guards.journal import Run, running
from nbtrace.frontend.jit.traced import Traced, trace
from nbtrace.frontend.jit.variants import Family
from nbtrace.frontend.tracers.long_lists import looks_long
from nbtrace.frontend.tracers.tensor import Tensor
from nbtrace.ir import Graph, Value, dims, loops
from nbtrace.ir.dims import Variable
from nbtrace.ir.scopes import setting
from nbtrace.runtime.compiler import derive, optimise
from nbtrace.tools.decisions import decisions
from nbtrace.tools.lineage import Lineage
from nbtrace.tools.page import document
from nbtrace.tools.parts import CudaKernel, Kernel, Parts, SavedValue, Stage

# Enough for the listings of some hundreds of different kernels on the CPU, and some dozens on CUDA.
SECONDS = 10


class Report(Parts):
    """`stages` runs from "traced" to the loop IR, and `report[name]` is the last of that name."""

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
            title = stage.name if stage.program == "main" else f"{stage.name} ({stage.program})"
            head = f"== {title}: {nodes} nodes, {stage.seconds * 1e3:.1f} ms"
            sections.append(f"{head}, no change" if text == previous else f"{head}\n{text}")
            previous = text
        if self.stages[-1].program != "main":
            sections.append(
                "\n".join([f"== saved: {self.saved_bytes} bytes", *map(str, self.saved)])
            )
        if self.kernels:
            sections.append("== kernels: " + ", ".join(kernel.name for kernel in self.kernels))
        if self._through_host:
            sections.append("== through the host: " + ", ".join(self._through_host))
        return "\n\n".join(sections)

    def save_html(self, path: str | os.PathLike[str], seconds: float | None = SECONDS) -> None:
        """Write the report as one page that needs no network.

        Kernels are compiled for their listings until so many `seconds` are spent, and the page
        marks those that are missing. With None it has them all.
        """
        Path(path).write_bytes(document.page(self, seconds).encode())

    def _repr_html_(self) -> str:
        return document.framed(document.page(self, SECONDS))


def inspect(
    fn: Callable[..., Any], *, wrt: int | Sequence[int] | None = None, **trace_options: Any
) -> Callable[..., Report]:
    """A function that takes `fn`'s arguments, and reports how `fn` compiles for them.

    `fn` may be traced or plain. The options are those of `trace`, and override a traced function's
    own. No program is run, and a traced function's variants and counters stay as they are. Unknown
    code whose result the function uses is called once.

    With `wrt`, the report is on the forward and backward programs that give the gradients of those
    positional arguments, and of the floating Tensors that `fn` reads from elsewhere.
    """
    bound: tuple[Any, ...] = ()
    if isinstance(fn, types.MethodType) and isinstance(fn.__func__, Traced):
        bound, fn = (fn.__self__,), fn.__func__
    if isinstance(fn, Traced):
        own = {**vars(fn._settings.options), **vars(fn._settings)}
        del own["options"]
        fn, trace_options = fn.__wrapped__, own | trace_options
    fn = types.MethodType(fn, *bound) if bound else fn
    settings = trace(fn, **trace_options)._settings

    def report(*args: Any, **kwargs: Any) -> Report:
        arguments = Arguments(args, kwargs)
        try:
            with setting(
                running, Run(examples=(family := Family(arguments.shapes)).findings.examples)
            ):
                captured = family.trace(fn, arguments, settings)
        except (Refused, OnlyPlainly) as refused:
            raise refused.error from None
        stages: list[Stage] = []
        lineage = Lineage()

        def observe(program: str, name: str, graph: Graph, seconds: float) -> None:
            lineage.number(graph)
            if name == "differentiate":  # an earlier attempt has not fitted the budget
                del stages[1:]
            # A program's first stage follows the last of the program that it was made from.
            earlier = (s for s in reversed(stages) if s.program in (program, "joint", "main"))
            stages.append(Stage(name, program, graph, seconds, next(earlier, None)))

        graphs, saved = {"main": captured.graph}, []
        if wrt is not None:
            observe("main", "traced", captured.graph, 0.0)
            needed = _needed(captured, arguments, wrt if isinstance(wrt, Sequence) else [wrt])
            joint, split = derive(captured.graph, needed, captured.options, observe)
            graphs = {"forward": split.forward, "backward": unmasked(joint, split.backward)}
            crossing = [*split.forward.inputs, *split.forward.outputs]
            sizes = captured.sizes_for(arguments.shapes) or {}
            saved = [
                _saved_value(entry, crossing[position], split.backward, position, sizes)
                for position, entry in split.saved.items()
            ]
        kernel = CudaKernel if captured.options.backend == CUDA else Kernel
        kernels, hosted, writes = [], [], captured.writes if wrt is None else ()
        programs = []
        for role, graph in graphs.items():
            arrays, program, *_ = optimise(graph, captured.options, role, observe, writes=writes)
            programs.append(arrays)
            if program:
                kernels += [kernel(name, n) for n, name in kernel_names(program, role).items()]
                calls = (node for node in program.walk() if node.op is loops.host)
                hosted += [f"{node.attrs['name']} ({node.location})" for node in calls]
        decided = decisions(captured, programs)
        places = [x.location for x in captured.graph.walk()] + [x.location for x in decided]
        sources = {file: linecache.getlines(file) for file in {x.file for x in places if x}}
        return Report(stages, kernels, saved, hosted, decided, lineage, sources)

    return report


def _needed(captured: Capture, arguments: Arguments, wrt: Sequence[int]) -> list[bool]:
    """Which of the graph's inputs get a gradient."""
    args = arguments.tree[0]
    if not all(number in range(-len(args), len(args)) for number in wrt):
        raise TypeError(f"wrt={wrt} must be positions among the {len(args)} positional arguments")
    owners = [n for n, arg in enumerate(args) for _ in pytree.flatten(arg, looks_long)[0]]
    chosen = {
        position for position, owner in enumerate(owners) if owner in {n % len(args) for n in wrt}
    }
    values = captured.values_for(arguments) or {}
    flags = [position in chosen for position in arguments.positions]
    flags += [isinstance(values[source], Tensor) for source in captured.inputs] + [True] * len(
        captured.captured
    )
    needed = [
        flag and value.type.is_inexact
        for flag, value in zip(flags, captured.graph.inputs, strict=True)
    ]
    if not any(needed):
        raise NotDifferentiable(
            located(f"wrt={wrt} names no floats, and integers have no gradient.")
        )
    return needed


def _saved_value(
    saved: Saved, in_forward: Value, backward: Graph, position: int, sizes: Mapping[Variable, int]
) -> SavedValue:
    """An input has no line of its own, so it gets that of the first op that reads it."""
    value, parameter = saved.value, backward.inputs[position]
    node = value.node or next((n for n in backward.nodes if parameter in n.operands), None)
    known = [dims.substitute(size, sizes) for size in value.type.shape]
    shape, reason = tuple(map(dims.estimate, known)), saved.reason
    reason += " (values decide its size, so this is an estimate)" * bool(dims.symbols(*known))
    name = value.node.op.name if value.node else value.name
    source = str(node.location) if node and node.location else ""
    size = dims.estimate(value.type.with_shape(shape).nbytes)
    return SavedValue(name, shape, value.type.dtype, size, source, reason, in_forward)
