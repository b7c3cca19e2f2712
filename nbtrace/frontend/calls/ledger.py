"""Follow, while tracing, the memory that foreign code may share with the program. See `loans`."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Any, TypeGuard

import numpy as np

from nbtrace.core.packages import CONVERTED_AT_NEED, library_of
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls.homes import Home, finder_outside
from nbtrace.frontend.calls.loans import Borrowing, ContainerLoan, Loan
from nbtrace.frontend.calls.results import Handle
from nbtrace.frontend.calls.sharing import reach_of
from nbtrace.frontend.calls.sites import Site
from nbtrace.frontend.guards.journal import Outcome, objects_of_this_run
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
        self._homes: dict[int, tuple[weakref.ref[Any], Home]] = {}  # by their arrays' identities

    @property
    def _is_in_block(self) -> bool:
        return current_interpreter().scope is not self._trace.stage

    def _home_of(self, array: Any) -> Home | None:
        """If foreign code has been given this very array, which the function has made."""
        original, home = self._homes.get(id(array), (lambda: None, None))
        return home if original() is array else None

    def lend(self, site: Site, template: Template) -> None:
        """For a call that is about to be made or staged."""
        for position, tracer in enumerate([*template.tracers]):
            if not _is_array(tracer):
                continue
            site.loans[position] = loan = Loan(site.label, weakref.ref(root := tracer.root))
            if self._is_outside(root):
                loan.find = finder_outside(self._trace, tracer, template)
                loan.is_homeless = not loan.find
            elif tracer.interpreter.scope is self._trace.stage:  # a block makes a new one each time
                loan.home = home = self._home_of(tracer) or Home()
                loan.find, self._homes[id(tracer)] = home.find, (weakref.ref(tracer), home)

    def _is_outside(self, root: ArrayTracer) -> bool:
        inputs = self._trace.inputs
        return inputs.is_outside(root) and type(inputs.thing_of(root)) in (np.ndarray, np.memmap)

    def note(self, site: Site, template: Template, example: Outcome, results: Results) -> None:
        """For a call that has just been staged."""
        if site.manner.may_write:
            self._note_writer(site, template)
        if named := [*compress(enumerate(template.built), site.containers.named)]:
            self._containers[site.containers] = {at: Lent(x) for at, x in named}
        for position, loan in site.loans.items():
            root, loan.example = loan.original(), example.copies.get(position)
            assert root is not None
            self._loans.append(loan)
            root.at_next_write(loan.outdate)
            # What a step has written before this call, the next step writes after it.
            loan.is_outdated = self._is_in_block and root.was_written and not loan.example
        for position, (_, seen) in enumerate(results):
            if _is_array(seen):
                site.borrowings[position] = borrowing = Borrowing(site.label)
                seen.on_read = functools.partial(self._note_read, borrowing, len(self._writers))
        self._find_holders(site, template, results)
        for loan in site.loans.values():
            # What this call has written to an outside array is taken back until the function ends.
            root = loan.original()
            loan.is_outdated |= loan.is_outside and root is not None and root.was_written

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

    def close(self, leaves: Sequence[Any], results: int) -> dict[int, Home]:
        """As the trace ends. Gives the homes of the leaves that are stored, after the `results`."""
        homes, stored = {}, defaultdict[int, set[Home | None]](set)
        for position, leaf in enumerate(leaves[results:], results):
            if isinstance(handle := deferred(leaf), Handle):
                handle.let_go()
            elif _is_array(leaf) and not self._is_outside(leaf.root):
                stored[id(leaf.root)].add(home := self._home_of(leaf))
                homes.update({position: home} if home else {})
        for loan in self._loans:
            loan.example = None  # the program outlives it
            if others := stored.get(id(loan.original())):
                loan.is_homeless = not loan.home or loan.home not in others
        for containers, own in self._containers.items():
            containers.outdated = [at for at, x in own.items() if x.has_changed]
        watched: list[Loan | ContainerLoan] = [x for x in self._loans if x.needs_watching]
        watched += self._containers
        if watched:
            host_call(function=functools.partial(_check, watched), types=(), name="check_loans")
        return homes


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
