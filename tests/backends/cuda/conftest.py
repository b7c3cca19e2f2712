"""A process has one driver: NVIDIA's under `-m gpu`, and otherwise the emulator."""

import dataclasses
import functools
import sys

import pytest
from emulator.driver import Driver

from nbtrace.backends.cuda.driver import installed_machine
from nbtrace.backends.cuda.machine import Machine
from nbtrace.runtime import devices

# Schedules small arrays as a real GPU's are scheduled at full size: with many blocks, each of which
# takes many rows, and with copies to combine.
TINY = Machine(most_threads=64, wanted_threads=512, small_work=0, shared_bytes=512)

_driver = functools.cache(Driver)


@pytest.fixture
def emulator(request):
    """The emulated driver, with its counts at zero."""
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux")
    assert request.config.option.markexpr != "gpu", "it would take the real driver's place"
    driver = _driver()
    devices.gpu()
    driver.counts.clear()
    yield driver
    driver.finish()
    faults, driver.faults = driver.faults, []
    if faults:
        raise faults[0]


@pytest.fixture
def real_gpu(request):
    if request.config.option.markexpr != "gpu":
        pytest.skip("tests on a real GPU run only with `-m gpu`")
    devices.gpu()  # since one was asked for, its absence is an error


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """The device, which starts with generated matrix products alone."""
    request.getfixturevalue("emulator" if request.param == "emulated" else "real_gpu")
    device = devices.gpu()
    monkeypatch.setattr(device, "machine", dataclasses.replace(device.machine, has_blas=False))
    return device


@pytest.fixture
def tiny(gpu):
    gpu.machine = TINY


@pytest.fixture(params=["whole", "spread"])
def either_schedule(gpu, request):
    """Small arrays fit in one block, unless the machine is tiny too."""
    if request.param == "spread":
        gpu.machine = TINY


@pytest.fixture
def blas(gpu, monkeypatch):
    """Every product that cuBLAS can take goes there."""
    if not installed_machine().has_blas:
        pytest.skip("this needs nbtrace[cublas]")
    gpu.machine = Machine(has_blas=True, small_work=0)
    monkeypatch.setattr("nbtrace.backends.cuda.products.FEWEST_BLAS_TERMS", 0)


@pytest.fixture
def cufft(gpu):
    if not installed_machine().has_fft:
        pytest.skip("this needs nbtrace[cufft]")
    gpu.machine = dataclasses.replace(gpu.machine, has_fft=True)
