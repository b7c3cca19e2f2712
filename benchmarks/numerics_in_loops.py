"""The kernels of `numerics.py` as a numba user writes them: in loops that follow memory.

Those that are plain loops there already are not repeated.
"""

import numpy as np
from numba import prange


def jacobi_1d(a, b):
    for _ in range(200):
        for i in prange(1, len(a) - 1):
            b[i] = (a[i - 1] + a[i] + a[i + 1]) * 0.33333
        for i in prange(1, len(a) - 1):
            a[i] = (b[i - 1] + b[i] + b[i + 1]) * 0.33333


def upwind(u):
    for _ in range(400):
        old = u.copy()
        for i in prange(1, len(u)):
            u[i] = old[i] - 0.4 * (old[i] - old[i - 1])
        u[0] = u[-1]


def shallow_water(h, q):
    for _ in range(200):
        flux, hn, qn = q * q / h + 4.9 * h * h, h.copy(), q.copy()
        for i in prange(1, len(h) - 1):
            h[i] = 0.5 * (hn[i + 1] + hn[i - 1]) - 0.02 * (qn[i + 1] - qn[i - 1])
            q[i] = 0.5 * (qn[i + 1] + qn[i - 1]) - 0.02 * (flux[i + 1] - flux[i - 1])


def jacobi_2d(a, b):
    for _ in range(80):
        for i in prange(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                b[i, j] = 0.25 * (a[i, j - 1] + a[i, j + 1] + a[i - 1, j] + a[i + 1, j])
        a, b = b, a


def wave_2d(u, before, speed):
    for _ in range(80):
        for i in prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                around = u[i, j - 1] + u[i, j + 1] + u[i - 1, j] + u[i + 1, j]
                change = 0.2 * speed[i - 1, j - 1] * (around - 4 * u[i, j])
                before[i, j] = 2 * u[i, j] - before[i, j] + change
        u, before = before, u


def fdtd_2d(hz, ex, ey, source):
    n, m = hz.shape
    for t in range(len(source)):
        ey[0] = source[t]
        for i in prange(1, n):
            for j in range(m):
                ey[i, j] -= 0.5 * (hz[i, j] - hz[i - 1, j])
        for i in prange(n):
            for j in range(1, m):
                ex[i, j] -= 0.5 * (hz[i, j] - hz[i, j - 1])
        for i in prange(n - 1):
            for j in range(m - 1):
                hz[i, j] -= 0.7 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])


def burgers_2d(u, v):
    for _ in range(50):
        un, vn = u.copy(), v.copy()
        for new, old in ((u, un), (v, vn)):
            for i in prange(1, u.shape[0] - 1):
                for j in range(1, u.shape[1] - 1):
                    centre, left, above = old[i, j], old[i, j - 1], old[i - 1, j]
                    carried = un[i, j] * (centre - left) + vn[i, j] * (centre - above)
                    spread = left + above + old[i, j + 1] + old[i + 1, j] - 4 * centre
                    new[i, j] = centre - 0.1 * carried + 0.05 * spread


def gray_scott(u, v):
    un, vn = u.copy(), v.copy()
    for _ in range(60):
        for i in prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                a, b = u[i, j], v[i, j]
                of_u = u[i, j - 1] + u[i, j + 1] + u[i - 1, j] + u[i + 1, j] - 4 * a
                of_v = v[i, j - 1] + v[i, j + 1] + v[i - 1, j] + v[i + 1, j] - 4 * b
                un[i, j] = a + 0.1 * (0.16 * of_u - a * b * b + 0.06 * (1 - a))
                vn[i, j] = b + 0.1 * (0.08 * of_v + a * b * b - 0.122 * b)
        u, un, v, vn = un, u, vn, v


