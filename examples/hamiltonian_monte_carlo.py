"""Hamiltonian Monte Carlo for a logistic regression, with the whole sampler in `@numba.njit`.

The model is plain NumPy. `nt.to_numba` makes its compiled gradient a function that numba can call,
so no step of the sampler passes through Python.
"""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numba
import numpy as np

import nbtrace as nt

TRUTH = np.array([-0.5, 1.5, -1.0, 0.25])
STEP, LEAPS = 0.04, 8

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(1000), rng.standard_normal((1000, 3))])
Y = (rng.logistic(size=1000) < X @ TRUTH).astype(float)


def energy(weights):
    """The negative log posterior, under a normal prior of width 10."""
    scores = X @ weights
    return np.sum(np.logaddexp(0, scores) - Y * scores) + np.sum(weights**2) / 200


energy_and_slope = nt.to_numba(nt.value_and_grad(energy), np.zeros(4))


@numba.njit
def sample(position, count, rng):
    draws, accepted = np.empty((count, len(position))), 0
    height, slope = energy_and_slope(position)
    for draw in range(count):
        momentum = rng.standard_normal(len(position))
        total = height + np.sum(momentum**2) / 2
        step = STEP * (0.5 + rng.random())  # a fixed step can resonate with the posterior
        new_position, new_height, new_slope = position, height, slope
        for _ in range(LEAPS):
            momentum = momentum - step / 2 * new_slope
            new_position = new_position + step * momentum
            new_height, new_slope = energy_and_slope(new_position)
            momentum = momentum - step / 2 * new_slope
        if np.log(rng.random()) < total - new_height - np.sum(momentum**2) / 2:
            position, height, slope = new_position, new_height, new_slope
            accepted += 1
        draws[draw] = position
    return draws, accepted / count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=20_000)
    parser.add_argument("--plot", default="posterior.png", metavar="FILE")
    args = parser.parse_args()
    if args.draws < 10:
        parser.error("--draws must be at least 10")
    if not Path(args.plot).parent.is_dir():
        parser.error(f"there is no folder for --plot {args.plot}")

    warm_up, _ = sample(np.zeros(4), 200, rng)
    start = time.perf_counter()
    draws, rate = sample(warm_up[-1], args.draws, rng)
    each = (time.perf_counter() - start) / (args.draws * LEAPS)
    print(f"{rate:.0%} accepted, {each * 1e6:.1f} us a leapfrog step")

    figure, panels = plt.subplots(1, 4, figsize=(11, 2.5), sharey=True, layout="constrained")
    for number, (panel, own, truth) in enumerate(zip(panels, draws.T, TRUTH, strict=True)):
        print(f"weight {number}: {own.mean():.3f} +- {own.std():.3f}, truly {truth}")
        panel.hist(own, bins=40, density=True)
        panel.axvline(truth, color="black", label="truth")
        panel.set_xlabel(f"weight {number}")
    panels[0].legend()
    figure.savefig(args.plot)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
