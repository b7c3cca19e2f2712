"""The thread pool: native code by which a caller and some workers share out a kernel's tasks.

Each thread is dealt a range of the tasks, in an atomic word on a cache line of its own. So claiming
one is cheap, and from kernel to kernel a thread finds its own data in its cache. It takes its tasks
from the front, a few at a time, and then steals from the back of the others' ranges. The caller
never waits long for a worker to start, only for one to finish what it has claimed; so a busy
machine, or a pool that another caller holds, costs speed and nothing else.

The words that threads exchange are atomic, so this also holds on CPUs that order memory weakly. A
job's other words are published by the writes of its ranges, and a task's results by the count of
those that workers have finished.

Workers are Python threads that stay inside one native call. They spin briefly between kernels, and
then sleep on a lock of Python's C interface, which needs no GIL and exists on every platform.
"""

import ctypes
import functools
import threading

import numpy as np

from nbtrace.backends.cpu import jit
from nbtrace.backends.cpu.assembler import (
    BOOL,
    I32,
    I64,
    POINTER,
    VOID,
    Function,
    Module,
    Register,
    Type,
    Variable,
)
from nbtrace.backends.cpu.frame import prefetch

# Words of a call's context. HEAP points to pairs of an address and a size, and a failed check
# leaves two words at DETAILS. While ALONE is set, the caller does all tasks itself. Those from HOST
# to EXCEPTION belong to `callbacks`.
LAUNCH, POOL, ARENA, SCRATCH, SCRATCH_STRIDE, HEAP, THREADS, ALONE = range(8)
HOST, CALLABLE, DEADLINE, REQUEST, EXCEPTION, DETAILS = 8, 9, 10, 11, 13, 16
CONTEXT_WORDS = DETAILS + 2

# Words of a pool. Those that threads contend for lie two cache lines apart, as CPUs fetch pairs.
_FINISHED, _HELD, _JOBS = 0, 16, 17
_TASK, _ARGUMENTS, _CONTEXT = range(32, 35)
_WORKERS, _STOPPED, _NEVER_FREE = range(48, 51)
_RANGE, _ASLEEP, _LOCK, _WORDS_PER_WORKER = 64, 80, 81, 32

# A thread claims this fraction of its own range at a time, since each claim waits for its stores.
_CLAIMS = 3

# A stolen task drags its data along. So a thread that is done first waits for so many spins.
_PATIENCE = 24

# Some hundreds of microseconds, which is a few times what it costs to wake a worker.
_SPINS = 8192
_NAP_MICROSECONDS = 50

# A short job ends before a worker could wake. But many may follow, so now and then one tries.
_JOBS_BETWEEN_WAKES = 64

WORKER_NAME = "nbtrace-worker"


