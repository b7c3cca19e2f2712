"""Scalar loops, as written for numba. KERNELS[name]() gives a function and its arguments."""

import numpy as np


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def lu_elimination(matrix):
    a, n = matrix.copy(), matrix.shape[0]
    for k in range(n - 1):
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= a[i, k] * a[k, j]
    return np.sum(a * a)


def gauss_seidel(source):
    n, m = source.shape
    u = np.zeros((n, m))
    for _ in range(20):
        for i in range(1, n - 1):
            for j in range(1, m - 1):
                u[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] + source[i, j]) / 4
    return np.sum(u * u)


def triangular_solve(lower, b):
    x = np.zeros(len(b))
    for i in range(len(b)):
        total = b[i]
        for j in range(i):
            total -= lower[i, j] * x[j]
        x[i] = total / lower[i, i]
    return np.sum(x * x)


def time_warping(a, b):
    cost = np.full((len(a) + 1, len(b) + 1), 1e30)
    cost[0, 0] = 0.0
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            best = min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
            cost[i, j] = (a[i - 1] - b[j - 1]) ** 2 + best
    return cost[-1, -1]


KERNELS = {
    "lu_elimination": lambda n=150: (lu_elimination, (draw(n, n) + n * np.eye(n),)),
    "gauss_seidel": lambda n=100: (gauss_seidel, (draw(n, n + 1),)),
    "triangular_solve": lambda n=500: (triangular_solve, (draw(n, n) + n * np.eye(n), draw(n))),
    "time_warping": lambda n=300: (time_warping, (draw(n), draw(n + 50))),
}
