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


SIGMA_X, SIGMA_Y = np.array([[0, 1], [1, 0.0]]), np.array([[0, -1j], [1j, 0]])
RING = np.roll(np.eye(4), 1, 0) + np.roll(np.eye(4), -1, 0)


def propagator(h):
    w, v = np.linalg.eigh(h)
    return (v * np.exp(-1j * w)) @ v.conj().T


def evolved(h):
    w, v = np.linalg.eigh(h)
    return v @ (np.exp(-1j * w) * (v.conj().T @ np.eye(len(h))[0]))


def rebuilt(a):
    u, s, vh = np.linalg.svd(a)
    return (u * s) @ vh


def polar_factor(a):
    u, _, vh = np.linalg.svd(a)
    return u @ vh


def differences(function, step=1e-5):
    return (function(step) - function(-step)) / (2 * step)


@pytest.mark.parametrize(
    ("function", "point", "direction"),
    [
        (propagator, 0 * SIGMA_X, SIGMA_X),
        (propagator, 0 * SIGMA_Y, SIGMA_Y),
        (propagator, RING, np.kron(SIGMA_Y, SIGMA_X) + np.diag([1, 0, 0, 2])),
        (propagator, SIGMA_Y + np.diag([1, 2]), SIGMA_X),
        (evolved, 0 * SIGMA_X, SIGMA_X),
        (evolved, np.kron(SIGMA_Y, np.eye(2)), RING + np.diag([1, 0, 0, 2])),
        (rebuilt, np.diag([1, 0j]), normal(2, 2, dtype=complex)),
        (polar_factor, SIGMA_Y, normal(2, 2, dtype=complex)),
    ],
)
def test_functions_of_a_matrix_at_ties(function, point, direction):
    def loss(t):
        result = function(point + t * direction)
        return np.sum(result * normal(*result.shape, dtype=complex, seed=3)).real

    for slope in (nt.grad(loss), nt.trace(nt.grad(loss)), lambda t: nt.jvp(loss, [t], [1.0])[1]):
        np.testing.assert_allclose(slope(0.0), differences(loss), 1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        lambda t: np.sum(np.roots(np.array([1, 2, 1 + t])) ** 2).real,
        lambda t: np.linalg.eigvals(np.array([[1, 1], [t, 1]])).prod().real,
        lambda t: (np.sign(z := t + 0j) * np.tanh(abs(z))).real,
        lambda t: (abs(z := t + 0j) * np.exp(1j * np.angle(z))).real,
        lambda t: np.tanh(np.hypot(t, 2 * t)) * np.sin(np.arctan2(2 * t, t)),
    ],
)
def test_a_slope_that_a_singular_step_hides_is_not_made_up(loss):
    assert abs(differences(loss)) > 0.9
    for gradient in (nt.grad(loss), nt.trace(nt.grad(loss))):
        assert not np.isfinite(gradient(0.0))


def test_the_phase_of_a_masked_field():
    pupil = np.array([1.0, 0.0])
    gradient = nt.grad(lambda x: np.sum(pupil * np.angle(pupil * np.exp(1j * x))))
    for function in (gradient, nt.trace(gradient)):
        assert_same(function(np.array([0.3, 0.4])), pupil)


def test_second_derivatives_at_zeros():
    power = nt.hessian(lambda x: np.sum(np.fft.fftshift(abs(np.fft.fft(x))) ** 2))
    assert_same(power(np.ones(2)), 4 * np.eye(2))
    assert nt.hessian(lambda t: abs(z := t * 1j) * abs(z))(0.0) == 2


def test_reverse_mode_twice_drops_what_is_masked():
    q = np.array([1.0, -1])
    curvature = nt.grad(nt.grad(lambda d: np.where(q > 0, np.cos(np.sqrt(d * q)), 0).sum()))
    with np.errstate(invalid="ignore"):
        for function in (curvature, nt.trace(curvature)):
            np.testing.assert_allclose(function(1.0), (np.sin(1) - np.cos(1)) / 4)
