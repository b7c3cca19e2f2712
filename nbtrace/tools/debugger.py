"""`debug`: find the line that makes a NaN, and the call at which two runs part."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TextIO

import numpy as np

from nbtrace.core.nans import Origins, nan_origins
from nbtrace.core.primitive import Array, on_host, type_of
from nbtrace.ir.printer import format_type
from nbtrace.ir.scopes import setting
from nbtrace.runtime.watching import Watcher, refuse_while_tracing, watching


class _Checksums(Watcher):
    """A name counts the calls of its own function, so that one call more shifts no other names."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._calls: Counter[str] = Counter()

    def called(self, program: str, outputs: Sequence[Array]) -> None:
        name = "_".join(program.split())
        self._calls[name] += 1
        for number, output in enumerate(outputs):
            digest = hashlib.md5(np.ascontiguousarray(on_host(output)).data, usedforsecurity=False)
            label = f"{name}/call{self._calls[name]}/output{number}"
            self._file.write(f"{label} {format_type(type_of(output))} {digest.hexdigest()}\n")
        self._file.flush()  # a run that crashes must leave all that came before


@contextmanager
def debug(nans: bool = False, checksums: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Watch what this thread computes within the block.

    Args:
        nans: When a result or a gradient has a NaN, raise `FloatingPointError` with the line that
            made it, forward or backward. A NaN that was passed in is no error.
        checksums: A file to write, with a uniquely named line and an MD5 for each output of each
            compiled call.
    """
    refuse_while_tracing()
    with ExitStack() as stack:
        if nans:
            stack.enter_context(setting(nan_origins, nan_origins.get() or Origins()))
            stack.enter_context(watching(Watcher()))
        if checksums is not None:
            file = open(os.fspath(checksums), "w", encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
            stack.enter_context(watching(_Checksums(stack.enter_context(file))))
        yield
