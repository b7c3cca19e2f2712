"""`trace` and `partial_trace`: run a function's compiled variant in its place."""

import functools
import os
import types
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Concatenate, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

import numpy as np

import nbtrace.frontend.overloads  # noqa: F401
from nbtrace.core import pytree
from nbtrace.core.errors import (
    BeyondLimit,
    FallbackWarning,
    TraceError,
    warn_user,
)
from nbtrace.core.primitive import (
    CUDA,
    EVALUATE,
    current_interpreter,
)
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.capture.arguments import Arguments
from nbtrace.frontend.guards.recorder import Values
from nbtrace.frontend.jit.checking import checked
from nbtrace.frontend.jit.one_call import Found, OneCall
from nbtrace.frontend.jit.repeating import is_being_repeated
from nbtrace.frontend.jit.running import run_variant
from nbtrace.frontend.jit.shortcut import MISS, Shortcut, no_shortcut, shortcut
from nbtrace.frontend.jit.variants import Settings, Variant, Variants
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import current_trace, name_of
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.frontend.tracers.tensor import Tensor
from nbtrace.frontend.tracers.values import tensor
from nbtrace.frontend.transforms.pickling import Recipe, Wrapping
from nbtrace.ir.types import DTYPE_NAMES
from nbtrace.passes.pipeline import Pass
from nbtrace.runtime.call import Stats
from nbtrace.runtime.compiler import Options
from nbtrace.runtime.devices import gpu
from nbtrace.runtime.exchange import is_foreign
from nbtrace.runtime.watching import watchers

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Traced(Wrapping, Generic[P, R]):
    """A function that `trace` compiles. `stats` counts what it has done."""

    __wrapped__: Callable[P, R]

    def __init__(self, fn: Callable[P, R], settings: Settings) -> None:
        if not callable(fn):
            raise TypeError(f"trace needs a function, not {type(fn).__name__}")
        super().__init__(fn, Recipe(Traced, (settings,), {}))
        self.stats, self._settings = Stats(), settings
        self._variants = Variants(fn, settings, self.stats)
        self._shortcut: Shortcut = no_shortcut
        self._warned: set[str] = set()
        self._callbacks: dict[Any, Traced[..., Any]] = {}

    @overload
    def __get__(self, instance: None, owner: type) -> "Traced[P, R]": ...

    @overload
    def __get__(
        self: "Traced[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Traced[Q, R]": ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return super().__get__(instance, owner)

    def __getattr__(self, name: str) -> Any:
        """A traced model has its model's attributes."""
        if name.startswith("__") or "__wrapped__" not in vars(self):
            raise AttributeError(name)
        return (hooks.attribute if current_trace() else getattr)(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            name.startswith("_")
            or name == "stats"
            or isinstance(self.__wrapped__, types.FunctionType)
        ):
            super().__setattr__(name, value)
        else:
            (hooks.set_attribute if current_trace() else setattr)(self.__wrapped__, name, value)

    def __repr__(self) -> str:
        return f"<traced {name_of(self.__wrapped__)}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            result = self._shortcut(args, kwargs)
        except TraceError:
            result = MISS  # the longer way decides whether to fall back
        return self._call(args, kwargs) if result is MISS else result

    def _call(self, args: Any, kwargs: Any) -> Any:
        asks_for_cuda = self._settings.options.backend == CUDA
        if current_interpreter().stage:
            if asks_for_cuda and (trace := current_trace()):
                trace.asks_for_cuda = True
            return convert(self.__wrapped__)(*args, **kwargs)
        self.stats.calls += 1
        if asks_for_cuda and not _is_disabled():
            gpu()  # without one, not even a fallback may run
        plainly = functools.partial(self._run_eagerly, args, kwargs)
        if _is_disabled() or is_being_repeated():
            return plainly()
        call = OneCall(self._variants, self._settings, self._run, plainly, self._note_fallback)
        return call.result(functools.partial(self._look_up, args, kwargs))

    def _look_up(self, args: Any, kwargs: Any) -> Found:
        arguments = self._variants.arguments(args, kwargs)
        if recent := self._variants.recent(arguments):
            self._take_shortcut(arguments, *recent)
        elif self._variants.notices_change(args, kwargs):
            arguments = self._variants.arguments(args, kwargs)
        return arguments, recent

    def _run(self, variant: Variant, arguments: Arguments, values: Values) -> Any:
        if self._settings.check and current_interpreter().scope is None:
            results = checked(self.__wrapped__, variant, arguments, values)
        else:
            results = run_variant(variant, arguments, values)
        if self._settings.trace_gmcallback:
            self._compile_callbacks(variant.capture.operands(arguments, values))
        return results

    def _take_shortcut(self, arguments: Arguments, variant: Variant, values: Values) -> None:
        """A signature that has come twice is likely to come next, too."""
        if self._settings.check or watchers() or current_interpreter() is not EVALUATE:
            return
        if variant.shortcut is None:
            captured = variant.capture

            def recovered(error: Exception, args: Any, kwargs: Any) -> Any:
                plainly = functools.partial(self._run_eagerly, args, kwargs)
                call = OneCall(
                    self._variants, self._settings, self._run, plainly, self._note_fallback
                )
                return call.recovered(error, captured.has_handlers)

            writes = () if captured.options.backend == CUDA else captured.writes
            runner = variant.program.writing(writes).runner(variant.sizes)
            variant.shortcut = shortcut(captured, arguments, values, runner, self.stats, recovered)
        if variant.shortcut is not self._shortcut:
            self._shortcut = variant.shortcut

    def _compile_callbacks(self, inputs: Sequence[Any]) -> None:
        def compiled(callback: Callable[..., Any]) -> Callable[..., Any]:
            if callback not in self._callbacks:
                self._callbacks[callback] = Traced(
                    callback, replace(self._settings, trace_gmcallback=False)
                )
            return self._callbacks[callback]

        for source in inputs:
            for recording in source.recordings if isinstance(source, Tensor) else ():
                recording.compilers[id(source)] = compiled

    def _note_fallback(self, cause: str) -> None:
        self.stats.fallbacks += 1
        if cause not in self._warned:
            self._warned.add(cause)
            how = "eagerly"
            if self._settings.options.backend == CUDA:
                how += ", on the GPU only as far as its tensors are there"
            name = name_of(self.__wrapped__)
            message = f"{name} runs {how}, because it cannot be compiled: {cause}"
            warn_user(message, FallbackWarning)

    def _run_eagerly(self, args: Any, kwargs: Any) -> Any:
        if any(map(is_foreign, _leaves((args, kwargs)))):
            args, kwargs = pytree.tree_map(_as_own, (args, kwargs))
        result = convert(self.__wrapped__)(*args, **kwargs)
        leaves = _leaves((result, args, kwargs))
        device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
        if device is None:
            return result
        return pytree.tree_map(
            lambda x: (
                tensor(x, None, device)
                if _is_plain_array(x) or type(x) in (ArrayTracer, Number)
                else x
            ),
            result,
        )


def strictly_traced(fn: Callable[..., Any]) -> Traced[..., Any]:
    """For a bridge, which needs a program: with `fn`'s own options, but never run eagerly."""
    traced = getattr(fn, "__func__", fn)
    settings = (traced if isinstance(traced, Traced) else trace(fn))._settings
    strict = replace(settings, fallback=False, check=False)
    return fn if isinstance(fn, Traced) and strict == settings else Traced(fn, strict)


def _leaves(tree: Any) -> list[Any]:
    """The plain function can have containers with cycles, which are left as they are."""
    try:
        return pytree.flatten(tree)[0]
    except BeyondLimit:
        return []


def _as_own(leaf: Any) -> Any:
    if not is_foreign(leaf):
        return leaf
    own = tensor(leaf, device=CUDA)
    own.protected_as = "another library's array"
    return own


def _is_disabled() -> bool:
    return os.environ.get("NBTRACE_DISABLE", "0") not in ("", "0")


def _is_plain_array(leaf: Any) -> bool:
    return issubclass(type(leaf), np.ndarray | np.generic) and leaf.dtype in DTYPE_NAMES


class TraceOptions(TypedDict, total=False):
    backend: str
    opt_level: int
    passes: Sequence[Pass] | None
    dynamic: bool | None
    fallback: bool
    check: bool
    capture_as_const: bool
    trace_gmcallback: bool
    memory_budget: int | None
    cuda_graph: bool


@overload
def trace(fn: Callable[P, R], **options: Unpack[TraceOptions]) -> Traced[P, R]: ...


@overload
def trace(
    fn: None = None, **options: Unpack[TraceOptions]
) -> Callable[[Callable[P, R]], Traced[P, R]]: ...


def trace(
    fn: Callable[P, R] | None = None,
    *,
    backend: str = "auto",
    opt_level: int = 2,
    passes: Sequence[Pass] | None = None,
    dynamic: bool | None = None,
    fallback: bool = False,
    check: bool = False,
    capture_as_const: bool = False,
    trace_gmcallback: bool = False,
    memory_budget: int | None = None,
    cuda_graph: bool = False,
) -> Any:
    """Compile a NumPy function, once for each signature of its arguments. A decorator.

    Args:
        backend: "cpu", "cuda", "auto" for the device of the tensors, or "numpy" to interpret the
            optimised graph.
        opt_level: 0 for no optional pass, 1 for the graph passes, 2 for fusion too.
        passes: Graph-level passes to run in place of `nbtrace.passes.default_pipeline()`.
        dynamic: When sizes are symbolic, so that one program serves them all: None once an axis
            has changed, True at once, False never.
        fallback: Run eagerly, with a warning, whatever cannot be compiled.
        check: Also run the plain function at each call, and raise if the two differ.
        capture_as_const: Freeze the ndarrays that the function reads from outside its arguments.
        trace_gmcallback: Compile the gradient callbacks of the function's inputs too.
        memory_budget: The most bytes to keep for the backward pass. The rest is recomputed.
        cuda_graph: On a GPU, capture the kernels at the second call and replay them as one launch.
    """
    options = Options(backend, opt_level, passes, memory_budget, bool(cuda_graph))
    settings = Settings(options, dynamic, fallback, check, capture_as_const, trace_gmcallback)
    return Traced(fn, settings) if fn is not None else lambda fn: Traced(fn, settings)


@overload
def partial_trace(fn: Callable[P, R], **options: Unpack[TraceOptions]) -> Traced[P, R]: ...


@overload
def partial_trace(
    fn: None = None, **options: Unpack[TraceOptions]
) -> Callable[[Callable[P, R]], Traced[P, R]]: ...


def partial_trace(fn: Callable[P, R] | None = None, **options: Unpack[TraceOptions]) -> Any:
    """`trace` with `fallback=True`, for the hot part of an eager program."""
    options.setdefault("fallback", True)
    return trace(fn, **options)
