"""Keep a reduction's running value in registers for as long as its place stays the same.

A long float sum is taken in short runs, as NumPy's is. Each run is added to the total with its
rounding error kept aside (compensated summation), so accuracy does not fall with length.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbtrace.backends.cpu import arithmetic
from nbtrace.backends.cpu.assembler import Function, Register, Variable
from nbtrace.backends.cpu.frame import Buffer, Frame
from nbtrace.backends.nests import narrow_lanes, trips
from nbtrace.ir import bounds, dims, loops
from nbtrace.ir.graph import Node
from nbtrace.ir.sizes import bound_symbols

# The most terms in a plain run: as many as each of NumPy's own partial sums has.
RUN_LENGTH = 16

# A sum of no more doubles than this for each lane is a single run, as it is in a BLAS.
SHORT_SUM = 128

# The most places for which a vector loop keeps a vector of partial results each.
MOST_LANE_SUMS = 256


class Site(NamedTuple):
    """An `accumulate` node, and the loops around it, outermost first."""

    node: Node
    path: tuple[Node, ...]


def _sites(loop: Node) -> Iterator[Site]:
    """The accumulations in a loop whose places it does not move, though inner loops may."""
    inner = list(loop.attrs["body"].walk())
    changing = bound_symbols(loop).union(*(bound_symbols(n) for n in inner if n.op is loops.let))
    local = {node.result for node in inner if node.op is loops.alloc}

    def visit(path: tuple[Node, ...]) -> Iterator[Site]:
        for node in path[-1].attrs["body"].nodes:
            if node.op is loops.for_:
                yield from visit((*path, node))
            elif (
                node.op is loops.accumulate
                and node.operands[0] not in local
                and changing.isdisjoint(dims.symbols(*node.attrs["index"]))
            ):
                yield Site(node, path)

    return visit((loop,))


def invariant_sites(loop: Node) -> Iterator[Site]:
    """The accumulations in a loop that go to one place throughout it."""
    return (site for site in _sites(loop) if lane_axes(site.node, site.path[1:]) == [])


def lane_axes(site: Node, path: Sequence[Node]) -> list[Node] | None:
    """Those of the loops around an accumulation that move it, if they reach few enough places."""
    symbols = dims.symbols(*site.attrs["index"])
    axes = [loop for loop in path if dims.variable(loop.attrs["index"]) in symbols]
    places = dims.product(loop.attrs["extent"] for loop in axes)
    is_few = isinstance(places, int) and places <= MOST_LANE_SUMS
    return axes if not axes or (is_few and not any("part" in x.attrs for x in axes)) else None


def lane_sums(loop: Node, frame: Frame) -> dict[Node, "LaneSums"]:
    """For the accumulations of a vector loop in which all lanes meet, at places that move."""
    found = ((site.node, lane_axes(site.node, site.path[1:])) for site in _sites(loop))
    return {node: LaneSums(frame, node, axes, narrow_lanes(loop)) for node, axes in found if axes}


class LaneSums:
    """A vector for each place, so that lanes are combined once, after the vector loop."""

    def __init__(self, frame: Frame, site: Node, axes: Sequence[Node], lanes: int) -> None:
        self._site, self._axes = site, axes
        self._combine, self._dtype = site.attrs["combine"], site.operands[0].type.dtype
        self._type = arithmetic.register_type(self._dtype, lanes)
        self._shape = tuple(loop.attrs["extent"] for loop in axes)
        self._count = dims.estimate(dims.product(self._shape))
        self._memory = frame.function.allocate(self._type, self._count)
        identity = frame.function.constant(self._type, loops.identity(self._combine, self._dtype))
        with frame.function.loop(0, self._count) as position:
            self._place(position).store(identity)

    def _place(self, position: Register) -> Register:
        return self._memory.offset(str(self._type), position)

    def add(self, frame: Frame, value: Register) -> None:
        index = (loop.attrs["index"] for loop in self._axes)
        place = self._place(frame.scalar(dims.flat_index(index, self._shape)))
        value = arithmetic.reduce_lanes(self._combine, self._dtype, value, self._type.lanes)
        place.store(arithmetic.apply(self._combine, self._dtype, value, place.load(self._type)))

    def finish(self, frame: Frame, buffer: Buffer) -> None:
        flat = dims.symbol("position")
        with frame.function.loop(0, self._count) as position:
            frame.symbols[dims.variable(flat)] = position
            for loop, entry in zip(self._axes, dims.unravel(flat, self._shape), strict=True):
                frame.symbols[dims.variable(loop.attrs["index"])] = frame.scalar(entry)
            total = self._place(position).load(self._type)
            frame.accumulate(buffer, loops.address(self._site), self._combine, total)


class Accumulator:
    """
    Attributes:
        run_loop: The loop in which a run ends every `period` steps; None if one run will do.
    """

    def __init__(self, function: Function, site: Site, lanes: int) -> None:
        self.site = site
        self._combine, self._dtype = site.node.attrs["combine"], site.node.operands[0].type.dtype
        lanes = max(lanes, *map(narrow_lanes, site.path))
        type = arithmetic.register_type(self._dtype, lanes)
        self._identity = function.constant(type, loops.identity(self._combine, self._dtype))
        self._run = Variable(self._identity)
        self.run_loop, self.period = None, 1
        if self._combine == "add" and self._dtype.kind == "f":
            is_short = self._dtype.itemsize == 8 and _is_short(site.path)
            self.run_loop, self.period = (None, 1) if is_short else _where_runs_end(site.path)
        if self.run_loop:
            self._total, self._error = Variable(self._identity), Variable(self._identity)

    def add(self, value: Register) -> None:
        value = arithmetic.reduce_lanes(self._combine, self._dtype, value, self._run.type.lanes)
        self._run.set(arithmetic.apply(self._combine, self._dtype, value, self._run.get()))

    def end_run(self) -> None:
        run, before = self._run.get(), self._total.get()
        total = before + run
        added = total - before
        self._error.set(self._error.get() + ((before - (total - added)) + (run - added)))
        self._total.set(total)
        self._run.set(self._identity)

    def result(self) -> Register:
        if self.run_loop is None:
            return self._run.get()
        total, error = self._total.get(), self._error.get()
        return (abs(error) < np.inf).select(total + error, total)  # inf - inf made the error NaN


def _is_short(path: tuple[Node, ...]) -> bool:
    steps = (dims.ceil_divide(bounds.highest(trips(x)), x.attrs.get("lanes", 1)) for x in path)
    return isinstance(terms := dims.product(steps), int) and terms <= SHORT_SUM


def _where_runs_end(path: tuple[Node, ...]) -> tuple[Node | None, int]:
    terms = 1
    for loop in reversed(path):
        steps = dims.ceil_divide(trips(loop), loop.attrs.get("lanes", 1))
        if not isinstance(steps, int) or terms * steps > RUN_LENGTH:
            return loop, 1 << (RUN_LENGTH // terms).bit_length() - 1
        terms *= max(steps, 1)
    return None, 1
