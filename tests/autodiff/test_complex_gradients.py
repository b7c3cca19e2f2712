"""Gradients by complex arguments, against PyTorch's, whose convention they share."""

import numpy as np
import pytest
import torch
from support import assert_same, normal

import nbtrace as nt

UNARY = """exp expm1 log log2 log10 log1p sqrt square reciprocal sin cos tan sinh cosh tanh arcsin
arccos arctan arcsinh arccosh arctanh abs angle conj real imag sum prod mean trace linalg.inv
linalg.det linalg.norm linalg.pinv linalg.svdvals fft.fft fft.ifft2 fft.irfft fft.hfft"""

CASES = [f"xp.{name}(z)" for name in UNARY.split()] + [
    "z * w / (z + w)",
    "z**w + z**3 + 2**z + z**-0.5",
    "z @ w.conj().T",
    "xp.cumsum(z, 0) * xp.cumprod(w, 1)",
    "xp.einsum('ij,jk,ki->i', z, w, z)",
    "xp.where(z.real > 0, z, w.imag + 0j)",
    "xp.std(z, correction=1)",
    "xp.vdot(z[0], w[1])",
    "xp.linalg.solve(z, w)",
    "xp.linalg.slogdet(z)[0] * xp.linalg.slogdet(w)[1]",
    "xp.linalg.cholesky(z @ z.conj().T)",
    "xp.linalg.eigvalsh(z + z.conj().T)",
    "abs(xp.linalg.eigh(z + z.conj().T)[1])",
    "(xp.linalg.eigvals(z) ** 3).sum()",
    "(abs(xp.linalg.eig(z)[1]) ** 3).sum()",
    "abs(xp.linalg.qr(z)[1] + 0 * w)[0]",
    "abs(xp.linalg.svd(z)[0])",
    "xp.fft.rfft2(z.real, (5, 18), norm='ortho')",
]


def scalar(result, z, w):
    result = result * (0.3 - 0.7j)
    return (result.real**2 + result.imag).sum() + (z * w).real.sum()


@pytest.mark.parametrize("case", CASES)
def test_against_pytorch(case):
    own, peer = (
        eval(f"lambda z, w: scalar({case}, z, w)", {"xp": xp, "scalar": scalar})
        for xp in (np, torch)
    )
    args = [normal(4, 4, dtype=complex, seed=seed) for seed in (0, 1)]
    tensors = [torch.tensor(x, requires_grad=True) for x in args]
    expected, gradient = torch.autograd.grad(peer(*tensors), tensors), nt.grad(own, (0, 1))
    for function in (gradient, nt.trace(gradient)):
        assert_same(function(*args), tuple(x.resolve_conj().numpy() for x in expected))


def test_through_the_bridge():
    function = nt.to_torch(lambda z, x: np.fft.ifft(np.exp(z * x)))
    z, x = (torch.tensor(normal(6, dtype=d), requires_grad=True) for d in (complex, float))
    assert torch.autograd.gradcheck(lambda z, x: function(z.conj(), x), (z, x))
