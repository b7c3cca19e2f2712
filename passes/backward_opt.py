"""Make the forward and the backward program of a compiled call, keeping the least data between.

    joint(%x, %dy) {                   forward(%x) {            backward(%1, %dy) {
      %0 = maximum %x, 0                 %0 = maximum %x, 0       %2 = where %1 ...
      %1 = order %x, 0         →         %1 = order %x, 0         %3 = multiply %dy, %2
      %2 = where %1 ...                  return %0, %1            return %3
      %3 = multiply %dy, %2            }                        }

The joint graph is simplified and then split by minimum cut. Here one byte an element is saved, and
neither `%x` nor `%0`. Under a budget, more is recomputed step by step until the rest fits.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from nbtrace.autodiff import partition
from nbtrace.autodiff.joint import Joint, differentiate
from nbtrace.autodiff.partition import PRODUCT, REDUCTION, REGION, Split
from nbtrace.control.checkpoint import in_segments
from nbtrace.control.scan import scan
from nbtrace.core.errors import OverBudget, located
from nbtrace.ir import Graph


def backward_opt(
    graph: Graph, needed: Sequence[bool], optimise: Callable[[Graph], Graph], budget: int | None
) -> tuple[Joint, Split]:
    """`optimise` runs the graph passes on a joint graph. With a budget, sizes must be static."""
    least = math.inf
    for joint, split in _candidates(graph, needed, optimise):
        # What depends on values may outgrow any budget.
        saved = split.saved_bytes if isinstance(split.saved_bytes, int) else math.inf
        if budget is None or saved <= budget:
            return joint, split
        least = min(least, saved)
    amount = f"is {least} bytes" if least < math.inf else "has a size that depends on values"
    raise OverBudget(
        located(
            f"the backward pass of {graph.name} cannot be had from memory_budget={budget} bytes.\n"
            f"The least that it can keep {amount}."
        )
    )


def _candidates(
    graph: Graph, needed: Sequence[bool], optimise: Callable[[Graph], Graph]
) -> Iterator[tuple[Joint, Split]]:
    """From the fastest to the smallest."""

    def joint_of(graph: Graph) -> Joint:
        joint = differentiate(graph, needed)
        return joint._replace(graph=optimise(joint.graph).replace(inputs=joint.graph.inputs))

    joint = joint_of(graph)
    yield joint, partition.split(joint)
    yield joint, partition.split(joint, lifted=[REDUCTION], penalty=0)
    yield joint, partition.split(joint, lifted=[REDUCTION, PRODUCT], penalty=0)
    # The backward of a segment holds that segment's steps, so about the square root of a loop's
    # length keeps the peak lowest. Longer segments save less in between, at a higher peak.
    lengths = (node.attrs["length"] for node in graph.nodes if node.op is scan)
    longest = max((length for length in lengths if isinstance(length, int)), default=0)
    steps = math.isqrt(longest)
    while 0 < steps < 2 * longest:
        joint = joint_of(in_segments(graph, steps))
        yield joint, partition.split(joint, lifted=[REDUCTION, PRODUCT], penalty=0)
        steps *= 2
    yield joint, partition.split(joint, lifted=[REDUCTION, PRODUCT, REGION], penalty=0)
