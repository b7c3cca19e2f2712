"""Train one network on several processes or machines, each with a share of every batch.

    mpiexec -n 2 python examples/data_parallel.py

Any number of ranks that divides the batch gives the same losses.
"""

import argparse

import numpy as np
from mpi4py import MPI
from tqdm import trange

import nbtrace as nt

BATCH, HIDDEN = 240, 64


class Network:
    def __init__(self, rng):
        sizes = [(2, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, 1)]
        self.weights = [nt.tensor(rng.standard_normal(size) / size[0] ** 0.5) for size in sizes]
        self.biases = [nt.tensor(np.zeros(size[1])) for size in sizes]

    def __call__(self, x):
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            x = np.tanh(x @ weight + bias)
        return (x @ self.weights[-1] + self.biases[-1])[:, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    world = MPI.COMM_WORLD
    if BATCH % world.size:
        parser.error(f"the number of ranks must divide {BATCH}")
    nt.set_num_threads(1)  # one rank a core

    network = Network(np.random.default_rng(world.rank))
    params = nt.parameters(network)
    nt.distributed.broadcast(params)  # all start from the weights of rank 0
    gm = nt.GradManager().attach(params, callbacks=[nt.distributed.allreduce()])
    optimiser = nt.optim.AdamW(params, lr=0.01)

    @nt.trace
    def step(points, heights):
        with gm:
            value = np.mean((network(points) - heights) ** 2)
            gm.backward(value)  # leaves the mean of all ranks' gradients in .grad
        optimiser.step()
        optimiser.zero_grad()
        return value

    rng, losses = np.random.default_rng(1), []
    for number in trange(args.steps, disable=world.rank != 0):
        optimiser.lr = 0.01 * (1 - number / args.steps)
        points = rng.uniform(-2, 2, (BATCH, 2))[world.rank :: world.size].copy()
        losses.append(step(points, np.sin(2 * points[:, 0]) * np.cos(points[:, 1])).item())
    first, last = (world.allreduce(losses[at]) / world.size for at in (0, -1))
    if world.rank == 0:
        print(f"loss on {world.size} ranks: {first:.6g} at first, {last:.6g} at last")


if __name__ == "__main__":
    main()
