"""Select the elements where a mask is true, and put them back.

The attribute `size` is the number of those elements. `passes/compaction.py` says how this is done,
unless `control/selections.py` has found that it need not be.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrace.core.errors import refuse_ragged
from nbtrace.core.primitive import Array, Primitive, shape_of
from nbtrace.core.rules import Batching, Elements, Fold, Linear, Scalars
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.loops import require
from nbtrace.ir.types import BOOL, INDEX, Type
from nbtrace.ops.sampling import Generator, draw
from nbtrace.ops.shapes import transposed


def _compressed_type(x: Type, mask: Type, *, size: Dim) -> Type:
    rank = len(mask.shape)
    require(mask == Type(BOOL, x.shape[:rank]) and rank > 0, "the mask must fit the first axes")
    return x.with_shape((size, *x.shape[rank:]))


def _expanded_type(x: Type, mask: Type) -> Type:
    require(mask.dtype == BOOL, "a mask must hold bools")
    return x.with_shape((*mask.shape, *x.shape[1:]))


def _expand(x: np.ndarray, mask: np.ndarray) -> np.ndarray:
    result = np.zeros(mask.shape + x.shape[1:], x.dtype)
    result[mask] = x
    return result


def _batch_last(
    primitive: Primitive, flags: Sequence[bool], x: Array, mask: Array, **size: Dim
) -> Any:
    """A mask covers the first axes, so the entries go along the last."""
    if flags[1]:
        refuse_ragged()
    result = primitive(transposed(x, [*range(1, len(shape_of(x))), 0]), mask, **size)
    last = len(shape_of(result)) - 1
    return transposed(result, [last, *range(last)])


def _mask(rng: Generator, *shape: int, count: int) -> np.ndarray:
    return (rng.permutation(np.prod(shape)) < count).reshape(shape)


# x[mask]
compress: Primitive = Primitive(
    "compress",
    infer=_compressed_type,
    evaluate=lambda x, mask, *, size: x[mask],
    derivative=Linear(lambda cotangent, _, x, mask, *, size: expand(cotangent, mask), drops=True),
    batching=Batching(lambda *given, **size: _batch_last(compress, *given, **size), selective=True),
    samples=lambda rng: [
        ([draw(rng, 700), _mask(rng, 700, count=300)], {"size": 300}),
        ([draw(rng, 4, 5, 9), _mask(rng, 4, 5, count=7)], {"size": 7}),
    ],
)

# Zeros, after result[mask] = x.
expand: Primitive = Primitive(
    "expand",
    infer=_expanded_type,
    evaluate=_expand,
    derivative=Linear(lambda cotangent, _, x, mask: compress(cotangent, mask, size=shape_of(x)[0])),
    batching=Batching(lambda *given: _batch_last(expand, *given), selective=True),
    samples=lambda rng: [
        ([draw(rng, 300), _mask(rng, 700, count=300)], {}),
        ([draw(rng, 7, 9), _mask(rng, 4, 5, count=7)], {}),
    ],
)

nonzero: Primitive = Primitive(
    "nonzero",
    infer=lambda mask, *, size: Type(INDEX, (size,)),
    evaluate=lambda mask, *, size: np.flatnonzero(mask),
    batching=Batching(refuse_ragged),
    samples=lambda rng: [
        ([_mask(rng, *shape, count=9)], {"size": 9}) for shape in [(9,), (30, 40)]
    ],
)


def _place(x: np.ndarray, at: np.ndarray, *, size: int) -> np.ndarray:
    result = np.zeros((size, *x.shape[at.ndim :]), x.dtype)
    result[at] = x
    return result


def _placed(
    scalars: Scalars, index: Shape, x: Elements, at: Elements, size: Dim
) -> tuple[Shape, Any]:
    rank = len(at.shape)
    return (scalars.as_index(at[index[:rank]]), *index[rank:]), x[index]


# result[at] = x, in any order. The other elements may be anything, as may places that repeat.
place = Primitive(
    "place",
    infer=lambda x, at, *, size: x.with_shape((size, *x.shape[len(at.shape) :])),
    evaluate=_place,
    lowering=Fold(None, domain=lambda x, at, *, size: x.shape, rule=_placed, in_any_order=True),
    samples=lambda rng: [([draw(rng, 21, 3), rng.permutation(21)], {"size": 21})],
)
