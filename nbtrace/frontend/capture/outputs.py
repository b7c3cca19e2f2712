"""The end of a trace: the graph's outputs, and the stores and the result that are made of them."""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import located, unsupported
from nbtrace.core.packages import CONVERTED_AT_NEED, library_of
from nbtrace.core.primitive import Array, shape_of
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.effects import call_later
from nbtrace.frontend.calls.homes import Home
from nbtrace.frontend.calls.proxies import seen
from nbtrace.frontend.calls.resolver import is_singleton
from nbtrace.frontend.calls.results import Handle
from nbtrace.frontend.calls.sites import Manner
from nbtrace.frontend.calls.texts import Text
from nbtrace.frontend.capture.aliasing import aliasing_test
from nbtrace.frontend.capture.inputs import TraceInputs
from nbtrace.frontend.capture.objects import TraceObjects
from nbtrace.frontend.capture.views import sources_of_views
from nbtrace.frontend.guards.choices import Retrace
from nbtrace.frontend.guards.objects import (
    BY_VALUE,
    CODE,
    NUMBERS,
    class_member,
    has_contents,
    is_ours,
    is_plain_object,
)
from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.guards.stores import (
    CONTENTS,
    Before,
    Computed,
    IfPresent,
    Listed,
    Recalled,
    Repeated,
    Store,
    Stowed,
    overwrite,
    unless_kept,
)
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.constants import mapped
from nbtrace.frontend.tracers.context import Trace, eagerly
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.dispatch import LibraryTracer
from nbtrace.frontend.tracers.grown_lists import table_of
from nbtrace.frontend.tracers.held import Held
from nbtrace.frontend.tracers.instances import can_be_taken_apart, from_parts, parts_of
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.frontend.tracers.sizes import stowed
from nbtrace.frontend.tracers.tensor import Tensor, presence_of
from nbtrace.frontend.tracers.tracer import HASHING, Form, Tracer, in_form
from nbtrace.frontend.tracers.unavailable import available, is_grown
from nbtrace.frontend.tracers.values import Packing, form_of, lift
from nbtrace.ir import dims
from nbtrace.ir.scopes import setting
from nbtrace.ops.sizes import rooms_for
from nbtrace.passes.donation import Write
from nbtrace.runtime.exchange import is_foreign


def stores_of(trace: Trace, inputs: TraceInputs, objects: TraceObjects) -> list[tuple[Store, Any]]:
    """What the function has changed outside, with the new values."""
    for label, row, first in inputs.copied_rows:
        if not has_contents(row, first):
            cause = f"this function changes a row of `{label}`."
            raise unsupported(cause, "Return the value, and store it outside the function.")
    replacing = [(_exact(trace, inputs, *pair), pair[1]) for pair in [*objects.stores()]]
    found = [*_array_stores(trace, inputs), *replacing]
    # A number that is read and then changed would be another constant in the next call.
    stored = {x for store, _ in found for x in (store.label, store.owner.label)}
    moved = stored & inputs.static_numbers - trace.choices.varying
    if moved and trace.choices.numbers_may_vary:
        trace.choices.varying |= moved
        raise Retrace
    if any(state.recording for state in trace.scratch.values()):
        cause = "this function leaves a manager recording, which cannot be compiled."
        raise unsupported(cause, "Begin to record outside it.")
    if any(trace.effects.locks.values()) or (trace.effects.locks and trace.effects.waits):
        what = (
            f"{trace.effects.waits} may wait for it"
            if trace.effects.waits
            else "it is kept or given up"
        )
        cause = f"a compiled call holds its locks from its start to its end, but here {what}."
        raise unsupported(cause, "Take the lock outside the function.")
    _guard_against_overlap(trace, inputs, [store for store, _ in found])
    return found


def _exact(trace: Trace, inputs: TraceInputs, store: Store, value: Any) -> Store:
    """A branch gives a new array, where the plain function has an outside one on some paths."""
    leaves = pytree.flatten(value, functools.partial(_is_recalled, inputs))[0]
    maybe = {
        id(other) for x in leaves if issubclass(type(x), ArrayTracer) for other in x.root.maybe_same
    }
    others = [trace.recorder.values[own.source] for own in inputs.arrays if id(own.tracer) in maybe]
    if not others:
        return store
    with suppress(LookupError, AttributeError):
        old = store.read(trace.recorder.values[store.owner], store.key)
        if not isinstance(old, Tensor) and all(x is old for x in others):
            return store._replace(write=functools.partial(unless_kept, store))
    cause = f"on some paths only, `{store.label}` becomes an array that has another name."
    raise unsupported(cause, "Store a copy of it.")


