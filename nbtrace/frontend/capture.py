"""Run a Python function on tracers, to get its graph and all that the graph assumes."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import (
    BeyondLimit,
    DeviceError,
    TraceError,
    attributed_to,
    located,
    surfacing_refusals,
    unsupported,
)
from nbtrace.core.forking import cached_property
from nbtrace.core.limits import Tally
from nbtrace.core.packages import is_users
from nbtrace.core.primitive import CPU, CUDA, Array, device_of, type_of
from nbtrace.core.staging import stage
from nbtrace.frontend.arguments import Arguments, parameter_names
from nbtrace.frontend.arrays import ArrayTracer
from nbtrace.frontend.context import name_of, tracing
from nbtrace.frontend.conversion import Packing, form_of, supported_dtype
from nbtrace.frontend.dispatch import one_device
from nbtrace.frontend.entries import looks_long
from nbtrace.frontend.numbers import Number
from nbtrace.frontend.outside.mirrors import BY_VALUE, Again, Choices, Known
from nbtrace.frontend.outside.reads import ARGUMENTS, LEAVES, Reads, Recalled, Replay, Slots
from nbtrace.frontend.outside.state import Outside
from nbtrace.frontend.outside.stores import Store
from nbtrace.frontend.outside.watch import Watch
from nbtrace.frontend.python import copies
from nbtrace.frontend.tracer import Form, Tracer
from nbtrace.ir import Graph, Value, dims, guards
from nbtrace.ir.dims import Dim, Shape, Variable
from nbtrace.ir.graph import Location
from nbtrace.ir.types import Type
from nbtrace.runtime.compiler import Options

# Sizes 0 and 1 change what NumPy does (broadcasting, empty reductions), so they are never symbolic.
LEAST_SYMBOLIC_SIZE = 2

Axis = tuple[int, int]  # an input's number, and one of its axes


@dataclass
class Capture:
    """The graph's inputs are the arguments' values, then the `inputs` slots', then the `captured`.

    Attributes:
        captured: Values of an enclosing `grad` that code without source has used.
        results: Builds the result, and then each store's value, from the graph's outputs.
        generators: The slots of the random generators that the program draws from.
        token: Tells this trace from any other.
        device: That of its tensors, if it has any. Tensors among the results are there too.
        options: With the back end that runs it in place of "auto".
    """

    graph: Graph
    inputs: Sequence[int]
    captured: list[Array]
    results: Packing
    stores: Sequence[Store]
    shapes: Sequence[Shape]
    size_guards: Collection[guards.Condition]
    replay: Replay
    watches: Sequence[Watch]
    generators: Collection[int]
    token: object
    device: str | None
    options: Options

    def sizes_for(self, shapes: Sequence[Shape]) -> Mapping[Variable, int] | None:
        """The symbols' values, if the graph serves inputs of these shapes."""
        pairs: Any = [
            p for both in zip(self.shapes, shapes, strict=True) for p in zip(*both, strict=True)
        ]
        sizes = {dims.variable(dim): size for dim, size in pairs if dims.is_symbol(dim)}
        fits = (
            all(size >= LEAST_SYMBOLIC_SIZE for size in sizes.values())
            and all(dims.evaluate(dim, sizes) == size for dim, size in pairs)
            and all(guard.test(sizes) for guard in self.size_guards)
        )
        return sizes if fits else None

    def slots_for(self, arguments: Arguments) -> Slots | None:
        """What a call reads from outside, if that is as the graph assumes."""
        for watch in self.watches:
            if watch.change():
                return None
        return self.replay.run(arguments.tree, arguments.leaves)

    def sources(self, arguments: Arguments, slots: Slots) -> list[Any]:
        """The objects behind the graph's inputs, but for the `captured`."""
        given = [arguments.leaves[position] for position in arguments.positions]
        sources = given + [slots[slot] for slot in self.inputs]
        copies = {id(slots[owner]): slots[copy] for copy, owner in self.copied.items()}
        return [copies.get(id(x), x) for x in sources] if copies else sources

    @cached_property
    def copied(self) -> dict[int, int]:
        """For the slot of each copy that the program reads, that of the array that it writes to."""
        return {s.key.slot: s.owner for s in self.stores if type(s.key) is Recalled}

    def changes(self, arguments: Arguments) -> list[str]:
        watched = filter(None, (watch.change() for watch in self.watches))
        return [*self.replay.changes(arguments.tree, arguments.leaves), *watched]


