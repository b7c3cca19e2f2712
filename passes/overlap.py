"""Whether a write in place may share a loop with a statement that reads the old values.

b[1:-1] = b[1:-1] + a[2:]     one loop: each element is read only by the step that writes it
a[k+1:] -= a[k]               one loop: no step writes row k
u[:-1] = u[:-1] + u[1:]       one loop upwards: a step reads what a later one writes
u[1:] = u[1:] - u[:-1]        one loop downwards
u[1:-1] = u[2:] - u[:-2]      two loops
"""

from collections.abc import Mapping

from nbtrace.ir import bounds, dims
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.loops import DOWNWARDS, UPWARDS
from nbtrace.ops.slicing import update
from nbtrace.passes.statements import COMPUTED, Loop, Statement

EITHER_WAY = 0


def direction(shared: Mapping[Statement, Loop], depth: int) -> int | None:
    """Which way a loop must run for its reads to see the old values. None if neither will do."""
    needs: set[int | None] = set()
    for write in (x for x in shared if x.node.op is update):
        readers = (x for x in shared if write.node.operands[0] in x.reads)
        own = {_needed(write, shared[write], x, shared[x]) for x in readers} - {EITHER_WAY}
        needs |= own if not own or write.may_run_in_order(depth) else {None}
    # Of the checks that fail, the first must be the one that is reported.
    if len(needs) > 1 or (needs and any(x.node.has_effect for x in shared)):
        return None
    return needs.pop() if needs else EITHER_WAY


def _needed(write: Statement, loop: Loop, reader: Statement, its_loop: Loop) -> int | None:
    """The direction that one reader asks for. A read leads by how far ahead of the write it is."""
    own = dims.variable(loop.symbol)
    axis = next(axis for axis, entry in enumerate(write.place) if own in dims.symbols(entry))
    in_step = dims.substitute(write.place[axis], {own: its_loop.symbol})
    leads = [
        (at[axis] - in_step) * write.node.attrs["steps"][axis]
        for at in reader.reads[write.node.operands[0]]
        if at[axis] != in_step and not _are_apart(write, reader, at)
    ]
    if not leads:
        return EITHER_WAY
    if dims.variable(COMPUTED) in dims.symbols(*leads):
        return None
    for way in (UPWARDS, DOWNWARDS):
        if all(dims.is_nonnegative(bounds.lowest(way * lead)) for lead in leads):
            return way
    return None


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
