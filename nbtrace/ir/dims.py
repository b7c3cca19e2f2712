"""Sizes and indices: an int, or a polynomial over symbols in canonical form.

A symbol is bound by an input's shape, by a loop's index or by a node. Equal polynomials are equal
objects, and one without symbols is a plain int. A remainder is written `a - b * (a // b)`, so an
index that a reshape takes apart cancels back into one piece when its address is computed.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

_serials = itertools.count()

# What a cost model assumes of an unknown size, at least: long enough to vectorise and to matter.
NOMINAL_SIZE = 256

# More than any size, and than the steps of any loop.
UNBOUNDED = 1 << 62


class Variable:
    """The identity of a symbol. Its value is never below `least`, if that is given.

    Cost models take it to be `typical`. A loop's index has a `most`, which `bounds` reads. So has
    a size that `is_late`, which only the running program finds.
    """

    __slots__ = ("is_late", "least", "most", "name", "order", "typical")

    def __init__(self, name: str, least: int | None, typical: int, most: Dim | None = None) -> None:
        self.name, self.least, self.typical, self.most = name, least, typical, most
        self.order, self.is_late = (0, next(_serials)), False


class Call(NamedTuple):
    """A factor that is no polynomial: `//` or `max` of two dims."""

    function: str
    left: Dim
    right: Dim

    @property
    def order(self) -> tuple[Any, ...]:
        return (1, self.function, _order(self.left), _order(self.right))


Factor = Variable | Call
Monomial = tuple[Factor, ...]


class Expr:
    """A polynomial with at least one symbol. It has no order: see `guards` for comparisons."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self.symbols: frozenset[Variable] = frozenset().union(
            *(_factor_symbols(factor) for monomial in terms for factor in monomial)
        )

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of the symbolic size {self} needs a guard")

    def __repr__(self) -> str:
        return format_dim(self, lambda variable: variable.name)

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        total = dict(self.terms)
        for monomial, coefficient in terms(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return _from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        total: dict[Monomial, int] = {}
        for (first, a), (second, b) in itertools.product(self.terms.items(), terms(other).items()):
            monomial = first + second
            if first and second:
                monomial = tuple(sorted(monomial, key=lambda factor: factor.order))
            total[monomial] = total.get(monomial, 0) + a * b
        return _from_terms(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: int) -> Dim:
        return other - self * (other // self)


Dim = int | Expr
Shape = tuple[Dim, ...]


def symbol(name: str, least: int | None = 0, seen: int = 0) -> Expr:
    """A new symbol. Its name is only for printing, and a value that was `seen` for estimates."""
    return from_factor(Variable(name, least, max(seen, NOMINAL_SIZE)))


def late_symbol(most: Dim, typical: int = NOMINAL_SIZE) -> Expr:
    own = Variable("k", 0, typical, most)
    own.is_late = True
    return from_factor(own)


def from_variable(variable: Variable) -> Expr:
    return from_factor(variable)


def variable(dim: Expr) -> Variable:
    """The identity of a dim that is a bare symbol."""
    (only,) = dim.symbols
    return only


def is_symbol(dim: Dim) -> bool:
    return len(symbols(dim)) == 1 and terms(dim) == {tuple(symbols(dim)): 1}


def terms(dim: Dim) -> dict[Monomial, int]:
    if isinstance(dim, Expr):
        return dim.terms
    return {(): dim} if dim else {}


def symbols(*dims: Dim) -> frozenset[Variable]:
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Expr)))


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def total(dims: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for dim in dims:
        result = result + dim
    return result


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def round_up(a: Dim, multiple: int) -> Dim:
    return ceil_divide(a, multiple) * multiple


def maximum(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(a - b):
        return a
    return b if is_nonnegative(b - a) else from_factor(Call("max", a, b))


def minimum(a: Dim, b: Dim) -> Dim:
    return -maximum(-a, -b)


def lower_bound(dim: Dim) -> int | None:
    """A value that `dim` is never below, if one is evident."""
    bound = 0
    for monomial, coefficient in terms(dim).items():
        for least in map(_factor_bound, monomial):
            if least is None or coefficient < 0 or (least < 0 and len(monomial) > 1):
                return None
            coefficient *= least
        bound += coefficient
    return bound


def is_nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` is evident for every value of its symbols. False means unknown."""
    bound = lower_bound(dim)
    return bound is not None and bound >= 0


def fold(dim: Dim, lookup: Callable[[Variable], Any], calls: Mapping[str, Any]) -> Any:
    """Compute `dim` in any arithmetic, given its symbols' values and its `//` and `max`."""
    result: Any = 0
    for monomial, coefficient in terms(dim).items():
        term: Any = coefficient
        for factor in monomial:
            if isinstance(factor, Variable):
                term = term * lookup(factor)
            else:
                sides = (fold(side, lookup, calls) for side in (factor.left, factor.right))
                term = term * calls[factor.function](*sides)
        result = result + term
    return result


def substitute(dim: Dim, values: Mapping[Variable, Dim]) -> Dim:
    if not isinstance(dim, Expr) or dim.symbols.isdisjoint(values):
        return dim
    return fold(dim, lambda v: values[v] if v in values else from_factor(v), _CALLS)


def evaluate(dim: Dim, values: Mapping[Variable, int]) -> int:
    return fold(dim, values.__getitem__, _CALLS)


def estimate(dim: Dim) -> int:
    """A plausible magnitude, for cost models only."""
    if isinstance(dim, int):
        return abs(dim)
    return abs(fold(dim, lambda variable: variable.typical, _CALLS)) or NOMINAL_SIZE


def stride(dim: Dim, along: Variable) -> Dim | None:
    """How much `dim` grows when a symbol grows by one; None unless it is linear in that symbol."""
    slope: dict[Monomial, int] = {}
    for monomial, coefficient in terms(dim).items():
        rest = tuple(factor for factor in monomial if factor is not along)
        if len(monomial) - len(rest) > 1 or any(along in _factor_symbols(f) for f in rest):
            return None
        if len(rest) < len(monomial):
            slope[rest] = coefficient
    return _from_terms(slope)


def flat_index(index: Iterable[Dim], shape: Iterable[Dim]) -> Dim:
    """The position of an element in row-major order."""
    position: Dim = 0
    for entry, size in zip(index, shape, strict=True):
        position = position * size + entry
    return position


def unravel(position: Dim, shape: Shape) -> Shape:
    """The inverse of `flat_index`."""
    index = []
    for size in reversed(shape[1:]):
        quotient = _floor_divide(position, size)
        index.append(position - size * quotient)
        position = quotient
    return (position, *reversed(index)) if shape else ()


def format_dim(dim: Dim, name: Callable[[Variable], str]) -> str:
    def operand(side: Dim) -> str:
        text = format_dim(side, name)
        return text if text.isalnum() else f"({text})"

    def factor_text(factor: Factor) -> str:
        if isinstance(factor, Variable):
            return name(factor)
        if factor.function == "max":
            return f"max({format_dim(factor.left, name)},{format_dim(factor.right, name)})"
        return f"({operand(factor.left)}//{operand(factor.right)})"

    text = ""
    for monomial, coefficient in sorted(terms(dim).items(), key=_term_order):
        parts = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
        text += "-+"[coefficient > 0] + "*".join(parts + [factor_text(f) for f in monomial])
    return text.removeprefix("+") or "0"


def _floor_divide(a: Dim, b: Dim) -> Dim:
    """Divisors are sizes or positive steps. One of zero belongs to an empty array: no matter."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else 0
    if a == b:
        return 1
    whole: dict[Monomial, int] = {}
    rest = dict(terms(a))
    if len(terms(b)) == 1:
        ((divisor, scale),) = terms(b).items()
        for monomial, coefficient in terms(a).items():
            quotient = _without(monomial, divisor)
            if quotient is not None and coefficient % scale == 0:
                whole[quotient] = rest.pop(monomial) // scale
    remainder = _from_terms(rest)
    if remainder == 0 or b == 0:
        return _from_terms(whole)
    if isinstance(remainder, int) and isinstance(b, int):
        return _from_terms(whole) + remainder // b
    return _from_terms(whole) + from_factor(Call("//", remainder, b))


_CALLS = {"//": _floor_divide, "max": maximum}


def _without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in divisor:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def from_factor(factor: Factor) -> Expr:
    return Expr({(factor,): 1})


def _from_terms(all_terms: dict[Monomial, int]) -> Dim:
    kept = {monomial: coefficient for monomial, coefficient in all_terms.items() if coefficient}
    return Expr(kept) if any(kept) else kept.get((), 0)


def _factor_symbols(factor: Factor) -> Iterable[Variable]:
    return (factor,) if isinstance(factor, Variable) else symbols(factor.left, factor.right)


@functools.lru_cache(4096)
def _factor_bound(factor: Factor) -> int | None:
    if isinstance(factor, Variable):
        return factor.least
    left, right = lower_bound(factor.left), lower_bound(factor.right)
    if factor.function == "max":
        return max((bound for bound in (left, right) if bound is not None), default=None)
    if left is None or left < 0:
        return None
    return left // factor.right if isinstance(factor.right, int) else 0


def _term_order(term: tuple[Monomial, int]) -> tuple[Any, ...]:
    monomial, coefficient = term
    return (not monomial, [factor.order for factor in monomial], coefficient)


def _order(dim: Dim) -> list[Any]:
    return sorted(map(_term_order, terms(dim).items()))
