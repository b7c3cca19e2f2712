"""Formulas over elementwise ops, so that rules read like the maths.

A term is only a description. Evaluating it binds primitives (for a derivative) or emits scalars
(for a lowering), and a partial that nobody needs is never evaluated.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, bind, primitive_of, type_of
from nbtrace.ir.graph import Op, Value
from nbtrace.ir.rewriting import literal
from nbtrace.ir.types import DType, Type
from nbtrace.ops.sources import full


def _operator(name: str, reflected: bool = False) -> Callable[[Term, Any], Term]:
    def method(self: Term, other: Any) -> Term:
        return Term(Op.by_name[name], (other, self) if reflected else (self, other))

    return method


class Term:
    """An op applied to terms and Python numbers, or a value of known dtype."""

    __slots__ = ("attrs", "dtype", "op", "operands", "value")

    def __init__(
        self,
        op: Op | None,
        operands: tuple[Any, ...],
        value: Any = None,
        dtype: Any = None,
        attrs: Any = None,
    ) -> None:
        self.op, self.operands, self.value, self.dtype = op, operands, value, dtype
        self.attrs = attrs

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")

    def __neg__(self) -> Term:
        return Term(Op.by_name["negative"], (self,))

    @property
    def constant(self) -> float | None:
        """The one number in all its elements, if that is plain to see."""
        if self.dtype is not None and self.dtype.kind == "c":
            return None
        if isinstance(x := self.value, Value):
            return None if (number := literal(x)) is None else float(number)
        is_uniform = type(x) is np.ndarray and x.size and (x.size == 1 or not any(x.strides))
        return float(x.flat[0]) if is_uniform else None

    def evaluate(
        self, apply: Callable[..., Any], number: Callable[[Any], Any], dtype: DType
    ) -> Any:
        """Compute the value, once. The formula's Python numbers and casts get the `dtype`."""
        if self.dtype is None:
            assert self.op
            operands = [x if hasattr(x, "dtype") else dtype.type(x) for x in self.operands]
            values = [
                x.evaluate(apply, number, dtype) if isinstance(x, Term) else number(x)
                for x in operands
            ]
            attrs = {"dtype": dtype} if self.op.name == "cast" else self.attrs or {}
            self.value = apply(self.op, values, **attrs)
            types = (Type(x.dtype) for x in operands)
            result = self.op.infer(*types, **attrs)
            assert isinstance(result, Type)
            self.dtype = result.dtype
        return self.value


def term(array: Array) -> Term:
    return Term(None, (), array, type_of(array).dtype)


def compute(formula: Term, like: Type) -> Array:
    """Bind a formula whose arrays have the shape of `like`, and whose numbers take its dtype."""
    return formula.evaluate(
        lambda op, operands, **attrs: bind(primitive_of(op), operands, attrs)[0],
        lambda number: full(value=number, shape=like.shape),
        like.dtype,
    )
