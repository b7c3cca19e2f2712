"""Complex programs on a GPU, with cuFFT and without."""

import numpy as np
import pytest
import scipy.fft
from small_sizes import SMALL
from support import assert_same, normal
from systems import plain_numpy
from waves import WAVES

import nbtrace as nt
from nbtrace.backends.cuda.libraries import MOST_PLANS

TRANSFORMS = {
    "rows": (np.fft.fft, (3, 17)),
    "columns": (lambda z: np.fft.ifft(z, 9, 0), (6, 5)),
    "four axes": (np.fft.fftn, (2, 3, 4, 5)),
    "real": (lambda z: np.fft.irfft2(np.fft.rfft2(z.real) * z[0, 0]), (3, 20)),
    "cosine": (lambda z: scipy.fft.dct(z.imag), (2, 7)),
    "empty": (np.fft.fft, (0, 4)),
}


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_go_to_cufft(cufft, name, dtype):
    fn, shape = TRANSFORMS[name]
    z, compiled = normal(*shape, dtype=dtype), nt.trace(fn, backend="cuda", cuda_graph=True)
    for scale in (1, 2, 3):
        assert_same(compiled(z * scale), fn(z * scale))
    program = nt.inspect(compiled)(z).stages[-1].graph
    assert "host" not in {node.op.name for node in program.walk()}


def test_without_cufft_they_go_through_the_host(tiny):
    z = normal(6, 5, dtype=complex)
    assert_same(nt.trace(np.fft.fft2, backend="cuda")(z), np.fft.fft2(z))


def test_old_plans_are_destroyed_unless_a_graph_needs_them(emulator):
    z = normal(3 * MOST_PLANS, 6, dtype=complex)
    captured = nt.trace(np.fft.ifft2, backend="cuda", cuda_graph=True)
    any_batch = nt.trace(np.fft.fft, backend="cuda")
    for count in range(1, len(z)):
        assert_same(captured(z), np.fft.ifft2(z))
        assert_same(any_batch(z[:count]), np.fft.fft(z[:count]))
    assert emulator.counts["cufftCreate"] - emulator.counts["cufftDestroy"] <= MOST_PLANS + 2


@pytest.mark.sampled(one_in=3, with_all=3)
@pytest.mark.parametrize("name", WAVES)
def test_workloads_agree_with_the_cpu(cufft, name):
    loss, params, data = WAVES[name][1](plain_numpy(nt.scan), **SMALL[name])
    step = nt.value_and_grad(loss)
    assert_same(nt.trace(step, backend="cuda")(params, *data), nt.trace(step)(params, *data))
