"""The inner part of a matrix product: one block, from packed panels and a tile of registers."""

import itertools
from typing import NamedTuple

from nbtrace.backends.cpu.assembler import (
    BOOL,
    I64,
    POINTER,
    VOID,
    Function,
    Module,
    Register,
    Type,
    Variable,
)
from nbtrace.backends.cpu.frame import first_lanes, masked_load, masked_store, prefetch
from nbtrace.backends.cpu.packing import WIDEST_TRANSPOSE, at_most_last, entry, pack

# With 2 of 16 or 4 of 32 registers across, six rows leave just enough for the operands.
TILE_ROWS = 6


class Kind(NamedTuple):
    """A tile is `TILE_ROWS` by `vectors` registers of the type `vector`.

    Attributes:
        last_rows: Those of a smaller tile, which serves where no more are left.
        last_vectors: Likewise.
        is_left_along_depth: Whether its depth is contiguous in runs of `WIDEST_TRANSPOSE`.
        is_right_along_depth: Likewise. Packing then has to transpose it.
    """

    vector: Type
    vectors: int
    last_rows: int
    last_vectors: int
    packs_left: bool
    is_left_along_depth: bool
    is_right_along_depth: bool

    @property
    def columns(self) -> int:
        return self.vectors * self.vector.lanes


def block(module: Module, kind: Kind) -> str:
    """The name of a function that stores or adds an m by n block with depth k, which may be 0.

    Its panels of the right operand lie `panel_stride` apart, which may be 0. Unless it `packs`
    them, an earlier block has.
    """
    vector, scalar = kind.vector, kind.vector.scalar

    def emit(function: Function, *parameters: Register) -> None:
        left, rows, left_depths, right, columns, right_depths, *rest = parameters
        out, out_stride, m, n, k, adds, packs, packed, panels, panel_stride = rest
        if kind.packs_left:
            with function.loop(0, m, TILE_ROWS) as i:
                lines = rows.offset("i64", i), (m - i).intrinsic("smin", TILE_ROWS)
                operands = packed.offset(scalar, i * k), left, *lines, left_depths, k
                function.call(VOID, pack(module, vector, TILE_ROWS, False), *operands)
        with function.loop(0, n, kind.columns) as j:
            width = (n - j).intrinsic("smin", kind.columns)
            name = pack(module, vector, kind.columns, kind.is_right_along_depth)
            panel = panels.offset(scalar, j * panel_stride)
            with function.when(packs):
                lines = columns.offset("i64", j), width
                function.call(VOID, name, panel, right, *lines, right_depths, k)
            with function.loop(0, m, TILE_ROWS) as i:
                height = (m - i).intrinsic("smin", TILE_ROWS)
                source = packed.offset(scalar, i * k) if kind.packs_left else left
                place = out.offset(scalar, i * out_stride + j)

                def tile(size: int) -> Register:
                    last, whole = (
                        function.address_of(module.functions[_tile(module, kind, size, vectors)])
                        for vectors in (kind.last_vectors, kind.vectors)
                    )
                    return (width <= kind.last_vectors * vector.lanes).select(last, whole)

                chosen = (height <= kind.last_rows).select(tile(kind.last_rows), tile(TILE_ROWS))
                operands = source, rows.offset("i64", i), left_depths, panel, place, out_stride
                function.call(VOID, chosen, *operands, height, width, k, adds)

    name = "_".join(["block", vector.suffix, *(str(int(field)) for field in kind[1:])])
    return module.helper(name, [POINTER] * 7 + [I64] * 4 + [BOOL] * 2 + [POINTER] * 2 + [I64], emit)


def _tile(module: Module, kind: Kind, size: int, vectors: int) -> str:
    vector, scalar, lanes = kind.vector, kind.vector.scalar, kind.vector.lanes
    is_whole = (size, vectors) == (TILE_ROWS, kind.vectors)
    is_unrolled = is_whole and (kind.packs_left or kind.is_left_along_depth)

    def emit(function: Function, *parameters: Register) -> None:
        left, rows, depths, panel, out, out_stride, height, width, k, adds = parameters
        # Rows past the end repeat the last one, and are not stored.
        starts = [
            left.offset(scalar, r if kind.packs_left else entry(rows, at_most_last(height, r)))
            for r in range(size)
        ]
        sums = [[Variable(function.constant(vector, 0)) for _ in range(vectors)] for _ in starts]

        def step(p: Register, offset: Register) -> None:
            line = panel.offset(scalar, p * kind.columns)
            rights = [line.offset(scalar, v * lanes).load(vector) for v in range(vectors)]
            for start, row in zip(starts, sums, strict=True):
                factor = start.offset(scalar, offset).load(vector.widened(1)).splat(lanes)
                for total, right in zip(row, rights, strict=True):
                    total.set(factor.multiply_add(right, total.get()))

        def left_offset(p: Register) -> Register:
            return p * TILE_ROWS if kind.packs_left else entry(depths, p)

        # With fewer instructions, and no wait for the result's lines, a tile suffers less from
        # sharing its core. The smaller tiles run too seldom to repay the compile time.
        done = k & -WIDEST_TRANSPOSE if is_unrolled else function.integer(0)
        if is_unrolled:
            for r, v in itertools.product(range(size), range(vectors)):
                prefetch(out.offset(scalar, out_stride * r + v * lanes), writes=True)
            with function.loop(0, done, WIDEST_TRANSPOSE) as p:
                first, stride = left_offset(p), TILE_ROWS if kind.packs_left else 1
                for ahead in range(WIDEST_TRANSPOSE):
                    step(p + ahead, first + ahead * stride)
        with function.loop(done, k) as p:
            step(p, left_offset(p))

        def write(to: Register, stride: Register | int, adding: bool) -> None:
            for r, row in enumerate(sums):
                for v, total in enumerate(row):
                    place = to.offset(scalar, stride * r + v * lanes)
                    place.store(place.load(vector) + total.get() if adding else total.get())

        for whole in function.branches(height.eq(size) & width.eq(vectors * lanes)):
            if whole:
                for adding in function.branches(adds):
                    write(out, out_stride, adding)
            else:
                spare = function.allocate(vector, size * vectors)
                write(spare, vectors * lanes, adding=False)
                operands = out, out_stride, spare, function.integer(vectors * lanes)
                function.call(VOID, _copy_part(module, vector), *operands, height, width, adds)

    name = f"tile_{size}x{vectors}of{kind.vectors}x{vector.suffix}{'_packed' * kind.packs_left}"
    name += "_unrolled" * is_unrolled
    return module.helper(name, [POINTER] * 5 + [I64] * 4 + [BOOL], emit)


def _copy_part(module: Module, vector: Type) -> str:
    """For a tile that overhangs the result."""
    scalar, lanes = vector.scalar, vector.lanes

    def emit(function: Function, *parameters: Register) -> None:
        out, out_stride, tile, tile_stride, height, width, adds = parameters
        with function.loop(0, width, lanes) as column:
            mask = first_lanes(width - column, lanes)
            with function.loop(0, height) as row:
                place = out.offset(scalar, row * out_stride + column)
                value = Variable(tile.offset(scalar, row * tile_stride + column).load(vector))
                with function.when(adds):
                    value.set(value.get() + masked_load(place, vector, mask))
                for whole in function.branches(width - column >= lanes):
                    place.store(value.get()) if whole else masked_store(place, value.get(), mask)

    return module.helper(f"copy_part_{vector.suffix}", [POINTER, I64] * 2 + [I64, I64, BOOL], emit)
