"""Before an outer loop becomes the vector loop, read each of its short rows just once.

    for i {                            for i {
      for k { for j < 7 {      →         for j < 7 { %row[j] = load %x[i,j] }
        %0 = load %x[i,j]                for k { for j < 7 { %0 = load %row[j]

A vector from `%x` is put together lane by lane, but one from `%row` is a single load.
"""

from collections.abc import Iterator, Sequence

from nbtrace.backends.nests import ACCESSES, rebuilt, with_body
from nbtrace.ir import Builder, Node, Value, dims, loops

LONGEST_ROW = 128

_ANY = dims.symbol("any")


def staged(loop: Node) -> Node:
    body, index = loop.attrs["body"], dims.variable(loop.attrs["index"])
    inner = list(body.walk())
    written = {
        node.operands[0] for node in inner if node.op in ACCESSES and node.op is not loops.load
    }
    computed = dims.symbols(*(node.attrs["symbol"] for node in inner if node.op is loops.let))
    builder = Builder()
    rows: dict[object, Value] = {}
    replaced: dict[Node, Node] = {}
    for load, path in _loads(body.nodes, ()):
        address = loops.address(load)
        moving = [x for x in path if dims.variable(x.attrs["index"]) in dims.symbols(address)]
        if len(path) < 2 or moving != [path[-1]] or load.operands[0] in written:
            continue
        along, extent = path[-1].attrs["index"], path[-1].attrs["extent"]
        is_short = (
            isinstance(extent, int) and extent <= LONGEST_ROW and "part" not in path[-1].attrs
        )
        if (
            not is_short
            or dims.stride(address, index) in (0, 1)
            or computed & dims.symbols(address)
        ):
            continue
        key = load.operands[0], extent, dims.substitute(address, {dims.variable(along): _ANY})
        if key not in rows:
            rows[key] = _copied(builder, load, path[-1])
        replaced[load] = Node(loops.load, [rows[key]], {"index": (along,)}, load.location)
    if not rows:
        return loop
    return with_body(loop, builder.nodes + rebuilt(body.nodes, {}, lambda n: replaced.get(n, n)))


def _loads(
    nodes: Sequence[Node], path: tuple[Node, ...]
) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Those that are under no condition, with the loops around them."""
    for node in nodes:
        if node.op is loops.load:
            yield node, path
        elif node.op is loops.for_ and isinstance(extent := node.attrs["extent"], int) and extent:
            yield from _loads(node.attrs["body"].nodes, (*path, node))


def _copied(builder: Builder, load: Node, loop: Node) -> Value:
    builder.location = load.location
    row = builder.emit(loops.alloc, dtype=load.result.type.dtype, shape=(loop.attrs["extent"],))
    value = Node(loops.load, load.operands, load.attrs, load.location)
    store = Node(loops.store, [row, value.result], {"index": (loop.attrs["index"],)}, load.location)
    builder.add(with_body(loop, [value, store], kind=loops.PARALLEL))
    return row
