"""The public `cond`: a Python branch if its condition is known, and one node if it is not."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.control.cond import cond as cond_primitive
from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, innermost, is_concrete, type_of
from nbtrace.core.staging import replay, stage, stage_like
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.flow.snapshots import traced_once
from nbtrace.frontend.tracers.context import without_stores
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import (
    describe,
    is_array,
    lift,
    operand_shape,
    own_copies,
    released,
    same_shape,
    unpack,
    values_like,
)
from nbtrace.ir import Graph
from nbtrace.ir.types import BOOL, DType
from nbtrace.ops.elementwise import as_dtype

_ALIKE = "Let both return the same structure, shapes and dtypes."


def truth(condition: Any) -> bool | Array:
    """A Python bool if it is known, and else a value that holds one."""
    if operand_shape(condition):
        raise TypeError(located(f"a condition must be a scalar, not {describe(lift(condition))}."))
    if isinstance(condition, Tracer) and not is_concrete(innermost(condition.value)):
        return as_dtype(condition.value, BOOL)
    return bool(condition)


def cond(
    pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` if the scalar `pred` is true, else `if_false(*operands)`.

    Only that one runs, compiled too. There both must return the same structure, shapes and dtypes,
    except that a Python number takes the other side's dtype. They get copies of the operands.
    """
    choice = truth(pred)
    if isinstance(choice, bool):
        return released(own_copies(convert(if_true if choice else if_false)(*own_copies(operands))))
    values, given = unpack(operands, is_array)
    results: list[Any] = []

    def staged(branch: Callable[..., Any]) -> tuple[Graph, list[Array]]:
        def run() -> list[Array]:
            with traced_once("a branch of cond", branch):
                tree = convert(branch)(*given.rebuild(values))
            if results and (tree := values_like(results[0], tree)) is None:
                raise unsupported("the branches of cond return different structures.", _ALIKE)
            outputs, packing = unpack(tree)
            results.append(packing)
            return outputs

        with without_stores("a branch of cond"):
            return stage(getattr(branch, "__name__", "branch"), run, [])

    (first, of_first), (second, of_second) = staged(if_true), staged(if_false)
    forms = ([slot for slot in packing.slots if type(slot) is Form] for packing in results)
    joined = [*map(_joined, first.outputs, second.outputs, *forms)]
    captured = list(dict.fromkeys(of_first + of_second))

    def closed(graph: Graph, own: list[Array]) -> Graph:
        def run(*inputs: Array) -> list[Array]:
            outputs = replay(graph, [inputs[captured.index(value)] for value in own])
            return [as_dtype(x, dtype) for x, (dtype, _) in zip(outputs, joined, strict=True)]

        return stage_like(graph.name, run, captured)

    then, otherwise = closed(first, of_first), closed(second, of_second)
    rest = (form for _, form in joined)
    slots = [next(rest) if type(slot) is Form else slot for slot in results[0].slots]
    outputs = cond_primitive(choice, *captured, then=then, otherwise=otherwise)
    return results[0]._replace(slots=slots).rebuild(outputs)


def _joined(first: Array, second: Array, *forms: Form) -> tuple[DType, Form]:
    """The dtype and the form of a result."""
    types = type_of(first), type_of(second)
    strong = [
        (type.dtype, form) for type, form in zip(types, forms, strict=True) if form is not Form.WEAK
    ]
    dtype, form = (
        strong[0] if strong else (np.result_type(*(type.dtype for type in types)), Form.WEAK)
    )
    fits = all(
        np.can_cast(type.dtype, dtype, "same_kind" if own is Form.WEAK else "no")
        for type, own in zip(types, forms, strict=True)
    )
    if not fits or not same_shape(types[0].shape, types[1].shape):
        cause = f"one branch of cond returns {describe(first)}, and the other {describe(second)}."
        raise unsupported(cause, _ALIKE)
    return dtype, Form.TENSOR if Form.TENSOR in forms else form
