"""Print a whole program as one LLVM module, whose `run` does every step in turn.

`run(table, context)` returns 0, or why it stopped early. The table has the addresses of the
program's buffers, of its constant tables, of its symbols' values and, if it is timed, of its clock.
The code embeds no address, so any number of threads can run it at once.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from nbtrace.backends.cpu import arithmetic, callbacks, clock, pool
from nbtrace.backends.cpu.assembler import I64, POINTER, VOID, Function, Module, Register, Type
from nbtrace.backends.cpu.costs import work
from nbtrace.backends.cpu.entry import emit_main
from nbtrace.backends.cpu.frame import Frame
from nbtrace.backends.cpu.jit import Machine
from nbtrace.backends.cpu.kernels import emit_kernel
from nbtrace.backends.cpu.parallelise import MOST_TASKS
from nbtrace.backends.cpu.polling import Poller, is_brief
from nbtrace.backends.cpu.pool import word
from nbtrace.backends.cpu.routines import emit_routine
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.rewriting import free_symbols
from nbtrace.passes.buffer_planning import ARENA, SCRATCH, STACK, bytes_needed, late_symbols

# What a task with checks leaves: its status, and a failure's details.
_OUTCOME_WORDS = 3

# In the units of `loops.COSTS`: work that outlasts the time that a sleeping worker takes to start.
LEAST_WORK_TO_WAKE = 150_000

# LLVM's time grows faster than a function's size, so longer runs of kernels are cut into functions.
MOST_KERNELS_PER_FUNCTION = 32

# That sends a scalar loop's values through memory, so a step of up to this size stays whole.
MOST_INLINED_NODES = 512

_STEPS = (loops.kernel, loops.host, loops.routine)


class Driver:
    """
    Attributes:
        symbols: The sizes whose values the table has.
        tables: The `table` nodes, whose arrays follow the buffers.
        checks: The `check` and `stop` nodes. A code counts from 1.
        hosts: The `host` nodes. Python is asked for one by its position, with its words.
        heap_slots: How many buffers grow at run time. Python is told the bytes that one needs.
        timed: The steps that have an entry in the clock, in its order.
    """

    def __init__(
        self, program: Graph, arguments: int, machine: Machine, is_timed: bool = False
    ) -> None:
        self.module = machine.new_module()
        self.machine, self.is_timed = machine, is_timed
        self.symbols, self.late = free_symbols(program), late_symbols(program)
        self.tables = [node for node in program.walk() if node.op is loops.table]
        self.checks = [node for node in program.walk() if node.op in (loops.check, loops.stop)]
        self.hosts = [node for node in program.walk() if node.op is loops.host]
        self.heap_slots = 0
        self._printed: dict[tuple[Graph, bool], tuple[Function, Sequence[dims.Variable]]] = {}
        self.timed: list[Node] = []
        self.codes = {node: code for code, node in enumerate(self.checks, 1)}
        passed = [*program.inputs, *(node.result for node in self.tables)]
        self.positions = {value: position for position, value in enumerate(passed)}

        most = max((len(node.operands) for node in program.walk()), default=0)
        nesting = sum(node.op in (loops.for_, loops.read) for node in program.walk())
        run = Function(self.module, "run", I64, [POINTER] * 2, exported=True, attributes="noinline")
        words = run.allocate(I64, most + len(self.symbols) + nesting + 1)
        outcomes = run.allocate(I64, MOST_TASKS * _OUTCOME_WORDS)
        sizes = word(run.parameters[0], len(passed)).load(POINTER)
        values = {symbol: word(sizes, i).load(I64) for i, symbol in enumerate(self.symbols)}
        steps = _Steps(self, Frame(run, values), [*run.parameters, words, outcomes], {})
        steps.region(program.nodes, in_loop=False)
        run.finish(run.integer(0))
        emit_main(self.module, arguments, len(passed) + 1 + is_timed)

    def printed(self, kernel: Node, in_loop: bool) -> tuple[Function, Sequence[dims.Variable]]:
        """As `emit_step`, once for all the kernels that share a body."""
        if (key := (kernel.attrs["body"], in_loop)) not in self._printed:
            module, name = self.module, self.module.fresh_name("kernel")
            function, symbols = emit_step(module, name, kernel, self.codes, self.machine, in_loop)
            self._printed[key] = module.shared(function), symbols
        return self._printed[key]


class _Steps:
    """Emits steps into one function.

    All such functions share the table, the context, and room for a step's arguments and for its
    tasks' outcomes. `pointers` has those of the buffers that are neither passed nor in the arena.
    """

    def __init__(
        self,
        driver: Driver,
        frame: Frame,
        shared: Sequence[Register],
        pointers: dict[Value, Register],
    ) -> None:
        self._driver, self._frame, self._shared, self._pointers = driver, frame, shared, pointers
        self._table, self._context, self._arguments, self._outcomes = shared
        self._arena = word(self._context, pool.ARENA).load(POINTER)
        self._scratch = word(self._context, pool.SCRATCH).load(POINTER)
        self._is_timed = driver.is_timed
        self._is_counting = False  # whether it is in a loop that may run for long
        self._poller = Poller(self._context)

    def _pointer(self, buffer: Value) -> Register:
        if buffer in self._pointers:
            return self._pointers[buffer]
        if buffer in self._driver.positions:
            return word(self._table, self._driver.positions[buffer]).load(POINTER)
        assert buffer.node
        return self._arena.offset("i8", self._frame.scalar(buffer.node.attrs["offset"]))

    @contextmanager
    def _pointers_held(self, loop: Node) -> Iterator[None]:
        """For all that LLVM knows a store could change the table, so it would read it each step."""
        used = dict.fromkeys(x for node in loop.attrs["body"].walk() for x in node.operands)
        passed = [x for x in used if x in self._driver.positions and x not in self._pointers]
        self._pointers |= {buffer: self._pointer(buffer) for buffer in passed}
        yield
        for buffer in passed:
            del self._pointers[buffer]

    def region(self, nodes: Sequence[Node], in_loop: bool) -> None:
        placed = (n for n in nodes if n.op is not loops.table and n.attrs.get("space") != ARENA)
        kernels: list[Node] = []
        for node in placed:
            if node.op is loops.kernel:
                kernels.append(node)
                continue
            if node.attrs.get("space") != STACK:  # which does nothing, and so can come earlier
                self._kernels(kernels, in_loop)
                kernels = []
            with self._timing(node):
                self._other(node)
        self._kernels(kernels, in_loop)

    def _kernels(self, kernels: Sequence[Node], in_loop: bool) -> None:
        size = sum(len(kernel.attrs["body"].nodes) for kernel in kernels)
        is_scalar_step = in_loop and size <= MOST_INLINED_NODES and all(map(_is_straight, kernels))
        if len(kernels) > MOST_KERNELS_PER_FUNCTION and not is_scalar_step:
            for start in range(0, len(kernels), MOST_KERNELS_PER_FUNCTION):
                self._apart(kernels[start : start + MOST_KERNELS_PER_FUNCTION], in_loop)
            return
        for kernel in kernels:
            with self._timing(kernel), self._scratch_for(kernel):
                self._step(kernel, in_loop)
            if not in_loop and not is_brief(kernel):
                self._poller.count([kernel], self._frame)
                self._poller.poll()

    def _apart(self, kernels: Sequence[Node], in_loop: bool) -> None:
        """In a function of their own."""
        used = dict.fromkeys(x for kernel in kernels for x in kernel.operands)
        buffers, symbols = [x for x in used if x in self._pointers], self._frame.symbols
        operands = [*self._shared, *map(self._pointer, buffers), *symbols.values()]
        module, types = self._driver.module, [operand.type for operand in operands]
        function = Function(module, module.fresh_name("steps"), I64, types, attributes="noinline")
        rest = iter(function.parameters)
        shared = list(itertools.islice(rest, len(self._shared)))
        pointers = {buffer: next(rest) for buffer in buffers}
        frame = Frame(function, dict(zip(symbols, rest, strict=True)))
        steps = _Steps(self._driver, frame, shared, pointers)
        steps._is_timed = self._is_timed
        steps._kernels(kernels, in_loop)
        function.finish(function.integer(0))
        self._stop_unless_zero(self._frame.function.call(I64, function.name, *operands))

    def _other(self, node: Node) -> None:
        frame = self._frame
        if node.op is loops.alloc and node.attrs["space"] == STACK:
            type = node.result.type
            element = Type(arithmetic.memory_scalar(type.dtype))
            self._pointers[node.result] = frame.function.allocate(element, dims.estimate(type.size))
        elif node.op is loops.alloc:
            self._pointers[node.result] = self._on_heap(frame.scalar(node.result.type.nbytes))
        elif node.op is loops.subview:
            offset = frame.scalar(node.attrs["at"] * node.result.type.nbytes)
            self._pointers[node.result] = self._pointer(node.operands[0]).offset("i8", offset)
        elif node.op is loops.choose:
            holds = frame.scalar(node.attrs["nonnegative"]) >= 0
            self._pointers[node.result] = holds.select(*map(self._pointer, node.operands))
        elif node.op is loops.for_:
            extent, outer = frame.scalar(node.attrs["extent"]), frame.symbols
            is_counted = self._is_counting
            self._is_counting = is_counted or not is_brief(node)
            with self._pointers_held(node), frame.function.loop(0, extent) as index:
                self._frame = frame.but(symbols=outer | {dims.variable(node.attrs["index"]): index})
                self.region(node.attrs["body"].nodes, in_loop=True)
                if self._is_counting:
                    self._poller.count(node.attrs["body"].nodes, self._frame)
                    if not loops.is_branch(node):
                        self._poller.poll()
            self._frame, self._is_counting = frame, is_counted
        elif node.op is loops.read:
            scalar = arithmetic.memory_scalar(node.operands[0].type.dtype)
            value = self._pointer(node.operands[0]).load(Type(scalar))
            value = value if value.type == I64 else value.convert("zext", "i64")
            frame.symbols[dims.variable(node.attrs["symbol"])] = value
        elif node.op is loops.leave:
            frame.function.leave_unless(frame.scalar(node.attrs["nonnegative"]) >= 0)
        elif node.op is loops.stop:
            with frame.function.when(frame.scalar(node.attrs["nonnegative"]) < 0):
                word(self._context, pool.DETAILS).store(frame.scalar(node.attrs["detail"]))
                frame.function.finish(frame.function.integer(self._driver.codes[node]))
        elif node.op is loops.host:
            self._pass(
                [*map(self._pointer, node.operands), *map(frame.scalar, node.attrs["sizes"])]
            )
            self._call_python(self._driver.hosts.index(node), self._arguments)
        else:
            emit_routine(frame, node, [*map(self._pointer, node.operands)])

    def _timing(self, node: Node) -> AbstractContextManager[None]:
        """Reading the clock takes longer than a step of a scalar loop, so that is timed whole."""
        if self._is_timed and (node.op in _STEPS or _is_scalar_loop(node)):
            return self._timed(node)
        return nullcontext()

    @contextmanager
    def _timed(self, node: Node) -> Iterator[None]:
        entries = word(self._table, len(self._driver.positions) + 1).load(POINTER)
        self._driver.timed.append(node)
        self._is_timed = False
        with clock.timing(entries, len(self._driver.timed) - 1):
            yield
        self._is_timed = True

    def _call_python(self, request: int, argument: Register) -> None:
        number = self._frame.function.integer(request)
        self._stop_unless_zero(callbacks.call_python(self._context, number, argument))

    def _on_heap(self, size: Register) -> Register:
        slot = word(word(self._context, pool.HEAP).load(POINTER), 2 * self._driver.heap_slots)
        with size.function.when(size > word(slot, 1).load(I64)):
            self._call_python(~self._driver.heap_slots, size)
        self._driver.heap_slots += 1
        return slot.load(POINTER)

    @contextmanager
    def _scratch_for(self, kernel: Node) -> Iterator[None]:
        """Scratch whose size was read while the program ran is on the heap too."""
        size = bytes_needed(kernel.attrs["body"], SCRATCH)
        if self._driver.late.isdisjoint(dims.symbols(size)):
            yield
            return
        base, stride = (word(self._context, at) for at in (pool.SCRATCH, pool.SCRATCH_STRIDE))
        usual, usual_stride = self._scratch, stride.load(I64)
        own = self._frame.scalar(size).intrinsic("smax", usual_stride)
        self._scratch = self._on_heap(own * word(self._context, pool.THREADS).load(I64))
        base.store(self._scratch)
        stride.store(own)
        yield
        self._scratch = usual
        base.store(usual)
        stride.store(usual_stride)

    def _pass(self, values: Sequence[Register]) -> None:
        for position, value in enumerate(values):
            word(self._arguments, position).store(value)

    def _stop_unless_zero(self, status: Register) -> None:
        with status.function.when(status.ne(0)):
            status.function.finish(status)

    def _step(self, node: Node, in_loop: bool) -> None:
        frame, main, driver = self._frame, self._frame.function, self._driver
        module, (function, symbols) = driver.module, driver.printed(node, in_loop)
        pointers = [self._pointer(operand) for operand in node.operands]
        sizes = [frame.symbols[symbol] for symbol in symbols]
        can_fail = any(inner.op is loops.check for inner in node.attrs["body"].walk())
        details = word(self._context, pool.DETAILS)
        if "task" not in node.attrs:
            status = main.call(I64, function.name, *pointers, self._scratch, details, *sizes)
            if can_fail:
                self._stop_unless_zero(status)
            return
        tasks, cost = node.attrs["tasks"], work(node) * node.attrs["tasks"]
        self._pass([*pointers, *sizes, *[self._outcomes] * can_fail])
        task = module.shared(_task(function, len(pointers), len(sizes), can_fail))
        launch = word(self._context, pool.LAUNCH).load(POINTER)
        # In a loop, a worker that wakes too late for this step is in time for the next.
        is_worth_waking = frame.scalar(cost) >= (0 if in_loop else LEAST_WORK_TO_WAKE)
        operands = main.address_of(task), self._arguments, frame.scalar(tasks), is_worth_waking
        main.call(VOID, launch, self._context, *operands)
        if can_fail:  # the failure of the first task is the one that a single thread would meet
            with main.loop(0, frame.scalar(tasks) * _OUTCOME_WORDS, _OUTCOME_WORDS) as at:
                outcome = word(self._outcomes, at).load(I64.widened(_OUTCOME_WORDS))
                details.store(outcome.shuffle(range(1, _OUTCOME_WORDS)))
                self._stop_unless_zero(outcome.lane(0))


def _task(kernel: Function, pointers: int, sizes: int, can_fail: bool) -> Function:
    """A kernel behind the signature that the pool calls."""
    name = kernel.module.fresh_name("task")
    function = Function(kernel.module, name, VOID, [POINTER, I64, POINTER])
    arguments, number, scratch = function.parameters
    types = [POINTER] * pointers + [I64] * sizes
    values = [word(arguments, position).load(type) for position, type in enumerate(types)]
    outcome = Register(function, POINTER, "null")
    if can_fail:
        outcome = word(word(arguments, len(types)).load(POINTER), number * _OUTCOME_WORDS)
    operands = *values[:pointers], scratch, word(outcome, 1), *values[pointers:], number
    status = function.call(I64, kernel.name, *operands)
    if can_fail:
        outcome.store(status)
    function.finish()
    return function


def _is_straight(kernel: Node) -> bool:
    has_loops = any(node.op in (loops.for_, loops.fourier) for node in kernel.attrs["body"].nodes)
    return "task" not in kernel.attrs and not has_loops


def _is_scalar_loop(node: Node) -> bool:
    steps = (inner for region in node.regions for inner in region.walk() if inner.op in _STEPS)
    return node.op is loops.for_ and all(n.op is loops.kernel and _is_straight(n) for n in steps)


def emit_step(
    module: Module, name: str, node: Node, codes: dict[Node, int], machine: Machine, in_loop: bool
) -> tuple[Function, Sequence[dims.Variable]]:
    """The function of a kernel, and the symbols it takes, a task number aside."""
    symbols = free_symbols(Graph("", node.operands, [node], ()))
    body = node.attrs["body"]
    task = [dims.variable(node.attrs["task"])] if "task" in node.attrs else []
    # Inlining a loop's straight-line kernels lets its small carries stay in registers.
    attributes = "alwaysinline" if in_loop and _is_straight(node) else "noinline"
    return emit_kernel(module, name, body, [*symbols, *task], codes, attributes, machine), symbols


def step_module(name: str, node: Node, machine: Machine) -> Module:
    """A module with only one kernel, for reading."""
    module = machine.new_module()
    checks = (n for region in node.regions for n in region.walk() if n.op is loops.check)
    codes = {check: code for code, check in enumerate(checks, 1)}
    emit_step(module, name, node, codes, machine, in_loop=False)[0].exported = True
    return module
