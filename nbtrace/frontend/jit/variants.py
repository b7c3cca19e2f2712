"""The variants of one traced function: find the one that serves a call, or trace another."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.collecting import collecting_rarely
from nbtrace.core.errors import TraceError, printable, unsupported
from nbtrace.core.forking import Lock
from nbtrace.core.limits import MOST_VARIANTS, beyond_limit
from nbtrace.core.primitive import type_of
from nbtrace.frontend.capture.arguments import Arguments
from nbtrace.frontend.capture.attempts import Axis, Refused, capture
from nbtrace.frontend.capture.late_values import IN_ARRAYS, NEEDED
from nbtrace.frontend.capture.record import Capture
from nbtrace.frontend.guards.choices import Choices
from nbtrace.frontend.guards.journal import running
from nbtrace.frontend.guards.recorder import Guards, Values
from nbtrace.frontend.jit.shortcut import Shortcut
from nbtrace.frontend.tracers.context import name_of
from nbtrace.frontend.tracers.dispatch import plugin_of
from nbtrace.ir.dims import Shape
from nbtrace.runtime.call import Program, Sizes, Stats
from nbtrace.runtime.compiler import Options
from nbtrace.runtime.notice import noticed

# Beyond these, the oldest are forgotten and would be traced again.
MOST_SIGNATURES = 1024
MOST_IN_A_FAMILY = 32

# After this many failed traces, calls that no variant serves fall back without another try.
MOST_REFUSALS = 4

# A captured array whose values Python needs is a constant, until it has changed this often.
MOST_REFREEZES = 8

_logger = logging.getLogger("nbtrace")


@dataclass(frozen=True)
class Settings:
    """The options of `trace`: those of the compiler, and the rest."""

    options: Options
    dynamic: bool | None
    fallback: bool
    check: bool
    capture_as_const: bool
    trace_gmcallback: bool

    def __post_init__(self) -> None:
        if self.dynamic not in (None, True, False):
            raise ValueError(f"dynamic must be None, True or False, not {self.dynamic!r}")


@dataclass
class Variant:
    """A compiled program at the sizes of one call."""

    capture: Capture
    program: Program
    sizes: Sizes
    shortcut: Shortcut | None = None


@dataclass
class Findings:
    """What one function's traces have learnt of its calls to Python, by their labels."""

    at_run_time: set[str] = field(default_factory=set)
    examples: dict[Hashable, Any] = field(default_factory=dict)
    surprises: Counter[str] = field(default_factory=Counter)  # those that have led to a trace
    staged_branches: set[str] | None = None  # once Python has needed values. See `Choices`.


@dataclass
class Family:
    """What is known of the calls whose arguments differ only in sizes and guarded values."""

    first_shapes: Sequence[Shape]
    findings: Findings = field(default_factory=Findings)
    changed_axes: set[Axis] = field(default_factory=set)
    changes: Counter[str] = field(default_factory=Counter)
    variants: list[Variant] = field(default_factory=list)
    refusals: list[tuple[str, Guards, Sequence[Shape]]] = field(default_factory=list)

    def trace(self, fn: Callable[..., Any], arguments: Arguments, settings: Settings) -> Capture:
        axes = [(i, axis) for i, shape in enumerate(arguments.shapes) for axis in range(len(shape))]
        self.changed_axes |= {
            (i, a) for i, a in axes if arguments.shapes[i][a] != self.first_shapes[i][a]
        }
        symbolic = (
            self.changed_axes if settings.dynamic is None else set(axes if settings.dynamic else ())
        )
        if settings.options.memory_budget is not None:
            symbolic = set()  # what fits a budget depends on the sizes
        changes, findings = self.changes + self.findings.surprises, self.findings
        restless = {label for label, count in changes.items() if count > MOST_REFREEZES}
        choices = Choices(
            set(changes),
            restless,
            findings.at_run_time,
            findings.examples,
            settings.capture_as_const,
        )
        if findings.staged_branches is not None:
            choices.takes_values, choices.staged_branches = True, set(findings.staged_branches)
        # In a context of its own, Ctrl-C can leave no variable set, wherever it lands.
        captured = copy_context().run(capture, fn, arguments, symbolic, choices, settings.options)
        findings.staged_branches = choices.staged_branches if choices.takes_values else None
        return captured


