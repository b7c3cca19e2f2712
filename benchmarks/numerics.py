"""Numerical kernels as a NumPy user writes them: on slices, and in place.

KERNELS[name] is a function, and a function that makes its arguments. Each kernel leaves its result
in its first argument. `numerics_in_loops.py` has the same as plain loops, for numba.
"""

import numpy as np

KERNELS = {}


def kernel(*makers):
    """A maker is a function, or the shape of an array of random numbers between 0.5 and 1.5."""

    def arguments():
        rng = np.random.default_rng(0)
        return [x(rng) if callable(x) else rng.uniform(0.5, 1.5, x) for x in makers]

    def register(function):
        KERNELS[function.__name__] = function, arguments
        return function

    return register


def definite(n):
    def make(rng):
        x = rng.standard_normal((n, n))
        return x @ x.T / n + np.eye(n)

    return make


# Time-stepped stencils


@kernel(20_000, 20_000)
def jacobi_1d(a, b):
    for _ in range(200):
        b[1:-1] = (a[:-2] + a[1:-1] + a[2:]) * 0.33333
        a[1:-1] = (b[:-2] + b[1:-1] + b[2:]) * 0.33333


@kernel(20_000)
def upwind(u):
    for _ in range(400):
        u[1:] -= 0.4 * (u[1:] - u[:-1])
        u[0] = u[-1]


@kernel(10_000, 10_000)
def shallow_water(h, q):
    for _ in range(200):
        flux = q * q / h + 4.9 * h * h
        depth = 0.5 * (h[2:] + h[:-2]) - 0.02 * (q[2:] - q[:-2])
        q[1:-1] = 0.5 * (q[2:] + q[:-2]) - 0.02 * (flux[2:] - flux[:-2])
        h[1:-1] = depth


@kernel((300, 300), (300, 300))
def jacobi_2d(a, b):
    for _ in range(40):
        b[1:-1, 1:-1] = 0.25 * (a[1:-1, :-2] + a[1:-1, 2:] + a[:-2, 1:-1] + a[2:, 1:-1])
        a[1:-1, 1:-1] = 0.25 * (b[1:-1, :-2] + b[1:-1, 2:] + b[:-2, 1:-1] + b[2:, 1:-1])


@kernel((250, 250), (250, 250), (248, 248))
def wave_2d(u, previous, speed):
    now, before = u, previous
    for _ in range(80):
        around = now[1:-1, :-2] + now[1:-1, 2:] + now[:-2, 1:-1] + now[2:, 1:-1]
        change = 0.2 * speed * (around - 4 * now[1:-1, 1:-1])
        before[1:-1, 1:-1] = 2 * now[1:-1, 1:-1] - before[1:-1, 1:-1] + change
        now, before = before, now


@kernel((200, 240), (200, 240), (200, 240), 60)
def fdtd_2d(hz, ex, ey, source):
    for t in range(len(source)):
        ey[0] = source[t]
        ey[1:] -= 0.5 * (hz[1:] - hz[:-1])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


@kernel((200, 200), (200, 200))
def burgers_2d(u, v):
    for _ in range(50):
        un, vn = u.copy(), v.copy()
        for new, old in ((u, un), (v, vn)):
            centre, left, above = old[1:-1, 1:-1], old[1:-1, :-2], old[:-2, 1:-1]
            carried = un[1:-1, 1:-1] * (centre - left) + vn[1:-1, 1:-1] * (centre - above)
            spread = left + above + old[1:-1, 2:] + old[2:, 1:-1] - 4 * centre
            new[1:-1, 1:-1] = centre - 0.1 * carried + 0.05 * spread


def laplacian(z):
    return z[1:-1, :-2] + z[1:-1, 2:] + z[:-2, 1:-1] + z[2:, 1:-1] - 4 * z[1:-1, 1:-1]


@kernel((200, 200), (200, 200))
def gray_scott(u, v):
    for _ in range(60):
        a, b = u[1:-1, 1:-1], v[1:-1, 1:-1]
        reaction, of_u, of_v = a * b * b, laplacian(u), laplacian(v)
        a += 0.1 * (0.16 * of_u - reaction + 0.06 * (1 - a))
        b += 0.1 * (0.08 * of_v + reaction - 0.122 * b)


@kernel((300, 300), (300, 300))
def zebra_relaxation(u, f):
    for _ in range(40):
        for k in (1, 2):
            around = u[k:-1:2, :-2] + u[k:-1:2, 2:] + u[k - 1 : -2 : 2, 1:-1] + u[k + 1 :: 2, 1:-1]
            u[k:-1:2, 1:-1] = 0.25 * (around - f[k:-1:2, 1:-1])


@kernel((100, 100), (100, 100))
def gauss_seidel(u, f):
    for _ in range(20):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j + 1] + f[i, j] + u[i, j - 1])


@kernel((200, 200), (200, 200))
def implicit_lines(u, p):
    for _ in range(10):
        for i in range(1, len(u)):
            p[i] = 1 / (3 - p[i - 1])
            u[i] = (u[i] + u[i - 1]) * p[i]
        for i in range(len(u) - 2, -1, -1):
            u[i] += p[i] * u[i + 1]


