"""What a back end tells a profile of one call."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from nbtrace.ir import Graph, Node, loops


class Timing(NamedTuple):
    step: Node
    runs: int
    seconds: float


Recorder = Callable[[Iterable[Timing]], None]


def kernel_names(program: Graph, role: str) -> dict[Node, str]:
    """The names that a report and a profile share."""
    kernels = (node for node in program.walk() if node.op is loops.kernel)
    prefix = "" if role == "main" else f"{role}_"
    return {node: f"{prefix}{node.attrs['body'].name}_{i}" for i, node in enumerate(kernels)}


def step_name(step: Node, kernels: Mapping[Node, str]) -> str:
    if step.op is loops.for_:
        inner = [kernels[node] for node in step.attrs["body"].walk() if node in kernels]
        return f"loop over {', '.join(inner[:1])}{', ...' * (len(inner) > 1)}"
    return kernels.get(step) or step.attrs.get("name", step.op.name)
