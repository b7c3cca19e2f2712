"""Compile a kernel's PTX for the host, and run its blocks under `threads.c`."""

import ctypes
import functools
import itertools
import subprocess
import tempfile
from pathlib import Path

from emulator.ptx import translate

FOLDER = Path(__file__).parent

# Each operation rounds as the PTX says, and an integer wraps.
_EXACT = ["-O0", "-frounding-math", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing"]

_numbers = itertools.count()


def shared_library(text, soname, options=("-O2",), mode=ctypes.DEFAULT_MODE):
    """Build some C and load it, so that it is found under that name."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, soname)
        command = ["cc", *options, "-w", "-pipe", "-shared", "-fPIC", f"-Wl,-soname,{soname}"]
        command += [f"-I{FOLDER}", "-o", path, "-xc", "-", "-lm"]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(str(path), mode)


@functools.cache
def _threads():
    library = shared_library('#include "threads.c"', "libemulated.so", mode=ctypes.RTLD_GLOBAL)
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    library.emulated_launch.argtypes = [pointer, pointer, *[integer] * 3, pointer, integer]
    library.emulated_launch.restype = ctypes.c_char_p
    return library


class HostKernel:
    def __init__(self, ptx):
        self._launch = _threads().emulated_launch
        text, self.words, self._shared_bytes = translate(ptx)
        self._library = shared_library(text, f"libkernel{next(_numbers)}.so", _EXACT)

    def run(self, words, blocks, threads, first_block=0):
        library, grid = self._library, (first_block, blocks, threads)
        shared = ctypes.addressof(ctypes.c_char.in_dll(library, "shared_memory"))
        fault = self._launch(library.entry, words.ctypes.data, *grid, shared, self._shared_bytes)
        assert not fault, fault.decode()
