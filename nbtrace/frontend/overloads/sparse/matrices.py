"""The methods and operators of a traced sparse matrix.

SciPy drops some entries that turn out to be zero. A pattern here does not depend on values, so
those stay as explicit zeros. Where that would show, in `data` or `nnz`, a call raises.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.errors import TraceError, located, unsupported
from nbtrace.frontend.overloads.numpy.composite import forbid, known
from nbtrace.frontend.overloads.sparse.storage import (
    FORMATS,
    Stored,
    dense_like,
    is_real,
    parts_of,
    picked,
    real_matrix,
    rearranged,
)
from nbtrace.frontend.tracers.constants import is_constant_array, released
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.deferred import unwrapped
from nbtrace.frontend.tracers.values import as_array, lift
from nbtrace.frontend.transforms.closures import tracer_of
from nbtrace.ops.indexing import scatter_add
from nbtrace.ops.sparse import Pattern, sparse_product

# A block of so few entries is assigned one entry at a time, which costs no pass over the others.
FEW_ENTRIES = 64


def is_sparse(x: Any) -> bool:
    return type(x := unwrapped(x)) is Sparse or is_real(x)


def as_sparse(x: Any, kind: Any = None) -> "Sparse":
    """A dense array needs a `kind`. If it is traced, each of its elements is an entry."""
    if type(x := unwrapped(x)) is Sparse:
        return x
    if is_real(x):
        return Sparse(type(x), *parts_of(x))
    if is_constant_array(x := as_array(np.atleast_2d(as_array(x)))):
        return as_sparse(kind(released(x)))
    everywhere = Pattern(x.shape, *np.indices(x.shape).reshape(2, -1))
    return Sparse.of_kind(kind, everywhere, x.flatten()).dropping()


def indices(key: Any) -> Any:
    way_out = "Give a sparse matrix indices that do not depend on values."
    if type(key) is slice:
        return slice(*indices((key.start, key.stop, key.step)))
    return tuple(map(indices, key)) if type(key) is tuple else known(key, "a sparse index", way_out)


def _moving(name: str) -> Callable[..., Any]:
    """A method that only moves entries about."""

    def method(self: "Sparse", *args: Any, **kwargs: Any) -> Any:
        return rearranged(Sparse, lambda x: getattr(x, name)(*indices(args), **kwargs), self)

    return method


def _on_entries(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "Sparse", *args: Any, **kwargs: Any) -> Any:
        return self.with_entries(function(self.entries, *args, **kwargs))

    return method


def _on_sums(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that is not linear, and gives 0 for 0."""

    def method(self: "Sparse", *args: Any) -> Any:
        own = self.summed().asformat(self.format)
        return own.with_entries(function(own.entries, *args))

    return method


