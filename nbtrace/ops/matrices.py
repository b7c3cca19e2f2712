"""Stacks of matrices with operators, so that the rules of linear algebra read like the maths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, Primitive, shape_of, type_of
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ops import elementwise as ew
from nbtrace.ops.complex_parts import complex_, conjugated, imag, modulus, real
from nbtrace.ops.products import matmul
from nbtrace.ops.reductions import broadcast_to, sum_, with_rank
from nbtrace.ops.shapes import reshaped, transposed
from nbtrace.ops.slicing import concatenate, sliced
from nbtrace.ops.sources import filled, iota


def _operator(primitive: Primitive, reflected: bool = False) -> Callable[[Matrix, Any], Matrix]:
    return lambda self, other: apply(primitive, *((other, self) if reflected else (self, other)))


class Matrix:
    """Elementwise operators broadcast, and take Python numbers."""

    batch: Shape
    rows: Dim
    columns: Dim

    def __init__(self, value: Array) -> None:
        self.value, self.shape = value, shape_of(value)
        self.batch, self.rows, self.columns = self.shape[:-2], self.shape[-2], self.shape[-1]

    @staticmethod
    def row(vectors: Array) -> Matrix:
        *batch, size = shape_of(vectors)
        return Matrix(reshaped(vectors, (*batch, 1, size)))

    @staticmethod
    def scalar(numbers: Array) -> Matrix:
        return Matrix(reshaped(numbers, (*shape_of(numbers), 1, 1)))

    __add__, __sub__ = _operator(ew.add), _operator(ew.subtract)
    __mul__, __truediv__ = _operator(ew.multiply), _operator(ew.divide)
    __rtruediv__ = _operator(ew.divide, reflected=True)

    def __neg__(self) -> Matrix:
        return apply(ew.negative, self)

    def __matmul__(self, other: Matrix) -> Matrix:
        left, right = _promoted([self, other])
        return Matrix(matmul(left.value, right.value, batch=len(self.batch), depth=1))

    def __abs__(self) -> Matrix:
        return Matrix(modulus(self.value))

    @property
    def is_complex(self) -> bool:
        return type_of(self.value).is_complex

    @property
    def real(self) -> Matrix:
        return Matrix(real(self.value)) if self.is_complex else self

    @property
    def imag(self) -> Matrix:
        return Matrix(imag(self.value))

    def times_i(self) -> Matrix:
        """Of a real matrix."""
        return Matrix(complex_(filled(type_of(self.value), 0), self.value))

    def conj(self) -> Matrix:
        return Matrix(conjugated(self.value))

    @property
    def H(self) -> Matrix:
        return self.conj().T

    @property
    def T(self) -> Matrix:
        rank = len(self.batch)
        return Matrix(transposed(self.value, (*range(rank), rank + 1, rank)))

    def split(self, count: Dim) -> tuple[Matrix, Matrix]:
        """The first columns, and the others."""
        axis, rest = len(self.shape) - 1, self.columns - count
        first = sliced(self.value, axis, 0, count)
        return Matrix(first), Matrix(sliced(self.value, axis, count, rest))

    def beside(self, other: Matrix) -> Matrix:
        return Matrix(concatenate(self.value, other.value, axis=len(self.shape) - 1))

    def total(self) -> Matrix:
        return Matrix.scalar(sum_(self.value, axes=(len(self.batch), len(self.batch) + 1)))

    def by_side(self, below: Any, on: Any, above: Any) -> Matrix:
        """A matrix of this shape, with these numbers or entries about its diagonal."""
        rows = Matrix(reshaped(iota(shape=(self.rows,)), (self.rows, 1)))
        columns = Matrix(reshaped(iota(shape=(self.columns,)), (1, self.columns)))
        zeros = Matrix(filled(type_of(self.value), 0))
        below, on, above = (x if isinstance(x, Matrix) else zeros + x for x in (below, on, above))
        rest = apply(ew.where, apply(ew.equal, rows, columns), on, above)
        return apply(ew.where, apply(ew.less, columns, rows), below, rest)

    def diagonal(self) -> Matrix:
        """As a row."""
        return Matrix.row(sum_(self.by_side(0, self, 0).value, axes=(len(self.batch),)))

    def identity(self) -> Matrix:
        return self.by_side(0, 1, 0)

    def lower(self) -> Matrix:
        return self.by_side(self, self, 0)


def _promoted(operands: Any) -> list[Any]:
    """If one matrix is complex, those of floats become so too."""
    types = [type_of(x.value) if isinstance(x, Matrix) else None for x in operands]
    if not (dtypes := [type.dtype for type in types if type and type.is_complex]):
        return list(operands)
    pairs, dtype = zip(operands, types, strict=True), np.result_type(*dtypes)
    return [Matrix(ew.as_dtype(x.value, dtype)) if t and t.is_float else x for x, t in pairs]


def apply(primitive: Callable[..., Array], *given: Any) -> Matrix:
    """An elementwise op. Numbers take the dtype of the last matrix."""
    operands = _promoted(given)
    matrices = [x for x in operands if isinstance(x, Matrix)]
    rank = max(len(x.shape) for x in matrices)
    padded = [with_rank(x.shape, rank) for x in matrices]
    shape: Shape = tuple(
        next((size for size in sizes if size != 1), 1) for sizes in zip(*padded, strict=True)
    )
    type = type_of(matrices[-1].value).with_shape(shape)
    values = (
        broadcast_to(x.value, shape) if isinstance(x, Matrix) else filled(type, x) for x in operands
    )
    return Matrix(primitive(*values))
