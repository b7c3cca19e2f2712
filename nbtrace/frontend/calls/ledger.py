"""Follow, while tracing, the memory that foreign code may share with the program. See `loans`."""

import functools
import weakref
from collections.abc import Sequence
from itertools import compress
from typing import Any, TypeGuard

import numpy as np

from nbtrace.core.packages import library_of
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls.loans import Borrowing, ContainerLoan, Loan
from nbtrace.frontend.calls.resolver import CONVERTED_AT_NEED
from nbtrace.frontend.calls.results import Handle, objects_of_this_run
from nbtrace.frontend.calls.sharing import reach_of
from nbtrace.frontend.calls.sites import Site
from nbtrace.frontend.guards.journal import Outcome
from nbtrace.frontend.guards.lent import Lent
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import Trace
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.templates import Template
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.ops.effects import host_call

# For each leaf of a call's result: its example, and what traced code sees of it.
Results = Sequence[tuple[Any, Any]]


def ledger_of(trace: Trace) -> "Ledger":
    if trace.effects.ledger is None:
        trace.effects.ledger = Ledger(trace)
    return trace.effects.ledger


class Ledger:
    """A *block* is the body of a compiled loop or branch, which may run often or never."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._loans = trace, list[Loan]()
        self._exposed = 0  # how many of the loans have been followed by a call that may write
        self._writers: list[tuple[Site, bool]] = []  # such calls, and whether each is in a block
        self._read_in_blocks: dict[Borrowing, None] = {}
        self._containers: dict[ContainerLoan, dict[int, Lent]] = {}  # the function's own

    @property
    def _is_in_block(self) -> bool:
        return current_interpreter().scope is not self._trace.stage

    def note(self, site: Site, template: Template, example: Outcome, results: Results) -> None:
        """For a call that has just been staged."""
        if site.manner.may_write:
            self._note_writer(site, template)
        if named := [*compress(enumerate(template.built), site.containers.named)]:
            self._containers[site.containers] = {at: Lent(x) for at, x in named}
        for position, tracer in enumerate(template.tracers):
            if _is_array(tracer):
                root, copy = tracer.root, example.copies.get(position)
                self._loans.append(loan := Loan(site.label, weakref.ref(root), copy))
                site.loans[position] = loan
                root.at_next_write(loan.outdate)
                # What a step has written before this call, the next step writes after it.
                loan.is_outdated = self._is_in_block and root.was_written and not copy
        for position, (_, seen) in enumerate(results):
            if _is_array(seen):
                site.borrowings[position] = borrowing = Borrowing(site.label)
                seen.on_read = functools.partial(self._note_read, borrowing, len(self._writers))
        self._find_holders(site, template, results)

    def _note_writer(self, site: Site, template: Template) -> None:
        for loan in self._loans[self._exposed :]:
            loan.is_exposed = loan.original() is not None
        self._exposed = len(self._loans)
        # A look at the end would miss a write that is undone. Looking at once takes a sweep of
        # the array for each call, which would swamp the queries of SciPy's trees and their like.
        held = (loan for loan in _held_by(template) if loan.is_apt_to_change)
        site.exposes = [loan for loan in held if loan.original() is not None]
        self._writers.append((site, self._is_in_block))
        for borrowing in self._read_in_blocks if self._is_in_block else ():
            _endanger(site, borrowing)  # the next step reads it again

    def _note_read(self, borrowing: Borrowing, first: int) -> None:
        """A change lasts, so it is enough to look after the last writer that is certain to run."""
        if self._is_in_block:
            self._read_in_blocks[borrowing] = None
        for position in reversed(range(first, len(self._writers))):
            site, is_in_block = self._writers[position]
            _endanger(site, borrowing)
            if not is_in_block:
                break

    def _find_holders(self, site: Site, template: Template, results: Results) -> None:
        """A result may hold a copy that this call is lent, or one that its arguments hold."""
        outside = {id(self._trace.inputs.thing_of(x)) for x in template.outside}
        for loan in dict.fromkeys([*site.loans.values(), *_held_by(template)]):
            for leaf, seen in results:
                if loan.example and id(leaf) not in outside:
                    loan.has_holders |= _tie(loan, loan.example.copy, leaf, seen)

    def close(self) -> None:
        """As the trace ends, after its stores into foreign arrays."""
        for loan in self._loans:
            loan.example = None  # the program outlives it
        for containers, own in self._containers.items():
            containers.outdated = [at for at, x in own.items() if x.has_changed]
        watched: list[Loan | ContainerLoan] = [x for x in self._loans if x.needs_watching]
        watched += self._containers
        if watched:
            host_call(function=functools.partial(_check, watched), types=(), name="check_loans")


def _held_by(template: Template) -> list[Loan]:
    return [loan for x in template.handles if isinstance(x, Handle) for loan in x.loans]


def _is_array(x: Any) -> TypeGuard[ArrayTracer]:
    return type(x) is ArrayTracer and x.form is Form.ARRAY


def _endanger(site: Site, borrowing: Borrowing) -> None:
    site.endangers[borrowing], borrowing.is_watched = None, True


def _tie(loan: Loan, copy: np.ndarray, leaf: Any, seen: Any) -> bool:
    """Tie a leaf of a result to a loan, if it may hold the copy. Says whether it does."""
    if _is_array(seen) and np.may_share_memory(leaf, copy):
        loan.require_current()
        if (original := loan.original()) is not None:
            seen.may_be(original)
        return True
    if isinstance(handle := deferred(seen), Handle) and reach_of([leaf], False).overlaps(copy):
        handle.loans.append(loan)
        if not loan.has_holders:
            loan.is_apt_to_change = library_of(handle.kind.__module__) not in CONVERTED_AT_NEED
        return True
    return False


def _check(loans: Sequence[Loan | ContainerLoan]) -> list[Any]:
    for loan in loans:
        if lent := objects_of_this_run().pop(loan, None):
            loan.require_harmless(lent)
    return []
