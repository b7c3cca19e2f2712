"""`scan`: a loop that carries values, reads one slice of some arrays a step, and stacks results.

Its operands are the initial carries, the arrays to slice and the loop's constants. The body takes
the same with slices for the arrays, and returns the new carries and then the values to stack.

A scan may bind a symbol as its `index`, which is the position of the step's slices. Sizes inside
the body may depend on that, but not those of its inputs and outputs.

After `explicit_copies`, a scan may read and write the first rows of longer stacks. That is what
`reads_rooms` and `stack_rows` say.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from itertools import compress
from typing import Any, TypeVar

import numpy as np

from nbtrace.autodiff import partition
from nbtrace.autodiff.batching import all_batched, batch_graph, batch_size, batched_type
from nbtrace.autodiff.forward import push_through
from nbtrace.autodiff.joint import differentiate, has_branch, influenced_outputs, influencing_inputs
from nbtrace.autodiff.masks import PARTS, Masked, packed, unpacked
from nbtrace.autodiff.reverse import spread
from nbtrace.control.footprints import footprint, is_large
from nbtrace.control.stacks import from_row, with_equal_rows
from nbtrace.control.undoing import History, Place, Steps, cheapest_recovery
from nbtrace.core.errors import Ragged
from nbtrace.core.primitive import Array, Primitive, Sample, bind, shape_of, type_of
from nbtrace.core.rooms import rooms_taken
from nbtrace.core.rules import Batching, Custom, Linearized, Mapped, Pushed
from nbtrace.core.staging import evaluate_graph, replay, stage, stage_like
from nbtrace.ir import bounds
from nbtrace.ir.dims import Dim, Expr
from nbtrace.ir.graph import Attrs, Graph, Value
from nbtrace.ir.loops import require
from nbtrace.ir.rewriting import at_step, substitute_sizes
from nbtrace.ir.scopes import setting
from nbtrace.ir.sizes import binders
from nbtrace.ir.types import Type
from nbtrace.ops.elementwise import add, multiply, sin
from nbtrace.ops.reductions import broadcast_to, sum_
from nbtrace.ops.sampling import Generator, draw
from nbtrace.ops.shapes import reshaped, transposed
from nbtrace.ops.slicing import slice_, sliced, update

T = TypeVar("T")

# What is assumed of a `while`, which most often iterates until something has converged.
FEW_STEPS = 8


def split(items: Sequence[T], *counts: int) -> list[list[T]]:
    """Consecutive runs of the given lengths, and then the rest."""
    rest = iter(items)
    return [*([next(rest) for _ in range(count)] for count in counts), list(rest)]


def slice_type(type: Type) -> Type:
    return type.with_shape(type.shape[1:])


def _scan_type(
    *operands: Type, body: Graph, carries: int, slices: int, length: Dim, **loop: Any
) -> list[Type]:
    initial, arrays, constants = split(operands, carries, slices)
    is_even = all(array.shape[:1] == (length,) for array in arrays)
    require(is_even or loop.get("reads_rooms", False), "an array has another length")
    expected = [*initial, *map(slice_type, arrays), *constants]
    require([value.type for value in body.inputs] == expected, "the operands do not fit the body")
    final, stacked = split([value.type for value in body.outputs], carries)
    require(final == initial, "a carry changes its type")
    rows = zip(loop.get("stack_rows") or [length] * len(stacked), stacked, strict=True)
    return final + [type.with_shape((count, *type.shape)) for count, type in rows]


def _scan(
    *operands: np.ndarray,
    body: Graph,
    carries: int,
    slices: int,
    length: int,
    reverse: bool,
    index: Expr | None = None,
    stack_rows: Sequence[int] = (),
    **_: Any,
) -> list[np.ndarray]:
    carry, arrays, constants = split(operands, carries, slices)
    types: list[Any] = [value.type for value in body.outputs[carries:]]
    counts = stack_rows or [length] * len(types)
    stacks = [np.empty((n, *x.shape), x.dtype) for n, x in zip(counts, types, strict=True)]
    for step in range(length)[:: -1 if reverse else 1]:
        operands = (*carry, *(x[step, ...] for x in arrays), *constants)
        outputs = evaluate_graph(at_step(body, index, step), operands)
        carry, rows = split(outputs, carries)
        for stack, row in zip(stacks, rows, strict=True):
            stack[step] = row
    return carry + stacks


def settle(flags: list[bool], step: Callable[[list[bool]], Sequence[bool]]) -> list[bool]:
    """Set the flags of the carries that a step reaches, until a further step reaches no more."""
    while (more := [a or b for a, b in zip(flags, step(flags), strict=False)]) != flags:
        flags = more
    return flags


def varying_carries(body: Graph, carries: int, flags: Sequence[bool]) -> list[bool]:
    """Which carries may have a derivative by the flagged operands, in some step."""
    active, others = split(flags, carries)
    return settle(active, lambda active: influenced_outputs(body, active + others))


# Set while the loops inside another must save what they read of their constants.
_keeps_parts: ContextVar[bool] = ContextVar("keeps_parts", default=False)


class LoopDerivative:
    """The forward loop also stacks what each step saves, for a backward loop to read.

    Attributes:
        forward: The body, with those values as further outputs.
        varies: Which of the loop's own results have a derivative.
    """

    def __init__(
        self,
        body: Graph,
        needed: Sequence[bool],
        carries: int,
        slices: int,
        length: Dim | None,
        index: Expr | None,
        reverse: bool = False,
    ) -> None:
        self._body, self._carries, self._slices = body, carries, slices
        self._rising = None if reverse else index
        self._indexed: dict[str, Any] = {} if index is None else {"index": index}
        active, others = varying_carries(body, carries, needed), list(needed[carries:])
        self.varies = active + influenced_outputs(body, active + others)[carries:]
        step = self._divide(active + others, length)
        if not _keeps_parts.get() and self._saves_sparse_carry(step):
            with setting(_keeps_parts, True):
                step = self._divide(active + others, length)
        versions = [x for history in self._undone for x in history.versions]
        # Each saved value comes from the loop's constants, from its arrays, from a carry's last
        # value as it is or with writes undone, or from a new stack.
        self._fixed = [p for p in step.saved if carries + slices <= p < len(needed)]
        self._sliced = [p for p in step.saved if carries <= p < carries + slices]
        self._restored = {
            p: x.value for p, x in step.saved.items() if x.value in {*versions, *self._lasting}
        }
        self._stacked = [
            p for p in step.saved if p not in {*self._fixed, *self._sliced, *self._restored}
        ]
        logs = [node for history in self._undone for node in history.overwritten()]
        self._logged = [node.result.type.shape for node in logs]
        kept = [*(step.saved[p].value for p in self._stacked), *(node.result for node in logs)]
        outputs = [*step.forward.outputs[: len(body.outputs)], *kept]
        forward = step.forward.replace(nodes=[*step.forward.nodes, *logs], outputs=outputs)
        self.forward, self._backward = (
            with_equal_rows(forward, index, length is not None),
            step.backward,
        )

    def _divide(self, needed: Sequence[bool], length: Dim | None) -> partition.Split:
        self._joint = differentiate(self._body, needed, self.varies)
        cut = functools.partial(
            partition.split,
            self._joint,
            self._carries,
            self._slices,
            runs=FEW_STEPS if length is None else length,
            keeps_parts=length is None or _keeps_parts.get(),
        )
        self._undone: Sequence[History] = ()
        self._lasting: Mapping[Value, Place] = {}
        if length is None or binders(self._body.nodes):
            return cut()
        graph = self._joint.graph
        given = graph.inputs[self._carries : len(self._body.inputs)]
        loop = Steps(graph, self._carries, given, length, self._rising)
        step, self._undone, self._lasting = cheapest_recovery(loop, cut, _keeps_parts.get())
        return step

    def _saves_sparse_carry(self, step: partition.Split) -> bool:
        """Whether it keeps all of an array of which an inner loop reads only a few elements."""
        body, carries = self._body, self._carries
        given = self._joint.graph.inputs[carries : len(body.inputs)]
        free = {*given, *self._lasting, *(x for history in self._undone for x in history.versions)}
        types = {x.value.type for x in step.saved.values() if x.value not in free}
        alike = {
            at for at, x in enumerate(body.inputs[:carries]) if x.type in types and is_large(x)
        }
        has_loop = bool(alike) and any(node.op is scan for node in body.walk())
        return has_loop and not alike <= footprint(body).swept

    def needed_of(self, results: Sequence[Array]) -> dict[int, Array]:
        """A pullback keeps alive only the last values that it reads, by their positions."""
        sources: list[History | Place] = [*self._undone, *self._lasting.values()]
        return {x.position: results[x.position] for x in sources}

    def note_rooms(self, outputs: Sequence[Array]) -> None:
        """If the forward loop has run already, its rooms have sizes."""
        finals, stacks = split([*map(type_of, outputs)], self._carries)
        actual = [*finals, *map(slice_type, stacks)]
        taken = rooms_taken((x.type for x in self.forward.outputs), actual)
        self._backward = substitute_sizes(self._backward, taken)

    def pull_back(
        self,
        operands: Sequence[Array],
        stacks: Sequence[Array],
        cotangents: Sequence[Masked | None],
        length: Dim,
        reverse: bool,
        last_values: Mapping[int, Array] = {},
    ) -> list[Masked | None]:
        body, carries, slices, varies = self._body, self._carries, self._slices, self.varies
        given = [c is not None and varying for c, varying in zip(cotangents, varies, strict=True)]
        flowing, by_row = split(given, carries)
        flowing = settle(flowing, lambda flags: influencing_inputs(body, flags + by_row))
        flowing = [a and b for a, b in zip(flowing, varies, strict=False)]
        backward, has_gradient = partition.restricted(self._joint, self._backward, flowing + by_row)
        inputs, parts = backward.inputs, PARTS * sum(flowing + by_row)
        places = [*self._stacked, *self._sliced, *self._restored]
        places += range(len(inputs) - parts, len(inputs))
        backward = backward.replace(inputs=[inputs[place] for place in [*places, *self._fixed]])
        _, by_slice, by_constant = split(has_gradient, carries, slices)

        # The backward loop carries the carries' cotangents and the constants' running gradients.
        flows = packed(compress(cotangents, flowing), compress(operands, flowing))
        sums = packed(
            [None] * sum(by_constant), compress(operands[carries + slices :], by_constant)
        )
        stacks, logs = split(stacks, len(self._stacked))
        saved = [*stacks, *(operands[position] for position in self._sliced)]
        states = [last_values[history.position] for history in self._undone]

        def backward_step(*values: Array) -> list[Array]:
            flow, totals, lasts, log, rows, rest = split(
                values, *map(len, (flows, sums, states, logs, saved))
            )
            rows = [
                from_row(x, own.type.shape) for x, own in zip(rows, backward.inputs, strict=False)
            ]
            overwritten, versions = map(from_row, log, self._logged), dict[Value, Array]()
            for history, last in zip(self._undone, lasts, strict=True):
                own = history.undone(last, overwritten)
                versions.update(zip(history.versions, own, strict=True))
            for x, place in self._lasting.items():
                versions[x] = place.read(last_values[place.position], x.type.shape)
            rows += [versions[x] for x in self._restored.values()]
            gradients = unpacked(replay(backward, [*rows, *flow, *rest]))
            of_carry, of_slice, of_constant = split(
                spread(gradients, has_gradient), carries, slices
            )
            return [
                *packed(compress(of_carry, flowing), flow[::PARTS]),
                *map(add, totals, packed(filter(None, of_constant), totals[::PARTS])),
                *(versions[history.versions[0]] for history in self._undone),
                *packed(filter(None, of_slice), compress(body.inputs[carries:], by_slice)),
            ]

        arrays = [*logs, *saved]
        for rows in compress(cotangents[carries:], by_row):
            value, mask, reached = packed([rows], [None])
            arrays += [value, mask, broadcast_to(reached, (length,))]
        constants = [operands[position] for position in self._fixed]
        loop = [*flows, *sums, *states], arrays, constants, length, not reverse
        pulled = scan_over(backward.name, backward_step, *loop, **self._indexed)
        *carried, _, stacked = split(pulled, len(flows), len(sums), len(states))
        of_initial, of_constants, of_arrays = map(unpacked, (*carried, stacked))
        of_arrays = [x._replace(reached=sum_(x.reached, axes=(0,))) for x in of_arrays]
        return spread(of_initial + of_arrays + of_constants, flowing + by_slice + by_constant)


def _linearize(
    operands: Sequence[Array], needed: Sequence[bool], *, body: Graph, **loop: Any
) -> Linearized:
    length = loop["length"]
    steps = length, loop.get("index"), loop["reverse"]
    own = LoopDerivative(body, needed, loop["carries"], loop["slices"], *steps)
    own.note_rooms(outputs := scan(*operands, body=own.forward, **loop))
    results, stacks = split(outputs, len(body.outputs))
    pullback = functools.partial(
        own.pull_back,
        operands,
        stacks,
        length=length,
        reverse=loop["reverse"],
        last_values=own.needed_of(results),
    )
    return Linearized(results, pullback, own.varies, has_branch=has_branch(body))


def push_loop(
    loop: Callable[..., list[Array]],
    operands: Sequence[Array],
    tangents: Sequence[Masked | None],
    body: Graph,
    carries: int,
    slices: int,
) -> Pushed:
    """One loop with both. The carries, the arrays and the constants are each followed by theirs."""
    given = [tangent is not None for tangent in tangents]
    given[:carries] = varying_carries(body, carries, given)
    varies = given[:carries] + influenced_outputs(body, given)[carries:]
    groups = split(range(len(operands)), carries, slices)
    more = [PARTS * sum(given[p] for p in own) for own in groups]
    values: list[Array] = []
    for own in groups:
        chosen = [p for p in own if given[p]]
        parts = packed((tangents[p] for p in chosen), (operands[p] for p in chosen))
        if own is groups[1]:  # each step needs a slice of every part
            parts = [x if shape_of(x) else broadcast_to(x, shape_of(parts[0])[:1]) for x in parts]
        values += [*(operands[p] for p in own), *parts]

    def step(*inputs: Array) -> list[Array]:
        runs = split(inputs, carries, more[0], slices, more[1], len(groups[2]))
        primals, parts = ([x for run in runs[side::2] for x in run] for side in (0, 1))
        outputs, pushed = push_through(body, primals, spread(unpacked(parts), given), varies)
        return [*outputs[:carries], *pushed[: more[0]], *outputs[carries:], *pushed[more[0] :]]

    counts = {"carries": carries + more[0], "slices": slices + more[1]}
    initial, arrays, constants = split([*map(type_of, values)], *counts.values())
    types = [*initial, *map(slice_type, arrays), *constants]
    outputs = loop(*values, body=stage(body.name, step, [*map(Value, types)])[0], **counts)
    final, of_final, stacks, of_stacks = split(outputs, carries, more[0], len(varies) - carries)
    pushed = [x._replace(reached=None) for x in unpacked(of_final + of_stacks)]
    return final + stacks, spread(pushed, varies)


def _push(
    operands: Sequence[Array],
    tangents: Sequence[Masked | None],
    *,
    body: Graph,
    carries: int,
    slices: int,
    **steps: Any,
) -> Pushed:
    return push_loop(functools.partial(scan, **steps), operands, tangents, body, carries, slices)


def batch_region(
    graph: Graph, flags: Sequence[bool], size: Dim, wanted: Sequence[bool] = ()
) -> tuple[Graph, list[bool]]:
    """As `batch_graph`. If sizes inside it differ between the entries, it loops over them."""
    with suppress(Ragged):
        return batch_graph(graph, flags, size, wanted)

    def run(*inputs: Array) -> list[Array]:
        return _in_turn(graph.name, functools.partial(replay, graph), inputs, flags)

    pairs = zip(graph.inputs, flags, strict=True)
    inputs = [Value(batched_type(x.type, size, flag), name=x.name) for x, flag in pairs]
    return stage(graph.name, run, inputs)[0], [True] * len(graph.outputs)


def batched_body(
    body: Graph, carries: int, flags: Sequence[bool], size: Dim
) -> tuple[Graph, list[bool], list[bool]]:
    """A loop's body for a batch, and which of its inputs and of its outputs have the new axis."""
    flags = list(flags)
    while True:
        graph, has_axis = batch_region(body, flags, size, flags[:carries])
        if has_axis[:carries] == flags[:carries]:
            return graph, flags, has_axis
        flags[:carries] = has_axis[:carries]


