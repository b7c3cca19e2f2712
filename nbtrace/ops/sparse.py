"""`sparse_product`: a sparse matrix, which is a fixed pattern and its entries, times an array.

All index work is done once, while tracing. What runs is a gather and a sum along short rows.
"""

import functools
import importlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, Primitive, Sample, shape_of, type_of
from nbtrace.core.rules import Batching, Custom, Linearized, Pushed
from nbtrace.ir import guards
from nbtrace.ir.loops import require
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops.complex_parts import conjugated
from nbtrace.ops.elementwise import add, multiply, where
from nbtrace.ops.indexing import gather
from nbtrace.ops.reductions import broadcast_to, spread, sum_
from nbtrace.ops.shapes import reshaped, transposed
from nbtrace.ops.slicing import concatenate
from nbtrace.ops.sources import filled

# Rows are padded to one length as long as that adds no more than this share of entries.
MOST_PADDING = 0.35


class Pattern:
    """Where each entry of a sparse matrix is. Entries in one place add up."""

    def __init__(self, shape: Sequence[int], rows: Any, columns: Any) -> None:
        self.shape = int(shape[0]), int(shape[1])
        self.rows, self.columns = np.array(rows, INDEX), np.array(columns, INDEX)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"sparse[{self.shape[0]},{self.shape[1]}]"

    def __hash__(self) -> int:
        return hash((self.shape, len(self)))

    def __eq__(self, other: Any) -> bool:
        return self is other or (
            type(other) is Pattern
            and self.shape == other.shape
            and np.array_equal(self.rows, other.rows)
            and np.array_equal(self.columns, other.columns)
        )

    @functools.cached_property
    def T(self) -> "Pattern":
        return Pattern(self.shape[::-1], self.columns, self.rows)

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """Each entry's position in row-major order."""
        return self.rows * self.shape[1] + self.columns

    @functools.cached_property
    def by_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The entries' numbers, row by row; and where each row starts among those."""
        counts = np.bincount(self.rows, minlength=self.shape[0])
        return np.argsort(self.rows, kind="stable"), np.concatenate([[0], np.cumsum(counts)])

    def csr(self, entries: np.ndarray) -> Any:
        order, starts = self.by_rows
        kind = importlib.import_module("scipy.sparse").csr_array
        return kind((entries[order], self.columns[order], starts.copy()), self.shape)

    @functools.cached_property
    def groups(self) -> list[np.ndarray]:
        """Rows of about one length."""
        lengths = np.diff(self.by_rows[1])
        if lengths.max(initial=0) * len(lengths) <= (1 + MOST_PADDING) * len(self):
            return [np.arange(len(lengths))]
        classes = np.ceil(np.log2(np.maximum(lengths, 1)))
        return [np.flatnonzero(classes == own) for own in np.unique(classes)]


def by_gathers(entries: Array, x: Array, *, pattern: Pattern) -> list[Array]:
    """The product in plain ops. Each row has its own sum, so rows run in parallel."""
    (order, starts), rest = pattern.by_rows, shape_of(x)[1:]
    if not len(pattern):
        return [filled(type_of(x).with_shape((pattern.shape[0], *rest)), 0)]

    def of_group(rows: np.ndarray) -> Array:
        lengths = starts[rows + 1] - starts[rows]
        steps = np.arange(max(lengths.max(), 1))
        is_entry = steps < lengths[:, None]
        numbers = order[np.where(is_entry, starts[rows][:, None] + steps, 0)]
        shape, further = (*numbers.shape, *rest), tuple(range(2, 2 + len(rest)))
        own = spread(gather(entries, numbers), further, shape)
        terms = multiply(own, gather(x, pattern.columns[numbers]))
        if not is_entry.all():
            terms = where(spread(is_entry, further, shape), terms, filled(type_of(terms), 0))
        return sum_(terms, axes=(1,))

    sums = [*map(of_group, pattern.groups)]
    if len(sums) == 1:
        return sums
    return [gather(concatenate(*sums, axis=0), np.argsort(np.concatenate(pattern.groups)))]


def _infer(entries: Type, x: Type, *, pattern: Pattern) -> Type:
    require(entries == x.with_shape((len(pattern),)), "the entries do not fit")
    require(x.shape[0] == pattern.shape[1], "the operand does not fit")
    return x.with_shape((pattern.shape[0], *x.shape[1:]))


def _evaluate(entries: np.ndarray, x: np.ndarray, *, pattern: Pattern) -> np.ndarray:
    product = pattern.csr(entries) @ x.reshape(len(x), math.prod(x.shape[1:]))
    return product.reshape(pattern.shape[0], *x.shape[1:]).astype(x.dtype, copy=False)


def _linearize(
    operands: Sequence[Array], needed: Sequence[bool], *, pattern: Pattern
) -> Linearized:
    entries, x = operands

    def by_entries(dy: Array) -> Array:
        terms = multiply(gather(dy, pattern.rows), gather(conjugated(x), pattern.columns))
        further = tuple(range(1, len(shape_of(x))))
        return sum_(terms, axes=further) if further else terms

    def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
        (dy,) = cotangents
        return [
            by_entries(dy) if needed[0] else None,
            sparse_product(conjugated(entries), dy, pattern=pattern.T) if needed[1] else None,
        ]

    return Linearized([sparse_product(entries, x, pattern=pattern)], pullback)


def _push(operands: Sequence[Array], tangents: Sequence[Array], *, pattern: Pattern) -> Pushed:
    pairs = (tangents[0], operands[1]), (operands[0], tangents[1])
    terms = (
        sparse_product(a, x, pattern=pattern) for a, x in pairs if a is not None and x is not None
    )
    return [sparse_product(*operands, pattern=pattern)], [functools.reduce(add, terms)]


def _batch(flags: Sequence[bool], entries: Array, x: Array, *, pattern: Pattern) -> Array:
    """Many operands are further columns. Many matrices are the blocks of a larger one."""
    if not flags[0]:
        swapped = [1, 0, *range(2, len(shape_of(x)))]
        return transposed(sparse_product(entries, transposed(x, swapped), pattern=pattern), swapped)
    count, (m, n), rest = shape_of(entries)[0], pattern.shape, shape_of(x)[1 + flags[1] :]
    blocks = np.arange(count := guards.concrete(count))[:, None]
    places = (pattern.rows + m * blocks).ravel(), (pattern.columns + n * blocks).ravel()
    x = reshaped(broadcast_to(x, (count, n, *rest)), (count * n, *rest))
    whole = Pattern((count * m, count * n), *places)
    product = sparse_product(reshaped(entries, (len(whole),)), x, pattern=whole)
    return reshaped(product, (count, m, *rest))


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    uneven = Pattern((7, 5), np.minimum(rng.integers(0, 12, 21), 5), rng.integers(0, 5, 21))
    yield [rng.random(21), rng.random(5)], {"pattern": uneven}
    yield [rng.random(21) + 1j, rng.random((7, 3)) * 2j], {"pattern": uneven.T}


sparse_product: Primitive = Primitive(
    "sparse_product",
    infer=_infer,
    evaluate=_evaluate,
    derivative=Custom(_linearize, _push),
    batching=Batching(_batch, selective=True),
    samples=_samples,
)
