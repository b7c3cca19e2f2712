"""What libraries ask of an array's memory, mostly to decide whether to copy it."""

import math
import types
from typing import Any

import numpy as np

from nbtrace.core.errors import library_location, unsupported
from nbtrace.frontend.overloads.numpy.composite import known
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.registry import When, overload, register_name
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.values import as_array, form_of


def _require_library(name: str) -> None:
    """It is told of a new array in row-major order, since a trace has values and no memory."""
    if not library_location()[1]:
        cause = f"the attribute `{name}` of an array cannot be traced."
        raise unsupported(
            cause, "A traced array has no layout. Use shapes, or np.ascontiguousarray."
        )


class _Flags(types.SimpleNamespace):
    def __getitem__(self, name: str) -> bool:
        short = {"c": "c_contiguous", "f": "f_contiguous", "w": "writeable"}
        return getattr(self, short.get(name.lower(), name.lower()))


def _flags(x: Any) -> _Flags:
    _require_library("flags")
    true = dict.fromkeys(("c_contiguous", "contiguous", "writeable", "aligned", "owndata"), True)
    return _Flags(**true, f_contiguous=x.ndim < 2, fortran=x.ndim < 2)


def _strides(x: Any) -> tuple[int, ...]:
    _require_library("strides")
    return tuple(x.itemsize * math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))


ArrayTracer.flags = property(_flags)  # type: ignore[attr-defined]
ArrayTracer.strides = vars(ArrayTracer)["strides"].getter(_strides)  # setting it stays refused
ArrayTracer.base = property(lambda x: _require_library("base"))  # type: ignore[attr-defined]
ArrayTracer.__array_wrap__ = lambda x, array, *_, **__: array  # type: ignore[attr-defined]
ArrayTracer.device = "cpu"  # type: ignore[attr-defined]
ArrayTracer.setflags = lambda x, *args, **kwargs: _require_library("setflags")  # type: ignore[attr-defined]


@overload(np.may_share_memory, when=When.TRACER)
def may_share_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    """A write to an argument that overlaps another is refused anyway."""
    return isinstance(a, ArrayTracer) and isinstance(b, ArrayTracer) and a.root is b.root


@overload(np.lib.stride_tricks.as_strided)
def as_strided(
    x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True
) -> Any:
    """For strides that a library has worked out from those that it was told."""
    _require_library("strides")
    x = as_array(x)
    shape, strides = known((shape or x.shape, strides or _strides(x)), "a stride")
    steps = zip(np.indices(shape, sparse=True), strides, strict=True)
    places = sum(index * (stride // x.itemsize) for index, stride in steps)
    if np.size(places) and not 0 <= np.min(places) <= np.max(places) < x.size:
        raise unsupported("these strides reach outside the array.", "Use sliding_window_view.")
    result = x.flatten()[places]
    result.protected_as = "the result of as_strided"
    return result


@register_name("numpy._core._multiarray_umath._array_converter")
class _Converter(list[Any]):
    """NumPy's own functions make arrays with this, and give their result its operands' class."""

    def __init__(self, *things: Any) -> None:
        super().__init__(map(as_array, things))
        self._things, self.scalar_input = things, tuple(map(np.isscalar, things))

    def as_arrays(self, subok: bool = True, pyscalars: str = "convert_if_no_array") -> Any:
        is_weak = [form_of(x) is Form.WEAK for x in self._things]
        keeps = pyscalars == "preserve" or (pyscalars != "convert" and not all(is_weak))
        pairs = zip(self, self._things, is_weak, strict=True)
        return tuple(x if keeps and weak else array for array, x, weak in pairs)

    def result_type(self, extra_dtype: Any = None, ensure_inexact: bool = False) -> Any:
        extra = [*[extra_dtype] * (extra_dtype is not None), *[0.0] * ensure_inexact]
        return np.result_type(*self.as_arrays(), *extra)

    def wrap(self, array: Any, to_scalar: bool | None = None) -> Any:
        is_scalar = all(self.scalar_input) if to_scalar is None else to_scalar
        return array[()] if is_scalar and not np.ndim(array) else array
