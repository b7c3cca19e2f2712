"""Differentiate a compiled backward pass: train a critic whose slope is held near 1.

The penalty is a function of the critic's gradient by its input, as in a Wasserstein GAN. An inner
manager computes that gradient while an outer one records it.
"""

import argparse

import numpy as np

import nbtrace as nt


@nt.partial_trace
def critic(params, x):
    w1, b1, w2 = params
    return np.tanh(x @ w1 + b1) @ w2


def slopes(params, points):
    """The length of the critic's gradient at each point, as a Tensor that has a gradient itself."""
    x = nt.tensor(points)
    with nt.GradManager().attach(x) as inner:
        inner.backward(critic(params, x).sum())
    return np.sqrt(np.sum(x.grad**2, axis=1))


def main():
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    rng = np.random.default_rng(0)
    params = [nt.tensor(rng.normal(0, 0.1, shape)) for shape in [(2, 32), 32, 32]]
    gm, optimiser = nt.GradManager().attach(params), nt.optim.AdamW(params, lr=0.005)
    for step in range(401):
        real, fake = rng.normal(0.5, 0.3, (64, 2)), rng.normal(-0.5, 0.3, (64, 2))
        with gm:
            gap = critic(params, real).mean() - critic(params, fake).mean()
            slope = slopes(params, fake + rng.random((64, 1)) * (real - fake))
            gm.backward(10 * np.mean((slope - 1) ** 2) - gap)
        optimiser.step()
        optimiser.zero_grad()
        if step % 100 == 0:
            print(f"step {step:3}: gap {gap:.3f}, slope {slope.mean():.3f}")
    print(critic.stats)


if __name__ == "__main__":
    main()