def zebra_relaxation(u, f):
    for _ in range(40):
        for k in range(1, 3):
            for row in prange((len(u) - k) // 2):
                i = k + 2 * row
                old = u[i].copy()
                for j in range(1, u.shape[1] - 1):
                    u[i, j] = 0.25 * (old[j - 1] + old[j + 1] + u[i - 1, j] + u[i + 1, j] - f[i, j])


def implicit_lines(u, p):
    n, m = u.shape
    for _ in range(10):
        for i in range(1, n):
            for j in range(m):
                p[i, j] = 1 / (3 - p[i - 1, j])
                u[i, j] = (u[i, j] + u[i - 1, j]) * p[i, j]
        for i in range(n - 2, -1, -1):
            for j in range(m):
                u[i, j] += p[i, j] * u[i + 1, j]


def heat_3d(a, b):
    for _ in range(30):
        for i in prange(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                for k in range(1, a.shape[2] - 1):
                    around = a[i + 1, j, k] + a[i - 1, j, k] + a[i, j + 1, k]
                    around = around + a[i, j - 1, k] + a[i, j, k + 1] + a[i, j, k - 1]
                    b[i, j, k] = 0.25 * a[i, j, k] + 0.125 * around
        a, b = b, a


def cholesky(a):
    for i in range(len(a)):
        for j in range(i + 1):
            total = a[i, j]
            for k in range(j):
                total -= a[i, k] * a[j, k]
            a[i, j] = np.sqrt(total) if i == j else total / a[j, j]


def lu(a):
    for k in range(len(a) - 1):
        for i in prange(k + 1, len(a)):
            factor = a[i, k] = a[i, k] / a[k, k]
            for j in range(k + 1, len(a)):
                a[i, j] -= factor * a[k, j]


def gram_schmidt(a, r):
    n, m = a.shape
    for k in range(m):
        r[k, k] = np.sqrt(np.sum(a[:, k] ** 2))
        a[:, k] /= r[k, k]
        r[k, k + 1 :] = 0
        for i in range(n):
            for j in range(k + 1, m):
                r[k, j] += a[i, k] * a[i, j]
        for i in prange(n):
            for j in range(k + 1, m):
                a[i, j] -= r[k, j] * a[i, k]


def householder(a):
    n, m = a.shape
    for k in range(m):
        v, w = a[k:, k].copy(), np.zeros(m - k)
        v[0] += np.sqrt(v @ v)
        scale = 2 / (v @ v)
        for i in range(n - k):
            for j in range(m - k):
                w[j] += v[i] * a[k + i, k + j]
        for i in prange(n - k):
            for j in range(m - k):
                a[k + i, k + j] -= v[i] * w[j] * scale


def levinson(y, r):
    alpha, beta, old = -r[0], 1.0, np.empty(len(y))
    y[0] = alpha
    for k in range(1, len(r)):
        beta *= 1 - alpha * alpha
        total = r[k]
        for i in range(k):
            total += r[k - 1 - i] * y[i]
            old[i] = y[i]
        alpha = -total / beta
        for i in range(k):
            y[i] += alpha * old[k - 1 - i]
        y[k] = alpha


def forward_substitution(x, lower):
    for i in range(len(x)):
        total = x[i]
        for j in range(i):
            total -= lower[i, j] * x[j]
        x[i] = total / lower[i, i]


def back_substitution(b, upper):
    for i in range(len(b) - 1, -1, -1):
        b[i] /= upper[i, i]
        for k in prange(i):
            for j in range(b.shape[1]):
                b[k, j] -= upper[k, i] * b[i, j]


def rank_k_update(c, a):
    for i in prange(len(c)):
        for j in range(i + 1):
            total = 1.2 * c[i, j]
            for k in range(a.shape[1]):
                total += 1.5 * a[i, k] * a[j, k]
            c[i, j] = total


def triangular_product(b, a):
    for i in range(len(b)):
        for k in range(i + 1, len(b)):
            for j in range(b.shape[1]):
                b[i, j] += a[k, i] * b[k, j]


def covariance(c, data):
    mean = data.sum(axis=0) / len(data)
    for k in range(len(data)):
        data[k] -= mean
    for i in prange(len(c)):
        c[i, i:] = 0
        for k in range(len(data)):
            for j in range(i, len(c)):
                c[i, j] += data[k, i] * data[k, j]
        for j in range(i, len(c)):
            c[j, i] = c[i, j] = c[i, j] / (len(data) - 1)


def floyd_warshall(d):
    for k in range(len(d)):
        for i in prange(len(d)):
            through = d[i, k]
            for j in range(len(d)):
                d[i, j] = min(d[i, j], through + d[k, j])


def knapsack(best, values, weights):
    for i in range(len(values)):
        for j in range(len(best) - 1, weights[i] - 1, -1):
            best[j] = max(best[j], best[j - weights[i]] + values[i])


def viterbi(score, transition):
    best = np.empty(len(transition))
    for t in range(1, len(score)):
        best[:] = -np.inf
        for i in range(len(best)):
            for j in range(len(best)):
                best[j] = max(best[j], score[t - 1, i] + transition[i, j])
        score[t] += best


def rank_two_update(w, a, vectors, y):
    for i in prange(len(a)):
        for j in range(len(a)):
            a[i, j] += vectors[0, i] * vectors[1, j] + vectors[2, i] * vectors[3, j]
    w += 1e-3 * (a @ (1e-3 * (y @ a) + y))
