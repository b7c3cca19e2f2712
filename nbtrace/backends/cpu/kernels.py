"""Print a scheduled kernel as an LLVM function.

Any loop of a nest may be the vector loop. Inside it every value that depends on its index is a
vector, and inner loops run for all lanes at once. Its body is emitted at most twice: for the
interior, where all lanes are active and the conditions of pads and rolls are settled, and under a
mask for the edges and the tail.
"""

from collections.abc import Mapping, Sequence

from nbtrace.backends.cpu import arithmetic
from nbtrace.backends.cpu.accumulators import Accumulator, invariant_sites
from nbtrace.backends.cpu.assembler import I64, POINTER, Function, Module, Register, Type, Variable
from nbtrace.backends.cpu.frame import Buffer, Frame
from nbtrace.ir import dims, loops
from nbtrace.ir.dims import Dim
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.passes.buffer_planning import STACK

# A condition that flips within this fraction of either end of a loop belongs to its edge.
EDGE_FRACTION = 8


def emit_kernel(
    module: Module,
    name: str,
    body: Graph,
    symbols: Sequence[dims.Variable],
    check_codes: Mapping[Node, int],
    attributes: str,
) -> Function:
    """The function takes the buffers, the scratch, room for a failure's details, and the symbols.

    It returns 0, or the code of the check that failed.
    """
    count = len(body.inputs)
    parameters = [POINTER] * (count + 2) + [I64] * len(symbols)
    function = Function(module, name, I64, parameters, attributes=attributes, noalias=True)
    scratch, details, *sizes = function.parameters[count:]
    emitter = _Emitter(scratch, details, check_codes)
    for value, pointer in zip(body.inputs, function.parameters, strict=False):
        emitter.buffers[value] = Buffer(pointer, value.type.dtype)
    emitter.region(body, Frame(function, dict(zip(symbols, sizes, strict=True))))
    function.finish(function.integer(0))
    return function


