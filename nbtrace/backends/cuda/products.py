"""Matrix products: a plain nest for small ones, cuBLAS for large ones, and tiles for the rest.

A block is a square of threads, and computes one tile of the result. Step by step along the depth,
it copies a slab of each operand to shared memory, reading through any view. Each thread then adds
to the few rows by few columns that it holds in registers.
"""

import math
from collections import Counter
from typing import NamedTuple

from nbtrace.backends.cuda.code import DECLARATIONS, REGISTERS, SHARED, Code, as_kernel, at_address
from nbtrace.backends.cuda.distribute import combined
from nbtrace.backends.cuda.epilogues import Epilogue, taken_by
from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.layouts import LEFT, RIGHT, Axis, Layout, layout_of, offset
from nbtrace.backends.nests import with_body
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim

# What one term of a plain nest costs, in the units of `loops.COSTS`.
TERM_COST = 7

# With fewer terms a product takes no longer than its launch, whoever wrote the kernel.
FEWEST_BLAS_TERMS = 1 << 22

# The bytes of a thread's part of one row or column: 8 by 8 floats take 64 of its 255 registers.
MOST_HELD_BYTES = 32

# If there are too few tiles, the depth is cut too, into pieces of at least so many slabs.
FEWEST_SLABS = 16


class Gemm(NamedTuple):
    """An operand as BLAS takes it. Its matrices are in column order, and so ours transposed."""

    start: Dim
    is_transposed: bool
    leading: Dim
    stride: Dim


def products(graph: Graph, machine: Machine) -> Graph:
    users = Counter(x for node in graph.walk() for x in {*node.operands})
    allocated = {node.result for node in graph.nodes if node.op is loops.alloc}
    nodes: list[Node] = []
    pending = list(reversed(graph.nodes))
    while pending:
        node = pending.pop()
        if node.op is loops.for_:
            nodes.append(with_body(node, products(node.attrs["body"], machine).nodes))
        elif node.op is loops.product:
            while pending and pending[-1].op in DECLARATIONS:
                nodes.append(pending.pop())
            out = node.operands[2]
            is_own = out in allocated and users[out] == 2
            nodes += _generated(node, machine, pending, is_stored=not is_own)
        else:
            nodes.append(node)
    return graph.replace(nodes=nodes)


def _generated(product: Node, machine: Machine, pending: list[Node], is_stored: bool) -> list[Node]:
    """The last of the `pending` steps comes next, and is taken off if it joins the product."""
    layout = layout_of(product)
    terms = dims.product(layout.sizes)
    if isinstance(terms, int) and terms * TERM_COST <= machine.small_work:
        return [_nest(product, layout)]
    if machine.has_blas and dims.estimate(terms) >= FEWEST_BLAS_TERMS and for_blas(product):
        return [product]
    if epilogue := taken_by(product, pending[-1], is_stored) if pending else None:
        pending.pop()
    return _Tiled(product, layout, machine).nodes(epilogue or Epilogue(product.operands[2]))


def for_blas(product: Node) -> tuple[Gemm, Gemm] | None:
    """The left and the right operand, unless one is a view that BLAS cannot describe."""
    layout = layout_of(product)
    if len(layout.batch) > 1 or any(len(group) != 1 for group in layout[3:]):
        return None

    def described(side: int, rows: Axis, columns: Axis) -> Gemm | None:
        stride = layout.batch[0][side] if layout.batch else 0
        for is_transposed, (outer, inner) in enumerate([(rows, columns), (columns, rows)]):
            bounds = outer[side] - inner.extent, inner.extent - 1, stride
            if inner[side] == 1 and all(map(dims.is_nonnegative, bounds)):
                start = layout.left_start if side == LEFT else layout.right_start
                return Gemm(start, bool(is_transposed), outer[side], stride)
        return None

    left = described(LEFT, layout.rows[0], layout.depth[0])
    right = described(RIGHT, layout.depth[0], layout.columns[0])
    return (left, right) if left and right else None


def _element(code: Code, product: Node, layout: Layout, side: int, *position: Dim) -> Value:
    """Of an operand, at a position in the batch, in its rows or columns, and along the depth."""
    buffer, start, lines = (
        (product.operands[0], layout.left_start, layout.rows)
        if side == LEFT
        else (product.operands[1], layout.right_start, layout.columns)
    )
    groups = zip((layout.batch, lines, layout.depth), position, strict=True)
    address = start + dims.total(offset(axes, side, at) for axes, at in groups)
    return code.load(buffer, at_address(buffer, address))


def _nest(product: Node, layout: Layout) -> Node:
    code, out = Code(product.location), product.operands[2]
    with code.loop(out.type.size) as position:
        batch, row, column = dims.unravel(position, layout.sizes[:3])
        total = code.accumulator((), out.type.dtype, "add")
        with code.loop(layout.sizes[3], loops.REDUCTION, dims.symbol("k")) as depth:
            left = _element(code, product, layout, LEFT, batch, row, depth)
            right = _element(code, product, layout, RIGHT, batch, column, depth)
            code.accumulate(total, code.apply("multiply", left, right), (), "add")
        code.store(out, code.load(total), dims.unravel(position, out.type.shape))
    return as_kernel("product", code.nodes, product.location)


