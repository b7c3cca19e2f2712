"""One step of the chain rule, in either mode: a tangent or a cotangent times a partial."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrace.autodiff.masks import Lazy, Masked
from nbtrace.core.primitive import Array, innermost, is_staging, shape_of, type_of
from nbtrace.core.rules import KINDS, Slope
from nbtrace.ir import Value, literal, match
from nbtrace.ops import elementwise as ew
from nbtrace.ops.chain import MASK, chain, either, is_finite, is_nonzero
from nbtrace.ops.chain_matmul import any_along, chain_matmul
from nbtrace.ops.complex_parts import conjugate
from nbtrace.ops.products import Labels, contract, matmul_labels
from nbtrace.ops.reductions import broadcast
from nbtrace.ops.signs import is_nonnegative, is_positive
from nbtrace.ops.terms import Term, compute, term


def resolved(slope: Slope, varying: int) -> Slope:
    """For an op of which so many operands vary. In a pullback that is transposed it is 0: what
    seems constant there varies with the real inputs."""
    return slope._replace(flat=bool(varying)) if slope.flat_if_constant and varying < 2 else slope


def scaled(
    x: Masked, partial: Slope | Term | int, *, forwards: bool, varying: int = 2
) -> Masked | None:
    """`x` times a partial, or None if that is 0."""
    if isinstance(partial, int):
        assert partial in (-1, 0, 1)
        return x._replace(value=ew.negative(x.value)) if partial < 0 else x if partial else None
    factors = [resolved(partial, varying) if isinstance(partial, Slope) else Slope(partial)]
    while inner := factors[-1].inner:
        factors.append(inner)
    for slope in factors[:: -1 if forwards else 1]:
        is_forwards = forwards != slope.is_transposed
        if not forwards and type_of(x.value).is_complex:
            slope = slope._replace(value=conjugate(slope.value))
        x = x._replace(value=_product(x, slope, is_forwards), mask=_mask(x, slope, is_forwards))
        # The zeros of an inner cotangent may stand for entries that were dropped.
        x = x._replace(hides_nan=True) if slope.nested else x
    return x.bounded()


def _product(x: Masked, slope: Slope, forwards: bool) -> Array:
    like = type_of(x.value)
    partial = compute(slope.value, like)
    if type(x.value) is type(partial) is np.ndarray and not is_staging():
        if is_finite(product := ew.multiply(x.value, partial)):
            return product
    elif _is_ordinary_number(partial):
        return ew.multiply(x.value, partial)
    given = {kind: getattr(slope, kind) for kind in KINDS}
    conditions = {kind: compute(c, like) for kind, c in given.items() if isinstance(c, Term)}
    conditions = {kind: c for kind, c in conditions.items() if _may_hold(c)}
    if x.mask and not conditions.keys().isdisjoint(("root", "steep", "pole")):
        conditions[MASK] = x.mask()
    kinds = (*conditions, *(kind for kind, condition in given.items() if condition is True))
    # Outside a root's domain the result is NaN, and no factor of 0 makes that go away.
    beats_nan = x.hides_nan or not (slope.root or slope.steep) or bool(slope.pole)
    attrs = {"kinds": kinds, "forwards": forwards, "beats_nan": beats_nan}
    return chain(x.value, partial, *conditions.values(), **attrs)


def known_number(x: Array) -> Any:
    """The number that fills an array which nothing follows, or None."""
    if type(x) is np.ndarray:
        return x.flat[0] if x.size and not any(x.strides) else None
    if type(x) is not Value or not x.node:
        return None
    op, operands = x.node.op, x.node.operands
    if op in (ew.cast, conjugate, broadcast) and (number := known_number(*operands)) is not None:
        return number if op is broadcast else op.evaluate(number, **x.node.attrs)
    return literal(x)


def _is_ordinary_number(x: Array) -> bool:
    return bool((number := known_number(x)) and np.isfinite(number))


def _may_hold(condition: Array) -> bool:
    known = innermost(condition)
    if type(known) is np.ndarray:
        return bool(known.any())
    found = type(known) is Value and match(known, ("equal", "x", "limit"))
    if not found or found["x"].type.is_complex:
        return True
    if (limit := literal(found["limit"])) is None or limit > 0:
        return True
    return not (is_nonnegative if limit < 0 else is_positive)(found["x"])


def _mask(x: Masked, slope: Slope, forwards: bool) -> Lazy | None:
    def where(kind: Any) -> Term | None:
        return ew.equal(slope.value, 0) if kind is True else kind or None

    # What is even about this point, of something that stays there, is zero beyond second order.
    even = where(slope.even) if forwards else None
    is_zero = either(where(slope.flat), even and even & ew.equal(term(x.value), 0))
    if not is_zero or _is_ordinary_number(slope.value.value):
        return x.mask
    like = type_of(x.value)
    own = Lazy(lambda: compute(ew.invert(is_zero), like))
    return Lazy(ew.bitwise_and, x.mask, own) if x.mask else own


def contracted(
    x: Masked, factors: Sequence[Array], position: int, labels: Sequence[Labels], is_flat: bool
) -> Masked:
    """A product with `x` in place of one factor, given the labels of both and of the result.

    If `is_flat`, the zeros of the other factor stay zero.
    """
    other = factors[1 - position]
    left, right = (x.value, other) if position == 0 else (other, x.value)
    wins = (True, is_flat) if position == 0 else (is_flat, True)

    def product(*operands: Array, **attrs: int) -> Array:
        return chain_matmul(*operands, wins=wins, **attrs)

    value = contract(left, labels[0], right, labels[1], labels[2], product)
    shape = shape_of(value)

    def reaching(flags: Array, own: Labels) -> Array:
        return any_along(flags, own, labels[2], shape)

    # A whole row or column counts as one entry: to be exact would take another product.
    mask = x.mask and Lazy(lambda mask: reaching(mask, labels[position]), x.mask)
    if is_flat:
        own = Lazy(lambda: reaching(is_nonzero(other), labels[1 - position]))
        mask = Lazy(ew.bitwise_and, mask, own) if mask else own
    return x._replace(value=value, mask=mask).bounded()


def product_labels(operands: Sequence[Array], attrs: Any) -> tuple[Labels, ...]:
    return matmul_labels(
        shape_of(operands[0]), shape_of(operands[1]), attrs["batch"], attrs["depth"]
    )


def is_flat_factor(other: int, varying: Sequence[int], attrs: Any) -> bool:
    """Whether the zeros of a product's `other` factor beat an infinite tangent or cotangent."""
    return attrs["wins"][other] if "wins" in attrs else bool(varying) and other not in varying