def _is_free(tensor: Tensor) -> bool:
    return not tensor.recordings


def _array_stores(trace: Trace, inputs: TraceInputs) -> Iterator[tuple[Store, Any]]:
    recorder = trace.recorder
    for source, tracer, value in inputs.arrays:
        if tracer.value is value:
            continue
        array, label, before = recorder.values[source], source.label, None
        if is_foreign(array):
            cause = f"this function writes to `{label}`, another library's."
            raise unsupported(cause, "Pass a Tensor, or return the new value.")
        # An attached tensor is a leaf again after a write. No graph can say that.
        if isinstance(array, Tensor) and not recorder.guard_on(source, _is_free):
            cause = f"this function writes to `{label}`, which a manager is following."
            raise unsupported(cause, "Write to it outside the function.")
        if not isinstance(array, Tracer):
            if not recorder.guard_on(source, operator.attrgetter("flags.writeable")):
                raise ValueError(located("assignment destination is read-only"))
            if not tracer.is_overwritten:
                before = Before(label)
        yield Store(*CONTENTS, source, before, label), tracer.copy()


def _is_recalled(inputs: TraceInputs, x: Any) -> bool:
    """Whether it is an outside container, which a store gives a second name and does not copy."""
    return inputs.is_outside(x) and not isinstance(x, tuple | LibraryTracer)


def _split_new(inputs: TraceInputs, met: set[int], x: Any) -> Any:
    """The parts of an object that the function has made, as `pytree.split` gives them."""
    if not can_be_taken_apart(kind := type(x)) or hasattr(kind, "__del__") or is_ours(x):
        return None
    if not (is_plain_object(kind) or library_of(kind.__module__) in CONVERTED_AT_NEED):
        return None
    is_defined_here = any(
        type(getattr(own, "__globals__", {})) is not dict for own in vars(kind).values()
    )
    if inputs.is_outside(x) or is_defined_here or is_singleton(x):
        return None
    is_value = class_member(kind, "__hash__") not in (None, object.__hash__)
    if id(x) in met and not is_value:
        cause = f"this function keeps one new {kind.__name__} in two places, which would get two."
        raise unsupported(cause, "Keep it in one place, or make it outside the function.")
    met.add(id(x))
    parts = parts_of(x)
    details = pytree.Custom(tuple(parts), functools.partial(from_parts, kind))
    return details, [*map(seen, parts.values())]


def packed(
    trace: Trace, inputs: TraceInputs, result: Any, stored: list[Any]
) -> tuple[list[Array], Packing, tuple[Write, ...], dict[int, Home]]:
    """The graph's outputs; how each call builds its result and its stores' values of them; which
    of them are the new contents of inputs; and the homes of stored leaves.

    Returned ndarrays are fresh. Otherwise, what is one object here is one object there.
    """
    with setting(pytree.object_reader, functools.partial(_split_new, inputs, set())):
        returned, first_part = pytree.flatten(seen(result), is_grown)
        kept, second_part = pytree.flatten(
            [*map(seen, stored)], lambda x: _is_recalled(inputs, x) or is_grown(x)
        )
    leaves, count = [*map(seen, [*returned, *kept])], len(returned)
    homes = ledger.close(leaves, count) if (ledger := trace.effects.ledger) else {}
    has_tensors = any(
        isinstance(x.thing, Tensor) or is_foreign(x.thing) for x in inputs.known.values()
    )
    outside = {id(known.view): known.source for known in inputs.known.values()}
    views = sources_of_views(trace, inputs, leaves[count:], outside)
    outputs: list[Array] = []
    slots: list[Any] = []
    first: dict[int, int] = {}

    def output(array: Any, form: Form) -> Form | Stowed:
        shape = shape_of(value := lift(array))
        rooms = rooms_for(shape, [x for x in dims.symbols(*shape) if x.is_late])
        value, sizes = stowed(value, rooms)
        outputs.extend([value, *sizes])
        return Stowed(form, tuple(a for a, room in enumerate(rooms) if room)) if sizes else form

    starts = []
    for position, leaf in enumerate(leaves):
        starts.append(len(outputs))
        if isinstance(deferred(leaf), Text):
            leaf = call_later(
                hooks, str, (leaf,), {}, Manner(only_shows=True, rehearse=str, is_pure=True)
            )
        is_array, is_result = issubclass(type(leaf), Tracer | np.ndarray), position < count
        is_fresh = is_result and is_array and not isinstance(leaf, Tensor | Number)
        source = leaf.source if issubclass(type(leaf), Number) else outside.get(id(leaf))
        if type(leaf) is Held:
            slots.append(leaf if (own := leaf.derived(Held).source) is None else Recalled(own))
        elif source is not None and not is_fresh:
            slots.append(Recalled(source))
        elif isinstance(handle := deferred(leaf), Handle):
            handle.require_current()
            slots.append(
                Recalled(handle.key) if isinstance(handle.key, Source) else Computed(handle.key)
            )
        elif id(leaf) in views and not is_result:
            slots.append(Recalled(views[id(leaf)]))
        elif id(leaf) in first and not is_fresh:
            slots.append(Repeated(first[id(leaf)]))
        elif (presence := presence_of(leaf)) is not None:
            slots.append(IfPresent())
            outputs += [lift(leaf), presence]
            first[id(leaf)] = position
        elif is_array:
            form = Form.TENSOR if is_fresh and has_tensors else form_of(leaf)
            slots.append(output(leaf, form))
            if form is form_of(leaf):
                first[id(leaf)] = position
        elif is_grown(leaf):
            columns = iter((table := table_of(leaf)).columns)
            parts = (output(next(columns), x) if type(x) is Form else x for x in table.leaves)
            slots.append(Listed(table.structure, tuple(parts)))
        elif isinstance(available(leaf), (*BY_VALUE, *NUMBERS, slice)) or _is_lasting_code(leaf):
            slots.append(leaf)
        else:
            verb = "returns" if is_result else "stores"
            raise unsupported(
                f"this function {verb} a {type(leaf).__name__}, which cannot be compiled.",
                "Use arrays and numbers, in tuples, lists, dicts, namedtuples or dataclasses.",
            )
    packing = Packing(_with_plain_keys((tuple, None, (first_part, second_part))), slots)
    return outputs, packing, tuple(_writes(trace, inputs, starts[count:], slots[count:])), homes


