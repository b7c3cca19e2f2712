"""A loop-level program as machine code, and the calls into it."""

import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from nbtrace.backends.cpu import callbacks, clock, jit, pool, products, results
from nbtrace.backends.cpu.alignment import alignment
from nbtrace.backends.cpu.collapse import collapse
from nbtrace.backends.cpu.driver import Driver
from nbtrace.backends.cpu.entry import HOST_FAILED, NOT_DENSE
from nbtrace.backends.cpu.epilogues import epilogues
from nbtrace.backends.cpu.fourier import fourier_tasks
from nbtrace.backends.cpu.jam import jam
from nbtrace.backends.cpu.panels import kept_panels
from nbtrace.backends.cpu.parallelise import parallelise
from nbtrace.backends.cpu.planes import planes
from nbtrace.backends.cpu.prefetching import prefetching
from nbtrace.backends.cpu.sharing import Sharing
from nbtrace.backends.cpu.tile import tile
from nbtrace.backends.cpu.vectorise import vectorise
from nbtrace.backends.cpu.workspace import MOST_IDLE_BYTES, Workspace
from nbtrace.backends.failures import failure
from nbtrace.backends.timings import Recorder, Timing
from nbtrace.core.specialised import CodeWriter, as_tuple
from nbtrace.ir import Graph, Node, bounds, dims, loops
from nbtrace.ir.types import Type, native
from nbtrace.passes.buffer_planning import ALIGNMENT, ARENA, SCRATCH, bytes_needed
from nbtrace.passes.pipeline import Pass, given


def scheduling_passes(machine: jit.Machine) -> list[Pass]:
    with_machine = functools.partial(given, machine=machine)
    return [
        with_machine(epilogues),
        planes,
        alignment,
        collapse,
        tile,
        with_machine(vectorise),
        with_machine(parallelise),
        jam,
        prefetching,
        with_machine(kept_panels),
        with_machine(fourier_tasks),
    ]


