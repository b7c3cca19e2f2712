"""After a compiled call has raised, make the stores that the plain function makes before it does.

A compiled call commits its stores at its end, so one that fails has made none. Which were due, and
with what values, is found by running the plain function, with the same random draws.
"""

from collections.abc import Callable
from typing import Any

from nbtrace.core.errors import Error
from nbtrace.frontend.checking import is_rehearsal
from nbtrace.frontend.outside.generators import States, restore
from nbtrace.ir.scopes import setting


def recover(error: Exception, run_plainly: Callable[[], Any], states: States) -> Any:
    """It returns only if the plain function does, which rounding at a threshold can decide."""
    if isinstance(error, Error | MemoryError):
        raise error
    restore(states)
    try:
        with setting(is_rehearsal, True):
            return run_plainly()
    except (type(error), Error):  # a collective refuses to be repeated
        pass
    raise error
