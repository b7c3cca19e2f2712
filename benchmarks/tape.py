"""What a compiled call keeps for its backward, and the time of a training step, beside PyTorch.

Saved bytes count each buffer once, inputs included. PyTorch runs eagerly, and counts with the
better of its two forms: with its fused operators, and without. A step is the forward, the backward
and an SGD update. Each workload is timed in one process for nbtrace and another for PyTorch.
"""

import argparse
import json
import statistics
import subprocess
import sys

from compare import median_seconds
from systems import plain_numpy, torch_problem
from workloads import WORKLOADS

# So small that the parameters stay where the workload puts them.
RATE = 1e-12

# A ratio of saved bytes counts as no less than this in the mean.
LEAST_RATIO = 0.1


def with_nbtrace(build, timed):
    import nbtrace as nt

    loss, params, data = build(plain_numpy(nt.scan))
    row = {"bytes": nt.inspect(loss, wrt=(0,))(params, *data).saved_bytes}
    params, data = [nt.tensor(p) for p in params], [nt.tensor(d) for d in data]
    gm, optimiser = nt.GradManager().attach(params), nt.optim.SGD(params, RATE)

    def step_with(forward):
        def step():
            with gm:
                gm.backward(forward(params, *data))
            optimiser.step()
            optimiser.zero_grad()

        return step

    steps = step_with(loss), step_with(nt.trace(loss)), nt.trace(step_with(loss))
    return row | {"seconds": [(step(), median_seconds(step))[1] for step in steps if timed]}


def with_torch(build, timed):
    import torch

    def saved_bytes(native):
        loss, params, data = torch_problem(build, native)
        buffers = {}

        def note(tensor):
            buffers[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss([p.requires_grad_() for p in params], *data)
        return sum(buffers.values())

    loss, params, data = torch_problem(build, native=True)
    optimiser = torch.optim.SGD([p.requires_grad_() for p in params], RATE)

    def step():
        loss(params, *data).backward()
        optimiser.step()
        optimiser.zero_grad()

    seconds = [(step(), median_seconds(step))[1]] if timed else []
    return {"bytes": min(saved_bytes(True), saved_bytes(False)), "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="workload", help=", ".join(WORKLOADS))
    parser.add_argument("--bytes-only", action="store_true")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := {*args.names} - {*WORKLOADS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if args.measure:
        measure = {"nbtrace": with_nbtrace, "torch": with_torch}[args.measure]
        print(json.dumps(measure(WORKLOADS[args.names[0]][1], not args.bytes_only)))
        return
    columns = ["Workload", "Saved, KB", "PyTorch, KB", "Ratio"]
    columns += [] if args.bytes_only else ["Eager, ms", "Partly traced", "Wholly traced", "PyTorch"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    ratios = []
    for name in args.names or WORKLOADS:
        command = [sys.executable, __file__, name, *["--bytes-only"] * args.bytes_only, "--measure"]
        ours, theirs = (
            json.loads(subprocess.check_output([*command, system]))
            for system in ("nbtrace", "torch")
        )
        ratios.append(ours["bytes"] / theirs["bytes"])
        cells = [
            name,
            *(f"{row['bytes'] / 1e3:,.1f}" for row in (ours, theirs)),
            f"{ratios[-1]:.2f}",
        ]
        cells += [f"{seconds * 1e3:.3g}" for seconds in ours["seconds"] + theirs["seconds"]]
        print("|", " | ".join(cells), "|", flush=True)
    mean = statistics.geometric_mean(max(ratio, LEAST_RATIO) for ratio in ratios)
    print(f"\nSaved bytes: geometric mean {mean:.2f}x, worst {max(ratios):.2f}x.")


if __name__ == "__main__":
    main()
