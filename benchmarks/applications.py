"""More workloads, from statistics, imaging and machine learning, at sizes that fit no tile.

They have the form that `workloads.py` describes, and show whether a gain is general.
"""

import numpy as np
from workloads import UNSUPPORTED, cross_entropy, labels, logsumexp, normal, sigmoid

APPLICATIONS = {}

# torch.compile unrolls these loops, and takes minutes.
UNSUPPORTED |= dict.fromkeys(("garch", "hmm"), ("torch.compile", "torch.compile-plain"))


def application(group):
    def register(build):
        APPLICATIONS[build.__name__] = (group, build)
        return build

    return register


def integers(seed, limit, count):
    return np.random.default_rng(seed).integers(0, limit, count)


@application("statistics")
def poisson(xp, n=50_021, d=13):
    def loss(params, x, counts):
        w, b = params
        rate = x @ w + b
        return xp.mean(xp.exp(rate) - counts * rate) + 0.1 * xp.sum(w * w)

    data = [*normal(1, "f8", (n, d)), integers(2, 6, n).astype("f8")]
    return loss, normal(0, "f8", d, 1, scale=0.1), data


@application("statistics")
def multilevel(xp, n=200_003, groups=311):
    def loss(params, x, y, group):
        intercepts, slopes, log_scale = params
        z = (y - intercepts[group] - slopes[group] * x) * xp.exp(-log_scale)
        prior = xp.sum(intercepts**2 + slopes**2) / 2
        return 2.5 * xp.sum(xp.log1p(z * z / 4)) + n * log_scale[0] + prior

    data = [*normal(1, "f8", n, n), integers(2, groups, n)]
    return loss, normal(0, "f8", groups, groups, 1, scale=0.3), data


@application("statistics")
def factors(xp, ratings=100_003, users=943, items=1682, rank=19):
    def loss(params, user, item, rating):
        u, v = params
        error = xp.sum(u[user] * v[item], axis=1) - rating
        return xp.sum(error * error) + 0.1 * (xp.sum(u * u) + xp.sum(v * v))

    data = [integers(1, users, ratings), integers(2, items, ratings), *normal(3, "f4", ratings)]
    return loss, normal(0, "f4", (users, rank), (items, rank), scale=0.3), data


@application("statistics")
def density(xp, n=1501, centres=777):
    def loss(params, x):
        centre, log_width = params
        z = (x[:, None] - centre) * xp.exp(-log_width)
        return -xp.sum(xp.log(xp.mean(xp.exp(-0.5 * z * z - log_width), axis=1)))

    return loss, normal(0, "f8", centres, centres, scale=0.5), normal(1, "f8", n)


@application("statistics")
def cox(xp, n=30_011, d=9):
    def loss(params, x, died):
        risk = x @ params[0]
        return -xp.sum(died * (risk - xp.log(xp.cumsum(xp.exp(risk), 0))))

    data = [*normal(1, "f8", (n, d)), integers(2, 2, n).astype("f8")]
    return loss, normal(0, "f8", d, scale=0.2), data


@application("statistics")
def garch(xp, steps=2003):
    def loss(params, returns):
        omega, alpha, beta = xp.exp(params[0])

        def step(variance, r):
            return omega + alpha * r * r + beta * variance, xp.log(variance) + r * r / variance

        return xp.sum(xp.scan(step, omega / (1 - alpha - beta), returns)[1])

    return loss, [np.log([0.1, 0.1, 0.8])], normal(1, "f8", steps)


@application("statistics")
def hmm(xp, steps=401, states=11):
    def loss(params, observed):
        logits, means, start = params
        moves = logits - logsumexp(xp, logits)[:, None]

        def step(belief, seen):
            return logsumexp(xp, (belief[:, None] + moves).T) - (seen - means) ** 2 / 2, seen

        return -logsumexp(xp, xp.scan(step, start, observed)[0])

    return loss, normal(0, "f8", (states, states), states, states), normal(1, "f8", steps)


