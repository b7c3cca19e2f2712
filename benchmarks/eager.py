"""Time gradients that are not compiled against those of autograd, on the same source."""

import functools

import autograd
import autograd.numpy
import numpy as np
from scaling import in_turns

import nbtrace as nt


def small(xp, w, x, y):
    hidden = xp.tanh(x @ w)
    return xp.mean((xp.sum(hidden * hidden, axis=1) - y) ** 2) + 0.1 * xp.sum(w * w)


def scalar(xp, p):
    angle, speed = p[0], p[1]
    for _ in range(100):
        speed = speed - 0.01 * (p[2] * xp.sin(angle) + 0.1 * speed)
        angle = angle + 0.01 * speed
    return angle * angle


def large(xp, w, x):
    return xp.sum(xp.log(1 + xp.exp(x * w)) - 0.3 * x * w + xp.sin(w) * w)


def network(xp, layers, x, y):
    for layer in layers:
        z = xp.dot(x, layer[:-1]) + layer[-1]
        x = xp.tanh(z)
    z = z - xp.max(z, axis=1, keepdims=True)
    return -xp.sum(y * (z - xp.log(xp.sum(xp.exp(z), axis=1, keepdims=True))))


def kinks(xp, w, x):
    return xp.mean(xp.maximum(x @ w, 0.0) * xp.abs(x @ w)) + xp.linalg.norm(w)


def one_op(xp, x):
    return xp.sum(x * x)


def main():
    draw = np.random.default_rng(0).random
    cases = {
        small: (draw((8, 4)), draw((20, 8)), draw(20)),
        scalar: (draw(3),),
        large: (draw(1_000_000), draw(1_000_000)),
        network: (draw((2, 11, 10)), draw((16, 10)), draw((16, 10))),
        kinks: (draw((8, 4)) - 0.5, draw((20, 8))),
        one_op: (draw(10),),
    }
    print("| Gradient | nbtrace, ms | autograd, ms | Ratio |\n" + "|---" * 4 + "|")
    for loss, args in cases.items():
        gradients = (
            nt.grad(functools.partial(loss, np)),
            autograd.grad(functools.partial(loss, autograd.numpy)),
        )
        calls = [functools.partial(gradient, *args) for gradient in gradients]
        np.testing.assert_allclose(calls[0](), calls[1](), 1e-9, 1e-12)
        own, peer = in_turns(*calls, turns=5)
        print(f"| {loss.__name__} | {own * 1e3:.3g} | {peer * 1e3:.3g} | {own / peer:.2f}x |")


if __name__ == "__main__":
    main()
