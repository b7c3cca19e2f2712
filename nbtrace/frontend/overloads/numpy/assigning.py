"""Functions that write into their first argument."""

from typing import Any

import numpy as np

from nbtrace.core.errors import located, unsupported
from nbtrace.frontend.overloads.numpy.composite import Arr, composite
from nbtrace.frontend.overloads.numpy.indexing import within
from nbtrace.frontend.overloads.numpy.searching import along_axis
from nbtrace.frontend.tracers.numbers import Size
from nbtrace.frontend.tracers.values import as_array, operand, result_dtype


def _repeated(values: Any, count: Any) -> Any:
    return np.resize(as_array(values), count if type(count) is Size else int(count))


@composite(np.copyto)
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    own = (
        result_dtype(operand(dst), operand(src))
        if isinstance(src, int | float | complex)
        else as_array(src).dtype
    )
    if not np.can_cast(own, dst.dtype, casting):  # type: ignore[arg-type]
        raise TypeError(located(f"cannot cast from {own} to {dst.dtype} by the rule {casting!r}"))
    dst[...] = src if where is True else np.where(where, as_array(src).astype(dst.dtype), dst)


@composite(np.put)
def put(a: Any, ind: Any, v: Arr, mode: str = "raise") -> None:
    if a.size == 0 and np.size(ind) != 0:
        raise IndexError(located("cannot replace elements of an empty array"))
    flat, places = as_array(a.flatten()), within(ind, a.size, mode).ravel()
    if v.size != 0:
        flat[places] = _repeated(v, places.size)
        a[...] = flat.reshape(a.shape)


@composite(np.putmask)
def putmask(a: Any, mask: Arr, values: Arr) -> None:
    if mask.size != a.size:
        raise ValueError(located("putmask: mask and data must be the same size"))
    if values.size != 0:
        new = _repeated(values, a.size).astype(a.dtype).reshape(a.shape)
        a[...] = np.where(mask.reshape(a.shape), new, a)


@composite(np.put_along_axis)
def put_along_axis(arr: Any, indices: Arr, values: Any, axis: Any) -> None:
    if axis is None:
        raise unsupported("np.put_along_axis with axis=None cannot be traced.", "Use np.put.")
    arr[along_axis(arr, indices, axis)] = values


@composite(np.fill_diagonal)
def fill_diagonal(a: Any, val: Arr, wrap: bool = False) -> None:
    """NumPy itself says which places those are."""
    marks = np.zeros([*map(int, a.shape)], bool)
    np.fill_diagonal(marks, True, wrap)
    if val.size != 0:
        a[np.nonzero(marks)] = _repeated(val, marks.sum())
