"""The inner part of a matrix product: one block, from packed panels and a tile of registers.

Operands are reached through tables of offsets, element (i, k) being at `rows[i] + depths[k]`. So
any strided view serves, a convolution's windows among them, and one copy of this code serves all
of a program's products.
"""

from collections.abc import Callable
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
from nbtrace.backends.cpu.frame import masked_load

# With 2 of 16 or 4 of 32 registers across, six rows leave just enough for the operands.
TILE_ROWS = 6

# Shorter tiles for the last rows of a block.
_TILE_HEIGHTS = (2, 4, TILE_ROWS)

_WIDEST_TRANSPOSE = 8


class Kind(NamedTuple):
    """A tile is `TILE_ROWS` by `vectors` registers of the type `vector`."""

    vector: Type
    vectors: int
    packs_left: bool

    @property
    def columns(self) -> int:
        return self.vectors * self.vector.lanes


def _once(
    module: Module, name: str, parameters: list[Type], emit: Callable[..., None], inline: str
) -> str:
    if name not in module.functions:
        function = Function(module, name, VOID, parameters, attributes=inline)
        emit(function, *function.parameters)
        function.finish()
    return name


def block(module: Module, kind: Kind) -> str:
    """The name of a function that stores or adds an m by n block with depth k, which may be 0."""
    scalar = kind.vector.scalar

    def emit(function: Function, *parameters: Register) -> None:
        left, rows, left_depths, right, columns, right_depths, *rest = parameters
        out, out_stride, m, n, k, adds, panel = rest
        packed = panel.offset(scalar, k * kind.columns)

        def pack(
            to: Register, *source: Register, at: Register, count: Register, width: int
        ) -> None:
            matrix, lines, depths = source
            operands = to, matrix, lines.offset("i64", at), count, depths, k
            function.call(VOID, _pack(module, kind.vector, width), *operands)

        if kind.packs_left:
            with function.loop(0, m, TILE_ROWS) as i:
                height = (m - i).intrinsic("smin", TILE_ROWS)
                to = packed.offset(scalar, i * k)
                pack(to, left, rows, left_depths, at=i, count=height, width=TILE_ROWS)
        with function.loop(0, n, kind.columns) as j:
            width = (n - j).intrinsic("smin", kind.columns)
            pack(panel, right, columns, right_depths, at=j, count=width, width=kind.columns)
            with function.loop(0, m, TILE_ROWS) as i:
                height = (m - i).intrinsic("smin", TILE_ROWS)
                source = packed.offset(scalar, i * k) if kind.packs_left else left
                place = out.offset(scalar, i * out_stride + j)
                operands = (source, rows.offset("i64", i), left_depths, panel, place, out_stride)
                for lower, upper in zip((0, *_TILE_HEIGHTS), _TILE_HEIGHTS, strict=False):
                    with function.when((height > lower) & (height <= upper)):
                        name = _tile(module, kind, upper)
                        function.call(VOID, name, *operands, height, width, k, adds)

    parameters = [POINTER] * 7 + [I64] * 4 + [BOOL, POINTER]
    return _once(module, f"block_{_tag(kind)}", parameters, emit, "noinline")


def _tag(kind: Kind) -> str:
    return f"{kind.vectors}x{kind.vector.suffix}{'_packed' * kind.packs_left}"


def _tile(module: Module, kind: Kind, size: int) -> str:
    vector, scalar, lanes = kind.vector, kind.vector.scalar, kind.vector.lanes

    def emit(function: Function, *parameters: Register) -> None:
        left, rows, depths, panel, out, out_stride, height, width, k, adds = parameters
        # Rows past the end repeat the last one, and are not stored.
        starts = [
            left.offset(scalar, r if kind.packs_left else _entry(rows, _last(height, r)))
            for r in range(size)
        ]
        zero = function.constant(vector, 0)
        sums = [[Variable(zero) for _ in range(kind.vectors)] for _ in starts]
        with function.loop(0, k) as p:
            line = panel.offset(scalar, p * kind.columns)
            rights = [line.offset(scalar, v * lanes).load(vector) for v in range(kind.vectors)]
            offset = p * TILE_ROWS if kind.packs_left else _entry(depths, p)
            for start, row in zip(starts, sums, strict=True):
                factor = start.offset(scalar, offset).load(vector.widened(1)).splat(lanes)
                for total, right in zip(row, rights, strict=True):
                    total.set(factor.multiply_add(right, total.get()))

        def write(to: Register, stride: Register | int, adding: bool) -> None:
            for r, row in enumerate(sums):
                for v, total in enumerate(row):
                    place = to.offset(scalar, stride * r + v * lanes)
                    place.store(place.load(vector) + total.get() if adding else total.get())

        for whole in function.branches(height.eq(size) & width.eq(kind.columns)):
            if whole:
                for adding in function.branches(adds):
                    write(out, out_stride, adding)
                continue
            spare = function.allocate(vector, size * kind.vectors)
            write(spare, kind.columns, adding=False)
            with function.loop(0, height) as r, function.loop(0, width) as c:
                place = out.offset(scalar, r * out_stride + c)
                value = spare.offset(scalar, r * kind.columns + c).load(vector.widened(1))
                place.store(adds.select(place.load(value.type) + value, value))

    parameters = [POINTER] * 5 + [I64] * 4 + [BOOL]
    return _once(module, f"tile_{size}x{_tag(kind)}", parameters, emit, "noinline")


