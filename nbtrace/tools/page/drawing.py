"""An array-level graph as boxes in nested groups. The page lays them out."""

from collections.abc import Iterable
from typing import Any

from nbtrace.ir import Graph, Node, Value
from nbtrace.ir.printer import Listing
from nbtrace.ops.fused import fused, invoke

_TOP = -1


def drawing(graph: Graph, printed: Listing) -> dict[str, Any]:
    """A box is [kind, label, type, line, group, boxes read]. A group is [kind, label, line, group].

    A box comes after those that it reads, and a group's boxes are together.
    """
    drawer = _Drawer(printed)
    for value in graph.inputs:
        drawer.input(value, 0, _TOP, ())
    drawer.nodes(graph, _TOP)
    for position, value in enumerate(graph.outputs):
        label = f"output {position}" if len(graph.outputs) > 1 else "output"
        drawer.box("output", label, (value,), len(printed.lines) - 2, _TOP, (value,))
    return {"boxes": drawer.boxes, "groups": drawer.groups}


class _Drawer:
    def __init__(self, printed: Listing) -> None:
        self.boxes: list[tuple[Any, ...]] = []
        self.groups: list[tuple[Any, ...]] = []
        self._printed = printed
        self._lines = {line.node: n for n, line in reversed(list(enumerate(printed.lines)))}
        self._makers: dict[Value, int] = {}
        self._drawn: set[Graph] = set()

    def box(
        self,
        kind: str,
        label: str,
        results: tuple[Value, ...],
        line: int,
        group: int,
        reads: Iterable[Value],
    ) -> int:
        type = self._printed.type_of(results[0].type) if results else ""
        makers = list(dict.fromkeys(self._makers[value] for value in reads))
        self.boxes.append((kind, label, type + ", …" * (len(results) > 1), line, group, makers))
        return len(self.boxes) - 1

    def input(self, value: Value, line: int, group: int, reads: Iterable[Value]) -> None:
        label = f"%{self._printed.name_of(value)}"
        self._makers[value] = self.box("input", label, (value,), line, group, reads)

    def nodes(self, graph: Graph, group: int) -> None:
        for node in graph.nodes:
            if node.op is fused:
                self._kernel(node, group)
            else:
                self._node(node, group)

    def _group(self, kind: str, label: str, node: Node, parent: int) -> int:
        self.groups.append((kind, label, self._lines[node], parent))
        return len(self.groups) - 1

    def _kernel(self, node: Node, parent: int) -> None:
        """Edges go straight through its border, to the nodes that read and make the values."""
        (body,) = node.regions
        self._share(body.inputs, node.operands)
        self.nodes(body, self._group("kernel", body.name, node, parent))
        self._share(node.results, body.outputs)

    def _share(self, values: Iterable[Value], originals: Iterable[Value]) -> None:
        self._makers.update(zip(values, [self._makers[v] for v in originals], strict=True))

    def _node(self, node: Node, parent: int) -> None:
        """A loop or a branch is a group for each region, and then a box for its results.

        A function is drawn at its first call alone.
        """
        line = self._lines[node]
        passed: set[Value] = set()
        is_known = node.op is invoke and node.regions[0] in self._drawn
        regions = [] if is_known else node.regions
        self._drawn.update(regions)
        for region in regions:
            group = self._group("region", f"{node.op.name} {region.name}".strip(), node, parent)
            # A region takes the node's last operands: a branch's predicate comes before them.
            spare = len(node.operands) - len(region.inputs)
            for position, value in enumerate(region.inputs, spare):
                reads = node.operands[position : position + 1] if spare >= 0 else ()
                passed.update(reads)
                self.input(value, line, group, reads)
            self.nodes(region, group)
        label, kind = node.op.name, "node" if node.operands or node.regions else "constant"
        if kind == "constant" and getattr(node.attrs.get("value"), "ndim", None) == 0:
            label = (
                f"{node.attrs['value']:.6g}"
                if node.result.type.is_float
                else str(node.attrs["value"])
            )
        others = [value for value in node.operands if value not in passed]
        returned = [value for region in regions for value in region.outputs]
        box = self.box(kind, label, node.results, line, parent, others + returned)
        self._makers.update(dict.fromkeys(node.results, box))