class Executable:
    """Of a call's `count` arrays it reads those at the positions `used`. It gives arrays of the
    types `results`, which are complex where the program sees pairs. Those that are `in_place` are
    the arrays at the given positions, which must be dense.

    `borrow` and `give_back` lend it a workspace for the time of a call, and `trim` frees the large
    ones that are idle. With `record` it is compiled with a clock, and tells that of each call.
    """

    def __init__(
        self,
        program: Graph,
        count: int,
        used: Sequence[int],
        results: Sequence[Type],
        borrow: Callable[[], Workspace],
        give_back: Callable[[Workspace], None],
        trim: Callable[[], None],
        record: Recorder | None = None,
        in_place: Mapping[int, int] | None = None,
    ) -> None:
        machine = jit.host()
        driver = Driver(program, len(used), machine, is_timed=record is not None)
        self._code, self._trim, self._has_been_large = jit.load(driver.module), trim, False
        library, self.is_from_disk = self._code.library, self._code.is_from_disk
        self._main, self._run = library["main"], library["run"]
        self._count, self._used, self._record, self._timed = count, used, record, driver.timed
        self._symbols, self._checks = driver.symbols, driver.checks
        self._hosts = [*map(_host_caller, driver.hosts)]
        self._tables = [np.ascontiguousarray(node.attrs["value"]) for node in driver.tables]
        self._results, self.in_place = results, in_place or {}
        self._borrow, self._give_back, self._slots = borrow, give_back, driver.heap_slots
        self._has_tasks = _has_tasks(program)
        self._shares_in_loop = any(
            _has_tasks(x.attrs["body"]) for x in program.nodes if x.op is loops.for_
        )
        packing = (
            products.scratch_bytes(n, machine) for n in program.walk() if n.op is loops.product
        )
        scratch = functools.reduce(
            dims.maximum, map(bounds.highest, packing), bytes_needed(program, SCRATCH)
        )
        self._bytes = bytes_needed(program, ARENA), dims.round_up(scratch, ALIGNMENT)

    def may_raise(self, error: type[Exception]) -> bool:
        return any(check.attrs["error"] is error for check in self._checks)

    def with_sizes(self, sizes: Mapping[dims.Variable, int]) -> Callable[..., Sequence[np.ndarray]]:
        """A function from ndarrays of the program's types, in any layout, to new ones."""
        names = [f"array{position}" for position in range(self._count)]
        source = CodeWriter(*names)
        constant, call = source.constant, source.call
        outputs = []
        for number, type in enumerate(self._results):
            if number in self.in_place:
                outputs.append(names[self.in_place[number]])
                continue
            shape = tuple(dims.evaluate(size, sizes) for size in type.shape)
            outputs.append(source.variable(call(results.allocator(shape, type.dtype))))
        tail = [*map(constant, self._constants(sizes))]
        if self._record:
            shape = len(self._timed), clock.ENTRY_WORDS
            tail.append(source.variable(call(np.zeros, constant(shape), constant(np.int64))))
        needed = [dims.evaluate(size, sizes) for size in self._bytes]
        arena, scratch = map(constant, needed)
        may_be_large = self._slots or sum(needed) > MOST_IDLE_BYTES
        source.add(
            f"table = {as_tuple([*(names[position] for position in self._used), *outputs, *tail])}",
            f"workspace = {call(self._borrow)}",
            f"if {arena} > workspace.arena_bytes or {scratch} > workspace.scratch_bytes:",
            f"    workspace.grow({arena}, {scratch})",
        )
        if self._slots:
            source.add(
                f"if {self._slots} > len(workspace.slots): workspace.add_slots({self._slots})"
            )
        if self._hosts:
            source.add(f"workspace.hosts = {constant(self._hosts)}")
        run = call(jit.entry(), constant(self._main), "id(table)", "workspace.address")
        if self._has_tasks:
            run = call(
                Sharing(self._shares_in_loop).run, constant(self._main), "id(table)", "workspace"
            )
        source.add(
            f"if code := {run}:",
            f"    {call(self._recover, 'code', 'table', 'workspace')}",
            call(self._give_back_large if may_be_large else self._give_back, "workspace"),
            *[call(self._read_clock, tail[-1])] * bool(self._record),
            f"return {as_tuple(outputs)}",
        )
        return source.function()

    def _give_back_large(self, workspace: Workspace) -> None:
        if not self._has_been_large and workspace.is_large:
            self._has_been_large = True
            workspace.trim()
            weakref.finalize(self, self._trim).atexit = False
        self._give_back(workspace)

    def _constants(self, sizes: Mapping[dims.Variable, int]) -> list[np.ndarray]:
        return [*self._tables, np.array([sizes[symbol] for symbol in self._symbols], np.int64)]

    def _read_clock(self, entries: np.ndarray) -> None:
        assert self._record
        rate, pairs = clock.ticks_per_second(), zip(self._timed, entries.tolist(), strict=True)
        self._record(Timing(step, runs, ticks / rate) for step, (runs, ticks) in pairs)

    def natively(
        self, sizes: Mapping[dims.Variable, int], workspace: Workspace
    ) -> tuple[int, Sequence[int], list[np.ndarray]]:
        """For a caller in native code, which has the workspace to itself: make that ready.

        Returns the address of `run`, which arguments begin its table, and the arrays that end it.
        """
        arena, scratch = (dims.evaluate(size, sizes) for size in self._bytes)
        workspace.grow(arena, scratch)
        workspace.add_slots(self._slots)
        workspace.hosts, workspace.words[pool.ALONE] = self._hosts, 0
        return self._run, self._used, self._constants(sizes)

    def _recover(self, code: int, table: tuple[np.ndarray, ...], workspace: Workspace) -> None:
        """Run again on copies of the arguments that cannot be read as they lie, or else raise."""
        if code == NOT_DENSE:
            table = tuple(np.require(native(x), requirements=["C", "A"]) for x in table)
            code = jit.entry()(self._main, id(table), workspace.address)
        if code:
            try:
                self.fail(code, workspace)
            finally:
                self._give_back_large(workspace)

    def fail(self, code: int, workspace: Workspace) -> NoReturn:
        if self._slots:  # it may have stopped while its scratch was on the heap
            workspace.grow(0, 0)
        if code == HOST_FAILED:
            callbacks.raise_kept(workspace.words)
        raise failure(self._checks[code - 1], workspace.words[pool.DETAILS :])


def _has_tasks(program: Graph) -> bool:
    return any(node.attrs.get("tasks", 1) != 1 for node in program.walk())


def _host_caller(node: Node) -> Callable[[Any], None]:
    """Its words are the addresses of its buffers, and then the values of its sizes."""
    count, inputs = len(node.operands), node.attrs["inputs"]
    symbols = [*map(dims.variable, node.attrs["sizes"])]

    def call(pointers: Any) -> None:
        words = [word or 0 for word in pointers[: count + len(symbols)]]
        sizes, arrays = dict(zip(symbols, words[count:], strict=True)), []
        for address, buffer in zip(words, node.operands, strict=False):
            dtype, shape, _ = buffer.type
            own: Any = [dims.evaluate(size, sizes) for size in shape] if sizes else shape
            memory: Any = (ctypes.c_char * (math.prod(own) * dtype.itemsize)).from_address(address)
            arrays.append(np.ndarray(own, dtype, memory if address else None))
        results = node.attrs["function"](sizes, *arrays[:inputs])
        for array, result in zip(arrays[inputs:], results, strict=True):
            array[...] = result

    return call
