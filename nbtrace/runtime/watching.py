"""Who wants to know of compiled calls: profiles, `debug`, and the log at level DEBUG."""

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np

from nbtrace.backends.timings import Timing, step_name
from nbtrace.core.errors import unsupported
from nbtrace.core.nans import Origins
from nbtrace.core.primitive import Array, is_staging, on_host, type_of
from nbtrace.core.staging import evaluate_in_rooms
from nbtrace.ir import Graph, Node
from nbtrace.ir.dims import Variable
from nbtrace.ir.printer import format_type
from nbtrace.ir.rewriting import substitute_sizes
from nbtrace.ir.scopes import setting
from nbtrace.passes.inline import inline

_logger = logging.getLogger("nbtrace")
is_logging = functools.partial(_logger.isEnabledFor, logging.DEBUG)


class Watcher:
    """`program` names a function, and says so if this is the forward or the backward of it."""

    wants_timings = False

    def called(self, program: str, outputs: Sequence[Array]) -> None:
        """A compiled call has ended."""

    def timed(self, program: str, timings: Iterable[tuple[str, Timing]]) -> None:
        """Some named steps have run."""


_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())
watchers = _watchers.get


def refuse_while_tracing() -> None:
    if is_staging():
        cause = "`nt.debug` and `nt.profile` watch compiled calls, and cannot start inside one."
        raise unsupported(cause, "Put the `with` around the call.")


def watching(watcher: Watcher) -> AbstractContextManager[object]:
    return setting(_watchers, (*watchers(), watcher))


def interpreted(
    graph: Graph, operands: Sequence[Array], sizes: Mapping[Variable, int], origins: Origins
) -> list[np.ndarray]:
    """Op by op, which gives the results' NaNs their origins."""
    inputs = [*map(on_host, operands)]
    origins.share(operands, inputs)
    with np.errstate(all="ignore"):
        return evaluate_in_rooms(substitute_sizes(inline(graph), sizes), inputs)


def tell_of_timings(program: str, names: Mapping[Node, str], timings: Iterable[Timing]) -> None:
    named = [(step_name(timing.step, names), timing) for timing in timings if timing.runs]
    for watcher in watchers():
        watcher.timed(program, named)


def tell_of_call(
    program: str, graph: Graph, inputs: Sequence[Array], outputs: Sequence[Array]
) -> None:
    for watcher in watchers():
        watcher.called(program, outputs)
    if not is_logging():
        return
    pairs = enumerate(zip(graph.inputs, inputs, strict=True))
    lines = [_shown(repr(value.name) if value.name else f"input {i}", x) for i, (value, x) in pairs]
    lines += [_shown(f"output {i}", x) for i, x in enumerate(outputs)]
    _logger.debug("called %s\n%s", program, "\n".join(lines))


def _shown(name: str, value: Array) -> str:
    elements = np.array2string(on_host(value).ravel(), 1000, threshold=8, separator=", ")
    return f"  {name}: {format_type(type_of(value))} = {elements}"
