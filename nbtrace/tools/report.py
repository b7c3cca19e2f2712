"""`inspect`: the IR after each pass, and the kernels that come of it."""

import dataclasses
import functools
import os
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nbtrace.autodiff.partition import Saved, unmasked
from nbtrace.backends.cpu import jit
from nbtrace.backends.cpu.driver import step_module
from nbtrace.backends.cuda.adapter import to_ptx
from nbtrace.backends.cuda.printer import IMPORTS, print_kernel
from nbtrace.backends.timings import kernel_names
from nbtrace.core import pytree
from nbtrace.core.errors import NotDifferentiable, located
from nbtrace.core.primitive import CUDA
from nbtrace.frontend.arguments import Arguments
from nbtrace.frontend.capture import Capture, Refused
from nbtrace.frontend.entries import looks_long
from nbtrace.frontend.tensor import Tensor
from nbtrace.frontend.tracing import Traced, trace
from nbtrace.frontend.variants import Family
from nbtrace.ir import Graph, Node, dims, loops
from nbtrace.ir.dims import Variable
from nbtrace.ir.printer import format_graph, format_node
from nbtrace.ir.types import DType
from nbtrace.runtime.compiler import derive, optimise
from nbtrace.runtime.devices import gpu_machine
from nbtrace.tools.diffs import unified_diff
from nbtrace.tools.page import document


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
        return unified_diff(before.splitlines(), str(self).splitlines(), name, self.name)


class Kernel:
    """One kernel for the CPU: its loop IR as `source`, and the `llvm` and `asm` of that."""

    _FORMS = ("llvm", "asm")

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


class CudaKernel:
    """One kernel for a GPU: its numba Python as `source`, and the `ptx` of that for sm_80."""

    _FORMS = ("source", "ptx")

    def __init__(self, name: str, node: Node) -> None:
        self.name, self._node, self._source = name, node, print_kernel(node, gpu_machine())
        self.source = f"{IMPORTS}\n\n{self._source.text}"

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    @property
    def ptx(self) -> str:
        return to_ptx(self._source).text


@dataclasses.dataclass(frozen=True)
class SavedValue:
    """An array that lives from the forward to the backward. It is named after its input or op."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    bytes: int
    source: str
    reason: str

    def __str__(self) -> str:
        what = f"{self.name}: {self.dtype}{list(self.shape)}, {self.bytes} bytes"
        return f"{what}, {os.path.basename(self.source)}: {self.reason}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """`stages` runs from "traced" to the loop IR, and `report[name]` is the last of that name."""

    stages: list[Stage]
    kernels: list[Kernel | CudaKernel]
    saved: list[SavedValue]
    _through_host: Sequence[str] = ()

    @property
    def saved_bytes(self) -> int:
        return sum(value.bytes for value in self.saved)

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

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page that needs no network.

        Kernels are compiled for their listings until ten seconds are spent. The rest show only
        what needs no compiler.
        """
        Path(path).write_bytes(document.page(self).encode())

    def _repr_html_(self) -> str:
        return document.framed(document.page(self))


def inspect(
    fn: Callable[..., Any], *, wrt: int | Sequence[int] | None = None, **trace_options: Any
) -> Callable[..., Report]:
    """A function that takes `fn`'s arguments, and reports how `fn` compiles for them.

    `fn` may be traced or plain. The options are those of `trace`, and override a traced function's
    own. Nothing is run, and a traced function's variants and counters stay as they are.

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
            captured = Family(arguments.shapes).trace(fn, arguments, settings)
        except Refused as refused:
            raise refused.error from None
        stages: list[Stage] = []

        def observe(program: str, name: str, graph: Graph, seconds: float) -> None:
            # A program's first stage follows the last of the program that it was made from.
            earlier = (s for s in reversed(stages) if s.program in (program, "joint", "main"))
            stages.append(Stage(name, program, graph, seconds, next(earlier, None)))

        graphs, saved = {"main": captured.graph}, []
        if wrt is not None:
            observe("main", "traced", captured.graph, 0.0)
            needed = _needed(captured, arguments, wrt if isinstance(wrt, Sequence) else [wrt])
            joint, split = derive(captured.graph, needed, captured.options, observe)
            graphs = {"forward": split.forward, "backward": unmasked(joint, split.backward)}
            sizes = captured.sizes_for(arguments.shapes) or {}
            saved = [
                _saved_value(entry, split.backward, position, sizes)
                for position, entry in split.saved.items()
            ]
        kernel = CudaKernel if captured.options.backend == CUDA else Kernel
        kernels, hosted = [], []
        for role, graph in graphs.items():
            if program := optimise(graph, captured.options, role, observe).loops:
                kernels += [kernel(name, n) for n, name in kernel_names(program, role).items()]
                calls = (node for node in program.walk() if node.op is loops.host)
                hosted += [f"{node.attrs['name']} ({node.location})" for node in calls]
        return Report(stages, kernels, saved, hosted)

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
    slots = captured.replay.run(arguments.tree, arguments.leaves) or {}
    flags = [position in chosen for position in arguments.positions]
    flags += [isinstance(slots[slot], Tensor) for slot in captured.inputs] + [True] * len(
        captured.captured
    )
    needed = [
        flag and value.type.is_float
        for flag, value in zip(flags, captured.graph.inputs, strict=True)
    ]
    if not any(needed):
        raise NotDifferentiable(
            located(f"wrt={wrt} names no floats, and integers have no gradient.")
        )
    return needed


def _saved_value(
    saved: Saved, backward: Graph, position: int, sizes: Mapping[Variable, int]
) -> SavedValue:
    """An input has no line of its own, so it gets that of the first op that reads it."""
    value, parameter = saved.value, backward.inputs[position]
    node = value.node or next((n for n in backward.nodes if parameter in n.operands), None)
    shape = tuple(dims.evaluate(size, sizes) for size in value.type.shape)
    name = value.node.op.name if value.node else value.name
    source = str(node.location) if node and node.location else ""
    return SavedValue(
        name, shape, value.type.dtype, dims.evaluate(value.type.nbytes, sizes), source, saved.reason
    )
