"""A view that is stored outside goes on following its base, where a program gives only copies."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import EVALUATE, interpreting
from nbtrace.core.staging import folding
from nbtrace.frontend.capture.inputs import TraceInputs
from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.constants import mapped
from nbtrace.frontend.tracers.context import Trace, tracing
from nbtrace.frontend.tracers.dispatch import tracers_among
from nbtrace.frontend.tracers.rows import Row
from nbtrace.frontend.tracers.tracer import Tracer


def _refuse(what: str) -> NoReturn:
    cause = f"this function stores {what}, and a compiled call could store only a copy."
    raise unsupported(cause, "Store `.copy()` of it, or take the view outside the function.")


def sources_of_views(
    trace: Trace, inputs: TraceInputs, stored: Sequence[Any], outside: Mapping[int, Source]
) -> dict[int, Source]:
    """By id: where each call finds those views that Python takes of outside arrays before it runs.

    `outside` has the sources of outside objects, by the ids of what the trace sees of them.
    """
    roots = {id(own.tracer): own.source for own in inputs.arrays}
    sources, sharing = {}, defaultdict(list)
    arrays = {id(x): x for x in stored if issubclass(type(x), ArrayTracer) and id(x) not in outside}
    for key, array in arrays.items():
        if id(array.root) in roots:
            sources[key] = _source(trace, array, outside)
            if array.root.was_written and not all(x.viewing.certain for x in array.chain[1:]):
                # If NumPy copies it, that is before the write.
                shares = trace.recorder.call(
                    "a view", _is_view, sources[key], roots[id(array.root)]
                )
                if not inputs.specialise(shares):
                    _refuse("a reshape of an array that it writes to and that is not contiguous")
        elif type(array) is not Row and not array.is_scalar:
            sharing[id(array.root)].append(array)
    plain = {id(x): x for x in stored if type(x) is np.ndarray and id(x) not in outside}
    for array in plain.values():
        if id(array.base) in outside:
            _refuse("a view of an outside array whose values it needs while tracing")
        sharing[id(array if array.base is None else array.base)].append(array)
    if any(len(group) > 1 and _may_overlap(group) for group in sharing.values()):
        _refuse("two arrays that share memory")
    return sources


def _is_view(view: Any, base: Any) -> bool:
    return type(view) is np.ndarray and np.may_share_memory(view, base)


def _source(trace: Trace, view: Any, outside: Mapping[int, Source]) -> Source:
    if id(view) in outside:
        return outside[id(view)]
    if view.source is not None:
        return view.source
    if not getattr(view, "taken_by", None):
        if view.is_settled or getattr(view, "is_known", False):
            return trace.recorder.constant("", view.concrete("", "")[()])
        _refuse("a view of an outside array, at a place that depends on values")
    function, *arguments = view.taken_by
    tracers = [*tracers_among(arguments)]
    if any(x.root.was_written for x in tracers[1:] if isinstance(x, ArrayTracer)):
        _refuse("a view at a place that it changes")
    sources = [_source(trace, x, outside) for x in tracers]
    # Only the tracers' positions are kept, since they hold on to the whole trace.
    positions = {id(x): _Position(i) for i, x in enumerate(tracers)}
    pattern = _replaced(lambda x: positions[id(x)] if isinstance(x, Tracer) else x, arguments)

    def take(*values: Any) -> Any:
        args, kwargs = _replaced(lambda x: values[x] if type(x) is _Position else x, pattern)
        return function(*args, **kwargs)

    with tracing(None), interpreting(trace.stage.parent or EVALUATE):
        return trace.recorder.call("a view", take, *sources)


class _Position(int):
    pass


def _replaced(function: Any, tree: Any) -> Any:
    def leaf(x: Any) -> Any:
        return slice(*map(function, (x.start, x.stop, x.step))) if type(x) is slice else function(x)

    return mapped(leaf, tree)


def _may_overlap(views: Sequence[Any]) -> bool:
    """They have one base. A tracer's view is taken of the numbers of its elements instead."""
    if type(views[0]) is np.ndarray:
        return any(itertools.starmap(np.shares_memory, itertools.combinations(views, 2)))
    shape = views[0].root.type.shape
    if not all(isinstance(size, int) for size in shape):
        return True
    is_taken = np.zeros(math.prod(shape), bool)
    numbers = np.arange(is_taken.size).reshape(shape)
    for view in views:
        own = numbers
        with folding():
            for link in view.chain[1:]:
                own = link.viewing.read(own)
        if not isinstance(own, np.ndarray) or is_taken[own].any():
            return True
        is_taken[own] = True
    return False
