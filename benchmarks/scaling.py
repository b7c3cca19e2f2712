"""Measure the fixed cost of a call, the disk cache, and how time grows with threads, work and ops.

Times that are compared are taken in turns, so that a change in the machine's load meets both.
"""

import argparse
import functools
import multiprocessing
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc

import numpy as np
from applications import APPLICATIONS
from compare import seconds
from systems import plain_numpy
from workloads import WORKLOADS

import nbtrace as nt

# Sizes with ten times the work, at which the data stays in one level of the caches. For programs
# that are bound by memory that is the second level, since the size of the third varies most.
TENFOLD = {
    "bias_gelu": ({"rows": 10}, {"rows": 100}),
    "layernorm": ({"rows": 12}, {"rows": 120}),
    "softmax_xent": ({"rows": 12}, {"rows": 120}),
    "black_scholes": ({"n": 30_000}, {"n": 300_000}),
    "nbody": ({"n": 1000}, {"n": 3162}),
    "heat": ({"n": 48, "steps": 6}, {"n": 48, "steps": 60}),
    "gmm": ({"n": 10_000}, {"n": 100_000}),
    "pendulum": ({"steps": 500}, {"steps": 5000}),
    "mlp": ({"batch": 128}, {"batch": 1280}),
    "lstm": ({"steps": 8}, {"steps": 80}),
    "factors": ({"ratings": 100_000}, {"ratings": 1_000_000}),
}


def step_of(name, **sizes):
    loss, params, data = (WORKLOADS | APPLICATIONS)[name][1](plain_numpy(nt.scan), **sizes)
    return functools.partial(nt.trace(nt.value_and_grad(loss)), params, *data)


def in_turns(*calls, before=lambda number: None, turns=20):
    """Each call's median time."""
    times = [[] for _ in calls]
    for _ in range(turns):
        for number, call in enumerate(calls):
            before(number)
            call()
            end = time.perf_counter() + 0.02
            while time.perf_counter() < end:
                times[number].append(seconds(call))
    return [statistics.median(own) for own in times]


def calls():
    import jax

    x = np.ones(3, np.float32)
    own, peer = nt.trace(lambda x: np.sum(x * x)), jax.jit(lambda x: jax.numpy.sum(x * x))
    on_device = jax.device_put(x)
    a, b = in_turns(lambda: own(x), lambda: peer(on_device).block_until_ready())
    print(f"A cached call of a tiny function: {a * 1e6:.1f} us, {a / b:.2f} times jax.jit's.")


def first_call():
    nt.trace(np.negative)(np.ones(3))
    step = step_of("transformer")
    print(f"{seconds(step):.2f} s, {step.func.stats.compiles} compiled")


def cache():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", "import scaling; scaling.first_call()"]
        options = {"env": os.environ | {"NBTRACE_CACHE_DIR": folder}, "cwd": sys.path[0]}
        cold, warm = (subprocess.check_output(command, text=True, **options).strip() for _ in "12")
    print(f"The first call of transformer in a new process: cold {cold}; warm {warm}.")


def threads():
    before, gains = nt.get_num_threads(), []
    for name in WORKLOADS:
        step = step_of(name)
        one, two = in_turns(step, step, before=lambda number: nt.set_num_threads(number + 1))
        gains.append(f"{name} {one / two:.2f}x")
    nt.set_num_threads(before)
    print(f"Two threads against one: {', '.join(gains)}.")


def peak_bytes(step):
    """NumPy allocates all that a program uses, and tells tracemalloc. A new pool starts empty."""
    before, held = nt.get_num_threads(), step()  # while it is held, its memory is not used again
    nt.set_num_threads(before + 1)
    nt.set_num_threads(before)
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    del held
    return peak


def memory():
    print(f"nbody with n = 4096: {peak_bytes(step_of('nbody', n=4096)) / 1e6:.1f} MB.")
    ratios = []
    for name, sizes in TENFOLD.items():
        small, large = (peak_bytes(step_of(name, **size)) for size in sizes)
        ratios.append(f"{name} {large / small:.1f}x")
    print(f"Memory for ten times the work: {', '.join(ratios)}.")