def is_better_in_turn(body: Graph, batched: Graph, flags: Sequence[bool]) -> bool:
    """Whether a step that touches a few elements of an array would go over it all for a batch.

    That happens at a branch or an inner loop in which the entries go different ways.
    """
    large = {at for at, x in enumerate(body.inputs) if flags[at] and is_large(x)}
    return bool(large and large & (footprint(batched).swept - footprint(body).swept))


def swapped(x: Array, flag: bool) -> Array:
    return transposed(x, (1, 0, *range(2, len(shape_of(x))))) if flag else x


def _batch(
    flags: Sequence[bool], *operands: Array, body: Graph, carries: int, slices: int, **steps: Any
) -> Mapped:
    """Within the loop, the axis of the steps comes before that of the batch."""

    size = batch_size(operands, flags)
    graph, wanted, has_axis = batched_body(body, carries, flags, size)
    if is_better_in_turn(body, graph, wanted):
        attrs = {"body": body, "carries": carries, "slices": slices, **steps}
        return each_in_turn(scan, operands, flags, attrs)
    initial, arrays, constants = split(all_batched(operands, flags, size, wanted), carries, slices)
    values = [*initial, *map(swapped, arrays, flags[carries:]), *constants]
    final, stacks = split(
        scan(*values, body=graph, carries=carries, slices=slices, **steps), carries
    )
    return [*final, *map(swapped, stacks, has_axis[carries:])], has_axis


