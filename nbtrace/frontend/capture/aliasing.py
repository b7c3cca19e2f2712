"""Whether what a function writes to shares memory with its other inputs. Asked at each call."""

import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nbtrace.core.specialised import CodeWriter
from nbtrace.frontend.tracers.arrays import ArrayTracer

# Among so few arrays, to test every pair for overlap is quicker than to find their addresses.
FEW_ARRAYS = 12


@functools.cache
def aliasing_test(written: int, count: int) -> Callable[..., bool]:
    """`are_apart` for so many things. Most calls have few, and no view among them."""
    general = functools.partial(are_apart, written)
    if count > FEW_ARRAYS:
        return general
    code = CodeWriter(*(names := [f"x{position}" for position in range(count)]))
    code.add(*(f"if {x} is {y}: return False" for x, y in itertools.combinations(names, 2)))
    array, arrays = code.constant(np.ndarray), code.constant((np.ndarray, ArrayTracer))
    for x in names if written else ():
        may_be_view = (
            f"{x}.base is not None if type({x}) is {array} else issubclass(type({x}), {arrays})"
        )
        code.add(f"if {may_be_view}: return {code.call(general, *names)}")
    code.add("return True")
    return code.function()


def are_apart(written: int, *things: Any) -> bool:
    """All are different objects, and the first few share no memory with any other."""
    if len(set(map(id, things))) < len(things):
        return False
    if not written:
        return True
    roots = [x.root if isinstance(x, ArrayTracer) and x.viewing else x for x in things]
    if any(map(operator.is_not, roots, things)):
        counts = Counter(map(id, roots))
        if any(counts[id(root)] > 1 for root in roots[:written]):
            return False
    # The fields of a structured array are among them by themselves.
    arrays = [x for x in things if type(x) in (np.ndarray, np.memmap) and not x.dtype.names]
    targets = set(map(id, things[:written]))
    if all(x.base is None for x in arrays):
        return True
    return not any(
        (id(x) in targets or id(y) in targets) and np.shares_memory(x, y)
        for x, y in _near_pairs(arrays)
    ) and not any(id(x) in targets or id(y) in targets for x, y in _pairs_in_one_file(arrays))


def _near_pairs(arrays: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """At least those whose stretches of memory overlap."""
    if len(arrays) <= FEW_ARRAYS:
        yield from itertools.combinations(arrays, 2)
        return
    for i, j in _overlapping([*map(byte_bounds, arrays)]):
        yield arrays[i], arrays[j]


def _pairs_in_one_file(arrays: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Those that reach the same bytes of a file through two mappings, at different addresses."""
    files = defaultdict(list)
    for array in arrays:
        root: Any = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if isinstance(root, np.memmap) and root.filename and root.mode != "c":
            files[str(root.filename)].append((array, root))
    for views in files.values():
        shifts = (root.offset - byte_bounds(root)[0] for _, root in views)
        bounds = (byte_bounds(array) for array, _ in views)
        spans = [(low + by, high + by) for (low, high), by in zip(bounds, shifts, strict=True)]
        for i, j in _overlapping(spans):
            if views[i][1] is not views[j][1]:
                yield views[i][0], views[j][0]


def _overlapping(spans: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """The positions of each two spans that overlap."""
    reaching: list[tuple[int, int]] = []
    for (low, high), at in sorted(zip(spans, itertools.count())):
        reaching = [(end, other) for end, other in reaching if end > low]
        yield from ((at, other) for _, other in reaching)
        reaching.append((high, at))
