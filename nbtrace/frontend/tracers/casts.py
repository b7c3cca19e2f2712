"""Casts that user code asks for. One that drops an imaginary part warns at each call."""

import warnings
from typing import Any

import numpy as np

from nbtrace.core.errors import users_frame
from nbtrace.core.primitive import Array, type_of
from nbtrace.ir.types import DType
from nbtrace.ops.effects import host_call
from nbtrace.ops.elementwise import as_dtype

_MESSAGE = "Casting complex values to real discards the imaginary part"


def converted(value: Array, dtype: DType) -> Array:
    if type_of(value).is_complex and dtype.kind not in "bc":
        _warn_at_each_call()
    return as_dtype(value, dtype)


def _warn_at_each_call() -> None:
    frame = users_frame()[0]
    place = (frame.f_code.co_filename, frame.f_lineno) if frame else ("<unknown>", 0)
    names: dict[str, Any] = frame.f_globals if frame else {}
    module, shown = str(names.get("__name__")), names.setdefault("__warningregistry__", {})

    def warn() -> list[Any]:
        warnings.warn_explicit(_MESSAGE, np.exceptions.ComplexWarning, *place, module, shown)
        return []

    host_call(function=warn, types=(), name="ComplexWarning")
