"""The public `scan`: a Python loop when it runs eagerly, and one node when it is traced."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.control.scan import scan_over
from nbtrace.core import pytree
from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, is_staging, type_of
from nbtrace.frontend.context import followed, without_stores
from nbtrace.frontend.conversion import (
    Packing,
    describe,
    form_of,
    is_numeric,
    lift,
    operand_shape,
    result_dtype,
    same_shape,
    unpack,
    values_like,
)
from nbtrace.frontend.numbers import as_dim
from nbtrace.frontend.outside.watch import Watch
from nbtrace.frontend.tracer import Form
from nbtrace.ir import guards
from nbtrace.ir.dims import Dim
from nbtrace.ops.elementwise import as_dtype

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
        with without_stores("a scan's step"):
            return _staged(followed(step), init, xs, count, bool(reverse))
    carry, rows, layout = init, [], pytree.flatten(init)[1]
    for i in range(guards.concrete(count))[:: -1 if reverse else 1]:
        x = pytree.unflatten(structure, [None if leaf is None else leaf[i] for leaf in leaves])
        carry, y = _pair(step(_copied(carry), x))
        if (ordered := pytree.leaves_like(layout, carry)) is not None:
            carry = pytree.unflatten(layout, ordered)  # as compiled: dicts keep init's order
        rows.append(_copied(y))
    y_structure = pytree.flatten(rows[0])[1]
    columns = [pytree.leaves_like(y_structure, row) for row in (rows[::-1] if reverse else rows)]
    if any(column is None for column in columns):
        raise TypeError(located("each step of a scan must return a `y` of the same structure"))
    return carry, pytree.unflatten(y_structure, map(_stacked, zip(*columns, strict=True)))


def _copied(tree: Any) -> Any:
    """A step may write to its carry, but that reaches neither `init` nor an earlier `y`."""
    is_array = (Form.ARRAY, Form.TENSOR)
    return pytree.tree_map(
        lambda x: x.copy() if is_numeric(x) and form_of(x) in is_array else x, tree
    )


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


def _staged(step: Step, init: Any, xs: Any, length: Dim, reverse: bool) -> tuple[Any, Any]:
    initial, carry_packing = unpack(init)
    arrays, x_packing = unpack(xs)
    x_packing = x_packing._replace(
        slots=[Form.SCALAR if s is Form.ARRAY else s for s in x_packing.slots]
    )
    slots = [i for i, slot in enumerate(carry_packing.slots) if type(slot) is Form]
    packings: list[Packing] = []
    watch = Watch([("step", step)])

    def body(*values: Array) -> list[Array]:
        carry = carry_packing.rebuild(values[: len(initial)])
        carry, y = _pair(step(carry, x_packing.rebuild(values[len(initial) :], "a scan's `xs`")))
        if changed := watch.change() or watch.drawn_from():
            cause = f"a scan's step changes `{changed}`, but it is traced only once."
            raise unsupported(cause, "Put what changes in the carry.")
        leaves = values_like(carry_packing, carry)
        if leaves is None:
            raise unsupported("a scan's step changes the structure of its carry.", _SAME_CARRY)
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
                    f"a scan's step turns a carry of {describe(old)} into {describe(carried[i])}."
                )
                raise unsupported(cause, _SAME_CARRY)
        if promotions:
            raise _Promoted
        rows, y_packing = unpack(y)
        if any(slot is not None and type(slot) is not Form for slot in y_packing.slots):
            raise unsupported(
                "a scan's `y` holds something that is no array.", "Return None instead."
            )
        packings[:] = (
            carry_packing._replace(slots=final) if length != 0 else carry_packing,
            y_packing,
        )
        return carried + rows

    while True:
        promotions: dict[int, Any] = {}
        try:
            name = getattr(step, "__name__", "step")
            results = scan_over(name, body, initial, arrays, (), length, reverse)
        except _Promoted:
            for i, (promoted, form) in promotions.items():
                initial[i] = as_dtype(initial[i], promoted.dtype)
                carry_packing.slots[slots[i]] = form
        else:
            carry = packings[0].rebuild(results[: len(initial)])
            return carry, packings[1].rebuild(results[len(initial) :])


_SAME_CARRY = "Give `init` the structure, shapes and dtypes that the step returns."
