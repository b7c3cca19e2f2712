"""Print a scheduled kernel as an LLVM function.

Any loop of a nest may be the vector loop. Inside it every value that depends on its index is a
vector, and inner loops run for all lanes at once.
"""

from collections.abc import Mapping, Sequence

from nbtrace.backends.cpu import arithmetic
from nbtrace.backends.cpu.accumulators import Accumulator, LaneSums, invariant_sites, lane_sums
from nbtrace.backends.cpu.assembler import I64, POINTER, Function, Module, Register, Type, Variable
from nbtrace.backends.cpu.fourier import emit_fourier
from nbtrace.backends.cpu.frame import Buffer, Frame, prefetch
from nbtrace.backends.cpu.jit import Machine
from nbtrace.backends.cpu.products import emit_product
from nbtrace.backends.cpu.records import (
    accumulate_field,
    can_shuffle,
    load_field,
    record_stores,
    store_records,
    whole_accumulations,
)
from nbtrace.backends.cpu.routines import call_special
from nbtrace.backends.cpu.steps import interior, is_same_in_all_lanes, vector_steps
from nbtrace.ir import dims, loops
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.passes.buffer_planning import ALIGNMENT, STACK


def emit_kernel(
    module: Module,
    name: str,
    body: Graph,
    symbols: Sequence[dims.Variable],
    check_codes: Mapping[Node, int],
    attributes: str,
    machine: Machine,
) -> Function:
    """The function takes the buffers, the scratch, room for a failure's details, and the symbols.

    It returns 0, or the code of the check that failed.
    """
    count = len(body.inputs)
    parameters = [POINTER] * (count + 2) + [I64] * len(symbols)
    function = Function(module, name, I64, parameters, attributes=attributes, noalias=True)
    scratch, details, *sizes = function.parameters[count:]
    emitter = _Emitter(scratch, details, check_codes, machine)
    emitter.whole_records = whole_accumulations(body)
    written = {n.operands[0] for n in body.walk() if n.op in (loops.store, loops.accumulate)}
    for value, pointer in zip(body.inputs, function.parameters, strict=False):
        emitter.buffers[value] = Buffer(pointer, value.type.dtype, is_written=value in written)
    emitter.region(body, Frame(function, dict(zip(symbols, sizes, strict=True))))
    function.finish(function.integer(0))
    return function


