"""Let a program store into its caller's arrays: in place where it can, and else afterwards."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from nbtrace.passes.donation import Write


def writing(run: Callable[..., Any], writes: Sequence[Write], in_place: Collection[int]) -> Any:
    """`run` computes the outputs `in_place` in their inputs' memory.

    In what the new function returns, None stands for each output that it has stored.
    """
    public = [write for write in writes if not write.is_private]

    def run_and_store(*given: np.ndarray) -> list[Any]:
        arrays, pending = list(given), []
        for output, position, is_whole, _ in public:
            array, is_donated = given[position], output in in_place
            if is_donated and array.flags.carray and array.dtype.isnative:
                continue
            before = None if is_whole else dense_copy(array)
            if is_donated:
                arrays[position] = dense_copy(array if before is None else before)
            elif before is not None:
                arrays[position] = before
            pending.append((array, before, output))
        outputs = list(run(*arrays))
        for array, before, output in pending:
            store_changes(array, before, outputs[output])
        for write in public:
            outputs[write.output] = None
        return outputs

    return run_and_store


def dense_copy(array: np.ndarray) -> np.ndarray:
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def store_changes(array: np.ndarray, before: np.ndarray | None, new: np.ndarray) -> None:
    """Write only what has changed, since another thread or process may be writing the rest."""
    if before is None:
        array[...] = new
    elif new.dtype.kind == "c":
        store_changes(array.real, before.real, new.real)
        store_changes(array.imag, before.imag, new.imag)
    else:
        bits = f"u{new.itemsize}"
        np.copyto(array, new, where=new.view(bits) != before.view(bits))