def each_in_turn(
    primitive: Primitive, operands: Sequence[Array], flags: Sequence[bool], attrs: Attrs
) -> Mapped:
    """Batching as a loop over the entries."""
    results = _in_turn(primitive.name, lambda own: bind(primitive, own, attrs), operands, flags)
    return results, [True] * len(results)


def _in_turn(
    name: str,
    function: Callable[..., list[Array]],
    operands: Sequence[Array],
    flags: Sequence[bool],
) -> list[Array]:
    def step(*entries: Array) -> list[Array]:
        pairs = zip(spread(entries, flags), operands, strict=True)
        return function([shared if own is None else own for own, shared in pairs])

    arrays, size = list(compress(operands, flags)), batch_size(operands, flags)
    return scan_over(name, step, [], arrays, [], size, reverse=False)


def forward_substitution(i: Expr, x: Array, a: Array) -> list[Array]:
    """A step for samples, with sizes that follow the index."""
    row = reshaped(slice_(a, starts=(i, 0), steps=(1, 1), shape=(1, i)), (i,))
    total = sum_(sin(multiply(sin(row), sliced(x, 0, 0, i))), axes=(0,))
    return [update(x, add(sliced(x, 0, i, 1), reshaped(total, (1,))), starts=(i,), steps=(1,))]


