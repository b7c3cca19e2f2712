"""Time Hessians, per-example gradients and linear algebra beside JAX, and print a Markdown table.

Each measurement has a process of its own, and the two systems' results are compared.
"""

import argparse
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
from compare import median_seconds, seconds


def draw(*shape, dtype="f8"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def hessian_of_a_chain(lib, xp):
    def rosenbrock(x):
        return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return lib.hessian(rosenbrock), [draw(100)]


def hessian_of_a_regression(lib, xp):
    def loss(w, x, y):
        return xp.sum(xp.log1p((xp.tanh(x @ w) - y) ** 2)) + xp.sum(w * w) / 2

    return lib.hessian(loss), [draw(100) / 10, draw(400, 100), draw(400)]


def per_example_gradients(lib, xp):
    def loss(layers, x, y):
        for w, b in layers[:-1]:
            x = xp.tanh(x @ w + b)
        scores = x @ layers[-1][0] + layers[-1][1]
        return xp.log(xp.sum(xp.exp(scores))) - scores[y]

    shapes = [(32, 64), (64, 64), (64, 10)]
    layers = [(draw(m, n, dtype="f4") / 8, draw(n, dtype="f4")) for m, n in shapes]
    args = [layers, draw(128, 32, dtype="f4"), np.arange(128) % 10]
    return lib.vmap(lib.grad(loss), (None, 0, 0)), args


def gaussian_process(lib, xp):
    """JAX has a triangular solver, which NumPy has not."""

    def loss(logs, x, y):
        scaled = x * xp.exp(logs[2:])
        distances = xp.sum((scaled[:, None] - scaled) ** 2, -1)
        kernel = xp.exp(logs[0] - distances / 2) + xp.exp(logs[1]) * xp.eye(len(x))
        root = xp.linalg.cholesky(kernel)
        return xp.sum(lib.solve_lower(root, y) ** 2) / 2 + xp.sum(xp.log(xp.diag(root)))

    return lib.value_and_grad(loss), [draw(5) / 4, draw(500, 3), draw(500)]


def kalman_filter(lib, xp):
    def loss(params, ys):
        dynamics, sensors, logs = params

        def step(carry, y):
            mean = dynamics @ carry[0]
            spread = dynamics @ carry[1] @ dynamics.T + xp.diag(xp.exp(logs[0]))
            total = sensors @ spread @ sensors.T + xp.diag(xp.exp(logs[1]))
            gain, error = xp.linalg.solve(total, sensors @ spread).T, y - sensors @ mean
            term = error @ xp.linalg.solve(total, error) + xp.linalg.slogdet(total)[1]
            return (mean + gain @ error, spread - gain @ total @ gain.T), term / 2

        return xp.sum(lib.scan(step, (xp.zeros(4), xp.eye(4)), ys)[1])

    return lib.value_and_grad(loss), [(draw(4, 4) / 4, draw(4, 4).T, draw(2, 4)), draw(1000, 4)]


TASKS = {
    task.__name__: task
    for task in (
        hessian_of_a_chain,
        hessian_of_a_regression,
        per_example_gradients,
        gaussian_process,
        kalman_filter,
    )
}


def on_nbtrace(task):
    import nbtrace as nt

    function, args = task(SimpleNamespace(**vars(nt), solve_lower=np.linalg.solve), np)
    nt.trace(np.negative)(np.ones(3))
    compiled = nt.trace(function)
    return lambda: compiled(*args)


def on_jax(task):
    import jax

    jax.config.update("jax_enable_x64", True)

    def solve_lower(a, b):
        return jax.scipy.linalg.solve_triangular(a, b, lower=True)

    lib = SimpleNamespace(**vars(jax), scan=jax.lax.scan, solve_lower=solve_lower)
    function, args = task(lib, jax.numpy)
    jax.jit(jax.numpy.negative)(np.ones(3))
    compiled, args = jax.jit(function), jax.device_put(args)
    return lambda: jax.block_until_ready(compiled(*args))


SYSTEMS = {"nbtrace": on_nbtrace, "jax": on_jax}


def flat(tree):
    is_container = isinstance(tree, tuple | list)
    return [x for item in tree for x in flat(item)] if is_container else [np.asarray(tree)]


def measure(system, name):
    command = [sys.executable, __file__, "--measure", system, name]
    environment = os.environ | {"NBTRACE_CACHE_DIR": ""}
    return pickle.loads(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(TASKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := {*args.names} - {*TASKS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if args.measure:
        call = SYSTEMS[args.measure](TASKS[args.names[0]])
        pickle.dump((seconds(call), median_seconds(call), flat(call())), sys.stdout.buffer)
        return
    print("| Task | nbtrace | jax | Against JAX |\n|---|---|---|---|")
    for name in args.names or TASKS:
        rounds = [[measure(system, name) for system in SYSTEMS] for _ in range(args.rounds)]
        own, peer = (min(runs, key=lambda run: run[1]) for runs in zip(*rounds, strict=True))
        for got, truth in zip(own[2], peer[2], strict=True):
            error = np.sqrt(np.finfo(truth.dtype).eps) * np.abs(truth).max()
            np.testing.assert_allclose(got, truth, 0, error, strict=True)
        cells = " | ".join(f"{step * 1e3:.3g} ({first:.2f})" for first, step, _ in (own, peer))
        print(f"| {name} | {cells} | {peer[1] / own[1]:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
