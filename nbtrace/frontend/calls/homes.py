"""An array's *home* is the memory in which it goes on living once the function has returned.

What foreign code keeps, as `history.append(x)` does, must follow the caller's later writes. So it
is given the home where there is one. An outside array is its own. For an array that the function
has made it is the first copy that is kept, which further calls and stores then get too.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nbtrace.frontend.guards.journal import objects_of_this_run, running
from nbtrace.frontend.guards.lent import Lent
from nbtrace.frontend.guards.sources import same_contents
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import Trace
from nbtrace.frontend.tracers.deferred import Builder
from nbtrace.frontend.tracers.templates import Template
from nbtrace.frontend.tracers.tracer import Tracer

# From the operands of a call, the memory that one of them stands for, if this run has any.
Finder = Callable[[Sequence[np.ndarray]], np.ndarray | None]


class Home:
    """That of an array which the function has made. Each run finds its own."""

    def adopt(self, lent: Lent) -> None:
        objects_of_this_run()[self] = lent

    def find(self, operands: Sequence[np.ndarray] = ()) -> np.ndarray | None:
        return lent.copy if (lent := objects_of_this_run().get(self)) else None

    def stored_for(self, value: Any) -> Any:
        """What a store gets in place of the program's output."""
        home = self.find()
        is_current = home is not None and type(value) is np.ndarray and same_contents(home, value)
        return home if is_current else value


def finder_outside(trace: Trace, array: ArrayTracer, template: Template) -> Finder | None:
    """For an outside ndarray or a view of it. A view's indices become operands of the template."""
    root, views = array.root, array.chain[1:]
    outside = trace.inputs.thing_of(root)
    if root.was_written or not outside.dtype.isnative or not all(x.taken_by for x in views):
        return None
    recipe = _Recipe(root)
    build, positions = recipe.of(array), list[int | None]()
    for tracer in recipe.tracers:
        positions.append(None if tracer is root else len(template.tracers))
        template.tracers += [tracer] * (tracer is not root)
    trace.effects.recalled.add(source := trace.inputs.source_of(root))
    return _finder(trace.token, source, weakref.ref(outside), build, positions)


def _finder(
    token: object, source: Hashable, traced: Any, build: Builder, positions: list[int | None]
) -> Finder:
    """It lives as long as the program, so it holds neither the trace nor its arrays."""

    def find(operands: Sequence[np.ndarray]) -> np.ndarray | None:
        run: Any = running.get()
        home = run and (run.values[source] if run.token is token else traced())
        if home is None:
            return None
        return build(home if at is None else operands[at] for at in positions)

    return find


class _Recipe(Template):
    """Builds each view of the root by the call that has taken it, so that it is a view again."""

    def __init__(self, root: ArrayTracer) -> None:
        super().__init__()
        self._root = root

    def _of_tracer(self, x: Tracer) -> Builder:
        if not (isinstance(x, ArrayTracer) and x.taken_by and x.viewing and x.root is self._root):
            return super()._of_tracer(x)
        function, args, kwargs = x.taken_by[0], *map(self.of, x.taken_by[1:])
        return lambda arrays: function(*args(arrays), **kwargs(arrays))
