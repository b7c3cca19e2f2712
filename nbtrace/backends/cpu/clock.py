"""Time a program's steps by the CPU's own counter, which takes some nanoseconds to read."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager

from nbtrace.backends.cpu import jit
from nbtrace.backends.cpu.assembler import I64, POINTER, Function, Module, Register

# A step's entry in the clock has how often it ran, and for how many ticks.
ENTRY_WORDS = 2

_CALIBRATION_SECONDS = 0.02


def _now(function: Function) -> Register:
    return function.call(I64, "llvm.readcyclecounter")


@contextmanager
def timing(entries: Register, number: int) -> Iterator[None]:
    """Add the code that is emitted within to one of a clock's entries."""
    start = _now(entries.function)
    yield
    amounts = entries.function.integer(1), _now(entries.function) - start
    for position, amount in enumerate(amounts, number * ENTRY_WORDS):
        place = entries.offset("i64", position)
        place.store(place.load(I64) + amount)


@functools.cache
def ticks_per_second() -> float:
    module = Module(has_fma=False)
    function = Function(module, "now", I64, [POINTER, POINTER], exported=True)
    function.finish(_now(function))
    now = functools.partial(jit.entry(), jit.load_for_good(module)["now"], 0, 0)
    ticks, start = now(), time.perf_counter()
    time.sleep(_CALIBRATION_SECONDS)
    return (now() - ticks) / (time.perf_counter() - start)
