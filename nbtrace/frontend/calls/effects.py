"""Calls that the running program makes to Python: in order, on the path taken, and at each call.

One whose result is dropped is only staged. For any other the trace needs an example of the result.
Where a call is certain to be made, it is made at once, after all the effects before it, and the
journal keeps the program from making it again. Elsewhere the program is compiled to stop there.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import Array, current_interpreter, innermost, is_staging
from nbtrace.core.rooms import Room, roomy_shape
from nbtrace.frontend.calls.examples import actual, plausible
from nbtrace.frontend.calls.ledger import ledger_of
from nbtrace.frontend.calls.lending import on_plain_arrays
from nbtrace.frontend.calls.loans import ContainerLoan, replayed
from nbtrace.frontend.calls.makers import leave_makers
from nbtrace.frontend.calls.proxies import Hooks, proxy
from nbtrace.frontend.calls.results import (
    Handle,
    Numeric,
    Reading,
    Same,
    Variety,
    mutable_containers,
)
from nbtrace.frontend.calls.sealing import may_be_discrete
from nbtrace.frontend.calls.sharing import shared_by_call
from nbtrace.frontend.calls.sites import (
    Manner,
    Site,
    called_by,
    example_keys,
    remember,
    site_of,
    users_caller,
)
from nbtrace.frontend.calls.taints import (
    has_gradient,
    is_differentiated,
    is_in_scope,
    pass_taint_on,
    reaching,
    refuse_gradient,
    taint,
)
from nbtrace.frontend.calls.texts import are_unknown, plain_copy
from nbtrace.frontend.flow.snapshots import Snapshot
from nbtrace.frontend.guards.choices import NoExample, Retrace
from nbtrace.frontend.guards.journal import Outcome, Run, running
from nbtrace.frontend.guards.objects import contents_of, has_contents, is_library_class
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.constants import adopted, mapped
from nbtrace.frontend.tracers.context import SharedArray, Trace, current_trace, eagerly, name_of
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.sizes import taken_out
from nbtrace.frontend.tracers.templates import Template, is_mutable
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.values import is_numeric, wrap
from nbtrace.ir import Value
from nbtrace.ir.scopes import setting
from nbtrace.ir.types import INDEX
from nbtrace.ops.effects import host_call

# While a `Function`'s method runs only to show the types of its results.
is_rehearsal: ContextVar[bool] = ContextVar("is_rehearsal", default=False)

# While one run of a function stands for a call of it for each element of an array.
is_one_for_all: ContextVar[bool] = ContextVar("is_one_for_all", default=False)


class NeededForEach(BaseException):
    """Such a function is about to have an effect. It must not catch this, hence the base."""


# Methods that may wait for another thread.
_WAITING = ("get", "put", "join", "wait", "acquire", "result", "recv")
# Methods that take all of an iterator at once, so that a list serves as well.
_DRAINING = ("extend", "extendleft", "update", "join", "writelines", "writerow", "writerows")


def at_run_time(hooks: Hooks, function: Any, args: Any, kwargs: Any, manner: Manner) -> Any:
    """Call a function that is not known to be pure, whenever the plain function would."""
    if is_one_for_all.get() and not manner.is_pure:
        raise NeededForEach
    if is_staging() or (manner.takes_any_value and are_unknown((args, kwargs))):
        return call_later(hooks, function, args, kwargs, manner)
    return _call_now(function, args, kwargs, manner)


def _call_now(function: Any, args: Any, kwargs: Any, manner: Manner) -> Any:
    """In eager code. The journal of a compiled run may have the call already."""
    call, run = called_by(users_caller(), function), running.get()
    if (manner.takes_any_value or run) and has_gradient(args, kwargs):
        may_be_filled = manner.may_write and _without_gradient([*args, *kwargs.values()])
        # The journal has only plain values.
        if (manner.is_used or may_be_filled) and not manner.takes_any_value:
            refuse_gradient(function)
        taint(*(x for x in (*args[:2], kwargs.get("file")) if not is_numeric(x)))
    if manner.takes_any_value:
        args, kwargs = mapped(plain_copy, (args, kwargs))
        if is_rehearsal.get():
            return manner.rehearse and manner.rehearse(*args, **kwargs)

    def journalled(*args: Any, **kwargs: Any) -> Any:
        assert run
        is_replay, label = run.journal.is_replaying, site_of(function)
        outcome = run.journal.call(call, args, kwargs, manner.may_write)
        if is_replay:
            outcome = replayed(label, outcome, (args, kwargs), run)
        if label not in run.examples:
            remember(run, label, args, outcome)
        return outcome.given()

    result = on_plain_arrays(
        journalled if run else call, args, kwargs, bool(manner.rehearse), function
    )
    if not manner.takes_any_value:
        pass_taint_on(function, args, result)
    return result


def call_later(hooks: Hooks, function: Any, args: Any, kwargs: Any, manner: Manner) -> Any:
    """Stage a call, and give what traced code sees of its result."""
    if is_one_for_all.get() and not manner.is_pure:
        raise NeededForEach
    if name_of(function) in _DRAINING:
        args = [hooks.callee(list)(x) if _is_own_iterator(x) else x for x in args]
    trace, template = current_trace(), Template()
    build = template.of((function, tuple(args), dict(kwargs)))
    if trace and manner.may_write:
        leave_makers(trace, template, function, args)
    lasting = [i for i, x in enumerate(args) if deferred(x) or id(x) in map(id, template.outside)]
    label = site_of(function)
    containers = ContainerLoan(label, _are_named(trace, template) if manner.may_write else ())
    site = Site(label, build, users_caller(), manner, lasting, containers)
    site.refusal = trace.choices.refusals.get(site.label, "") if trace else ""
    loses_gradient = manner.may_write and manner.is_used and has_gradient(template.tracers)
    if loses_gradient and (not trace or trace.effects.library):
        refuse_gradient(function)
    if trace and not manner.takes_any_value:
        ledger_of(trace).lend(site, template)
    operands, depends = template.operands, []
    if trace:
        _announce(trace, site, template, function, args)
        shared = shared_by_call(trace, manner, template, function, args)
        depends = reaching(trace, template, args, shared, manner.is_pure)
    if (example := _example(trace, site, args, operands)) is None:
        host_call(*operands, function=site, types=(), name=name_of(function))
        raise NoExample(site.label)

    if loses_gradient and (example.written or example.error or not may_be_discrete(example.result)):
        refuse_gradient(function)
    site.reading = _reading(trace, site, args)
    site.expected, leaves = site.reading.outline(example)
    site.keys, depends = [object() for _ in leaves], [] if manner.only_shows else depends
    operands += _hidden_operands(function, site, operands, depends)
    outputs = iter(_staged(site, example, operands, name_of(function)))
    views = [
        _view(hooks, trace, site, part, Handle(leaf, site.label, key, depends), outputs)
        for leaf, part, key in zip(leaves, site.expected.parts, site.keys, strict=True)
    ]
    arrays = [x for x in (*args, *kwargs.values()) if isinstance(x, np.ndarray)]
    for position, value in zip(example.written, outputs, strict=True):
        hooks.callee(operator.setitem)(arrays[position], ..., wrap(value, Form.ARRAY))
    if manner.may_write and has_gradient(template.tracers):
        _presume_written(function, site, _without_gradient(arrays), template.operands)
    if example.error:
        raise example.error
    if trace and not manner.takes_any_value:
        ledger_of(trace).note(site, template, example, [*zip(leaves, views, strict=True)])
    result = pytree.unflatten(site.expected.structure, views)
    if trace and not manner.rehearse:
        _keep_whole_if_changed(trace, site.label, result)
    return result


def _is_own_iterator(x: Any) -> bool:
    is_outside = (trace := current_trace()) and trace.inputs.is_outside(x)
    return isinstance(x, Iterator) and not (deferred(x) or is_outside)


def _are_named(trace: Trace | None, template: Template) -> list[bool]:
    """For each object that is built for a call, whether the function could see a change to it."""
    parts = template.built[:-2]  # the last two hold the keywords, and the call as a whole
    if not any(map(is_mutable, parts)):
        return []
    held = Snapshot.of_variables().holders
    is_outside = trace.inputs.is_outside if trace else lambda _: False
    # A snapshot does not list a library's objects, so each is taken to have a name.
    return [
        is_mutable(x) and (id(x) in held or is_outside(x) or is_library_class(type(x)))
        for x in parts
    ]


def _without_gradient(things: Sequence[Any]) -> list[Any]:
    arrays = (x for x in things if isinstance(x, np.ndarray) and x.dtype.kind in "fc")
    return [x for x in arrays if not has_gradient(x)]


def _presume_written(function: Any, site: Site, arrays: list[Any], operands: list[Array]) -> None:
    """A write goes unseen if the array already holds those values, as after a plain call.

    So the arrays that a call gets beside a value with a gradient refuse one from here on.
    """
    for array in arrays:
        root = array.root if isinstance(array, ArrayTracer) else None
        if root is None or root.interpreter.scope is not current_interpreter().scope:
            refuse_gradient(function)
        same: Any = lambda x, *_: [x]  # noqa: E731
        same.refusal, types = site.refusal, ((root.dtype, root.type.shape),)
        own = host_call(root.value, *operands, function=same, types=types, name=name_of(function))
        root.hold(own[0])


def _staged(site: Site, example: Outcome, operands: Sequence[Array], name: str) -> list[Array]:
    """The numbers of a call's result, and then the arrays that it has written."""
    assert site.expected
    numbers, known = [x for x in site.expected.parts if type(x) is Numeric], site.manner.shape
    rooms = [tuple(Room() if n is None and not known else None for n in x.shape) for x in numbers]
    types = [
        (x.dtype, known or roomy_shape(x.shape, own)) for x, own in zip(numbers, rooms, strict=True)
    ]
    types += [(x.dtype, x.shape) for x in example.written.values()]
    sizes = [(INDEX, ()) for own in rooms for room in own if room]
    attrs = {"rooms": tuple(rooms)} if sizes else {}
    outputs = host_call(*operands, function=site, types=(*types, *sizes), name=name, **attrs)
    found = iter(outputs[len(types) :])
    return [taken_out(x, found) for x in outputs[: len(types)]]


