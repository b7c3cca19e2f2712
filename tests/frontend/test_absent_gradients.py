"""A tensor that only an untaken branch uses has no gradient, however the step is compiled."""

import numpy as np
import pytest
from support import assert_same, normal

import nbtrace as nt


def long_branch(x, w, rare):
    y = np.tanh(x @ w)
    if x[0, 0] > 0:
        y = y * np.exp(rare)
    return np.mean(y**2)


def short_branch(x, w, rare):
    total = np.mean(np.tanh(x @ w) ** 2)
    return total * rare[0] if x[0, 0] > 0 else total


def early_return(x, w, rare):
    scale = np.exp(rare)  # made on every path, and used on one
    if x[0, 0] <= 0:
        return np.mean(x @ w)
    return np.mean(x @ w * scale)


def in_a_loop(x, w, rare):
    total = np.sum(w**2)
    for t in range(len(x)):
        if x[t, 0] > 0:
            total = 0.9 * total + rare[1] * x[t, 1]
    return total


def in_a_while(x, w, rare):
    total, level = np.sum(w**2), x[0, 0]
    while level > 0:
        total, level = total + rare[0] * level, level - 1
    return total


def optimiser(params):
    return nt.optim.AdamW(params, lr=0.1, weight_decay=0.5)


class ByHand:
    def __init__(self, params):
        self.params, self.optimiser = params, nt.optim.SGD(params, 0.1, 0.9, 0.5)

    def step(self):
        for p in self.params:
            if p.grad is not None:
                p.grad = np.clip(p.grad, -0.5, 0.5)
        self.optimiser.step()
        with nt.no_grad():
            for p in self.params:
                if p.grad is None:
                    continue
                p *= 0.9


def train(loss, make, how, callbacks=None):
    params = [nt.tensor(normal(4, 3)), nt.tensor(np.ones(3))]
    own, gm = make(params), nt.GradManager().attach(params, callbacks)
    loss = nt.partial_trace(loss, fallback=False) if how == "partly" else loss

    def step(x):
        for p in params:
            p.grad = None
        with gm:
            gm.backward(loss(x, *params))
        own.step()
        return params[1].grad

    step, seen = (
        nt.trace(step, check=how == "checked") if how in ("wholly", "checked") else step,
        [],
    )
    for sign in (-1, -1, 1, -1, 1, -1):
        gradient = step(sign * abs(normal(20, 4)))
        assert (gradient is None) == (params[1].grad is None) == (sign < 0)
        seen.append([p.numpy() for p in params])
    assert seen[1][1].tolist() == [1, 1, 1]
    return seen, getattr(own, "optimiser", own).state_dict()


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("how", ["partly", "wholly"])
@pytest.mark.parametrize("loss", [long_branch, short_branch, early_return, in_a_loop, in_a_while])
def test_an_optimiser_leaves_it_alone(loss, how):
    assert_same(train(loss, optimiser, how), train(loss, optimiser, "eager"))


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("how", ["wholly", "checked"])
def test_the_users_own_code_sees_none(how):
    options = {"callbacks": lambda tensor, grad: grad + 1}
    assert_same(
        train(long_branch, ByHand, how, **options), train(long_branch, ByHand, "eager", **options)
    )


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("size", [1, 30])
def test_a_tensor_that_every_path_uses_is_known_to_have_one(size):
    """So Python can still act on that, as a comprehension does."""
    w = nt.tensor(np.ones(size))
    gm = nt.GradManager().attach(w)

    @nt.trace
    def gradients(x):
        with gm:
            total = 0.0
            for t in range(len(x)):
                total = 0.5 * total + (np.sum(w * 2) if x[t] > 0 else np.sum(w * x[t]))
            gm.backward(total)
        return [p.grad for p in [w] if p.grad is not None]

    assert_same(gradients(np.ones(20))[0].numpy(), np.full(size, 4 - 4 * 0.5**20))


def test_entries_that_where_drops_get_zeros():
    w = nt.tensor(np.ones(3))
    with nt.GradManager().attach(w) as gm:
        gm.backward(nt.trace(lambda x: np.where(x > 0, w, 0).sum())(-np.ones(3)))
    assert_same(w.grad.numpy(), np.zeros(3))


class Clipping(ByHand):
    def step(self):
        grads = [p.grad for p in self.params if p.grad is not None]
        size = np.sqrt(sum(np.sum(grad**2) for grad in grads)) * len(grads)
        for grad in grads:
            grad /= size
        self.optimiser.step()


def test_a_comprehension_sees_none_too():
    assert_same(train(long_branch, Clipping, "wholly"), train(long_branch, Clipping, "eager"))
