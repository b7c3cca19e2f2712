"""Linear algebra as calls of LAPACK, for the `decompose` pass.

LAPACK reads a matrix by columns, so it sees the transpose of what it is given. Where a routine
chooses signs, it gets the very matrix that NumPy gives it.
"""

from collections.abc import Sequence
from typing import Any

from nbtrace.core.primitive import Array, type_of
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.types import BOOL, DType, Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops.lapack import INTEGER, lapack
from nbtrace.ops.linalg import DOUBLE
from nbtrace.ops.matrices import Matrix, apply
from nbtrace.ops.reductions import broadcast_to, prod, sum_
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.sources import filled, iota

# With room for so many columns, LAPACK's blocked algorithms run at full speed.
BLOCK = 64


class _Call:
    """Collects a routine's buffers. Each method gives the argument that stands for one."""

    def __init__(self, overwritten: Matrix, *operands: Array) -> None:
        self._operands, self._batch = [overwritten.value, *operands], overwritten.batch
        self._made: list[tuple[DType, Shape]] = []
        self.overwritten = 0, overwritten.rows * overwritten.columns

    def operand(self, position: int) -> tuple[int, Dim]:
        """Those after the first come after the results, and so are counted from the end."""
        shape = type_of(self._operands[position]).shape
        return position - len(self._operands), dims.product(shape[len(self._batch) :])

    def result(self, dtype: DType, *shape: Dim) -> tuple[int, Dim]:
        self._made.append((dtype, self._batch + shape))
        return len(self._made), dims.product(shape)

    def work(self, dtype: DType, size: Dim) -> tuple[int, Dim]:
        self._made.append((dtype, (size,)))
        return len(self._made), 0

    def run(self, routine: str, *arguments: Any) -> list[Array]:
        count, made = dims.product(self._batch), tuple(self._made)
        return lapack(*self._operands, routine=routine, arguments=arguments, count=count, made=made)


def _failed(info: Array) -> Array:
    return ew.not_equal(info, filled(type_of(info), 0))


def _diagonal(x: Matrix) -> Array:
    return sum_(x.by_side(0, x, 0).value, axes=(len(x.shape) - 1,))


def _factorised(a: Matrix) -> list[Array]:
    call, n = _Call(a.T), a.rows
    pivots, info = call.result(INTEGER, n), call.result(INTEGER)
    return call.run("dgetrf", n, n, call.overwritten, n, pivots, info)


def solve(a: Array, b: Array, *, lower: bool, transposed: bool) -> list[Array]:
    matrix, sides = Matrix(a), Matrix(b)
    n, count, operation = sides.rows, sides.columns, "T" if transposed else "N"
    if lower:
        call = _Call(sides, a)
        arrays = call.operand(1), n, call.overwritten, dims.maximum(count, 1)
        (x,) = call.run("dtrsm", "R", "U", operation, "N", count, n, 1.0, *arrays)
        zeros = ew.equal(diagonal := _diagonal(matrix), filled(type_of(diagonal), 0))
        return [x, sum_(zeros, axes=(len(matrix.batch),))]
    factors, pivots, info = _factorised(matrix)
    call = _Call(sides.T, factors, pivots)
    operands = call.operand(1), n, call.operand(2), call.overwritten, n, call.result(INTEGER)
    return [Matrix(call.run("dgetrs", operation, n, count, *operands)[0]).T.value, _failed(info)]


def slogdet(a: Array) -> list[Array]:
    factors, pivots, _ = _factorised(matrix := Matrix(a))
    diagonal, axes = (
        Matrix.row(_diagonal(Matrix(factors))),
        (len(matrix.batch), len(matrix.shape) - 1),
    )
    numbers = Matrix.row(ew.as_dtype(iota(shape=(matrix.rows,)), INTEGER)) + 1
    is_negative = apply(
        ew.not_equal, apply(ew.less, diagonal, 0), apply(ew.not_equal, Matrix.row(pivots), numbers)
    )
    ones = diagonal.by_side(1, 1, 1)
    signs = apply(ew.where, apply(ew.equal, diagonal, 0), 0, apply(ew.where, is_negative, -1, ones))
    sign = ew.add(prod(signs.value, axes=axes), filled(Type(DOUBLE, matrix.batch), 0))
    size = sum_(ew.log(ew.absolute(diagonal.value)), axes=axes)
    return [sign, size, filled(Type(BOOL, matrix.batch), False)]


