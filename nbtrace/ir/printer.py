"""Print a graph of either level. Equal programs print alike, whatever their symbols' identities."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from nbtrace.ir import dims, loops
from nbtrace.ir.dims import Expr, Variable
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.ir.types import DTYPE_NAMES, Type

_COMMENT_COLUMN = 64
_ELEMENTS_SHOWN = 8

# Attributes that the results' types, or another attribute, already show.
_IMPLIED = ("shape", "dtype", "types", "function")


class Line(NamedTuple):
    """A printed line without its comment, the node that it shows, and the values that it names."""

    text: str
    node: Node | None = None
    defines: tuple[Value, ...] = ()
    uses: tuple[Value, ...] = ()


class Listing(NamedTuple):
    lines: list[Line]
    name_of: Callable[[Value], str]
    type_of: Callable[[Type], str]


def listing(subject: Graph | Node) -> Listing:
    printer = _Printer()
    if isinstance(subject, Graph):
        printer.region(f"graph {_plain(subject.name)}", subject, "")
    else:
        printer.node(subject, "")
    return Listing(printer.lines, printer.value_name, printer.type)


def format_graph(graph: Graph, locations: bool = True) -> str:
    return "\n".join(_commented(line) if locations else line.text for line in listing(graph).lines)


def format_node(node: Node) -> str:
    return "\n".join(map(_commented, listing(node).lines))


def format_type(type: Type) -> str:
    return _Printer().type(type)


def _commented(line: Line) -> str:
    location = line.node and line.node.location
    if not location:
        return line.text
    return f"{line.text:{_COMMENT_COLUMN}}  # {os.path.basename(location.file)}:{location.line}"


def _plain(name: str) -> str:
    return re.sub(r"[^\w.]+", "_", name).strip("_")


class _Names:
    """Gives each thing the name that it asks for, made unique, or else a number."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()
        self._next: dict[str, int] = {}

    def __call__(self, thing: Value | Variable | Graph) -> str:
        if thing not in self._names:
            name = stem = thing.name and _plain(thing.name)
            while not name or name in self._taken:
                number = self._next.get(stem, 1 if stem else 0)
                name, self._next[stem] = f"{stem}{number}", number + 1
            self._names[thing] = name
            self._taken.add(name)
        return self._names[thing]


class _Printer:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.value_name, self._symbol_name = _Names(), _Names()
        self._types: dict[Type, str] = {}
        self._function_name, self._functions = _Names(), set[Graph]()  # each is printed once

    def type(self, type: Type) -> str:
        text = self._types.get(type)
        if text is None:
            shape = ",".join(map(self._attr, type.shape))
            text = self._types[type] = f"{'&' * type.is_buffer}{DTYPE_NAMES[type.dtype]}[{shape}]"
        return text

    def region(self, head: str, graph: Graph, indent: str, owner: Node | None = None) -> None:
        inputs = f"({self._declare(graph.inputs)})" if graph.inputs or owner is None else ""
        is_first = owner and owner.regions[0] is graph
        results, operands = (owner.results, owner.operands) if owner and is_first else ((), ())
        self.lines.append(
            Line(f"{indent}{head}{inputs} {{", owner, results + graph.inputs, operands)
        )
        for node in graph.nodes:
            self.node(node, indent + "  ")
        if graph.outputs:
            text = f"{indent}  return {self._uses(graph.outputs)}"
            self.lines.append(Line(text, uses=graph.outputs))
        self.lines.append(Line(f"{indent}}}"))

    def _uses(self, values: Iterable[Value]) -> str:
        return ", ".join(f"%{self.value_name(value)}" for value in values)

    def _declare(self, values: Iterable[Value]) -> str:
        return ", ".join(f"%{self.value_name(v)}: {self.type(v.type)}" for v in values)

    def node(self, node: Node, indent: str) -> None:
        attrs = {k: v for k, v in node.attrs.items() if k not in _IMPLIED}
        words = [f"{self._declare(node.results)} ="] if node.results else []
        words.append(node.op.name)
        if node.op is loops.for_:
            index, extent = (self._attr(attrs.pop(name)) for name in ("index", "extent"))
            words.append(f"{index} < {extent} {attrs.pop('kind')}")
        elif node.op in (loops.load, loops.store, loops.accumulate):
            index = ",".join(map(self._attr, attrs.pop("index")))
            words.append(re.sub(r"^[^,]*", rf"\g<0>[{index}]", self._uses(node.operands)))
        elif node.operands:
            words.append(self._uses(node.operands))
        for name, attr in attrs.items():
            if not isinstance(attr, Graph) and attr is not None:
                words.append(self._attr(attr) if name == "value" else f"{name}={self._attr(attr)}")
        head = " ".join(words)
        if node.op.name == "invoke":
            is_new = (body := node.regions[0]) not in self._functions
            name = self._function_name(body)
            self._functions.add(body)
            if is_new:
                self.region(f"{head} {name}", body, indent, node)
            else:
                self.lines.append(Line(f"{indent}{head} {name}", node, node.results, node.operands))
            return
        if not node.regions:
            self.lines.append(Line(indent + head, node, node.results, node.operands))
        for position, region in enumerate(node.regions):
            label = (
                f"{head} {_plain(region.name)}".rstrip()
                if position == 0
                else _plain(region.name) or "else"
            )
            self.region(label, region, indent, node)

    def _attr(self, attr: Any) -> str:
        if isinstance(attr, Expr):
            return dims.format_dim(attr, self._symbol_name)
        if isinstance(attr, tuple):
            return f"({','.join(map(self._attr, attr))})"
        if isinstance(attr, np.ndarray):
            shown = ", ".join(map(str, attr.flat[:_ELEMENTS_SHOWN]))
            return f"[{shown}{', ...' * (attr.size > _ELEMENTS_SHOWN)}]"
        if isinstance(attr, str):
            return attr if attr.isidentifier() else repr(attr)
        return attr.__name__ if isinstance(attr, type) else str(attr)
