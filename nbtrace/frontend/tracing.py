"""`trace`: choose or compile a variant for each call, and run it."""

import functools
import logging
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, overload

import numpy as np

import nbtrace.frontend.functions  # noqa: F401  (fills the dispatch table)
from nbtrace.core import pytree
from nbtrace.core.primitive import EVALUATE, current_interpreter
from nbtrace.frontend.capture import Arguments, Axis, Capture, capture, name_of
from nbtrace.frontend.conversion import in_form, lift
from nbtrace.frontend.tracer import Form
from nbtrace.ir.dims import Shape
from nbtrace.passes.pipeline import Pass
from nbtrace.runtime.call import Program, Sizes, Stats, call
from nbtrace.runtime.compiler import Options

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

# Beyond these, the oldest are forgotten and would be traced again.
MOST_SIGNATURES = 1024
MOST_VARIANTS = 32

_logger = logging.getLogger("nbtrace")


class _Variant(NamedTuple):
    capture: Capture
    program: Program


class _Entry:
    """A variant at the sizes of one signature."""

    def __init__(self, variant: _Variant, sizes: Sizes) -> None:
        self.variant, self.sizes = variant, sizes

    @functools.cached_property
    def run(self) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        return self.variant.program.runner(self.sizes)


class _Family:
    """The variants for arguments that differ in their sizes alone."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.first_shapes = shapes
        self.changed: set[Axis] = set()
        self.variants: list[_Variant] = []


class Traced(Generic[P, R]):
    """A function that `trace` compiles. `stats` counts its calls, traces and compiles."""

    __wrapped__: Callable[P, R]

    def __init__(self, fn: Callable[P, R], options: Options, dynamic: bool | None) -> None:
        if not callable(fn):
            raise TypeError(f"trace needs a function, not {type(fn).__name__}")
        if dynamic not in (None, True, False):
            raise ValueError(f"dynamic must be None, True or False, not {dynamic!r}")
        functools.update_wrapper(self, fn, updated=())
        self.stats = Stats()
        self._options, self._dynamic = options, dynamic
        self._lock = threading.RLock()
        self._entries: dict[Hashable, _Entry] = {}
        self._families: dict[Hashable, _Family] = {}

    @overload
    def __get__(self, instance: None, owner: type) -> "Traced[P, R]": ...

    @overload
    def __get__(
        self: "Traced[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Traced[Q, R]": ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<traced {name_of(self.__wrapped__)}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        interpreter = current_interpreter()
        if interpreter.stage:
            return self.__wrapped__(*args, **kwargs)
        self.stats.calls += 1
        arguments = Arguments(args, kwargs)
        entry = self._entries.get((arguments.kinds, arguments.shapes))
        if entry is None or not entry.variant.capture.is_current(arguments.leaves):
            entry = self._select(arguments)
        captured, program = entry.variant
        if interpreter is not EVALUATE or captured.captured:
            # Under an eager gradient the whole call is one entry on the tape.
            values = [lift(arguments.leaves[position]) for position in arguments.positions]
            return captured.results.rebuild(
                call(*values, *captured.captured, program=program, sizes=entry.sizes)
            )
        outputs = iter(entry.run(arguments.values))
        structure, slots = captured.results
        leaves = [in_form(next(outputs), slot) if type(slot) is Form else slot for slot in slots]
        return pytree.unflatten(structure, leaves)

    def _select(self, arguments: Arguments) -> _Entry:
        with self._lock:
            key = arguments.kinds, tuple(map(len, arguments.shapes))
            family = self._families.get(key) or _Family(arguments.shapes)
            _remember(self._families, key, family)
            for variant in reversed(family.variants):
                sizes = variant.capture.sizes_for(arguments.shapes)
                if sizes is not None and variant.capture.is_current(arguments.leaves):
                    break
            else:
                variant = self._trace(arguments, family)
                sizes = variant.capture.sizes_for(arguments.shapes)
                assert sizes is not None
                if variant.capture.captured:  # it holds values of one run of an enclosing gradient
                    return _Entry(variant, sizes)
                family.variants = [*family.variants[1 - MOST_VARIANTS :], variant]
            entry = _Entry(variant, sizes)
            _remember(self._entries, (arguments.kinds, arguments.shapes), entry)
            return entry

    def _trace(self, arguments: Arguments, family: _Family) -> _Variant:
        if self.stats.traces:
            changed = family.variants and family.variants[-1].capture.watch.change()
            reason = f"`{changed}` has changed" if changed else "its arguments have a new signature"
            _logger.info("tracing %s again: %s", name_of(self.__wrapped__), reason)
        family.changed |= _changed_axes(family.first_shapes, arguments.shapes)
        symbolic = symbolic_axes(self._dynamic, arguments, family.changed)
        captured = capture(self.__wrapped__, arguments, symbolic)
        self.stats.traces += 1
        return _Variant(captured, Program(captured.graph, self._options, self.stats))


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    if len(table) > MOST_SIGNATURES:
        del table[next(iter(table))]


def _changed_axes(before: Sequence[Shape], now: Sequence[Shape]) -> set[Axis]:
    return {
        (i, axis)
        for i, shape in enumerate(now)
        for axis, n in enumerate(shape)
        if n != before[i][axis]
    }


def symbolic_axes(dynamic: bool | None, arguments: Arguments, changed: set[Axis]) -> set[Axis]:
    if dynamic is None:
        return changed
    return {
        (i, axis)
        for i, shape in enumerate(arguments.shapes)
        for axis in range(len(shape))
        if dynamic
    }


@overload
def trace(
    fn: Callable[P, R],
    *,
    backend: str = ...,
    opt_level: int = ...,
    passes: Sequence[Pass] | None = ...,
    dynamic: bool | None = ...,
) -> Traced[P, R]: ...


@overload
def trace(
    fn: None = None,
    *,
    backend: str = ...,
    opt_level: int = ...,
    passes: Sequence[Pass] | None = ...,
    dynamic: bool | None = ...,
) -> Callable[[Callable[P, R]], Traced[P, R]]: ...


def trace(
    fn: Callable[P, R] | None = None,
    *,
    backend: str = "auto",
    opt_level: int = 2,
    passes: Sequence[Pass] | None = None,
    dynamic: bool | None = None,
) -> Any:
    """Compile a NumPy function, once for each signature of its arguments. A decorator.

    Args:
        backend: "cpu" (which "auto" chooses), or "numpy" to interpret the optimised graph.
        opt_level: 0 for no optional pass, 1 for the graph passes, 2 for fusion too.
        passes: Graph-level passes to run in place of `nbtrace.passes.default_pipeline()`.
        dynamic: When sizes are symbolic, so that one program serves them all: None once an axis
            has changed, True at once, False never.
    """
    options = Options(backend, opt_level, passes)
    return (
        Traced(fn, options, dynamic) if fn is not None else lambda fn: Traced(fn, options, dynamic)
    )
