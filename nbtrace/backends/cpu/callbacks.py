"""Calls from native code back into Python, which keep their exception.

ctypes' callbacks would swallow one that a signal raises before their first line, and go on.
"""

import ctypes
import functools
from typing import NoReturn

import numpy as np

from nbtrace.backends.cpu import jit
from nbtrace.backends.cpu.assembler import I32, I64, POINTER, VOID, Function, Module, Register
from nbtrace.backends.cpu.entry import HOST_FAILED
from nbtrace.backends.cpu.pool import CALLABLE, EXCEPTION, HOST, REQUEST, word

# A request is the number of a host node, or this, or else the complement of a heap slot's number.
POLL = 1 << 62


def call_python(context: Register, request: Register, argument: Register) -> Register:
    """Gives 0, or `HOST_FAILED`. The argument is an address or a number."""
    word(context, REQUEST).store(request)
    word(context, REQUEST + 1).store(argument)
    return context.function.call(I64, word(context, HOST).load(POINTER), context)


@functools.cache
def address() -> int:
    """Of the function that takes the GIL, and calls a context's callable."""
    module = Module(has_fma=False)
    function = Function(module, "call", I64, [POINTER], exported=True)
    (context,) = function.parameters
    state = function.call(I32, "PyGILState_Ensure")
    result = function.call(POINTER, "PyObject_CallNoArgs", word(context, CALLABLE).load(POINTER))
    has_failed = result.convert("ptrtoint", "i64").eq(0)
    with function.when(has_failed):
        function.call(VOID, "PyErr_Fetch", *(word(context, EXCEPTION + i) for i in range(3)))
    function.call(VOID, "Py_DecRef", result)
    function.call(VOID, "PyGILState_Release", state)
    function.finish(has_failed.select(function.integer(HOST_FAILED), 0))
    return jit.load_for_good(module)["call"]


_restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))


def raise_kept(context: np.ndarray) -> NoReturn:
    """The exception of the call that failed."""
    _restore(*context[EXCEPTION : EXCEPTION + 3].tolist())
    raise AssertionError("no exception was kept")
