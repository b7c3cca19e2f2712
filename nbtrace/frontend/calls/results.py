"""What a call to Python gives: its numbers are values of the graph, and the rest is checked."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import TraceError, unsupported
from nbtrace.core.primitive import Array
from nbtrace.frontend.calls.loans import Loan
from nbtrace.frontend.guards.choices import Retrace
from nbtrace.frontend.guards.journal import Outcome, objects_of_this_run
from nbtrace.frontend.guards.objects import BY_VALUE, CODE, MISSING
from nbtrace.frontend.guards.sources import Source, same_contents
from nbtrace.frontend.tracers.context import active_trace
from nbtrace.frontend.tracers.deferred import Builder, Deferred
from nbtrace.frontend.tracers.dispatch import plugin_of
from nbtrace.frontend.tracers.held import Held
from nbtrace.frontend.tracers.numbers import PYTHON_NUMBERS
from nbtrace.frontend.tracers.templates import Template, recalled
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.values import form_of
from nbtrace.ir.types import DTYPE_NAMES

# A longer list or dict stays one object, and each use of it is a further call.
MOST_ITEMS = 256


class Surprise(TraceError):
    """A call to Python has given what this variant has not foreseen, so another must serve."""

    def __init__(self, label: str) -> None:
        super().__init__(
            f"{label} has given another type, shape or value than when it was traced.\n"
            "Call it outside, and pass its result as an argument; or use partial_trace."
        )
        self.label = label


class Numeric(NamedTuple):
    form: Form
    dtype: np.dtype
    shape: tuple[Any, ...]  # None where the size may be any


class Same(NamedTuple):
    """What every call must give. An array is compared by its contents."""

    value: Any

    def __eq__(self, other: Any) -> bool:
        if type(other) is not Same or type(other.value) is not type(self.value):
            return False
        if type(self.value) is np.ndarray:
            return same_contents(self.value, other.value)
        return bool(pytree.typed_key(self.value) == pytree.typed_key(other.value))


class Outline(NamedTuple):
    """All that a program assumes of an outcome. Each part is `Numeric`, `Same` or a class."""

    structure: pytree.Structure
    parts: list[Any]
    error: Any
    written: tuple[int, ...]


class Variety(NamedTuple):
    """How the results of one call have differed from each other.

    Attributes:
        axes: The position among its leaves, and the axis, of each size that has.
    """

    axes: frozenset[tuple[int, int]] = frozenset()
    has_other_lengths: bool = False  # of its lists

    def including(self, first: Outline, second: Outline) -> "Variety":
        if first.structure != second.structure:
            kinds = {x.structure and x.structure[0] for x in (first, second)}
            return self._replace(has_other_lengths=self.has_other_lengths or kinds == {list})
        axes = {
            (position, axis)
            for position, (a, b) in enumerate(zip(first.parts, second.parts, strict=True))
            if type(a) is type(b) is Numeric and len(a.shape) == len(b.shape)
            for axis in range(len(a.shape))
            if a.shape[axis] != b.shape[axis]
        }
        return self._replace(axes=self.axes | axes)


class Reading(NamedTuple):
    """How the outcomes of one call are taken.

    Attributes:
        is_used: Whether the result counts at all.
        varies: Whether ints and strings may differ from call to call, as floats always may.
        is_frozen: Whether Python needs the values of the arrays.
        is_whole: Whether lists and dicts stay the objects that they are.
        bools_vary: Whether bools count among those ints. Otherwise each gets a variant.
        open_axes: Those of its arrays that may have any size, as `Variety` lists them.
    """

    is_used: bool
    varies: bool = False
    is_frozen: bool = False
    is_whole: bool = False
    bools_vary: bool = False
    open_axes: frozenset[tuple[int, int]] = frozenset()

    def outline(self, outcome: Outcome) -> tuple[Outline, list[Any]]:
        """Also gives the result's leaves."""
        leaves, structure = pytree.flatten(outcome.result if self.is_used else None, self._is_whole)
        error = outcome.error and (type(outcome.error), str(outcome.error))
        parts = [*map(self._part, map(outcome.as_given, leaves), itertools.count())]
        return Outline(structure, parts, error, (*outcome.written,)), leaves

    def _is_whole(self, x: Any) -> bool:
        is_long = isinstance(x, list | dict) and len(x) > MOST_ITEMS
        return is_long or (self.is_whole and not isinstance(x, tuple) and not plugin_of(x))

    def _part(self, x: Any, position: int) -> Any:
        kind = type(x)
        is_array = kind in (np.ndarray, np.memmap) and x.dtype in DTYPE_NAMES
        is_number = kind in PYTHON_NUMBERS or (
            issubclass(kind, np.generic) and x.dtype in DTYPE_NAMES
        )
        if is_array or is_number:
            array = np.asarray(x)
            is_int = array.dtype.kind in ("iub" if self.bools_vary else "iu")
            may_vary = is_array or array.dtype.kind in "fc" or (self.varies and is_int)
            if may_vary and not self.is_frozen:
                sizes = enumerate(array.shape)
                shape = (None if (position, a) in self.open_axes else n for a, n in sizes)
                return Numeric(form_of(x), array.dtype, tuple(shape))
            is_huge = array.dtype == object and self.varies  # an int beyond 64 bits
            return kind if is_huge else Same(np.array(x) if is_array else x)
        is_value = issubclass(kind, BY_VALUE) and not (self.varies and x is not None)
        is_unique = x is MISSING or x is NotImplemented or issubclass(kind, CODE)
        return Same(x) if is_value or is_unique or kind is Held else kind


class Handle(Deferred):
    """An object that a call to Python has given, or an outside one that such calls use.

    Attributes:
        example: What it is while tracing.
        depends: The floats that went into making it.
        loans: Those of the arrays that it holds.
    """

    def __init__(self, example: Any, label: str, key: object, depends: list[Array]) -> None:
        self.example, self.kind, self.label = example, type(example), label
        self.key, self.depends, self.loans = key, depends, list[Loan]()

    def builder(self, template: Template) -> Builder:
        template.handles.append(self)
        if isinstance(key := self.key, Source):
            return recalled(key)
        return lambda arrays: objects_of_this_run()[key]

    def require_current(self) -> None:
        """Raise if it holds the copy of an array that has been written since."""
        for loan in self.loans:
            loan.require_current()

    def let_go(self) -> None:
        """It is put where tracing cannot follow its uses."""
        for loan in self.loans:
            loan.is_let_go = True

    def specialised(self) -> Any:
        choices = active_trace().choices
        if self.label in choices.fixed or not issubclass(self.kind, BY_VALUE):
            cause = f"Python needs the value of `{self.label}`, which only the running program has."
            raise unsupported(cause, "Pass it as an argument, or use partial_trace.")
        choices.fixed.add(self.label)
        raise Retrace


def mutable_containers(tree: Any) -> Iterator[Any]:
    if (parts := pytree.split(tree)) is not None:
        yield from [tree] * (not isinstance(tree, tuple) and not plugin_of(tree))
        for child in parts[1]:
            yield from mutable_containers(child)
