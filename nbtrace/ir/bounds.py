"""How small and how large a dim can get while the loops around it run."""

from nbtrace.ir import dims
from nbtrace.ir.dims import Call, Dim, Expr, Factor, Variable


def loop_index(count: Dim, name: str = "t") -> Expr:
    """A new symbol from 0 to `count - 1`. The count may be negative: then there is no step."""
    return dims.from_variable(Variable(name, 0, dims.estimate(count) // 2, count - 1))


def indices(*sizes: Dim) -> list[Variable]:
    """The loop indices among their symbols, the innermost last."""
    found = (variable for variable in dims.symbols(*sizes) if variable.most is not None)
    return sorted(found, key=lambda variable: variable.order)


def lowest(dim: Dim) -> Dim:
    return -highest(-dim)


def highest(dim: Dim) -> Dim:
    """A bound without loop indices. It is exact for a dim that is linear in them."""
    if not (own := indices(dim)):
        return dim
    for monomial, scale in dims.terms(dim).items():
        if len(monomial) == 1 and isinstance(call := monomial[0], Call) and _varies(call):
            rest = dim - scale * dims.from_factor(call)
            if call.function == "max":
                sides = (highest(rest + scale * side) for side in (call.left, call.right))
                return (dims.maximum if scale > 0 else dims.minimum)(*sides)
            if isinstance(call.right, int) and scale % call.right == 0:
                return highest(
                    rest + scale // call.right * (call.left - (call.right - 1) * (scale < 0))
                )
    index = own[-1]
    slope = dims.stride(dim, index)
    assert index.most is not None
    if slope is not None and (dims.is_nonnegative(slope) or dims.is_nonnegative(-slope)):
        return highest(dims.substitute(dim, {index: index.most * dims.is_nonnegative(slope)}))
    return dims.total(_term(monomial, scale)[1] for monomial, scale in dims.terms(dim).items())


def _varies(factor: Factor) -> bool:
    return bool(indices(dims.from_factor(factor)))


def _term(monomial: tuple[Factor, ...], scale: int) -> tuple[Dim, Dim]:
    """By interval arithmetic, which loses what the terms have in common."""
    low: Dim = scale
    high: Dim = scale
    for factor in monomial:
        a, b, c, d = (x * y for x in (low, high) for y in _interval(factor))
        low = dims.minimum(dims.minimum(a, b), dims.minimum(c, d))
        high = dims.maximum(dims.maximum(a, b), dims.maximum(c, d))
    return low, high


def _interval(factor: Factor) -> tuple[Dim, Dim]:
    if isinstance(factor, Variable) or factor.function == "max" or not _varies(factor):
        dim = dims.from_factor(factor)
        return lowest(dim), highest(dim)
    low, high = lowest(factor.left), highest(factor.left)
    if indices(factor.right):
        return dims.minimum(low, 0), dims.maximum(high, 0)
    return low // factor.right, high // factor.right