def _announce(trace: Trace, site: Site, template: Template, function: Any, args: Any) -> None:
    effects, manner = trace.effects, site.manner
    effects.calls += 1
    effects.may_write |= manner.may_write
    effects.uses_results |= manner.is_used
    effects.checks_results |= (
        manner.may_write or manner.is_pure or (manner.is_used and not manner.rehearse)
    )
    for thing in template.outside if manner.may_write else ():
        trace.inputs.hand_over(thing)
    may_wait = (
        name_of(function) in _WAITING and 0 in site.lasting and not isinstance(args[0], Mapping)
    )
    if may_wait and not any(effects.locks.values()):
        effects.waits = site.label


def _example(trace: Trace | None, site: Site, args: Any, operands: list[Array]) -> Outcome | None:
    manner = site.manner
    if manner.rehearse and manner.shape:
        return Outcome(manner.rehearse())
    if manner.rehearse:
        arrays = [np.array(plausible(x)) for x in operands]
        with setting(running, Run(objects=trace.effects.objects if trace else {})), eagerly():
            _, args, kwargs = site.build(iter(arrays))
            with np.errstate(all="ignore"):
                return Outcome(manner.rehearse(*args, **kwargs))
    examples = trace.choices.examples if trace else {}
    earlier = next(filter(None, map(examples.get, example_keys(site.label, args))), None)
    if not manner.is_used:
        return Outcome(written=earlier.written if earlier else {})
    if trace is None:
        cause = f"{site.label} is in a loop or a branch that is compiled on its own."
        raise unsupported(cause, "Put nt.trace around the whole function.")
    if trace.effects.library:  # the program makes that whole call instead
        raise unsupported(f"{site.label} is not known to be pure.", "Call it outside.")
    if not (run := running.get()) or (given := actual(trace, operands)) is None:
        return earlier
    position = run.journal.position()
    outcome, args = site.outcome([np.array(x) for x in given])
    run.journal.rewind(position)  # the node that is staged next finds it there
    remember(run, site.label, args, outcome)
    return outcome


