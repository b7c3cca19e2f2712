"""The order of the elements along the last axis. Sorted values are a gather by it."""

import numpy as np

from nbtrace.core.primitive import Primitive
from nbtrace.core.rules import Batching
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops.sampling import draw

# A stable sort of up to so many elements compares all pairs, in a kernel.
SHORT_SORT = 16


def _evaluate(x: np.ndarray, *, stable: bool | None) -> np.ndarray:
    return np.argsort(x, stable=x.shape[-1] <= SHORT_SORT if stable is None else stable)


# NaNs come last. Unless it is `stable`, equal elements come in the order that NumPy gives them.
# With None it is stable where that is quicker, which the length alone decides. So ties are in the
# same order, and get the same gradients, whether or not the length was known while tracing.
argsort: Primitive = Primitive(
    "argsort",
    infer=lambda x, *, stable: Type(INDEX, x.shape),
    evaluate=_evaluate,
    batching=Batching(lambda x, *, stable: argsort(x, stable=stable)),
    samples=lambda rng: [
        ([draw(rng, 5, length, dtype=dtype)], {"stable": stable})
        for length, dtype, stable in [(7, "f8", True), (9, "i1", True), (40, "f4", False)]
    ],
)
