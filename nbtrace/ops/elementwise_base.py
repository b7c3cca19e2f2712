"""What an elementwise op is: its type rule, its lowering and its samples follow from little."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from nbtrace.core.forking import cached_property
from nbtrace.core.primitive import Array, Primitive, Sample, bind
from nbtrace.core.rules import (
    Batching,
    Derivative,
    Elements,
    Map,
    Partials,
    Scalars,
)
from nbtrace.ir import loops
from nbtrace.ir.dims import Shape
from nbtrace.ir.loops import require
from nbtrace.ir.types import BOOL, DType, Type
from nbtrace.ops.sampling import Generator, draw, dtypes_of
from nbtrace.ops.terms import Term

FLOAT, INTEGER, NUMBER, BITS, REAL = "f", "iu", "iuf", "biu", "biuf"
INEXACT, ARITHMETIC, ANY = "fc", "iufc", "biufc"


@dataclass(eq=False, repr=False)
class Elementwise(Primitive):
    """Called on terms, it builds a term.

    Attributes:
        formula: Its meaning in other ops. Without one it is the loop-level op of the same name.
        ulps: How far compiled results may be from the NumPy implementation's.
    """

    formula: Callable[..., Term] | None = None
    ulps: int = 4
    is_lowered: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.formula or self.name in loops.SCALAR_OPS or not self.is_lowered
        self.lowering, self.batching = Map(self._element), Batching(self)

    def __call__(self, *operands: Array, **attrs: Any) -> Array:
        if any(map(Term.__instancecheck__, operands)):
            return Term(self, operands)
        return bind(self, operands, attrs)[0]

    def _element(self, scalars: Scalars, index: Shape, *operands: Elements, **attrs: Any) -> Any:
        values = [operand[index] for operand in operands]
        return self._expand(functools.partial(scalars.apply, **attrs), values, operands[-1].dtype)

    def _expand(self, apply: Callable[..., Any], values: list[Any], dtype: DType) -> Any:
        """Compute this op by calling `apply` with the names of loop-level ops."""
        if self.formula is None:
            return apply(self.name, *values)
        dtypes = [BOOL if self.infer is where_type else dtype, *[dtype] * (len(values) - 1)]
        leaves = (Term(None, (), *pair) for pair in zip(values, dtypes, strict=True))
        return self.formula(*leaves).evaluate(
            lambda op, operands: op._expand(apply, operands, dtype),
            lambda number: apply("constant", value=number),
            dtype,
        )

    @cached_property
    def is_cheap(self) -> bool:
        """Whether computing it again costs less than storing and loading its result."""
        names = set()
        values = [None] * _arity(self.evaluate)
        self._expand(lambda name, *_, **attrs: names.add(name), values, np.dtype(float))
        return names.isdisjoint(loops.COSTS)


def _arity(evaluate: Any) -> int:
    return (
        evaluate.__code__.co_argcount
        if inspect.isfunction(evaluate)
        else getattr(evaluate, "nin", 1)
    )


def signature(
    evaluate: Callable[..., Any], kinds: str, domain: tuple[float, float], result: Any = None
) -> tuple[Callable[..., Type], Callable[[Generator], Iterator[Sample]]]:
    """The type rule and the samples of an op on arrays of the given dtype `kinds`."""
    arity = _arity(evaluate)

    def infer(*operands: Type) -> Type:
        require(len(operands) == arity and len(set(operands)) == 1, "the operands' types differ")
        require(operands[0].dtype.kind in kinds, "it does not take this kind of dtype")
        return operands[0] if result is None else Type(result, operands[0].shape)

    def samples(rng: Generator) -> Iterator[Sample]:
        for dtype in dtypes_of(kinds):
            yield [draw(rng, 21, dtype=dtype, between=domain) for _ in range(arity)], {}

    return infer, samples


def elementwise(
    name: str,
    evaluate: Callable[..., Any],
    kinds: str = FLOAT,
    *,
    partials: Callable[..., Sequence[Any]] | None = None,
    formula: Callable[..., Term] | None = None,
    result: DType | None = None,
    domain: tuple[float, float] = (-3, 3),
    ulps: int = 4,
) -> Elementwise:
    """An op on arrays of the given dtype `kinds`, whose samples lie in `domain`."""
    infer, samples = signature(evaluate, kinds, domain, result)
    derivative: Derivative | None = Partials(partials) if partials else None
    return Elementwise(name, infer, evaluate, samples, derivative, formula=formula, ulps=ulps)


def where_type(condition: Type, if_true: Type, if_false: Type) -> Type:
    require(condition == Type(BOOL, if_true.shape), "the condition must be bools of that shape")
    require(if_true == if_false, "the two sides' types differ")
    return if_true
