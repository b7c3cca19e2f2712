"""What a trace has decided and why: unrolled loops, specialised values, guards and host calls."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbtrace.frontend.capture.late_values import OtherValue
from nbtrace.frontend.capture.record import Capture
from nbtrace.frontend.guards.sources import Equals, Gives, Guard, Is
from nbtrace.ir import Graph, dims
from nbtrace.ir.graph import Location
from nbtrace.ops.effects import host_call, host_op


class Decision(NamedTuple):
    kind: str
    subject: str
    reason: str
    location: Location | None = None


def decisions(captured: Capture, programs: list[Graph]) -> list[Decision]:
    """`programs` are the last array-level graphs."""
    unrolled = (Decision("unrolled", *own) for own in captured.unrolled)
    found = [*unrolled, *_in_graphs(captured.graph, programs)]
    for condition in captured.size_guards:
        subject = f"{dims.format_dim(condition.dim, lambda x: x.name)} {condition.relation} 0"
        found.append(Decision("guard", subject, "Other sizes are traced again."))
    found += filter(None, map(_of_guard, captured.guards.guards))
    order = ["unrolled", "specialised", "host call", "guard"]
    return sorted(dict.fromkeys(found), key=lambda own: order.index(own.kind))


def _in_graphs(traced: Graph, programs: list[Graph]) -> Iterator[Decision]:
    for node in traced.walk():
        if getattr(node.attrs.get("error"), "__name__", "") == OtherValue.__name__:
            reason = "Python needs this value. Each call checks it, and another takes a variant."
            yield Decision("specialised", "a computed value", reason, _line(node.location))
    for node in (node for graph in programs for node in graph.walk()):
        if node.op is host_call:
            reason = "It has an effect, or cannot be traced, so each call runs it as Python."
            yield Decision("host call", node.attrs["name"], reason, _line(node.location))
        elif node.op is host_op:
            name = dict(node.attrs["attrs"]).get("routine", node.attrs["op"])
            reason = "This back end has no kernel for it, so NumPy or SciPy computes it."
            yield Decision("host call", str(name), reason, _line(node.location))


def _line(location: Location | None) -> Location | None:
    return location and Location(location.file, location.line)


def _of_guard(guard: Guard) -> Decision | None:
    """Functions, classes and modules are guarded too, as is what is absent. They seldom change."""
    label, test = guard.source.label, guard.test
    if isinstance(test, Is | Equals):
        if callable(test.thing) or type(test.thing).__name__ in ("module", "code", "object"):
            return None
        if isinstance(test, Equals):
            reason = f"It is compiled in as {_shown(test.thing)}. Another value is traced again."
            return Decision("specialised", label, reason)
        return Decision("guard", label, "Each call tests that it is as it was.")
    if isinstance(test, Gives):
        name = getattr(test.function, "__name__", "form").strip("_").replace("_", " ")
        return Decision("guard", label, f"Each call tests its {name}.")
    return Decision(
        "specialised", label, "Its contents are compiled in, and each call compares them."
    )


def _shown(value: Any) -> str:
    """A page gets passed around, and a text may be a secret."""
    is_number = value is None or isinstance(value, int | float | complex | np.number)
    return repr(value) if is_number else f"a constant {type(value).__name__}"
