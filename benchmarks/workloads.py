"""The benchmark's workloads: scalar losses written once, as a NumPy user would write them.

A workload takes an array namespace `xp` and returns `(loss, params, data)`. The timed job is the
value of `loss(params, *data)` and its gradient with respect to every array in `params`.
`xp` is NumPy's interface plus `erf`, `scan` (the signature of `jax.lax.scan`), `windows`
(`sliding_window_view`) and `native`, which holds a framework's own fused operators, or None.
"""

from itertools import pairwise

import numpy as np

WORKLOADS = {}
UNSUPPORTED = {
    "pendulum": ("torch.compile", "torch.compile-plain"),  # unrolled; no result in 150 s
}


def workload(group):
    def register(build):
        WORKLOADS[build.__name__] = (group, build)
        return build

    return register


def normal(seed, dtype, *shapes, scale=1.0):
    rng = np.random.default_rng(seed)
    return [(scale * rng.standard_normal(shape)).astype(dtype) for shape in shapes]


def gelu(xp, x):
    if xp.native:
        return xp.native.gelu(x, approximate="tanh")
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def layer_norm(xp, x, gain, bias):
    if xp.native:
        return xp.native.layer_norm(x, x.shape[-1:], gain, bias)
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    variance = xp.mean(centred * centred, axis=-1, keepdims=True)
    return centred / xp.sqrt(variance + 1e-5) * gain + bias


def logsumexp(xp, x):
    top = xp.amax(x, axis=-1, keepdims=True)
    return xp.log(xp.sum(xp.exp(x - top), axis=-1)) + top[..., 0]


def cross_entropy(xp, logits, labels):
    if xp.native:
        return xp.native.cross_entropy(logits, labels)
    return xp.mean(logsumexp(xp, logits) - logits[xp.arange(logits.shape[0]), labels])


def sigmoid(xp, x):
    return xp.sigmoid(x) if xp.native else 1 / (1 + xp.exp(-x))


def labels(count, classes):
    return np.random.default_rng(9).integers(0, classes, count)


# Fusion: the time goes to memory traffic and transcendental functions.


@workload("fusion")
def bias_gelu(xp, rows=2048, width=1024):
    def loss(params, weight):
        x, bias = params
        return xp.sum(gelu(xp, x + bias) * weight)

    x, bias, weight = normal(0, "f4", (rows, width), width, (rows, width))
    return loss, [x, bias], [weight]


@workload("fusion")
def layernorm(xp, rows=4096, width=768):
    def loss(params, weight):
        return xp.sum(layer_norm(xp, *params) * weight)

    *params, weight = normal(0, "f4", (rows, width), width, width, (rows, width))
    return loss, params, [weight]


@workload("fusion")
def softmax_xent(xp, rows=2048, classes=1000):
    def loss(params, target):
        return cross_entropy(xp, params[0], target)

    return loss, normal(0, "f4", (rows, classes)), [labels(rows, classes)]


@workload("fusion")
def black_scholes(xp, n=500_000):
    def loss(params, strike):
        spot, vol, years = params
        spread = vol * xp.sqrt(years)
        d1 = (xp.log(spot / strike) + (0.03 + 0.5 * vol * vol) * years) / spread
        n1, n2 = (0.5 * (1 + xp.erf(d * 0.7071067811865476)) for d in (d1, d1 - spread))
        return xp.sum(spot * n1 - strike * xp.exp(-0.03 * years) * n2)

    spot, vol, years, strike = np.random.default_rng(0).uniform(0.5, 1.5, (4, n))
    return loss, [100 * spot, 0.3 * vol, years.copy()], [100 * strike]


@workload("fusion")
def nbody(xp, n=1024):
    def loss(params, mass):
        (position,) = params
        gap = position[:, None, :] - position[None, :, :]
        distance = xp.sqrt(xp.sum(gap * gap, axis=-1) + 0.01)
        return -xp.sum(mass[:, None] * mass[None, :] / distance)

    position, mass = normal(0, "f8", (n, 3), n)
    return loss, [position], [np.abs(mass)]


@workload("fusion")
def heat(xp, n=256, steps=16):
    def loss(params, target, dts):
        start, diffusivity = params

        def step(u, dt):
            around = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)
            return u + dt * diffusivity * (around - 4 * u), dt

        u, _ = xp.scan(step, start, dts)
        return xp.mean((u - target) ** 2)

    u, noise, target = normal(0, "f8", (n, n), (n, n), (n, n))
    return loss, [u, 0.1 + 0.01 * noise], [target, np.ones(steps)]


@workload("fusion")
def gmm(xp, n=10_000, k=25, d=16):
    def loss(params, x):
        weights, means, log_precision = params
        z = (x[:, None, :] - means[None]) * xp.exp(log_precision)
        score = weights + xp.sum(log_precision, axis=-1) - 0.5 * xp.sum(z * z, axis=-1)
        return n * logsumexp(xp, weights) - xp.sum(logsumexp(xp, score))

    return loss, normal(0, "f8", k, (k, d), (k, d), scale=0.3), normal(1, "f8", (n, d))


# Small: the time goes to calls and to steps that depend on each other.