class _Emitter:
    def __init__(
        self, scratch: Register, details: Register, codes: Mapping[Node, int], machine: Machine
    ) -> None:
        self._scratch, self._details, self._codes, self._machine = scratch, details, codes, machine
        self.buffers: dict[Value, Buffer] = {}
        self.whole_records: set[Node] = set()
        self._scalars: dict[Value, Register] = {}
        self._accumulators: dict[Node, Accumulator] = {}
        self._lane_sums: dict[Node, LaneSums] = {}  # of the enclosing vector loop

    def region(self, graph: Graph, frame: Frame) -> None:
        records = record_stores(graph, self.buffers, frame) if frame.lanes > 1 else {}
        for node in graph.nodes:
            if node in records:
                if node is records[node][-1]:
                    self._store_records(records[node], frame)
            elif node.op is loops.alloc:
                self.buffers[node.result] = self._allocate(node, frame)
            elif node.results:
                self._scalars[node.result] = self._scalar(node, frame)
            else:
                getattr(self, f"_{node.op.name}")(node, frame)

    def _store_records(self, stores: Sequence[Node], frame: Frame) -> None:
        fields = [self._scalars[node.operands[1]] for node in stores]
        store_records(stores[0], self.buffers[stores[0].operands[0]], frame, fields)

    def _allocate(self, node: Node, frame: Frame) -> Buffer:
        type = node.result.type
        if node.attrs["space"] != STACK:
            assert frame.lanes == 1, "a vector loop's own buffers are on the stack"
            return Buffer(
                self._scratch.offset("i8", frame.scalar(node.attrs["offset"])), type.dtype
            )
        element = Type(arithmetic.memory_scalar(type.dtype), frame.lanes)
        pointer = frame.function.allocate(element, dims.estimate(type.size))
        return Buffer(pointer, type.dtype, private=frame.lanes > 1)

    def _scalar(self, node: Node, frame: Frame) -> Register:
        dtype = node.result.type.dtype
        if node.op is loops.load:
            buffer = self.buffers[node.operands[0]]
            if can_shuffle(node, buffer, frame):
                return load_field(node, buffer, frame)
            return frame.load(buffer, loops.address(node))
        if node.op is loops.constant:
            return frame.function.constant(arithmetic.register_type(dtype), node.attrs["value"])
        if node.op is loops.size:
            dim = node.attrs["value"]
            return frame.scalar(dim) if frame.step(dim) == 0 else frame.vector(dim)
        if node.op is loops.if_:
            return self._if(node, frame)
        operands = [self._scalars[operand] for operand in node.operands]
        lanes = max(operand.type.lanes for operand in operands)
        source = node.operands[-1].type.dtype
        if node.op.name == "reinterpret":
            return operands[0].convert("bitcast", arithmetic.memory_scalar(dtype))
        if node.op is loops.special:
            return call_special(node.attrs["function"], *(x.splat(lanes) for x in operands))
        if node.op.name == "cast":
            return arithmetic.cast(operands[0], source, dtype)
        return arithmetic.apply(node.op.name, source, *(x.splat(lanes) for x in operands))

    def _product(self, node: Node, frame: Frame) -> None:
        pointers = [self.buffers[operand].pointer for operand in node.operands]
        emit_product(frame, node, pointers, self._scratch, self._machine)

    def _fourier(self, node: Node, frame: Frame) -> None:
        pointers = [self.buffers[operand].pointer for operand in node.operands]
        emit_fourier(frame, node, pointers, self._machine)

    def _let(self, node: Node, frame: Frame) -> None:
        frame.symbols[dims.variable(node.attrs["symbol"])] = self._scalars[node.operands[0]]

    def _store(self, node: Node, frame: Frame) -> None:
        buffer, value = node.operands
        frame.store(self.buffers[buffer], loops.address(node), self._scalars[value])

    def _prefetch(self, node: Node, frame: Frame) -> None:
        buffer = self.buffers[node.operands[0]]
        if frame.lanes > 1 and frame.mask is None:
            start = frame.locate(buffer, node.attrs["at"])[0]
            for line in range(0, frame.lanes * buffer.dtype.itemsize, ALIGNMENT):
                prefetch(start.offset("i8", line), writes=node.attrs["writes"])

    def _accumulate(self, node: Node, frame: Frame) -> None:
        buffer, combine = self.buffers[node.operands[0]], node.attrs["combine"]
        value = self._scalars[node.operands[1]].splat(frame.lanes)
        if frame.mask is not None:
            value = frame.mask.select(value, loops.identity(combine, buffer.dtype))
        self._combine(node, frame, value)

    def _combine(self, site: Node, frame: Frame, value: Register) -> None:
        buffer = self.buffers[site.operands[0]]
        if site in self._accumulators:
            self._accumulators[site].add(value)
        elif site in self._lane_sums:
            self._lane_sums[site].add(frame, value)
        elif site in self.whole_records and can_shuffle(site, buffer, frame):
            accumulate_field(site, buffer, frame, value)
        else:
            frame.accumulate(buffer, loops.address(site), site.attrs["combine"], value)

    def _check(self, node: Node, frame: Frame) -> None:
        holds, *details = (self._scalars[x].splat(frame.lanes) for x in node.operands)
        failing = ~holds if frame.mask is None else ~holds & frame.mask
        with frame.function.when(failing.any()):
            for position, detail in enumerate(details):
                self._details.offset("i64", position).store(detail.lane(failing.first()))
            frame.function.finish(frame.function.integer(self._codes[node]))

    def _if(self, node: Node, frame: Frame) -> Register:
        dim, function = node.attrs["nonnegative"], frame.function

        def side(taken: bool, frame: Frame) -> Register:
            region = node.attrs["then" if taken else "otherwise"]
            self.region(region, frame)
            return self._scalars[region.outputs[0]].splat(frame.lanes)

        if dim in frame.decided:
            return side(frame.decided[dim], frame)
        type = arithmetic.register_type(node.result.type.dtype, frame.lanes)
        result = Variable(function.constant(type, 0))
        if is_same_in_all_lanes(dim, frame):
            for taken in function.branches(frame.scalar(dim) >= 0):
                result.set(side(taken, frame))
            return result.get()
        holds = frame.vector(dim) >= 0
        for taken, lanes in [(True, holds), (False, ~holds)]:
            inner = frame.masked(lanes)
            assert inner.mask is not None
            with function.when(inner.mask.any()):
                result.set(lanes.select(side(taken, inner), result.get()))
        return result.get()

    def _for(self, node: Node, frame: Frame) -> None:
        function, lanes = frame.function, node.attrs.get("lanes", 1)
        sites = [site for site in invariant_sites(node) if site.node not in self._accumulators]
        own = [Accumulator(function, site, frame.lanes) for site in sites]
        self._accumulators.update((accumulator.site.node, accumulator) for accumulator in own)
        in_runs = [a for a in self._accumulators.values() if a.run_loop is node]

        def step(frame: Frame, index: Register) -> None:
            frame.symbols[dims.variable(node.attrs["index"])] = index
            self.region(node.attrs["body"], frame)
            if in_runs:
                span = min(accumulator.period for accumulator in in_runs) * lanes
                taken = frame.lanes if lanes > 1 else 1
                with function.when(((index + taken) & (span - 1)) < taken):
                    for accumulator in in_runs:
                        accumulator.end_run()

        start, length = node.attrs.get("part", (0, node.attrs["extent"]))
        first = frame.scalar(start)
        stop = frame.scalar(dims.minimum(start + length, node.attrs["extent"]))
        if lanes == 1:
            inner = frame.but(usual={**frame.usual, **interior(node).decided})
            with function.loop(first, stop) as index:
                is_downwards = node.attrs.get("direction") == loops.DOWNWARDS
                step(inner, stop - 1 - index if is_downwards else index)
        else:
            self._lane_sums = lane_sums(node, frame)
            vector_steps(node, frame, first, stop, step)
            for site, sums in self._lane_sums.items():
                sums.finish(frame, self.buffers[site.operands[0]])
            self._lane_sums = {}
        for accumulator in in_runs:
            accumulator.end_run()

        for accumulator in own:
            site = accumulator.site.node
            del self._accumulators[site]
            self._combine(site, frame, accumulator.result())
