"""A compiled program, and `call`, the primitive that runs one. Its backward is another `call`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import compress, zip_longest
from typing import Any, NamedTuple

import numpy as np

from nbtrace.autodiff.batching import batch_size
from nbtrace.autodiff.forward import push_region, with_tangents
from nbtrace.autodiff.joint import differentiate, has_branch, influenced_outputs
from nbtrace.autodiff.masks import (
    PARTS,
    Lazy,
    Masked,
    for_parts,
    is_finite_and_nonzero,
    packed,
    part_types,
    unpacked,
)
from nbtrace.autodiff.partition import Parts, restricted, unmasked, with_parts
from nbtrace.autodiff.reverse import spread
from nbtrace.backends.cpu.executable import Executable
from nbtrace.backends.numpy import Interpreted
from nbtrace.backends.timings import kernel_names
from nbtrace.control.scan import batch_region
from nbtrace.core import forking
from nbtrace.core.collecting import collecting_rarely
from nbtrace.core.errors import printable
from nbtrace.core.nans import has_nan, nan_origins
from nbtrace.core.primitive import (
    CPU,
    CUDA,
    Array,
    Primitive,
    Sample,
    innermost,
    is_staging,
    on_host,
    shape_of,
    type_of,
)
from nbtrace.core.rooms import Room, rooms_taken, with_enough_room
from nbtrace.core.rules import Batching, Custom, Linearized, Mapped, Pushed
from nbtrace.core.staging import stage, stage_like
from nbtrace.ir import Graph, Value, dims
from nbtrace.ir.dims import Variable
from nbtrace.ir.rewriting import free_symbols, substitute_sizes
from nbtrace.ir.scopes import setting
from nbtrace.ops.chain import seed
from nbtrace.ops.effects import host_call
from nbtrace.ops.elementwise import exp, multiply
from nbtrace.ops.sampling import Generator, draw
from nbtrace.ops.shapes import barrier
from nbtrace.passes.donation import Write
from nbtrace.passes.speculation import NeedsGuards
from nbtrace.runtime import layouts, threads
from nbtrace.runtime.compiler import Options, derive, optimise
from nbtrace.runtime.device_arrays import OnDevice
from nbtrace.runtime.notice import noticed
from nbtrace.runtime.transfers import moved
from nbtrace.runtime.watching import (
    interpreted,
    is_logging,
    tell_of_call,
    tell_of_timings,
    watchers,
)
from nbtrace.runtime.writes import writing

Sizes = Mapping[Variable, int]
Runner = Callable[..., Sequence[Array]]
Compiled = Executable | OnDevice | Interpreted


MOST_SIZES = 256

# Each way in which large arguments lie takes a program. After so many, further ones are copied.
MOST_LAYOUTS = 8


@dataclasses.dataclass
class Stats:
    """What a traced function has done so far."""

    calls: int = 0
    traces: int = 0
    compiles: int = 0  # programs sent to LLVM or to numba-cuda
    cache_hits: int = 0  # programs loaded from disk
    fallbacks: int = 0


class Program:
    """A traced graph, which is compiled when it is first run and differentiated when first asked.

    The graph stays as it was traced: a simplification that keeps values need not keep derivatives.
    """

    def __init__(
        self, graph: Graph, options: Options, stats: Stats, role: str = "main", name: str = ""
    ) -> None:
        self._name = name or graph.name
        self.title = self._name if role == "main" else f"{self._name}.{role}"
        self.graph, self.options, self._stats, self._role = graph, options, stats, role
        self._lock = forking.Lock()
        self._compiled: dict[tuple[bool, bool], Compiled] = {}
        self._is_guarded = False
        self._derivatives: dict[tuple[bool, ...], _Derivative] = {}
        self.pushed = functools.cache(self._pushed)
        self.batched = functools.lru_cache(MOST_SIZES)(self._batched)
        self.pulled = functools.cache(self._pulled)
        self._runner = functools.lru_cache(MOST_SIZES)(self._new_runner)
        self.writing = functools.cache(self._writing)
        self._writes: Sequence[Write] = ()
        self._on_spans: dict[Any, tuple[Program, list[layouts.Span]]] = {}
        self._reads_any_layout = options.backend not in (CUDA, "numpy") and options.opt_level > 0

    def related(self, graph: Graph, role: str) -> "Program":
        """The budget is for the first derivative: the others' saved values are not the user's."""
        options = dataclasses.replace(self.options, memory_budget=None)
        return Program(graph, options, self._stats, role, self._name)

    def _writing(self, writes: tuple[Write, ...]) -> "Program":
        """The program whose runners store those outputs themselves. It is not for `call`."""
        program = self.related(self.graph, self._role) if writes else self
        program._writes = writes
        return program

    @forking.cached_property
    def calls_python(self) -> bool:
        """Whether to run it again would repeat a draw, a print or a call of foreign code."""
        return any(node.op is host_call for node in self.graph.walk())

    @forking.cached_property
    def rooms(self) -> list[Room]:
        return [symbol for symbol in free_symbols(self.graph) if type(symbol) is Room]

    def runner(self, sizes: Sizes) -> Runner:
        """A function from arrays of the inputs' types, in any layout, to fresh results.

        A program for CUDA takes arrays on either device, and its results are on the GPU.
        """
        return self._runner(False, *sizes.items())

    def run_watched(self, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        is_timed = any(watcher.wants_timings for watcher in watchers())
        origins = nan_origins.get()
        if origins and self.calls_python:
            results = interpreted(self.graph, operands, sizes, origins)
            device = CUDA if self.options.backend == CUDA else CPU
            outputs: Sequence[Array] = [moved(np.array(x, order="C"), device) for x in results]
            origins.share(results, outputs)
        else:
            with setting(nan_origins, None):
                outputs = self._runner(is_timed, *sizes.items())(*operands)
            if origins and any(map(has_nan, outputs)):
                origins.share(interpreted(self.graph, operands, sizes, origins), outputs)
        tell_of_call(printable(self.title), self.graph, operands, outputs)
        return outputs

    def _new_runner(self, is_timed: bool, *sizes: tuple[Variable, int]) -> Runner:
        if rooms := [room for room in self.rooms if room not in dict(sizes)]:

            def attempt(arrays: Sequence[Array]) -> Sequence[Array]:
                return self._runner(is_timed, *sizes, *[(x, x.size) for x in rooms])(*arrays)

            return lambda *xs: with_enough_room(functools.partial(attempt, xs), self.calls_python)
        written = {write.input for write in self._writes}
        large = [
            position
            for position, x in enumerate(self.graph.inputs if self._reads_any_layout else ())
            if position not in written
            and dims.evaluate(x.type.nbytes, dict(sizes)) >= layouts.LEAST_BYTES
        ]
        if not large:
            return self._dense_runner(is_timed, dict(sizes))
        runners: dict[Any, Runner] = {}

        def run(*arrays: Any) -> Sequence[Array]:
            if (key := tuple([arrays[position].strides for position in large])) not in runners:
                spans = {at: span for at in large if (span := layouts.span_of(arrays[at]))}
                runners[key] = self._strided_runner(is_timed, dict(sizes), spans)
            return (runners.pop if len(runners) > MOST_SIZES else runners.__getitem__)(key)(*arrays)

        return run

    def _strided_runner(
        self, is_timed: bool, sizes: Sizes, spans: Mapping[int, layouts.Span]
    ) -> Runner:
        key = tuple((position, layouts.layout_of(span)) for position, span in spans.items())
        with self._lock:
            if key and key not in self._on_spans and len(self._on_spans) < MOST_LAYOUTS:
                graph, symbols = layouts.on_spans(self.graph, key)
                self._on_spans[key] = self.related(graph, self._role), symbols
                self._on_spans[key][0]._writes = self._writes
        if key not in self._on_spans:
            return self._dense_runner(is_timed, sizes)
        program, symbols = self._on_spans[key]
        for own in map(layouts.sizes_of, symbols, spans.values()):
            sizes = {**sizes, **own}
        run = program._dense_runner(is_timed, sizes)
        return lambda *arrays: run(
            *[layouts.flattened(x, spans[at]) if at in spans else x for at, x in enumerate(arrays)]
        )

    def _dense_runner(self, is_timed: bool, sizes: Sizes) -> Runner:
        """Once a call has needed the chain rule's guards, all later ones have them."""

        def with_sizes(compiled: Compiled) -> Runner:
            own, in_place = compiled.with_sizes(sizes), getattr(compiled, "in_place", ())
            return writing(own, self._writes, in_place) if self._writes else own

        compiled = self.compiled(is_timed, self._is_guarded)
        current = with_sizes(compiled)
        if not (isinstance(compiled, Executable) and compiled.may_raise(NeedsGuards)):
            return current

        def run(*arrays: Array) -> Sequence[Array]:
            nonlocal current
            try:
                return current(*arrays)
            except NeedsGuards:
                pass
            guarded = with_sizes(self.compiled(is_timed))
            results = guarded(*arrays)  # an error of the user's is no reason to keep the guards
            self._is_guarded, current = True, guarded
            return results

        return run

    def compiled(self, is_timed: bool = False, is_guarded: bool = True) -> Compiled:
        with self._lock:
            if (key := (is_timed, is_guarded)) not in self._compiled:
                with noticed("compiling", self.title), forking.compiling, collecting_rarely():
                    self._compiled[key] = self._compile(*key)
            return self._compiled[key]

    def _compile(self, is_timed: bool, is_guarded: bool) -> Compiled:
        arrays, loops, used, in_place = optimise(
            self.graph, self.options, self._role, is_guarded=is_guarded, writes=self._writes
        )
        count, results = len(self.graph.inputs), [value.type for value in self.graph.outputs]
        if loops is None:
            return Interpreted(arrays, used, results)
        record = functools.partial(tell_of_timings, self.title, kernel_names(loops, self._role))
        options: Any = {"record": record if is_timed else None}
        executable = (
            OnDevice(loops, used, results, self.options.cuda_graph, **options)
            if self.options.backend == CUDA
            else Executable(
                loops,
                count,
                used,
                results,
                threads.borrow,
                threads.give_back,
                threads.trim,
                in_place=in_place,
                **options,
            )
        )
        self._stats.cache_hits += executable.is_from_disk
        self._stats.compiles += not executable.is_from_disk
        return executable

    def _pushed(self, given: tuple[bool, ...]) -> tuple["Program", list[bool]]:
        """The program that also takes the given tangents, and which results it gives one for."""
        varies, inputs = influenced_outputs(self.graph, given), self.graph.inputs
        like = [*inputs, *(Value(t) for x in compress(inputs, given) for t in part_types(x.type))]

        def run(*values: Array) -> list[Array]:
            tangents = [*values[len(inputs) :]]
            tangents[::PARTS] = [seed(x, is_finite=False) for x in tangents[::PARTS]]
            return with_tangents(self.graph, given, varies)(*values[: len(inputs)], *tangents)

        return self.related(stage_like(self.graph.name, run, like), self._role), varies

    def _pulled(
        self, needed: tuple[bool, ...], present: tuple[bool, ...]
    ) -> tuple["Program", list[bool]]:
        """From the inputs and the present cotangents to the gradients, and who has one."""
        joint = differentiate(self.graph, needed, present)
        gradients = joint.graph.outputs[len(self.graph.outputs) :]
        graph = unmasked(joint, joint.graph.replace(outputs=gradients))
        return self.related(graph, "backward"), joint.has_gradient

    def _batched(self, flags: tuple[bool, ...], size: int) -> tuple["Program", list[bool]]:
        graph, has_axis = batch_region(self.graph, flags, size)
        return self.related(graph, self._role), has_axis

    def derivative(self, needed: tuple[bool, ...]) -> "_Derivative":
        with self._lock:
            if needed not in self._derivatives:
                with noticed("differentiating", self.title):
                    self._derivatives[needed] = _Derivative(self, needed)
            return self._derivatives[needed]


