"""What makes a traced array mutable: its views, its writes and its aliases.

Values never change. An array is a cell that holds one, and a write puts another in it. A view holds
its base and a function of the base's value: reading it applies that function again if the base has
changed, and writing it sends the new value back through the function's inverse.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from nbtrace.autodiff.reverse import Tape
from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import (
    Array,
    current_interpreter,
    device_of,
    settled,
    shape_of,
    type_of,
)
from nbtrace.core.staging import folding, replay, stage
from nbtrace.frontend.guards.choices import Retrace
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.regions import Region, can_write
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.ir import Value
from nbtrace.ir.rewriting import needed_nodes
from nbtrace.ops.indexing import gather, scatter
from nbtrace.ops.reductions import broadcast
from nbtrace.ops.shapes import reshape, reshaped, transpose, untransposed
from nbtrace.ops.sizes import resize
from nbtrace.ops.slicing import slice_, update
from nbtrace.ops.windows import windows
from nbtrace.runtime.transfers import moved

REBIND = "Write `a = a + b` in place of `a += b`, or work on a copy."


class View(NamedTuple):
    """If it is not `certain`, NumPy may have made a copy instead, depending on the layout.

    `write(base, new)` gives the base's new value, where undoing the ops of `read` would not.
    """

    base: Any
    read: Callable[[Array], Array]
    certain: bool = True
    write: Callable[[Array, Array], Array] | None = None


class Cell(Tracer):
    """
    Attributes:
        is_contiguous: Whether it is certain to be in row-major order.
        maybe_same: The arrays that it is on some paths through the program, but not on all.
        on_read: What is to be called at each read of its memory.
        protected_as: What it is, if that is something that must not be written.
        is_overwritten: Whether every element is certain to have been written.
        shadow: Zeros that lie as its elements would, if a trace needs to know that.
        taken_by: The function, arguments and keywords that have given this view, in a trace.
    """

    viewing: View | None = None
    taken_by: tuple[Any, Any, Any] | None = None
    shadow: np.ndarray | None = None
    is_overwritten = False
    protected_as: str | None = None
    _writes = 0
    _is_in_doubt = _has_views = False
    maybe_same: Sequence[Any] = ()
    _observers: list[Callable[[], None]] | None = None
    on_read: Callable[[], None] | None = None

    def __init__(self, value: Array, form: Form = Form.ARRAY) -> None:
        Tracer.__init__(self, value)
        self.form = form

    @property
    def type(self) -> Any:
        return Tracer.type.fget(self.cell)  # type: ignore[attr-defined]

    @property
    def cell(self) -> Self:
        """The object that holds this array's value for now."""
        return self

    def become_view(self, view: View, of_value: Array) -> None:
        self.viewing, self._seen, self._writes = view, of_value, view.base.root._writes
        view.base._has_views = True

    def _chain(self) -> list[Self]:
        """From the array that owns the memory to this one."""
        chain = [self.cell]
        while view := chain[-1].viewing:
            chain.append(view.base)
        return chain[::-1]

    @property
    def is_scalar(self) -> bool:
        return self.form is Form.SCALAR

    chain = property(_chain)
    writes = property(lambda self: self._writes)
    was_written = property(lambda self: self._writes > 0)

    def at_next_write(self, observer: Callable[[], None]) -> None:
        """Call a function, once, when this array's memory is next written."""
        self._observers = self._observers or []
        self._observers.append(observer)

    def may_be(self, other: Cell) -> None:
        if other is not self and not any(other is known for known in self.maybe_same):
            self.maybe_same, other.maybe_same = [*self.maybe_same, other], [*other.maybe_same, self]

    def _check_alive(self) -> None:
        if type(self._value) is not np.ndarray:
            super()._check_alive()

    @property
    def root(self) -> Self:
        return self._chain()[0]

    @property
    def value(self) -> Array:
        (cell := self.cell)._check_alive()
        if not (cell.viewing or cell._is_in_doubt or cell.on_read):
            cell._value = value = settled(cell._value)
            return value
        root, *views = self._chain()
        if root.on_read:
            root.on_read()
        root._value = value = settled(root._value)
        for array in views:
            assert array.viewing
            array._is_in_doubt |= not array.viewing.certain and array._writes != root._writes
            if settled(array._seen) is not value:
                with folding() if type(value) is np.ndarray else nullcontext():
                    seen, value = value, array.viewing.read(value)
                if array.interpreter is current_interpreter() or type(value) is np.ndarray:
                    array._seen, array._value = seen, value
            else:
                array._value = value = settled(array._value)
        if any(array._is_in_doubt for array in (root, *views)):
            if (trace := current_trace()) and not trace.choices.follows_layouts:
                trace.choices.follows_layouts = True
                raise Retrace
            cause = "this array may share memory with another, and one of them was written."
            advice = (
                "Copy what a reshape, a loop, a branch or foreign code gives, before the write."
            )
            raise unsupported(cause, advice)
        return value

    def value_on(self, tape: Tape) -> Array | None:
        view = self.viewing
        if view and (view.base.value_on(tape) is not self._seen or self._seen is None):
            return None
        return None if self._is_in_doubt else Tracer.value_on(self, tape)

    @property
    def held(self) -> Array:
        """Its value, also if that is in doubt. Whoever takes it must keep the doubt too."""
        return self._value if self._is_in_doubt else self.value

    def doubt(self) -> None:
        """Make it unreadable. A loop or a branch notes that, to take it back with its writes."""
        scope, home = current_interpreter().scope, self.interpreter.scope
        is_outer = home is None or (home.is_active and home is not scope)
        if isinstance(scope, Region) and is_outer and not self._is_in_doubt:
            scope.doubted.append(self)
        self.set_doubt(True)

    def set_doubt(self, is_in_doubt: bool) -> None:
        self._is_in_doubt = is_in_doubt

    def hold(self, value: Array) -> None:
        """Take the same value in another wrapper. That is no write."""
        cell = self.cell
        cell._value = value
        if cell.viewing:
            cell._seen = cell.viewing.base.value

    def write(self, value: Array, is_whole: bool = False) -> None:
        """Unless it `is_whole`, some elements may only have been carried over."""
        chain = self._chain()
        root, scope = chain[0], current_interpreter().scope
        if not can_write(scope, root.interpreter.scope):
            cause = "a loop's step, a branch or a mapped function cannot write to an outer array."
            raise unsupported(cause, REBIND)
        for array in (*chain, *root.maybe_same):
            if array.protected_as:
                raise unsupported(f"a write to {array.protected_as} cannot be traced.", REBIND)
        for array in reversed(chain[1:]):
            assert array.viewing
            if not array.viewing.certain:
                root._is_in_doubt, array.viewing, root = True, None, array
                break
            write = array.viewing.write or partial(_written_back, array.viewing.read)
            value = write(array.viewing.base.value, value)
        for other in chain[0].maybe_same:
            other.doubt()
        while chain[0]._observers:
            chain[0]._observers.pop()()
        if isinstance(scope, Region) and scope is not root.interpreter.scope:
            scope.journal.setdefault(id(root), (root, root._value))
        elif is_whole and self.type.nbytes == root.type.nbytes:
            root.is_overwritten = True
        root._value, root._writes = moved(value, device_of(root._value)), root._writes + 1
        for array in chain:
            array._was_written()

    def _was_written(self) -> None:
        pass


