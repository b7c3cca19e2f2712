"""The least time that a workload could take on this machine, by its bytes or by its operations.

Bytes are those of the arguments and the results, each moved once, at the speed at which nbtrace
sums an array of that size. Operations are those of the graph before fusion, with each maths
function counted as the floating-point instructions of its polynomial form. Multiply-adds, divisions
and square roots each have the rate that a loop of nothing else reaches, on every thread.
"""

import functools
import math
import re
import time
from collections import Counter

import numpy as np

import nbtrace as nt
from nbtrace.backends.cpu import arithmetic, jit
from nbtrace.backends.cpu.assembler import I64, POINTER, Function, Module, Variable
from nbtrace.core.pytree import flatten
from nbtrace.ir import dims, loops
from nbtrace.ops.fourier import whole_fft
from nbtrace.passes.statements import Reader, Statement, is_free
from nbtrace.passes.target import Target

# Independent chains, enough to fill the units and few enough to stay in registers.
CHAINS, STEPS = 12, 200_000

SAMPLED_STEPS = 8

KERNELS = {
    "flop": (2, lambda x, y: y.multiply_add(y, x)),
    "fdiv": (1, lambda x, y: x / (y + 1)),
    "sqrt": (1, lambda x, y: x.intrinsic("sqrt")),
}
FLOPS = {"fadd": 1, "fsub": 1, "fmul": 1, "fcmp": 1, "fma": 2}


def least_seconds(call, repeats=100):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def rate(kind, dtype):
    """Operations a second, on all threads."""
    machine, (count, kernel) = jit.host(), KERNELS[kind]
    vector = arithmetic.register_type(dtype, machine.vector_bytes // dtype.itemsize)
    function = Function(Module(machine.has_fma), "main", I64, [POINTER, I64], exported=True)
    memory, steps = function.parameters
    places = [memory.offset(str(vector), number) for number in range(CHAINS + 1)]
    other, chains = places.pop().load(vector), [Variable(x.load(vector)) for x in places]
    with function.loop(0, steps):
        for chain in chains:
            chain.set(kernel(chain.get(), other))
    for place, chain in zip(places, chains, strict=True):
        place.store(chain.get())
    function.finish(steps)
    main, data = (
        jit.load_for_good(function.module)["main"],
        np.full((CHAINS + 1, vector.lanes), 1e-9, dtype),
    )
    seconds = least_seconds(lambda: jit.entry()(main, data.ctypes.data, STEPS))
    return count * CHAINS * STEPS * vector.lanes * nt.get_num_threads() / seconds


@functools.cache
def instructions(name, dtype, arity):
    """What the back end emits for one scalar op."""
    scalar = arithmetic.register_type(dtype)
    function = Function(Module(has_fma=True), "f", scalar, [scalar] * arity)
    arithmetic.apply(name, dtype, *function.parameters)
    found = Counter(
        re.findall(r"(?:= |@llvm\.)(fadd|fsub|fmul|fcmp|fma|fdiv|sqrt)[ .]", str(function))
    )
    flops = sum(FLOPS.get(opcode, 0) * count for opcode, count in found.items())
    return Counter(flop=flops, fdiv=found["fdiv"], sqrt=found["sqrt"])


class Tally(Reader):
    """Counts the operations of one iteration of a lowering rule."""

    def __init__(self, dtype):
        self.dtype, self.counts = dtype, Counter()

    def apply(self, name, *operands, **attrs):
        if name in loops.COSTS or name in ("add", "subtract", "multiply", "maximum", "minimum"):
            self.counts += instructions(name, self.dtype, len(operands))

    def load(self, value, index):
        pass

    def as_index(self, scalar):
        return 0

    def branch(self, nonnegative, then, otherwise):
        pass


def operations(graph, times=1, indices=None):
    """A loop whose sizes follow its index is counted at a few steps, evenly spread."""
    total, indices = Counter(), indices or {}

    def number(size):
        return max(dims.estimate(dims.substitute(size, indices)), 0)

    for node in graph.nodes:
        if node.regions:
            length, index = number(node.attrs.get("length", 1)), node.attrs.get("index")
            for part in range(SAMPLED_STEPS):
                step = int((part + 0.5) * length / SAMPLED_STEPS)
                own = {} if index is None else {dims.variable(index): step}
                total += operations(
                    node.attrs["body"], times * length / SAMPLED_STEPS, indices | own
                )
        elif node.op is whole_fft:  # by the customary count
            dtype, shape, _ = node.operands[0].type
            doublings = sum(math.log2(shape[axis]) for axis in node.attrs["axes"])
            total["flop", dtype] += times * 2.5 * math.prod(shape) * doublings
        elif node.operands and node.results and not is_free(node) and node.result.type.is_float:
            statement, tally = Statement(node, Target()), Tally(node.result.type.dtype)
            tally.run(node, (0,) * len(statement.domain))
            is_outer_product = node.attrs.get("depth") == 0
            adds = statement.fold and statement.fold.combine and not is_outer_product
            tally.counts["flop"] += bool(adds)
            for kind, count in tally.counts.items():
                total[kind, tally.dtype] += count * times * math.prod(map(number, statement.domain))
    return total


def operations_of(function, args):
    return operations(nt.inspect(function)(*args)["explicit_copies"].graph)


def bound(step, args):
    """The seconds, and whether "bytes" or "operations" decide them."""
    size = sum(array.nbytes for array in flatten((args, step(*args)))[0])
    total, data = nt.trace(np.sum), np.ones(size // 4, np.float32)
    units = Counter()
    for (kind, dtype), count in operations_of(step, args).items():
        units[kind == "flop"] += count / rate(kind, dtype)  # division and roots share a unit
    return max((least_seconds(lambda: total(data)), "bytes"), (max(units.values()), "operations"))
