"""What a traced sparse matrix holds: a pattern that is known while tracing, and its entries.

So index work is done once, and mostly by SciPy itself. Given a matrix whose entries are their own
numbers, it shows where a slice, a transpose or a stack takes each of them.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import Array, current_interpreter
from nbtrace.frontend.overloads.numpy.subclasses import viewed
from nbtrace.frontend.tracers.constants import is_constant_array, mapped, released
from nbtrace.frontend.tracers.dispatch import LibraryTracer
from nbtrace.frontend.tracers.tracer import Tracer, note_tracer
from nbtrace.frontend.tracers.values import as_array, lift
from nbtrace.frontend.transforms.closures import tracer_of
from nbtrace.ops.indexing import gather, scatter_add
from nbtrace.ops.sparse import Pattern

FORMATS = ("csr", "csc", "coo", "dia", "lil", "dok", "bsr")

# These have their entries in an array, in an order of their own.
_WITH_DATA = FORMATS[:3]


def scipy_sparse() -> Any:
    return importlib.import_module("scipy.sparse")


def is_real(x: Any) -> bool:
    """Whether it is one of SciPy's own matrices, with two axes."""
    kind = getattr(type(x), "stands_for", type(x))
    is_scipys = getattr(sys.modules.get("scipy.sparse"), kind.__name__, None) is kind
    return is_scipys and kind.__name__[:3] in FORMATS and x.ndim == 2


def picked(entries: Any, numbers: np.ndarray) -> Any:
    """`entries[numbers]`, where those are known to be in range."""
    if np.array_equal(numbers, np.arange(len(entries))):
        return as_array(entries.copy())
    return tracer_of(gather(lift(entries), np.asarray(numbers, int)))


class Stored(LibraryTracer):
    """
    Attributes:
        kind: The class that it stands for.
        assigned: The entries that have been assigned one by one, by their places.
        may_drop: Whether SciPy would have dropped the entries that turn out to be zero.
    """

    may_drop = False

    def __init__(self, kind: type, pattern: Pattern, entries: Any) -> None:
        self.kind, self._pattern, self._entries = kind, pattern, as_array(entries)
        self.assigned: dict[tuple[int, int], Any] = {}
        self._scope: Any = current_interpreter().scope
        note_tracer(self)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.kind

    shape = property(lambda self: self._pattern.shape)
    dtype = property(lambda self: self._entries.dtype)
    format = property(lambda self: self.kind.__name__[:3])
    is_matrix = property(lambda self: self.kind.__name__.endswith("matrix"))
    ndim = 2

    @property
    def pattern(self) -> Pattern:
        self._take_assigned()
        return self._pattern

    @property
    def entries(self) -> Any:
        self._take_assigned()
        return self._entries

    def as_outside(self) -> None:
        self._scope = "outside"
        if self.format not in _WITH_DATA:
            self._entries.protected_as = "a sparse matrix from outside the function"

    def freezable(self) -> list[Array]:
        return [self.entries.value]

    def require_changeable(self) -> None:
        if self._scope is not current_interpreter().scope:
            cause = (
                "a sparse matrix from outside a function, a loop or a branch cannot change in it."
            )
            raise unsupported(
                cause, "Collect rows, columns and values, and make a coo_array of them."
            )

    def replace(self, other: "Stored") -> None:
        self.require_changeable()
        self._pattern, self._entries, self.assigned = other.pattern, other.entries, {}
        self.may_drop |= other.may_drop

    def stored_at(self, row: int, column: int) -> Any:
        if (row, column) in self.assigned:
            return self.assigned[row, column]
        order, starts = self._pattern.by_rows
        own = order[starts[row] : starts[row + 1]]
        terms = [self._entries[int(i)] for i in own[self._pattern.columns[own] == column]]
        return sum(terms[1:], terms[0]) if terms else self.dtype.type(0)

    def _take_assigned(self) -> None:
        if assigned := self.assigned:
            self.assigned = {}
            rows, columns = np.array([*assigned]).T
            self.overwrite(rows, columns, np.stack([*map(as_array, assigned.values())]))

    def overwrite(self, rows: np.ndarray, columns: np.ndarray, values: Any) -> None:
        """Of values for one place, the last wins."""
        old, new = self.pattern, Pattern(self.shape, rows, columns)
        kept = np.flatnonzero(~np.isin(old.keys, new.keys))
        last = len(new) - 1 - np.unique(new.keys[::-1], return_index=True)[1]
        places = (
            np.r_[a[kept], b[last]] for a, b in [(old.rows, new.rows), (old.columns, new.columns)]
        )
        entries = np.concatenate(
            [picked(self.entries, kept), picked(values.astype(self.dtype), last)]
        )
        self.replace(self.of_kind(self.kind, Pattern(self.shape, *places), entries))

    @classmethod
    def of_kind(cls, kind: type, pattern: Pattern, entries: Any) -> Any:
        """With the entries in that format's order. Those in one place add up, except in COO."""
        if kind.__name__.startswith("coo"):
            return cls(kind, pattern, entries)
        is_by_columns = kind.__name__.startswith("csc")
        keys = pattern.T.keys if is_by_columns else pattern.keys
        _, first, numbers = np.unique(keys, return_index=True, return_inverse=True)
        own = Pattern(pattern.shape, pattern.rows[first], pattern.columns[first])
        if len(own) == len(pattern):
            return cls(kind, own, picked(as_array(entries), first))
        totals = np.zeros(len(own), entries.dtype)
        return cls(kind, own, tracer_of(scatter_add(totals, lift(entries), numbers)))

    def in_format(self, format: str) -> type:
        return getattr(scipy_sparse(), format + self.kind.__name__[3:])

    def like(self, pattern: Pattern, entries: Any, format: str = "") -> Any:
        made = type(self).of_kind(self.in_format(format or self.format), pattern, entries)
        return made.dropping(self.may_drop or self.format not in _WITH_DATA)

    def with_entries(self, entries: Any) -> Any:
        return type(self)(self.kind, self.pattern, entries).dropping(self.may_drop)

    def dropping(self, may_drop: bool = True) -> Any:
        self.may_drop = may_drop
        return self

    def empty(self) -> Any:
        """SciPy's matrix of this class and shape, to show a result's class or its error."""
        if self.format == "dia":  # SciPy's product of two without a diagonal fails
            return self.kind((np.zeros((1, 1), self.dtype), [0]), self.shape)
        return self.kind(self.shape, dtype=self.dtype)