def _written_back(read: Callable[[Array], Array], base: Array, new: Array) -> Array:
    """The base's value once the view that `read` takes of it is `new`."""
    graph, captured = stage("view", lambda x: [read(x)], [Value(type_of(base))])
    path, value = [], graph.outputs[0]
    while value.node:
        path += [value.node] * (value.node.op is not resize)
        value = value.node.operands[0]
    if any(node.op in (broadcast, windows) for node in path):
        raise ValueError(located("assignment destination is read-only"))
    if any(node.op not in (slice_, reshape, transpose, gather) for node in path):
        raise unsupported("a write through this kind of view cannot be traced.", REBIND)
    wanted = [operand for node in path for operand in node.operands]
    earlier = graph.replace(nodes=needed_nodes(graph.nodes, wanted), outputs=wanted)
    known = dict(zip(wanted, replay(earlier, [base, *captured]), strict=True))
    for node in path:
        before, *indices = (known[operand] for operand in node.operands)
        if node.op is slice_:
            new = update(before, new, starts=node.attrs["starts"], steps=node.attrs["steps"])
        elif node.op is gather:
            new = scatter(before, new, *indices)
        elif node.op is reshape:
            new = reshaped(new, shape_of(before))
        else:
            new = untransposed(new, node.attrs["axes"])
    return new
