"""`to_torch`, on PyTorch's own tape."""

import numpy as np
import pytest
import torch
from support import normal

import nbtrace as nt

SHIFT = normal(3)


def layer(x, w, scale=1.0):
    h = np.tanh(x @ w + SHIFT) * scale
    return {"h": h, "norm": np.sqrt(np.sum(h * h)), "best": h.argmax()}


def leaves():
    return [torch.tensor(normal(*shape), requires_grad=True) for shape in [(4, 2), (2, 3)]]


def test_gradcheck_and_gradgradcheck():
    bridged = nt.to_torch(layer)

    def floats(x, w):
        return tuple(bridged(x, w, scale=0.7).values())[:2]

    assert torch.autograd.gradcheck(floats, leaves())
    assert torch.autograd.gradgradcheck(floats, leaves())


def test_it_is_one_node_and_matches_pytorch():
    x, w = leaves()
    got = nt.to_torch(layer)(x.T.contiguous().T, w)
    h = torch.tanh(x @ w + torch.tensor(SHIFT))
    assert got["h"].grad_fn is got["norm"].grad_fn and got["best"] == h.argmax()
    assert got["h"].grad_fn.next_functions[1][0].variable is w
    torch.testing.assert_close(
        torch.autograd.grad(got["norm"], [x, w]), torch.autograd.grad(h.norm(), [x, w])
    )
    with torch.no_grad():
        assert not nt.to_torch(layer)(x, w)["h"].requires_grad


def test_later_writes_do_not_change_a_gradient_silently():
    outside, (x, _) = np.full((4, 2), 3.0), leaves()
    bridged = nt.to_torch(lambda x: np.sum(x * x * outside))
    y = bridged(x)
    outside[:] = 0
    torch.testing.assert_close(torch.autograd.grad(y, x)[0], 6 * x)
    y = nt.to_torch(lambda x: np.sum(np.sin(x)))(inner := x * 1)
    inner += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.ones(2, dtype=torch.bfloat16), nt.TraceError, "dtype torch.bfloat16"),
        (lambda: torch.ones(2, device="meta"), nt.DeviceError, "is on meta"),
        (lambda: torch.ones(2).to_sparse(), nt.TraceError, "dense"),
    ],
)
def test_unsupported_tensors_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        nt.to_torch(np.sin)(make())


def test_a_write_to_an_argument_is_refused_and_changes_nothing():
    def clear(x):
        x[0] = 0
        return x.sum()

    with pytest.raises(nt.TraceError, match="writes to an argument"):
        nt.to_torch(clear)(x := torch.ones(3))
    assert x.tolist() == [1, 1, 1]


def test_results_whose_size_depends_on_values_stay_on_the_tape():
    x = torch.tensor([0.5, 3.0, -1.0], dtype=torch.float64, requires_grad=True)
    chosen, items = nt.to_torch(lambda x: (x[x > 0], [v * v for v in x if v < 1]))(x)
    (chosen.sum() + sum(items)).backward()
    assert x.grad.tolist() == [2, 1, -2]
