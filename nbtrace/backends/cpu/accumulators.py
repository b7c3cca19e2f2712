"""Keep a reduction's running value in registers for as long as its place stays the same.

A long float sum is taken in short runs, as NumPy's is. Each run is added to the total with its
rounding error kept aside (compensated summation), so accuracy does not fall with length.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbtrace.backends.cpu import arithmetic
from nbtrace.backends.cpu.assembler import Function, Register, Variable
from nbtrace.ir import dims, loops
from nbtrace.ir.graph import Node
from nbtrace.ir.rewriting import bound_symbols

# The most terms in a plain run: as many as each of NumPy's own partial sums has.
RUN_LENGTH = 16


class Site(NamedTuple):
    """An `accumulate` node, and the loops around it, outermost first."""

    node: Node
    path: tuple[Node, ...]


def invariant_sites(loop: Node) -> Iterator[Site]:
    """The accumulations in a loop that go to one place throughout it."""
    inner = list(loop.attrs["body"].walk())
    changing = bound_symbols(loop).union(*map(bound_symbols, inner))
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


class Accumulator:
    """
    Attributes:
        run_loop: The loop in which a run ends every `period` steps; None if one run will do.
    """

    def __init__(self, function: Function, site: Site, lanes: int) -> None:
        self.site = site
        self._combine, self._dtype = site.node.attrs["combine"], site.node.operands[0].type.dtype
        lanes = max(lanes, *(loop.attrs.get("lanes", 1) for loop in site.path))
        type = arithmetic.register_type(self._dtype, lanes)
        self._identity = function.constant(type, loops.identity(self._combine, self._dtype))
        self._run = Variable(self._identity)
        self.run_loop, self.period = None, 1
        if self._combine == "add" and self._dtype.kind == "f":
            self.run_loop, self.period = _where_runs_end(site.path)
        if self.run_loop:
            self._total, self._error = Variable(self._identity), Variable(self._identity)

    def add(self, value: Register) -> None:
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


def _where_runs_end(path: tuple[Node, ...]) -> tuple[Node | None, int]:
    terms = 1
    for loop in reversed(path):
        extent = loop.attrs["part"][1] if "part" in loop.attrs else loop.attrs["extent"]
        steps = dims.ceil_divide(extent, loop.attrs.get("lanes", 1))
        if not isinstance(steps, int) or terms * steps > RUN_LENGTH:
            return loop, 1 << (RUN_LENGTH // terms).bit_length() - 1
        terms *= max(steps, 1)
    return None, 1
