"""A loop-level program as loaded kernels, and the calls into it, plain or as a CUDA graph."""

import functools
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbtrace.backends.cuda.accumulators import accumulators
from nbtrace.backends.cuda.barriers import barriers
from nbtrace.backends.cuda.device import Device
from nbtrace.backends.cuda.distribute import distribute
from nbtrace.backends.cuda.graphs import Graphs
from nbtrace.backends.cuda.interchange import interchange
from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.cuda.merge import merge
from nbtrace.backends.cuda.per_thread import per_thread
from nbtrace.backends.cuda.plan import STATUS, Arguments, HostCall, Kernel, Plan
from nbtrace.backends.cuda.pool import Memory
from nbtrace.backends.cuda.printer import print_kernel
from nbtrace.backends.cuda.products import products
from nbtrace.backends.cuda.storage import storage
from nbtrace.backends.cuda.vectors import vectors
from nbtrace.backends.failures import failure
from nbtrace.backends.timings import Recorder, Timing
from nbtrace.ir import Graph, dims, loops
from nbtrace.ir.types import Type
from nbtrace.passes.pipeline import Pass, given

# Inputs of up to this size, Python's numbers above all, go to the device in one copy.
SMALL_BYTES = 64

Input = Memory | np.ndarray


def scheduling_passes(machine: Machine) -> list[Pass]:
    with_machine = functools.partial(given, machine=machine)
    return [
        with_machine(products),
        with_machine(interchange),
        with_machine(vectors),
        with_machine(distribute),
        merge,
        with_machine(accumulators),
        with_machine(storage),
        barriers,
        per_thread,
    ]


def nbytes(type: Type) -> int:
    return dims.estimate(type.nbytes)


def send(device: Device, address: int, array: np.ndarray) -> None:
    if array.size:
        device.upload(address, np.asarray(array, array.dtype.newbyteorder("="), order="C"))


def uploaded(device: Device, array: np.ndarray) -> Memory:
    memory = device.allocate(array.nbytes)
    send(device, memory.address, array)
    return memory


def downloaded(device: Device, address: int, type: Type) -> np.ndarray:
    shape: Any = type.shape
    array = np.empty(shape, type.dtype)
    if array.size:
        device.download(array, address)
    return array


class Executable:
    """The program's first `count` buffers are its inputs.

    With `record`, a call waits for each step and tells that function how long it took.
    """

    def __init__(
        self,
        program: Graph,
        count: int,
        device: Device,
        as_graph: bool,
        record: Recorder | None = None,
    ) -> None:
        self.program, self.count, self.device, self.record = program, count, device, record
        self.as_graph = as_graph and not record
        self.checks = [node for node in program.walk() if node.op is loops.check]
        self._tables = [node for node in program.walk() if node.op is loops.table]
        self._kernels = {}
        with device:
            for node in (node for node in program.walk() if node.op is loops.kernel):
                source = print_kernel(node, device.machine)
                self._kernels[node] = Kernel(node, source, device.load(source), self.checks)
            self.tables = [uploaded(device, node.attrs["value"]) for node in self._tables]
        self.needs_status = any(kernel.needs_status for kernel in self._kernels.values())
        self.is_from_disk = all(kernel.loaded.is_from_disk for kernel in self._kernels.values())

    def with_sizes(self, sizes: Mapping[dims.Variable, int]) -> "Runner":
        return Runner(self, Plan(self.program, self._kernels, self._tables, sizes))


