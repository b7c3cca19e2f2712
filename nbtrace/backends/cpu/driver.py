"""Print a whole program as one LLVM module, whose `main` runs every kernel in turn.

`main(table, context)` returns 0, or why it stopped early. The table is a Python tuple
of ndarrays: the program's buffers, its constant tables, and last the values of its symbols. Their
data pointers and layouts are read natively, which costs far less than asking NumPy for each.
The code embeds no address, so any number of threads can run it at once.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nbtrace.backends.cpu import arithmetic, pool
from nbtrace.backends.cpu.assembler import I32, I64, POINTER, VOID, Function, Module, Register, Type
from nbtrace.backends.cpu.costs import work
from nbtrace.backends.cpu.frame import Frame
from nbtrace.backends.cpu.jit import Machine
from nbtrace.backends.cpu.kernels import emit_kernel
from nbtrace.backends.cpu.parallelise import MOST_TASKS
from nbtrace.backends.cpu.pool import word
from nbtrace.backends.cpu.routines import emit_routine
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.rewriting import free_symbols
from nbtrace.passes.buffer_planning import HEAP, SCRATCH, STACK, bytes_needed, late_symbols

# Where a tuple's items and the fields of an ndarray lie. They are fixed by C interfaces' macros.
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__
_ARRAY_DTYPE, _ARRAY_FLAGS = _ARRAY_DATA + 40, _ARRAY_DATA + 48
_DTYPE_BYTE_ORDER = object.__basicsize__ + 10
_CONTIGUOUS_AND_ALIGNED = 0x101
_SWAPPED = ord(">" if sys.byteorder == "little" else "<")

# Why `main` stopped, other than for a failed check.
HOST_FAILED, NOT_DENSE = -1, -2

# What a task with checks leaves: its status, and a failure's details.
_OUTCOME_WORDS = 3

# In the units of `loops.COSTS`: work that outlasts the time that a sleeping worker takes to start.
LEAST_WORK_TO_WAKE = 150_000


class Driver:
    """
    Attributes:
        symbols: The sizes that the table's last array holds.
        tables: The `table` nodes, whose arrays follow the buffers.
        checks: The `check` nodes. A code counts from 1.
        hosts: The `host` nodes. The context's host function gets one's position and its buffers.
        heap_slots: How many buffers grow at run time. For one, the host function gets the
            complement of its number, and the bytes that it needs.
    """

    def __init__(self, program: Graph, arguments: int, machine: Machine) -> None:
        self.module, self._machine = Module(machine.has_fma), machine
        self.symbols = free_symbols(program)
        self.tables = [node for node in program.walk() if node.op is loops.table]
        self.checks = [node for node in program.walk() if node.op is loops.check]
        self.hosts = [node for node in program.walk() if node.op is loops.host]
        self.heap_slots, self._late = 0, late_symbols(program)
        self._codes = {node: code for code, node in enumerate(self.checks, 1)}

        main = Function(self.module, "main", I64, [POINTER, POINTER], exported=True)
        self._table, self._context = main.parameters
        passed = [*program.inputs, *(node.result for node in self.tables)]
        self._positions = {value: position for position, value in enumerate(passed)}
        self._pointers: dict[Value, Register] = {}
        sizes = self._data(len(passed))
        values = {symbol: word(sizes, i).load(I64) for i, symbol in enumerate(self.symbols)}
        self._frame = Frame(main, values)
        self._arena = word(self._context, pool.ARENA).load(POINTER)
        self._scratch = word(self._context, pool.SCRATCH).load(POINTER)
        most = max((len(node.operands) for node in program.walk()), default=0)
        nesting = sum(node.op in (loops.for_, loops.read) for node in program.walk())
        self._arguments = main.allocate(I64, most + len(self.symbols) + nesting + 1)
        self._outcomes = main.allocate(I64, MOST_TASKS * _OUTCOME_WORDS)
        self._stop_unless_dense(arguments)
        self._region(program, in_loop=False)
        main.finish(main.integer(0))

    def _field(self, position: int | Register, offset: int) -> Register:
        array = self._table.offset("i8", _TUPLE_ITEMS).offset("ptr", position).load(POINTER)
        return array.offset("i8", offset)

    def _data(self, position: int) -> Register:
        return self._field(position, _ARRAY_DATA).load(POINTER)

    def _stop_unless_dense(self, arguments: int) -> None:
        main = self._frame.function
        with main.loop(0, arguments) as position:
            flags = self._field(position, _ARRAY_FLAGS).load(I32) & _CONTIGUOUS_AND_ALIGNED
            dtype = self._field(position, _ARRAY_DTYPE).load(POINTER)
            order = dtype.offset("i8", _DTYPE_BYTE_ORDER).load(Type("i8"))
            with main.when(flags.ne(_CONTIGUOUS_AND_ALIGNED) | order.eq(_SWAPPED)):
                main.finish(main.integer(NOT_DENSE))

    def _pointer(self, buffer: Value) -> Register:
        return (
            self._pointers[buffer]
            if buffer in self._pointers
            else self._data(self._positions[buffer])
        )

    @contextmanager
    def _pointers_held(self, loop: Node) -> Iterator[None]:
        """For all that LLVM knows a store could change the table, so it would read it each step."""
        used = dict.fromkeys(x for node in loop.attrs["body"].walk() for x in node.operands)
        passed = [x for x in used if x in self._positions and x not in self._pointers]
        self._pointers |= {buffer: self._pointer(buffer) for buffer in passed}
        yield
        for buffer in passed:
            del self._pointers[buffer]

    def _region(self, graph: Graph, in_loop: bool) -> None:
        frame = self._frame
        for node in graph.nodes:
            if node.op is loops.alloc and node.attrs["space"] == STACK:
                type = node.result.type
                element = Type(arithmetic.memory_scalar(type.dtype))
                self._pointers[node.result] = frame.function.allocate(
                    element, dims.estimate(type.size)
                )
            elif node.op is loops.alloc and node.attrs["space"] == HEAP:
                self._pointers[node.result] = self._on_heap(frame.scalar(node.result.type.nbytes))
            elif node.op is loops.alloc:
                self._pointers[node.result] = self._arena.offset(
                    "i8", frame.scalar(node.attrs["offset"])
                )
            elif node.op is loops.subview:
                offset = frame.scalar(node.attrs["at"] * node.result.type.nbytes)
                self._pointers[node.result] = self._pointer(node.operands[0]).offset("i8", offset)
            elif node.op is loops.choose:
                holds = frame.scalar(node.attrs["nonnegative"]) >= 0
                self._pointers[node.result] = holds.select(*map(self._pointer, node.operands))
            elif node.op is loops.for_:
                extent = frame.scalar(node.attrs["extent"])
                with self._pointers_held(node), frame.function.loop(0, extent) as index:
                    frame.symbols[dims.variable(node.attrs["index"])] = index
                    self._region(node.attrs["body"], in_loop=True)
            elif node.op is loops.read:
                scalar = arithmetic.memory_scalar(node.operands[0].type.dtype)
                value = self._pointer(node.operands[0]).load(Type(scalar))
                value = value if value.type == I64 else value.convert("zext", "i64")
                frame.symbols[dims.variable(node.attrs["symbol"])] = value
            elif node.op is loops.leave:
                frame.function.leave_unless(frame.scalar(node.attrs["nonnegative"]) >= 0)
            elif node.op is loops.host:
                self._call_host(self.hosts.index(node), [*map(self._pointer, node.operands)])
            elif node.op is loops.routine:
                emit_routine(frame, node, [*map(self._pointer, node.operands)])
            elif node.op is not loops.table:
                with self._scratch_for(node):
                    self._step(node, in_loop)

    def _call_host(self, number: int, words: Sequence[Register]) -> None:
        main, host = self._frame.function, word(self._context, pool.HOST).load(POINTER)
        self._pass(words)
        self._stop_unless_zero(main.call(I64, host, main.integer(number), self._arguments))

    def _on_heap(self, size: Register) -> Register:
        slot = word(word(self._context, pool.HEAP).load(POINTER), 2 * self.heap_slots)
        with size.function.when(size > word(slot, 1).load(I64)):
            self._call_host(~self.heap_slots, [size])
        self.heap_slots += 1
        return slot.load(POINTER)

    @contextmanager
    def _scratch_for(self, kernel: Node) -> Iterator[None]:
        """Scratch whose size was read while the program ran is on the heap too."""
        size = bytes_needed(kernel.attrs["body"], SCRATCH)
        if self._late.isdisjoint(dims.symbols(size)):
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
        frame, main = self._frame, self._frame.function
        name = self.module.fresh_name("kernel")
        function, symbols = emit_step(self.module, name, node, self._codes, self._machine, in_loop)
        function = self.module.shared(function)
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
        task = self.module.shared(self._task(function, len(pointers), len(sizes), can_fail))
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

    def _task(self, kernel: Function, pointers: int, sizes: int, can_fail: bool) -> Function:
        """A kernel behind the signature that the pool calls."""
        name = self.module.fresh_name("task")
        function = Function(self.module, name, VOID, [POINTER, I64, POINTER])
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


def emit_step(
    module: Module, name: str, node: Node, codes: dict[Node, int], machine: Machine, in_loop: bool
) -> tuple[Function, Sequence[dims.Variable]]:
    """The function of a kernel, and the symbols it takes, a task number aside."""
    symbols = free_symbols(Graph("", node.operands, [node], ()))
    body = node.attrs["body"]
    task = [dims.variable(node.attrs["task"])] if "task" in node.attrs else []
    # Inlining a loop's straight-line kernels lets its small carries stay in registers.
    is_inlined = in_loop and not task and not any(n.op is loops.for_ for n in body.nodes)
    attributes = "alwaysinline" if is_inlined else "noinline"
    return emit_kernel(module, name, body, [*symbols, *task], codes, attributes, machine), symbols


def step_module(name: str, node: Node, machine: Machine) -> Module:
    """A module with only one kernel, for reading."""
    module = Module(machine.has_fma)
    checks = (n for region in node.regions for n in region.walk() if n.op is loops.check)
    codes = {check: code for code, check in enumerate(checks, 1)}
    emit_step(module, name, node, codes, machine, in_loop=False)[0].exported = True
    return module
