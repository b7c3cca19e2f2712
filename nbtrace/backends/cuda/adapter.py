"""Every call into numba-cuda. It is imported only when a kernel must be compiled or simulated.

numba-cuda turns a kernel's source into PTX, which needs no GPU. Kernels are launched through the
driver (`driver.py`): that lets PTX be kept on disk, and spares a launch numba's work on arguments.
"""

import functools
import hashlib
import importlib.metadata
import importlib.util
import linecache
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from nbtrace.backends import disk_cache
from nbtrace.backends.cuda.printer import ARRAY, IMPORTS, POINTER, Source
from nbtrace.core.errors import DeviceError, located

# PTX for this architecture also runs on all later ones.
DEFAULT_CAPABILITY = (8, 0)

INSTALL = 'Install nbtrace with its extra: `pip install ".[cuda]"` in a clone.'
REPAIR = (
    "Its packages are incomplete, or do not fit each other. In a clone, "
    '`pip install --upgrade --upgrade-strategy eager ".[cuda]"` replaces them with a set that does.'
)


class Ptx(NamedTuple):
    text: str
    is_from_disk: bool


def is_simulated() -> bool:
    return bool(importlib.import_module("numba").config.ENABLE_CUDASIM)


def require_extra() -> None:
    if importlib.util.find_spec("numba_cuda") is None:
        raise DeviceError(located(f"CUDA needs nbtrace[cuda], which is not installed.\n{INSTALL}"))


@contextmanager
def _row_stack_supplied() -> Iterator[None]:
    """numba-cuda 0.30 overloads `np.row_stack` as it loads, and NumPy 2.5 has removed that."""
    if hasattr(np, "row_stack"):
        yield
        return
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        yield
    finally:
        del vars(np)["row_stack"]


@contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # without the toolkit's libraries it is not an ImportError
        raise DeviceError(located(f"numba-cuda cannot be loaded: {error}\n{REPAIR}")) from error


@functools.cache
def _numba_cuda() -> Any:
    with _loading(), _row_stack_supplied():
        cuda = importlib.import_module("numba.cuda")
        if not is_simulated():
            importlib.import_module("numba.cuda.np.arrayobj")
    return cuda


def _defined(name: str, text: str, namespace: dict[str, Any]) -> Any:
    """Under a file name of its own, by which numba's messages and its simulator go."""
    file = f"<{name} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    exec(compile(text, file, "exec"), namespace)
    return namespace[name]


@functools.cache
def _versions() -> list[str]:
    """Of all that decides the PTX. NVVM may be a toolkit's, so it is known by its file."""
    with _loading():
        nvvm = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvvm").abs_path
    status = os.stat(nvvm)
    packages = [importlib.metadata.version(name) for name in ("numba", "numba-cuda")]
    return [*packages, f"{nvvm} {status.st_size} {status.st_mtime_ns}"]


@functools.cache
def to_ptx(source: Source, capability: tuple[int, int] = DEFAULT_CAPABILITY) -> Ptx:
    """Compile a kernel, unless that was done before, here or in another process."""
    if is_simulated():
        raise DeviceError(located("the simulator has no PTX.\nUnset NUMBA_ENABLE_CUDASIM."))
    require_extra()
    key = hashlib.sha256(repr((source, IMPORTS, capability, _versions())).encode()).hexdigest()
    if stored := disk_cache.read(key):
        return Ptx(stored.decode(), is_from_disk=True)
    cuda, numba = _numba_cuda(), importlib.import_module("numba")
    types = numba.types
    kinds = {POINTER: types.CPointer, ARRAY: lambda element: element[::1]}
    signature = tuple(
        kinds.get(kind, lambda element: element)(numba.from_dtype(dtype))
        for kind, dtype in source.parameters
    )
    function = _defined(source.name, IMPORTS + source.text, {"__name__": "nbtrace"})
    # Left out, `debug` and `opt` follow numba's settings. In debug mode a division by zero raises.
    text, _ = cuda.compile_ptx(
        function, signature, debug=False, opt=True, cc=capability, launch_bounds=source.threads
    )
    disk_cache.write(key, text.encode())
    return Ptx(text, is_from_disk=False)


# The simulator replaces `cuda` among the globals of the function that it is given, so the helper
# and the entry are defined beside the kernel. It has no shuffles, and runs one block at a time.
_SIMULATED = """
def shfl_xor_sync(mask, value, lanes):
    exchange = cuda.shared.array(cuda.blockDim.x, object)
    exchange[cuda.threadIdx.x] = value
    cuda.syncthreads()
    value = exchange[cuda.threadIdx.x ^ lanes]
    cuda.syncthreads()
    return value

def entry(run):
    run({name})
"""


def simulated(source: Source, names: dict[str, Any]) -> Callable[[int, Callable[..., None]], None]:
    """A function of a number of blocks and of `run`, which each thread calls with the kernel."""
    cuda = _numba_cuda()
    text = source.text + _SIMULATED.format(name=source.name)
    entry = cuda.jit(_defined("entry", text, {**names, "cuda": cuda}))
    return lambda blocks, run: entry[blocks, source.threads](run)
