"""Find a hidden body from the waves that pass it, within a budget of memory.

The gradient of a simulation needs the wave at every step. Under `memory_budget`, nbtrace keeps it
at only a few, and simulates the steps between them again.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize
from tqdm import tqdm

import nbtrace as nt

BACKGROUND = 0.4  # cells a step


def record(speed, pulse):
    """What the bottom and the right edge hear of a pulse from the top and the left."""
    before, now = np.zeros_like(speed), np.zeros_like(speed)
    heard = []
    for push in pulse:
        after = np.zeros_like(speed)
        around = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2]
        curvature = around - 4 * now[1:-1, 1:-1]
        after[1:-1, 1:-1] = (2 * now - before)[1:-1, 1:-1] + speed[1:-1, 1:-1] ** 2 * curvature
        after[2, 1:-1] += push
        after[1:-1, 2] += push
        before, now = now, after
        heard.append(np.concatenate([now[-3], now[:, -3]]))
    return np.array(heard)


def misfit(speed, pulse, observed):
    roughness = np.sum(np.diff(speed, axis=0) ** 2) + np.sum(np.diff(speed, axis=1) ** 2)
    return np.sum((record(speed, pulse) - observed) ** 2) / np.sum(observed**2) + 0.01 * roughness


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=96, help="cells along each side")
    parser.add_argument("--budget", type=float, default=12, help="in megabytes")
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--plot", default="wave_inversion.png", metavar="FILE")
    args = parser.parse_args()
    if args.size < 16 or args.iterations < 1 or not args.budget > 0:
        parser.error("--size must be at least 16, and --budget and --iterations positive")
    if not Path(args.plot).parent.is_dir():
        parser.error(f"there is no folder for --plot {args.plot}")

    y, x = np.mgrid[: args.size, : args.size] / args.size
    truth = BACKGROUND + 0.05 * np.exp(-((((x - 0.6) ** 2 + (y - 0.45) ** 2) * 50) ** 2))
    phase = (np.arange(8 * args.size) - 30) / 8
    pulse = (1 - 2 * phase**2) * np.exp(-(phase**2))
    data = pulse, nt.trace(record)(truth, pulse)
    start, budget = np.full_like(truth, BACKGROUND), int(args.budget * 1e6)

    for label, limit in [("without a budget", None), ("with it", budget)]:
        report = nt.inspect(misfit, wrt=(0,), memory_budget=limit, backend="numpy")(start, *data)
        print(f"kept for the backward {label}: {report.saved_bytes / 1e6:.2f} MB")

    def flat_misfit(speed):
        return misfit(speed.reshape(truth.shape), *data)

    objective = nt.trace(nt.value_and_grad(flat_misfit), memory_budget=budget)
    with tqdm(total=args.iterations) as progress:
        fit = minimize(
            objective,
            start.ravel(),
            jac=True,
            bounds=[(0.3, 0.5)] * truth.size,
            options={"maxiter": args.iterations},
            callback=lambda _: progress.update(),
        )
    found = fit.x.reshape(truth.shape)
    print(f"error left: {np.linalg.norm(found - truth) / np.linalg.norm(start - truth):.0%}")

    figure, panels = plt.subplots(1, 2, figsize=(8, 3.5), layout="constrained")
    for panel, title, speed in zip(panels, ["truth", "found"], [truth, found], strict=True):
        image = panel.imshow(speed, vmin=BACKGROUND, vmax=truth.max())
        panel.set_title(title)
    figure.colorbar(image, label="speed")
    figure.savefig(args.plot)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
