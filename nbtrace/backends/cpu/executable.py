"""A loop-level program as machine code, and the calls into it."""

import ctypes
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbtrace.backends.cpu import jit, pool, products
from nbtrace.backends.cpu.driver import Driver
from nbtrace.backends.cpu.parallelise import parallelise
from nbtrace.backends.cpu.vectorise import vectorise
from nbtrace.ir import Graph, Node, dims, loops
from nbtrace.passes.buffer_planning import ALIGNMENT, ARENA, SCRATCH, bytes_needed
from nbtrace.passes.pipeline import Pass, given


def scheduling_passes(machine: jit.Machine) -> list[Pass]:
    return [given(vectorise, machine=machine), given(parallelise, machine=machine)]


_HostFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))
_HOST_FAILED = -1


class Workspace:
    """The context of one call at a time: its arena and its threads' scratch, which only grow."""

    def __init__(self, threads: pool.Pool) -> None:
        self.pool = threads
        self.words = np.zeros(pool.CONTEXT_WORDS, np.int64)
        self.words[[pool.LAUNCH, pool.POOL]] = threads.launch, threads.address
        self.address = self.words.ctypes.data
        self.arena_bytes = self.scratch_bytes = -1
        self.hosts: Sequence[Callable[[Any], None]] = ()
        self.error: BaseException | None = None
        self._callback = _HostFunction(self._call_host)
        self.words[pool.HOST] = ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    def _call_host(self, number: int, pointers: Any) -> int:
        """ctypes takes the GIL for this, but would swallow an exception: so that is kept here."""
        try:
            self.hosts[number](pointers)
        except BaseException as error:
            self.error = error
            return _HOST_FAILED
        return 0

    def grow(self, arena_bytes: int, scratch_bytes: int) -> None:
        arena, scratch = max(arena_bytes, self.arena_bytes), max(scratch_bytes, self.scratch_bytes)
        self._memory = np.empty(arena + scratch * self.pool.threads + ALIGNMENT, np.uint8)
        start = -(-self._memory.ctypes.data // ALIGNMENT) * ALIGNMENT
        self.words[[pool.ARENA, pool.SCRATCH, pool.SCRATCH_STRIDE]] = start, start + arena, scratch
        self.arena_bytes, self.scratch_bytes = arena, scratch


class Executable:
    """`borrow` and `give_back` lend it a workspace for the time of a call."""

    def __init__(
        self,
        program: Graph,
        arguments: int,
        borrow: Callable[[], Workspace],
        give_back: Callable[[Workspace], None],
    ) -> None:
        machine = jit.host()
        driver = Driver(program, machine)
        (self._main,) = jit.load(driver.module, "main")
        self._symbols, self._checks, self._hosts = driver.symbols, driver.checks, driver.hosts
        self._tables = [np.ascontiguousarray(node.attrs["value"]) for node in driver.tables]
        self._results = [value.type for value in program.inputs[arguments:]]
        self._borrow, self._give_back = borrow, give_back
        packing = (
            products.scratch_bytes(n, machine) for n in program.walk() if n.op is loops.product
        )
        scratch = functools.reduce(dims.maximum, packing, bytes_needed(program, SCRATCH))
        self._bytes = bytes_needed(program, ARENA), dims.round_up(scratch, ALIGNMENT)

    def with_sizes(
        self, sizes: Mapping[dims.Variable, int]
    ) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        """A function of aligned, C-contiguous arrays of exactly the program's types."""
        results: list[Any] = [
            (tuple(dims.evaluate(size, sizes) for size in type.shape), type.dtype)
            for type in self._results
        ]
        arena, scratch = (dims.evaluate(size, sizes) for size in self._bytes)
        tail = (*self._tables, np.array([sizes[symbol] for symbol in self._symbols], np.int64))
        hosts = [_host_caller(node, sizes) for node in self._hosts]
        main, enter, empty = self._main, jit.entry(), np.empty
        borrow, give_back = self._borrow, self._give_back

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            outputs = [empty(shape, dtype) for shape, dtype in results]
            table = (*arrays, *outputs, *tail)
            workspace = borrow()
            if arena > workspace.arena_bytes or scratch > workspace.scratch_bytes:
                workspace.grow(arena, scratch)
            workspace.hosts = hosts
            code = enter(main, id(table), workspace.address)
            failure = self._failure(code, workspace) if code else None
            give_back(workspace)
            if failure:
                raise failure
            return outputs

        return run

    def _failure(self, code: int, workspace: Workspace) -> BaseException | None:
        if code == _HOST_FAILED:
            error, workspace.error = workspace.error, None
            return error
        check = self._checks[code - 1]
        message = check.attrs["message"].format(*workspace.words[pool.DETAILS :])
        return check.attrs["error"](f"{check.location}: {message}" if check.location else message)


def _host_caller(node: Node, sizes: Mapping[dims.Variable, int]) -> Callable[[Any], None]:
    types = [(v.type.dtype, [dims.evaluate(n, sizes) for n in v.type.shape]) for v in node.operands]

    def call(pointers: Any) -> None:
        arrays = []
        for address, (dtype, shape) in zip(pointers[: len(types)], types, strict=True):
            memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(
                address
            )
            arrays.append(np.ndarray(shape, dtype, memory))
        count = node.attrs["inputs"]
        for buffer, result in zip(
            arrays[count:], node.attrs["function"](*arrays[:count]), strict=True
        ):
            buffer[...] = result

    return call
