"""Time eight models as plain loops against the same on whole arrays, with their gradients."""

import functools
import math
import os
import statistics

import numpy as np
from compare import chosen_names
from scaling import in_turns

import nbtrace as nt

MODELS = {}
rng = np.random.default_rng(0)


def model(build):
    """`build()` gives the loops, the array form, and their arguments."""
    MODELS[build.__name__] = build
    return build


@model
def k_means():
    def loops(centres, points):
        total = 0.0
        for i in range(len(points)):
            best = math.inf
            for k in range(len(centres)):
                distance = 0.0
                for d in range(points.shape[1]):
                    distance += (points[i, d] - centres[k, d]) ** 2
                if distance < best:
                    best = distance
            total += best
        return total

    def arrays(centres, points):
        return np.sum((points[:, None] - centres) ** 2, axis=2).min(axis=1).sum()

    return loops, arrays, (rng.normal(size=(32, 8)), rng.normal(size=(5000, 8)))


@model
def layer():
    def loops(w, x):
        out = np.zeros((len(x), w.shape[1]))
        for i in range(len(x)):
            for j in range(w.shape[1]):
                for k in range(len(w)):
                    out[i, j] += x[i, k] * w[k, j]
        return np.sum(np.tanh(out))

    def arrays(w, x):
        return np.sum(np.tanh(x @ w))

    return loops, arrays, (rng.normal(size=(60, 50)), rng.normal(size=(400, 60)))


@model
def decay_curves():
    def loops(rates, observed):
        total = 0.0
        for i in range(len(observed)):
            y = 1.0
            for t in range(observed.shape[1]):
                y += 0.01 * y * (rates[i] - y)
                total += (y - observed[i, t]) ** 2
        return total

    def arrays(rates, observed):
        y, total = np.ones(len(observed)), 0.0
        for t in range(observed.shape[1]):
            y += 0.01 * y * (rates - y)
            total += np.sum((y - observed[:, t]) ** 2)
        return total

    return loops, arrays, (rng.uniform(1, 2, 1000), rng.uniform(1, 2, (1000, 200)))


@model
def pair_potential():
    def loops(x):
        energy = 0.0
        for i in range(len(x)):
            for j in range(len(x)):
                squared = np.sum((x[i] - x[j]) ** 2)
                if i != j and squared < 9:
                    energy += math.exp(-squared) / (0.1 + squared)
        return energy

    def arrays(x):
        squared = np.sum((x[:, None] - x) ** 2, axis=2)
        counts = (squared < 9) & ~np.eye(len(x), dtype=bool)
        return np.sum(np.where(counts, np.exp(-squared) / (0.1 + squared), 0))

    return loops, arrays, (rng.uniform(0, 8, (500, 3)),)


@model
def choice_model():
    def loops(beta, features, chosen):
        total = 0.0
        for i in range(len(features)):
            utilities = features[i] @ beta
            top = -math.inf
            for u in utilities:
                top = max(top, u)
            weight = 0.0
            for u in utilities:
                weight += math.exp(u - top)
            total += top + math.log(weight) - utilities[chosen[i]]
        return total

    def arrays(beta, features, chosen):
        utilities = features @ beta
        top = utilities.max(axis=1)
        weights = np.exp(utilities - top[:, None]).sum(axis=1)
        return np.sum(top + np.log(weights) - utilities[np.arange(len(chosen)), chosen])

    data = rng.normal(size=(3000, 20, 6)), rng.integers(0, 20, 3000)
    return loops, arrays, (rng.normal(size=6), *data)


@model
def option_paths():
    def loops(p, noise):
        total = 0.0
        for path in noise:
            price, peak = 1.0, 1.0
            for z in path:
                price *= math.exp(p[0] + p[1] * z)
                peak = max(peak, price)
            total += peak - price
        return total / len(noise)

    def arrays(p, noise):
        price, peak = np.ones(len(noise)), np.ones(len(noise))
        for z in noise.T:
            price = price * np.exp(p[0] + p[1] * z)
            peak = np.maximum(peak, price)
        return np.mean(peak - price)

    return loops, arrays, (np.array([0.001, 0.02]), rng.normal(size=(2000, 100)))


@model
def censored_regression():
    def loops(beta, x, y):
        total = 0.0
        for i in range(len(y)):
            z = y[i] - x[i] @ beta
            if y[i] > 1:
                total += math.log(1 + math.exp(z)) + 0.1 * np.sum(np.tanh(x[i] * beta))
            elif y[i] < -1:
                total += math.log(1 + math.exp(-z))
            else:
                total += 0.5 * z * z
        return total

    def arrays(beta, x, y):
        z = y - x @ beta
        high = np.log(1 + np.exp(z)) + 0.1 * np.tanh(x * beta).sum(axis=1)
        return np.sum(np.where(y > 1, high, np.where(y < -1, np.log(1 + np.exp(-z)), 0.5 * z * z)))

    return (
        loops,
        arrays,
        (rng.normal(size=16), rng.normal(size=(20_000, 16)), rng.normal(size=20_000)),
    )


@model
def warp_energy():
    def warp(point, w):
        return point + 0.1 * np.tanh(w @ point)

    def loops(w, points):
        total = 0.0
        for point in points:
            total += (np.linalg.det(nt.jacobian(warp)(point, w)) - 1) ** 2
        return total

    def arrays(w, points):
        slopes = 1 - np.tanh(points @ w.T) ** 2
        return np.sum((np.linalg.det(np.eye(3) + 0.1 * slopes[:, :, None] * w) - 1) ** 2)

    return loops, arrays, (rng.normal(size=(3, 3)), rng.normal(size=(10_000, 3)))


def main():
    names = chosen_names(MODELS, __doc__)
    os.environ["NBTRACE_CACHE_DIR"] = ""
    print("| Model | Loops, ms | Arrays, ms | Ratio |\n" + "|---" * 4 + "|")
    ratios = []
    for name in names:
        *forms, args = MODELS[name]()
        calls = [functools.partial(nt.trace(nt.value_and_grad(f)), *args) for f in forms]
        (value, gradient), (_, expected) = (call() for call in calls)
        np.testing.assert_allclose(value, forms[1](*args), 1e-9)
        np.testing.assert_allclose(gradient, expected, 0, 1e-9 * abs(expected).max())
        loops, arrays = in_turns(*calls, turns=6)
        ratios.append(loops / arrays)
        print(
            f"| {name} | {loops * 1e3:.3g} | {arrays * 1e3:.3g} | {ratios[-1]:.2f}x |", flush=True
        )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x.")


if __name__ == "__main__":
    main()
