"""Solvers of tiny matrices as straight lines of elementwise ops, for the `decompose` pass.

An entry is an array over the batch, so a stack of matrices is solved in vectors, and one matrix in
registers. Solvers of the same matrix repeat its elimination, and `common_subexpressions` merges
that.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.ir import dims
from nbtrace.ops import elementwise as ew
from nbtrace.ops.matrices import Matrix, apply
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import concatenate, sliced
from nbtrace.ops.sources import filled

# The code grows with the cube of the size. Beyond this, a call of LAPACK costs less.
LARGEST = 5


def _rows(x: Matrix) -> list[Matrix]:
    return [Matrix(sliced(x.value, len(x.batch), i, 1)) for i in range(dims.estimate(x.rows))]


def _entries(x: Matrix) -> list[list[Matrix]]:
    return [_rows(row.T) for row in _rows(x)]


def _stacked(rows: Sequence[Matrix]) -> Matrix:
    return Matrix(concatenate(*(row.value for row in rows), axis=len(rows[0].batch)))


def _numbers(x: Matrix) -> Array:
    return reshaped(x.value, x.batch)


def _any(flags: Iterable[Matrix]) -> Array:
    return _numbers(functools.reduce(functools.partial(apply, ew.bitwise_or), flags))


def pivot_size(x: Matrix) -> Matrix:
    """As LAPACK measures a pivot."""
    return abs(x.real) + abs(x.imag) if x.is_complex else abs(x)


def unit(x: Matrix) -> Matrix:
    return (
        x / apply(ew.where, apply(ew.equal, x, 0), 1, abs(x)) if x.is_complex else apply(ew.sign, x)
    )


def _eliminate(rows: list[list[Matrix]]) -> list[Matrix]:
    """Make the leading square upper triangular, with partial pivoting. Returns the swaps."""
    swaps = []
    for k in range(len(rows)):
        for i in range(k + 1, len(rows)):
            sizes = (pivot_size(rows[row][k]) for row in (k, i))
            swaps.append(swap := apply(ew.less, *sizes))
            for j in range(k, len(rows[k])):
                pair = rows[k][j], rows[i][j]
                rows[k][j], rows[i][j] = (apply(ew.where, swap, *x) for x in (pair[::-1], pair))
        # As LAPACK does, pass over a column of zeros, and multiply by the reciprocal.
        inverse = 1 / apply(ew.where, apply(ew.equal, rows[k][k], 0), 1, rows[k][k])
        for i in range(k + 1, len(rows)):
            factor = rows[i][k] * inverse
            for j in range(k + 1, len(rows[k])):
                rows[i][j] -= factor * rows[k][j]
    return swaps


def solve(a: Array, b: Array, *, lower: bool, transposed: bool) -> list[Array]:
    matrix = Matrix(a).H if transposed else Matrix(a)
    rows = [[*own, side] for own, side in zip(_entries(matrix), _rows(Matrix(b)), strict=True)]
    if not lower:
        _eliminate(rows)
    known: dict[int, Matrix] = {}
    for i in range(len(rows))[:: 1 if lower and not transposed else -1]:
        total = rows[i][-1]
        for j, value in known.items():
            total -= rows[i][j] * value
        known[i] = total / rows[i][i]
    failed = _any(apply(ew.equal, row[i], 0) for i, row in enumerate(rows))
    return [_stacked([known[i] for i in range(len(rows))]).value, failed]


def slogdet(a: Array) -> list[Array]:
    rows = _entries(Matrix(a))
    swaps, pivots = _eliminate(rows), [row[i] for i, row in enumerate(rows)]
    sign, size = unit(pivots[0]), apply(ew.log, abs(pivots[0]))
    for pivot in pivots[1:]:
        sign *= unit(pivot)
        size += apply(ew.log, abs(pivot))
    for swap in swaps:
        sign = apply(ew.where, swap, -sign, sign)
    failed = filled(type_of(_any([apply(ew.equal, sign, 0)])), False)
    return [_numbers(sign + 0.0), _numbers(size), failed]


def _like(x: Matrix, other: Matrix) -> Matrix:
    return Matrix(ew.as_dtype(x.value, type_of(other.value).dtype))


def cholesky(a: Array) -> list[Array]:
    entries: Any = _entries(Matrix(a))
    zero, squares = Matrix(filled(type_of(entries[0][0].value), 0)), []
    for i, row in enumerate(entries):
        for j in range(i + 1):
            total = row[j]
            for k in range(j):
                total -= row[k] * entries[j][k].conj()
            row[j] = total / entries[j][j] if j < i else _like(apply(ew.sqrt, total.real), total)
        squares.append(total.real)
        row[i + 1 :] = [zero] * (shape_of(a)[-1] - i - 1)
    root = _stacked([_stacked(row).T for row in entries])
    return [root.value, _any(apply(ew.less_equal, square, 0) for square in squares)]
