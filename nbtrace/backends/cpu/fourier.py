"""Fourier transforms of short lines, with one line in each lane of a vector.

A task copies a vector of lines into its scratch, with the real and the imaginary parts apart and
the elements in digit-reversed order. There it runs Cooley and Tukey's passes in place, and then
copies the lines out. No pass moves anything between lanes, so each is plain scalar code on vectors.
The inverse transform is the same, with the two parts swapped on the way in and on the way out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbtrace.backends.cpu import arithmetic
from nbtrace.backends.cpu.assembler import I64, POINTER, VOID, Function, Module, Register, Type
from nbtrace.backends.cpu.frame import Frame, first_lanes, masked_load, masked_store
from nbtrace.backends.cpu.jit import Machine
from nbtrace.backends.cpu.packing import at_most_last, entry, transposed
from nbtrace.backends.cpu.parallelise import LEAST_TASK_WORK, MOST_TASKS
from nbtrace.backends.nests import map_steps
from nbtrace.ir import Builder, Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim
from nbtrace.ops.fourier import radices, unit_roots

# The squares that rows are transposed in have at most so many rows: one register each.
MOST_LANES = 16

# In the units of `loops.COSTS`, for each vector of complex numbers and each doubling of the length.
WORK_PER_ELEMENT = 24


class _Layout(NamedTuple):
    """Of some `matrices`, each with so many `lines` of one `length`, in `groups` of a vector."""

    vector: Type
    matrices: Dim
    lines: Dim
    length: int

    @property
    def groups(self) -> Dim:
        return dims.ceil_divide(self.lines, self.vector.lanes)


def _layout(node: Node, machine: Machine) -> _Layout:
    (axis,), (dtype, shape, _) = node.attrs["axes"], node.operands[0].type
    lanes = min(machine.vector_bytes // dtype.itemsize, MOST_LANES)
    vector = arithmetic.register_type(dtype, lanes)
    return _Layout(vector, shape[0], shape[3 - axis], dims.estimate(shape[axis]))


def fourier_tasks(graph: Graph, machine: Machine) -> Graph:
    """Put each transform in a kernel, with its tables and its scratch."""
    return map_steps(graph, {loops.fourier: lambda node: _in_kernel(node, machine)})


def _in_kernel(node: Node, machine: Machine) -> list[Node]:
    layout, dtype = _layout(node, machine), node.operands[0].type.dtype
    n, total = layout.length, layout.matrices * layout.groups
    work = WORK_PER_ELEMENT * n * n.bit_length()
    each = dims.maximum(dims.ceil_divide(total, MOST_TASKS), -(-12 * LEAST_TASK_WORK // work))
    outer, inner = Builder(), Builder()
    outer.location = inner.location = node.location
    roots = unit_roots(np.arange(n), n).view(float).astype(dtype)
    tables = [outer.emit(loops.table, value=x) for x in (roots, _reversed_digits(radices(n)))]
    buffers = [Value(x.type) for x in (*node.operands, *tables)]
    scratch = inner.emit(loops.alloc, dtype=dtype, shape=(n, 2, layout.vector.lanes))
    tasks, task = dims.ceil_divide(total, each), dims.symbol("task")
    split = {} if tasks == 1 else {"task": task, "tasks": tasks}
    part = (task * each, each) if split else (0, total)
    attrs = {**node.attrs, "part": part, "work": work * part[1]}
    inner.emit_all(loops.fourier, [*buffers, scratch], attrs)
    body = Graph("fft", buffers, inner.nodes, ())
    outer.emit_all(loops.kernel, [*node.operands, *tables], {"body": body, **split})
    return outer.nodes


def _reversed_digits(factors: Sequence[int]) -> np.ndarray:
    """Where each element of a line must start, for passes of these radices in turn."""
    return np.arange(math.prod(factors)).reshape(factors[::-1]).T.ravel()


def emit_fourier(frame: Frame, node: Node, pointers: Sequence[Register], machine: Machine) -> None:
    source, out, roots, places, scratch = pointers
    function, layout = frame.function, _layout(node, machine)
    module, (vector, _, lines, n), (axis,) = function.module, layout, node.attrs["axes"]
    (start, count), length = node.attrs["part"], function.integer(n)
    stop = dims.minimum(start + count, layout.matrices * layout.groups)
    with function.loop(frame.scalar(start), frame.scalar(stop)) as number:
        frame = frame.but(symbols=frame.symbols | {dims.variable(at := dims.symbol("at")): number})
        matrix, group = dims.unravel(at, (layout.matrices, layout.groups))
        first = group * vector.lanes

        def copy(array: Register, in_rows: bool, inwards: bool) -> None:
            offset = 2 * (matrix * lines * n + first * (n if in_rows else 1))
            name = _copier(module, vector, in_rows, inwards, node.attrs["inverse"])
            sizes = length, frame.scalar(lines), frame.scalar(lines - first)
            start = array.offset(vector.scalar, frame.scalar(offset))
            function.call(VOID, name, start, scratch, places, *sizes)

        copy(source, axis == 2, inwards=True)
        span = 1
        for radix in radices(n):
            sizes = map(function.integer, (span, n // (span * radix)))
            function.call(VOID, _pass(module, vector, radix, span > 1), scratch, roots, *sizes)
            span *= radix
        copy(out, axis == 2 and not node.attrs.get("turns"), inwards=False)


# Copying


def _copier(module: Module, vector: Type, in_rows: bool, inwards: bool, inverse: bool) -> str:
    """The name of a function that copies a vector of lines, of which fewer may be `left`."""
    lanes, scalar = vector.lanes, vector.scalar

    def emit(function: Function, array: Register, *parameters: Register) -> None:
        scratch, places, n, lines, left = parameters

        def parts(position: Register) -> list[Register]:
            place = entry(places, position) if inwards else position
            real = scratch.offset(scalar, place * (2 * lanes))
            return [real, real.offset(scalar, lanes)][:: -1 if inverse else 1]

        def move(pointer: Register, mask: Register | None, value: Register | None) -> Register:
            if value is None:
                return pointer.load(wide) if mask is None else masked_load(pointer, wide, mask)
            pointer.store(value) if mask is None else masked_store(pointer, value, mask)
            return value

        def columns(position: Register, mask: Register | None) -> None:
            pointer, (x, y) = array.offset(scalar, position * lines * 2), parts(position)
            if inwards:
                pairs = move(pointer, mask, None)
                for at, part in enumerate((x, y)):
                    part.store(pairs.shuffle(range(at, 2 * lanes, 2)))
            else:
                order = [part * lanes + lane for lane in range(lanes) for part in (0, 1)]
                move(pointer, mask, x.load(vector).shuffle(order, y.load(vector)))

        def rows(position: Register, mask: Register | None) -> None:
            """A square of floats. Past the last line and the last element, it repeats those."""
            pointers = [start.offset(scalar, position * 2) for start in starts]
            steps = (position + step for step in range(lanes // 2))
            own = [x for at in steps for x in parts(at if mask is None else at_most_last(n, at))]
            if inwards:
                square = transposed([move(pointer, mask, None) for pointer in pointers])
                for part, value in reversed([*zip(own, square, strict=True)]):
                    part.store(value)
            else:
                square = transposed([part.load(vector) for part in own])
                for pointer, value in zip(pointers, square, strict=True):
                    move(pointer, mask, value)

        wide = vector if in_rows else vector.widened(2 * lanes)
        if in_rows:
            starts = [array.offset(scalar, at_most_last(left, i) * n * 2) for i in range(lanes)]
            with function.loop(0, whole := n & -(lanes // 2), lanes // 2) as position:
                rows(position, None)
            with function.when(whole < n):
                rows(whole, first_lanes((n - whole) * 2, lanes))
            return
        for is_whole in function.branches(left >= lanes):
            mask = None if is_whole else first_lanes(left * 2, 2 * lanes)
            with function.loop(0, n) as position:
                columns(position, mask)

    name = f"fft_{'from' if inwards else 'to'}_{'rows' if in_rows else 'columns'}_{vector.suffix}"
    return module.helper(name + "_swapped" * inverse, [POINTER] * 3 + [I64] * 3, emit)


# Arithmetic


class _Complex(NamedTuple):
    x: Register
    y: Register

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.x + other.x, self.y + other.y)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.x - other.x, self.y - other.y)

    def times(self, x: Register | float, y: Register | float) -> "_Complex":
        return _Complex(self.x.multiply_add(x, -(self.y * y)), self.x.multiply_add(y, self.y * x))

    def turned(self, power: int, count: int) -> "_Complex":
        """Times a root of unity. A quarter turn takes no product."""
        if 4 * power in (0, count):
            return _Complex(self.y, -self.x) if power else self
        root = complex(unit_roots(np.array(power), count))
        return self.times(root.real, root.imag)


def _pass(module: Module, vector: Type, radix: int, is_turned: bool) -> str:
    """The name of a function that joins each `radix` transforms of length `span` into one."""
    lanes, scalar = vector.lanes, vector.scalar

    def emit(function: Function, scratch: Register, roots: Register, *sizes: Register) -> None:
        span, blocks = sizes
        with function.loop(0, blocks) as block, function.loop(0, span) as k:
            places = (block * span * radix + k + span * q for q in range(radix))
            reals = [scratch.offset(scalar, place * (2 * lanes)) for place in places]
            values = [_Complex(x.load(vector), x.offset(scalar, lanes).load(vector)) for x in reals]
            for q in range(1, radix * is_turned):
                root = roots.offset(scalar, k * blocks * (2 * q))
                parts = (root.offset(scalar, at).load(vector.widened(1)) for at in (0, 1))
                values[q] = values[q].times(*(part.splat(lanes) for part in parts))
            for real, value in zip(reals, _transform(values), strict=True):
                real.store(value.x)
                real.offset(scalar, lanes).store(value.y)

    name = f"fft_radix{radix}{'_turned' * is_turned}_{vector.suffix}"
    return module.helper(name, [POINTER] * 2 + [I64] * 2, emit)


def _transform(values: Sequence[_Complex]) -> list[_Complex]:
    """Of a few numbers in registers: a power of two, or an odd prime."""
    count = len(values)
    if count % 2 == 0:
        even, odd = _transform(values[::2]), _transform(values[1::2])
        odd = [x.turned(k, count) for k, x in enumerate(odd)]
        return [*map(_Complex.plus, even, odd), *map(_Complex.minus, even, odd)]
    # The elements j and -j share a cosine and a sine, and so do the results k and -k.
    half = range(1, count // 2 + 1)
    sums, gaps = (
        [join(values[j], values[-j]) for j in half] for join in (_Complex.plus, _Complex.minus)
    )
    results = [values[0]] * count
    for k in half:
        results[0] = results[0].plus(sums[k - 1])
        roots = unit_roots(k * np.array(half), count)
        cosines, sines = _weighted(sums, roots.real, values[0]), _weighted(gaps, roots.imag, None)
        turned = _Complex(-sines.y, sines.x)
        results[k], results[-k] = cosines.plus(turned), cosines.minus(turned)
    return results


def _weighted(values: Sequence[_Complex], weights: np.ndarray, total: _Complex | None) -> _Complex:
    for value, weight in zip(values, weights, strict=True):
        own = zip(value, total or (None, None), strict=True)
        total = _Complex(*(x * weight if t is None else x.multiply_add(weight, t) for x, t in own))
    assert total
    return total
