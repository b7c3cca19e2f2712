"""After a compiled call has raised, make the stores that the plain function makes before it does.

A compiled call commits its stores at its end, so one that fails has made none. Which were due, and
with what values, is found by running the plain function, with the same random draws.
"""

from collections.abc import Callable, Iterable
from typing import Any

from nbtrace.core.errors import Error
from nbtrace.frontend.checking import is_rehearsal
from nbtrace.frontend.outside.watch import generator_state, restore_generator
from nbtrace.ir.scopes import setting

States = list[tuple[Any, Any]]


def states_of(generators: Iterable[Any]) -> States:
    return [(generator, generator_state(generator)) for generator in generators]


def recover(error: Exception, run_plainly: Callable[[], Any], states: States) -> Any:
    """It returns only if the plain function does, which rounding at a threshold can decide."""
    if isinstance(error, Error | MemoryError):
        raise error
    for generator, state in states:
        restore_generator(generator, state)
    try:
        with setting(is_rehearsal, True):
            return run_plainly()
    except (type(error), Error):  # a collective refuses to be repeated
        pass
    raise error
