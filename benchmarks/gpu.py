"""Time each workload's value and gradient on a GPU, beside PyTorch, and print a Markdown table.

All arrays are on the device beforehand. Each result is checked against PyTorch in float64.
"""

import argparse
import statistics

from compare import median_seconds, seconds, verify
from systems import plain_numpy, to_torch, torch_problem
from workloads import UNSUPPORTED, WORKLOADS

import nbtrace as nt

# So many steps are queued before the device is waited for, as in a training loop.
STEPS = 10


def on_nbtrace(build, cuda_graph=False):
    loss, _, data = build(plain_numpy(nt.scan))
    step = nt.trace(nt.value_and_grad(loss), cuda_graph=cuda_graph)
    data = [nt.tensor(array, device="cuda") for array in data]

    def at(params):
        params = [nt.tensor(array, device="cuda") for array in params]
        return lambda: step(params, *data)

    return at


def on_torch(build, device="cuda", mode=None):
    import torch

    loss, _, data = torch_problem(build, native=True)
    loss = torch.compile(loss, fullgraph=True, dynamic=False, mode=mode) if mode else loss
    data = [array.to(device) for array in data]

    def at(params):
        params = [to_torch(array).to(device).requires_grad_() for array in params]

        def call():
            torch.compiler.cudagraph_mark_step_begin()
            value = loss(params, *data)
            return value.detach(), torch.autograd.grad(value, params)

        return call

    return at


OWN = {"nbtrace": on_nbtrace, "nbtrace, graph": lambda build: on_nbtrace(build, cuda_graph=True)}
PEERS = {
    "torch": on_torch,
    "torch.compile": lambda build: on_torch(build, mode="default"),
    "torch.compile, graph": lambda build: on_torch(build, mode="reduce-overhead"),
}


def measure(system, build, wait):
    """The seconds of a step, and of the first. `wait` returns once the device is idle."""
    at, params = system(build), build(plain_numpy())[1]
    call = at(params)

    def steps(count=STEPS):
        for _ in range(count):
            call()
        wait()

    def fetching(point):
        value, gradients = at(point)()
        return lambda: (value.to("cpu"), [gradient.to("cpu") for gradient in gradients])

    first = seconds(lambda: steps(1))
    steps()
    step = median_seconds(steps) / STEPS
    verify(build, fetching, params)
    return step, first


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(WORKLOADS))
    names = parser.parse_args().names or [*WORKLOADS]
    if unknown := {*names} - {*WORKLOADS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    try:
        nt.tensor(0.0, device="cuda")
    except nt.DeviceError as error:
        parser.exit(1, f"{error}\n")
    import torch

    if not torch.cuda.is_available():
        parser.exit(1, "This build of PyTorch cannot use the GPU.\n")
    torch.backends.cudnn.allow_tf32 = False  # nbtrace computes float32 in float32
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}.")
    print("Milliseconds a step, and in brackets the seconds of the first call.\n")
    print("| Workload |", " | ".join(OWN | PEERS), "| Against the best peer |")
    print("|---" * (len(OWN | PEERS) + 2) + "|")
    ratios = {}
    for name in names:
        group, build = WORKLOADS[name]
        row = {
            label: measure(system, build, torch.cuda.synchronize)
            for label, system in (OWN | PEERS).items()
            if label.partition(",")[0] not in UNSUPPORTED.get(name, ())
        }
        own, peer = (min(row[label][0] for label in side if label in row) for side in (OWN, PEERS))
        ratios.setdefault(group, []).append(peer / own)
        cells = {label: f"{step * 1e3:.3g} ({first:.2f})" for label, (step, first) in row.items()}
        listed = " | ".join(cells.get(label, "-") for label in OWN | PEERS)
        print(f"| {name} | {listed} | {peer / own:.2f}x |", flush=True)
    for group, own in ratios.items():
        print(f"\nGeometric mean of the {group} workloads: {statistics.geometric_mean(own):.2f}x.")


if __name__ == "__main__":
    main()
