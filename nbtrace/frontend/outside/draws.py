"""Random draws, seeding and the clock, which a compiled program does anew at each call."""

import copy
import datetime
import functools
import os
import random
import time
import types
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import TraceError, unsupported
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.context import only_reporting
from nbtrace.frontend.conversion import lift
from nbtrace.frontend.numbers import Number, Size
from nbtrace.frontend.outside.generators import GENERATORS, GLOBAL_GENERATORS, is_alone
from nbtrace.frontend.outside.host import call_on_host
from nbtrace.frontend.outside.reads import Slots
from nbtrace.frontend.python import libraries
from nbtrace.frontend.tracer import Tracer
from nbtrace.ir.scopes import setting
from nbtrace.ops.effects import check

_CONSTRUCTORS = (np.random.default_rng, np.random.RandomState, random.Random)
# The functions of `np.random` that are not themselves methods of it.
_OF_THE_GLOBAL_GENERATOR = {
    id(np.random.seed): "seed",
    id(np.random.sample): "random_sample",
    id(np.random.ranf): "random_sample",
}
_SEEDED = (np.random.SeedSequence, np.random.BitGenerator)
_CLOCKS = [
    getattr(time, clock + unit)
    for clock in ("time", "perf_counter", "monotonic", "process_time")
    for unit in ("", "_ns")
]

# These give something new at each call, which a compiled program cannot hold.
_EVER_NEW = (
    *(datetime.datetime.now, datetime.datetime.today, datetime.date.today),
    *(os.urandom, uuid.uuid1, uuid.uuid4),
)

# Draws that are a standard one, moved and stretched, so that gradients pass to their parameters.
_STANDARD: dict[str, tuple[tuple[str, str], Callable[[Any, Any], Any]]] = {
    "normal": (("loc", "scale"), lambda loc, scale: scale),
    "uniform": (("low", "high"), lambda low, high: high - low),
}

# The slots of the compiled call that is running, and the token of the trace that they belong to.
_running: ContextVar[tuple[object, Slots] | None] = ContextVar("running", default=None)


def drawing_from(token: object, slots: Slots) -> AbstractContextManager[object]:
    return setting(_running, (token, slots))


def replacement(trace: Any, function: Any) -> Callable[..., Any] | None:
    """What a trace calls in place of a function that draws, seeds or makes a generator."""
    owner = getattr(function, "__self__", None) if hasattr(type(function), "__self__") else None
    if method := _OF_THE_GLOBAL_GENERATOR.get(id(function)):
        return functools.partial(_draw, trace, GLOBAL_GENERATORS[0], method)
    if isinstance(owner, GENERATORS):
        return functools.partial(_draw, trace, owner, function.__name__)
    if any(function is constructor for constructor in _CONSTRUCTORS):
        return functools.partial(_construct, trace, function)
    if any(function is clock for clock in _CLOCKS):
        return lambda: call_on_host(f"time.{function.__name__}", function, ())
    is_ever_new = type(function) in (types.FunctionType, types.BuiltinFunctionType) and (
        function in _EVER_NEW or function.__module__ == "secrets"
    )
    if is_ever_new and not only_reporting.get():
        cause = f"`{function.__qualname__}` gives something new at each call, and cannot be traced."
        raise unsupported(cause, "Call it outside, or use time.time or a Generator.")
    if isinstance(function, type) and issubclass(function, _SEEDED):
        return functools.partial(_seeded, function)
    return None


def _seeded(kind: type, *args: Any, **kwargs: Any) -> Any:
    if (args[0] if args else kwargs.get("seed", kwargs.get("entropy"))) is None:
        cause = f"a {kind.__name__} without a seed is new at each call, and cannot be traced."
        raise unsupported(cause, "Use np.random.default_rng().")
    return libraries.call(kind, args, kwargs)


def refuse_state() -> NoReturn:
    """The draws that a trace has staged have not moved it."""
    cause = "a generator's state cannot be read, copied or set in a compiled function."
    raise unsupported(cause, "Do that outside, or make a new generator from a seed.")


def unseen() -> TraceError:
    cause = "a library draws from a random generator here, and each call would get the same."
    way_out = "Call the generator's own methods, or draw outside."
    other = " If another thread has drawn from it, give that one a generator of its own."
    return unsupported(cause, way_out + other * (not is_alone()))


def _construct(trace: Any, constructor: Any, seed: Any = None) -> Any:
    """Each call makes its own generator before it runs."""
    if isinstance(seed, GENERATORS):
        return constructor(seed)
    if current_interpreter().stage is not trace.stage:
        raise unsupported(
            "a generator cannot be made inside a loop's step.", "Make it before the loop."
        )
    leaves, structure = pytree.flatten(seed)
    sources = [
        leaf.slot
        if isinstance(leaf, Tracer) and leaf.slot is not None
        else trace.reads.constant(
            "", leaf.concrete("a seed", "Pass it as an int.") if isinstance(leaf, Tracer) else leaf
        )
        for leaf in leaves
    ]
    return trace.admit(
        trace.reads.add(
            "a generator", lambda *xs: constructor(pytree.unflatten(structure, xs)), *sources
        )
    )


def _draw(trace: Any, generator: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    if method == "shuffle" or kwargs.get("out") is not None:
        raise unsupported(
            "a draw into an existing array cannot be traced.",
            "Use permutation, or the draw's result.",
        )
    if method in _STANDARD and not isinstance(generator, random.Random):
        names, stretch = _STANDARD[method]
        given = dict(zip((*names, "size"), args, strict=False)) | kwargs
        first, second = given.get(names[0], 0.0), given.get(names[1], 1.0)
        if isinstance(first, Tracer) or isinstance(second, Tracer):
            first, second = (np.multiply(x, 1.0, dtype=np.float64) for x in (first, second))
            size = given.get("size")
            size = np.shape(first + second) or None if size is None else size
            if method == "normal":
                check(lift(~(second < 0)), error=ValueError, message="scale < 0")
            return first + stretch(first, second) * _draw(trace, generator, method, size=size)

    slot, token = trace.slot_of(generator), trace.token
    trace.generators.add(slot)

    def draw(args: Any, kwargs: Any) -> Any:
        running = _running.get()  # a backward pass that draws is run later, on its own
        return getattr(running[1][slot] if running and running[0] is token else generator, method)(
            *args, **kwargs
        )

    def rehearse(args: Any, kwargs: Any) -> Any:
        spare = (
            generator if isinstance(generator, random.SystemRandom) else copy.deepcopy(generator)
        )
        return getattr(spare, method)(*args, **kwargs)

    def static(x: Any) -> Any:
        """An int may be a size, which decides the result's shape; but a seed is none."""
        is_int = type(x) is Size or (isinstance(x, Number) and x.is_known and isinstance(x, int))
        return int(x) if is_int and method != "seed" else x

    return call_on_host(
        f"the draw `{method}`", draw, pytree.tree_map(static, (args, kwargs)), rehearse
    )
