"""The process's GPU, which is opened when it is first needed."""

import threading

from nbtrace.backends.cuda import adapter
from nbtrace.backends.cuda.device import Device
from nbtrace.backends.cuda.driver import Gpu, installed_machine
from nbtrace.backends.cuda.machine import SIMULATED, Machine
from nbtrace.backends.cuda.simulator import Simulator

_lock = threading.Lock()
_device: Device | None = None


def gpu() -> Device:
    """Raises `DeviceError` if there is none, with what is missing."""
    global _device
    if _device is None:
        with _lock:
            _device = _device or (Simulator() if adapter.is_simulated() else Gpu())
    return _device


def open_gpu() -> Device | None:
    """The GPU, if anything has used it yet."""
    return _device


def synchronize() -> None:
    """Wait for the work that is queued on the GPU. Without one it does nothing."""
    if _device is not None:
        with _device:
            _device.wait()


def gpu_machine() -> Machine:
    """What programs are scheduled for. That is known without a GPU."""
    if _device is not None:
        return _device.machine
    return SIMULATED if adapter.is_simulated() else installed_machine()