class Variants:
    def __init__(self, fn: Callable[..., Any], settings: Settings, stats: Stats) -> None:
        self._fn, self._settings, self._stats = fn, settings, stats
        self._lock = Lock()
        self.made = 0
        self._latest: dict[Hashable, Variant] = {}
        self._families: dict[Hashable, Family] = {}
        self.findings = Findings()
        self._whole: set[int | str] = set()
        self._containers: dict[int | str, tuple[int, Hashable]] = {}

    def arguments(self, args: Any, kwargs: Any) -> Arguments:
        return Arguments(args, kwargs, self._whole)

    def notices_change(self, args: Any, kwargs: Any) -> bool:
        """Whether a container has come again, changed. Then only what is read of it counts."""
        before = len(self._whole)
        for place, x in (*enumerate(args), *kwargs.items()):
            if (
                place not in self._whole
                and not isinstance(x, tuple | np.ndarray)
                and not plugin_of(x)
                and pytree.split(x)
            ):
                now, last = (id(x), Arguments((x,), {}).kinds), self._containers.get(place)
                self._containers[place] = now
                self._whole |= {place} if last and last[0] == now[0] and last != now else set()
        return len(self._whole) > before

    def recent(self, arguments: Arguments) -> tuple[Variant, Values] | None:
        """The variant of the last call with this signature and its values, if it still serves."""
        variant = self._latest.get((arguments.kinds, arguments.shapes))
        if variant is None or (values := variant.capture.values_for(arguments)) is None:
            return None
        return variant, values

    def select(
        self, arguments: Arguments, surprised: Mapping[int, str] = {}
    ) -> tuple[Variant, Values]:
        """`surprised` has the captures that this call has tried, by id, and what stopped each."""
        with self._lock:
            family = self._family(arguments)
            for variant in reversed(family.variants):
                sizes = (
                    None
                    if id(variant.capture) in surprised
                    else variant.capture.sizes_for(arguments.shapes)
                )
                if (
                    sizes is not None
                    and (values := variant.capture.values_for(arguments)) is not None
                ):
                    break
            else:
                self.findings.surprises.update({*surprised.values()})
                variant, values = self._new(arguments, family)
                sizes = variant.sizes
                if variant.capture.captured:  # it holds values of one run of an enclosing gradient
                    return variant, values
                family.variants = [*family.variants[1 - MOST_IN_A_FAMILY :], variant]
                self.made += 1
            variant = Variant(variant.capture, variant.program, sizes or {})
            _remember(self._latest, (arguments.kinds, arguments.shapes), variant)
            return variant, values

    def withdraw(self, captured: Capture, arguments: Arguments, cause: str) -> None:
        """Its program has refused a call halfway. Such calls are now refused before they start."""
        with self._lock:
            family = self._family(arguments)
            family.variants = [x for x in family.variants if x.capture is not captured]
            family.refusals.append((cause, captured.guards, arguments.shapes))
            self._latest = {k: x for k, x in self._latest.items() if x.capture is not captured}

    def _family(self, arguments: Arguments) -> Family:
        key = arguments.kinds, tuple(map(len, arguments.shapes))
        family = self._families.get(key) or Family(arguments.shapes, self.findings)
        _remember(self._families, key, family)
        return family

    def _new(self, arguments: Arguments, family: Family) -> tuple[Variant, Values]:
        """What the trace has read may change before it ends, in another thread say."""
        for _ in range(MOST_REFUSALS):
            variant = self._trace(arguments, family)
            if (values := variant.capture.values_for(arguments)) is not None:
                return variant, values
            changed = variant.capture.guards.changes(arguments.tree, arguments.leaves)
            family.changes.update({*changed})
        cause = (
            f"`{changed[0] if changed else 'something'}` is different each time that it is read."
        )
        raise Refused(unsupported(cause, "Pass it as an argument."), variant.capture.guards)

    def _trace(self, arguments: Arguments, family: Family) -> Variant:
        for cause, guards, shapes in family.refusals:
            is_same = (
                shapes == arguments.shapes
                and guards.run(arguments.tree, arguments.leaves) is not None
            )
            if is_same or (self._settings.fallback and len(family.refusals) >= MOST_REFUSALS):
                raise TraceError(cause)
        last = family.variants[-1].capture.guards if family.variants else None
        changed = last.changes(arguments.tree, arguments.leaves) if last else []
        family.changes.update(set(changed))
        restless = [
            label for label, count in self.findings.surprises.items() if count > MOST_IN_A_FAMILY
        ]
        if needed := next((label for label in restless if label.startswith(NEEDED)), None):
            cause = f"this function has been traced {self.made} times: {needed} keeps changing."
            raise beyond_limit(cause, IN_ARRAYS)
        if restless or self.made >= MOST_VARIANTS:
            what = (
                f"`{(restless or changed)[0]}` keeps"
                if restless or changed
                else "its arguments keep"
            )
            cause = f"this function has been traced {self.made} times: {what} changing."
            raise beyond_limit(cause, "Pass what changes as an array, or use partial_trace.")
        if self._stats.traces:
            types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in map(type_of, arguments.values))
            reason = (
                f"`{changed[0]}` has changed"
                if changed
                else f"its arguments have a new signature, with the inputs ({types})"
            )
            _logger.info("tracing %s again: %s", printable(name_of(self._fn)), reason)
        try:
            with noticed("tracing", name_of(self._fn)), collecting_rarely():
                captured = family.trace(self._fn, arguments, self._settings)
        except Refused as refused:
            # A trace that has called unknown code is not tried again, so as to call none in vain.
            if self._settings.fallback or ((run := running.get()) and run.journal):
                family.refusals.append((str(refused.error), refused.guards, arguments.shapes))
            raise
        self._stats.traces += 1
        sizes = captured.sizes_for(arguments.shapes)
        assert sizes is not None
        return Variant(captured, Program(captured.graph, captured.options, self._stats), sizes)


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    if len(table) > MOST_SIGNATURES:
        del table[next(iter(table))]
