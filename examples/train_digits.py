"""Train a small network on scikit-learn's handwritten digits, with the whole step compiled.

The data are the UCI set "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak.
"""

import argparse
import statistics
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import nbtrace as nt

EPOCHS, BATCH, HIDDEN = 40, 32, 128
RATE, MOMENTUM = 0.1, 0.9


def predict(params, images):
    hidden = np.maximum(images @ params["w1"] + params["b1"], 0)
    return hidden @ params["w2"] + params["b2"]


def loss(params, images, labels):
    logits = predict(params, images)
    logits = logits - logits.max(axis=1, keepdims=True)
    chosen = logits[np.arange(len(labels)), labels]
    return np.mean(np.log(np.exp(logits).sum(axis=1)) - chosen)


def step(params, velocity, images, labels, rate):
    value, grads = nt.value_and_grad(loss)(params, images, labels)
    velocity = {name: MOMENTUM * velocity[name] + grads[name] for name in params}
    return {name: params[name] - rate * velocity[name] for name in params}, velocity, value


def median_seconds(function, *args):
    times = []
    for _ in range(200):
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    images, labels = load_digits(return_X_y=True)
    split = train_test_split((images / 16).astype(np.float32), labels, random_state=0)
    train_images, test_images, train_labels, test_labels = split

    rng = np.random.default_rng(0)
    shapes = {"w1": (64, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, 10), "b2": (10,)}
    params = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    velocity = {name: np.zeros_like(value) for name, value in params.items()}

    compiled = nt.trace(step)
    with trange(EPOCHS, unit="epoch") as progress:
        for epoch in progress:
            rate = RATE * (1 - epoch / EPOCHS)  # a Python float: a new value does not recompile
            order = rng.permutation(len(train_labels))
            for batch in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
                data = train_images[batch], train_labels[batch]
                params, velocity, value = compiled(params, velocity, *data, rate)
            progress.set_postfix(loss=f"{value:.4f}", refresh=False)

    accuracy = np.mean(predict(params, test_images).argmax(axis=1) == test_labels)
    fast, slow = (median_seconds(f, params, velocity, *data, rate) for f in (compiled, step))
    print(f"test accuracy: {accuracy:.1%}")
    print(f"time per step: {fast * 1e6:.0f} us compiled, {slow * 1e6:.0f} us uncompiled")
    print(f"that is {slow / fast:.0f} times as fast, after {compiled.stats.compiles} compile")


if __name__ == "__main__":
    main()
