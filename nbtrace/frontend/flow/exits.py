"""How a block was left. If that depends on values, it is a number that the program computes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nbtrace.frontend.flow.snapshots import Place
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.unavailable import Unavailable
from nbtrace.frontend.tracers.values import lift, wrap

# The last two stay within a loop: its test has failed; it was broken, so its `else` must not run.
NEXT, BREAK, CONTINUE, RETURN, DONE, LEFT = range(6)

Codes = frozenset[int]


class Exit(NamedTuple):
    """A block that is sure to reach its end gives None instead.

    Attributes:
        codes: Those that `code` may be.
        value: What is returned, if `RETURN` is among them.
        unbound: For some places, the codes with which they have no value, and so hold zeros.
    """

    code: Any
    codes: Codes
    value: Any = None
    unbound: Mapping[Place, Codes] = {}


def certain(code: int, value: Any = None) -> Exit:
    return Exit(code, frozenset({code}), value)


def unassigned(place: Place) -> Unavailable:
    cause = f"`{place.label}` is assigned only on some of the paths that lead here."
    return Unavailable(cause, "Give it a value before the loop or the branch.")


def settled(exit: Exit) -> Exit | None:
    """With what is known put to use."""
    unbound = {place: codes & exit.codes for place, codes in exit.unbound.items()}
    for place in [place for place, codes in unbound.items() if codes == exit.codes]:
        place.put(unassigned(place))
    if exit.codes == {NEXT}:
        return None
    unbound = {place: codes for place, codes in unbound.items() if codes and codes != exit.codes}
    code = exit.code if len(exit.codes) > 1 else min(exit.codes)
    return Exit(code, exit.codes, exit.value if RETURN in exit.codes else None, unbound)


def narrowed(exit: Exit, codes: Codes) -> Exit | None:
    return settled(exit._replace(codes=codes))


def relabelled(exit: Exit | None, old: int, new: int) -> Exit | None:
    if exit is None or old not in exit.codes:
        return exit

    def moved(codes: Codes) -> Codes:
        return frozenset(new if code == old else code for code in codes)

    code = new
    if len(moved(exit.codes)) > 1:
        code = wrap(lift(np.where(exit.code == old, new, exit.code)), Form.SCALAR)
    unbound = {place: moved(codes) for place, codes in exit.unbound.items()}
    return settled(Exit(code, moved(exit.codes), exit.value, unbound))