def _writes(
    trace: Trace, inputs: TraceInputs, outputs: Sequence[int], slots: Sequence[Any]
) -> Iterator[Write]:
    """The arrays' stores come first, in the order of `_array_stores`."""
    positions = {value: position for position, value in enumerate(trace.stage.inputs)}
    changed = (own for own in inputs.arrays if own.tracer.value is not own.value)
    for (source, tracer, value), output, slot in zip(changed, outputs, slots, strict=False):
        array = trace.recorder.values[source]
        is_private = type(array) is Tensor
        if type(slot) is Form and (is_private or not isinstance(array, Tracer)):
            yield Write(output, positions[value], tracer.is_overwritten, is_private)


def _with_plain_keys(structure: pytree.Structure) -> pytree.Structure:
    """A tracer that is the key of a dict was given a value when it was hashed."""

    def plain(x: Any) -> Any:
        return in_form(x.concrete(HASHING, "", True), x.form) if isinstance(x, Tracer) else x

    if structure is None:
        return None
    kind, details, children = structure
    if issubclass(kind, dict) and type(details) is not pytree.Custom:
        details = (mapped(plain, details[0]), *details[1:])
    return kind, details, tuple(map(_with_plain_keys, children))


def _is_lasting_code(x: Any) -> bool:
    return isinstance(x, CODE) and type(getattr(x, "__globals__", {})) is dict


def _guard_against_overlap(trace: Trace, inputs: TraceInputs, stores: Sequence[Store]) -> None:
    """The trace took different objects to be independent. Later calls must keep them so."""
    written = [store.owner for store in stores if store.write is overwrite]
    # Without stores or calls that may change them, only `is` can tell.
    matters = _can_be_stored_in if stores or trace.effects.calls else _has_identity
    others = [
        x.source for x in inputs.known.values() if matters(x.thing) and x.source not in written
    ]
    if len(written) + len(others) < 2:
        return
    test = aliasing_test(len(written), len(written) + len(others))
    with eagerly():
        source = trace.recorder.call("the aliasing", test, *written, *others)
    if not trace.recorder.values[source]:
        cause = "this function writes to an array that shares memory with another of its inputs."
        raise unsupported(cause, "Pass a copy of one of them.")
    trace.recorder.guard_identity(source)


def _has_identity(thing: Any) -> bool:
    is_object = is_plain_object(type(thing)) and not isinstance(thing, (*CODE, tuple))
    return is_object or isinstance(thing, Tensor | np.ndarray)


def _can_be_stored_in(thing: Any) -> bool:
    return not (isinstance(thing, (*CODE, tuple, slice)) or hasattr(type(thing), "__self__"))
