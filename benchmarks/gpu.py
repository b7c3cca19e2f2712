"""Time each workload's value and gradient on a GPU, beside JAX and PyTorch, as a Markdown table.

Arrays are on the device beforehand, and times are between events there. Each result is checked
against PyTorch in float64. Compiling takes most of the time, so each workload has a process, and
they compile side by side. Once all are ready, they are timed one at a time.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time

from compare import results_of, true_results, verify
from systems import jax_step, plain_numpy, to_torch, torch_problem
from workloads import UNSUPPORTED, WORKLOADS

import nbtrace as nt

# So many steps are queued before the device is waited for, as in a training loop.
STEPS = 10

# A system is timed for so long, and the median counts.
TIMED_SECONDS = 0.25


# Sizes that fill a GPU, and outgrow its cache. The small workloads stay as they are.
SIZES = {
    "bias_gelu": {"rows": 16_384, "width": 2048},
    "layernorm": {"rows": 32_768},
    "softmax_xent": {"rows": 32_768},
    "black_scholes": {"n": 8_000_000},
    "nbody": {"n": 4096},
    "heat": {"n": 2048},
    "gmm": {"n": 200_000},
    "mlp": {"batch": 4096},
    "lstm": {"batch": 512},
    "transformer": {"batch": 64},
    "convnet": {"batch": 512},
}


def between_events(work):
    """The seconds that the device takes. nbtrace's stream is ordered with PyTorch's default one."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


# A system turns a workload into `at`, and `at(params)` is the call to time.


def on_nbtrace(build, cuda_graph=False):
    loss, _, data = build(plain_numpy(nt.scan))
    step = nt.trace(nt.value_and_grad(loss), cuda_graph=cuda_graph)
    data = [nt.tensor(array, device="cuda") for array in data]
    return lambda params: functools.partial(
        step, [nt.tensor(array, device="cuda") for array in params], *data
    )


def on_jax(build):
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")  # not TF32
    step, data = jax_step(build)
    return lambda params: functools.partial(step, jax.device_put(params), *data)


def on_torch(build, device="cuda", mode=None):
    import torch

    torch.backends.cudnn.allow_tf32 = False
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


OWN = {"nbtrace": on_nbtrace, "nbtrace, graph": functools.partial(on_nbtrace, cuda_graph=True)}
PEERS = {
    "jax": on_jax,
    "torch": on_torch,
    "torch.compile": functools.partial(on_torch, mode="default"),
    "torch.compile, graph": functools.partial(on_torch, mode="reduce-overhead"),
}


def prepare(system, build, seconds=between_events):
    """Compile and check a system. Returns a function that gives the seconds of one of its steps."""
    at, params = system(build), build(plain_numpy())[1]
    call = at(params)

    def steps():
        for _ in range(STEPS):
            value = call()[0]
        if hasattr(value, "block_until_ready"):  # JAX has a stream of its own
            value.block_until_ready()

    def fetching(point):
        value, gradients = at(point)()
        value, *gradients = (x.to("cpu") if hasattr(x, "to") else x for x in (value, *gradients))
        return lambda: (value, gradients)

    def measure():
        times = [seconds(steps)]
        while sum(times) < TIMED_SECONDS or len(times) < 3:
            times.append(seconds(steps))
        return statistics.median(times) / STEPS

    steps()
    verify(results_of(fetching, params), true_results(build, params), params[0].dtype)
    return measure


def serve(name, peers, cores, pipe):
    """A workload's process: it says that it is ready, awaits its turn, and sends its figures."""
    with cores:
        build = functools.partial(WORKLOADS[name][1], **SIZES.get(name, {}))
        systems = OWN | {label: PEERS[label] for label in peers}
        ready = {}
        for label, system in systems.items():
            if label.partition(",")[0] not in UNSUPPORTED.get(name, ()):
                start = time.perf_counter()
                ready[label] = prepare(system, build)
                print(
                    f"{name}, {label}: checked in {time.perf_counter() - start:.0f} s", flush=True
                )
    pipe.send(None)
    pipe.recv()
    pipe.send({label: measure() for label, measure in ready.items()})


def rows(names, peers):
    """Each workload's name with its figures. One whose process has failed is left out."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    cores, processes = context.Semaphore(os.cpu_count()), []
    for name in names:
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(name, peers, cores, theirs)))
        processes[-1].start()
        theirs.close()
    for name in names:
        try:
            pipes[name].recv()
        except EOFError:
            del pipes[name]
    for name, process in zip(names, processes, strict=True):
        if name in pipes:
            pipes[name].send(None)
            yield name, pipes[name].recv()
        process.join()  # so that its exit disturbs no other


def print_table(figures, labels):
    print("\nMilliseconds a step.\n")
    print("| Workload |", " | ".join(labels), "| Against the best peer |")
    print("|---" * (len(labels) + 2) + "|")
    ratios = {}
    for name, row in figures.items():
        own, peer = (min(row[label] for label in side if label in row) for side in (OWN, PEERS))
        ratios.setdefault(WORKLOADS[name][0], []).append(peer / own)
        cells = " | ".join(f"{row[label] * 1e3:.3g}" if label in row else "-" for label in labels)
        print(f"| {name} | {cells} | {peer / own:.2f}x |")
    for group, own in ratios.items():
        print(f"\nGeometric mean of the {group} workloads: {statistics.geometric_mean(own):.2f}x.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(WORKLOADS))
    names = [*dict.fromkeys(parser.parse_args().names or WORKLOADS)]
    if unknown := {*names} - {*WORKLOADS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    try:
        nt.tensor(0.0, device="cuda")
    except nt.DeviceError as error:
        parser.exit(1, f"{error}\n")
    # The processes share the GPU's memory and the cores.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    import jax
    import torch

    if not torch.cuda.is_available():
        parser.exit(1, "This build of PyTorch cannot use the GPU.\n")
    peers = [label for label in PEERS if label != "jax" or jax.default_backend() == "gpu"]
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        figures = dict(rows(names, peers))
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, JAX {jax.__version__}.")
    print_table(figures, [*OWN, *peers])
    if failed := [name for name in names if name not in figures]:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