class Pool:
    """`threads` counts the caller."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.launch, self._work = _native_code()
        self._words = np.zeros(_RANGE + threads * _WORDS_PER_WORKER, np.int64)
        self.address = self._words.ctypes.data
        self._words[_WORKERS], self._words[_NEVER_FREE] = threads - 1, _held_lock()
        for worker in range(1, threads):
            self._words[_LOCK + worker * _WORDS_PER_WORKER] = _held_lock()
            name = f"{WORKER_NAME}-{worker}"
            threading.Thread(target=self._serve, args=(worker,), name=name, daemon=True).start()

    def _serve(self, worker: int) -> None:
        jit.entry()(self._work, self.address, worker)

    def stop(self) -> None:
        """Let the workers end. Calls that still use the pool then do all their own tasks."""
        jit.entry()(self._work, self.address, 0)


def _held_lock() -> int:
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    acquire(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 1)
    return lock


@functools.cache
def _native_code() -> list[int]:
    module = Module(has_fma=False)
    _emit_drain(module)
    _emit_wake(module)
    _emit_launch(module)
    _emit_work(module)
    library = jit.load_for_good(module)
    return [library["launch"], library["work"]]


def word(base: Register, position: int | Register) -> Register:
    return base.offset("i64", position)


def _read(place: Register) -> Register:
    return place.function.emit(I64, f"load atomic i64, {place} seq_cst, align 8")


def _change(opcode: str, place: Register, value: int | Register) -> Register:
    """An atomic update, which gives the old value."""
    operand = place.function.integer(value)
    return place.function.emit(I64, f"atomicrmw {opcode} {place}, {operand} seq_cst")


def _worker_word(pool: Register, worker: Register, position: int) -> Register:
    return word(pool, worker * _WORDS_PER_WORKER + position)


def _pause(function: Function) -> None:
    if jit.host().is_x86:
        function.call(VOID, "llvm.x86.sse2.pause")
    elif jit.host().is_arm:
        function.call(VOID, "llvm.aarch64.hint", function.constant(I32, 1))


def _has_tasks(tasks: Register) -> Register:
    return (tasks & 0xFFFFFFFF) < (tasks >> 32)


def _emit_drain(module: Module) -> None:
    """Claim and run the tasks of one `owner`, and return how many. Thread 0 is the caller."""
    function = Function(module, "drain", I64, [POINTER, I64, I64], attributes="noinline")
    pool, thread, owner = function.parameters
    place, is_own = _worker_word(pool, owner, _RANGE), owner.eq(thread)
    done = Variable(function.integer(0))
    with function.loop(0, 1 << 62):
        tasks = _read(place)
        function.leave_unless(_has_tasks(tasks))
        front, back = tasks & 0xFFFFFFFF, tasks >> 32
        count = is_own.select((back - front + (_CLAIMS - 1)).binary("udiv", _CLAIMS), 1)
        swap = f"cmpxchg {place}, {tasks}, {is_own.select(tasks + count, tasks - (1 << 32))}"
        outcome = function.emit(Type("{i64, i1}"), f"{swap} seq_cst seq_cst")
        # The job is read only after a claim: it cannot end, or change, before its task has run.
        with function.when(function.emit(BOOL, f"extractvalue {outcome}, 1")):
            task, arguments, context = (
                word(pool, w).load(POINTER) for w in (_TASK, _ARGUMENTS, _CONTEXT)
            )
            stride = word(context, SCRATCH_STRIDE).load(I64)
            scratch = word(context, SCRATCH).load(POINTER).offset("i8", thread * stride)
            first = is_own.select(front, back - 1)
            with function.loop(first, first + count) as number:
                function.call(VOID, task, arguments, number, scratch)
            done.set(done.get() + count)
    function.finish(done.get())


def _steal(pool: Register, thread: Register) -> Register:
    """Run what the other threads have left, and return how many tasks that was."""
    function = pool.function
    threads, done = word(pool, _WORKERS).load(I64) + 1, Variable(function.integer(0))
    with function.loop(thread + 1, thread + threads) as turn:
        owner = (turn < threads).select(turn, turn - threads)
        done.set(done.get() + function.call(I64, "drain", pool, thread, owner))
    return done.get()


def _deal(pool: Register, count: Register) -> None:
    """The caller's own range comes last, so that the workers can start."""
    function = pool.function
    threads = (word(pool, _WORKERS).load(I64) + 1).intrinsic("smin", count)
    with function.loop(0, threads) as turn:
        thread = threads - 1 - turn
        first, stop = ((count * at).binary("udiv", threads) for at in (thread, thread + 1))
        place = _worker_word(pool, thread, _RANGE)
        function.do(f"store atomic {first | (stop << 32)}, {place} release, align 8")
    function.do("fence seq_cst")  # a worker sees its range, or else is seen to be asleep


def _emit_wake(module: Module) -> None:
    """Whoever clears a worker's flag owes it exactly one release of its lock."""
    function = Function(module, "wake", VOID, [POINTER], attributes="noinline")
    (pool,) = function.parameters
    with function.loop(1, word(pool, _WORKERS).load(I64) + 1) as worker:
        flag = _worker_word(pool, worker, _ASLEEP)
        with function.when(_read(flag).ne(0)), function.when(_change("xchg", flag, 0).ne(0)):
            lock = _worker_word(pool, worker, _LOCK).load(POINTER)
            function.call(VOID, "PyThread_release_lock", lock)
    function.finish()