def cholesky(a: Array) -> list[Array]:
    call, n = _Call(Matrix(a)), Matrix(a).rows
    root, info = call.run("dpotrf", "U", n, call.overwritten, n, call.result(INTEGER))
    return [Matrix(root).lower().value, _failed(info)]


def eigh(a: Array, *, upper: bool, used: Sequence[bool]) -> list[Array]:
    call, n = _Call(Matrix(a).T), Matrix(a).rows
    floats, integers = 1 + (6 + BLOCK) * n + 2 * n * n * used[1], 3 + 5 * n
    vectors, values, *_, info = call.run(
        *("dsyevd", "V" if used[1] else "N", "U" if upper else "L", n, call.overwritten, n),
        *(call.result(DOUBLE, n), call.work(DOUBLE, floats), floats),
        *(call.work(INTEGER, integers), integers, call.result(INTEGER)),
    )
    return [values, Matrix(vectors).T.value, _failed(info)]


def qr(a: Array, *, complete: bool) -> list[Array]:
    matrix = Matrix(a)
    m, n = matrix.rows, matrix.columns
    count, room, call = dims.minimum(m, n), BLOCK * (m + n), _Call(matrix.T)
    outputs = call.result(DOUBLE, count), call.work(DOUBLE, room), room, call.result(INTEGER)
    transposed, scales, _, info = call.run("dgeqrf", m, n, call.overwritten, m, *outputs)
    packed, width = Matrix(transposed).T, m if complete else count
    reflectors = packed.split(count)[0]
    if width != count:
        rest = filled(Type(DOUBLE, (*matrix.batch, m, width - count)), 0)
        reflectors = reflectors.beside(Matrix(rest))
    call = _Call(reflectors.T, scales)
    outputs = call.operand(1), call.work(DOUBLE, room), room, call.result(INTEGER)
    q, *_ = call.run("dorgqr", m, width, count, call.overwritten, m, *outputs)
    return [Matrix(q).T.value, packed.T.lower().split(width)[0].T.value, _failed(info)]


def svd(a: Array, *, complete: bool, used: Sequence[bool]) -> list[Array]:
    matrix, has_vectors = Matrix(a), used[0] or used[2]
    m, n, call = matrix.rows, matrix.columns, _Call(matrix.T)
    count = dims.minimum(m, n)
    left, right = (m, n) if complete else (count, count)
    room = 4 * count * count * has_vectors + 7 * count + 2 * BLOCK * (m + n)
    # Vectors that are not asked for get no memory.
    u_shape, vt_shape = [(left, m), (n, right)] if has_vectors else [(1, 1)] * 2
    _, values, u, vt, *_, info = call.run(
        *("dgesdd", ("A" if complete else "S") if has_vectors else "N", m, n, call.overwritten, m),
        *(call.result(DOUBLE, count), call.result(DOUBLE, *u_shape), m),
        *(call.result(DOUBLE, *vt_shape), right, call.work(DOUBLE, room), room),
        *(call.work(INTEGER, 8 * count), call.result(INTEGER)),
    )
    u = broadcast_to(Matrix(u).T.value, (*matrix.batch, m, left))
    return [u, values, broadcast_to(Matrix(vt).T.value, (*matrix.batch, right, n)), _failed(info)]


def pinv(a: Array, cutoff: Array) -> list[Array]:
    u, values, vt, failed = svd(a, complete=False, used=[True] * 3)
    s = Matrix.row(values)
    counts = apply(ew.less, s.split(1)[0] * Matrix(reshaped(cutoff, (*s.batch, 1, 1))), s)
    return [((Matrix(vt).T * apply(ew.where, counts, 1 / s, 0)) @ Matrix(u).T).value, failed]
