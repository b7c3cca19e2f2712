"""How small and how large a dim can get while the program runs."""

from collections.abc import Callable

from nbtrace.ir import dims
from nbtrace.ir.dims import Call, Dim, Expr, Factor, Variable


def loop_index(count: Dim, name: str = "t") -> Expr:
    """A new symbol from 0 to `count - 1`. The count may be negative: then there is no step."""
    return dims.from_variable(Variable(name, 0, dims.estimate(count) // 2, count - 1))


def unknowns(*sizes: Dim) -> list[Variable]:
    """The loop indices and the late sizes among their symbols, the innermost last."""
    found = (variable for variable in dims.symbols(*sizes) if variable.most is not None)
    return sorted(found, key=lambda variable: variable.order)


def indices(*sizes: Dim) -> list[Variable]:
    return [variable for variable in unknowns(*sizes) if not variable.is_late]


Varying = Callable[[Dim], list[Variable]]  # one of those two, or what `only` gives


def only(index: Variable) -> Varying:
    """For bounds over the steps of one loop, which may depend on the loops around it."""
    return lambda dim: [index] * (index in dims.symbols(dim))


def lowest(dim: Dim, over: Varying = indices) -> Dim:
    return -highest(-dim, over)


def highest(dim: Dim, over: Varying = indices) -> Dim:
    """A bound without those symbols. It is exact for a dim that is linear in them."""
    if not (own := over(dim)):
        return dim
    for monomial, scale in dims.terms(dim).items():
        call = monomial[0] if len(monomial) == 1 else None
        if isinstance(call, Call) and over(dims.from_factor(call)):
            rest = dim - scale * dims.from_factor(call)
            if call.function == "max":
                sides = (highest(rest + scale * side, over) for side in (call.left, call.right))
                return (dims.maximum if scale > 0 else dims.minimum)(*sides)
            if isinstance(call.right, int) and scale % call.right == 0:
                dividend = call.left - (call.right - 1) * (scale < 0)
                return highest(rest + scale // call.right * dividend, over)
    index = own[-1]
    slope = dims.stride(dim, index)
    assert index.most is not None
    if slope is not None and (dims.is_nonnegative(slope) or dims.is_nonnegative(-slope)):
        extreme = index.most * dims.is_nonnegative(slope)
        return highest(dims.substitute(dim, {index: extreme}), over)
    return dims.total(_term(*term, over)[1] for term in dims.terms(dim).items())


def _term(monomial: tuple[Factor, ...], scale: int, over: Varying) -> tuple[Dim, Dim]:
    """By interval arithmetic, which loses what the terms have in common."""
    low: Dim = scale
    high: Dim = scale
    for factor in monomial:
        a, b, c, d = (x * y for x in (low, high) for y in _interval(factor, over))
        low = dims.minimum(dims.minimum(a, b), dims.minimum(c, d))
        high = dims.maximum(dims.maximum(a, b), dims.maximum(c, d))
    return low, high


def _interval(factor: Factor, over: Varying) -> tuple[Dim, Dim]:
    dim = dims.from_factor(factor)
    if isinstance(factor, Variable) or factor.function == "max" or not over(dim):
        return lowest(dim, over), highest(dim, over)
    low, high = lowest(factor.left, over), highest(factor.left, over)
    if over(factor.right):
        return dims.minimum(low, 0), dims.maximum(high, 0)
    return low // factor.right, high // factor.right
