"""Solvers of small matrices as loops over whole stacks, for the `decompose` pass on a GPU.

A step eliminates one column of every matrix. It picks rows and columns by masks, so that all steps
have the same shapes. Each matrix of a stack then gets a block of threads, in one launch.
"""

from collections.abc import Callable

from nbtrace.control.scan import scan_over
from nbtrace.core.primitive import Array, type_of
from nbtrace.ir.types import Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops.matrices import Matrix, apply
from nbtrace.ops.reductions import max_, min_, prod, sum_
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.sources import filled, iota
from nbtrace.passes.tiny_matrices import pivot_size, unit

# Beyond this the host's LAPACK is quicker than a step for each column, its copies included.
LARGEST = 128


def _numbers(x: Matrix) -> tuple[Matrix, Matrix]:
    """Of the rows and of the columns."""
    return Matrix.row(iota(shape=(x.rows,))).T, Matrix.row(iota(shape=(x.columns,)))


def _down(reduction: Callable[..., Array], x: Matrix) -> Matrix:
    return Matrix.row(reduction(x.value, axes=(len(x.batch),)))


def _row(x: Matrix, k: Matrix) -> Matrix:
    return _down(sum_, apply(ew.where, apply(ew.equal, _numbers(x)[0], k), x, 0))


def _column(x: Matrix, k: Matrix) -> Matrix:
    return _row(x.T, k).T


def _where(relation: Callable[..., Array], a: Matrix, b: Matrix, *choices: object) -> Matrix:
    return apply(ew.where, apply(relation, a, b), *choices)


def _for_each_column(
    step: Callable[..., list[Matrix]], carries: list[Matrix], *fixed: Matrix, reverse: bool = False
) -> list[Matrix]:
    """A step gets the column's number, the carries, and what is `fixed`."""

    def body(*values: Array) -> list[Array]:
        own, (k, *rest) = values[: len(carries)], values[len(carries) :]
        return [x.value for x in step(Matrix.scalar(k), *map(Matrix, (*own, *rest)))]

    count, first, rest = carries[0].rows, [x.value for x in carries], [x.value for x in fixed]
    numbers = [iota(shape=(count,))]
    return [*map(Matrix, scan_over(step.__name__, body, first, numbers, rest, count, reverse))]


def _triangular(a: Matrix) -> list[Matrix]:
    """The leading square's upper triangle after partial pivoting, and the sign of the swaps."""

    def eliminate(k: Matrix, a: Matrix, sign: Matrix) -> list[Matrix]:
        (rows, _), column = _numbers(a), _column(a, k)
        sizes = _where(ew.less, rows, k, -1, pivot_size(column))
        is_best = apply(ew.invert, apply(ew.less, sizes, _down(max_, sizes)))
        p = apply(ew.maximum, _down(min_, apply(ew.where, is_best, rows, a.rows)), k)
        best, pivot = _row(a, p), _row(column, p)
        column = _where(ew.equal, rows, p, _row(column, k), column)
        # As LAPACK does, pass over a column of zeros.
        factors = column / apply(ew.where, apply(ew.equal, pivot, 0), 1, pivot)
        below = _where(ew.equal, rows, p, _row(a, k), a) - factors * best
        new = _where(ew.less, rows, k, a, _where(ew.equal, rows, k, best, below))
        return [new, _where(ew.equal, p, k, sign, -sign)]

    ones = filled(Type(type_of(a.value).dtype, (*a.batch, 1, 1)), 1)
    return _for_each_column(eliminate, [a, Matrix(ones)])


def _any(flags: Matrix) -> Array:
    return sum_(flags.value, axes=(len(flags.batch), len(flags.batch) + 1))


def solve(a: Array, b: Array, *, lower: bool, transposed: bool) -> list[Array]:
    matrix, sides = Matrix(a).H if transposed else Matrix(a), Matrix(b)
    if not lower:
        matrix, sides = _triangular(matrix.beside(sides))[0].split(matrix.rows)
    is_upper = transposed or not lower

    def substitute(k: Matrix, sides: Matrix, matrix: Matrix) -> list[Matrix]:
        rows, column = _numbers(sides)[0], _column(matrix, k)
        known = _row(sides, k) / _row(column, k)
        is_left = apply(ew.less, *((rows, k) if is_upper else (k, rows)))
        rest = apply(ew.where, is_left, sides - column * known, sides)
        return [_where(ew.equal, rows, k, known, rest)]

    (x,) = _for_each_column(substitute, [sides], matrix, reverse=is_upper)
    return [x.value, _any(apply(ew.equal, matrix.diagonal(), 0))]


def slogdet(a: Array) -> list[Array]:
    upper, sign = _triangular(Matrix(a))
    pivots, axes = upper.diagonal(), (len(upper.batch), len(upper.batch) + 1)
    signs = sign * Matrix.scalar(prod(unit(pivots).value, axes=axes)) + 0.0
    failed = filled(type_of(_any(apply(ew.equal, sign, 0))), False)
    size = sum_(apply(ew.log, abs(pivots)).value, axes=axes)
    return [reshaped(signs.value, upper.batch), size, failed]


def cholesky(a: Array) -> list[Array]:
    def eliminate(k: Matrix, a: Matrix, squares: Matrix) -> list[Matrix]:
        (rows, columns), column = _numbers(a), _column(a, k)
        root = apply(ew.sqrt, square := _row(column, k).real)
        own = _where(ew.equal, rows, k, root, column / root)
        new = _where(ew.less, columns, k, a, _where(ew.equal, columns, k, own, a - own * own.H))
        return [new, _where(ew.equal, columns, k, square, squares)]

    root, squares = _for_each_column(eliminate, [Matrix(a), Matrix(a).diagonal().real])
    return [root.lower().value, _any(apply(ew.less_equal, squares, 0))]
