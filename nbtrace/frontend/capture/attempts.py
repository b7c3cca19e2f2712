"""Run a Python function on tracers, again and again until its choices are right."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nbtrace.control.selections import with_selections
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
from nbtrace.core.limits import Tally
from nbtrace.core.packages import is_users
from nbtrace.core.primitive import CPU, CUDA, Array, current_interpreter, device_of, type_of
from nbtrace.core.staging import Stage, stage
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.sharing import refuse_overlaps
from nbtrace.frontend.capture.arguments import Arguments
from nbtrace.frontend.capture.inputs import TraceInputs
from nbtrace.frontend.capture.late_values import LateValues
from nbtrace.frontend.capture.objects import TraceObjects
from nbtrace.frontend.capture.outputs import packed, stores_of
from nbtrace.frontend.capture.parameters import mirrored
from nbtrace.frontend.capture.record import LEAST_SYMBOLIC_SIZE, Capture
from nbtrace.frontend.flow import copies
from nbtrace.frontend.guards.choices import Choices, NoExample, Retrace
from nbtrace.frontend.guards.journal import running
from nbtrace.frontend.guards.recorder import Guards, Recorder
from nbtrace.frontend.guards.stores import Recalled
from nbtrace.frontend.tracers.context import Effects, Trace, name_of, tracing
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.dispatch import one_device
from nbtrace.frontend.tracers.values import supported_dtype
from nbtrace.ir import Value, dims, guards
from nbtrace.ir.dims import Dim, Shape, Variable
from nbtrace.ir.graph import Location
from nbtrace.ir.scopes import setting
from nbtrace.ir.types import Type
from nbtrace.runtime.compiler import Options

# Of the branches that have gone this call's way, so many are tried as compiled branches again.
MOST_TRIALS = 12

Axis = tuple[int, int]  # an input's number, and one of its axes


class Refused(Exception):
    """The function cannot be compiled, for as long as these guards hold."""

    def __init__(self, error: TraceError, guards: Guards) -> None:
        self.error, self.guards = error, guards


class OnlyPlainly(Exception):
    """This call cannot be traced. As plain Python it may give an example, or its own error."""

    def __init__(self, error: Exception) -> None:
        self.error = error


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
            return _with_fewest_decisions(attempt, attempt.run(shapes, sizes), shapes, sizes)
        except Retrace:
            pass
        except guards.Restart as restart:
            replacements = restart.replacements
        except NoExample as stop:
            cause = f"what {stop.label} gives is not known before it has been called."
            raise OnlyPlainly(unsupported(cause, "Call it outside, and pass its result.")) from None
        except (BeyondLimit, RecursionError) as error:
            if not _takes_more_values(choices):
                refusal = error if isinstance(error, BeyondLimit) else _too_deep(fn)
                raise Refused(refusal, attempt.recorder.guards()) from None
        except Exception as error:
            # Either the function needs real numbers, or it has a fault that it will show again.
            first_guards, effects = first_guards or attempt.recorder.guards(), attempt.effects
            choices.loops.clear()
            if choices.large_loops and choices.stages_large_loops:
                choices.stages_large_loops = False
                continue
            if choices.tests_gradients and not choices.assumes_gradients:
                choices.assumes_gradients = True
            elif choices.has_other_sizes and not choices.joins_sizes:
                choices.joins_sizes = True
            elif choices.has_absent and not choices.joins_absent:
                first_error, choices.joins_absent = first_error or error, True
            elif sizes:
                replacements = sizes
            elif choices.numbers_may_vary and (
                attempt.has_varying_numbers or effects.checks_results
            ):
                choices.numbers_may_vary = False
            elif choices.frozen and isinstance(error, ValueError):
                # An array that the function writes to cannot be a constant.
                choices.unfreezable |= choices.frozen
                choices.frozen.clear()
            elif attempt.has_grown_lists and not choices.expands_lists:
                first_error, choices.expands_lists = first_error or error, True
            elif not choices.is_literal:
                first_error, choices.is_literal = first_error or error, True
            elif effects.library_is_needed and _takes_more_values(choices):
                first_error = None
            elif (label := _failed_library(effects, error)) and label not in choices.at_run_time:
                choices.at_run_time.add(label)
                if isinstance(effects.library_error, TraceError):
                    choices.refusals[label] = str(effects.library_error)
                first_error, choices.is_literal, choices.numbers_may_vary = None, False, True
            elif _takes_more_values(choices):
                first_error = None
            elif effects.has_converted_libraries and choices.converts_libraries:
                choices.is_literal = choices.converts_libraries = False
            elif isinstance(first_error := first_error or error, TraceError):
                raise Refused(first_error, first_guards) from None
            elif effects.calls or attempt.late.has_guessed or any(map(deferred, first_error.args)):
                raise OnlyPlainly(first_error) from None
            else:
                raise first_error from first_error.__cause__
        shapes = [tuple(dims.substitute(size, replacements) for size in shape) for shape in shapes]
        sizes = {variable: size for variable, size in sizes.items() if variable not in replacements}


def _failed_library(effects: Effects, error: BaseException | None) -> str | None:
    """The library's call that has led to this error. An error that was handled does not count."""
    while error and error is not effects.library_error:
        error = error.__context__
    is_cause = error or isinstance(effects.library_error, TraceError)
    return effects.failed_library if is_cause else None


def _too_deep(fn: Any) -> TraceError:
    cause = "calls nest too deeply here, since tracing adds frames of its own to each."
    with attributed_to(_definition(fn)):
        return unsupported(cause, "Use a loop, or raise sys.setrecursionlimit.")


