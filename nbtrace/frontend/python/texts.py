"""Text that is made of a traced value has a placeholder for it, and is only fit to be shown."""

from typing import Any

from nbtrace.core.errors import unsupported
from nbtrace.frontend.context import current_trace


def looked_at(x: Any) -> Any:
    """For what is compared, used as a key, returned or stored."""
    if type(x) is str and (trace := current_trace()) and trace.placeholders:
        folded = x.casefold()
        if any(text.casefold() in folded for text in trace.placeholders):
            cause = "text that is made of a traced value can be printed, but not used or kept."
            raise unsupported(cause, "Use the value itself, and format it outside.")
    return x
