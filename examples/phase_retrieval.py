"""Find a telescope's wavefront from two images of a star, one in focus and one out of it.

A camera records no phase. The loss is plain NumPy in complex numbers, with an FFT from the pupil to
the image, and L-BFGS fits the phase of every pixel of the pupil.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import nbtrace as nt

DEFOCUS = np.array([0.0, 4.0])  # radians at the pupil's rim


def images(phase, pupil, radius):
    field = pupil * np.exp(1j * (phase + DEFOCUS[:, None, None] * radius**2))
    padded = (2 * len(pupil),) * 2
    return abs(np.fft.fftshift(np.fft.fft2(field, padded, norm="ortho"), axes=(1, 2))) ** 2


def misfit(flat, observed, pupil, radius):
    predicted = images(flat.reshape(pupil.shape), pupil, radius)
    return np.sum((np.sqrt(predicted + 1e-6) - np.sqrt(observed + 1e-6)) ** 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=128, help="pixels across the pupil")
    parser.add_argument("--plot", default="phase_retrieval.png", metavar="FILE")
    args = parser.parse_args()
    if args.size < 24:
        parser.error("--size must be at least 24")
    if not Path(args.plot).parent.is_dir():
        parser.error(f"there is no folder for --plot {args.plot}")

    y, x = np.mgrid[-1 : 1 : args.size * 1j, -1 : 1 : args.size * 1j]
    radius = np.hypot(x, y)
    pupil = (radius < 1) & (radius > 0.2)
    astigmatism, coma, trefoil = x * x - y * y, (3 * radius**2 - 2) * y, x**3 - 3 * x * y * y
    bump = np.exp(-((x - 0.4) ** 2 + (y + 0.4) ** 2) / 0.03)
    truth = 0.7 * astigmatism + 0.5 * coma - 0.4 * trefoil + 0.8 * bump
    observed = images(truth, pupil, radius)

    step, start = nt.trace(nt.value_and_grad(misfit)), np.zeros(pupil.size)
    fit = minimize(step, start, (observed, pupil, radius), "L-BFGS-B", jac=True)

    # No image shows a constant added to the phase.
    found = fit.x.reshape(pupil.shape)
    found += np.mean((truth - found)[pupil])
    error = np.sqrt(np.mean((found - truth)[pupil] ** 2))
    print(f"the phase varies by {truth[pupil].std():.3f} rad; the error is {error:.1e} rad")

    middle = slice(args.size - 24, args.size + 24)
    panels = {
        "in focus": np.sqrt(observed[0, middle, middle]),
        "out of focus": np.sqrt(observed[1, middle, middle]),
        "true phase": np.where(pupil, truth, np.nan),
        "retrieved phase": np.where(pupil, found, np.nan),
    }
    figure, axes = plt.subplots(1, 4, figsize=(13, 3), layout="constrained")
    for axis, (title, image) in zip(axes, panels.items(), strict=True):
        figure.colorbar(axis.imshow(image))
        axis.set(title=title, xticks=[], yticks=[])
    figure.savefig(args.plot)
    print(f"wrote {args.plot}, after {fit.nfev} gradients")


if __name__ == "__main__":
    main()
