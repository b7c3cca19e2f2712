"""The order of the elements along the last axis. Sorted values are a gather by it."""

import numpy as np

from nbtrace.core.primitive import Primitive
from nbtrace.core.rules import Batching
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops.sampling import draw

# A stable sort of up to so many elements compares all pairs, in a kernel.
SHORT_SORT = 16

# NaNs come last. Unless it is `stable`, equal elements come in the order that NumPy gives them.
argsort: Primitive = Primitive(
    "argsort",
    infer=lambda x, *, stable: Type(INDEX, x.shape),
    evaluate=lambda x, *, stable: np.argsort(x, stable=stable),
    batching=Batching(lambda x, *, stable: argsort(x, stable=stable)),
    samples=lambda rng: [
        ([draw(rng, 5, length, dtype=dtype)], {"stable": stable})
        for length, dtype, stable in [(7, "f8", True), (9, "i1", True), (40, "f4", False)]
    ],
)
