"""Fourier transforms on the CPU. The function table has each function and its options."""

import numpy as np
import pytest
import scipy.fft
from support import assert_same, check, check_gradient, normal

import nbtrace as nt

# Each radix, lines that fold once and twice, and lengths that need a convolution.
LENGTHS = [1, 2, 3, 4, 5, 7, 8, 11, 13, 16, 17, 30, 48, 97, 128, 143, 1000, 2310, 4096, 6007, 98304]


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("n", LENGTHS)
def test_any_length_along_any_axis(n, dtype):
    def transforms(line, rows):
        real = np.fft.rfft(rows.real), np.fft.irfft(rows.T, n, 0)
        return np.fft.fft(line), np.fft.ifft(rows), np.fft.fft(rows.T.copy(), axis=0), real

    line, rows = normal(n, dtype=dtype), normal(19, n, dtype=dtype)
    assert_same(nt.trace(transforms)(line, rows), transforms(line, rows))


def test_one_program_serves_any_batch():
    transform = nt.trace(np.fft.fft2)
    for count in (2, 3, 40, 9):
        z = normal(count, 6, 10, dtype=complex)
        assert_same(transform(z), np.fft.fft2(z))
    assert transform.stats.traces == 2


def test_the_length_may_change_from_call_to_call():
    transform = nt.trace(np.fft.rfft, dynamic=True)
    for n in (20, 21, 64):
        assert_same(transform(normal(3, n)), np.fft.rfft(normal(3, n)))


def test_the_thread_count_does_not_change_the_result():
    z, transform, before = (
        normal(300, 256, dtype=complex),
        nt.trace(np.fft.fft2),
        nt.get_num_threads(),
    )
    try:
        nt.set_num_threads(1)
        alone = transform(z)
    finally:
        nt.set_num_threads(before)
    np.testing.assert_array_equal(transform(z), alone)
    assert_same(alone, np.fft.fft2(z))


def diffusion(u, length):
    k = 2 * np.pi * np.fft.rfftfreq(len(u), length / len(u))
    for _ in range(40):
        spectrum = np.fft.rfft(np.tanh(u)) * np.exp(-0.01 * k**2)
        u = np.fft.irfft(spectrum, len(u)) if u[0] < 0.2 else 0.9 * u
    return np.sum(scipy.fft.dct(u) ** 3)


@pytest.mark.parametrize("n", [15, 32])
def test_in_a_loop_and_a_branch(n):
    check(diffusion, normal(n), 3.0)
    check_gradient(diffusion, normal(n), 3.0)


def test_a_real_transform_to_second_order():
    def loss(x, z):
        return np.sum(abs(np.fft.rfft(x, axis=0)) ** 3) + np.sum(np.fft.irfft2(z) ** 3)

    check_gradient(loss, normal(16, 2), normal(3, 10, dtype=complex), order=2)
