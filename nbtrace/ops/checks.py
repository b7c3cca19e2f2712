"""Conditions that only run-time values can decide."""

from typing import Any

import numpy as np

from nbtrace.core.primitive import Primitive
from nbtrace.core.rules import Elements, Map, Scalars
from nbtrace.ir.dims import Shape


def _check(holds: np.ndarray, *, error: type[Exception], message: str) -> np.ndarray:
    if not holds.all():
        raise error(message)
    return holds


def _check_element(scalars: Scalars, index: Shape, holds: Elements, **attrs: Any) -> Any:
    scalars.apply("check", holds[index], **attrs)
    return holds[index]


# Raises `error` unless every element is true, and gives its operand back.
check = Primitive(
    "check",
    effect=True,
    infer=lambda holds, *, error, message: holds,
    evaluate=_check,
    lowering=Map(_check_element),
    samples=lambda rng: [([np.ones(9, bool)], {"error": ValueError, "message": "never"})],
)
