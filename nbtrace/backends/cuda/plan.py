"""A program at given sizes, as the flat list of steps that the host has to queue.

Every argument of every step is one word: the address of a *base* plus a constant. A call has only
to give the bases, and one NumPy expression then yields all the arguments. Only a program whose data
decide what is launched has its steps worked out one by one, during the call.
"""

import copy
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.backends.cuda.device import Launch, Loaded, Multiply, Step, Transform
from nbtrace.backends.cuda.pool import Memory
from nbtrace.backends.cuda.printer import ARRAY, Source, kernel_checks, kernel_symbols, needs_status
from nbtrace.backends.cuda.products import for_blas
from nbtrace.backends.failures import failure
from nbtrace.backends.layouts import layout_of
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim, Variable
from nbtrace.ir.types import INDEX, Type
from nbtrace.passes.buffer_planning import ARENA, HEAP, bytes_needed, late_symbols

# The code of the first check that failed, or 0, and two details for its message.
STATUS = Type(INDEX, (3,))

# The first bases. The program's buffers follow, and then its tables.
_ZERO, _ARENA, _FIRST_BUFFER = range(3)

_Word = tuple[int, int]


class HostCall(NamedTuple):
    """`words` are the addresses of its buffers."""

    node: Node
    types: list[Type]
    sizes: Mapping[Variable, int]
    words: np.ndarray


class Kernel:
    """What is known of a kernel whatever the sizes."""

    def __init__(self, node: Node, source: Source, loaded: Loaded, checks: Sequence[Node]) -> None:
        self.source, self.loaded, self.symbols = source, loaded, kernel_symbols(node)
        own = kernel_checks(node)
        self.needs_status, self.first_code = (
            needs_status(node),
            checks.index(own[0]) + 1 if own else 0,
        )


class Arguments:
    """The words of one call at a time, and the steps that read them.

    Attributes:
        stages: Runs of steps for the device, and the calls to the host between them.
    """

    def __init__(self, bases: np.ndarray, constants: np.ndarray, steps: Sequence[Any]) -> None:
        self._bases, self._constants = bases, constants
        self._addresses: list[int] = []
        self._words = np.zeros(len(bases), np.int64)
        self._pointers = self._words.ctypes.data + 8 * np.arange(len(bases), dtype=np.int64)
        self.stages: list[list[Step] | HostCall] = []
        first = self._pointers.ctypes.data
        for step, start, stop in steps:
            step = step._replace(words=self._words[start:stop])
            if isinstance(step, Launch):
                step = step._replace(pointers=first + 8 * start)
            if isinstance(step, HostCall):
                self.stages.append(step)
            elif self.stages and isinstance(self.stages[-1], list):
                self.stages[-1].append(step)
            else:
                self.stages.append([step])

    def bind(self, arena: int, buffers: Sequence[int]) -> None:
        if (addresses := [0, arena, *buffers]) != self._addresses:
            self._addresses = addresses
            np.add(np.array(addresses, np.int64)[self._bases], self._constants, self._words)