def _pack(module: Module, vector: Type, width: int) -> str:
    """`to[p * width + l] = matrix[lines[l] + depths[p]]`. Lanes past `count` hold anything."""
    scalar, element = vector.scalar, vector.widened(1)
    side = min(vector.lanes, _WIDEST_TRANSPOSE)

    def emit(function: Function, *parameters: Register) -> None:
        to, matrix, lines, count, depths, k = parameters

        def start(line: Register | int) -> Register:
            return matrix.offset(scalar, _entry(lines, _last(count, line)))

        with function.when(_is_run(lines, count)):
            wide, first = vector.widened(width), start(0)
            numbers = function.vector(Type("i32", width), range(width))
            mask = numbers < count.convert("trunc", "i32").splat(width)
            for whole in function.branches(count.eq(width)):
                with function.loop(0, k) as p:
                    source = first.offset(scalar, _entry(depths, p))
                    line = source.load(wide) if whole else masked_load(source, wide, mask)
                    to.offset(scalar, p * width).store(line)
            function.finish()

        def one_by_one(first: Register, stop: Register) -> None:
            with function.loop(0, width) as line:
                source = start(line)
                with function.loop(first, stop) as p:
                    value = source.offset(scalar, _entry(depths, p)).load(element)
                    to.offset(scalar, p * width + line).store(value)

        if width % side:
            one_by_one(function.integer(0), k)
            return
        with function.loop(0, k, side) as p:
            depth = (k - p).intrinsic("smin", side)
            for squares in function.branches(
                depth.eq(side) & _is_run(depths.offset("i64", p), depth)
            ):
                if not squares:
                    one_by_one(p, p + depth)
                    continue
                with function.loop(0, width, side) as line:
                    sources = (
                        start(line + i).offset(scalar, _entry(depths, p)) for i in range(side)
                    )
                    square = _transposed([source.load(vector.widened(side)) for source in sources])
                    for i, column in enumerate(square):
                        to.offset(scalar, (p + i) * width + line).store(column)

    parameters = [POINTER, POINTER, POINTER, I64, POINTER, I64]
    return _once(module, f"pack_{width}x{element.suffix}", parameters, emit, "noinline")


def _entry(table: Register, position: Register | int) -> Register:
    return table.offset("i64", position).load(I64)


def _last(count: Register, position: Register | int) -> Register:
    return (count - 1).intrinsic("smin", position)


def _is_run(table: Register, count: Register) -> Register:
    """Whether the first offsets of a table are consecutive."""
    gaps = Variable(count.like(0))
    with table.function.loop(1, count) as i:
        gaps.set(gaps.get() | (_entry(table, i) - _entry(table, 0) - i))
    return gaps.get().eq(0)


def _transposed(rows: list[Register]) -> list[Register]:
    """Swap the two off-diagonal blocks of every square, for squares of each size in turn."""
    side, rows = len(rows), list(rows)
    for bit in (1 << n for n in range(side.bit_length() - 1)):
        upper = [side + lane - bit if lane & bit else lane for lane in range(side)]
        lower = [side + lane if lane & bit else lane + bit for lane in range(side)]
        for i in (i for i in range(side) if not i & bit):
            a, b = rows[i], rows[i + bit]
            rows[i], rows[i + bit] = a.shuffle(upper, b), a.shuffle(lower, b)
    return rows
