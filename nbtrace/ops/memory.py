"""Ops that speak of the caller's memory. They join a graph only when it is compiled."""

import numpy as np

from nbtrace.core.primitive import Primitive
from nbtrace.core.rules import View
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ops.sampling import draw

# Its second operand, which the caller will store in the first. If it `is_whole`, the function has
# assigned to every element.
write_back = Primitive(
    "write_back",
    infer=lambda argument, new, *, is_whole: new,
    evaluate=lambda argument, new, *, is_whole: new,
    samples=lambda rng: [([draw(rng, 21), draw(rng, 21)], {"is_whole": True})],
)


def _position(index: Shape, *_: Shape, offset: Dim, strides: Shape, shape: Shape) -> Shape:
    return (offset + dims.total(i * stride for i, stride in zip(index, strides, strict=True)),)


# result[i, j] = flat[offset + i * strides[0] + j * strides[1]]
strided = Primitive(
    "strided",
    infer=lambda flat, *, offset, strides, shape: flat.with_shape(shape),
    evaluate=lambda flat, *, offset, strides, shape: np.lib.stride_tricks.as_strided(
        flat[offset:], shape, [stride * flat.strides[0] for stride in strides], writeable=False
    ),
    lowering=View(_position),
    samples=lambda rng: [([draw(rng, 90)], {"offset": 4, "strides": (-1, 8), "shape": (5, 11)})],
)
