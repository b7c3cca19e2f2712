"""Objective functions in many styles. Each takes a vector of eight numbers."""

import itertools
import math
from dataclasses import dataclass

import numba
import numpy as np
from scipy import linalg, special, stats
from scipy.spatial.distance import cdist

RNG = np.random.default_rng(0)
SERIES, POINTS = RNG.standard_normal(60), RNG.standard_normal((20, 2))
COUNTS, WEIGHTS = RNG.poisson(3, 60), RNG.random(60).tolist()


def epidemic(p):
    def slope(y):
        s, i, _ = y
        return np.array([-p[0] * s * i, p[0] * s * i - p[1] * i, p[1] * i])

    history = [np.array([0.99, 0.01, 0.0])]
    for _ in range(50):
        y = history[-1]
        history.append(y + 0.1 * slope(y + 0.05 * slope(y)))
    return np.sum((np.array(history)[1:, 1] - SERIES[:50]) ** 2)


def binomial_tree(p):
    steps = 30
    up, rate = math.exp(p[0] / math.sqrt(steps)), p[1] / 10
    values = np.maximum(1.1 - up ** np.arange(-steps, steps + 1, 2), 0)
    for level in reversed(range(steps)):
        prices = up ** (2 * np.arange(level + 1) - level)
        held = (values[: level + 1] + values[1 : level + 2]) / 2 * math.exp(-rate / steps)
        values[: level + 1] = np.maximum(held, 1.1 - prices)
    return values[0]


def lennard_jones(p):
    atoms, energy = 3 * POINTS + np.resize(p, POINTS.shape), 0
    for i in range(len(atoms)):
        for j in range(i + 1, len(atoms)):
            r = math.sqrt(sum((atoms[i][k] - atoms[j][k]) ** 2 for k in range(2))) + 1
            if r > 4:
                continue
            energy += r**-12 - r**-6
    return energy


def kepler(p):
    total = 0.0
    for anomaly in SERIES:
        guess, iterations = anomaly, 0
        while abs(guess - p[0] * math.sin(guess) - anomaly) > 1e-13:
            guess -= (guess - p[0] * math.sin(guess) - anomaly) / (1 - p[0] * math.cos(guess))
            iterations += 1
            assert iterations < 99, "no convergence"
        total += math.cos(guess + p[1])
    return total


def cholesky_by_hand(p):
    a = np.exp(-cdist(POINTS * p[:2], POINTS * p[:2])) + np.eye(20)
    root = np.zeros_like(a)
    for i in range(20):
        for j in range(i):
            root[i, j] = (a[i, j] - root[i, :j] @ root[j, :j]) / root[j, j]
        root[i, i] = np.sqrt(a[i, i] - np.sum(root[i, :i] ** 2))
    return np.log(np.diag(root)).sum()


def gaussian_process(p):
    kernel = p[0] * np.exp(-cdist(POINTS / p[1], POINTS / p[1], "sqeuclidean"))
    kernel[np.diag_indices(20)] += p[2]
    factor = linalg.cho_factor(kernel, lower=True)
    return SERIES[:20] @ linalg.cho_solve(factor, SERIES[:20]) + np.log(np.diag(factor[0])).sum()


@dataclass
class Controller:
    gains: tuple
    integral: float = 0.0
    previous: float | None = None

    def act(self, error):
        self.integral += error
        change = 0 if self.previous is None else error - self.previous
        self.previous = error
        wanted = self.gains[0] * error + self.gains[1] * self.integral + self.gains[2] * change
        return max(-1, min(1, wanted))


def closed_loop(p):
    controller, state, log = Controller(tuple(p[:3])), {"x": 0, "v": 0}, []
    for t, target in enumerate(SERIES):
        state["v"] += 0.1 * controller.act(target - state["x"])
        state["x"] += 0.1 * state["v"]
        log.append((t / 10, state["x"]))
    times, places = np.array(log).T
    return np.trapezoid(places**2, times)


