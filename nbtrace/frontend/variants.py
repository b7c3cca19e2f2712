"""The variants of one traced function: find the one that serves a call, or trace another."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any

from nbtrace.core.errors import printable, unsupported
from nbtrace.core.forking import Lock
from nbtrace.core.limits import MOST_VARIANTS, beyond_limit
from nbtrace.core.primitive import type_of
from nbtrace.frontend.arguments import Arguments
from nbtrace.frontend.capture import Axis, Capture, Refused, capture
from nbtrace.frontend.context import name_of
from nbtrace.frontend.outside.mirrors import Choices
from nbtrace.frontend.outside.reads import Replay, Slots
from nbtrace.frontend.shortcut import Shortcut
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


class FallBack(Exception):
    """The call must run eagerly, for the reason in the message."""


@dataclass
class Family:
    """What is known of the calls whose arguments differ only in sizes and guarded values."""

    first_shapes: Sequence[Shape]
    changed_axes: set[Axis] = field(default_factory=set)
    changes: Counter[str] = field(default_factory=Counter)
    variants: list[Variant] = field(default_factory=list)
    refusals: list[tuple[str, Replay, Sequence[Shape]]] = field(default_factory=list)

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
        restless = {label for label, count in self.changes.items() if count > MOST_REFREEZES}
        choices = Choices(set(self.changes), restless, capture_as_const=settings.capture_as_const)
        # In a context of its own, Ctrl-C can leave no variable set, wherever it lands.
        return copy_context().run(capture, fn, arguments, symbolic, choices, settings.options)


class Variants:
    def __init__(self, fn: Callable[..., Any], settings: Settings, stats: Stats) -> None:
        self._fn, self._settings, self._stats = fn, settings, stats
        self._lock = Lock()
        self._made = 0
        self._latest: dict[Hashable, Variant] = {}
        self._families: dict[Hashable, Family] = {}

    def recent(self, arguments: Arguments) -> tuple[Variant, Slots] | None:
        """The variant of the last call with this signature and its slots, if it still serves."""
        variant = self._latest.get((arguments.kinds, arguments.shapes))
        if variant is None or (slots := variant.capture.slots_for(arguments)) is None:
            return None
        return variant, slots

    def select(self, arguments: Arguments) -> tuple[Variant, Slots]:
        with self._lock:
            key = arguments.kinds, tuple(map(len, arguments.shapes))
            family = self._families.get(key) or Family(arguments.shapes)
            _remember(self._families, key, family)
            for variant in reversed(family.variants):
                sizes = variant.capture.sizes_for(arguments.shapes)
                slots = None if sizes is None else variant.capture.slots_for(arguments)
                if slots is not None:
                    break
            else:
                variant = self._trace(arguments, family)
                sizes = variant.sizes
                slots = variant.capture.replay.run(arguments.tree, arguments.leaves)
                if slots is None:
                    changed = variant.capture.changes(arguments)[0]
                    cause = f"`{changed}` is different each time that it is read."
                    raise Refused(
                        unsupported(cause, "Pass it as an argument."), variant.capture.replay
                    )
                if variant.capture.captured:  # it holds values of one run of an enclosing gradient
                    return variant, slots
                family.variants = [*family.variants[1 - MOST_IN_A_FAMILY :], variant]
                self._made += 1
            variant = Variant(variant.capture, variant.program, sizes or {})
            _remember(self._latest, (arguments.kinds, arguments.shapes), variant)
            return variant, slots

    def _trace(self, arguments: Arguments, family: Family) -> Variant:
        for cause, replay, shapes in family.refusals:
            slots = replay.run(arguments.tree, arguments.leaves)
            if (shapes == arguments.shapes and slots is not None) or len(
                family.refusals
            ) >= MOST_REFUSALS:
                raise FallBack(cause)
        changed = family.variants[-1].capture.changes(arguments) if family.variants else []
        family.changes.update(set(changed))
        if self._made >= MOST_VARIANTS:
            what = f"`{changed[0]}` keeps" if changed else "its arguments keep"
            cause = f"this function has been traced {MOST_VARIANTS} times: {what} changing."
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
            with noticed("tracing", name_of(self._fn)):
                captured = family.trace(self._fn, arguments, self._settings)
        except Refused as refused:
            if self._settings.fallback:
                family.refusals.append((str(refused.error), refused.replay, arguments.shapes))
            raise
        self._stats.traces += 1
        sizes = captured.sizes_for(arguments.shapes)
        assert sizes is not None
        return Variant(captured, Program(captured.graph, captured.options, self._stats), sizes)


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    if len(table) > MOST_SIGNATURES:
        del table[next(iter(table))]
