"""Workloads in complex numbers, from optics, quantum computing, fluids and electrochemistry.

They have the form that `workloads.py` describes. All are in double precision.
"""

import numpy as np
from workloads import UNSUPPORTED, normal

WAVES = {}

# torch.compile unrolls this loop, and takes minutes.
UNSUPPORTED["split_step"] = ("torch.compile", "torch.compile-plain")


def wave(build):
    WAVES[build.__name__] = ("waves", build)
    return build


@wave
def phase_retrieval(xp, n=256):
    """The phase in a telescope's pupil, from an image in focus and one out of focus."""

    def loss(params, pupil, defocus, focused, blurred):
        field = pupil * xp.exp(1j * params[0])
        misfit = 0.0
        for wavefront, seen in ((field, focused), (field * defocus, blurred)):
            image = abs(xp.fft.fftshift(xp.fft.fft2(wavefront, norm="ortho"))) ** 2
            misfit = misfit + xp.sum((image - seen) ** 2)
        return misfit

    y, x = np.mgrid[-2 : 2 : n * 1j, -2 : 2 : n * 1j]
    pupil, defocus = 1.0 * (x * x + y * y < 1), np.exp(3j * (x * x + y * y))
    truth = pupil * np.exp(1j * (x * y + 0.5 * x**3))
    spectra = (np.fft.fft2(field, norm="ortho") for field in (truth, truth * defocus))
    images = [abs(np.fft.fftshift(spectrum)) ** 2 for spectrum in spectra]
    return loss, normal(0, "f8", (n, n), scale=0.3), [pupil, defocus, *images]


@wave
def split_step(xp, n=1024, steps=200):
    """A pulse and a gain profile for a fibre, under the nonlinear Schrödinger equation."""

    def loss(params, omega, target):
        pulse, gains, (dispersion, kerr) = params
        dz = 1 / steps
        propagator = xp.exp(0.5j * dispersion * omega**2 * dz)

        def step(field, gain):
            field = xp.fft.ifft(propagator * xp.fft.fft(field))
            return field * xp.exp(1j * kerr * abs(field) ** 2 * dz) * xp.exp(gain * dz), gain

        field, _ = xp.scan(step, pulse + 0j, gains)
        return xp.sum((abs(field) ** 2 - target) ** 2)

    t, omega = np.linspace(-20, 20, n, endpoint=False), 2 * np.pi * np.fft.fftfreq(n, 40 / n)
    params = [1.2 / np.cosh(t), *normal(0, "f8", steps, scale=0.1), np.array([-1.0, 1.1])]
    return loss, params, [omega, np.exp(-t * t)]


@wave
def coating(xp, layers=24, colours=301, angles=9):
    """The thicknesses of a mirror's absorbing layers, by their characteristic matrices."""

    def loss(params, indices, wavelengths, sines, target):
        def admittance(index):
            return xp.sqrt(index**2 - sines[:, None] ** 2)

        def add_layer(fields, layer):
            (e, h), eta = fields, admittance(layer[0])
            delta = 2 * np.pi * eta * layer[1].real / wavelengths
            cos, sin = xp.cos(delta), xp.sin(delta)
            return (cos * e - 1j * sin / eta * h, cos * h - 1j * eta * sin * e), layer

        ones = xp.ones_like(target) + 0j
        stack = xp.stack([indices, params[0] + 0j], 1)
        (e, h), _ = xp.scan(add_layer, (ones, ones * admittance(1.52)), stack)
        r = (admittance(1.0) * e - h) / (admittance(1.0) * e + h)
        return xp.mean((abs(r) ** 2 - target) ** 2)

    indices = np.resize([2.35 + 0.003j, 1.46 + 0.0005j], layers)
    wavelengths, sines = np.linspace(0.4, 0.8, colours), np.sin(np.linspace(0, 0.7, angles))
    target = np.tile(1.0 * (wavelengths > 0.6), (angles, 1))
    return loss, [0.17 / indices.real], [indices, wavelengths, sines, target]