def _takes_more_values(choices: Choices) -> bool:
    """Go to the last resort, if there is one left. The choices before it start afresh."""
    if not choices.needs_values or (choices.takes_values and not choices.staged_branches):
        return False
    choices.takes_values = choices.numbers_may_vary = choices.converts_libraries = True
    choices.is_literal = choices.expands_lists = choices.joins_sizes = choices.joins_absent = False
    choices.staged_branches.clear()
    choices.loops.clear()
    return True


def _with_fewest_decisions(
    attempt: "_Attempt", captured: Capture, shapes: Sequence[Shape], sizes: Mapping[Variable, int]
) -> Capture:
    """A branch that goes one way makes a variant for each. So compile all those that can be."""
    choices = attempt.choices
    for label in [*choices.decided_branches][:MOST_TRIALS]:
        trial = copy.deepcopy(replace(choices, examples={}, loops={}))
        trial.examples, trial.loops = choices.examples, dict(choices.loops)
        trial.staged_branches.add(label)
        with suppress(Exception, guards.Restart, NoExample):
            while not (found := attempt.again(trial).run_once(shapes, sizes)):
                pass
            captured, choices.staged_branches = found, trial.staged_branches
    return captured


class _Attempt:
    def __init__(self, fn: Any, arguments: Arguments, choices: Choices, options: Options) -> None:
        self._fn, self._arguments, self.choices, self._options = fn, arguments, choices, options
        self.recorder, self.effects = Recorder(arguments.tree, arguments.leaves), Effects()
        self.late = LateValues()
        self.has_varying_numbers = self.has_grown_lists = False
        choices.decided_branches = {}

    def again(self, choices: Choices) -> "_Attempt":
        return _Attempt(self._fn, self._arguments, choices, self._options)

    def run_once(self, shapes: Sequence[Shape], sizes: Mapping[Variable, int]) -> Capture | None:
        """None if it asks to be traced again."""
        with suppress(Retrace):
            return self.run(shapes, sizes)
        return None

    def run(self, shapes: Sequence[Shape], sizes: Mapping[Variable, int]) -> Capture:
        pairs = zip(self._arguments.values, shapes, strict=True)
        inputs = [Value(Type(supported_dtype(type_of(x).dtype), shape)) for x, shape in pairs]
        with guards.assuming(sizes, self.late) as assumptions:
            graph, captured = stage(name_of(self._fn), self._traced, inputs)
        # What an enclosing gradient follows on the GPU need not have been met as a tensor.
        device = CUDA if CUDA in map(device_of, captured) else None
        device = one_device(self._device, device)
        return self._capture(
            graph=with_selections(graph),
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

    def _traced(self, *values: Value) -> list[Array]:
        stage = current_interpreter()
        assert isinstance(stage, Stage)
        stage.tally = Tally()
        trace = Trace(self.recorder, self.choices, self._options, stage, self.effects, self.late)
        self.late.trace = trace
        trace.inputs = inputs = TraceInputs(trace)
        trace.objects = objects = TraceObjects(trace, inputs)
        if run := running.get():
            run.journal.rewind()
        try:
            with tracing(trace), surfacing_refusals(), setting(pytree.field_reader, objects.fields):
                args, *kwargs = mirrored(trace, inputs, self._fn, self._arguments, values)
                fn = inputs.wrap(self.recorder.constant(name_of(self._fn), self._fn))
                keywords = kwargs[0] if kwargs else {}
                result = copies.checked(lambda: hooks.callee(fn)(*args, **keywords))
                with attributed_to(_definition(self._fn)):
                    return self._finish(trace, inputs, objects, result)
        finally:
            self.has_varying_numbers = inputs.has_varying_numbers
            self.has_grown_lists = trace.has_grown_lists
            self.effects = replace(
                self.effects,
                at_end=[],
                arrays=[],
                ledger=None,
                actual={},
                taints={},
                objects={},
            )
            for mirror in objects.dicts():
                mirror.close()
            for part in (trace, inputs, objects):
                vars(part).clear()  # they are full of cycles, and hold this call's arrays

    def _finish(
        self, trace: Trace, inputs: TraceInputs, objects: TraceObjects, result: Any
    ) -> list[Array]:
        effects = trace.effects
        refuse_overlaps(trace)
        for finish in effects.at_end:
            finish()
        stores = stores_of(trace, inputs, objects)
        outputs, results, writes, homes = packed(trace, inputs, result, [x for _, x in stores])
        self._device, self._asks_for_cuda = trace.device, trace.asks_for_cuda
        parts = [*results.slots, *(store.key for store, _ in stores)]
        used = [*inputs.sources, *effects.recalled, *effects.locks, *(s.owner for s, _ in stores)]
        self._capture = functools.partial(
            Capture,
            inputs=inputs.sources,
            results=results,
            writes=writes,
            homes=homes,
            stores=[store for store, _ in stores],
            guards=self.recorder.guards([*used, *(x.source for x in parts if type(x) is Recalled)]),
            locks=[*effects.locks],
            calls_python=bool(effects.calls or effects.recalled),
            needs_run=effects.uses_results or effects.checks_results or bool(effects.recalled),
            checks_results=effects.checks_results,
            has_handlers=effects.has_handlers,
            calls_unknown=effects.may_write,
            unrolled=effects.unrolled,
            token=trace.token,
        )
        return outputs


def _definition(fn: Any) -> Location | None:
    """Unless that is not in the user's code."""
    fn = inspect.unwrap(fn)
    fn = fn if hasattr(fn, "__code__") else type(fn).__call__
    code = getattr(fn, "__code__", None)
    if code and is_users(getattr(fn, "__globals__", {}).get("__name__")):
        return Location(code.co_filename, code.co_firstlineno)
    return None
