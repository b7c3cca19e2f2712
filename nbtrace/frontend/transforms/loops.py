"""The public loops. Each is a Python loop when it runs eagerly, and one node when it is traced."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from nbtrace.control.repeat import while_
from nbtrace.control.scan import scan_over
from nbtrace.core import pytree
from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, innermost, is_concrete, is_staging, shape_of, type_of
from nbtrace.core.staging import stage
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.flow.joining import is_unbound_size
from nbtrace.frontend.flow.snapshots import traced_once
from nbtrace.frontend.tracers.context import name_of, without_stores
from nbtrace.frontend.tracers.numbers import Size, as_dim, python_size
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import (
    Packing,
    describe,
    form_of,
    is_numeric,
    lift,
    operand_shape,
    own_copies,
    released,
    result_dtype,
    same_shape,
    unpack,
    values_like,
    wrap,
)
from nbtrace.frontend.transforms.branches import truth
from nbtrace.ir import Value, guards
from nbtrace.ir.dims import Dim
from nbtrace.ir.types import INDEX
from nbtrace.ops.elementwise import add, as_dtype
from nbtrace.ops.sources import filled

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(
    step: Step, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Loop `carry, y = step(carry, x)` over the first axis of `xs`; return the carry and all `y`s.

    `init`, `xs` and `y` may be containers, and `xs` and `y` may be None. Without `xs`, `length`
    gives the number of steps. A traced scan stays a loop in the compiled code, and so does its
    gradient. There the carry must keep its structure, shapes and dtypes, except that a Python
    number in `init` takes the dtype that the step gives it.
    """
    leaves, structure = pytree.flatten(xs)
    count = _length([leaf for leaf in leaves if leaf is not None], length)
    if is_staging() or count == 0:
        return _staged(step, init, xs, count, bool(reverse))
    carry, rows, layout = init, [], pytree.flatten(init)[1]
    for i in range(guards.concrete(count))[:: -1 if reverse else 1]:
        x = pytree.unflatten(structure, [None if leaf is None else leaf[i] for leaf in leaves])
        carry, y = _pair(convert(step)(*own_copies((carry, x))))
        carry = _in_order(layout, carry)
        rows.append(own_copies(y))
    y_structure = pytree.flatten(rows[0])[1]
    columns = [pytree.leaves_like(y_structure, row) for row in (rows[::-1] if reverse else rows)]
    if any(column is None for column in columns):
        raise TypeError(located("each step of a scan must return a `y` of the same structure"))
    stacks = pytree.unflatten(y_structure, map(_stacked, zip(*columns, strict=True)))
    return released(own_copies(carry)), stacks


