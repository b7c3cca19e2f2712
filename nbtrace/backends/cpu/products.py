"""The outer part of a matrix product: cut it into tasks, and each task into blocks.

A block's panel of the right operand stays in the first-level cache while the left operand's rows
stream past it from the second.
"""

from collections.abc import Sequence

from nbtrace.backends.cpu import arithmetic
from nbtrace.backends.cpu.assembler import I64, POINTER, VOID, Function, Register
from nbtrace.backends.cpu.blocks import TILE_ROWS, Kind, block
from nbtrace.backends.cpu.frame import Frame
from nbtrace.backends.cpu.jit import Machine
from nbtrace.backends.cpu.packing import WIDEST_TRANSPOSE
from nbtrace.backends.layouts import LEFT, RIGHT, Axis, Layout, layout_of, offset
from nbtrace.ir import Graph, Node, dims
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.rewriting import free_symbols

# Half of a first-level cache of 32 KB, unless that would make a tile's inner loop too short.
PANEL_BYTES = 16 * 1024
LEAST_BLOCK_DEPTH = 128
MOST_BLOCK_DEPTH = 256

# These many rows of a block take at most 264 KB: half of a small second-level cache.
MOST_TASK_ROWS = 132
MOST_TASK_COLUMNS = 1024

# A task of a large product has several lower blocks, for which it packs the right operand once.
# Those panels then pass through the second-level cache too.
TALL_TASK = 768, 512
TALL_BLOCK_ROWS = 96
FEWEST_TALL_TERMS = 1 << 27

# A task of little depth writes no more than stays in the second-level cache for its epilogue.
SHALLOW_TASK_BYTES = 128 * 1024

# Smaller tasks pack their operands more often, so a product is cut no finer than this.
WANTED_TASKS = 8
LEAST_TASK_TERMS = 1 << 17

# Packing the left operand does not pay for so few panels of the right one.
FEW_PANELS = 2