def _emit_launch(module: Module) -> None:
    """Run `task(arguments, number, scratch)` for each number below `count`."""
    parameters = [POINTER, POINTER, POINTER, I64, BOOL]
    function = Function(module, "launch", VOID, parameters, exported=True)
    context, task, arguments, count, is_worth_waking = function.parameters
    pool = word(context, POOL).load(POINTER)
    can_share = (count > 1) & (count < 1 << 31) & (word(pool, _WORKERS).load(I64) > 0)
    can_share &= word(context, ALONE).load(I64).eq(0)
    with function.when(can_share), function.when(_change("xchg", word(pool, _HELD), 1).eq(0)):
        for position, value in [(_TASK, task), (_ARGUMENTS, arguments), (_CONTEXT, context)]:
            function.do(f"store atomic {value}, {word(pool, position)} monotonic, align 8")
        finished = _read(word(pool, _FINISHED)) + count  # it counts on from job to job
        _deal(pool, count)
        jobs = word(pool, _JOBS).load(I64) + 1
        word(pool, _JOBS).store(jobs)
        with function.when(is_worth_waking | (jobs & (_JOBS_BETWEEN_WAKES - 1)).eq(0)):
            function.call(VOID, "wake", pool)
        zero = function.integer(0)
        awaited = Variable(finished - function.call(I64, "drain", pool, zero, zero))
        with function.loop(0, 1 << 62) as spins:
            with function.when(spins.eq(_PATIENCE)):
                awaited.set(awaited.get() - _steal(pool, zero))
            with function.when(_read(word(pool, _FINISHED)).eq(awaited.get())):
                _change("xchg", word(pool, _HELD), 0)
                function.finish()
            _pause(function)
            with function.when(spins > _SPINS):  # the worker may be waiting for this very core
                lock, nap = (
                    word(pool, _NEVER_FREE).load(POINTER),
                    function.integer(_NAP_MICROSECONDS),
                )
                function.call(
                    I32, "PyThread_acquire_lock_timed", lock, nap, function.constant(I32, 0)
                )
    with function.loop(0, count) as number:
        function.call(VOID, task, arguments, number, word(context, SCRATCH).load(POINTER))
    function.finish()


def _emit_work(module: Module) -> None:
    """A worker's whole life. As worker 0, it stops the others and returns."""
    function = Function(module, "work", I64, [POINTER, I64], exported=True)
    pool, worker = function.parameters
    zero = function.integer(0)
    with function.when(worker.eq(0)):
        _change("xchg", word(pool, _STOPPED), 1)
        function.call(VOID, "wake", pool)
        function.finish(zero)
    idle, own = Variable(zero), _worker_word(pool, worker, _RANGE)
    arguments = Variable(zero)  # where the last job had them
    with function.forever():
        with function.when(_has_tasks(_read(own))):
            # The caller has just written all three. Their lines may as well travel together.
            for line in (own, word(pool, _TASK), arguments.get().convert("inttoptr", "ptr")):
                prefetch(line, 1 if line is own else 2, writes=line is own)
            done = function.call(I64, "drain", pool, worker, worker)
            arguments.set(_read(word(pool, _ARGUMENTS)))
            _change("add", word(pool, _FINISHED), done)
            idle.set(zero)
        with function.when(idle.get().eq(_PATIENCE)):
            stolen = _steal(pool, worker)
            with function.when(stolen > 0):
                _change("add", word(pool, _FINISHED), stolen)
        _pause(function)
        idle.set(idle.get() + 1)
        with function.when(idle.get() > _SPINS):
            # Work or a stop that came just before the flag was set has had no wake-up: look again.
            _change("xchg", _worker_word(pool, worker, _ASLEEP), 1)
            with function.when(_read(word(pool, _STOPPED)).ne(0)):
                function.finish(zero)
            with function.when(_has_tasks(_read(own))):
                function.call(VOID, "wake", pool)
            lock = _worker_word(pool, worker, _LOCK).load(POINTER)
            function.call(I32, "PyThread_acquire_lock", lock, function.constant(I32, 1))
            idle.set(zero)