@wave
def circuit(xp, qubits=16, depth=2):
    """The energy of an Ising chain, in the state that rotations and controlled phases prepare."""

    def apply(gate, state, qubit):
        return xp.einsum("ab,ibj->iaj", gate, state.reshape(2**qubit, 2, -1)).reshape(-1)

    def loss(params, state, entangler, energies):
        for angles in params[0]:
            for qubit in range(qubits):
                theta, phi = angles[qubit] / 2
                cos, sin, turn = xp.cos(theta), xp.sin(theta), xp.exp(1j * phi)
                gate = xp.stack([cos / turn, -sin / turn, sin * turn, cos * turn]).reshape(2, 2)
                state = apply(gate, state, qubit)
            state = state * entangler
        return xp.sum(energies * abs(state) ** 2)

    bits = np.arange(2**qubits)[:, None] >> np.arange(qubits) & 1
    spins, start = 1.0 - 2 * bits, np.eye(1, 2**qubits, dtype=complex)[0]
    entangler = np.exp(0.7j * np.sum(bits[:, 1:] & bits[:, :-1], axis=1))
    energies = np.sum(spins[:, 1:] * spins[:, :-1], axis=1) + 0.5 * spins.sum(axis=1)
    return loss, normal(0, "f8", (depth, qubits, 2)), [start, entangler, energies]


@wave
def spectral_flow(xp, n=96, steps=12):
    """The vorticity from which a periodic flow in a plane reaches the one that was seen."""

    def loss(params, kx, ky, dealias, seen, times):
        k2, dt = kx**2 + ky**2, 0.02
        decay, inverse = xp.exp(-1e-3 * k2 * dt), 1 / xp.where(k2 > 0, k2, 1.0)

        def step(w, time):
            psi = w * inverse
            u, v = xp.fft.irfft2(1j * ky * psi), xp.fft.irfft2(-1j * kx * psi)
            advection = u * xp.fft.irfft2(1j * kx * w) + v * xp.fft.irfft2(1j * ky * w)
            return decay * (w - dt * dealias * xp.fft.rfft2(advection)), time

        w, _ = xp.scan(step, xp.fft.rfft2(params[0]) * dealias, times)
        return xp.mean((xp.fft.irfft2(w) - seen) ** 2)

    kx, ky = np.fft.fftfreq(n, 1 / n)[:, None], np.fft.rfftfreq(n, 1 / n)[None]
    dealias = 1.0 * ((abs(kx) < n / 3) & (ky < n / 3))
    data = [kx, ky, dealias, *normal(1, "f8", (n, n)), np.arange(steps, dtype=float)]
    return loss, normal(0, "f8", (n, n)), data


@wave
def impedance(xp, cells=40, frequencies=81):
    """A lead, two arcs with constant-phase elements and finite diffusion, for each cell."""

    def loss(params, omega, seen):
        lead, series, r1, q1, r2, q2, diffusion, tau = xp.exp(params[0])[:, :, None]
        a1, a2 = 0.75 + 0.25 * xp.tanh(params[1])[:, :, None]
        s = 1j * omega
        root = xp.sqrt(s * tau)
        faradaic = r2 + diffusion * xp.tanh(root) / root
        z = 1e-6 * lead * s + series + 1 / (1 / r1 + q1 * s**a1) + 1 / (1 / faradaic + q2 * s**a2)
        return xp.sum(abs((z - seen) / abs(seen)) ** 2)

    omega = 2 * np.pi * np.logspace(-2, 5, frequencies)
    seen = 0.8 + 1 / (1 + 0.3j * omega) + 2 / (1 + (2j * omega) ** 0.7) * np.ones((cells, 1))
    return loss, normal(0, "f8", (8, cells), (2, cells), scale=0.5), [omega, seen]
