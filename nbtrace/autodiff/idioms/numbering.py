"""Notice that an expression has been written twice, as `a - b` is in `sign(a - b) * abs(a - b)`."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from nbtrace.autodiff.idioms.steps import Followed
from nbtrace.core.primitive import Array, Primitive
from nbtrace.ir.graph import Attrs, Value, node_key

# The ops that are remembered, with the arrays that they have read.
RECENT_OPS = 32

# So many ops of a staged constant are compared, such as its cast and its broadcast.
CONSTANT_DEPTH = 3

# Up to so many elements, a copy of an array's bytes is the quickest key.
MOST_COPIED = 256


class _Contents:
    """An ndarray as a key. Its elements are compared only if all the rest of a key is equal."""

    __slots__ = ("array",)

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __hash__(self) -> int:
        return hash(self.array.shape)

    def __eq__(self, other: Any) -> bool:
        return type(other) is _Contents and all(
            np.array_equal(x, y, equal_nan=True)
            for x, y in [(self.array.flat[:8], other.array.flat[:8]), (self.array, other.array)]
        )


def key_of(x: Array, depth: int = CONSTANT_DEPTH) -> Any:
    if type(x) is np.ndarray:
        if x.size > 1 and not any(x.strides):
            return x.flat[0].tobytes()
        return (x.shape, x.tobytes()) if x.size <= MOST_COPIED else _Contents(x)
    if isinstance(x, Followed):
        return x.number
    if type(x) is Value and depth and (node := x.node) and len(node.results) == 1:
        return (
            x
            if node.has_effect
            else node_key(node.op, [key_of(y, depth - 1) for y in node.operands], node.attrs)
        )
    return x


class Numbering:
    def __init__(self) -> None:
        self._recent: dict[Hashable, object] = {}

    def note(
        self, primitive: Primitive, keys: Iterable[Any], attrs: Attrs, result: Followed
    ) -> None:
        key = (primitive, *keys, *attrs.values())
        result.number = self._recent.setdefault(key, result.number)
        if len(self._recent) > RECENT_OPS:
            del self._recent[next(iter(self._recent))]
