"""Time matrix products in float64 against NumPy's, which are those of its BLAS."""

import functools
import os
import time

import numpy as np
from in_place import PAUSE_SECONDS
from scaling import in_turns

import nbtrace as nt

PRODUCTS = {
    "square": (lambda a, b: a @ b, (1500, 1500), (1500, 1500)),
    "transposed": (lambda a, b: a.T @ b, (1500, 1000), (1500, 1000)),
    "few rows": (lambda a, b: a @ b, (8, 30_000), (30_000, 2000)),
    "few columns": (lambda a, b: a @ b, (2000, 30_000), (30_000, 8)),
    "shallow": (lambda a, b: a @ b, (2000, 64), (64, 2000)),
    "symmetric": (lambda x: x.T @ x, (4000, 1000)),
    "symmetric, narrow": (lambda x: x.T @ x, (50_000, 200)),
}


def main():
    os.environ["NBTRACE_CACHE_DIR"] = ""
    print("| Product | Shapes | nbtrace, ms | NumPy, ms | Against NumPy |\n" + "|---" * 5 + "|")
    for name, (function, *shapes) in PRODUCTS.items():
        args = [*map(np.random.default_rng(0).random, shapes)]
        calls = [functools.partial(f, *args) for f in (nt.trace(function), function)]
        np.testing.assert_allclose(calls[0](), calls[1](), 1e-11)
        own, peer = in_turns(*calls, before=lambda _: time.sleep(PAUSE_SECONDS), turns=4)
        cells = ", ".join(map(str, shapes)), f"{own * 1e3:.3g}", f"{peer * 1e3:.3g}"
        print(f"| {name} | {' | '.join(cells)} | {peer / own:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
