"""Run one variant on a call's values, and build the result and the stores' values."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import refuse_ragged
from nbtrace.core.primitive import (
    CPU,
    CUDA,
    EVALUATE,
    Array,
    current_interpreter,
    innermost,
    is_concrete,
    on_host,
    shape_of,
)
from nbtrace.frontend.capture.arguments import Arguments, runtime_value
from nbtrace.frontend.capture.record import Capture
from nbtrace.frontend.guards.journal import objects_of_this_run
from nbtrace.frontend.guards.recorder import Values
from nbtrace.frontend.guards.stores import Computed, IfPresent, Listed, Recalled, Repeated, Stowed
from nbtrace.frontend.jit.variants import Variant
from nbtrace.frontend.tracers.tensor import Tensor, private_value
from nbtrace.frontend.tracers.tracer import Form, Tracer, in_form
from nbtrace.frontend.tracers.values import wrap
from nbtrace.ir.types import native
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import sliced
from nbtrace.runtime.call import call
from nbtrace.runtime.transfers import moved
from nbtrace.runtime.watching import is_logging, watchers
from nbtrace.runtime.writes import dense_copy


def run_variant(
    variant: Variant, arguments: Arguments, outside: Values, may_write: bool = True
) -> Any:
    """The result, and the values of the stores. If it `may_write`, some may have been made."""
    captured, program, sizes = variant.capture, variant.program, variant.sizes
    operands, values, is_plain = [], arguments.values, arguments.are_plain
    if captured.inputs or captured.stores or not is_plain:
        operands = captured.operands(arguments, outside)
        values = [x if type(x) is np.ndarray else runtime_value(x) for x in operands]
        is_plain = is_plain and not any(isinstance(x, Tracer) for x in operands)
    make: Callable[[Any, Form], Any]
    on_gpu = program.options.backend == CUDA
    is_direct = may_write and current_interpreter() is EVALUATE and not captured.captured
    is_direct = is_direct and not (on_gpu or watchers() or is_logging())
    if is_direct and (is_plain or all(type(x) is np.ndarray for x in values)):
        for _, at, _, is_private in captured.writes:
            held = 1 + any(x is values[at] for x in arguments.values[at : at + 1])
            values[at] = (
                private_value(operands[at], held) if is_private else np.asarray(operands[at])
            )
        outputs = iter(program.writing(captured.writes).runner(sizes)(*values))
        make = _fresh if is_plain else wrap
    else:
        # Under an eager gradient the whole call is one entry on the tape.
        operands = captured.operands(arguments, outside)
        borrowed = {i for i, operand in enumerate(operands) if not isinstance(operand, Tracer)}
        values = _with_copies(captured, outside, operands, values)
        values = [native(x) if type(x) is np.ndarray else x for x in values] + captured.captured
        if on_gpu and current_interpreter() is not EVALUATE:
            # What a tape saves stays on the device. Numbers go there in one copy, at each call.
            values = [x if type(x) is np.ndarray and not x.ndim else moved(x, CUDA) for x in values]
        outputs = iter(call(*values, program=program, sizes=sizes, borrowed=borrowed))
        make = functools.partial(_from_gpu, captured.device) if on_gpu else wrap
    structure, parts = captured.results
    leaves: list[Any] = []
    for part in parts:
        if (kind := type(part)) is Form:
            part = None if (output := next(outputs)) is None else make(output, part)
            if type(part) is Tensor and not part.ndim:
                part._is_scalar = True
        elif kind is Stowed:
            part = _own(make, taken_out(part, outputs), part.form)
        elif kind is Listed:
            part = listed(part, outputs, functools.partial(_own, make))
        elif kind is IfPresent:
            part = _if_present(make(next(outputs), Form.TENSOR), next(outputs))
        elif kind is Recalled:
            part = outside[part.source]
        elif kind is Computed:
            part = objects_of_this_run()[part.key]
        elif kind is Repeated:
            part = leaves[part.position]
        if home := captured.homes.get(len(leaves)):
            part = home.stored_for(part)
        leaves.append(part)
    return pytree.unflatten(structure, leaves)


def _with_copies(
    captured: Capture, outside: Any, operands: list[Any], values: list[Any]
) -> list[Any]:
    """A partial write is found by comparing with a copy, so the program must read that copy."""
    copies = {}
    for key, owner in captured.copied.items():
        outside[key] = copies[id(outside[owner])] = dense_copy(outside[owner])
    return [copies.get(id(x), value) for x, value in zip(operands, values, strict=True)]


def taken_out(part: Stowed | Form, outputs: Iterator[Array]) -> Array:
    array = next(outputs)
    for axis in part.axes if type(part) is Stowed else ():
        if not is_concrete(size := innermost(next(outputs))):
            refuse_ragged()
        array = sliced(array, axis, 0, int(on_host(size)))
    return array


def _own(make: Callable[[Any, Form], Any], part: Array, form: Form) -> Any:
    """A result must not keep its whole room alive."""
    is_view = type(part) is np.ndarray and current_interpreter() is EVALUATE
    return make(part.copy() if is_view else part, form)


def listed(part: Listed, outputs: Iterator[Array], make: Callable[[Any, Form], Any]) -> list[Any]:
    def rows(leaf: Stowed | Form) -> list[Any]:
        column, form = taken_out(leaf, outputs), leaf.form if isinstance(leaf, Stowed) else leaf
        count, *shape = shape_of(column)
        if type(column) is np.ndarray and current_interpreter() is EVALUATE:
            return [make(column[i, ...], form) for i in range(count)]
        return [make(reshaped(sliced(column, 0, i, 1), shape), form) for i in range(count)]

    columns = [rows(x) if type(x) in (Stowed, Form) else itertools.repeat(x) for x in part.leaves]
    return [pytree.unflatten(part.structure, item) for item in zip(*columns, strict=False)]


def _if_present(gradient: Tensor, presence: Array) -> Tensor | None:
    if is_concrete(known := innermost(presence)):
        return gradient if on_host(known) else None
    gradient.presence = presence
    return gradient


def _from_gpu(device: str | None, value: Array, form: Form) -> Any:
    """Only the tensors of a function that has some on the GPU stay there."""
    return wrap(value if form is Form.TENSOR and device == CUDA else moved(value, CPU), form)


def _fresh(array: np.ndarray, form: Form) -> Any:
    return Tensor(array) if form is Form.TENSOR else in_form(array, form)
