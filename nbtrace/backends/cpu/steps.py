"""The steps of a vector loop: wide ones through its interior, and narrow or masked ones elsewhere.

In the interior all lanes are active, and the conditions of pads and rolls are settled. Those of the
enclosing loops are tested once, before it starts (unswitching).
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from nbtrace.backends.cpu.assembler import Register, Type, Variable
from nbtrace.backends.cpu.costs import static_cost
from nbtrace.backends.cpu.frame import Frame, first_lanes
from nbtrace.backends.nests import narrow_lanes
from nbtrace.ir import Node, dims, loops
from nbtrace.ir.dims import Dim

# A condition that flips within this fraction of either end of a loop belongs to its edge.
EDGE_FRACTION = 8

# Edges of so many elements in all are taken one by one, unless rows are whole vectors: then the
# edges need no mask for the end, and the interior is better off aligned.
LONGEST_SINGLE_EDGES = 8

# In the units of `loops.COSTS`: a body up to this size takes all that is left in one step.
LARGEST_WIDE_TAIL = 60

# A body up to this size is printed once more, for the whole vectors of a tail of unknown length.
LARGEST_SHORT_BODY = 30

# If a vector has no more lanes than this, the rest of such a tail goes one by one.
MOST_SINGLE_LANES = 4

# With so many tests of the enclosing loops' edges, a loop is printed once more without them.
FEWEST_OUTER_TESTS = 6

# Emits the loop's body for one value of its index.
Step = Callable[[Frame, Register], None]


def vector_steps(loop: Node, frame: Frame, first: Register, stop: Register, step: Step) -> None:
    frame = frame.but(along=dims.variable(loop.attrs["index"]))
    if loop.attrs.get("direction") == loops.DOWNWARDS:
        _downward_steps(loop, frame, stop, step)
        return
    tests = [n.attrs["nonnegative"] for n in loop.attrs["body"].walk() if n.op is loops.if_]
    if sum(dim in frame.usual for dim in tests) < FEWEST_OUTER_TESTS:
        _steps(loop, frame, first, stop, step)
        return
    usual = {dim: frame.usual[dim] for dim in tests if dim in frame.usual}
    margins = (frame.scalar(dim if truth else -dim - 1) for dim, truth in usual.items())
    for is_usual in frame.function.branches(functools.reduce(operator.or_, margins) >= 0):
        _steps(loop, frame.but(decided=usual) if is_usual else frame, first, stop, step)


def _steps(loop: Node, frame: Frame, first: Register, stop: Register, step: Step) -> None:
    low, high, own = interior(loop)
    extent, decided = loop.attrs["extent"], {**frame.decided, **own}
    if isinstance(extent, int) and not own:
        _known_steps(loop, frame, first, stop, 0, extent, step)
        return
    if (
        isinstance(extent, int)
        and isinstance(low, int)
        and isinstance(high, int)
        and {"part", "direction"}.isdisjoint(loop.attrs)
        and (extent % narrow_lanes(loop) or frame.decided)
        and 0 < high - low >= extent - LONGEST_SINGLE_EDGES
    ):
        low, high = _known_edges(loop, frame, low, high, own, step)
        first, stop = frame.function.integer(low), frame.function.integer(high)
        inner = frame.but(decided=decided, is_aligned=low == 0)
        _known_steps(loop, inner, first, stop, low, high, step)
        return
    function, wide, narrow = frame.function, loop.attrs["lanes"], narrow_lanes(loop)
    position = Variable(first)

    def whole_steps(inner: Frame, end: Register) -> None:
        with function.loop(position.get(), end, inner.lanes) as index:
            step(inner, index)
            position.set(index + inner.lanes)

    def masked_step() -> None:
        index, inner = position.get(), frame.but(lanes=narrow)
        with function.when(index < stop):
            if extent % narrow != 0:
                inner = inner.masked(first_lanes((stop - index).intrinsic("smin", narrow), narrow))
            step(inner, index)
            position.set(index + narrow)

    end = stop.intrinsic("smin", frame.scalar(high)) - (wide - 1)
    inside = frame.but(lanes=wide, decided=decided, is_aligned=low == 0)
    is_small = static_cost(loop.attrs["body"].nodes) <= LARGEST_SHORT_BODY
    if not is_small or wide == narrow or own or extent % narrow == 0:
        with function.repeat_while(lambda: position.get() < stop):
            start = position.get()
            whole_steps(inside, (start >= frame.scalar(low)).select(end, start))
            masked_step()
        return
    # Without AVX-512, a masked access takes as long as several whole steps of a small body.
    whole_steps(inside, end)
    whole_steps(frame.but(lanes=narrow), stop - (narrow - 1))
    if narrow > MOST_SINGLE_LANES:
        masked_step()
        return
    with function.loop(position.get(), stop) as index:
        step(_with_leading(frame.but(lanes=narrow, is_aligned=False), 1), index)


def _downward_steps(loop: Node, frame: Frame, stop: Register, step: Step) -> None:
    """Whole vectors from the end, and then what is left at the start."""
    function, narrow, left = frame.function, narrow_lanes(loop), Variable(stop)
    for lanes in dict.fromkeys([loop.attrs["lanes"], narrow]):
        with function.loop(lanes - 1, left.get(), lanes):
            left.set(left.get() - lanes)
            step(frame.but(lanes=lanes, is_aligned=False), left.get())
    with function.when(left.get() > 0):
        step(frame.but(lanes=narrow).masked(first_lanes(left.get(), narrow)), function.integer(0))


def _known_edges(
    loop: Node, frame: Frame, low: int, high: int, conditions: Iterable[Dim], step: Step
) -> tuple[int, int]:
    """The steps at both ends of a known range. Returns what is left between them."""
    extent, narrow = loop.attrs["extent"], narrow_lanes(loop)
    if extent % narrow == 0 and high - low >= 3 * narrow:
        # At a constant index the masks are constants too.
        low, high = -(-low // narrow) * narrow, high // narrow * narrow
        for index in (*range(0, low, narrow), *range(high, extent, narrow)):
            step(frame.but(lanes=narrow), frame.function.integer(index))
    elif frame.decided and loop.attrs["kind"] == loops.PARALLEL:
        _unrolled_edges(frame, [*range(low), *range(high, extent)], conditions, step)
    else:
        _single_steps(frame.but(lanes=narrow), low, high, extent, step)
    return low, high


def _single_steps(frame: Frame, low: int, high: int, extent: int, step: Step) -> None:
    """The edges, an element at a time, which spares masks that differ from step to step."""
    with frame.function.loop(0, low + extent - high) as count:
        step(_with_leading(frame, 1), (count < low).select(count, count + (high - low)))


def _unrolled_edges(frame: Frame, edges: list[int], conditions: Iterable[Dim], step: Step) -> None:
    """With every condition settled, each edge is a few scalar instructions."""
    assert frame.along
    for at in edges:
        own = {x: dims.is_nonnegative(dims.substitute(x, {frame.along: at})) for x in conditions}
        step(frame.but(along=None, decided={**frame.decided, **own}), frame.function.integer(at))


def _with_leading(frame: Frame, count: int) -> Frame:
    mask = [lane < count for lane in range(frame.lanes)]
    if all(mask):
        return frame
    return frame.but(mask=frame.function.vector(Type("i1", frame.lanes), mask), leading=count)


def _known_steps(
    loop: Node, frame: Frame, first: Register, stop: Register, low: int, high: int, step: Step
) -> None:
    """A part of a known range. Its last step has a constant mask, so LLVM drops idle vectors."""
    function, wide, narrow = frame.function, loop.attrs["lanes"], narrow_lanes(loop)
    done = high - (high - low) % wide
    if done > low:
        with function.loop(first, stop.intrinsic("smin", done), wide) as index:
            step(frame.but(lanes=wide), index)
    if done == high:
        return
    with function.when(stop.eq(high)):
        is_large = static_cost(loop.attrs["body"].nodes) > LARGEST_WIDE_TAIL
        if done > low and is_large and high - done >= narrow:
            start, done = done, high - (high - low) % narrow
            with function.loop(start, done, narrow) as index:
                step(frame.but(lanes=narrow), index)
        if rest := high - done:
            lanes = max(narrow, 1 << (rest - 1).bit_length())
            step(_with_leading(frame.but(lanes=lanes), rest), function.integer(done))


def _flip(dim: Dim, index: dims.Variable) -> tuple[Dim, bool] | None:
    """The index from which `dim >= 0` has changed its truth, and its truth from there on."""
    slope, rest = dims.stride(dim, index), dims.substitute(dim, {index: 0})
    return (-rest, True) if slope == 1 else (rest + 1, False) if slope == -1 else None


def is_same_in_all_lanes(nonnegative: Dim, frame: Frame) -> bool:
    if frame.along is None or frame.step(nonnegative) == 0:
        return True
    if frame.step(nonnegative) is None:
        return False
    flip = _flip(nonnegative, frame.along)
    return frame.leading == 1 or (
        flip is not None and frame.is_aligned and flip[0] % frame.lanes == 0
    )


class Interior(NamedTuple):
    """The range of a loop between its edges, and the conditions that are settled there."""

    low: Dim
    high: Dim
    decided: dict[Dim, bool]


def interior(loop: Node) -> Interior:
    index, extent = dims.variable(loop.attrs["index"]), loop.attrs["extent"]
    low: Dim = 0
    high, decided = extent, {}
    margin = max(dims.estimate(extent) // EDGE_FRACTION, 1)
    for node in loop.attrs["body"].walk():
        flip = _flip(node.attrs["nonnegative"], index) if node.op is loops.if_ else None
        if flip is None or not dims.symbols(flip[0]) <= dims.symbols(extent):
            continue
        at, truth = flip
        if dims.estimate(at) <= margin:
            low, decided[node.attrs["nonnegative"]] = dims.maximum(low, at), truth
        elif dims.estimate(extent - at) <= margin:
            high, decided[node.attrs["nonnegative"]] = dims.minimum(high, at), not truth
    return Interior(low, high, decided)
