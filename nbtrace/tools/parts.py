"""What a report is made of: stages, kernels and saved values."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence

from nbtrace.backends.cpu import jit
from nbtrace.backends.cpu.driver import step_module
from nbtrace.backends.cuda.adapter import to_ptx
from nbtrace.backends.cuda.printer import IMPORTS, print_kernel
from nbtrace.ir import Graph, Node, Value
from nbtrace.ir.printer import format_graph, format_node
from nbtrace.ir.types import DType
from nbtrace.runtime.devices import gpu_machine
from nbtrace.tools.decisions import Decision
from nbtrace.tools.diffs import unified_diff
from nbtrace.tools.lineage import Lineage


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
    _value: Value | None = dataclasses.field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        what = f"{self.name}: {self.dtype}{list(self.shape)}, {self.bytes} bytes"
        return f"{what}, {os.path.basename(self.source)}: {self.reason}"


@dataclasses.dataclass(frozen=True, repr=False)
class Parts:
    """`_sources` has the lines of the user's files, as they were when the function was traced."""

    stages: list[Stage]
    kernels: list[Kernel | CudaKernel]
    saved: list[SavedValue]
    _through_host: Sequence[str]
    _decisions: Sequence[Decision]
    _lineage: Lineage
    _sources: Mapping[str, list[str]]

    @property
    def saved_bytes(self) -> int:
        return sum(value.bytes for value in self.saved)
