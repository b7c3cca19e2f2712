"""A compiled program, and `call`, the primitive that runs one. Its backward is another `call`."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from nbtrace.autodiff.partition import Backward, Differentiated
from nbtrace.backends.cpu.executable import Executable
from nbtrace.backends.numpy import Interpreted
from nbtrace.core.primitive import Array, Primitive, Sample, type_of
from nbtrace.core.rules import Custom, Pullback
from nbtrace.core.staging import stage
from nbtrace.ir import Graph, Value
from nbtrace.ir.dims import Variable
from nbtrace.ir.rewriting import substitute_sizes
from nbtrace.ops.elementwise import exp, multiply
from nbtrace.ops.sampling import Generator, draw
from nbtrace.runtime import threads
from nbtrace.runtime.compiler import Options, optimise

Sizes = Mapping[Variable, int]
Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


@dataclass
class Stats:
    """What a traced function has done so far."""

    calls: int = 0
    traces: int = 0
    compiles: int = 0  # programs sent to LLVM
    cache_hits: int = 0  # programs loaded from disk
    fallbacks: int = 0


class Program:
    """A traced graph, which is compiled when it is first run and differentiated when first asked.

    The graph stays as it was traced: a simplification that keeps values need not keep derivatives.
    """

    def __init__(self, graph: Graph, options: Options, stats: Stats) -> None:
        self.graph, self._options, self._stats = graph, options, stats
        self._lock = threading.RLock()
        self._compiled: tuple[Executable | Interpreted, list[int]] | None = None
        self._derivatives: dict[tuple[bool, ...], _Derivative] = {}

    def related(self, graph: Graph) -> "Program":
        return Program(graph, self._options, self._stats)

    def runner(self, sizes: Sizes) -> Runner:
        """A function from arrays of the inputs' types, in any layout, to fresh results."""
        with self._lock:
            executable, used = self._compiled = self._compiled or self._compile()
        run = executable.with_sizes(sizes)
        return lambda arrays: run([_dense(arrays[position]) for position in used])

    def _compile(self) -> tuple[Executable | Interpreted, list[int]]:
        arrays, loops = optimise(self.graph, self._options)
        positions = {value: position for position, value in enumerate(self.graph.inputs)}
        used = [positions[value] for value in arrays.inputs]
        if loops is None:
            return Interpreted(arrays), used
        executable = Executable(loops, len(used), threads.borrow, threads.give_back)
        self._stats.compiles += 1
        return executable, used

    def derivative(self, needed: tuple[bool, ...]) -> "_Derivative":
        with self._lock:
            if needed not in self._derivatives:
                self._derivatives[needed] = _Derivative(self, needed)
            return self._derivatives[needed]


def _dense(array: np.ndarray) -> np.ndarray:
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


class _Derivative:
    def __init__(self, program: Program, needed: tuple[bool, ...]) -> None:
        self._differentiated = Differentiated(program.graph, needed)
        self.forward = program.related(self._differentiated.forward)
        self.backward = functools.cache(self._backward)

    def _backward(self, present: tuple[bool, ...]) -> tuple[Program, Backward]:
        backward = self._differentiated.backward(present)
        return self.forward.related(backward.graph), backward


def _linearize(
    operands: Sequence[Array], needed: Sequence[bool], *, program: Program, sizes: Sizes
) -> tuple[list[Array], Pullback]:
    """Saved values are results of the forward call, so they have derivatives of their own."""
    derivative, count = program.derivative(tuple(needed)), len(program.graph.outputs)
    outputs = call(*operands, program=derivative.forward, sizes=sizes)

    def pullback(cotangents: Sequence[Array | None]) -> list[Array | None]:
        present = tuple(cotangent is not None for cotangent in cotangents)
        compiled, backward = derivative.backward(present)
        inputs = [*operands, *outputs[count:], *compress(cotangents, present)]
        return backward.spread(call(*inputs, program=compiled, sizes=sizes))

    return outputs[:count], pullback


def _samples(rng: Generator) -> Iterator[Sample]:
    x = draw(rng, 21)
    graph, _ = stage("f", lambda x: [multiply(exp(x), x), exp(x)], [Value(type_of(x))])
    yield [x], {"program": Program(graph, Options(), Stats()), "sizes": {}}


call = Primitive(
    "call",
    infer=lambda *operands, program, sizes: [
        output.type for output in substitute_sizes(program.graph, sizes).outputs
    ],
    evaluate=lambda *operands, program, sizes: program.runner(sizes)(operands),
    derivative=Custom(_linearize),
    samples=_samples,
    variadic=True,
    inlined=lambda *, program, sizes: substitute_sizes(program.graph, sizes),
)
