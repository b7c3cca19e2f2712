"""What stays a pandas object while a program runs: an index, or a column of strings."""

import operator
import sys
from typing import Any, NoReturn

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.frontend.tracers.held import Held
from nbtrace.frontend.tracers.unavailable import Unavailable
from nbtrace.ir.types import DTYPE_NAMES

TO_NUMPY = "Work on `.to_numpy()` of it, or do this outside the function."


def pandas() -> Any:
    return sys.modules["pandas"]


def refuse(what: str) -> NoReturn:
    raise unsupported(f"{what} cannot be traced.", TO_NUMPY)


def is_traceable(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype in DTYPE_NAMES and dtype.kind != "c"


class Opaque(Unavailable):
    """An index, or a column that is no array of numbers. It can only be passed on or converted."""

    def __init__(self, held: Held, what: str) -> None:
        super().__init__(f"{what} cannot be traced.", TO_NUMPY)
        self.held = held

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.held.fact(type)

    values = property(lambda self: self.to_numpy())

    def to_numpy(self, *args: Any, **kwargs: Any) -> Any:
        array = self.held.derived(operator.methodcaller("to_numpy", *args, **kwargs))
        if array.thing.dtype not in DTYPE_NAMES:
            cause = f"this gives an array of dtype {array.thing.dtype}, which cannot be traced."
            raise unsupported(cause, "Use `.to_numpy(dtype=float)`, or do this outside.")
        return array.wrapped()


def is_labelled(x: Any) -> bool:
    """Whether it is a Series or a DataFrame, or the tracer of one."""
    return hasattr(type(x), "iloc") and hasattr(type(x), "__pandas_priority__")
