"""Vectors of one field of short records, such as the y of points or the green of pixels.

Whole records are loaded or stored, and shuffled. That is several times quicker than lane by lane.
"""

from collections.abc import Mapping, Sequence

from nbtrace.backends.cpu import arithmetic
from nbtrace.backends.cpu.assembler import Register, Type
from nbtrace.backends.cpu.frame import Buffer, Frame, for_memory, from_memory
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim

FIELD_COUNTS = (2, 3, 4)


def is_field(access: Node, step: Dim | None) -> bool:
    """Whether lanes that are a `step` apart have the same field of consecutive records."""
    shape, index = access.operands[0].type.shape, access.attrs["index"]
    return step in FIELD_COUNTS and shape[-1] == step and isinstance(index[-1], int)


def can_shuffle(access: Node, buffer: Buffer, frame: Frame) -> bool:
    is_whole = frame.lanes > 1 and frame.mask is None and not buffer.private
    address = loops.address(access)
    is_known = all(variable in frame.symbols for variable in dims.symbols(address))
    return is_whole and is_known and is_field(access, frame.step(address))


def load_field(load: Node, buffer: Buffer, frame: Frame) -> Register:
    field, size = load.attrs["index"][-1], dims.estimate(load.operands[0].type.shape[-1])
    pointer, _ = frame.locate(buffer, loops.address(load) - field)
    records = pointer.load(Type(arithmetic.memory_scalar(buffer.dtype), size * frame.lanes))
    return from_memory(buffer, records.shuffle(range(field, size * frame.lanes, size)))


def whole_accumulations(kernel: Graph) -> set[Node]:
    """Those that, between them, add to every field of their records, and so may rewrite all."""
    sets: dict[object, list[Node]] = {}
    for node in kernel.walk():
        if node.op is loops.accumulate and node.attrs["index"]:
            sets.setdefault((node.operands[0], node.attrs["index"][:-1]), []).append(node)
    return {node for sites in sets.values() if _is_whole(sites) for node in sites}


def accumulate_field(site: Node, buffer: Buffer, frame: Frame, value: Register) -> None:
    """LLVM makes one load and one store of those for several fields."""
    field, size = site.attrs["index"][-1], dims.estimate(site.operands[0].type.shape[-1])
    pointer, count = frame.locate(buffer, loops.address(site) - field)[0], size * frame.lanes
    records = pointer.load(Type(arithmetic.memory_scalar(buffer.dtype), count))
    terms = value.shuffle([at // size for at in range(count)])
    combined = arithmetic.apply(
        site.attrs["combine"], buffer.dtype, from_memory(buffer, records), terms
    )
    picks = [at + count * (at % size == field) for at in range(count)]
    pointer.store(records.shuffle(picks, for_memory(buffer, combined)))


def record_stores(
    region: Graph, buffers: Mapping[Value, Buffer], frame: Frame
) -> dict[Node, list[Node]]:
    """Stores that fill whole records between them, and so can be one. Each maps to its set."""
    reads = {n.operands[0] for n in region.walk() if n.op in (loops.load, loops.accumulate)}
    sets: dict[object, list[Node]] = {}
    for node in (node for node in region.nodes if node.op is loops.store):
        buffer = node.operands[0]
        if buffer in buffers and buffer not in reads and can_shuffle(node, buffers[buffer], frame):
            sets.setdefault((buffer, node.attrs["index"][:-1]), []).append(node)
    return {node: stores for stores in sets.values() if _is_whole(stores) for node in stores}


def _is_whole(stores: Sequence[Node]) -> bool:
    size = dims.estimate(stores[0].operands[0].type.shape[-1])
    fields = [store.attrs["index"][-1] for store in stores]
    return len(fields) == size and fields == [*range(size)]


def store_records(first: Node, buffer: Buffer, frame: Frame, fields: Sequence[Register]) -> None:
    a, b, *rest = (for_memory(buffer, value).splat(frame.lanes) for value in fields)
    both = range(2 * frame.lanes)
    others = rest[0].shuffle(both, rest[-1]) if rest else None
    order = [f * frame.lanes + lane for lane in range(frame.lanes) for f in range(len(fields))]
    frame.locate(buffer, loops.address(first))[0].store(a.shuffle(both, b).shuffle(order, others))