class Refused(Exception):
    """The function cannot be compiled, for as long as the guards of `replay` hold."""

    def __init__(self, error: TraceError, replay: Replay) -> None:
        self.error, self.replay = error, replay


def capture(
    fn: Callable[..., Any],
    arguments: Arguments,
    symbolic: Collection[Axis],
    choices: Choices,
    options: Options,
) -> Capture:
    """Trace, and trace again with more made static for as long as the function asks for that."""
    # Axes of equal size are taken to be the same axis, which spares most of the restarts.
    by_size: dict[int, dims.Expr] = {}

    def dim(axis: Axis, size: Any) -> Dim:
        if axis not in symbolic or size < LEAST_SYMBOLIC_SIZE:
            return size
        return by_size.setdefault(size, dims.symbol("n", LEAST_SYMBOLIC_SIZE, size))

    shapes = [
        tuple(dim((number, axis), size) for axis, size in enumerate(shape))
        for number, shape in enumerate(arguments.shapes)
    ]
    sizes = {dims.variable(symbol): size for size, symbol in by_size.items()}
    first_guards = first_error = None
    while True:
        attempt = _Attempt(fn, arguments, choices, options)
        replacements: Mapping[Variable, Dim] = {}
        try:
            return attempt.run(shapes, sizes)
        except Again:
            pass
        except guards.Restart as restart:
            replacements = restart.replacements
        except BeyondLimit as error:
            raise Refused(error, attempt.reads.replay(())) from None
        except RecursionError:
            cause = "calls nest too deeply here, since tracing adds frames of its own to each."
            with attributed_to(_definition(fn)):
                refusal = unsupported(cause, "Use a loop, or raise sys.setrecursionlimit.")
            raise Refused(refusal, attempt.reads.replay(())) from None
        except Exception as error:
            # Either the function needs real numbers, or it has a fault that it will show again.
            first_guards = first_guards or attempt.reads.replay(())
            choices.loops.clear()
            if choices.tests_gradients and not choices.assumes_gradients:
                choices.assumes_gradients = True
            elif sizes:
                replacements = sizes
            elif attempt.has_varying_numbers:
                choices.numbers_may_vary = False
            elif choices.frozen and isinstance(error, ValueError) and "read-only" in str(error):
                # An array that the function writes to cannot be a constant.
                choices.unfreezable |= choices.frozen
                choices.frozen.clear()
            elif not choices.is_literal:
                first_error, choices.is_literal = error, True
            elif isinstance(first_error := first_error or error, TraceError):
                raise Refused(first_error, first_guards) from None
            else:
                raise first_error from first_error.__cause__
        shapes = [tuple(dims.substitute(size, replacements) for size in shape) for shape in shapes]
        sizes = {variable: size for variable, size in sizes.items() if variable not in replacements}


