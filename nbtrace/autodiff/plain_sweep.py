"""Sweep an eager tape with no masks and no guards, and see afterwards whether that was right.

A guard changes only a product that is not finite, and such a product spreads to whatever is summed
from it. So if the gradients are finite, they are the guarded sweep's. Compiled programs speculate
in the same way (`passes/speculation.py`).
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nbtrace.autodiff.eager_pullbacks import EagerPullback, is_plainly_finite
from nbtrace.autodiff.masks import Masked

_ON_HOST = (np.ndarray, np.generic)


@np.errstate(all="ignore")
def plain_sweep(
    backwards: Iterable[Any], slot: object, seed: np.ndarray, wanted: Sequence[object]
) -> list[Masked | None] | None:
    """From the cotangent of one slot. None if the guarded sweep has to decide.

    Each entry must have one result, and a pullback that can be run again.
    """
    totals: dict[object, Any] = {slot: seed}
    sums = set()  # the slots whose totals are new arrays, which nothing else holds
    for entry in backwards:
        if (x := totals.pop(entry.results[0], None)) is None:
            continue
        if type(pullback := entry.pullback) is EagerPullback:
            pulled = pullback.unguarded(pullback.kept, x)
        else:
            amounts = pullback([Masked(np.asarray(x))])
            if any(y and y.reached is not None for y in amounts):
                return None
            pulled = [y and y.value for y in amounts]
        for operand, y in zip(entry.operands, pulled):  # noqa: B905  (`strict` is slow)
            if not isinstance(y, _ON_HOST):
                if y is not None:
                    return None
            elif operand not in totals:
                totals[operand] = y
            elif operand in sums:
                totals[operand] += y
            else:
                totals[operand] = totals[operand] + y
                sums.add(operand)
    found = [Masked(np.asarray(totals[x])) if x in totals else None for x in wanted]
    return found if all(is_plainly_finite(x.value) for x in found if x) else None
