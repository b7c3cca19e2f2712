"""Whether a write in place may share a loop with a statement that reads the old values.

b[1:-1] = b[1:-1] + a[2:]     one loop: each element is read only by the step that writes it
a[k+1:] -= a[k]               one loop: no step writes row k
u[1:] = u[1:] - u[:-1]        two loops: a step reads what its neighbour writes
"""

from nbtrace.ir import bounds, dims
from nbtrace.ir.dims import Dim, Shape
from nbtrace.passes.statements import COMPUTED, Loop, Statement


def spares(write: Statement, loop: Loop, reader: Statement, its_loop: Loop) -> bool:
    """Whether no iteration of `loop` writes what another iteration of `its_loop` reads."""
    own = dims.variable(loop.symbol)
    axis = next(axis for axis, entry in enumerate(write.place) if own in dims.symbols(entry))
    in_step = dims.substitute(write.place[axis], {own: its_loop.symbol})
    return all(
        at[axis] == in_step or _are_apart(write, reader, at)
        for at in reader.reads.get(write.node.operands[0], ())
    )


def _are_apart(write: Statement, reader: Statement, index: Shape) -> bool:
    """Along some axis one range ends before the other starts, or their steps interleave."""
    for written, read in zip(write.place, index, strict=True):
        if dims.variable(COMPUTED) in dims.symbols(read):
            continue
        gap = _over_loops(written, write) - _over_loops(read, reader)
        if any(dims.is_nonnegative(bounds.lowest(x - 1)) for x in (gap, -gap)):
            return True
        if (gap % 2) == 1:
            return True
    return False


def _over_loops(entry: Dim, statement: Statement) -> Dim:
    """With symbols that know their ranges, and are the statement's own."""
    loops = (*statement.loops, *statement.unrolled)
    ranges = {dims.variable(x.symbol): bounds.loop_index(x.extent) for x in loops}
    return dims.substitute(entry, ranges)