def _kind(product: Node, layout: Layout, machine: Machine) -> Kind:
    dtype = product.operands[0].type.dtype
    vector = arithmetic.register_type(dtype, machine.vector_bytes // dtype.itemsize)
    _, m, n, _ = layout.sizes
    needed = -(-dims.estimate(n) // vector.lanes)
    vectors = min(4 if machine.vector_registers >= 32 else 2, 1 << (needed - 1).bit_length())
    last_rows = dims.round_up(m % TILE_ROWS or TILE_ROWS, 2) if isinstance(m, int) else TILE_ROWS
    last_vectors = needed % vectors or vectors if isinstance(n, int) else vectors
    *outer, depth = layout.depth
    # Rows that are contiguous along the depth are read where they lie, as are those read seldom.
    packs_left = depth.left_stride != 1 and needed > FEW_PANELS * vectors
    has_whole_runs = not outer or depth.extent % WIDEST_TRANSPOSE == 0
    along_depth = (has_whole_runs and depth[side] == 1 for side in (LEFT, RIGHT))
    return Kind(vector, vectors, dims.estimate(last_rows), last_vectors, packs_left, *along_depth)


def _block_depth(kind: Kind) -> int:
    fitting = PANEL_BYTES // (kind.columns * kind.vector.bits // 8)
    return min(max(fitting, LEAST_BLOCK_DEPTH), MOST_BLOCK_DEPTH)


def _evenly(size: int, most: int, multiple: int) -> int:
    """The length of the fewest equal pieces of at most about `most`."""
    return -(-size // (-(-size // most) * multiple)) * multiple


def _block_rows(task_rows: int) -> int:
    is_tall = task_rows > MOST_TASK_ROWS
    return _evenly(task_rows, TALL_BLOCK_ROWS, TILE_ROWS) if is_tall else task_rows


def choose_tile(product: Node, machine: Machine, has_epilogue: bool) -> Shape:
    """The rows, columns and depth of one task."""
    layout = layout_of(product)
    kind = _kind(product, layout, machine)
    batch, *sizes = map(dims.estimate, layout.sizes)
    units = [TILE_ROWS, kind.columns, _block_depth(kind)]
    limits = [MOST_TASK_ROWS, MOST_TASK_COLUMNS, sizes[2]]
    if has_epilogue and sizes[2] < LEAST_BLOCK_DEPTH:  # the result then takes much of the time
        row_bytes = min(sizes[1], MOST_TASK_COLUMNS) * kind.vector.bits // 8
        limits[0] = min(MOST_TASK_ROWS, SHALLOW_TASK_BYTES // row_bytes)
    is_large = dims.estimate(dims.product(sizes)) >= FEWEST_TALL_TERMS
    if is_large and min(sizes) >= 2 * TALL_BLOCK_ROWS:
        limits[:2] = TALL_TASK
    tile = [_evenly(*cut) for cut in zip(sizes, limits, units, strict=True)]
    # Halving the rows packs the right operand twice, and halving the columns the left one, if it is
    # packed at all. Halving the depth needs a second output, which is only cheap if that is small.
    appeal = [1, 1 if kind.packs_left else 4, 1 / 8 if isinstance(layout.sizes[3], int) else 0]
    while True:
        tasks = batch * dims.product(-(-size // cut) for size, cut in zip(sizes, tile, strict=True))
        terms = dims.product(map(min, sizes, tile))
        axes = [axis for axis in range(3) if tile[axis] > units[axis] and appeal[axis]]
        if (
            dims.estimate(tasks) >= WANTED_TASKS
            or dims.estimate(terms) < 2 * LEAST_TASK_TERMS
            or not axes
        ):
            break
        axis = max(axes, key=lambda axis: tile[axis] * appeal[axis])
        tile[axis] = -(-tile[axis] // (2 * units[axis])) * units[axis]
    depth = layout.sizes[3]
    return tile[0], tile[1], tile[2] if isinstance(depth, int) else depth


def depth_cuts(product: Node, tile: Shape) -> Dim:
    depth = dims.product(product.attrs["extents"][3])
    return dims.ceil_divide(depth, tile[2]) if isinstance(depth, int) else 1


def _grid(product: Node) -> Shape:
    """The number of tasks along the depth, the batch, the rows and the columns."""
    batch, m, n, _ = map(dims.product, product.attrs["extents"])
    tile = product.attrs["tile"]
    return (
        depth_cuts(product, tile),
        batch,
        dims.ceil_divide(m, tile[0]),
        dims.ceil_divide(n, tile[1]),
    )


def task_count(product: Node) -> Dim:
    return dims.product(_grid(product))


def task_place(product: Node) -> Shape:
    """Which cut of the depth, which of the batch, and which tile of rows and of columns."""
    return dims.unravel(product.attrs["task"], _grid(product))


def scratch_bytes(product: Node, machine: Machine) -> int:
    kind = _kind(product, layout_of(product), machine)
    rows, columns, _ = product.attrs["tile"]
    each = _block_rows(rows)
    lines = (columns if rows > each else kind.columns) + each * kind.packs_left
    return lines * _block_depth(kind) * product.operands[0].type.dtype.itemsize


def _depth_step(product: Node, kind: Kind, depth: Dim) -> int:
    """The depth of one block."""
    step = _block_depth(kind)
    is_whole = isinstance(depth, int) and product.attrs["tile"][2] >= depth
    return _evenly(dims.estimate(depth), step, WIDEST_TRANSPOSE) if is_whole else step


def kept_elements(product: Node, machine: Machine) -> int:
    """Of all the panels that one task packs from the right operand, whose sizes are known."""
    layout, (_, columns, depth) = layout_of(product), product.attrs["tile"]
    step = _depth_step(product, _kind(product, layout, machine), layout.sizes[3])
    return columns * dims.round_up(dims.minimum(depth, layout.sizes[3]), step)


def emit_product(
    frame: Frame, product: Node, pointers: Sequence[Register], scratch: Register, machine: Machine
) -> None:
    """One task of it, as a call of a function that products of the same layout share."""
    module, symbols = (
        frame.function.module,
        free_symbols(Graph("", product.operands, [product], ())),
    )
    parameters = [POINTER] * (1 + len(pointers)) + [I64] * len(symbols)
    function = Function(
        module, module.fresh_name("product"), VOID, parameters, attributes="noinline"
    )
    sizes = dict(zip(symbols, function.parameters[1 + len(pointers) :], strict=True))
    _emit_task(Frame(function, sizes), product, machine)
    function.finish()
    operands = scratch, *pointers, *(frame.symbols[symbol] for symbol in symbols)
    frame.function.call(VOID, module.shared(function).name, *operands)


def _emit_task(frame: Frame, product: Node, machine: Machine) -> None:
    function = frame.function
    scratch, left, right, out, *kept = function.parameters[: 1 + len(product.operands)]
    layout = layout_of(product)
    kind = _kind(product, layout, machine)
    scalar = kind.vector.scalar
    (batches, m, n, k), (tile_m, tile_n, tile_k) = layout.sizes, product.attrs["tile"]
    cut, batch, i, j = task_place(product)

    def table(axes: list[Axis], side: int, first: Dim, count: Register, room: int) -> Register:
        offsets, entry = function.allocate(I64, room), dims.symbol("entry")
        with function.loop(0, count) as position:
            frame.symbols[dims.variable(entry)] = position
            offsets.offset("i64", position).store(frame.scalar(offset(axes, side, first + entry)))
        return offsets

    height = frame.scalar(dims.minimum(tile_m, m - i * tile_m))
    width = frame.scalar(dims.minimum(tile_n, n - j * tile_n))
    rows = table(layout.rows, LEFT, i * tile_m, height, tile_m)
    columns = table(layout.columns, RIGHT, j * tile_n, width, tile_n)
    left = left.offset(scalar, frame.scalar(layout.left_start + offset(layout.batch, LEFT, batch)))
    right = right.offset(
        scalar, frame.scalar(layout.right_start + offset(layout.batch, RIGHT, batch))
    )
    out = out.offset(
        scalar, frame.scalar(((cut * batches + batch) * m + i * tile_m) * n + j * tile_n)
    )

    step, packs = _depth_step(product, kind, k), frame.scalar(product.attrs.get("packs", 0)) >= 0
    first, stop = frame.scalar(cut * tile_k), frame.scalar(dims.minimum((cut + 1) * tile_k, k))
    # At least one block, so that a product of depth 0 is still written.
    with function.loop(first, stop.intrinsic("smax", first + 1), step) as start:
        p = dims.symbol("p")
        frame.symbols[dims.variable(p)] = start
        depth = (stop - start).intrinsic("smin", step)
        depths = [table(layout.depth, side, p, depth, step) for side in (LEFT, RIGHT)]
        each = _block_rows(tile_m)
        panels = scratch.offset(scalar, each * _block_depth(kind) * kind.packs_left)
        if kept:
            own = frame.scalar(product.attrs["task"] * kept_elements(product, machine))
            panels = kept[0].offset(scalar, own + (start - first) * tile_n)
        with function.loop(0, height, each) as row:
            operands = [
                *(left, rows.offset("i64", row), depths[0], right, columns, depths[1]),
                *(out.offset(scalar, row * frame.scalar(n)), frame.scalar(n)),
                *((height - row).intrinsic("smin", each), width, depth, start > first),
                *(packs & row.eq(0), scratch, panels),
                function.integer(step if kept or tile_m > each else 0),
            ]
            function.call(VOID, block(function.module, kind), *operands)
