"""The types of values: arrays at the array level, and buffers and scalars at the loop level."""

from typing import Any, NamedTuple

import numpy as np

from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Shape

DType = np.dtype[Any]

BOOL, INDEX = np.dtype(np.bool_), np.dtype(np.int64)

DTYPE_NAMES: dict[DType, str] = {
    BOOL: "bool",
    **{np.dtype(f"{kind}{size}"): f"{kind}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{np.dtype(f"f{size}"): f"f{8 * size}" for size in (4, 8)},
    **{np.dtype(f"c{size}"): f"c{8 * size}" for size in (8, 16)},
}


def real_dtype(dtype: DType) -> DType:
    """Of each part of a complex number. Any other dtype is its own."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def complex_dtype(dtype: DType) -> DType:
    return np.promote_types(dtype, np.complex64)


def native(array: np.ndarray) -> np.ndarray:
    """The array in the machine's byte order, which is the only one that the IR has."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class Type(NamedTuple):
    """An immutable array, or with `is_buffer` a piece of row-major memory."""

    dtype: DType
    shape: Shape = ()
    is_buffer: bool = False

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def is_inexact(self) -> bool:
        """Whether it is of floats, real or complex: only those have derivatives."""
        return self.dtype.kind in "fc"

    def with_shape(self, shape: Shape) -> "Type":
        return Type(self.dtype, shape, self.is_buffer)

    def as_buffer(self) -> "Type":
        return Type(self.dtype, self.shape, True)


def in_pairs(type: Type) -> Type:
    """The type of a complex array's memory as floats. Any other type is its own."""
    return Type(real_dtype(type.dtype), (*type.shape, 2)) if type.is_complex else type
