"""The chain rule's matrix product, in which a zero may beat a NaN or an infinity."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrace.core.primitive import EVALUATE, Array, Primitive, interpreting, shape_of, type_of
from nbtrace.core.rules import Batching, Bilinear
from nbtrace.ops import elementwise as ew
from nbtrace.ops.chain import is_finite, is_nonzero
from nbtrace.ops.products import each_product, matmul, matmul_labels
from nbtrace.ops.reductions import spread, sum_
from nbtrace.ops.sampling import draw
from nbtrace.ops.terms import compute, term


def any_along(flags: Array, labels: Sequence[Any], wanted: Sequence[Any], shape: Any) -> Array:
    """Whether any is true along the axes that are not `wanted`, repeated along the new ones."""
    lost = tuple(axis for axis, label in enumerate(labels) if label not in wanted)
    new = tuple(axis for axis, label in enumerate(wanted) if label not in labels)
    return spread(sum_(flags, axes=lost) if lost else flags, new, shape)


def guarded_matmul(*factors: Array, wins: Sequence[bool], **attrs: Any) -> Array:
    """`chain_matmul` in plain ops.

    What is not finite is taken out of one factor, if all that it meets in the other is zero.
    """
    labels, safe = matmul_labels(*map(shape_of, factors), **attrs), list(factors)
    for own, other in [(own, 1 - own) for own in (0, 1) if wins[own]]:
        y = factors[other]
        counts = any_along(is_nonzero(factors[own]), labels[own], labels[other], shape_of(y))
        safe[other] = compute(ew.where(term(counts) | ew.isfinite(term(y)), term(y), 0), type_of(y))
    return matmul(*safe, **attrs)


def _chain_matmul(*factors: np.ndarray, wins: Sequence[bool], **attrs: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        if is_finite(product := matmul.evaluate(*factors, **attrs)):
            return product
        with interpreting(EVALUATE):
            return guarded_matmul(*factors, wins=wins, **attrs)


def _batch_chain_matmul(
    flags: Sequence[bool], *factors: Array, wins: Sequence[bool], **attrs: Any
) -> Array:
    product = functools.partial(chain_matmul, wins=wins)
    return each_product(flags, *factors, product=product, **attrs)


# A `matmul` in which the zeros of each factor that `wins` beat what is not finite in the other.
chain_matmul: Primitive = Primitive(
    "chain_matmul",
    infer=lambda left, right, *, wins, **attrs: matmul.infer(left, right, **attrs),
    evaluate=_chain_matmul,
    derivative=Bilinear(),
    batching=Batching(_batch_chain_matmul, selective=True),
    samples=lambda rng: [
        ([draw(rng, 2, 5, 9), draw(rng, 2, 9, 7)], {"batch": 1, "depth": 1, "wins": wins})
        for wins in [(True, False), (True, True)]
    ],
)
