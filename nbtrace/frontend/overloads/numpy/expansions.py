"""Learn the primitives that a call comes to, where an eager tape meets its signature often.

The overload is staged once, on operands of the same types. So whatever would depend on their
values shows: as a refusal, a check or a region. Such a call goes on taking its overload.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbtrace.autodiff.reverse import Tape
from nbtrace.autodiff.taped import Taped
from nbtrace.core.errors import surfacing_refusals
from nbtrace.core.primitive import (
    Array,
    Interpreter,
    Primitive,
    current_interpreter,
    interpreting,
    primitive_of,
    type_of,
)
from nbtrace.core.staging import replay, stage
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.cells import View
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.frontend.tracers.plain_ops import EXPANSIONS, eager_tape, signature_of
from nbtrace.frontend.tracers.tensor import Tensor
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.values import lift
from nbtrace.ir import Value
from nbtrace.ir.graph import Attrs, Graph, Node
from nbtrace.ir.sizes import is_binder
from nbtrace.ops.sources import full

# Staging a call takes as long as making it a few times.
CALLS_BEFORE_STAGING = 4

# With more signatures than this, all are forgotten.
MOST_SIGNATURES = 4096

# An expansion is kept for long, and so must be small.
MOST_NODES = 64

_calls: dict[Any, int] = {}

_quietly = np.errstate(all="ignore")(Tape.apply_eagerly)


def learn(
    run: Callable[..., Any],
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    result: Any,
) -> None:
    """Note a call that has given `result`. `run(function, args, kwargs)` makes it again."""
    is_followed = type(result) in (ArrayTracer, Tensor) and type(result._value) is Taped
    tape = eager_tape() if is_followed else None
    if not tape or not (found := signature_of(tape, function, args, kwargs)):
        return
    signature, arrays = found
    if len(_calls) >= MOST_SIGNATURES:
        _calls.clear()
        EXPANSIONS.clear()
    _calls[signature] = count = _calls.get(signature, 0) + 1
    if count != CALLS_BEFORE_STAGING or any(result is x for x in arrays):
        return

    def again(*given: Any) -> Any:
        own, values = _replaced([args, [*kwargs.values()]], iter(given))
        return run(function, own, dict(zip(kwargs, values, strict=True)))

    if (view := result.viewing) and (view.write or [id(view.base)] != [*map(id, arrays)]):
        return
    if graph := _staged(again, arrays, result, quiet := set[Value]()):
        EXPANSIONS[signature] = _Expansion(graph, quiet, result)


def _replaced(x: Any, arrays: Iterator[Any]) -> Any:
    """With the next of `arrays` in the place of each array."""
    if type(x) is slice:
        return slice(*_replaced([x.start, x.stop, x.step], arrays))
    if type(x) in (list, tuple):
        return type(x)([_replaced(item, arrays) for item in x])
    return next(arrays) if issubclass(type(x), Number) or hasattr(x, "dtype") else x


class _NotingQuiet(Interpreter):
    """Notes the results of what an overload binds with NumPy's warnings turned off."""

    parent: Interpreter

    def __init__(self, quiet: set[Value]) -> None:
        self.nest_in(current_interpreter())
        self._quiet = quiet

    def apply(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        results = self.parent.apply(primitive, operands, attrs)
        self._quiet.update(results if "ignore" in np.geterr().values() else ())
        return results


def _staged(
    call: Callable[..., Any], arrays: list[Any], result: ArrayTracer, quiet: set[Value]
) -> Graph | None:
    """None unless it is a short run of pure ops on real numbers, with a result like this one."""
    tracers: list[Any] = []

    def run(*values: Array) -> list[Array]:
        tracers.extend(_maker(x)(value) for x, value in zip(arrays, values, strict=True))
        with np.errstate(all="warn"), interpreting(_NotingQuiet(quiet)):
            return [lift(call(*tracers))]

    try:
        with surfacing_refusals():
            graph, captured = stage("call", run, [Value(type_of(lift(x))) for x in arrays])
    except Exception:  # the call itself has worked
        return None
    is_pure = not captured and not any(getattr(x, "was_written", False) for x in tracers)
    is_plain = len(graph.nodes) <= MOST_NODES and all(map(_is_plain, graph.nodes))
    return graph if is_pure and is_plain and graph.outputs[0].type == result.type else None


def _is_plain(node: Node) -> bool:
    """Casts from complex numbers warn, and a constant may be large."""
    is_real = not any(x.type.is_complex for x in node.operands)
    is_special = node.regions or node.has_effect or is_binder(node) or node.op.name == "constant"
    return is_real and not is_special


def _maker(like: Any) -> Callable[[Array], Any]:
    """From a value to a tracer that is of the same kind as `like`. It does not keep that alive."""
    if issubclass(type(like), Number):
        return Number
    if type(like) is Tensor:
        kind: Any = functools.partial(Tensor, is_scalar=like.is_scalar)
    elif issubclass(type(like), ArrayTracer):
        kind = functools.partial(ArrayTracer, form=like.form)
    else:
        form = Form.ARRAY if type(like) is np.ndarray else Form.SCALAR
        return functools.partial(ArrayTracer, form=form)
    is_contiguous = like.is_contiguous

    def make(value: Array) -> ArrayTracer:
        tracer: ArrayTracer = kind(value)
        tracer.is_contiguous = is_contiguous
        return tracer

    return make


class _Expansion:
    """Binds the nodes of a graph, and gives a tracer like the one that the overload has given."""

    def __init__(self, graph: Graph, quiet: set[Value], result: ArrayTracer) -> None:
        self._graph, self._make = graph, _maker(result)
        self._is_view = result.viewing is not None
        self._is_certain = bool(result.viewing and result.viewing.certain)
        fills = [node for node in graph.nodes if node.op is full]
        steps = [node for node in graph.nodes if node.op is not full]
        self._fills = [np.asarray(full.evaluate(**node.attrs)) for node in fills]
        values = [*graph.inputs, *(x for node in (*fills, *steps) for x in node.results)]
        self._output = values.index(graph.outputs[0])
        self._steps = [
            (
                primitive_of(node.op),
                [*map(values.index, node.operands)],
                node.attrs,
                not quiet.isdisjoint(node.results),
            )
            for node in steps
        ]

    def __call__(self, tape: Tape, arrays: list[Any]) -> ArrayTracer:
        values = [x._value if isinstance(x, ArrayTracer) else lift(x) for x in arrays]
        values += self._fills
        for op, positions, attrs, is_quiet in self._steps:
            apply = _quietly if is_quiet else Tape.apply_eagerly
            values += apply(tape, op, [*map(values.__getitem__, positions)], attrs)
        result = self._make(values[self._output])
        if self._is_view:
            result.become_view(View(arrays[0], self._read, self._is_certain), values[0])
        return result

    def _read(self, base: Array) -> Array:
        return replay(self._graph, [base])[0]
