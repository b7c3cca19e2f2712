"""A library's object that a trace has made would be the same one in every call of the program.

That is wrong once foreign code may change or keep it, as `Ridge().fit(x, y)` does. The call that
has made the object is then left to the running program too.
"""

from collections.abc import Sequence
from typing import Any

from nbtrace.core.packages import CONVERTED_AT_NEED
from nbtrace.frontend.calls.resolver import is_singleton, package_name
from nbtrace.frontend.calls.sites import site_of
from nbtrace.frontend.guards.choices import Retrace
from nbtrace.frontend.guards.objects import is_library_class
from nbtrace.frontend.tracers.constants import leaves_of
from nbtrace.frontend.tracers.context import Trace, name_of
from nbtrace.frontend.tracers.templates import Template


def note_maker(trace: Trace, function: Any, result: Any) -> None:
    """After a call of a pure function. Only its own library, or a copy, makes such an object."""
    if package_name(function) not in (*CONVERTED_AT_NEED, "copy"):
        return
    for x in leaves_of(result):
        if is_library_class(type(x)) and not (is_singleton(x) or trace.inputs.is_outside(x)):
            trace.effects.makers.setdefault(id(x), (x, set()))[1].add(site_of(function))


def leave_makers(trace: Trace, template: Template, function: Any, args: Sequence[Any]) -> None:
    """An object that holds tracers is built for each call, which serves unless it is `self`."""
    makers, left = trace.effects.makers, trace.choices.at_run_time
    receivers = [x for x in args[:1] if hasattr(type(x), name_of(function))]
    objects = [*template.constants, *receivers]
    if labels := {label for x in objects if id(x) in makers for label in makers[id(x)][1]} - left:
        left |= labels
        raise Retrace
