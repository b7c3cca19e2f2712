"""A model with one compiled method, inside a Python training loop that branches on values.

It is trained three times from the same start: eagerly, partly traced, and with the whole step
traced. The losses agree, dropout and all.
"""

import argparse

import numpy as np

import nbtrace as nt

STEPS = 300


class Model:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.w1 = nt.tensor(self.rng.normal(0, 0.5, (2, 64)))
        self.b1 = nt.tensor(np.zeros(64))
        self.w2 = nt.tensor(self.rng.normal(0, 0.1, 64))
        self.dropout = 0.05

    @nt.partial_trace
    def predict(self, x):
        hidden = np.maximum(x @ self.w1 + self.b1, 0)
        kept = self.rng.random(hidden.shape) >= self.dropout
        return (hidden * kept) @ self.w2 / (1 - self.dropout)


def train(mode):
    model, data = Model(), np.random.default_rng(1)
    predict = Model.predict.__wrapped__ if mode == "eager" else Model.predict
    params = nt.parameters(model)
    gm, optimiser = nt.GradManager().attach(params), nt.optim.AdamW(params, lr=0.02)

    def step(x, y):
        with gm:
            loss = np.mean((predict(model, x) - y) ** 2)
            gm.backward(loss)
        optimiser.step()
        optimiser.zero_grad()
        return loss

    step = nt.trace(step) if mode == "wholly" else step
    losses = []
    for _ in range(STEPS):
        x = data.uniform(-2, 2, (128, 2))
        loss = step(x, np.sin(x[:, 0]) * x[:, 1])
        if losses and loss > 1.25 * losses[-1]:  # any Python may go around the compiled part
            optimiser.lr *= 0.97
        losses.append(loss.item())
    print(f"{mode:7} losses", *(f"{loss:.6f}" for loss in losses[:: STEPS // 5]))
    return model


def main():
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    for mode in ("eager", "partly", "wholly"):
        model = train(mode)
    print("\nWhat predict keeps for its backward pass:")
    print(*nt.inspect(model.predict, wrt=())(np.zeros((128, 2))).saved, sep="\n")


if __name__ == "__main__":
    main()
