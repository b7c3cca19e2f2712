"""Operands for the primitives' test samples."""

from typing import Any

import numpy as np

from nbtrace.ir.types import DTYPE_NAMES, DType

Generator = np.random.Generator


def dtypes_of(kinds: str) -> list[DType]:
    return [dtype for dtype in DTYPE_NAMES if dtype.kind in kinds]


def draw(
    rng: Generator, *shape: int, dtype: Any = np.float64, between: tuple[float, float] = (-3, 3)
) -> np.ndarray:
    """Floats in the range; integers in thrice the range, as far as the dtype has them."""
    kind = np.dtype(dtype).kind
    low, high = between
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if kind == "f":
        return np.asarray(rng.uniform(low, high, shape), dtype)
    if kind == "c":
        return np.asarray(rng.uniform(low, high, shape) + 1j * rng.uniform(low, high, shape), dtype)
    low = max(low, 0) if kind == "u" else low
    return np.asarray(rng.integers(int(3 * low), int(3 * high), shape, endpoint=True), dtype)
