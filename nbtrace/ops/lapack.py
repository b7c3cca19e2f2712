"""`lapack`: call one of SciPy's LAPACK or BLAS routines for each matrix of a stack.

The first operand is overwritten, and is the first result. The buffers are the results and then the
other operands. Fortran takes every argument by reference, and each is given as a letter, a size, a
float, or a pair of a buffer's position and the elements that it advances from matrix to matrix.
"""

import ctypes
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtrace.core.primitive import Primitive, Sample
from nbtrace.ir.types import Type
from nbtrace.ops.exports import address_in, signatures
from nbtrace.ops.sampling import Generator, draw

INTEGER = np.dtype(np.int32)


@functools.cache
def has_lapack() -> bool:
    """Whether SciPy has one with integers of 32 bits. That shows in how it writes its version."""
    if importlib.util.find_spec("scipy") is None:
        return False
    version = np.full((3, 2), -1, INTEGER)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(address_of("ilaver"))(
        *(row.ctypes.data for row in version)
    )
    return bool((version[:, 1] == -1).all())


@functools.cache
def address_of(routine: str) -> int:
    modules = ("scipy.linalg.cython_lapack", "scipy.linalg.cython_blas")
    return address_in(next(x for x in modules if routine in signatures(x)), routine)


def _call(
    first: np.ndarray, *others: np.ndarray, routine: str, arguments: Any, count: int, made: Any
) -> list[np.ndarray]:
    results = [np.array(first, order="C"), *(np.zeros(shape, dtype) for dtype, shape in made)]
    buffers = [x.reshape(-1) for x in (*results, *map(np.ascontiguousarray, others))]
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arguments))(address_of(routine))

    def array(argument: Any, number: int) -> np.ndarray:
        if isinstance(argument, tuple):
            return buffers[argument[0]][number * argument[1] :]
        return np.array(argument, {str: "S1", int: "i4", float: "f8"}[type(argument)])

    for number in range(count):
        arrays = [array(argument, number) for argument in arguments]
        function(*(x.ctypes.data for x in arrays))
    return results


def _samples(rng: Generator) -> Iterator[Sample]:
    arguments = (5, 5, (0, 25), 5, (1, 5), (2, 1))
    made = ((INTEGER, (3, 5)), (INTEGER, (3,)))
    yield (
        [draw(rng, 3, 5, 5)],
        {"routine": "dgetrf", "arguments": arguments, "count": 3, "made": made},
    )


# `made` has the dtype and the shape of each result but the first.
lapack = Primitive(
    "lapack",
    infer=lambda first, *others, routine, arguments, count, made: [
        first,
        *(Type(*type) for type in made),
    ],
    evaluate=_call,
    samples=_samples,
    variadic=True,
)