class _Tiled:
    def __init__(self, product: Node, layout: Layout, machine: Machine) -> None:
        self._product, self._layout, self._code = product, layout, Code(product.location)
        self._side = side = math.isqrt(machine.most_threads)
        self._dtype = product.operands[2].type.dtype
        batch, *sizes, depth = map(dims.estimate, layout.sizes)
        most = MOST_HELD_BYTES // self._dtype.itemsize
        held = [min(most, 1 << (-(-size // side) - 1).bit_length()) for size in sizes]
        wanted = max(machine.wanted_threads // machine.most_threads // 8, 1)
        most_cuts = max(depth // (FEWEST_SLABS * side), 1)

        def tiles() -> int:
            return batch * math.prod(-(-n // (side * h)) for n, h in zip(sizes, held, strict=True))

        while tiles() * most_cuts < wanted and math.prod(held) > 4:
            held[held.index(max(held))] //= 2
        self._held = held
        # A cut costs a second launch.
        self._cuts = min(most_cuts, -(-wanted // tiles())) if 4 * tiles() <= wanted else 1
        self._block, self._thread = dims.symbol("block"), dims.symbol("thread")

    def nodes(self, epilogue: Epilogue) -> list[Node]:
        size, location = epilogue.out.type.size, self._product.location
        if self._cuts == 1:
            return [self._kernel(epilogue)]
        steps, code = Code(location), Code(location)
        partials = steps.alloc(self._dtype, (self._cuts, size))
        with code.loop(size) as position:
            epilogue.emit(code, combined(code, partials, (position,), "add"), (position,), (size,))
        combining = as_kernel("combine", code.nodes, location)
        return [*steps.nodes, self._kernel(Epilogue(partials)), combining]

    def _kernel(self, epilogue: Epilogue) -> Node:
        code, side, (rows, columns) = self._code, self._side, self._held
        batches, m, n, k = self._layout.sizes
        grid = (self._cuts, batches, *map(dims.ceil_divide, (m, n), (side * rows, side * columns)))
        cut, batch, i, j = dims.unravel(self._block, grid)
        down, across = dims.unravel(self._thread, (side, side))
        zero = code.constant(self._dtype.type(0))

        sums = code.alloc(self._dtype, (rows, columns), space=REGISTERS)
        with code.loop(rows) as r, code.loop(columns) as c:
            code.store(sums, zero, (r, c))
        # The odd length keeps a transposing store from hitting one bank of shared memory.
        left, right = (
            code.alloc(self._dtype, (side, side * held + 1), space=SHARED) for held in self._held
        )
        slabs = dims.ceil_divide(dims.ceil_divide(k, side), self._cuts)
        with code.loop(slabs, loops.SEQUENTIAL, dims.symbol("slab")) as slab:
            depth = (cut * slabs + slab) * side
            is_whole = slabs * self._cuts * side == k
            self._copy(left, LEFT, batch, i * side * rows, depth, is_whole)
            self._copy(right, RIGHT, batch, j * side * columns, depth, is_whole)
            code.emit_all(loops.sync, (), {})
            with code.loop(side, loops.REDUCTION) as p, code.loop(rows) as r:
                factor = code.load(left, (p, down + side * r))
                with code.loop(columns) as c:
                    other, old = code.load(right, (p, across + side * c)), code.load(sums, (r, c))
                    code.store(sums, code.apply("multiply_add", factor, other, old), (r, c))
            code.emit_all(loops.sync, (), {})

        with code.loop(rows) as r, code.loop(columns) as c:
            row, column = (i * rows + r) * side + down, (j * columns + c) * side + across
            position, sizes = (cut, batch, row, column), (self._cuts, batches, m, n)
            with code.when(self._room(m, rows, row), self._room(n, columns, column)):
                epilogue.emit(code, code.load(sums, (r, c)), position, sizes)
        attrs = {"task": self._block, "tasks": dims.product(grid), "thread": self._thread}
        return as_kernel("product", code.nodes, code.location, **attrs, threads=side * side)

    def _room(self, size: Dim, held: int, position: Dim) -> Dim:
        """Not negative where a position is within a size."""
        return 0 if size % (held * self._side) == 0 else size - 1 - position

    def _copy(
        self, slab: Value, side: int, batch: Dim, first: Dim, start: Dim, is_whole: bool
    ) -> None:
        """Neighbouring threads go along whichever way the operand is contiguous."""
        code, layout, held = self._code, self._layout, self._held[side - 1]
        line, depth = dims.unravel(self._thread, (self._side, self._side))
        if layout.depth[-1][side] != 1:
            line, depth = depth, line
        with code.loop(held) as step:
            line += step * self._side
            conditions = [self._room(layout.sizes[side], held, first + line)]
            conditions += [0 if is_whole else layout.sizes[3] - 1 - start - depth]
            value = code.alloc(self._dtype, (), space=REGISTERS)
            code.store(value, code.constant(self._dtype.type(0)))
            with code.when(*conditions):
                position = batch, first + line, start + depth
                code.store(value, _element(code, self._product, layout, side, *position))
            code.store(slab, code.load(value), (depth, line))
