"""Value numbering: values that are computed in the same way get the same number."""

from collections.abc import Callable, Hashable
from typing import Any

from nbtrace.ir.graph import Value, node_key


class Numbering:
    """`origin` gives the value that an input of an inner graph is known to be, or else itself."""

    def __init__(self, origin: Callable[[Value], Value] = lambda value: value) -> None:
        self._origin = origin
        self._numbers: dict[Value, int] = {}
        self._by_key: dict[Hashable, int] = {}

    def __call__(self, value: Value) -> int:
        stack = [value := self._origin(value)]
        while stack:  # a chain may be longer than Python's recursion allows
            node = stack[-1].node
            # A check gives the same each time, but a call to Python does not.
            is_open = node is not None and not node.regions and "function" not in node.attrs
            operands = [*map(self._origin, node.operands)] if node and is_open else []
            if waiting := [x for x in operands if x not in self._numbers]:
                stack += waiting
                continue
            key: Any = (top := stack.pop())
            if node and is_open:
                numbers: Any = [self._numbers[x] for x in operands]
                key = node_key(node.op, numbers, node.attrs), node.results.index(top)
            self._numbers[top] = self._by_key.setdefault(key, len(self._by_key))
        return self._numbers[value]
