"""The compiled functions that SciPy exports to Cython modules, as capsules."""

import ctypes
import functools
import importlib

_NAME = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
_POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


@functools.cache
def signatures(module: str) -> dict[str, str]:
    """Each function's type, as C writes it. That is its capsule's name."""
    name = _NAME(("PyCapsule_GetName", ctypes.pythonapi))
    capsules = importlib.import_module(module).__pyx_capi__
    return {key: name(capsule).decode() for key, capsule in capsules.items()}


def address_in(module: str, key: str) -> int:
    capsule = importlib.import_module(module).__pyx_capi__[key]
    pointer = _POINTER(("PyCapsule_GetPointer", ctypes.pythonapi))
    return pointer(capsule, signatures(module)[key].encode())