class Backward(NamedTuple):
    """Programs that take the saved values and then the cotangents.

    Attributes:
        gradients: If the function has a branch, it also gives whether each input was reached.
        masks: It gives the gradients' masks, and is compiled only if one is ever needed.
    """

    gradients: Program
    masks: Program
    has_gradient: list[bool]


class _Derivative:
    """One forward program, and a backward for each set of cotangents when it is first needed."""

    def __init__(self, program: Program, needed: tuple[bool, ...]) -> None:
        self._graph, self._needed = program.graph, needed
        self.joint, self.split = derive(program.graph, needed, program.options)
        self.forward = program.related(self.split.forward, "forward")
        self.has_branch = has_branch(program.graph)
        self.whole_backward = functools.cache(self._whole_backward)
        self.backward = functools.cache(self._backward)

    def _whole_backward(self, present: tuple[bool, ...]) -> tuple[Program, list[bool]]:
        """From the saved values and the packed cotangents to the packed gradients."""
        graph, has_gradient = restricted(self.joint, self.split.backward, present)
        outputs = graph.outputs
        if list(present) != self.joint.has_cotangent:
            # A loop is kept whole if any of its cotangents is present, so ask what really flows.
            flows = differentiate(self._graph, self._needed, present).has_gradient
            outputs = tuple(compress(outputs, for_parts(compress(flows, has_gradient))))
            has_gradient = [a and b for a, b in zip(flows, has_gradient, strict=True)]
        cotangents = graph.inputs[len(graph.inputs) - PARTS * sum(present) :]
        inputs = [*(graph.inputs[position] for position in self.split.saved), *cotangents]
        graph = graph.replace(inputs=inputs, outputs=outputs)
        return self.forward.related(graph, "backward"), has_gradient

    def _backward(self, present: tuple[bool, ...], parts: Parts, is_seeded: bool) -> Backward:
        whole, has_gradient = self.whole_backward(present)

        def program(outputs: Sequence[Value]) -> Program:
            graph = with_parts(whole.graph.replace(outputs=outputs), parts, is_seeded)
            return whole.related(graph, "backward")

        values, masks, reached = (whole.graph.outputs[part::PARTS] for part in range(PARTS))
        return Backward(program(values + reached * self.has_branch), program(masks), has_gradient)


