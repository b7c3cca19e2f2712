"""A loop-level program as loaded kernels, and the calls into it, plain or as a CUDA graph."""

import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbtrace.backends.cuda.accumulators import accumulators
from nbtrace.backends.cuda.barriers import barriers
from nbtrace.backends.cuda.device import Device, Memory
from nbtrace.backends.cuda.distribute import distribute
from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.cuda.merge import merge
from nbtrace.backends.cuda.per_thread import per_thread
from nbtrace.backends.cuda.plan import STATUS, Arguments, HostCall, Kernel, Plan
from nbtrace.backends.cuda.printer import print_kernel
from nbtrace.backends.cuda.products import products
from nbtrace.backends.cuda.storage import storage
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
        self.small = {position: number * SMALL_BYTES for number, position in enumerate(small)}
        self._idle: list[Arguments] = []
        self._is_warm = False
        self._graph: _Graph | None = None
        self._graph_lock = threading.Lock()

    def __call__(self, inputs: Sequence[Input]) -> list[Memory]:
        with self.device:
            # A graph has one set of buffers. A call that finds them in use does without.
            if self._is_warm and self._graph_lock.acquire(blocking=False):
                try:
                    self._graph = self._graph or _Graph(self, self._plan.arguments())
                    return self._graph.replay(self, inputs)
                finally:
                    self._graph_lock.release()
            results = self._launch(inputs)
        self._is_warm = self.executable.as_graph and self._plan.is_fixed
        return results

    def _launch(self, inputs: Sequence[Input]) -> list[Memory]:
        packed = self.packed(inputs)
        small = None if packed is None else uploaded(self.device, packed)
        memories = [
            x
            if isinstance(x, Memory)
            else Memory(small.address + self.small[i], small)
            if small and i in self.small
            else uploaded(self.device, x)
            for i, x in enumerate(inputs)
        ]
        results = self.allocate(self.results)
        if not self._plan.is_fixed or self.executable.record:
            self._run_step_by_step([*memories, *results])
            return results
        try:
            arguments = self._idle.pop()
        except IndexError:
            arguments = self._plan.arguments()
        arena = self.bind(arguments, [*memories, *results])
        self.run(arguments.stages, arena)
        self._idle.append(arguments)
        return results

    def _run_step_by_step(self, buffers: Sequence[Memory]) -> None:
        arena = self._arena()

        def fetch(address: int, type: Type) -> int:
            self._raise_if_failed(arena.address + self._plan.status_offset)
            return int(downloaded(self.device, address, type))

        stages = self._plan.stages(
            arena.address, self._addresses(buffers), fetch, self.device.allocate
        )
        record = self.executable.record
        self.run(self._timed(stages, arena, record) if record else stages, arena)

    def _timed(self, stages: Iterable[Any], arena: Memory, record: Recorder) -> Iterator[Any]:
        def when_idle() -> float:
            downloaded(self.device, arena.address + self._plan.status_offset, STATUS)
            return time.perf_counter()

        for stage in stages:
            (step,), start = stage if isinstance(stage, list) else [stage], when_idle()
            yield stage
            record([Timing(step.node, 1, when_idle() - start)])

    def _arena(self) -> Memory:
        return self.device.allocate(self._plan.status_offset + nbytes(STATUS))

    def _addresses(self, buffers: Sequence[Memory]) -> list[int]:
        return [memory.address for memory in (*buffers, *self.executable.tables)]

    def packed(self, inputs: Sequence[Input]) -> np.ndarray | None:
        """The small inputs that are on the host, each at its offset, if there are any."""
        found = [(x, at) for i, at in self.small.items() if isinstance(x := inputs[i], np.ndarray)]
        packed = np.zeros(len(self.small) * SMALL_BYTES, np.uint8) if found else None
        for x, offset in found:
            np.ndarray(x.shape, x.dtype.newbyteorder("="), packed, offset)[...] = x
        return packed

    def allocate(self, types: Sequence[Type]) -> list[Memory]:
        return [self.device.allocate(nbytes(type)) for type in types]

    def bind(self, arguments: Arguments, buffers: Sequence[Memory]) -> Memory:
        """Returns the arena."""
        arguments.bind((arena := self._arena()).address, self._addresses(buffers))
        return arena

    def run(self, stages: Iterable[Any], arena: Memory) -> None:
        """A stage is a list of steps, a captured graph or a call to the host."""
        status = arena.address + self._plan.status_offset
        if self.executable.needs_status:
            self.device.clear(status, nbytes(STATUS))
        for stage in stages:
            if isinstance(stage, HostCall):
                self._raise_if_failed(status)
                self._call_host(stage)
            elif isinstance(stage, list):
                self.device.run(stage)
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


class _Graph:
    """A graph's addresses are fixed. So inputs are copied in, and results out to new memory."""

    def __init__(self, runner: Runner, arguments: Arguments) -> None:
        device, self._arguments = runner.device, arguments
        self._small = small = device.allocate(len(runner.small) * SMALL_BYTES)
        self._inputs = [
            Memory(small.address + runner.small[i]) if i in runner.small else device.allocate(size)
            for i, size in enumerate(map(nbytes, runner.inputs))
        ]
        self._results = runner.allocate(runner.results)
        self._arena = runner.bind(arguments, [*self._inputs, *self._results])
        self._stages: list[Callable[[], None] | HostCall] = [
            device.capture(stage) if isinstance(stage, list) else stage
            for stage in arguments.stages
        ]

    def replay(self, runner: Runner, inputs: Sequence[Input]) -> list[Memory]:
        device, results = runner.device, runner.allocate(runner.results)
        if (packed := runner.packed(inputs)) is not None:
            device.upload(self._small.address, packed)
        for position, (x, fixed) in enumerate(zip(inputs, self._inputs, strict=True)):
            if isinstance(x, Memory):
                _copy(device, fixed, x, runner.inputs[position])
            elif position not in runner.small:
                send(device, fixed.address, x)
        runner.run(self._stages, self._arena)
        for result, fixed, type in zip(results, self._results, runner.results, strict=True):
            _copy(device, result, fixed, type)
        return results


def _copy(device: Device, destination: Memory, source: Memory, type: Type) -> None:
    if size := nbytes(type):
        device.copy(destination.address, source.address, size)