@application("statistics")
def sinkhorn(xp, n=403, m=517, steps=6):
    def loss(params, y, zeros, rounds):
        cost = xp.sum((params[0][:, None] - y[None]) ** 2, axis=-1)

        def step(g, _):
            f = -xp.log(xp.mean(xp.exp(g - cost), axis=1))
            return -xp.log(xp.mean(xp.exp(f[:, None] - cost), axis=0)), xp.mean(f)

        g, means = xp.scan(step, zeros, rounds)
        return xp.mean(g) + means[-1]

    data = [*normal(1, "f4", (m, 2)), np.zeros(m, "f4"), np.zeros(steps, "f4")]
    return loss, normal(0, "f4", (n, 2)), data


@application("imaging")
def total_variation(xp, height=723, width=965):
    def loss(params, noisy):
        (u,) = params
        down, across = u[1:, :-1] - u[:-1, :-1], u[:-1, 1:] - u[:-1, :-1]
        return xp.sum((u - noisy) ** 2) + 0.3 * xp.sum(xp.sqrt(down**2 + across**2 + 1e-3))

    u, noisy = normal(0, "f4", (height, width), (height, width))
    return loss, [u], [noisy]


@application("imaging")
def similarity(xp, height=381, width=509):
    def blur(x):
        x = (x[:-4] + 4 * x[1:-3] + 6 * x[2:-2] + 4 * x[3:-1] + x[4:]) / 16
        return (x[:, :-4] + 4 * x[:, 1:-3] + 6 * x[:, 2:-2] + 4 * x[:, 3:-1] + x[:, 4:]) / 16

    def loss(params, y):
        (x,) = params
        a, b = blur(x), blur(y)
        spread, shared = blur(x * x + y * y) - a * a - b * b, blur(x * y) - a * b
        agreement = (2 * a * b + 0.1) * (2 * shared + 0.3)
        return -xp.mean(agreement / (a * a + b * b + 0.1) / (spread + 0.3))

    x, y = normal(0, "f4", (height, width), (height, width))
    return loss, [x], [y]


@application("imaging")
def deblur(xp, height=301, width=411, size=7):
    def loss(params, seen):
        image, kernel = params
        if xp.conv2d:
            blurred = xp.conv2d(image[None, :, :, None], kernel[:, :, None, None])[0, :, :, 0]
        else:
            blurred = xp.einsum("hwij,ij->hw", xp.windows(image, (size, size)), kernel)
        return xp.mean((blurred - seen) ** 2)

    data = normal(1, "f4", (height - size + 1, width - size + 1))
    return loss, normal(0, "f4", (height, width), (size, size)), data


@application("imaging")
def colour(xp, height=487, width=651):
    def loss(params, image, target):
        matrix, offset, gamma = params
        graded = sigmoid(xp, (image @ matrix + offset) * gamma)
        cast = xp.mean(graded, axis=(0, 1))
        return xp.mean(xp.abs(graded - target)) + xp.sum((cast - xp.mean(cast)) ** 2)

    return loss, normal(0, "f4", (3, 3), 3, 3), normal(1, "f4", *[(height, width, 3)] * 2)


@application("imaging")
def warp(xp, height=353, width=467):
    def loss(params, image, target, rows, columns):
        y = xp.clip(rows + params[0][0], 0, height - 1.5)
        x = xp.clip(columns + params[0][1], 0, width - 1.5)
        i, j = xp.to_index(y), xp.to_index(x)
        down, across = y - xp.floor(y), x - xp.floor(x)
        top = image[i, j] * (1 - across) + image[i, j + 1] * across
        bottom = image[i + 1, j] * (1 - across) + image[i + 1, j + 1] * across
        return xp.sum((top * (1 - down) + bottom * down - target) ** 2)

    grid = [np.arange(height, dtype="f8")[:, None], np.arange(width, dtype="f8")]
    images = normal(1, "f8", (height, width), (height, width))
    return loss, normal(0, "f8", (2, height, width)), [*images, *grid]


