"""Choose, by a cost model, the loops that are spread across the threads of a block.

    for i < 4096 {                     for i < 4096 {                        (a block for each)
      for j < 768 { ... }      →         for j < 768 across=threads { ... }
      %0 = sqrt ...                      %0 = sqrt ...                       (all threads alike)
      for j < 768 { ... }                for j < 768 across=threads { ... }

Neighbouring threads should touch neighbouring addresses, few should be idle, and combining their
values costs shuffles. Loops that lie directly within each other can be spread as one.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from nbtrace.backends.cuda.code import (
    THREADS,
    Code,
    extents,
    inside,
    is_spread,
    reductions,
    variable,
)
from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.nests import ACCESSES, with_body, with_symbols, within
from nbtrace.ir import Node, dims, loops

# In the units of `loops.COSTS`: one line of memory, and one value combined across a warp.
ACCESS_COST, SHUFFLES_COST = 2, 10

# The lines that a warp's access is taken to touch at most, and where its stride is unknown.
MOST_LINES, UNKNOWN_LINES = 16, 4

# A thread keeps so many running values from one row to the next, and combines them only at the end.
MOST_RUNNING_VALUES = 16

# Up to this many elements of a row for each thread hide latency, and spare shuffles and barriers.
WANTED_STEPS = 4

_FREE = (loops.constant, loops.alloc, loops.let, loops.size)


class Rows(NamedTuple):
    """A kernel as loops whose iterations may go to any block, and the nodes inside them."""

    axes: list[Node]
    nodes: Sequence[Node]
    threads: int


def work(nodes: Iterable[Node], along: Node | None = None) -> float:
    """The cost of running nodes in a warp whose threads differ in the index of the loop `along`."""
    total = 0.0
    for node in nodes:
        if node.regions:
            inner = max(work(region.nodes, along) for region in node.regions)
            total += dims.estimate(node.attrs.get("extent", 1)) * inner
        elif node.op in ACCESSES:
            stride = dims.stride(loops.address(node), variable(along)) if along else 0
            lines = UNKNOWN_LINES if stride is None else min(dims.estimate(stride), MOST_LINES)
            total += ACCESS_COST * max(lines, 1)
        elif node.op not in _FREE:
            total += loops.COSTS.get(node.op.name, 1)
    return total


def perfect_nest(nodes: Sequence[Node]) -> list[Node]:
    nest = []
    while len(nodes) == 1 and nodes[0].op is loops.for_:
        nest.append(nodes[0])
        nodes = inside(nodes[0])
    return nest


def _runs(nodes: Sequence[Node]) -> tuple[list[list[Node]], Sequence[Node]]:
    """The outer loops, in runs that each reduction moves with wholly or not at all, and the rest.

    A recurrence's own loop goes innermost, since the others do not depend on it.
    """
    nest = perfect_nest(nodes)
    nodes = inside(nest[-1]) if nest else nodes
    for loop in reversed(nest):
        if loop.attrs["kind"] == loops.SEQUENTIAL:
            nodes = [with_body(loop, nodes)]
    moving = [dims.symbols(*site.node.attrs["index"]) for site in reductions(nodes)]
    free = [loop for loop in nest if loop.attrs["kind"] != loops.SEQUENTIAL]
    runs = itertools.groupby(free, lambda loop: [variable(loop) in own for own in moving])
    return [list(run) for _, run in runs], nodes


def _nested(runs: Sequence[Sequence[Node]], nodes: Sequence[Node]) -> Sequence[Node]:
    for loop in reversed([*itertools.chain(*runs)]):
        nodes = [with_body(loop, nodes)]
    return nodes


def _flattened(run: Sequence[Node], nodes: Sequence[Node], **attrs: Any) -> Node:
    """One loop for a run. Where arrays are contiguous, its divisions cancel in their addresses."""
    if len(run) == 1:
        return with_body(run[0], nodes, **attrs)
    index, kinds = dims.symbol("p"), {loop.attrs["kind"] for loop in run}
    symbols = dict(zip(map(variable, run), dims.unravel(index, extents(run)), strict=True))
    kind = loops.REDUCTION if loops.REDUCTION in kinds else loops.PARALLEL
    attrs |= {"index": index, "extent": dims.product(extents(run)), "kind": kind}
    return with_body(run[0], with_symbols(nodes, symbols), **attrs)


def _count(*runs: Sequence[Node]) -> int:
    return math.prod(map(dims.estimate, extents(itertools.chain(*runs))))


def _combined_values(run: Sequence[Node], nodes: Sequence[Node]) -> Iterator[int]:
    """For each reduction across a run, how many values each thread has for it."""
    own = {result for node in within(nodes) for result in node.results}
    for site in reductions(nodes):
        moves = variable(run[0]) in dims.symbols(*site.node.attrs["index"])
        if not moves and site.buffer not in own:
            yield _count(site.coordinates)


def within_block(nodes: Sequence[Node], threads: int) -> tuple[float, list[Node]]:
    """The time that so many threads take over some nodes, and the nodes with their loops spread."""
    total, result = 0.0, []
    for node in nodes:
        options = [(work([node]), node)]
        if node.op is loops.for_:
            time, body = within_block(inside(node), threads)
            options = [(time * _count([node]), with_body(node, body))]
            if (found := _runs([node]))[0]:
                (run, *others), innermost = found
                rest = _nested(others, innermost)
                time = -(-_count(run) // threads) * work(rest, run[-1])
                time += SHUFFLES_COST * sum(_combined_values(run, rest))
                options.append((time, _flattened(run, rest, across=THREADS)))
        time, node = min(options, key=lambda option: option[0])
        total += time
        result.append(node)
    return total, result


def widest(nodes: Iterable[Node]) -> int:
    """The most iterations of a loop that is spread across threads, or 0."""
    return max((_count([node]) for node in within(nodes) if is_spread(node)), default=0)


def as_rows(nodes: Sequence[Node], machine: Machine) -> Rows:
    """The quickest way to run a large kernel: a block for each row, or a thread for each."""
    runs, innermost = _runs(nodes)
    warp, wanted = machine.warp, machine.wanted_threads

    def duration(warp_time: float, threads: int) -> float:
        """A quarter of the threads that a GPU holds already keep its units busy."""
        return warp_time / max(min(threads, wanted // 4), 1)

    time, body = within_block(innermost, warp if runs else machine.most_threads)
    rows, width = _count(*runs), widest(body)
    threads = machine.threads_for(
        max(width // WANTED_STEPS, min(width, wanted // 4 // (rows or 1)))
    )
    times = [duration(rows * time, rows * threads)] if width or not runs else [math.inf]
    for position, run in enumerate(runs):
        rest, outer = _nested(runs[position + 1 :], innermost), _count(*runs[:position])
        combined = sum(n for n in _combined_values(run, rest) if n > MOST_RUNNING_VALUES)
        warps = outer * -(-_count(run) // warp)
        times.append(
            duration(warps * (work(rest, run[-1]) + SHUFFLES_COST * combined), warps * warp)
        )

    position = min(reversed(range(len(times))), key=times.__getitem__) - 1
    if position < 0:
        return _rows(runs, body, threads)
    whole = _flattened(runs[position], _nested(runs[position + 1 :], innermost))
    threads = machine.threads_for(_count([whole]))
    return _rows([*runs[:position], [tiles := _in_tiles(whole, threads)]], inside(tiles), threads)


def _rows(runs: Sequence[Sequence[Node]], nodes: Sequence[Node], threads: int) -> Rows:
    axes: list[Node] = []
    for run in runs:
        axes.append(_flattened(run, nodes))
        nodes = inside(axes[-1])
    return Rows(axes, nodes, threads)


def _in_tiles(loop: Node, threads: int) -> Node:
    """A loop over tiles, around a loop that gives each thread one iteration."""
    code, extent, kind = Code(loop.location), loop.attrs["extent"], loop.attrs["kind"]
    with (
        code.loop(dims.ceil_divide(extent, threads), kind, dims.symbol("tile")) as tile,
        code.loop(threads, kind, across=THREADS) as within_tile,
    ):
        position = tile * threads + within_tile
        with code.when(0 if extent % threads == 0 else extent - 1 - position):
            code.nodes += with_symbols(inside(loop), {variable(loop): position})
    return code.nodes[0]
