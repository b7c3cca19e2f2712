"""Copy lines of a matrix, its rows or its columns, into the order in which a tile reads them.

A matrix is reached through tables of offsets, an element being at `lines[l] + depths[p]`. So any
strided view serves, a convolution's windows among them, and products share this code.
"""

from nbtrace.backends.cpu.assembler import (
    I64,
    POINTER,
    Function,
    Module,
    Register,
    Type,
    Variable,
)
from nbtrace.backends.cpu.frame import first_lanes, masked_load, prefetch

WIDEST_TRANSPOSE = 8

# A panel takes a little of many rows, which the CPU cannot foresee. So it asks for a later panel's.
PREFETCH_BYTES = 256


def entry(table: Register, position: Register | int) -> Register:
    return table.offset("i64", position).load(I64)


def at_most_last(count: Register, position: Register | int) -> Register:
    return (count - 1).intrinsic("smin", position)


def pack(module: Module, vector: Type, width: int, is_along_depth: bool) -> str:
    """The name of a function that does `to[p * width + l] = matrix[lines[l] + depths[p]]`.

    Lanes past `count` hold anything. `is_along_depth` promises that the depth is contiguous within
    each aligned run of `WIDEST_TRANSPOSE`.
    """
    scalar, element = vector.scalar, vector.widened(1)
    side = min(vector.lanes, WIDEST_TRANSPOSE)

    def emit(function: Function, *parameters: Register) -> None:
        to, matrix, lines, count, depths, k = parameters

        def start(line: Register | int) -> Register:
            return matrix.offset(scalar, entry(lines, at_most_last(count, line)))

        done = k & -side if is_along_depth else function.integer(0)
        if is_along_depth:
            with function.loop(0, width, side) as line:
                starts = [start(line + i) for i in range(side)]
                with function.loop(0, done, side) as p:
                    depth = entry(depths, p)
                    square = [x.offset(scalar, depth).load(vector.widened(side)) for x in starts]
                    for i, column in enumerate(transposed(square)):
                        to.offset(scalar, (p + i) * width + line).store(column)
        else:
            with function.when(_is_run(lines, count)):
                wide, first = vector.widened(width), start(0)
                mask = first_lanes(count, width)
                for whole in function.branches(count.eq(width)):
                    with function.loop(0, k) as p:
                        source = first.offset(scalar, entry(depths, p))
                        prefetch(source.offset("i8", PREFETCH_BYTES), level=2)
                        row = source.load(wide) if whole else masked_load(source, wide, mask)
                        to.offset(scalar, p * width).store(row)
                function.finish()
        with function.loop(0, width) as line:
            source = start(line)
            with function.loop(done, k) as p:
                value = source.offset(scalar, entry(depths, p)).load(element)
                to.offset(scalar, p * width + line).store(value)

    name = f"pack_{width}x{element.suffix}{'_along_depth' * is_along_depth}"
    return module.helper(name, [POINTER, POINTER, POINTER, I64, POINTER, I64], emit)


def _is_run(table: Register, count: Register) -> Register:
    """Whether the first offsets of a table are consecutive."""
    gaps = Variable(count.like(0))
    with table.function.loop(1, count) as i:
        gaps.set(gaps.get() | (entry(table, i) - entry(table, 0) - i))
    return gaps.get().eq(0)


def transposed(rows: list[Register]) -> list[Register]:
    """Swap the two off-diagonal blocks of every square, for squares of each size in turn."""
    side, rows = len(rows), list(rows)
    for bit in (1 << n for n in range(side.bit_length() - 1)):
        upper = [side + lane - bit if lane & bit else lane for lane in range(side)]
        lower = [side + lane if lane & bit else lane + bit for lane in range(side)]
        for i in (i for i in range(side) if not i & bit):
            a, b = rows[i], rows[i + bit]
            rows[i], rows[i + bit] = a.shuffle(upper, b), a.shuffle(lower, b)
    return rows
