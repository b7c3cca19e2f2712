"""Making a call again as plain Python, without repeating what it has done."""

from collections.abc import Callable
from typing import Any

from nbtrace.core.errors import Error
from nbtrace.frontend.guards.journal import CannotRepeat, Run, is_repetition, running
from nbtrace.ir.scopes import setting


def is_being_repeated() -> bool:
    """Whether a call is, whose program had the functions that it calls inlined."""
    run = running.get()
    return run is not None and run.token is None and run.journal.is_replaying


def repeated(run: Run, plainly: Callable[[], Any]) -> Any:
    """Run the plain function from its start, without repeating what the journal has."""
    run.journal.rewind()
    run.token = None
    with setting(running, run):
        return plainly()


def finished_plainly(run: Run, plainly: Callable[[], Any]) -> Any:
    """`repeated`, for a result that is to stand."""
    run.last_checks.clear()
    result = repeated(run, plainly)
    for check in run.last_checks:
        check()
    return result


def recover(error: Exception, run: Run, plainly: Callable[[], Any], has_handlers: bool) -> Any:
    """After a program has stopped at an error, let Python's handlers and stores have their turn.

    A compiled call commits its stores at its end, so it has made none. This returns if the plain
    function does, which without a handler only rounding at a threshold can decide.
    """
    if isinstance(error, Error | MemoryError) or not run.journal.is_complete:
        raise error
    try:
        with setting(is_repetition, True):
            return finished_plainly(run, plainly)
    except CannotRepeat as refusal:
        error.add_note(f"The call cannot be made again as plain Python: {refusal}")
    except type(error):
        if has_handlers:
            raise
    raise error  # which names its line in compiled code
