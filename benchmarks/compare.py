"""Time each workload's value and gradient on nbtrace and its peers, and print a Markdown table.

Every measurement has a process of its own, so that thread pools never compete. Each result is
checked, element by element and at two points, against PyTorch in float64.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from applications import APPLICATIONS
from systems import SYSTEMS, on_torch, plain_numpy
from workloads import UNSUPPORTED, WORKLOADS

# Relative to a gradient's largest entry. In float32 a ReLU at its kink may go either way.
TOLERANCES = {"float32": 1e-3, "float64": 1e-10}

# In every other round the peers run with a malloc that keeps its pages. nbtrace never does.
TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(call):
    """Over at least a second, and at least five calls."""
    times = []
    while sum(times) < 1 or len(times) < 5:
        times += [seconds(call) for _ in range(len(times) // 8 + 1)]
    return statistics.median(times)


def clean_environment():
    """Some machines set OPENBLAS_CORETYPE, which pins NumPy to an old kernel."""
    return {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}


def verify(build, at, params):
    reference, dtype = on_torch(build, native=False, double=True), params[0].dtype
    for point in (params, [0.9 * p for p in params]):
        (value, gradients), (true_value, true_gradients) = at(point)(), reference(point)()
        for pair in zip([value, *gradients], [true_value, *true_gradients], strict=True):
            got, truth = map(np.asarray, pair)
            error = np.abs(got - truth).max() / np.abs(truth).max()
            if (got.shape, got.dtype) != (truth.shape, dtype) or not error < TOLERANCES[dtype.name]:
                sys.exit(f"wrong result: {got.dtype}{got.shape} with an error of {error:.1e}")


def measure(system, name):
    """The first call, once the system itself has started, and then the median over a second."""
    SYSTEMS[system](lambda xp: (lambda p: xp.sum(p[0] * p[0]), [], []))([np.ones(3)])()
    build = (WORKLOADS | APPLICATIONS)[name][1]
    at, params = SYSTEMS[system](build), build(plain_numpy())[1]
    call = at(params)
    result = {"first": seconds(call), "step": median_seconds(call)}
    verify(build, at, params)
    return result


def best_of_rounds(name, systems, rounds):
    row = {}
    with tempfile.TemporaryDirectory() as caches:
        env = clean_environment() | {"TORCHINDUCTOR_CACHE_DIR": caches}
        for number in range(rounds):
            for system in (s for s in systems if s not in UNSUPPORTED.get(name, ())):
                tuning = TUNED_MALLOC if number % 2 and system != "nbtrace" else {}
                command = [sys.executable, __file__, "--measure", system, name]
                output = subprocess.check_output(command, env=env | tuning, text=True)
                result = json.loads(output.splitlines()[-1])
                best = row.setdefault(system, result)
                best["step"] = min(best["step"], result["step"])
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="workload", help=", ".join(WORKLOADS))
    parser.add_argument("--peers", default=",".join(list(SYSTEMS)[1:]), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure, *args.names)))
        return
    systems = ["nbtrace", *args.peers.split(",")]
    if unknown := {*args.names} - {*WORKLOADS, *APPLICATIONS} | {*systems} - {*SYSTEMS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    print("Milliseconds a step, and in brackets the seconds of the first call.\n")
    print("| Workload |", " | ".join(systems), "| Against the best peer |")
    print("|---" * (len(systems) + 2) + "|")
    ratios = []
    for name in args.names or WORKLOADS:
        row = best_of_rounds(name, systems, args.rounds)
        cells = {s: f"{r['step'] * 1e3:.3g} ({r['first']:.2f})" for s, r in row.items()}
        own = row.pop("nbtrace")["step"]
        ratios += [min(r["step"] for r in row.values()) / own] if row else []
        line = [name, *(cells.get(s, "-") for s in systems), f"{ratios[-1]:.2f}x" if row else "-"]
        print("|", " | ".join(line), "|", flush=True)
    if ratios:
        print(
            f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x."
        )


if __name__ == "__main__":
    main()
