"""The items that a compiled loop has appended to a list: the rows of one array."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from nbtrace.core.forking import cached_property
from nbtrace.core.primitive import Array, shape_of
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.cells import View
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.ir import Value
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import sliced


class Row(ArrayTracer):
    """A view that adds nothing to the graph until it is read."""

    stack: ArrayTracer
    position: int

    @staticmethod
    def all_of(stack: ArrayTracer, form: Form, count: int) -> list["Row"]:
        shape = stack.type.shape[1:]
        shared = {
            "stack": stack,
            "form": Form.SCALAR if form is Form.WEAK else form,
            "interpreter": stack.interpreter,
            "_value": Value(stack.type.with_shape(shape)),
            "_seen": None,
        }
        rows = [object.__new__(Row) for _ in range(count)]
        for position, row in enumerate(rows):
            row.__dict__.update(shared, position=position)
        return rows

    @cached_property
    def viewing(self) -> View:
        return View(self.stack, functools.partial(_row, self.position))


def _row(position: int, stack: Array) -> Array:
    return reshaped(sliced(stack, 0, position, 1), shape_of(stack)[1:])


def blocks(items: Sequence[Any]) -> Iterator[tuple[Any, bool]]:
    """Each run of rows as one array, beside True; and each other item, beside False."""
    start = 0
    while start < len(items):
        first, stop = items[start], start + 1
        while type(first) is Row and stop < len(items) and type(row := items[stop]) is Row:
            if row.stack is not first.stack or row.position != first.position + stop - start:
                break
            stop += 1
        if type(first) is Row:
            yield first.stack[first.position : first.position + stop - start], True
        else:
            yield first, False
        start = stop
