"""Memory that a program and foreign code both hold, where the plain function has one object.

A program computes on values of its own, and not on the arrays and containers that it gives to
foreign code or gets from it. That code may keep either, as `torch.from_numpy` keeps its argument
and a solver its state. So a write on one side is refused wherever the other could have seen it.
"""

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import TraceError, attributed_to, unsupported, user_location
from nbtrace.frontend.calls.homes import Finder, Home
from nbtrace.frontend.flow.snapshots import Snapshot
from nbtrace.frontend.guards.journal import CannotRepeat, Outcome, Run
from nbtrace.frontend.guards.lent import Lent
from nbtrace.frontend.guards.sources import checksum_of, same_contents
from nbtrace.frontend.tracers.holding import arrays_inside
from nbtrace.ir.graph import Location

_FOR_CONTAINERS = "Let it return what it computes, or make that object outside the function."


class LostWrite(TraceError):
    """One side has written to its copy of what both would share."""


@dataclass(eq=False)
class Loan:
    """One array that one call is given.

    Attributes:
        original: The tracer that owns its memory.
        find: Gives the array's home (see `homes`), which the call gets in place of a copy.
        home: Where the copy is to stay if it is kept, and there is no home yet.
        example: While tracing, the copy that the call has kept, if it was made then.
        has_holders: Whether the call's result holds the copy, so that tracing can follow its uses.
        is_let_go: Whether such a holder is stored, so that tracing cannot after all.
        is_apt_to_change: Whether that result is of a library which is not known to be pure.
        is_outdated: Whether the original is written after the call.
        is_exposed: Whether a later call may write to the copy, while the original is still in use.
        is_homeless: Whether the original outlives the function, in other memory than the copy.
    """

    label: str
    original: weakref.ref[Any]
    find: Finder | None = None
    home: Home | None = None
    example: Lent | None = None
    location: Location | None = field(default_factory=user_location)
    has_holders: bool = False
    is_let_go: bool = False
    is_apt_to_change: bool = False
    is_outdated: bool = False
    is_exposed: bool = False
    is_homeless: bool = False

    @property
    def is_outside(self) -> bool:
        """Whether the call gets the very memory of an outside array."""
        return bool(self.find and not self.home)

    def outdate(self) -> None:
        self.is_outdated = True

    @property
    def needs_watching(self) -> bool:
        """Whether only the running program can tell if all is well."""
        return self.is_exposed or self._must_be_dropped

    @property
    def _must_be_dropped(self) -> bool:
        return (self.is_outdated or self.is_homeless) and (self.is_let_go or not self.has_holders)

    def require_current(self) -> None:
        """For each use of an object that holds the copy."""
        if self.is_outdated:
            raise self._refusal("this function writes to it afterwards")

    def require_harmless(self, lent: Lent) -> None:
        """When a run ends, or makes the same call again."""
        if self._must_be_dropped and lent.is_held:
            self.require_current()
            raise self._refusal("it would miss the writes to that array after this function")
        if self.is_exposed and lent.has_changed:
            raise self._refusal("a later call writes to it")

    def _refusal(self, then: str) -> TraceError:
        with attributed_to(self.location):
            cause = f"{self.label} keeps an array that it is given, and {then}."
            return unsupported(cause, "Give it a copy, or let it return its result.", LostWrite)


@dataclass(eq=False)
class Borrowing:
    """One array that one call gives. It `is_watched` if it is read after a call that may write."""

    label: str
    location: Location | None = field(default_factory=user_location)
    is_watched: bool = False

    def require_unchanged(self, objects: dict[Any, Any], writer: str) -> None:
        """`objects` are those of this run, which have the array and what it held at first."""
        if (pair := objects.get(self)) and not same_contents(*pair):
            with attributed_to(self.location):
                cause = f"{writer} writes to an array that {self.label} has given."
                way_out = "Copy that array, or ask for it again after the write."
                raise unsupported(cause, way_out, LostWrite)


@dataclass(eq=False)
class ContainerLoan:
    """The lists, dicts and other objects that are built for one call.

    Attributes:
        named: For each, whether it can be changed, and the function has a way to its own.
        outdated: The positions of those that the function changes after the call.
    """

    label: str
    named: Sequence[bool] = ()
    outdated: Sequence[int] = ()
    location: Location | None = field(default_factory=user_location)

    def require_harmless(self, kept: Mapping[int, Lent], has_lost_a_change: bool = False) -> None:
        if has_lost_a_change or any(x.has_changed for x in kept.values()):
            then, way_out = "changes it", _FOR_CONTAINERS
        elif any(kept[at].is_held for at in self.outdated if at in kept):
            then, way_out = "keeps it, while this function changes the object", "Give it a copy."
        else:
            return
        with attributed_to(self.location):
            cause = f"{self.label} is given only a copy of an object, and foreign code {then}."
            raise unsupported(cause, way_out, LostWrite)


def watch(loan: Loan, lent: Lent, objects: dict[Any, Any]) -> None:
    """`objects` are those of this run. Of a call in a loop they keep only the latest."""
    if earlier := objects.get(loan):
        loan.require_harmless(earlier)
    objects[loan] = lent


def replayed(label: str, outcome: Outcome, arguments: Any, run: Run) -> Outcome:
    """For plain Python, which is given the outcome of a call that a program has made before.

    That call got copies of the `arguments`. So the plain run is right only if neither changes
    while a copy is held, and if no later call has changed the arrays in the result.
    """
    location = user_location()

    def refuse(way_out: str = "Give it a copy, or copy what it gives.") -> None:
        with attributed_to(location):
            cause = f"{label} shares an object with this function, and one of them writes to it."
            raise unsupported(cause, way_out, CannotRepeat)

    def check(lent: Lent, originals: list[tuple[np.ndarray, int]]) -> None:
        is_outdated = any(checksum_of(x) != old for x, old in originals)
        if lent.has_changed or (is_outdated and lent.is_held):
            refuse()

    def check_containers(originals: Snapshot) -> None:
        kept = outcome.containers.values()
        if outcome.has_lost_a_change or any(x.has_changed for x in kept):
            refuse(_FOR_CONTAINERS)
        if originals.is_outdated and any(x.is_held for x in kept):
            refuse()

    if outcome.containers or outcome.has_lost_a_change:
        run.last_checks.append(functools.partial(check_containers, Snapshot(arguments)))
    for lent in outcome.copies.values():
        alike = (x for x in arrays_inside(arguments) if x.shape == lent.copy.shape)
        run.last_checks.append(functools.partial(check, lent, [(x, checksum_of(x)) for x in alike]))
    if all(same_contents(*pair) for pair in outcome.contents.values()):
        return outcome
    run.last_checks.append(refuse)
    return outcome._replace(result=pytree.tree_map(outcome.as_given, outcome.result))
