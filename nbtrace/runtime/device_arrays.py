"""Values on the GPU, and eager ops on them: each is a compiled program of one node.

A view is not computed. It is remembered, and becomes part of the program of the op that reads it,
so `x @ w.T + b` is two launches.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbtrace.backends.cuda.executable import Executable, Runner, downloaded, uploaded
from nbtrace.backends.cuda.pool import Memory
from nbtrace.backends.timings import Recorder
from nbtrace.core.primitive import CUDA, Primitive, Resident, on_host
from nbtrace.core.rules import View
from nbtrace.ir import Builder, Graph, Value, dims
from nbtrace.ir.dims import Expr, Variable
from nbtrace.ir.graph import Attrs, attribute_key
from nbtrace.ir.types import Type
from nbtrace.ops.chain import seed
from nbtrace.ops.effects import host_call
from nbtrace.ops.elementwise import copy, stop_gradient
from nbtrace.ops.reductions import broadcast
from nbtrace.ops.shapes import barrier, reshape
from nbtrace.passes.zero_guards import PRODUCTS
from nbtrace.runtime.compiler import Options, optimise
from nbtrace.runtime.devices import gpu

# A longer chain of views is computed. And beyond so many programs, the least used are forgotten.
MOST_VIEWS = 8
MOST_EAGER_PROGRAMS = 4096


class _Op:
    """A primitive with its attributes, as a key."""

    def __init__(self, primitive: Primitive, attrs: Attrs) -> None:
        self.primitive, self.attrs = primitive, attrs
        self._key = primitive, *((name, attribute_key(attrs[name])) for name in sorted(attrs))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Op) and self._key == other._key


# The type of what is in memory, and the views that are taken of it.
_Form = tuple[Type, tuple[_Op, ...]]


class DeviceArray(Resident):
    """Like any value it never changes, so arrays may share memory."""

    device = CUDA

    def __init__(self, type: Type, memory: Memory, form: _Form | None = None) -> None:
        self.type, self._state = type, (memory, form or (type, ()))

    @property
    def memory(self) -> Memory:
        """With the elements in row-major order."""
        if self._state[1][1]:
            self._state = _run(_Op(copy, {}), [self])[0]._state
        return self._state[0]

    def numpy(self) -> np.ndarray:
        with gpu() as device:
            return downloaded(device, self.memory.address, self.type)

    def copy(self) -> "DeviceArray":
        """In memory that no other library can change."""
        return self if self._state[0].owner is None else _run(_Op(copy, {}), [self])[0]

    def compute(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> list[Any]:
        if primitive in (copy, stop_gradient, barrier, seed):
            return [self]
        if primitive is host_call:
            return [*map(to_device, primitive.compute([*map(on_host, operands)], attrs))]
        if not isinstance(primitive.lowering, View):
            return _run(_Op(primitive, attrs), operands)
        type = primitive.infer(self.type, **attrs)
        assert isinstance(type, Type)
        memory, (stored, views) = self._state
        if len(views) == MOST_VIEWS:
            memory, stored, views = self.memory, self.type, ()
        if primitive is reshape and not views:
            return [DeviceArray(type, memory)]
        return [DeviceArray(type, memory, (stored, (*views, _Op(primitive, attrs))))]


def _unrepeated(array: np.ndarray) -> tuple[np.ndarray, _Form]:
    """A broadcast array is sent without its repetitions."""
    dtype = array.dtype.newbyteorder("=")
    part = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    if part.shape == array.shape:
        return array, (Type(dtype, array.shape), ())
    return part, (Type(dtype, part.shape), (_Op(broadcast, {"shape": array.shape}),))


def to_device(array: np.ndarray) -> DeviceArray:
    part, form = _unrepeated(array)
    with gpu() as device:
        return DeviceArray(form[0].with_shape(array.shape), uploaded(device, part), form)


def _run(op: _Op, operands: Sequence[DeviceArray | np.ndarray]) -> list[DeviceArray]:
    states = [x._state if isinstance(x, DeviceArray) else _unrepeated(x) for x in operands]
    starts: dict[Variable, int] = {}
    forms = tuple(
        (stored, tuple(_anywhere(view, starts) for view in views)) for _, (stored, views) in states
    )
    executable, used, types = _eager_program(_anywhere(op, starts), forms)
    runner = _runner(executable, *starts.items())
    return _results(runner, [states[p][0] for p in used], _result_types(runner, types))


@functools.cache
def _start(number: int) -> Expr:
    return dims.symbol("start")


def _anywhere(op: _Op, starts: dict[Variable, int]) -> _Op:
    """With symbols for where a slice starts, so that one kernel serves all batches of an array."""
    if "starts" not in op.attrs:
        return op
    symbols = tuple(_start(len(starts) + axis) for axis in range(len(op.attrs["starts"])))
    starts.update(zip(map(dims.variable, symbols), op.attrs["starts"], strict=True))
    return _Op(op.primitive, {**op.attrs, "starts": symbols})


@functools.lru_cache(MOST_EAGER_PROGRAMS)
def _runner(executable: Executable, *sizes: tuple[Variable, int]) -> Runner:
    return executable.with_sizes(dict(sizes))


@functools.lru_cache(MOST_EAGER_PROGRAMS)
def _eager_program(op: _Op, forms: tuple[_Form, ...]) -> tuple[Executable, list[int], list[Type]]:
    """It names no line of the user's, since it serves them all."""
    builder, inputs, operands = Builder(), [Value(stored) for stored, _ in forms], []
    for value, (_, views) in zip(inputs, forms, strict=True):
        for view in views:
            value = builder.emit(view.primitive, value, **view.attrs)
        if op.primitive in PRODUCTS and value.type.is_inexact:  # earlier ops may have left anything
            value = builder.emit(seed, value, is_finite=False)
        operands.append(value)
    if inlined := op.primitive.inlined:
        results: Sequence[Value] = builder.inline(inlined(**op.attrs), operands)
    else:
        results = builder.emit_all(op.primitive, operands, op.attrs)
    graph = Graph(op.primitive.name, inputs, builder.nodes, results)
    _, loops, used, _ = optimise(graph, Options(CUDA))
    assert loops
    return Executable(loops, len(used), gpu(), as_graph=False), used, [x.type for x in results]


