"""Under `debug(nans=True)`, raise when a NaN that an op has made is about to reach user code."""

import sys
from types import FrameType
from typing import Any

from nbtrace.core import pytree
from nbtrace.core.nans import Origins
from nbtrace.core.packages import is_users
from nbtrace.core.primitive import innermost, is_staging

_FUNCTIONS = ("nbtrace.frontend.overloads.numpy", "nbtrace.frontend.overloads.scipy")


def refuse_nans(origins: Origins, tree: Any) -> None:
    """For values, or tracers."""
    values = (innermost(getattr(leaf, "_value", leaf)) for leaf in pytree.flatten(tree)[0])
    if (origin := origins.first(values)) and not is_staging() and not _is_inside_a_function():
        raise origin.error()


def _is_inside_a_function() -> bool:
    """Most of NumPy's functions are written over others, and may drop a NaN that those give."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(module := str(frame.f_globals.get("__name__"))):
        if module.startswith(_FUNCTIONS) and not module.endswith(".table"):
            return True
        frame = frame.f_back
    return False
