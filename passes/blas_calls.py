"""Leave the largest products of two float64 matrices to SciPy's BLAS, for the `decompose` pass.

A BLAS packs each operand once for all its threads, where each of our tasks packs its own part.
That gains up to a tenth. A smaller product loses more than that: it cannot share its tasks with
the kernel that reads it, and the threads of a BLAS go on spinning after it has returned.
"""

import functools
from typing import Any

from nbtrace.core.primitive import Array, shape_of
from nbtrace.ir import Node, Value
from nbtrace.ir.types import Type
from nbtrace.ops.lapack import INTEGER, lapack
from nbtrace.ops.linalg import DOUBLE
from nbtrace.ops.matrices import Matrix
from nbtrace.ops.products import matmul
from nbtrace.ops.shapes import transpose
from nbtrace.ops.sources import filled

# About ten milliseconds of one core.
FEWEST_TERMS = 1 << 29

# A thinner product is bound by memory, and ours are faster at that.
SHORTEST_SIDE = 128


def is_for_blas(node: Node) -> bool:
    if node.op is not matmul or node.result.type.dtype != DOUBLE or node.attrs["batch"]:
        return False
    left, right = (x.type.shape for x in node.operands)
    if (len(left), len(right), node.attrs["depth"]) != (2, 2, 1):
        return False
    m, k, n = (size if isinstance(size, int) else 0 for size in (*left, right[1]))
    return min(m, k, n) >= SHORTEST_SIDE and m * k * n >= FEWEST_TERMS


def replacement(node: Node) -> tuple[Any, tuple[Value, ...]]:
    """A function that gives the product's result, and its operands."""
    (left, right), transposed = zip(*map(_as_stored, node.operands), strict=True)
    if left is right and transposed[0] != transposed[1]:
        return functools.partial(_symmetric_product, is_left_transposed=transposed[0]), (left,)
    return functools.partial(_product, transposed=transposed), (left, right)


def _as_stored(x: Value) -> tuple[Value, bool]:
    """What lies under any transposes, and whether `x` is its transpose."""
    is_transposed = False
    while (node := x.node) and node.op is transpose:
        x, is_transposed = node.operands[0], is_transposed != (node.attrs["axes"] == (1, 0))
    return x, is_transposed


def _product(left: Array, right: Array, *, transposed: tuple[bool, ...]) -> list[Array]:
    """A BLAS reads matrices by columns. So it is asked for the product of the transposes."""
    m, k = shape_of(left)[:: -1 if transposed[0] else 1]
    n = shape_of(right)[not transposed[1]]
    first, second = ("T" if flag else "N" for flag in transposed)
    of_left, of_right = ((-2, 0), shape_of(left)[1]), ((-1, 0), shape_of(right)[1])
    arguments = second, first, n, m, k, 1.0, *of_right, *of_left
    return [_call("dgemm", (m, n), arguments, left, right)]


def _symmetric_product(x: Array, *, is_left_transposed: bool) -> list[Array]:
    """`x.T @ x` or `x @ x.T`. The BLAS computes one triangle."""
    k, n = shape_of(x)[:: 1 if is_left_transposed else -1]
    arguments = "L", "N" if is_left_transposed else "T", n, k, 1.0, (-1, 0), shape_of(x)[1]
    upper = Matrix(_call("dsyrk", (n, n), arguments, x))
    return [upper.by_side(upper.T, upper, upper).value]


def _call(routine: str, shape: tuple[int, int], arguments: tuple, *operands: Array) -> Array:
    """The result is new memory. What `lapack` overwrites is only a placeholder."""
    attrs = {"arguments": (*arguments, 0.0, (1, 0), shape[1]), "made": ((DOUBLE, shape),)}
    return lapack(filled(Type(INTEGER), 0), *operands, routine=routine, count=1, **attrs)[1]
