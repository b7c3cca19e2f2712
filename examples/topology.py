"""Find the stiffest cantilever that a given amount of material can make, and draw it.

Each square of a grid has a density. The finite-element model is plain SciPy: it assembles a sparse
matrix and calls `spsolve`. nbtrace gives the gradient through the smoothing, the assembly and the
solve.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage, sparse
from scipy.optimize import brentq
from scipy.sparse.linalg import spsolve

import nbtrace as nt

POISSON, VOID = 0.3, 1e-6  # empty space keeps a little stiffness, so that the matrix is regular
CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
MOST_CHANGE = 0.2


def element_stiffness():
    """Of a bilinear unit square in plane stress, by Gauss's rule."""
    elasticity = np.array([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]])
    total = np.zeros((8, 8))
    for point in CORNERS / np.sqrt(3):
        by_x, by_y = (CORNERS * (1 + CORNERS * point)[:, ::-1] / 2).T
        strain = np.zeros((3, 8))
        strain[0, ::2], strain[1, 1::2], strain[2, ::2], strain[2, 1::2] = by_x, by_y, by_y, by_x
        total += strain.T @ elasticity @ strain / 4
    return total / (1 - POISSON**2)


class Cantilever:
    """It is held along its left edge, and pulled down in the middle of its right one."""

    def __init__(self, height, width):
        nodes = np.arange((height + 1) * (width + 1)).reshape(height + 1, width + 1)
        corners = np.stack([nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, 1:], nodes[1:, :-1]], -1)
        unknowns = (2 * corners[..., None] + [0, 1]).reshape(-1, 8)
        self.places = np.repeat(unknowns, 8, 1).ravel(), np.tile(unknowns, 8).ravel()
        self.free = (2 * nodes[:, 1:, None] + [0, 1]).ravel()
        self.load = np.where(self.free == 2 * nodes[height // 2, -1] + 1, -1.0, 0.0)
        self.element = element_stiffness()

    def compliance(self, design):
        """The work that the load does. The cube makes densities between 0 and 1 poor value."""
        stiffness = VOID + smoothed(design).reshape(-1, 1, 1) ** 3
        matrix = sparse.coo_array(((stiffness * self.element).ravel(), self.places)).tocsc()
        return self.load @ spsolve(matrix[self.free][:, self.free], self.load)


def smoothed(design):
    return ndimage.gaussian_filter(design, 0.8)


def improved(design, gradient, volume):
    """Move material to where it gains most, at the price that keeps the volume."""
    bounds = np.maximum(design - MOST_CHANGE, 1e-3), np.minimum(design + MOST_CHANGE, 1)

    def at(log_price):
        return np.clip(design * np.sqrt(np.maximum(-gradient, 0) / np.exp(log_price)), *bounds)

    return at(brentq(lambda log_price: at(log_price).mean() - volume, -50, 50))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--height", type=int, default=40, help="in squares; it is twice as wide")
    parser.add_argument("--volume", type=float, default=0.4, help="the share that is filled")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--plot", default="topology.png", metavar="FILE")
    args = parser.parse_args()
    if not Path(args.plot).parent.is_dir():
        parser.error(f"there is no folder for --plot {args.plot}")
    if not 0.01 <= args.volume <= 0.99 or min(args.height, args.steps) < 1:
        parser.error("--volume must be from 0.01 to 0.99, and --height and --steps at least 1")

    design = np.full((args.height, 2 * args.height), args.volume)
    both = nt.trace(nt.value_and_grad(Cantilever(*design.shape).compliance))
    for step in range(args.steps):
        compliance, gradient = both(design)
        design = improved(design, gradient, args.volume)
        if step % 10 == 0 or step == args.steps - 1:
            print(f"step {step:3}: compliance {compliance:.2f}, volume {design.mean():.3f}")

    plt.imshow(smoothed(design), cmap="gray_r", origin="lower", vmin=0, vmax=1)
    plt.axis("off")
    plt.savefig(args.plot, bbox_inches="tight")
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
