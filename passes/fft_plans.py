"""Put a Fourier transform in the form that a back end runs whole, for the `decompose` pass.

A CPU transforms short lines of a smooth length, a vector of them at a time. So a line that is long
or alone is folded into a matrix (the "four-step" algorithm), and any other length becomes a
convolution (Bluestein's). cuFFT takes any length, along the last axes.
"""

import itertools
import math

import numpy as np

from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.ir import dims
from nbtrace.ops import elementwise as ew
from nbtrace.ops.effects import host_op
from nbtrace.ops.fourier import Axes, fft, radices, unit_roots, whole_fft
from nbtrace.ops.reductions import broadcast_to, without
from nbtrace.ops.shapes import reshaped, transposed, untransposed
from nbtrace.ops.slicing import pad, sliced
from nbtrace.passes.target import Target

# A vector of longer lines would not stay in the second-level cache.
LONGEST_LINE = 2048

# Fewer lines than this leave most of a vector idle. A shorter line than that is not worth folding.
FEW_LINES, SHORTEST_FOLDED = 5, 48

MOST_CUFFT_AXES = 3


def planned(target: Target, z: Array, *, axes: Axes, inverse: bool) -> list[Array]:
    shape = shape_of(z)
    if dims.product(shape) == 0 or not (axes := tuple(a for a in axes if shape[a] != 1)):
        return [z]
    if target.calls_cufft:
        return [_on_last_axes(z, axes, inverse)]
    if not (target.transforms_lines and all(isinstance(shape[axis], int) for axis in axes)):
        return host_op(z, op=fft, attrs=(("axes", axes), ("inverse", inverse)))
    for axis in reversed(axes):
        outer, inner = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
        z = _lines(reshaped(z, (outer, shape[axis], inner)), inverse)
    return [reshaped(z, shape)]


def _on_last_axes(z: Array, axes: Axes, inverse: bool) -> Array:
    rank = len(shape_of(z))
    for start in range(0, len(axes), MOST_CUFFT_AXES):
        own = axes[start : start + MOST_CUFFT_AXES]
        order, last = (*without(range(rank), own), *own), tuple(range(rank - len(own), rank))
        (z,) = whole_fft(transposed(z, order), axes=last, inverse=inverse)
        z = untransposed(z, order)
    return z


def _lines(z: Array, inverse: bool) -> Array:
    """Along the second of three axes."""
    outer, n, inner = shape = shape_of(z)
    if not radices(n):
        return _by_convolution(z, inverse)
    if n > LONGEST_LINE or (n >= SHORTEST_FOLDED and dims.estimate(outer * inner) < FEW_LINES):
        return reshaped(_folded(z, inverse), shape)
    if inner != 1 and dims.estimate(inner) >= min(FEW_LINES, dims.estimate(outer)):
        return whole_fft(z, axes=(1,), inverse=inverse)[0]
    rows = reshaped(transposed(z, (0, 2, 1)) if inner != 1 else z, (1, outer * inner, n))
    (rows,) = whole_fft(rows, axes=(2,), inverse=inverse)
    if inner == 1:
        return reshaped(rows, shape)
    return transposed(reshaped(rows, (outer, inner, n)), (0, 2, 1))


def _times(z: Array, factors: np.ndarray, inverse: bool) -> Array:
    """The factors lie along the axes before the last."""
    own = (factors.conj() if inverse else factors).astype(type_of(z).dtype)[..., None]
    return ew.multiply(z, broadcast_to(own, shape_of(z)))


def _folded(z: Array, inverse: bool) -> Array:
    """Transform the columns, turn each element by its place, and transform the rows."""
    outer, n, inner = shape_of(z)
    columns = max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)
    rows = n // columns
    z = _lines(reshaped(z, (outer, rows, columns * inner)), inverse)
    turns = unit_roots(np.outer(np.arange(rows), np.arange(columns)), n)
    z = _times(reshaped(z, (outer, rows, columns, inner)), turns, inverse)
    if inner == 1 and columns <= LONGEST_LINE:
        matrices = reshaped(z, (outer, rows, columns))
        return whole_fft(matrices, axes=(2,), inverse=inverse, turns=True)[0]
    z = _lines(reshaped(z, (outer * rows, columns, inner)), inverse)
    return transposed(reshaped(z, (outer, rows, columns, inner)), (0, 2, 1, 3))


def _by_convolution(z: Array, inverse: bool) -> Array:
    """Since 2 j k = j ** 2 + k ** 2 - (k - j) ** 2."""
    outer, n, inner = shape_of(z)
    length = next(m for m in itertools.count(2 * n - 1) if max(radices(m) or [m]) <= 8 and m % 7)
    chirp = unit_roots(np.arange(n) ** 2, 2 * n)
    kernel = np.concatenate([chirp, np.zeros(length - 2 * n + 1), chirp[:0:-1]]).conj()
    corner = {"starts": (0, 0, 0), "steps": (1, 1, 1)}
    z = pad(_times(z, chirp, inverse), **corner, shape=(outer, length, inner))
    z = _times(_lines(z, inverse), np.fft.fft(kernel) / length, inverse)
    return _times(sliced(_lines(z, not inverse), 1, 0, n), chirp, inverse)
