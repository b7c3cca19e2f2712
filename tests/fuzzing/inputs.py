"""A program's arguments, as recipes that can be followed again and at other sizes."""

from typing import NamedTuple

import numpy as np
from function_samples import FIXED

LAYOUTS = ["c"] * 6 + ["fortran", "strided", "reversed", "swapped", "unaligned"]
FLOATS, COMPLEX = ["f4", "f8"], ["c8", "c16"]
OTHER_DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]

# Around what is unrolled, the widths of vectors and of their multiples, tiles and panels; and long
# enough for threads.
SIZES = [
    *[2, 3, 4, 5, 6, 7, 8, 9] * 3,
    *[0, 1, 1, 1, 13, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 67, 127, 129, 133, 257, 1025, 4099],
]

# What degenerate programs differentiate, and their data, which hold NaN, 0 and -inf.
PARAMETERS = ["normal", "normal", "zeros", "zeros", "repeated", "repeated", "unit"]
DATA = {"gaps": np.nan, "times": 0.0, "logits": -np.inf}


class Input(NamedTuple):
    """`values` names a kind of contents, or is the size of the axis that it indexes."""

    shape: tuple
    dtype: str
    values: str | int
    layout: str
    seed: int

    def grown(self, by):
        def size(n):
            return n + by if n > 1 else n

        values = size(self.values) if isinstance(self.values, int) else self.values
        return self._replace(shape=tuple(map(size, self.shape)), values=values)

    def array(self):
        x = np.asarray(self._contents(np.random.default_rng(self.seed))).astype(self.dtype)
        if self.layout == "swapped":
            return x.astype(x.dtype.newbyteorder())
        if self.layout == "c" or not x.ndim:
            return x
        if self.layout == "unaligned":
            return np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)
        if self.layout == "strided":
            return np.repeat(x, 2, -1)[..., ::2]
        return np.asfortranarray(x) if self.layout == "fortran" else x[::-1].copy()[::-1]

    def _contents(self, rng):
        shape, dtype = self.shape, np.dtype(self.dtype)
        if isinstance(self.values, int):
            return rng.integers(-self.values, max(self.values, 1), shape)
        if self.values == "increasing":
            return np.cumsum(rng.uniform(0.5, 1.5, shape)) * 4 / max(shape[0], 1) - 2
        if self.values in FIXED:
            return rng.choice(FIXED[self.values].ravel(), shape)
        if self.values == "unit":
            return rng.uniform(0.1, 0.9, shape)
        x = rng.standard_normal(shape)
        if dtype.kind == "c":
            x = x + 1j * rng.standard_normal(shape)
        if self.values in DATA:
            is_hit = rng.random(shape) < rng.choice([0, 0.15])
            is_hit.flat[rng.integers(x.size)] = True
            return np.where(is_hit, DATA[self.values], abs(x) if self.values == "times" else x)
        if self.values == "zeros":
            return np.where(rng.random(shape) < rng.choice([0.3, 0.3, 1]), 0, x)
        if self.values == "repeated" and x.ndim:
            return x[rng.integers(0, max(len(x) - 1, 1), len(x))]
        if self.values == "identity":
            shared = rng.choice([0, 0.3, 0.5])
            return (
                (1 - shared) * np.eye(len(x)) + shared + rng.choice([0, 0, 2]) * np.diag(x[0] > 0)
            )
        if self.values == "definite":
            return x @ x.conj().mT + shape[-1] * np.eye(shape[-1])
        if dtype.kind == "b":
            return x > 0
        if dtype.kind in "fc":
            special = [0.0, -0.0, 1, -1, 0.5, 2, np.inf, -np.inf, np.nan, 1e-30, 1e15, -90, 800]
        else:
            x = np.rint(4 * (abs(x) if dtype.kind == "u" else x)).astype(dtype)
            special = [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max, ~dtype.type(0)]
        if self.values == "special":
            is_special = rng.random(shape) < rng.choice([0.5, 2 / (1 + np.size(x))])
            return np.where(is_special, rng.choice(np.array(special, dtype), shape), x)
        return x