class Plan:
    """
    Attributes:
        types: Of the program's buffers.
        status_offset: Where in the arena the status lies, after all intermediates.
    """

    def __init__(
        self,
        program: Graph,
        kernels: Mapping[Node, Kernel],
        tables: Sequence[Node],
        sizes: Mapping[Variable, int],
    ) -> None:
        self._kernels, self._sizes = kernels, dict(sizes)
        self.types = [self._type(value) for value in program.inputs]
        self.status_offset = self._size(bytes_needed(program, ARENA))
        self.arena_bytes = self.status_offset + dims.estimate(STATUS.nbytes)
        buffers = [*program.inputs, *(node.result for node in tables)]
        self._places = {value: (base, 0) for base, value in enumerate(buffers, _FIRST_BUFFER)}
        self._program, self.is_fixed = program, not late_symbols(program)
        self._fixed = _packed(self._region(program) if self.is_fixed else ())

    def arguments(self) -> Arguments:
        return Arguments(*self._fixed)

    def stages(
        self,
        arena: int,
        buffers: Sequence[int],
        fetch: Callable[[int, Type], int],
        allocate: Callable[[int], Memory],
    ) -> Iterator[Any]:
        """One step at a time. Each must be queued before the next is asked for."""
        addresses, heap, own = [0, arena, *buffers], {}, copy.copy(self)
        own._places, own._sizes = dict(self._places), dict(self._sizes)
        for step, words in own._region(self._program):
            if not isinstance(step, Node):
                arguments = Arguments(*_packed([(step, words)]))
                arguments.bind(arena, buffers)
                yield from arguments.stages
            elif step.op is loops.read:
                (base, offset), symbol = words[0], dims.variable(step.attrs["symbol"])
                own._sizes[symbol] = fetch(addresses[base] + offset, step.operands[0].type)
            else:
                heap[step] = allocate(own._size(step.result.type.nbytes))
                own._places[step.result] = _ZERO, heap[step].address

    def _size(self, dim: Dim) -> int:
        return dim if isinstance(dim, int) else dims.evaluate(dim, self._sizes)

    def _type(self, buffer: Value) -> Type:
        return Type(buffer.type.dtype, tuple(map(self._size, buffer.type.shape)))

    def _moved(self, buffer: Value, offset: Dim) -> _Word:
        base, start = self._places[buffer]
        return base, start + self._size(offset)

    def _region(self, graph: Graph) -> Generator[tuple[Any, list[_Word]], None, bool]:
        """Steps, and the nodes that only a call can carry out. Returns whether a loop goes on."""
        unbound: Any = None
        for node in graph.nodes:
            attrs = node.attrs
            if node.op is loops.read or attrs.get("space") == HEAP:
                yield node, [self._places[operand] for operand in node.operands]
            elif node.op is loops.leave and self._size(attrs["nonnegative"]) < 0:
                return False
            elif node.op is loops.stop and self._size(attrs["nonnegative"]) < 0:
                raise failure(node, [self._size(attrs["detail"])])
            elif node.op is loops.alloc:
                self._places[node.result] = _ARENA, self._size(attrs["offset"])
            elif node.op is loops.subview:
                offset = attrs["at"] * node.result.type.nbytes
                self._places[node.result] = self._moved(node.operands[0], offset)
            elif node.op is loops.choose:
                chosen = node.operands[self._size(attrs["nonnegative"]) < 0]
                self._places[node.result] = self._places[chosen]
            elif node.op is loops.for_:
                for index in range(self._size(attrs["extent"])):
                    self._sizes[dims.variable(attrs["index"])] = index
                    if not (yield from self._region(attrs["body"])):
                        break
            elif node.op is loops.host:
                step = HostCall(node, [*map(self._type, node.operands)], dict(self._sizes), unbound)
                yield step, [self._places[operand] for operand in node.operands]
            elif node.op is loops.product:
                yield self._multiply(node)
            elif node.op is loops.fourier and self._size(node.operands[0].type.size):
                yield self._transform(node), [self._places[operand] for operand in node.operands]
            elif node.op is loops.kernel and (blocks := self._size(attrs["tasks"])):
                kernel = self._kernels[node]
                yield Launch(node, kernel.loaded, blocks, unbound, 0), self._words(node, kernel)
        return True

    def _words(self, node: Node, kernel: Kernel) -> list[_Word]:
        words: list[_Word] = []
        for buffer, parameter in zip(node.operands, kernel.source.parameters, strict=False):
            place = self._places[buffer]
            words += _array(place, self._type(buffer)) if parameter.kind == ARRAY else [place]
        words += [(_ZERO, self._sizes[symbol]) for symbol in kernel.symbols]
        if kernel.needs_status:
            words += [*_array((_ARENA, self.status_offset), STATUS), (_ZERO, kernel.first_code)]
        return words

    def _transform(self, node: Node) -> Transform:
        """Its axes are the last ones, before that of the two parts."""
        type, first = self._type(node.operands[0]), node.attrs["axes"][0]
        shape: Any = type.shape
        unbound: Any = None
        batch, inverse = math.prod(shape[:first]), node.attrs["inverse"]
        return Transform(node, type.dtype, shape[first:-1], batch, inverse, unbound)

    def _multiply(self, product: Node) -> tuple[Multiply, list[_Word]]:
        """The transpose of the result is the product of the transposes, in reverse."""
        described, (left, right, out) = for_blas(product), product.operands
        assert described
        (second, first), dtype = described, out.type.dtype
        batch, m, n, k = map(self._size, layout_of(product).sizes)
        words = [
            self._moved(x, y.start * dtype.itemsize) for x, y in [(right, first), (left, second)]
        ]
        unbound: Any = None
        step = Multiply(
            product,
            dtype,
            transposes=(first.is_transposed, second.is_transposed),
            sizes=(n, m, k, batch),
            leading=(self._size(first.leading), self._size(second.leading), n),
            strides=(self._size(first.stride), self._size(second.stride), m * n),
            words=unbound,
        )
        return step, [*words, self._places[out]]


def _packed(steps: Iterable[tuple[Any, list[_Word]]]) -> tuple[np.ndarray, np.ndarray, list[Any]]:
    """All words' bases and constants, and each step with the range of its own."""
    words: list[_Word] = []
    ranges = []
    for step, own in steps:
        ranges.append((step, len(words), len(words) + len(own)))
        words += own
    bases, constants = np.array(words, np.int64).reshape(-1, 2).T.copy()
    return bases, constants, ranges


def _array(data: _Word, type: Type) -> list[_Word]:
    """numba's record of a one-dimensional array: owners, size, item size, data, shape, stride."""
    count, itemsize = (_ZERO, dims.estimate(type.size)), (_ZERO, type.dtype.itemsize)
    return [(_ZERO, 0), (_ZERO, 0), count, itemsize, data, count, itemsize]