@workload("small")
def rosenbrock(xp, n=100):
    def loss(params):
        (x,) = params
        return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return loss, normal(0, "f8", n), []


@workload("small")
def logistic(xp, n=569, d=30):
    def loss(params, x, sign):
        w, b = params
        return xp.mean(xp.log1p(xp.exp(-sign * (x @ w + b)))) + 0.01 * xp.sum(w * w)

    x, noise = normal(1, "f8", (n, d), n)
    return loss, normal(0, "f8", d, 1, scale=0.1), [x, np.sign(noise)]


@workload("small")
def pendulum(xp, steps=500, dt=0.01):
    def loss(params, observed):
        state, physics = params

        def rate(s):
            return xp.stack([s[1], -physics[0] * xp.sin(s[0]) - physics[1] * s[1]])

        def step(s, seen):
            k1 = rate(s)
            k2 = rate(s + dt / 2 * k1)
            k3 = rate(s + dt / 2 * k2)
            k4 = rate(s + dt * k3)
            s = s + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return s, (s[0] - seen) ** 2

        return xp.sum(xp.scan(step, state, observed)[1])

    return loss, [np.array([1.0, 0.0]), np.array([9.8, 0.1])], normal(0, "f8", steps)


# Networks: the time goes to matrix products.


@workload("network")
def mlp(xp, batch=128, widths=(784, 512, 512, 10)):
    def loss(params, x, target):
        *hidden, (w, b) = zip(params[::2], params[1::2], strict=True)
        for hidden_w, hidden_b in hidden:
            x = xp.maximum(x @ hidden_w + hidden_b, 0)
        return cross_entropy(xp, x @ w + b, target)

    shapes = [s for a, b in pairwise(widths) for s in ((a, b), b)]
    data = [*normal(1, "f4", (batch, widths[0])), labels(batch, widths[-1])]
    return loss, normal(0, "f4", *shapes, scale=0.05), data


@workload("network")
def lstm(xp, steps=32, batch=32, width=128):
    def loss(params, xs, zeros):
        wx, wh, b = params

        def step(carry, x):
            h, c = carry
            z = x @ wx + h @ wh + b
            i, f, o, g = (z[:, j * width : (j + 1) * width] for j in range(4))
            c = sigmoid(xp, f) * c + sigmoid(xp, i) * xp.tanh(g)
            h = sigmoid(xp, o) * xp.tanh(c)
            return (h, c), xp.mean(h * h)

        return xp.sum(xp.scan(step, (zeros, zeros), xs)[1])

    params = normal(0, "f4", (width, 4 * width), (width, 4 * width), 4 * width, scale=0.08)
    return loss, params, [*normal(1, "f4", (steps, batch, width)), np.zeros((batch, width), "f4")]


@workload("network")
def transformer(xp, batch=8, length=128, width=256, heads=4):
    def attend(q, k, v, mask):
        if xp.native:
            return xp.native.scaled_dot_product_attention(q, k, v, is_causal=True)
        score = xp.where(mask, q @ xp.swapaxes(k, -1, -2) * (width // heads) ** -0.5, -1e9)
        weight = xp.exp(score - xp.amax(score, axis=-1, keepdims=True))
        return (weight / xp.sum(weight, axis=-1, keepdims=True)) @ v

    def loss(params, x, mask):
        g1, b1, w_qkv, w_out, g2, b2, w_up, w_down = params
        qkv = (layer_norm(xp, x, g1, b1) @ w_qkv).reshape(*x.shape[:2], 3, heads, -1)
        mixed = attend(*(xp.swapaxes(qkv[:, :, j], 1, 2) for j in range(3)), mask)
        x = x + xp.swapaxes(mixed, 1, 2).reshape(x.shape) @ w_out
        x = x + gelu(xp, layer_norm(xp, x, g2, b2) @ w_up) @ w_down
        return xp.mean(x * x)

    w = width
    params = normal(0, "f4", w, w, (w, 3 * w), (w, w), w, w, (w, 4 * w), (4 * w, w), scale=0.05)
    params[0] += 1
    params[4] += 1
    return loss, params, [*normal(1, "f4", (batch, length, w)), np.tri(length, dtype=bool)]


@workload("network")
def convnet(xp, batch=32):
    def block(x, w):
        if xp.conv2d:
            x = xp.conv2d(x, w)
        else:
            x = xp.einsum("nhwcij,ijco->nhwo", xp.windows(x, (3, 3), axis=(1, 2)), w)
        n, height, width, channels = x.shape
        tiles = xp.maximum(x, 0).reshape(n, height // 2, 2, width // 2, 2, channels)
        return xp.mean(tiles, axis=(2, 4))

    def loss(params, x, target):
        w1, w2, w3 = params
        return cross_entropy(xp, block(block(x, w1), w2).reshape(x.shape[0], -1) @ w3, target)

    params = normal(0, "f4", (3, 3, 3, 32), (3, 3, 32, 64), (7 * 7 * 64, 10), scale=0.1)
    return loss, params, [*normal(1, "f4", (batch, 34, 34, 3)), labels(batch, 10)]