class Sparse(Stored):
    __array_ufunc__ = None  # so NumPy leaves operators to this class

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.empty(), name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        self.refuse(f"`{self.kind.__name__}.{name}`")

    def refuse(self, what: str) -> Any:
        if trace := current_trace():
            trace.inputs.freeze(self.freezable())  # then it is SciPy's own matrix
        raise unsupported(
            f"{what} cannot be traced.", "Work on its `.tocoo().data`, or use nt.Function."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        self.refuse("a sparse matrix in the place of an array")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Those of NumPy's functions that take a sparse matrix do so by its methods."""
        if not hasattr(function._implementation, "__code__"):
            self.refuse(f"np.{function.__name__} of a sparse matrix")
        return function._implementation(*args, **kwargs)

    def _compared(self, other: Any) -> Any:
        self.refuse("a comparison of a sparse matrix")

    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _compared
    __hash__ = None  # type: ignore[assignment]

    # What it holds

    def _shown(self) -> Pattern:
        if self.may_drop:
            message = (
                "SciPy would have dropped this matrix's zeros, so its stored entries differ.\n"
                "Use its sums and products, or build it from triplets."
            )
            forbid(self.entries == 0, TraceError, message)
        return self.pattern

    nnz = size = property(lambda self: len(self._shown()))

    @property
    def data(self) -> Any:
        self._shown()
        return (
            self.entries if self.format in FORMATS[:3] else self.refuse(f"`data` of {self.format}")
        )

    @data.setter
    def data(self, entries: Any) -> None:
        self.replace(Sparse(self.kind, self.pattern, as_array(entries).reshape(self.data.shape)))

    def _of_pattern(self, name: str) -> Any:
        part = getattr(real_matrix(self.kind, self.pattern, np.ones(self.nnz)), name)
        for array in part if type(part) is tuple else [part]:
            array.flags.writeable = False
        return part

    indices, indptr, row, col, coords = (
        property(lambda self, name=name: self._of_pattern(name))  # type: ignore[misc]
        for name in ("indices", "indptr", "row", "col", "coords")
    )

    def get_shape(self) -> tuple[int, int]:
        return self.shape

    # Conversions

    def asformat(self, format: str | None, copy: bool = False) -> "Sparse":
        if format in (None, self.format):
            return self.copy() if copy else self
        return self.like(self.pattern, self.entries.copy(), format)

    tocsr, tocsc, tocoo, todia, tolil, todok = (
        lambda self, copy=False, format=format: self.asformat(format, copy)
        for format in FORMATS[:6]
    )

    def summed(self) -> "Sparse":
        """With each place once."""
        return self.like(self.pattern, self.entries, "csr")

    def toarray(self) -> Any:
        zeros = np.zeros((), self.dtype)
        places = self.pattern.rows, self.pattern.columns
        return tracer_of(
            scatter_add(np.broadcast_to(zeros, self.shape), lift(self.entries), *places)
        )

    def todense(self) -> Any:
        return self._dense(self.toarray())

    def _dense(self, x: Any) -> Any:
        return dense_like(np.zeros((1, 1)).view(np.matrix) if self.is_matrix else None, x)

    copy = __copy__ = _on_entries(lambda x: x.copy())
    astype = _on_entries(lambda x, dtype, casting="unsafe", copy=True: x.astype(dtype))
    __neg__ = _on_entries(operator.neg)
    conj = conjugate = _on_entries(np.conjugate)
    real, imag = (
        property(_on_entries(lambda x, part=part: part(x).copy())) for part in (np.real, np.imag)
    )
    __abs__, sqrt, sin, tanh, expm1, log1p = map(
        _on_sums, (np.abs, np.sqrt, np.sin, np.tanh, np.expm1, np.log1p)
    )
    power = _on_sums(operator.pow)
    reshape, diagonal, getrow, getcol = map(_moving, ("reshape", "diagonal", "getrow", "getcol"))

    def __deepcopy__(self, memo: Any) -> "Sparse":
        return self.copy()

    def transpose(self, axes: Any = None, copy: bool = False) -> "Sparse":
        """In the compressed formats and in COO it shares the entries, as SciPy's does."""
        format = {"csr": "csc", "csc": "csr", "coo": "coo"}.get(self.format)
        if format is None:
            return self.like(self.pattern.T, self.entries)
        entries = self.entries.copy() if copy else self.entries
        return Sparse(self.in_format(format), self.pattern.T, entries).dropping(self.may_drop)

    T = mT = property(transpose)

    def sum_duplicates(self) -> None:
        own = self.tocsr() if self.format == "coo" else self.like(self.pattern, self.entries)
        if own.pattern != self.pattern:
            self.replace(own)

    sort_indices = sum_duplicates

    def eliminate_zeros(self) -> None:
        self.dropping()

    # Sums

    def sum(self, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
        entries = self.entries.astype(dtype or self.entries[:0].sum().dtype)
        if axis is None:
            return entries.sum()
        own = Sparse(self.kind, self.pattern if axis % 2 else self.pattern.T, entries)
        sums = own @ np.ones(own.shape[1], entries.dtype)
        return self._dense(np.expand_dims(sums, axis)) if self.is_matrix else sums

    def mean(self, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
        return self.sum(axis, dtype) / (np.prod(self.shape) if axis is None else self.shape[axis])

    def trace(self, offset: int = 0) -> Any:
        return self.diagonal(offset).sum()

    def __add__(self, other: Any) -> Any:
        if not is_sparse(other):
            if np.ndim(other := unwrapped(other)) == 0:
                return self.copy() if type(other) is int and not other else self.empty() + 1.0
            return self._dense(self.toarray() + np.broadcast_to(as_array(other), self.shape))
        own, other = self.pattern, as_sparse(other)
        places = np.r_[own.rows, other.pattern.rows], np.r_[own.columns, other.pattern.columns]
        entries = np.concatenate([self.entries, other.entries])
        kind = type(self.empty() + other.empty())
        return Sparse.of_kind(kind, Pattern(self.shape, *places), entries).dropping()

    def __radd__(self, other: Any) -> Any:
        return as_sparse(other) + self if is_sparse(other) else self + other

    def __sub__(self, other: Any) -> Any:
        return self + -(as_sparse(other) if is_sparse(other) else unwrapped(other))

    def __rsub__(self, other: Any) -> Any:
        return (-self).__radd__(other)

    # Products

    def multiply(self, other: Any) -> Any:
        if is_sparse(other) and (other := as_sparse(other)).shape == self.shape:
            a, b = self.summed(), other.summed()
            _, own, theirs = np.intersect1d(a.pattern.keys, b.pattern.keys, True, True)
            pattern = Pattern(self.shape, a.pattern.rows[own], a.pattern.columns[own])
            kind = type(self.empty().multiply(other.empty()))
            entries = picked(a.entries, own) * picked(b.entries, theirs)
            return Sparse.of_kind(kind, pattern, entries).dropping()
        if np.ndim(other := other.toarray() if type(other) is Sparse else unwrapped(other)) == 0:
            return self.with_entries(self.entries * other)
        if np.broadcast_shapes(np.shape(other), self.shape) != self.shape:
            self.refuse("a product that broadcasts a sparse matrix")
        factors = as_array(np.broadcast_to(as_array(other), self.shape))
        return self.like(
            self.pattern, self.entries * factors[self.pattern.rows, self.pattern.columns], "coo"
        )

    def __mul__(self, other: Any) -> Any:
        is_product = self.is_matrix and (is_sparse(other) or np.ndim(unwrapped(other)))
        return self @ other if is_product else self.multiply(other)

    def __rmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return as_sparse(other) * self
        return (
            self.__rmatmul__(other)
            if self.is_matrix and np.ndim(unwrapped(other))
            else self.multiply(other)
        )

    def __truediv__(self, other: Any) -> Any:
        if is_sparse(other):
            self.refuse("a quotient of sparse matrices")
        return self.multiply(1 / as_array(other)[()] if np.ndim(unwrapped(other)) else 1 / other)

    def __pow__(self, exponent: Any) -> Any:
        if not self.is_matrix:
            return self.power(exponent)
        if type(exponent) is not int or exponent < 1:
            self.refuse("this power of a sparse matrix")
        return self.copy() if exponent == 1 else self @ self ** (exponent - 1)

    def __matmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return self._times_sparse(as_sparse(other))
        x = as_array(unwrapped(other))
        if x.ndim not in (1, 2) or x.shape[0] != self.shape[1]:
            raise ValueError(located(f"matmul: dimension mismatch of {self.shape} and {x.shape}"))
        dtype = np.result_type(self.dtype, x.dtype)
        operands = (lift(own.astype(dtype)) for own in (self.entries, x))
        product = tracer_of(sparse_product(*operands, pattern=self.pattern))
        return self._dense(product) if isinstance(other, np.matrix) else product

    def __rmatmul__(self, other: Any) -> Any:
        return (
            as_sparse(other) @ self
            if is_sparse(other)
            else (self.T @ np.transpose(unwrapped(other))).T
        )

    def dot(self, other: Any) -> Any:
        return self @ other if is_sparse(other) or np.ndim(unwrapped(other)) else self * other

    def _times_sparse(self, other: "Sparse") -> "Sparse":
        """Each entry meets those in the other's row of its column."""
        kind, own, (order, starts) = (
            type(self.empty() @ other.empty()),
            self.pattern,
            other.pattern.by_rows,
        )
        counts = np.diff(starts)[own.columns]
        left = np.repeat(np.arange(len(own)), counts)
        right = order[
            np.arange(len(left)) + (starts[own.columns] - np.cumsum(counts) + counts)[left]
        ]
        pattern = Pattern(
            (self.shape[0], other.shape[1]), own.rows[left], other.pattern.columns[right]
        )
        entries = picked(self.entries, left) * picked(other.entries, right)
        return Sparse.of_kind(kind, pattern, entries).dropping()

    def __imul__(self, other: Any) -> Any:
        if is_sparse(other) or np.ndim(unwrapped(other)):
            return NotImplemented
        entries = self.entries
        entries *= other
        return self

    def __itruediv__(self, other: Any) -> Any:
        return (
            NotImplemented
            if is_sparse(other) or np.ndim(unwrapped(other))
            else self.__imul__(1 / other)
        )

    # Subscripts

    def _places(self, key: Any) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each element that a key selects."""
        rows, columns = (
            np.broadcast_to(x, self.shape) for x in np.indices(self.shape, sparse=True)
        )
        return np.asarray(rows[key]), np.asarray(columns[key])

    def __getitem__(self, key: Any) -> Any:
        key = indices(key)
        if (
            type(key) is tuple
            and len(key) == 2
            and all(isinstance(x, int | np.integer) for x in key)
        ):
            return self.stored_at(
                *(range(size)[at] for size, at in zip(self.shape, key, strict=True))
            )
        if self.format == "lil" and type(key) is tuple and all(np.ndim(x) == 2 for x in key):
            rows, columns = self._places(key)
            if rows.size <= FEW_ENTRIES:
                entries = np.stack([*map(as_array, map(self.stored_at, rows.flat, columns.flat))])
                return Sparse(
                    self.kind, Pattern(rows.shape, *np.indices(rows.shape).reshape(2, -1)), entries
                )
        return rearranged(Sparse, lambda x: x[key], self)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.require_changeable()
        key = indices(key)
        if not is_sparse(value) and type(value) in (int, float) and value == 0:
            return self._clear(key)
        rows, columns = self._places(key)
        value = as_sparse(value).toarray() if is_sparse(value) else as_array(value)
        value = as_array(
            value.reshape(rows.shape)
            if value.size == rows.size
            else np.broadcast_to(value, rows.shape)
        )
        values = as_array(value.astype(self.dtype)).reshape(-1)
        if rows.size > FEW_ENTRIES:
            return self.overwrite(rows.ravel(), columns.ravel(), values)
        for at, place in enumerate(zip(rows.flat, columns.flat, strict=True)):
            self.assigned[int(place[0]), int(place[1])] = values[at]

    def _clear(self, key: Any) -> None:
        rows, columns = self._places(key)
        own = self.pattern
        kept = np.flatnonzero(~np.isin(own.keys, rows * self.shape[1] + columns))
        self.replace(
            Sparse(
                self.kind,
                Pattern(self.shape, own.rows[kept], own.columns[kept]),
                picked(self.entries, kept),
            )
        )

    def setdiag(self, values: Any, k: int = 0) -> None:
        rows = np.arange(max(-k, 0), min(self.shape[0], self.shape[1] - k))
        values = as_array(values)
        values = as_array(
            values[: len(rows)] if values.ndim else np.broadcast_to(values, rows.shape)
        )
        self.overwrite(rows[: len(values)], rows[: len(values)] + k, values)