@numba.njit(parallel=False)
def _smoothed(image, strength):
    out = np.empty(image.shape)
    for i in numba.prange(image.shape[0]):
        for j in range(image.shape[1]):
            left = image[i, j - 1]  # which wraps round
            right = image[i, j + 1] if j + 1 < image.shape[1] else 0.0
            out[i, j] = math.tanh(image[i, j] + strength * (left + right))
    return out


def denoising(p):
    return np.var(_smoothed(np.outer(SERIES[:25], np.tile(p, 3)), p[0]))


def first_passage(p):
    level = 0.0
    for t, (shock, weight) in enumerate(zip(SERIES, np.array(WEIGHTS), strict=True)):
        before, level = level, level + p[0] * weight + p[1] * shock
        if level > 3 and not before > 3:
            return t + (3 - before) / (level - before)
    return level


def jacobi(p):
    u, fresh = np.zeros(30), np.zeros(30)
    for _ in itertools.count():
        fresh[1:-1] = (u[:-2] + u[2:]) / (2 + p[0]) + p[1] * SERIES[:28]
        change = np.abs(fresh - u).max()
        u, fresh = fresh, u
        if change < 1e-12:
            break
    else:
        raise RuntimeError("unreachable")
    return u @ u


def mixture(p):
    shares = special.softmax(p[:2])
    terms = [
        np.log(shares[0]) + stats.poisson.logpmf(COUNTS, 4 * p[2]),
        np.log(shares[1]) + stats.nbinom(9 * p[3], p[4]).logpmf(COUNTS),
    ]
    prior = stats.gamma.logpdf(p[2], a=2, scale=0.5) + np.log(stats.t.cdf(p[5], 3 + p[6]))
    return -special.logsumexp(terms, axis=0).sum() - prior


def markov_generator(p):
    rates = np.zeros((3, 3))
    for number, (i, j) in enumerate(itertools.permutations(range(3), 2)):
        rates[i][j] = 9 * p[number]
    rates -= np.diag(rates.sum(1))
    moves = linalg.expm(rates)
    return sum(math.log(moves[a % 3, b % 3]) for a, b in itertools.pairwise(COUNTS[:9]))


def autoregression(p):
    errors = np.zeros(len(SERIES))
    for t in range(len(SERIES)):
        recent = SERIES[max(0, t - 3) : t][::-1]
        errors[t] = WEIGHTS[t] * (SERIES[t] - np.dot(p[: len(recent)], recent))
    errors[errors < 0] *= 2
    return np.mean(errors**2)


def alignment(p):
    a, b = np.cumsum(np.tile(p, 3)) / 9, SERIES[:19]
    score = np.zeros((25, 20))
    for i, j in np.ndindex(24, 19):
        options = [score[i, j] - abs(a[i] - b[j]), score[i, j + 1] - p[0], score[i + 1, j] - p[1]]
        score[i + 1, j + 1] = max(options) if 0 < i < 20 or j % 2 else np.logaddexp.reduce(options)
    return float(score[-1, -1])


def nearest_neighbours(p):
    total = 0
    for point in POINTS * p[:2]:
        best = None
        for other in POINTS[::-1] + p[2]:
            distance = np.linalg.norm(point - other)
            if best is None or distance < best:
                best = distance
        total += best
    return total


def histogram_by_hand(p):
    bins = np.zeros(8)
    for x in special.expit(SERIES * p[0]) * 7:
        low = int(x)
        bins[low] += low + 1 - x
        bins[low + 1] += x - low
    return np.r_[bins, 1.0] @ np.append(p, 2) ** 2


PROGRAMS = [
    *(epidemic, binomial_tree, lennard_jones, kepler, cholesky_by_hand, gaussian_process),
    *(closed_loop, denoising, first_passage, jacobi, mixture, markov_generator, autoregression),
    *(alignment, nearest_neighbours, histogram_by_hand),
]