def _linearize(
    operands: Sequence[Array],
    needed: Sequence[bool],
    *,
    program: Program,
    sizes: Sizes,
    borrowed: Collection[int] = (),
) -> Linearized:
    """Saved values are operands and results of the forward, so they have derivatives of their own.

    The pullback holds them and nothing else. `borrowed` operands are the caller's own arrays,
    which may change, so those that are saved are copied.
    """
    derivative = program.derivative(tuple(needed))
    outputs = call(*operands, program=derivative.forward, sizes=sizes, borrowed=borrowed)
    declared = (x.type for x in derivative.forward.graph.outputs)
    if derivative.forward.rooms:
        sizes = {**sizes, **rooms_taken(declared, map(type_of, outputs))}
    values = [*operands, *outputs]
    saved = [values[p].copy() if p in borrowed else values[p] for p in derivative.split.saved]
    return Linearized(
        outputs[: len(program.graph.outputs)],
        functools.partial(_pull_back, derivative, sizes, saved),
        derivative.joint.has_cotangent,
        has_branch=derivative.has_branch,
    )


def is_ordinary(cotangent: Masked) -> bool:
    """Whether it is known to hold no zero, infinity or NaN. Then the backward needs few guards."""
    known = innermost(cotangent.value)
    if type(known) is np.ndarray:
        return is_finite_and_nonzero(known)
    return not (cotangent.mask or cotangent.hides_nan or shape_of(known))