class _Emitter:
    def __init__(self, scratch: Register, details: Register, codes: Mapping[Node, int]) -> None:
        self._scratch, self._details, self._codes = scratch, details, codes
        self.buffers: dict[Value, Buffer] = {}
        self._scalars: dict[Value, Register] = {}
        self._accumulators: dict[Node, Accumulator] = {}

    def region(self, graph: Graph, frame: Frame) -> None:
        for node in graph.nodes:
            if node.op is loops.alloc:
                self.buffers[node.result] = self._allocate(node, frame)
            elif node.results:
                self._scalars[node.result] = self._scalar(node, frame)
            else:
                getattr(self, f"_{node.op.name}")(node, frame)

    def _allocate(self, node: Node, frame: Frame) -> Buffer:
        type = node.result.type
        if node.attrs["space"] != STACK:
            assert frame.lanes == 1, "a vector loop's own buffers are small"
            return Buffer(
                self._scratch.offset("i8", frame.scalar(node.attrs["offset"])), type.dtype
            )
        element = Type(arithmetic.memory_scalar(type.dtype), frame.lanes)
        pointer = frame.function.allocate(element, dims.estimate(type.size))
        return Buffer(pointer, type.dtype, private=frame.lanes > 1)

    def _scalar(self, node: Node, frame: Frame) -> Register:
        dtype = node.result.type.dtype
        if node.op is loops.load:
            return frame.load(self.buffers[node.operands[0]], loops.address(node))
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
        if node.op.name == "cast":
            return arithmetic.cast(operands[0], source, dtype)
        return arithmetic.apply(node.op.name, source, *(x.splat(lanes) for x in operands))

    def _let(self, node: Node, frame: Frame) -> None:
        frame.symbols[dims.variable(node.attrs["symbol"])] = self._scalars[node.operands[0]]

    def _store(self, node: Node, frame: Frame) -> None:
        buffer, value = node.operands
        frame.store(self.buffers[buffer], loops.address(node), self._scalars[value])

    def _accumulate(self, node: Node, frame: Frame) -> None:
        buffer, combine = self.buffers[node.operands[0]], node.attrs["combine"]
        value = self._scalars[node.operands[1]].splat(frame.lanes)
        if frame.mask is not None:
            value = frame.mask.select(value, loops.identity(combine, buffer.dtype))
        if node in self._accumulators:
            self._accumulators[node].add(value)
        else:
            frame.accumulate(buffer, loops.address(node), combine, value)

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
        if _is_same_in_all_lanes(dim, frame):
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

        start, length = node.attrs.get("part", (0, node.attrs["extent"]))
        first, stop = frame.scalar(start), dims.minimum(start + length, node.attrs["extent"])
        with function.loop(first, frame.scalar(stop), lanes) as index:
            frame.symbols[dims.variable(node.attrs["index"])] = index
            if lanes == 1:
                self.region(node.attrs["body"], frame)
            else:
                self._vector_step(node, frame, index)
            if in_runs:
                span = min(accumulator.period for accumulator in in_runs) * lanes
                with function.when(((index + lanes) & (span - 1)).eq(0)):
                    for accumulator in in_runs:
                        accumulator.end_run()
        for accumulator in in_runs:
            accumulator.end_run()

        for accumulator in own:
            site = accumulator.site.node
            del self._accumulators[site]
            buffer, combine = self.buffers[site.operands[0]], site.attrs["combine"]
            frame.accumulate(buffer, loops.address(site), combine, accumulator.result())

    def _vector_step(self, loop: Node, frame: Frame, index: Register) -> None:
        """Every part of the loop starts at a multiple of `lanes`, so only its end is ragged."""
        extent, lanes, body = loop.attrs["extent"], loop.attrs["lanes"], loop.attrs["body"]
        frame = frame.but(along=dims.variable(loop.attrs["index"]), lanes=lanes)
        low, high, decided = _interior(loop)
        ragged = extent % lanes
        if ragged == 0 and not decided:
            self.region(body, frame)
            return
        inside = (index >= frame.scalar(low)) & (index + lanes <= frame.scalar(high))
        for interior in frame.function.branches(inside):
            if interior:
                self.region(body, frame.but(decided=decided))
            elif ragged == 0:
                self.region(body, frame)
            elif isinstance(ragged, int) and not decided:
                mask = frame.function.vector(Type("i1", lanes), [i < ragged for i in range(lanes)])
                self.region(body, frame.but(mask=mask, leading=ragged))
            else:
                remaining = (frame.scalar(extent) - index).intrinsic("smin", lanes)
                numbers = frame.function.vector(Type("i32", lanes), range(lanes))
                mask = numbers < remaining.convert("trunc", "i32").splat(lanes)
                self.region(body, frame.masked(mask))


def _flip(dim: Dim, index: dims.Variable) -> tuple[Dim, bool] | None:
    """The index from which `dim >= 0` has changed its truth, and its truth from there on."""
    slope, rest = dims.stride(dim, index), dims.substitute(dim, {index: 0})
    return (-rest, True) if slope == 1 else (rest + 1, False) if slope == -1 else None


def _is_same_in_all_lanes(dim: Dim, frame: Frame) -> bool:
    if frame.along is None or frame.step(dim) == 0:
        return True
    flip = _flip(dim, frame.along) if frame.step(dim) is not None else None
    return flip is not None and flip[0] % frame.lanes == 0


def _interior(loop: Node) -> tuple[Dim, Dim, dict[Dim, bool]]:
    """The range of a loop between its edges, and the conditions that are settled there."""
    index, extent = dims.variable(loop.attrs["index"]), loop.attrs["extent"]
    low: Dim = 0
    high, decided = extent, {}
    margin = max(dims.estimate(extent) // EDGE_FRACTION, 1)
    for node in loop.attrs["body"].walk():
        flip = _flip(node.attrs["nonnegative"], index) if node.op is loops.if_ else None
        if flip is None or not dims.symbols(flip[0]) <= dims.symbols(extent):
            continue
        at, truth = flip
        if dims.estimate(at) <= margin:
            low, decided[node.attrs["nonnegative"]] = dims.maximum(low, at), truth
        elif dims.estimate(extent - at) <= margin:
            high, decided[node.attrs["nonnegative"]] = dims.minimum(high, at), not truth
    return low, high, decided