def work():
    ratios = []
    for name, sizes in TENFOLD.items():
        small, large = in_turns(*(step_of(name, **size) for size in sizes))
        ratios.append(f"{name} {large / small:.1f}x")
    print(f"Ten times the work: {', '.join(ratios)}.")


# A step of so many ops, and its first argument. The number keeps kernels from being shared.
GRAPHS = {
    "elementwise": (3, lambda x, w, i: np.sin(x) * (1 + i / 9999) + 0.1, (1000,)),
    "rows and columns": (
        5,
        lambda x, w, i: x / (1 + i / 9999) - np.tanh(x.mean(i % 2, keepdims=True)),
        (300, 200),
    ),
    "layers": (3, lambda x, w, i: np.tanh(x @ w + i / 9999), (48, 48)),
}


def longest_deafness(call):
    """Ctrl-C waits for as long as any signal's handler does, so a timer's is run throughout."""
    heard = [time.perf_counter()]
    signal.signal(signal.SIGALRM, lambda *_: heard.append(time.perf_counter()))
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    call()
    signal.setitimer(signal.ITIMER_REAL, 0)
    return np.diff([*heard, time.perf_counter()]).max()


def compile_costs(name, total):
    """Seconds, growth of the peak memory in MB, and how long Ctrl-C could have had to wait."""
    ops, step, shape = GRAPHS[name]

    def loss(w):
        return np.sum(functools.reduce(lambda x, i: step(x, w, i), range(total // ops), w))

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000

    nt.trace(np.negative)(np.ones(3))
    before, start = peak(), time.perf_counter()
    wait = longest_deafness(lambda: nt.trace(nt.value_and_grad(loss))(np.full(shape, 0.01)))
    return time.perf_counter() - start, peak() - before, wait


def graphs():
    print("Compiling 3,000 ops with their gradient against 300:")
    # A child of a server that has done nothing starts with a low peak.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        for name in GRAPHS:
            (a, small, _), (b, large, wait) = (
                pool.apply(compile_costs, (name, total)) for total in (300, 3000)
            )
            print(
                f"  {name}: {b / a:.1f}x the time ({b:.1f} s), {large / small:.1f}x the memory "
                f"({large:.0f} MB); Ctrl-C waits at most {wait:.2f} s."
            )


def nested(x, count, depth):
    """Loops within loops, none of which is unrolled or has independent steps."""
    for _ in range(count):
        x = np.sin(nested(x, count, depth - 1) if depth > 1 else x) + 0.1 * x
    return x


def nests():
    def compiling(count, depth):
        gradient = nt.grad(lambda x, count: np.sum(nested(x, count, depth)))
        return seconds(lambda: nt.inspect(gradient)(np.ones(5), count))

    print("Tracing and optimising the gradient of 8 nested loops against 4:")
    for kind, count in ("fixed", 20), ("data", np.int64(20)):
        shallow, deep = (min(compiling(count, depth) for _ in range(3)) for depth in (4, 8))
        print(f"  {deep / shallow:.1f}x the time ({deep:.2f} s) if their counts are {kind}.")


def loops():
    @nt.trace
    def spin(x, count):
        while count > 0:
            x, count = np.cos(x), count - 1
        return x

    waits = []
    for size, count in (1, 1e8), (4_000_000, 1e3):
        spin(x := np.ones(size), 1.0)
        waits.append(longest_deafness(functools.partial(spin, x, count)))
    print(f"In a compiled loop, Ctrl-C waits at most {max(waits):.2f} s.")


def main():
    functions = calls, cache, threads, memory, work, graphs, nests, loops
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="part", help=", ".join(parts))
    names = parser.parse_args().names or parts
    if unknown := {*names} - {*parts}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    os.environ["NBTRACE_CACHE_DIR"] = ""
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
