"""What converted code knows as `hooks.py`."""

# ruff: noqa: F401

from nbtrace.frontend.columns.calls import augmented
from nbtrace.frontend.constants import adopted
from nbtrace.frontend.python import exits
from nbtrace.frontend.python.branching import (
    and_,
    block,
    chain,
    either,
    if_,
    is_,
    is_not,
    not_,
    or_,
    proceed,
    result,
    returns,
    subject,
    truth,
)
from nbtrace.frontend.python.looping import for_, listed, while_
from nbtrace.frontend.python.objects import operand
from nbtrace.frontend.python.raising import exception, managed, reported, try_
from nbtrace.frontend.python.reflection import type_of
from nbtrace.frontend.python.state import iterated
from nbtrace.frontend.python.subscripts import indexable, updatable
from nbtrace.frontend.python.texts import looked_at

BREAKS, CONTINUES = exits.certain(exits.BREAK), exits.certain(exits.CONTINUE)