class Runner:
    """A function from inputs, on the device or the host, to new memory with each result.

    It returns once the work is queued, unless the program has checks or calls the host.
    """

    def __init__(self, executable: Executable, plan: Plan) -> None:
        self.executable, self.device, self._plan = executable, executable.device, plan
        self.inputs, self.results = plan.types[: executable.count], plan.types[executable.count :]
        small = [i for i, type in enumerate(self.inputs) if nbytes(type) <= SMALL_BYTES]
        self._small = {position: number * SMALL_BYTES for number, position in enumerate(small)}
        self._new_results = self.device.allocator([*map(nbytes, self.results)])
        self._new_arena = self.device.allocator([plan.arena_bytes])
        self._tables = [table.address for table in executable.tables]
        self._is_stepwise = not plan.is_fixed or bool(executable.record)
        self._idle: list[Arguments] = []
        self._is_warm = False
        self._graphs: Graphs | None = None
        self._graph_lock = threading.Lock()

    def __call__(self, inputs: Sequence[Any]) -> list[Memory]:
        with self.device:
            try:
                addresses = [x.address for x in inputs]
            except AttributeError:
                inputs = self._uploaded(inputs)
                addresses = [x.address for x in inputs]
            results = self._new_results()
            addresses += [x.address for x in results]
            # The graphs have one arena. A call that finds it in use does without them.
            if self._is_warm and self._graph_lock.acquire(blocking=False):
                try:
                    self._replay(addresses)
                finally:
                    self._graph_lock.release()
            elif self._is_stepwise:
                self._run_step_by_step(addresses + self._tables)
            else:
                self._launch(addresses + self._tables)
        return results

    def _uploaded(self, inputs: Sequence[Input]) -> list[Memory]:
        found = {i: x for i in self._small if isinstance(x := inputs[i], np.ndarray)}
        small: dict[int, Memory] = {}
        if found:
            packed = np.zeros(len(self._small) * SMALL_BYTES, np.uint8)
            for i, x in found.items():
                np.ndarray(x.shape, x.dtype.newbyteorder("="), packed, self._small[i])[...] = x
            whole = uploaded(self.device, packed)
            small = {i: Memory(whole.address + self._small[i], whole) for i in found}
        return [
            x if isinstance(x, Memory) else small.get(i) or uploaded(self.device, x)
            for i, x in enumerate(inputs)
        ]

    def _launch(self, addresses: Sequence[int]) -> None:
        try:
            arguments = self._idle.pop()
        except IndexError:
            arguments = self._plan.arguments()
        (arena,) = self._new_arena()
        arguments.bind(arena.address, addresses)
        self._run(arguments.stages, arena)
        self._idle.append(arguments)
        self._is_warm = self.executable.as_graph

    def _replay(self, addresses: Sequence[int]) -> None:
        if not (graphs := self._graphs):
            sizes, count = [*map(nbytes, self._plan.types)], len(self.inputs)
            graphs = self._graphs = Graphs(self.device, self._plan, sizes, count, self._tables)
        self._run(graphs.stages(addresses), graphs.arena)
        graphs.copy_out(addresses)

    def _run_step_by_step(self, addresses: Sequence[int]) -> None:
        (arena,) = self._new_arena()

        def fetch(address: int, type: Type) -> int:
            self._raise_if_failed(arena.address + self._plan.status_offset)
            return int(downloaded(self.device, address, type))

        stages = self._plan.stages(arena.address, addresses, fetch, self.device.allocate)
        record = self.executable.record
        self._run(self._timed(stages, arena, record) if record else stages, arena)

    def _timed(self, stages: Iterable[Any], arena: Memory, record: Recorder) -> Iterator[Any]:
        def when_idle() -> float:
            downloaded(self.device, arena.address + self._plan.status_offset, STATUS)
            return time.perf_counter()

        for stage in stages:
            (step,), start = stage if isinstance(stage, list) else [stage], when_idle()
            yield stage
            record([Timing(step.node, 1, when_idle() - start)])

    def _run(self, stages: Iterable[Any], arena: Memory) -> None:
        """A stage is a list of steps, a captured graph or a call to the host."""
        status = arena.address + self._plan.status_offset
        if self.executable.needs_status:
            self.device.clear(status, nbytes(STATUS))
        for stage in stages:
            if type(stage) is list:
                self.device.run(stage)
            elif type(stage) is HostCall:
                self._raise_if_failed(status)
                self._call_host(stage)
            else:
                stage()
        self._raise_if_failed(status)

    def _raise_if_failed(self, status: int) -> None:
        if checks := self.executable.checks:
            code, *details = downloaded(self.device, status, STATUS)
            if code:
                raise failure(checks[code - 1], details)

    def _call_host(self, call: HostCall) -> None:
        count, addresses = call.node.attrs["inputs"], call.words.tolist()
        pairs = zip(addresses[:count], call.types, strict=False)
        arrays = (downloaded(self.device, *pair) for pair in pairs)
        results = call.node.attrs["function"](call.sizes, *arrays)
        for address, result in zip(addresses[count:], results, strict=True):
            send(self.device, address, result)
