"""Let Python handle signals, such as Ctrl-C, while a long program runs.

Loops count their work in a register. After enough of it they read the clock, and after enough time
they call Python, which takes the GIL and raises if a handler does.
"""

import math
from collections.abc import Sequence

from nbtrace.backends.cpu.assembler import I64, POINTER, Function, Module, Register, Variable
from nbtrace.backends.cpu.callbacks import POLL, call_python
from nbtrace.backends.cpu.costs import work
from nbtrace.backends.cpu.frame import Frame
from nbtrace.backends.cpu.pool import DEADLINE, word
from nbtrace.ir import Node, bounds, dims, loops

SECONDS_BETWEEN_POLLS = 0.1

# In the units of `loops.COSTS`: some hundreds of microseconds, and some milliseconds.
WORK_BETWEEN_LOOKS = 1 << 20
BRIEF_WORK = 1 << 24


class Poller:
    """For one function, which returns what a failed poll does."""

    def __init__(self, context: Register) -> None:
        self._context, self._function = context, context.function
        self._work = Variable(self._function.integer(0))

    def count(self, steps: Sequence[Node], frame: Frame) -> None:
        self._work.set(self._work.get() + frame.scalar(dims.total(map(_own_work, steps)) + 1))

    def poll(self) -> None:
        function = self._function
        with function.when(self._work.get() > WORK_BETWEEN_LOOKS):
            self._work.set(function.integer(0))
            status = function.call(I64, _look(function.module), self._context)
            with function.when(status.ne(0)):
                function.finish(status)


def _look(module: Module) -> str:
    if "look" not in module.functions:
        function = Function(module, "look", I64, [POINTER], attributes="cold noinline")
        (context,), now = function.parameters, function.call(I64, "llvm.readcyclecounter")
        with function.when(now >= word(context, DEADLINE).load(I64)):
            function.finish(call_python(context, function.integer(POLL), now))
        function.finish(function.integer(0))
    return "look"


def is_brief(node: Node) -> bool:
    """Whether a step or a loop ends so soon that it need not even be counted."""
    return _most_work(node) < BRIEF_WORK


def _own_work(node: Node) -> dims.Dim:
    """Of a step, or 0 for a loop. LAPACK's is not known, so it counts as enough for a look."""
    if node.op is loops.kernel:
        return bounds.highest(work(node) * node.attrs.get("tasks", 1))
    return WORK_BETWEEN_LOOKS if node.op is loops.routine else 0


def _most_work(node: Node) -> float:
    def most(dim: dims.Dim) -> float:
        return dim if isinstance(dim, int) else math.inf

    if node.op is not loops.for_:
        return most(_own_work(node))
    steps = 1 if loops.is_branch(node) else most(node.attrs["extent"])
    return steps * (sum(map(_most_work, node.attrs["body"].nodes)) + 1)
