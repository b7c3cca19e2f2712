"""Arrays that are made from nothing."""

from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, Primitive
from nbtrace.core.rules import Map
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.types import INDEX, Type

full = Primitive(
    "full",
    infer=lambda *, value, shape: Type(value.dtype, shape),
    evaluate=lambda *, value, shape: uniform(value, shape) if shape else value,
    lowering=Map(lambda scalars, index, *, value, shape: scalars.apply("constant", value=value)),
    samples=lambda rng: [
        ((), {"value": np.float32(-0.0), "shape": (3, 7)}),
        ((), {"value": np.uint64(2**64 - 1), "shape": ()}),
    ],
)

constant = Primitive(
    "constant",
    infer=lambda *, value: Type(value.dtype, value.shape),
    evaluate=lambda *, value: value,
    samples=lambda rng: [((), {"value": rng.standard_normal((5, 3))})],
)

iota = Primitive(
    "iota",
    infer=lambda *, shape: Type(INDEX, shape),
    evaluate=lambda *, shape: np.arange(*shape, dtype=INDEX),
    lowering=Map(lambda scalars, index, *, shape: scalars.apply("size", value=index[0])),
    samples=lambda rng: [((), {"shape": (21,)})],
)

size = Primitive(
    "size",
    infer=lambda *, value: Type(INDEX),
    evaluate=lambda *, value: np.int64(value),
    lowering=Map(lambda scalars, index, *, value: scalars.apply("size", value=value)),
    samples=lambda rng: [((), {"value": 12})],
)


def uniform(value: Any, shape: Shape) -> np.ndarray:
    """As `np.broadcast_to` of a NumPy scalar, in a fifth of its time."""
    return np.ndarray(shape, value.dtype, value, 0, (0,) * len(shape))  # type: ignore[arg-type]


def filled(type: Type, value: Any) -> Array:
    return full(value=type.dtype.type(value), shape=type.shape)


def size_as_array(dim: Dim) -> Array:
    return filled(Type(INDEX), dim) if isinstance(dim, int) else size(value=dim)
