"""The optimisers against PyTorch's, and whole training steps."""

import numpy as np
import pytest
from support import assert_same, normal

import nbtrace as nt

X, Y = normal(16, 5), normal(16, 3)
STEPS = 20

OPTIMISERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}),
]


def initial():
    return [normal(5, 7), normal(7, 3), normal(2)]  # the last is never used


def loss(xp, params, x):
    return ((xp.tanh(x @ params[0]) @ params[1] - xp.asarray(Y)) ** 2).mean()


def with_torch(name, settings):
    import torch

    params = [torch.tensor(p, requires_grad=True) for p in initial()]
    optimiser, losses = getattr(torch.optim, name)(params, **settings), []
    for i in range(STEPS):
        value = loss(torch, params, torch.tensor(X + i / 9))
        value.backward()
        params[0].grad.clamp_(max=0.2)
        optimiser.step()
        optimiser.zero_grad()
        optimiser.param_groups[0]["lr"] *= 0.95
        losses.append(value.item())
    return losses, [p.detach().numpy() for p in params]


class Trainer:
    def __init__(self, name, settings, part=lambda f: f):
        self.params = [nt.tensor(p) for p in initial()]
        self.optimiser = getattr(nt.optim, name)(self.params, **settings)
        self.gm = nt.GradManager().attach(self.params)
        self.gm.attach(self.params[0], lambda tensor, grad: np.minimum(grad, 0.2))
        self.forward = part(lambda x: loss(np, self.params, x))

    def step(self, x):
        with self.gm:
            value = self.forward(x)
            self.gm.backward(value)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return value

    def train(self, step, steps=range(STEPS)):
        losses = []
        for i in steps:
            losses.append(step(X + i / 9).item())
            self.optimiser.lr *= 0.95
        return losses, [p.numpy() for p in self.params]


@pytest.mark.parametrize(("name", "settings"), OPTIMISERS)
@pytest.mark.parametrize("mode", ["eager", "partly", "wholly", "checked", "no source"])
def test_twenty_steps_match_pytorch(name, settings, mode):
    trainer = Trainer(name, settings, nt.partial_trace if mode != "eager" else lambda f: f)
    step = trainer.step
    if mode == "no source":
        step = nt.trace(eval("lambda x: trainer.step(x)", {"trainer": trainer}))
    elif mode in ("wholly", "checked"):
        step = nt.trace(step, check=mode == "checked")
    assert_same(trainer.train(step), with_torch(name, settings))
    if mode == "wholly":
        assert (step.stats.calls, step.stats.traces, step.stats.compiles) == (STEPS, 1, 1)


def test_compiled_and_eager_steps_and_saved_state_continue_each_other():
    name, settings = OPTIMISERS[-1]
    first, second = Trainer(name, settings), Trainer(name, {})
    compiled = nt.trace(Trainer.step)
    compiled(second, X)
    losses = first.train(lambda x: compiled(first, x), range(7))[0]
    losses += first.train(first.step, range(7, 12))[0]
    second.optimiser.load_state_dict(first.optimiser.state_dict())
    for source, target in zip(first.params, second.params, strict=True):
        target[...] = source
    more, params = second.train(lambda x: compiled(second, x), range(12, STEPS))
    assert_same((losses + more, params), with_torch(name, settings))


def test_gradients_accumulate_across_compiled_calls():
    w = nt.tensor([1.0, 2.0])
    gm = nt.GradManager().attach(w)

    @nt.trace
    def accumulate(x):
        with gm:
            gm.backward(np.sum(w * w * x))

    for _ in range(3):
        accumulate(np.ones(2))
    assert w.grad.tolist() == [6, 12]
    other = nt.tensor([1.0, 1.0])
    gm.attach(other)
    accumulate(other)
    assert other.grad.tolist() == [1, 4]


def test_a_step_that_fails_to_trace_or_to_run_leaves_everything_as_it_was():
    trainer = Trainer("AdamW", {})

    def broken(x):
        trainer.step(x)
        raise KeyError

    with pytest.raises(KeyError):
        nt.trace(broken)(X)
    compiled = nt.trace(lambda x, rows: trainer.step(x[rows]))
    with pytest.raises(IndexError):
        compiled(X, np.arange(16) + 1)
    assert_same(trainer.train(lambda x: compiled(x, np.arange(16))), with_torch("AdamW", {}))


def test_bad_settings_and_states():
    w = nt.tensor([1.0])
    for make, error in [
        (lambda: nt.optim.SGD([w], lr=-1), ValueError),
        (lambda: nt.optim.AdamW([w], betas=(0.9, 1)), ValueError),
        (lambda: nt.optim.SGD([np.ones(1)], lr=1), TypeError),
        (lambda: nt.optim.SGD([], lr=1), TypeError),
        (
            lambda: nt.optim.SGD([w], 1).load_state_dict(nt.optim.AdamW([w]).state_dict()),
            ValueError,
        ),
    ]:
        with pytest.raises(error):
            make()
