"""A cache gives a stored result for an argument that it has seen, and so without a gradient."""

from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import TraceError, unsupported
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls.taints import is_differentiated, is_tainted
from nbtrace.frontend.tracers.values import as_array, is_numeric, lift
from nbtrace.ops.effects import check

_CAUSE = "this test finds a cached point, and what is cached for it has no gradient."
_WAY_OUT = "Skip the cache while differentiating, or use functools.cache, which is bypassed."


def unless_cached(first: Any, second: Any) -> tuple[Any, Any]:
    """For the two sides of a test that `convert/memos.py` has found. Refuse it if it is a hit."""
    if current_interpreter().is_transform:
        if type(first) is str and first == second and is_tainted(first):
            raise unsupported(_CAUSE, _WAY_OUT)
        for new, old in (first, second), (second, first):
            if (is_hit := _hit(_numbers(new), _numbers(old))) is not None:
                if not is_hit.is_settled:
                    check(lift(~is_hit), error=TraceError, message=f"{_CAUSE}\n{_WAY_OUT}")
                elif is_hit:
                    raise unsupported(_CAUSE, _WAY_OUT)
                break
    return first, second


def _numbers(x: Any) -> list[Any]:
    leaves = pytree.flatten(x)[0]
    return [
        as_array(leaf) for leaf in leaves if is_numeric(leaf) and as_array(leaf).type.is_inexact
    ]


def _hit(new: list[Any], old: list[Any]) -> Any:
    """Whether they are equal, if the first has a gradient and the second has none."""
    if not new or not old or any(x.carries_gradient for x in old):
        return None
    if not is_differentiated([x.value for x in new]):
        return None
    a, b = (np.concatenate([x.ravel() for x in side]) for side in (new, old))
    return as_array(np.all(a == b)) if a.shape == b.shape else None
