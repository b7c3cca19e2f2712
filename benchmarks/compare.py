"""Time each workload's value and gradient on nbtrace and its peers, and print a Markdown table.

Each system has a process of its own for each round. They take turns at each workload, so their
thread pools never compete. Each result is checked, element by element and at two points, against
PyTorch in float64.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
from applications import APPLICATIONS
from systems import SYSTEMS, on_torch, plain_numpy
from waves import WAVES
from workloads import UNSUPPORTED, WORKLOADS

SUITES = {"workloads": WORKLOADS, "applications": APPLICATIONS, "waves": WAVES}
BUILDERS = {name: entry[1] for suite in SUITES.values() for name, entry in suite.items()}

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


def chosen_names(known, description):
    """Those on the command line, or else all."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(known))
    names = parser.parse_args().names or known
    if unknown := {*names} - {*known}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    return names


def results_of(at, params):
    """The value and the gradients, at two points."""
    results = (at(point)() for point in (params, [0.9 * p for p in params]))
    return [np.array(np.asarray(x)) for value, gradients in results for x in (value, *gradients)]


def true_results(build, params):
    return results_of(on_torch(build, native=False, double=True), params)


def verify(results, truths, dtype):
    for got, truth in zip(results, truths, strict=True):
        error = np.abs(got - truth).max() / np.abs(truth).max()
        if (got.shape, got.dtype) != (truth.shape, dtype) or not error < TOLERANCES[dtype.name]:
            sys.exit(f"wrong result: {got.dtype}{got.shape} with an error of {error:.1e}")


def start(system):
    SYSTEMS[system](lambda xp: (lambda p: xp.sum(p[0] * p[0]), [], []))([np.ones(3)])()


def measure(system, name):
    """The first call, and then the median over a second; and the results."""
    build = BUILDERS[name]
    at, params = SYSTEMS[system](build), build(plain_numpy())[1]
    call = at(params)
    figures = {"first": seconds(call), "step": median_seconds(call)}
    if system == "nbtrace":
        figures |= own_figures(build)
    return figures, results_of(at, params)


def own_figures(build):
    import roofline

    import nbtrace as nt

    loss, params, data = build(plain_numpy(nt.scan))
    least, limit = roofline.bound(nt.trace(nt.value_and_grad(loss)), (params, *data))
    return {"least": least, "limit": limit}


def started_workers(stack, systems, rounds):
    """Pairs of a system and a process in which it has started."""
    caches = stack.enter_context(tempfile.TemporaryDirectory())
    env = os.environ | {
        "TORCHINDUCTOR_CACHE_DIR": f"{caches}/torch",
        "NBTRACE_CACHE_DIR": f"{caches}/nbtrace",
    }
    for number in range(rounds):
        for system in systems:
            tuning = TUNED_MALLOC if number % 2 and system != "nbtrace" else {}
            worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with mock.patch.dict(os.environ, env | tuning, clear=True):
                stack.enter_context(worker).submit(start, system).result()
            yield system, worker


def best_of_rounds(name, workers):
    params = BUILDERS[name](plain_numpy())[1]
    row, truths = {}, true_results(BUILDERS[name], params)
    for system, worker in workers:
        if system not in UNSUPPORTED.get(name, ()):
            figures, results = worker.submit(measure, system, name).result()
            verify(results, truths, params[0].dtype)
            best = row.setdefault(system, figures)
            best |= {key: min(best[key], figures[key]) for key in {"step", "least"} & {*best}}
    return row


def speedup(row):
    return (
        min(row[system]["step"] for system in row if system != "nbtrace") / row["nbtrace"]["step"]
    )


def print_row(name, row, systems):
    own = row["nbtrace"]
    cells = {system: f"{r['step'] * 1e3:.3g} ({r['first']:.2f})" for system, r in row.items()}
    ratio = f"{speedup(row):.2f}x" if len(row) > 1 else "-"
    roofline = f"{own['least'] / own['step']:.0%} ({own['limit']})"
    print(
        "|",
        " | ".join([name, *(cells.get(s, "-") for s in systems), ratio, roofline]),
        "|",
        flush=True,
    )


def print_summary(rows):
    if ratios := [speedup(row) for row in rows if len(row) > 1]:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean {mean:.2f}x, worst {min(ratios):.2f}x.")
    for peer in ("jax", "torch.compile"):
        if firsts := [row["nbtrace"]["first"] / row[peer]["first"] for row in rows if peer in row]:
            mean = statistics.geometric_mean(firsts)
            print(f"First calls take {mean:.2f} times {peer}'s, and at most {max(firsts):.2f}.")


def main():
    known = [*SUITES, *BUILDERS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(known))
    parser.add_argument("--peers", default=",".join(list(SYSTEMS)[1:]), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--json", type=Path, help="also write the figures here, for plot.py")
    args = parser.parse_args()
    systems = ["nbtrace", *filter(None, args.peers.split(","))]
    if unknown := {*args.names} - {*known} | {*systems} - {*SYSTEMS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    with ExitStack() as stack:
        print_tables(args, systems, [*started_workers(stack, systems, args.rounds)])


def print_tables(args, systems, workers):
    print("Milliseconds a step, and in brackets the seconds of the first call.")
    tables = {}
    for suite, members in SUITES.items():
        if not (names := [n for n in members if not args.names or {n, suite} & {*args.names}]):
            continue
        print("\n| Workload |", " | ".join(systems), "| Against the best peer | Of its roofline |")
        print("|---" * (len(systems) + 3) + "|")
        rows = tables[suite] = {}
        for name in names:
            rows[name] = best_of_rounds(name, workers)
            print_row(name, rows[name], systems)
            if args.json:
                args.json.write_text(json.dumps(tables, indent=1))
        print_summary(rows.values())


if __name__ == "__main__":
    main()