def _reading(trace: Trace | None, site: Site, args: Any) -> Reading:
    manner, label = site.manner, site.label
    if trace is None or (manner.rehearse and not manner.is_pure):
        open_axes = frozenset((0, axis) for axis in range(len(manner.shape)))
        return Reading(manner.is_used, varies=True, bools_vary=True, open_axes=open_axes)
    choices = trace.choices
    is_in_block = current_interpreter().scope is not trace.stage
    varies = label in choices.varying or is_in_block or manner.is_pure
    # What comes out of a container may still be part of it.
    seen = choices.examples.get((label, Variety), Variety())
    is_part = bool(args) and deferred(args[0]) is not None and isinstance(args[0], list | dict)
    return Reading(
        manner.is_used,
        varies and choices.numbers_may_vary and label not in choices.fixed,
        label in choices.frozen,
        is_part or f"the result of {label}" in choices.at_run_time or seen.has_other_lengths,
        is_in_block or manner.is_pure,
        frozenset() if label in choices.frozen else seen.axes,
    )


def _hidden_operands(
    function: Any, site: Site, operands: Sequence[Array], depends: Sequence[Array]
) -> list[Array]:
    """What reaches a call through its objects. As operands, these refuse a gradient that comes."""
    assert site.expected
    parts = site.expected.parts
    has_floats = any(type(x) is Numeric and x.dtype.kind in "fc" for x in parts)
    hidden = [x for x in depends if has_floats and id(x) not in map(id, operands)]
    is_frozen = any(
        type(x) is Same and isinstance(x.value, str | bytes | float | complex | np.ndarray)
        for x in parts
    )
    is_key = site.manner.is_pure and not has_floats and not any(isinstance(x, type) for x in parts)
    if (is_frozen or is_key or not all(map(is_in_scope, hidden))) and is_differentiated(depends):
        refuse_gradient(function)
    return [*filter(is_in_scope, hidden)]