@kernel((50, 50, 50), (50, 50, 50))
def heat_3d(a, b):
    for _ in range(15):
        for old, new in ((a, b), (b, a)):
            around = old[2:, 1:-1, 1:-1] + old[:-2, 1:-1, 1:-1] + old[1:-1, 2:, 1:-1]
            around = around + old[1:-1, :-2, 1:-1] + old[1:-1, 1:-1, 2:] + old[1:-1, 1:-1, :-2]
            new[1:-1, 1:-1, 1:-1] = 0.25 * old[1:-1, 1:-1, 1:-1] + 0.125 * around


# Factorisations


@kernel(definite(250))
def cholesky(a):
    for j in range(len(a)):
        a[j, j] = np.sqrt(a[j, j] - a[j, :j] @ a[j, :j])
        a[j + 1 :, j] = (a[j + 1 :, j] - a[j + 1 :, :j] @ a[j, :j]) / a[j, j]


@kernel(definite(200))
def lu(a):
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


@kernel((300, 100), (100, 100))
def gram_schmidt(a, r):
    for k in range(a.shape[1]):
        r[k, k] = np.sqrt(a[:, k] @ a[:, k])
        a[:, k] /= r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = a[:, k] @ a[:, j]
            a[:, j] -= r[k, j] * a[:, k]


@kernel((300, 120))
def householder(a):
    for k in range(a.shape[1]):
        v = a[k:, k].copy()
        v[0] += np.sqrt(v @ v)
        a[k:, k:] -= np.outer(v, v @ a[k:, k:]) * (2 / (v @ v))


@kernel(100_000, 100_000, 100_000, 100_000)
def tridiagonal(d, a, b, c):
    b += 3
    for i in range(1, len(d)):
        w = a[i] / b[i - 1]
        b[i] -= w * c[i - 1]
        d[i] -= w * d[i - 1]
    d[-1] /= b[-1]
    for i in range(len(d) - 2, -1, -1):
        d[i] = (d[i] - c[i] * d[i + 1]) / b[i]


@kernel(1500, lambda rng: 0.3 * rng.uniform(-1, 1, 1500) / np.arange(1, 1501))
def levinson(y, r):
    alpha, beta = -r[0], 1.0
    y[0] = alpha
    for k in range(1, len(r)):
        beta *= 1 - alpha * alpha
        alpha = -(r[k] + r[:k][::-1] @ y[:k]) / beta
        y[:k] += alpha * y[:k][::-1]
        y[k] = alpha


# Triangular updates


@kernel(1000, definite(1000))
def forward_substitution(x, lower):
    for i in range(len(x)):
        x[i] = (x[i] - lower[i, :i] @ x[:i]) / lower[i, i]


@kernel((200, 150), definite(200))
def back_substitution(b, upper):
    for i in range(len(b) - 1, -1, -1):
        b[i] /= upper[i, i]
        b[:i] -= upper[:i, i : i + 1] * b[i]


@kernel((150, 150), (150, 120))
def rank_k_update(c, a):
    for i in range(len(c)):
        c[i, : i + 1] *= 1.2
        for k in range(a.shape[1]):
            c[i, : i + 1] += 1.5 * a[i, k] * a[: i + 1, k]


@kernel((130, 160), (130, 130))
def triangular_product(b, a):
    for i in range(len(b)):
        for j in range(b.shape[1]):
            b[i, j] += a[i + 1 :, i] @ b[i + 1 :, j]


@kernel((200, 200), (300, 200))
def covariance(c, data):
    data -= data.mean(axis=0)
    for i in range(len(c)):
        c[i, i:] = data[:, i] @ data[:, i:] / (len(data) - 1)
        c[i:, i] = c[i, i:]


# Tables of dynamic programming


@kernel((400, 450), 400, 450)
def time_warping(cost, a, b):
    for i in range(1, len(a)):
        for j in range(1, len(b)):
            best = min(cost[i - 1, j], cost[i - 1, j - 1], cost[i, j - 1])
            cost[i, j] = (a[i] - b[j]) ** 2 + best


@kernel(lambda rng: rng.uniform(0.1, 10, (180, 180)))
def floyd_warshall(d):
    for k in range(len(d)):
        d[:] = np.minimum(d, d[:, k : k + 1] + d[k])


@kernel(10_000, 300, lambda rng: rng.integers(1, 400, 300))
def knapsack(best, values, weights):
    for i in range(len(values)):
        w = weights[i]
        best[w:] = np.maximum(best[w:], best[: len(best) - w] + values[i])


@kernel((1000, 48), (48, 48))
def viterbi(score, transition):
    for t in range(1, len(score)):
        score[t] += np.max(score[t - 1][:, None] + transition, axis=0)


# Chains of products with vectors


@kernel(600, (800, 600))
def normal_equations(x, a):
    for _ in range(10):
        x -= 1e-6 * ((a @ x) @ a)


@kernel(500, definite(500), 500)
def conjugate_gradient(x, a, b):
    r = b - a @ x
    p, size = r.copy(), r @ r
    for _ in range(15):
        q = a @ p
        step = size / (p @ q)
        x += step * p
        r -= step * q
        size, before = r @ r, size
        p[:] = r + size / before * p


@kernel(800, (800, 800), (4, 800), 800)
def rank_two_update(w, a, vectors, y):
    a += np.outer(vectors[0], vectors[1]) + np.outer(vectors[2], vectors[3])
    w += 1e-3 * (a @ (1e-3 * (y @ a) + y))