def _samples(rng: Generator) -> Iterator[Sample]:
    def step(carry: Array, other: Array, x: Array, weight: Array) -> list[Array]:
        return [sin(add(multiply(other, weight), x)), carry, multiply(carry, x)]

    for length, width, reverse in [(5, 2, False), (4, 21, True), (0, 3, False)]:
        body, _ = stage("step", step, [Value(Type(np.dtype(float), (width,))) for _ in range(4)])
        operands = [draw(rng, width), draw(rng, width), draw(rng, length, width), draw(rng, width)]
        loop = {"carries": 2, "slices": 1, "length": length, "reverse": reverse}
        yield [operand / 3 for operand in operands], {"body": body, **loop}
    index, operands = bounds.loop_index(6), [draw(rng, 6) / 3, draw(rng, 6, 6) / 3]
    body = stage_like("substitute", functools.partial(forward_substitution, index), operands)
    yield (
        operands,
        {"body": body, "carries": 1, "slices": 0, "length": 6, "reverse": False, "index": index},
    )


scan: Primitive = Primitive(
    "scan",
    binds=("index",),
    infer=_scan_type,
    evaluate=_scan,
    derivative=Custom(_linearize, _push, takes_masks=True),
    batching=Batching(_batch, selective=True, mixed=True),
    samples=_samples,
    variadic=True,
)


def scan_over(
    name: str,
    step: Callable[..., Sequence[Array]],
    initial: Sequence[Array],
    arrays: Sequence[Array],
    constants: Sequence[Array],
    length: Dim,
    reverse: bool,
    **indexed: Expr,
) -> list[Array]:
    """Stage `step` and bind a scan of it. What it captures joins the constants."""
    types = [*map(type_of, initial), *(slice_type(type_of(x)) for x in arrays)]
    body, captured = stage(name, step, [Value(t) for t in [*types, *map(type_of, constants)]])
    loop = {"carries": len(initial), "slices": len(arrays), "length": length, "reverse": reverse}
    return scan(*initial, *arrays, *constants, *captured, body=body, **loop, **indexed)