def parts_of(matrix: Any) -> tuple[Pattern, np.ndarray]:
    """Of a real matrix. Its `data` is the entries themselves, if it has them in one array."""
    if matrix.format not in _WITH_DATA[:2]:
        own = matrix.tocoo(copy=False)
        return Pattern(own.shape, own.row, own.col), own.data
    majors = np.repeat(np.arange(len(matrix.indptr) - 1), np.diff(matrix.indptr))
    places = (majors, matrix.indices[: len(majors)])[:: 1 if matrix.format == "csr" else -1]
    data = matrix.data if len(matrix.data) == len(majors) else matrix.data[: len(majors)]
    return Pattern(matrix.shape, *places), data


def real_matrix(kind: Any, pattern: Pattern, entries: np.ndarray) -> Any:
    format, own = kind.__name__[:3], pattern.T if kind.__name__.startswith("csc") else pattern
    narrow = np.int32 if max(*pattern.shape, len(pattern)) < 2**31 else np.int64
    if format in _WITH_DATA[:2]:
        return kind(
            (entries, own.columns.astype(narrow), own.by_rows[1].astype(narrow)), pattern.shape
        )
    places = pattern.rows.astype(narrow), pattern.columns.astype(narrow)
    return kind(scipy_sparse().coo_array((entries, places), pattern.shape))


def rearranged(traced: type[Stored], function: Callable[..., Any], *parts: Any) -> Any:
    """What a function gives that only moves the numbers in its arguments about."""
    pieces: list[Any] = [np.zeros(1, bool)]
    sources: list[Stored] = []

    def numbered(entries: Any) -> np.ndarray:
        first = sum(map(len, pieces))
        pieces.append(as_array(entries).ravel())
        return np.arange(first, first + len(pieces[-1]), dtype=float).reshape(np.shape(entries))

    def leaf(x: Any) -> Any:
        if is_real(x):
            x = traced(type(x), *parts_of(x))
        if type(x) is not traced:
            return x if x is None else numbered(x)
        sources.append(x)
        has_repeats = len(np.unique(x.pattern.keys)) < len(x.pattern)
        own = x.like(x.pattern, x.entries, "csr") if has_repeats else x
        return x.kind(real_matrix(own.kind, own.pattern, numbered(own.entries)))

    result = function(*mapped(leaf, parts))
    entries = np.concatenate(pieces)
    if not is_real(result):
        dense = result.toarray() if scipy_sparse().issparse(result) else result
        return dense_like(
            result, picked(entries, np.asarray(dense, int).ravel()).reshape(np.shape(dense))[()]
        )
    pattern, numbers = parts_of(result)
    made = traced(type(result), pattern, picked(entries, numbers.astype(int)))
    return made.dropping(any(x.may_drop for x in sources))


def dense_like(example: Any, x: Any) -> Any:
    """SciPy's older classes give a `np.matrix` where the newer give an array."""
    return viewed(as_array(x), np.matrix, None) if type(example) is np.matrix else x


def splitter(traced: type[Stored]) -> Callable[[Any], Any]:
    """To `pytree`, a matrix holds its entries."""

    def build(keys: Sequence[Any], children: list[Any]) -> Any:
        ((kind, pattern),), (entries,) = keys, children
        if np.shape(entries) != (len(pattern),):
            cause = "a sparse matrix cannot get a further axis, as under vmap or in a Jacobian."
            raise unsupported(cause, "Pass or return its `.data` instead.")
        if isinstance(entries, Tracer) and not is_constant_array(entries):
            return traced(kind, pattern, entries)
        return real_matrix(kind, pattern, released(entries))

    def split(x: Any) -> Any:
        if type(x) is not traced and not is_real(x):
            return None
        pattern, entries = (x.pattern, x.entries) if type(x) is traced else parts_of(x)
        return pytree.Custom((_Layout(x.__class__, pattern),), build), [entries]

    return split


class _Layout(NamedTuple):
    kind: type
    pattern: Pattern