def _pull_back(
    derivative: _Derivative, sizes: Sizes, saved: list[Array], cotangents: Sequence[Masked | None]
) -> list[Masked | None]:
    present = tuple(cotangent is not None for cotangent in cotangents)
    given = [cotangent for cotangent in cotangents if cotangent]
    if is_staging():  # the backward joins the graph that its cotangents come from
        program, has_gradient = derivative.whole_backward(present)
        operands = [*map(barrier, saved), *packed(given, given)]
        return spread(unpacked(call(*operands, program=program, sizes=sizes)), has_gradient)
    is_seeded, operands, parts = not all(map(is_ordinary, given)), list(saved), []
    for x in given:
        mask = x.mask() if x.mask and is_seeded else None
        operands += [part for part in (x.value, mask, x.reached) if part is not None]
        parts.append((mask is not None, x.reached is not None))
    backward = derivative.backward(present, tuple(parts), is_seeded)
    results = call(*operands, program=backward.gradients, sizes=sizes)
    count = sum(backward.has_gradient)
    masks = Lazy(lambda: call(*operands, program=backward.masks, sizes=sizes))
    has_masks = not backward.masks.calls_python
    gradients = [
        Masked(value, Lazy(operator.itemgetter(at), masks) if has_masks else None, True, reached)
        for at, (value, reached) in enumerate(zip_longest(results[:count], results[count:]))
    ]
    return spread(gradients, backward.has_gradient)


def _push(
    operands: Sequence[Array], tangents: Sequence[Masked | None], *, program: Program, **attrs: Any
) -> Pushed:
    pushing, varies = program.pushed(tuple(tangent is not None for tangent in tangents))
    return push_region(
        lambda values: call(*values, program=pushing, **attrs), operands, tangents, varies
    )


def _batch(flags: Sequence[bool], *operands: Array, program: Program, **attrs: Any) -> Mapped:
    batched, has_axis = program.batched(tuple(flags), batch_size(operands, flags))
    return call(*operands, program=batched, **attrs), has_axis


def _evaluate(*operands: Array, program: Program, sizes: Sizes, **_: object) -> Sequence[Array]:
    """A cotangent may come from the GPU, if an ndarray that was computed here was used there."""
    arrays = operands if program.options.backend == CUDA else [*map(on_host, operands)]
    if watchers() or is_logging():
        return program.run_watched(arrays, sizes)
    return program.runner(sizes)(*arrays)


def _samples(rng: Generator) -> Iterator[Sample]:
    x = draw(rng, 21)
    graph, _ = stage("f", lambda x: [multiply(exp(x), x), exp(x)], [Value(type_of(x))])
    yield [x], {"program": Program(graph, Options(), Stats()), "sizes": {}}


call: Primitive = Primitive(
    "call",
    infer=lambda *operands, program, sizes, **_: [
        output.type for output in substitute_sizes(program.graph, sizes).outputs
    ],
    evaluate=_evaluate,
    derivative=Custom(_linearize, _push, takes_masks=True),
    batching=Batching(_batch, selective=True, mixed=True),
    samples=_samples,
    variadic=True,
    portable=True,
    inlined=lambda *, program, sizes, **_: substitute_sizes(program.graph, sizes),
)