def _view(
    hooks: Hooks, trace: Trace | None, site: Site, part: Any, handle: Handle, outputs: Any
) -> Any:
    """What traced code sees of one leaf of a result."""
    if type(part) is Same:
        return adopted(part.value.copy()) if type(part.value) is np.ndarray else part.value
    if type(part) is not Numeric:
        if trace:
            trace.effects.objects[handle.key] = handle.example
        return proxy(hooks, handle)
    tracer = wrap(value := next(outputs), part.form)
    if trace and isinstance(staged := innermost(value), Value):
        trace.examples[staged] = handle.example
        if not site.manner.rehearse or site.manner.is_pure:
            trace.effects.labels[staged] = site.label
        if part.form is Form.ARRAY and not site.manner.rehearse:
            _write_back_later(hooks, trace, tracer, handle)
    return tracer


def _write_back_later(hooks: Hooks, trace: Trace, tracer: Any, array: Handle) -> None:
    """An array that a call gives may be memory that its library keeps, and gets what is written."""
    trace.effects.arrays.append(SharedArray(array.label, array.example, tracer, True))
    if current_interpreter().scope is not trace.stage:
        tracer.protected_as = None if array.example.flags.owndata else "memory that a library holds"
        return

    def write_back() -> None:
        if tracer.was_written:
            args = proxy(hooks, array), ArrayTracer(innermost(tracer._value))
            call_later(hooks, np.copyto, args, {}, Manner(is_used=False, only_shows=True))

    trace.effects.at_end.append(write_back)


def _keep_whole_if_changed(trace: Trace, label: str, result: Any) -> None:
    """The trace has copies of the lists and dicts in a result, which a change would not leave."""
    held = [(x, contents_of(x)) for x in mutable_containers(result)]

    def look() -> None:
        if not all(has_contents(*copy) for copy in held):
            trace.choices.at_run_time.add(f"the result of {label}")
            raise Retrace

    trace.effects.at_end += [look] * bool(held)
