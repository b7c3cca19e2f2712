"""The container of both IR levels: graphs of nodes in SSA form.

A node's regions are the graphs among its attributes. Passes never change a graph: they build a
new one, which may share nodes with the old.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nbtrace.ir.types import Type

Attrs = Mapping[str, Any]


class Location(NamedTuple):
    """A line of the user's source, for its own work or for that of its gradient.

    If it is in an installed package, `caller` is the line of the user's own that has led to it.
    `inspect` follows an op through the passes by a number, its `origin`.
    """

    file: str
    line: int
    is_backward: bool = False
    caller: str = ""
    origin: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(eq=False, repr=False)
class Op:
    """What a node does.

    Attributes:
        infer: From the operands' types and the attributes to the results' types. It raises
            `TypeError` where they do not fit, which is how the verifier checks a node.
        effect: No pass may drop, merge, repeat or reorder such nodes.
        closed: Its regions see only their own inputs, not the values around them.
        binds: The attributes that hold the symbols to which this op gives values.
        declares: The attribute with the sizes that it binds or checks for all later nodes.
    """

    name: str
    infer: Callable[..., Type | Sequence[Type]]
    effect: bool = field(default=False, kw_only=True)
    closed: bool = field(default=True, kw_only=True)
    binds: tuple[str, ...] = field(default=(), kw_only=True)
    declares: str = field(default="", kw_only=True)

    # The array-level ops, for passes that refer to them by name.
    by_name: ClassVar[dict[str, Op]] = {}

    def __repr__(self) -> str:
        return self.name

    def result_types(self, operands: Iterable[Value], attrs: Attrs) -> Sequence[Type]:
        types = self.infer(*[operand.type for operand in operands], **attrs)
        return (types,) if isinstance(types, Type) else types


class Value:
    """A result of `node`, or a graph's input if that is None."""

    __slots__ = ("name", "node", "type")

    def __init__(self, type: Type, node: Node | None = None, name: str = "") -> None:
        self.type, self.node, self.name = type, node, name


class Node:
    __slots__ = ("attrs", "has_effect", "location", "op", "operands", "regions", "results")

    def __init__(
        self, op: Op, operands: Iterable[Value], attrs: Attrs, location: Location | None = None
    ) -> None:
        self.op, self.operands, self.attrs, self.location = op, tuple(operands), attrs, location
        self.regions = [attr for attr in attrs.values() if isinstance(attr, Graph)]
        self.has_effect: bool = op.effect or (
            bool(self.regions) and any(n.has_effect for r in self.regions for n in r.nodes)
        )
        self.results = tuple([Value(type, self) for type in op.result_types(self.operands, attrs)])

    @property
    def is_backward(self) -> bool:
        """Whether it belongs to a gradient, and not to the user's own arithmetic."""
        return self.location is not None and self.location.is_backward

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only


class Graph:
    """Inputs, nodes in an order in which they can run, and outputs."""

    __slots__ = ("inputs", "name", "nodes", "outputs")

    def __init__(
        self, name: str, inputs: Iterable[Value], nodes: Iterable[Node], outputs: Iterable[Value]
    ) -> None:
        self.name = name
        self.inputs, self.nodes, self.outputs = tuple(inputs), tuple(nodes), tuple(outputs)

    def replace(self, **parts: Any) -> Graph:
        return Graph(**{name: getattr(self, name) for name in self.__slots__} | parts)

    def walk(self) -> Iterator[Node]:
        """Every node, those in regions too."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    def use_counts(self) -> Counter[Value]:
        """How often each value is an operand or an output."""
        counts = Counter(operand for node in self.nodes for operand in node.operands)
        counts.update(self.outputs)
        return counts


def attribute_key(attr: Any) -> Any:
    """A hashable stand-in that is equal only for interchangeable attributes (0.0 is not -0.0)."""
    if isinstance(attr, np.ndarray | np.generic):
        return (attr.dtype, attr.shape, attr.tobytes())
    return attr


def node_key(op: Op, operands: Iterable[Value], attrs: Attrs) -> tuple[Any, ...]:
    """Pure nodes with equal keys compute the same."""
    return (op, *operands, *((name, attribute_key(attrs[name])) for name in sorted(attrs)))
