"""Time the Python of a call on the GPU, with the driver's functions stubbed. It needs no GPU."""

import itertools
import sys
import timeit
import types

import numpy as np

import nbtrace as nt
from nbtrace.backends.cuda import adapter


class Stub:
    """Each function succeeds at once, and gives a number that suits an address or a handle."""

    def __init__(self):
        numbers = itertools.count(1 << 32, 1 << 32)
        self.cuMemAlloc = lambda size: (0, next(numbers))
        self._pinned = np.empty(1 << 22, np.uint8)
        self.cuMemHostAlloc = lambda size, flags: (0, self._pinned.ctypes.data)

    def __getattr__(self, name):
        is_function = name.startswith("cu")
        setattr(self, name, (lambda *args: (0, 9)) if is_function else Constants())
        return getattr(self, name)


class Constants(types.SimpleNamespace):
    def __getattr__(self, name):
        return 0


def loss(w, x):
    return np.sum(np.tanh(x * w) ** 2)


def main():
    ptx = adapter.Ptx(".entry kernel", True)
    sys.modules["cuda.bindings.driver"], adapter.to_ptx = Stub(), lambda *args: ptx
    w, x = (nt.tensor(np.ones(1 << 20, np.float32), device="cuda") for _ in range(2))
    both = nt.value_and_grad(loss)
    calls = {
        "One fused kernel": (nt.trace(lambda w, x: np.tanh(x * w)), w, x),
        "A value and its gradient, in three kernels": (nt.trace(both), w, x),
        "The same as a CUDA graph": (nt.trace(both, cuda_graph=True), w, x),
    }
    print("| Call | Microseconds |\n|---|---|")
    for name, (function, *args) in calls.items():
        times = timeit.repeat(lambda: function(*args), number=2000, repeat=20)  # noqa: B023
        print(f"| {name} | {np.median(times) / 2000 * 1e6:.1f} |")


if __name__ == "__main__":
    main()
