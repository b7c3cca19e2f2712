"""What becomes of each element of a generated product: it is stored, or the next kernel takes it.

    product %x, %w, %0                     kernel {
    kernel { for i { for j {       →         (the product's tile)
      tanh (load %0[i,j]) } } }              tanh (each of its sums) }

So a bias and an activation take no launch, and a result that only they read is never stored.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nbtrace.backends.cuda.code import (
    REGISTERS,
    Code,
    at_address,
    extents,
    indices,
    inside,
    opened,
    roots,
    sites,
    variable,
)
from nbtrace.backends.cuda.spreading import perfect_nest, work
from nbtrace.backends.nests import rebuilt, substituted, within
from nbtrace.ir import Node, Value, dims, loops
from nbtrace.ir.dims import Shape

# A thread repeats it for up to 64 sums. In the units of `loops.COSTS`.
MOST_WORK = 100


class Epilogue(NamedTuple):
    """`nest` is the reader's, if there is one."""

    out: Value
    is_stored: bool = True
    nest: Sequence[Node] = ()

    def emit(self, code: Code, value: Value, position: Shape, sizes: Shape) -> None:
        """For the element at a position within these sizes."""
        if self.is_stored:
            code.store(self.out, value, at_address(self.out, dims.flat_index(position, sizes)))
        if not self.nest:
            return
        code.store(own := code.alloc(value.type.dtype, (), space=REGISTERS), value)
        index = _regrouped(position, sizes, extents(self.nest))
        symbols = dict(zip(map(variable, self.nest), index, strict=True))

        def edit(node: Node) -> Node:
            if self.out in node.operands:
                return Node(loops.load, [own], {"index": ()}, node.location)
            return substituted(node, symbols)

        code.nodes += rebuilt(inside(self.nest[-1]), {}, edit)


def _regrouped(position: Shape, sizes: Shape, shape: Shape) -> Shape:
    """The same element's index in another shape; without a division, if that is possible."""
    long = [(at, size) for at, size in zip(position, sizes, strict=True) if size != 1]
    if [size for _, size in long] != [size for size in shape if size != 1]:
        return dims.unravel(dims.flat_index(position, sizes), shape)
    rest = (at for at, _ in long)
    return tuple(0 if size == 1 else next(rest) for size in shape)


def taken_by(product: Node, reader: Node, is_stored: bool) -> Epilogue | None:
    """If the reader takes each element alone, and overwrites nothing of the product's."""
    if reader.op is not loops.kernel or (out := product.operands[2]) not in reader.operands:
        return None
    nest = perfect_nest(opened(reader))
    if not nest or dims.product(extents(nest)) != out.type.size:
        return None
    body, position = inside(nest[-1]), dims.flat_index(indices(nest), extents(nest))
    if (
        any(loop.attrs["kind"] != loops.PARALLEL for loop in nest)
        or any(node.op in (loops.for_, loops.alloc, loops.accumulate) for node in within(body))
        or work(body) > MOST_WORK
    ):
        return None
    operands = frozenset().union(*map(roots, product.operands))
    for site in sites(body):
        if site.node.op is not loops.load and roots(site.buffer) & operands:
            return None
        is_same = site.buffer is out and loops.address(site.node) == position
        if roots(site.buffer) & roots(out) and not is_same:
            return None
    return Epilogue(out, is_stored, nest)
