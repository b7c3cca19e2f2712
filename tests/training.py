"""A few steps of a small network, for the tests of each device."""

import numpy as np

import nbtrace as nt


def train(device, how, optimiser, steps=3):
    """The losses and the final parameters. `how` says what is compiled."""
    rng = np.random.default_rng(0)
    params = [nt.tensor(rng.standard_normal(s), device=device) for s in [(4, 5), (5,), (5, 3)]]
    updater, gm = getattr(nt.optim, optimiser)(params, lr=0.05), nt.GradManager().attach(params)

    def block(x):
        return np.tanh(x @ params[0] + params[1]) @ params[2]

    def step(x, labels):
        with gm:
            logits = block(x)
            loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(6), labels])
            gm.backward(loss)
        updater.step()
        updater.zero_grad()
        return loss

    if how in ("partly", "graph"):
        block = nt.partial_trace(block, cuda_graph=how == "graph", fallback=False)
    elif how == "wholly":
        step = nt.trace(step)
    losses = []
    for _ in range(steps):
        x, labels = rng.standard_normal((6, 4)), rng.integers(0, 3, 6)
        losses.append(step(nt.tensor(x, device=device), labels).item())
    assert all(p.device == device for p in params)
    return losses, [p.numpy() for p in params]
