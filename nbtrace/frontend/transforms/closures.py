"""A solver's view of the user's function: a graph, and the traced values that it has captured.

It is traced once, however often the solver calls it. The captured values are explicit, so a solver
can run it without derivatives, push a tangent through it, or hand it to SciPy as compiled code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbtrace.autodiff.batching import all_batched, map_over
from nbtrace.control.implicit import without_derivative
from nbtrace.core.primitive import CPU, Array, shape_of, type_of
from nbtrace.core.rooms import Room
from nbtrace.core.staging import replay, stage
from nbtrace.frontend.flow.snapshots import traced_once
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import current_trace, without_stores
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.values import lift
from nbtrace.ir import Graph, Value, dims, guards
from nbtrace.ir.dims import Dim
from nbtrace.runtime.call import Program, Stats
from nbtrace.runtime.compiler import Options


def tracer_of(value: Array) -> Any:
    """Even for a value that nothing follows. Without dimensions it is a scalar."""
    return ArrayTracer(value, Form.ARRAY if shape_of(value) else Form.SCALAR)


def has_room(*sizes: Dim) -> bool:
    """As the stacks of a dense output have. Such a size is fixed only when the program runs."""
    return any(type(symbol) is Room for symbol in dims.symbols(*sizes))


def for_each(function: Callable[..., Any], *args: Any) -> Any:
    """Along the first axis of each argument."""
    values = [*map(lift, args)]
    mapped = map_over(lambda *xs: [lift(function(*map(tracer_of, xs)))], values, [True] * len(args))
    return tracer_of(all_batched(*mapped, shape_of(values[0])[0])[0])


@dataclass(frozen=True, eq=False)
class Closure:
    graph: Graph
    captured: Sequence[Array]

    def results(self, *args: Any) -> list[Any]:
        return [*map(tracer_of, replay(self.graph, [*map(lift, args), *self.captured]))]

    def __call__(self, *args: Any) -> Any:
        return self.results(*args)[0]

    def for_each(self, *args: Any) -> Any:
        return for_each(self, *args)

    def over(self, captured: Sequence[Array]) -> "Closure":
        return Closure(self.graph, captured)

    def stopped(self) -> "Closure":
        """The same without a derivative by what it has captured."""
        return self.over([*map(without_derivative, self.captured)])

    def program(self) -> Program:
        """For SciPy to call. In eager code nothing is compiled."""
        trace = current_trace()
        options = trace.options if trace else Options(backend="numpy")
        backend = "numpy" if options.backend == "numpy" else CPU
        return Program(self.graph, replace(options, backend=backend, memory_budget=None), Stats())


def closure(function: Callable[..., Any], like: Sequence[Any], *users: Any) -> Closure:
    """`function` gives an array or a list of them. It calls the `users`' functions."""

    def run(*values: Array) -> list[Array]:
        what = "a solver's function"
        with traced_once(what, *users), without_stores(what), np.errstate(all="ignore"):
            results = function(*map(tracer_of, values))
        return [*map(lift, results if type(results) is list else [results])]

    name = getattr(users[0] if users else function, "__name__", "function").strip("<>")
    graph, captured = stage(name, run, [Value(type_of(lift(x))) for x in like])
    # A derivative's rule, or SciPy, runs it when no size can be asked about any more.
    for size in (size for x in graph.inputs for size in x.type.shape):
        if not has_room(size):
            guards.concrete(size)
    return Closure(graph, captured)
