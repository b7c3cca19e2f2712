"""Cut large kernels into tasks for the threads.

    kernel %x, %sum {                  kernel %x, %partials tasks=64 task=t {
      for i < n reduction {     →        for i < n reduction part=(t*c,c) { ...
                                       kernel %partials, %sum { ...

The cuts depend on sizes alone, never on the number of threads. So results are identical on any
number of them.
"""

import functools

from nbtrace.backends.cpu.collapse import collapse, collapsed
from nbtrace.backends.cpu.costs import work
from nbtrace.backends.cpu.jam import rows_at_once
from nbtrace.backends.cpu.jit import Machine
from nbtrace.backends.cpu.partials import shared_places, with_copies
from nbtrace.backends.cpu.vectorise import best_schedule, vectorise
from nbtrace.backends.nests import map_steps, own_indices, with_body
from nbtrace.ir import Graph, Node, bounds, dims, loops
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.repeats import once_each

# In the units of `loops.COSTS`: about a microsecond, which is a few times what a worker needs to
# hear of a job.
LEAST_TASK_WORK = 4_000

# Enough for threads of unequal speed to finish together, and few enough to combine quickly.
MOST_TASKS = 64

# A task does this much work for each element of the copies that it needs. For the sake of having
# a few tasks at all, it may do less.
WORK_PER_COPIED_ELEMENT = 256
FEW_TASKS, LEAST_WORK_PER_COPIED_ELEMENT = 8, 16


def parallelise(graph: Graph, machine: Machine) -> Graph:
    return map_steps(graph, {loops.kernel: once_each(lambda kernel: _split(kernel, machine))})


def _split(kernel: Node, machine: Machine) -> list[Node]:
    body = kernel.attrs["body"]
    loop = body.nodes[0] if len(body.nodes) == 1 else None
    if loop is None or loop.op is not loops.for_ or loop.attrs["kind"] == loops.SEQUENTIAL:
        return [kernel]
    shared = shared_places(kernel, functools.partial(_never_meet, own_indices(loop)))
    most = _task_count(work(loop), dims.total(buffer.type.size for buffer in shared))
    is_brief = dims.is_nonnegative(2 * LEAST_TASK_WORK - 1 - bounds.highest(work(loop)))
    if is_brief or (isinstance(most, int) and most < 2):
        return [kernel]
    extent, lanes = loop.attrs["extent"], loop.attrs.get("lanes") or rows_at_once(loop)
    length = dims.maximum(dims.ceil_divide(extent, dims.maximum(most, 1) * lanes), 1) * lanes
    task, tasks = dims.symbol("task"), dims.ceil_divide(extent, length)
    part = with_body(loop, loop.attrs["body"].nodes, part=(task * length, length))
    before, start, kernel, after = with_copies(
        with_body(kernel, [part], task=task, tasks=tasks), shared
    )
    start = [best_schedule(collapsed(node), machine)[0] for node in start]
    combining = vectorise(collapse(Graph("", (), after, ())), machine)
    if isinstance(tasks, int):  # else the cuts of cuts would be too large a formula
        combining = parallelise(combining, machine)
    return [*before, with_body(kernel, [*start, *kernel.attrs["body"].nodes]), *combining.nodes]


def _never_meet(own: set[Dim], indices: list[Shape]) -> bool:
    """Whether, along some axis, they are all a task's `own` index plus the same number."""

    def offsets(index: Shape) -> set[tuple[int, Dim]]:
        pairs = ((axis, entry - x) for axis, entry in enumerate(index) for x in own)
        return {(axis, offset) for axis, offset in pairs if isinstance(offset, int)}

    return bool(set.intersection(*map(offsets, indices)))


def _task_count(total: Dim, copied: Dim) -> Dim:
    def affordable(per_element: int, most: int) -> Dim:
        return dims.minimum(total // (LEAST_TASK_WORK + per_element * copied), most)

    count = affordable(WORK_PER_COPIED_ELEMENT, MOST_TASKS)
    if copied != 0:
        count = dims.maximum(count, affordable(LEAST_WORK_PER_COPIED_ELEMENT, FEW_TASKS))
    return count // 2 * 2  # an odd one would leave one of two threads idle