@application("learning")
def batch_norm(xp, rows=3001, width=333):
    def loss(params, weight):
        x, gain, bias = params
        centred = x - xp.mean(x, axis=0)
        y = centred / xp.sqrt(xp.mean(centred * centred, axis=0) + 1e-5) * gain + bias
        return xp.sum(xp.tanh(y) * weight)

    *params, weight = normal(0, "f4", (rows, width), width, width, (rows, width))
    return loss, params, [weight]


@application("learning")
def channel_norm(xp, shape=(6, 37, 57, 59)):
    def loss(params, weight):
        x, gain = params
        centred = x - xp.mean(x, axis=(0, 2, 3), keepdims=True)
        y = centred / xp.sqrt(xp.mean(centred**2, axis=(0, 2, 3), keepdims=True) + 1e-5) * gain
        return xp.sum(y * sigmoid(xp, y) * weight)

    *params, weight = normal(0, "f4", shape, (shape[1], 1, 1), shape)
    return loss, params, [weight]


@application("learning")
def segmentation(xp, shape=(3, 21, 113, 127)):
    def loss(params, truth):
        e = xp.exp(params[0] - xp.amax(params[0], axis=1, keepdims=True))
        p = e / xp.sum(e, axis=1, keepdims=True)
        overlap = xp.sum(p * truth, axis=(0, 2, 3)) / xp.sum(p + truth, axis=(0, 2, 3))
        return -xp.mean(overlap) - xp.mean(truth * xp.log(p))

    logits, truth = normal(0, "f4", shape, shape)
    return loss, [logits], [np.abs(truth)]


@application("learning")
def contrastive(xp, n=509, d=67):
    def loss(params, target):
        a, b = (x / xp.sqrt(xp.sum(x * x, axis=1, keepdims=True)) for x in params)
        logits = 10 * a @ b.T
        return cross_entropy(xp, logits, target) + cross_entropy(xp, logits.T, target)

    return loss, normal(0, "f4", (n, d), (n, d)), [np.arange(n)]


@application("learning")
def embedding(xp, n=701):
    def loss(params, affinity, others):
        (y,) = params
        kernel = others / (1 + xp.sum((y[:, None] - y[None]) ** 2, axis=-1))
        return -xp.sum(affinity * xp.log(kernel / xp.sum(kernel) + 1e-12))

    return loss, normal(0, "f8", (n, 2)), [np.abs(*normal(1, "f8", (n, n))), 1 - np.eye(n)]


@application("learning")
def classifier(xp, n=5003, d=61, classes=7):
    def loss(params, x, target):
        w, b = params
        return cross_entropy(xp, x @ w + b, target) + 0.01 * xp.sum(w * w)

    data = [*normal(1, "f8", (n, d)), labels(n, classes)]
    return loss, normal(0, "f8", (d, classes), classes, scale=0.1), data


@application("learning")
def autoencoder(xp, n=997, d=43, hidden=75, code=5):
    def loss(params, x):
        y = x
        for w, b in zip(params[:6:2], params[1:6:2], strict=True):
            y = xp.tanh(y @ w + b)
        return xp.mean((y @ params[6] - x) ** 2)

    shapes = (d, hidden), hidden, (hidden, code), code, (code, hidden), hidden, (hidden, d)
    return loss, normal(0, "f4", *shapes, scale=0.2), normal(1, "f4", (n, d))


@application("learning")
def gru(xp, steps=19, batch=13, inputs=23, width=51):
    def loss(params, xs, zeros):
        wx, wh, b = params

        def step(h, x):
            a, c = x @ wx + b, h @ wh
            gates = sigmoid(xp, a[:, : 2 * width] + c[:, : 2 * width])
            new = xp.tanh(a[:, 2 * width :] + gates[:, :width] * c[:, 2 * width :])
            h = h + gates[:, width:] * (new - h)
            return h, h

        return xp.mean(xp.scan(step, zeros, xs)[1] ** 2)

    params = normal(0, "f4", (inputs, 3 * width), (width, 3 * width), 3 * width, scale=0.2)
    return loss, params, [*normal(1, "f4", (steps, batch, inputs)), np.zeros((batch, width), "f4")]