def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Loop `carry = body(carry)` for as long as the scalar `test(carry)` is true; return the carry.

    The carry keeps its types as a scan's does. A gradient runs the loop a second time, once its
    number of steps is known. So a body that draws random numbers cannot be differentiated.
    """
    carry, layout = init, pytree.flatten(init)[1]
    while (goes := truth(convert(test)(carry))) is True and not is_staging():
        carry = _in_order(layout, convert(body)(own_copies(carry)))
    if goes is False:
        return released(own_copies(carry))

    def step(both: tuple[Any, Any], _: None) -> tuple[Any, None]:
        with traced_once("a loop's body", test, body):
            carry = convert(body)(both[1])
            return (_flag(truth(convert(test)(carry))), carry), None

    return _staged(step, (_flag(goes), carry), None, None, False, name_of(body))[0][1]


def _flag(goes: Any) -> Any:
    return np.bool_(goes) if isinstance(goes, bool) else wrap(goes)


def fori_loop(lo: Any, hi: Any, body: Callable[[Any, Any], Any], init: Any) -> Any:
    """Loop `carry = body(i, carry)` for each `i` in `range(lo, hi)`; return the carry.

    It is a `scan` if the bounds are known while tracing, and otherwise a `while_loop`.
    """
    for bound in (lo, hi):
        kind = bound.type if isinstance(bound, Tracer) else type_of(lift(bound))
        if kind.shape or kind.dtype.kind not in "iu":
            raise TypeError(located("the bounds of fori_loop must be integers."))

    def step(both: tuple[Any, Any]) -> tuple[Any, Any]:
        i, carry = both
        with traced_once("a loop's body", body) if is_staging() else nullcontext():
            carry = convert(body)(i, carry)
        if not isinstance(i, Tracer):
            return i + 1, carry
        return wrap(add(i.value, filled(i.type, 1)), Form.WEAK), carry

    step.__name__ = name_of(body)
    start = (
        int(lo)
        if _is_known(lo) and type(lo) is not Size
        else wrap(as_dtype(lift(lo), INDEX), Form.WEAK)
    )
    if not (_is_known(lo) and _is_known(hi)):
        return while_loop(lambda both: both[0] < hi, step, (start, init))[1]
    count = as_dim(hi) - as_dim(lo)
    if not guards.at_least(count, 1):
        return released(own_copies(init))
    return scan(lambda both, _: (step(both), None), (start, init), length=python_size(count))[0][1]


def _is_known(bound: Any) -> bool:
    return (
        not isinstance(bound, Tracer) or type(bound) is Size or is_concrete(innermost(bound.value))
    )


def _in_order(layout: pytree.Structure, carry: Any) -> Any:
    """As when compiled, dicts keep the order that they have in `init`."""
    ordered = pytree.leaves_like(layout, carry)
    return carry if ordered is None else pytree.unflatten(layout, ordered)


def _stacked(ys: Sequence[Any]) -> Any:
    if ys[0] is None:
        return None
    return np.stack(ys).astype(result_dtype(*ys), copy=False)  # a Python number stays weak


def _length(arrays: Sequence[Any], length: int | None) -> Dim:
    if not all(is_numeric(array) and operand_shape(array) for array in arrays):
        message = "each leaf of a scan's `xs` must be an array with an axis (a list is a container)"
        raise ValueError(located(message))
    lengths = [operand_shape(array)[0] for array in arrays]
    lengths += [] if length is None else [as_dim(length)]
    if not lengths:
        raise ValueError(located("a scan needs `xs` or `length`"))
    if not all(guards.equal(other, lengths[0]) for other in lengths):
        found = sorted(set(map(guards.current_value, lengths)))
        raise ValueError(located(f"a scan's arrays and `length` must agree, but they give {found}"))
    if not guards.at_least(lengths[0], 0):
        raise ValueError(located("a scan's `length` must not be negative"))
    return lengths[0]


def _pair(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(located("a scan's step must return a pair: (carry, y)"))
    return result[0], result[1]


class _Promoted(BaseException):
    """A Python number in `init` has taken another type, so the step must be traced again."""


def _staged(
    step: Step, init: Any, xs: Any, length: Dim | None, reverse: bool, name: str = ""
) -> tuple[Any, Any]:
    """Without a length, the loop runs until the first leaf of its carry is false."""
    initial, carry_packing = unpack(init)
    arrays, x_packing = unpack(xs)
    x_packing = x_packing._replace(
        slots=[Form.SCALAR if s is Form.ARRAY else s for s in x_packing.slots]
    )
    slots = [i for i, slot in enumerate(carry_packing.slots) if type(slot) is Form]
    packings: list[Packing] = []

    def body(*values: Array) -> list[Array]:
        carry = carry_packing.rebuild(values[: len(initial)])
        x = x_packing.rebuild(values[len(initial) :])
        with traced_once("a loop's step", step), without_stores("a loop's step"):
            carry, y = _pair(convert(step)(carry, x))
        leaves = values_like(carry_packing, carry)
        if leaves is None:
            raise unsupported("a loop's step changes the structure of its carry.", _SAME_CARRY)
        carried = [lift(leaf) for leaf in leaves]
        forms = iter(map(form_of, leaves))
        final = [next(forms) if type(slot) is Form else slot for slot in carry_packing.slots]
        for i, (slot, old) in enumerate(zip(slots, initial, strict=True)):
            was_weak, is_weak = (form[slot] is Form.WEAK for form in (carry_packing.slots, final))
            before, after = type_of(old), type_of(carried[i])
            if is_weak and np.can_cast(after.dtype, before.dtype, "same_kind") and not before.shape:
                carried[i] = as_dtype(carried[i], before.dtype)
            elif (
                was_weak and not after.shape and np.can_cast(before.dtype, after.dtype, "same_kind")
            ):
                promotions[i] = after, final[slot]
            elif before.dtype != after.dtype or not same_shape(before.shape, after.shape):
                cause = (
                    f"a loop's step turns a carry of {describe(old)} into {describe(carried[i])}."
                )
                raise unsupported(cause, _SAME_CARRY)
        if promotions:
            raise _Promoted
        rows, y_packing = unpack(y)
        if any(slot is not None and type(slot) is not Form for slot in y_packing.slots):
            raise unsupported(
                "a scan's `y` holds something that is no array.", "Return None instead."
            )
        if any(is_unbound_size(size, outside=True) for x in rows for size in shape_of(x)):
            cause = "a scan's `y` has a size that depends on the values of its step."
            raise unsupported(cause, "Keep its shape with np.where, or join them with np.append.")
        packings[:] = (
            carry_packing._replace(slots=final) if length != 0 else carry_packing,
            y_packing,
        )
        return carried + rows

    while True:
        promotions: dict[int, Any] = {}
        try:
            if length is None:
                graph, captured = stage(name, body, [Value(type_of(x)) for x in initial])
                results = while_(*initial, *captured, body=graph, carries=len(initial))
            else:
                results = scan_over(name_of(step), body, initial, arrays, (), length, reverse)
        except _Promoted:
            for i, (promoted, form) in promotions.items():
                initial[i] = as_dtype(initial[i], promoted.dtype)
                carry_packing.slots[slots[i]] = form
        else:
            carry = packings[0].rebuild(results[: len(initial)])
            return carry, packings[1].rebuild(results[len(initial) :])


_SAME_CARRY = "Give `init` the structure, shapes and dtypes that the step returns."