def _result_types(runner: Runner, declared: Sequence[Type]) -> list[Type]:
    """The runner knows the sizes, and sees pairs where a result is `declared` complex."""
    pairs = zip(runner.results, declared, strict=True)
    return [Type(like.dtype, own.shape[: len(like.shape)]) for own, like in pairs]


def _results(runner: Runner, inputs: Sequence[Any], types: Sequence[Type]) -> list[DeviceArray]:
    try:
        return [*map(DeviceArray, types, runner(inputs))]
    finally:
        for x in inputs:
            if type(x) is Memory and x.owner is not None:
                with runner.device as device:
                    device.give_back(x)


class OnDevice:
    """A compiled program. Of a call's arrays it reads those at the positions `used`."""

    def __init__(
        self,
        program: Graph,
        used: Sequence[int],
        results: Sequence[Type],
        as_graph: bool,
        record: Recorder | None,
    ) -> None:
        self._executable = Executable(program, len(used), gpu(), as_graph, record)
        self._used, self._results = used, results
        self.is_from_disk = self._executable.is_from_disk

    def with_sizes(self, sizes: Mapping[Variable, int]) -> Callable[..., Sequence[DeviceArray]]:
        runner, used = self._executable.with_sizes(sizes), self._used
        types = _result_types(runner, self._results)

        def run(*arrays: DeviceArray | np.ndarray) -> list[DeviceArray]:
            inputs = [x.memory if type(x := arrays[at]) is DeviceArray else x for at in used]
            return _results(runner, inputs, types)

        return run