class _Attempt:
    def __init__(self, fn: Any, arguments: Arguments, choices: Choices, options: Options) -> None:
        self._fn, self._arguments, self._choices, self._options = fn, arguments, choices, options
        self.reads = Reads(arguments.tree, arguments.leaves)
        self.has_varying_numbers = False

    def run(self, shapes: Sequence[Shape], sizes: Mapping[Variable, int]) -> Capture:
        pairs = zip(self._arguments.values, shapes, strict=True)
        inputs = [Value(Type(supported_dtype(type_of(x).dtype), shape)) for x, shape in pairs]
        with guards.assuming(sizes) as assumptions:
            graph, captured = stage(name_of(self._fn), self._traced, inputs)
        # What an enclosing gradient follows on the GPU need not have been met as a tensor.
        device = CUDA if CUDA in map(device_of, captured) else None
        device = one_device(self._device, device)
        return self._capture(
            graph=graph,
            captured=captured,
            shapes=shapes,
            size_guards=assumptions.guards,
            device=device,
            options=self._resolved(device),
        )

    def _resolved(self, device: str | None) -> Options:
        backend, needs_gpu = self._options.backend, device == CUDA or self._asks_for_cuda
        if backend == "auto":
            backend = CUDA if needs_gpu else CPU
        elif backend != CUDA and needs_gpu:
            cause = f"backend={backend!r} cannot use arrays or functions that are on the GPU."
            raise DeviceError(located(f'{cause}\nMove them with `.to("cpu")`, or use "auto".'))
        return replace(self._options, backend=backend)

    def _traced(self, *inputs: Value) -> list[Array]:
        outside = Outside(self.reads, self._choices, self._options)
        outside.stage.tally = Tally()
        try:
            with tracing(outside), surfacing_refusals():
                args, *kwargs = self._mirrored_arguments(outside, inputs)
                fn = outside.admit(self.reads.constant(name_of(self._fn), self._fn))
                with copies.checked():
                    result = outside.callee(fn)(*args, **(kwargs[0] if kwargs else {}))
                with attributed_to(_definition(self._fn)):
                    return self._finish(outside, result)
        finally:
            outside.undo()
            self.has_varying_numbers = outside.has_varying_numbers
            vars(outside).clear()  # it is full of cycles, and holds this call's arrays

    def _mirrored_arguments(self, outside: Outside, inputs: Sequence[Value]) -> Any:
        """The structure needs no guards: it has selected the variant already."""
        by_position = dict(zip(self._arguments.positions, inputs, strict=True))
        leaves = ((i, by_position.get(i)) for i in range(len(self._arguments.leaves)))
        visit = functools.partial(_mirrored, outside, leaves)
        args, *kwargs = self._arguments.tree
        names = [parameter_names(self._fn, len(args)), *map(list, kwargs)]
        parts = (
            self.reads.add("the arguments", operator.itemgetter(i), ARGUMENTS)
            for i in range(len(names))
        )
        return [outside.mirror(slot, visit, own) for slot, own in zip(parts, names, strict=True)]

    def _finish(self, outside: Outside, result: Any) -> list[Array]:
        stores = outside.stores()
        outputs, results = outside.pack(result, [value for _, value in stores])
        self._device, self._asks_for_cuda = outside.device, outside.asks_for_cuda
        recalled = [slot.slot for slot in results.slots if type(slot) is Recalled]
        recalled += [store.key.slot for store, _ in stores if type(store.key) is Recalled]
        used = [*outside.input_slots, *outside.generators, *recalled, *(s.owner for s, _ in stores)]
        self._capture = functools.partial(
            Capture,
            inputs=outside.input_slots,
            results=results,
            stores=[store for store, _ in stores],
            replay=self.reads.replay(used),
            watches=[watch for watch in outside.watches if watch.can_change],
            generators=outside.generators,
            token=outside.token,
        )
        return outputs


def _mirrored(outside: Outside, leaves: Iterator[tuple[int, Value | None]], slot: int) -> Any:
    """`leaves` gives each leaf's position, and its input of the graph if it has one."""
    thing, label = outside.reads.values[slot], outside.reads.labels[slot]
    if pytree.split(thing) is not None and not looks_long(thing):
        if not isinstance(thing, tuple) and outside.is_alias(slot):
            for _ in pytree.flatten(thing, looks_long)[0]:
                next(leaves)
            return outside.known[id(thing)].view
        mirror = outside.mirror(slot, functools.partial(_mirrored, outside, leaves))
        outside.known.setdefault(id(thing), Known(thing, slot, mirror))
        return mirror
    position, value = next(leaves)
    slot = outside.reads.add(label, operator.itemgetter(position), LEAVES)  # a shorter way to it
    if value is not None:
        return _input_tracer(outside, slot, value)
    return thing if isinstance(thing, BY_VALUE) else outside.admit(slot, looks_long(thing))


def _input_tracer(outside: Outside, slot: int, value: Value) -> Any:
    leaf, value.name = outside.reads.values[slot], outside.reads.labels[slot]
    outside.examples[value] = leaf
    if not isinstance(leaf, Tracer):
        if form_of(leaf) is Form.WEAK:
            return Number(value, slot)
        if form_of(leaf) is Form.SCALAR:
            scalar = ArrayTracer(value, Form.SCALAR)
            scalar.slot = slot if isinstance(leaf, np.integer) else None
            return scalar
    if not outside.is_alias(slot):
        outside.known[id(leaf)] = Known(leaf, slot, outside.holder(slot, value))
    return outside.known[id(leaf)].view


def _definition(fn: Any) -> Location | None:
    """Unless that is not in the user's code."""
    fn = inspect.unwrap(fn)
    fn = fn if hasattr(fn, "__code__") else type(fn).__call__
    code = getattr(fn, "__code__", None)
    if code and is_users(getattr(fn, "__globals__", {}).get("__name__")):
        return Location(code.co_filename, code.co_firstlineno)
    return None
