"""Data-parallel training on MPI. Every rank must attach the same tensors in the same order."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from nbtrace.core.errors import located, optional, unsupported
from nbtrace.core.primitive import Array, is_staging
from nbtrace.frontend.guards.journal import CannotRepeat, is_repetition
from nbtrace.frontend.tracers.tensor import Tensor
from nbtrace.frontend.transforms.manager import Collective, no_grad
from nbtrace.ir.types import BOOL, Type
from nbtrace.ops.effects import host_call
from nbtrace.ops.sources import filled
from nbtrace.runtime.transfers import moved

__all__ = ["allreduce", "broadcast"]


def _mpi() -> Any:
    return optional("mpi4py.MPI", "mpi")


class _Allreduce(Collective):
    def __init__(self, comm: Any, is_mean: bool) -> None:
        super().__init__()
        self._comm, self._is_mean = comm, is_mean

    def combined(
        self, tensor: Tensor, gradient: Array | None, presence: Array | None = None
    ) -> tuple[Array | None, Array | None]:
        type, device = tensor.type, tensor.device
        if gradient is None and not is_staging():
            total = self._total(np.zeros(tensor.shape, type.dtype), is_used=False)
            return None if total is None else moved(total, device), None
        total, is_present = host_call(
            filled(type, 0) if gradient is None else gradient,
            filled(Type(BOOL), gradient is not None) if presence is None else presence,
            function=self._at_run_time,
            types=((type.dtype, tuple(map(int, tensor.shape))), (BOOL, ())),
            name="allreduce",
        )
        return total, None if gradient is not None and presence is None else is_present

    def _at_run_time(self, gradient: np.ndarray, is_used: np.ndarray) -> list[Any]:
        total = self._total(gradient, bool(is_used))
        return [np.zeros_like(gradient) if total is None else total, total is not None]

    def _total(self, gradient: np.ndarray, is_used: bool) -> np.ndarray | None:
        """A last element counts the ranks that have a gradient."""
        if is_repetition.get():
            cause = "check=True runs a step again, which the other ranks would not wait for."
            raise unsupported(cause, "Check the step without allreduce.", CannotRepeat)
        message = np.append(gradient, gradient.dtype.type(is_used))
        self._comm.Allreduce(_mpi().IN_PLACE, message)
        if self._is_mean:
            message /= self._comm.Get_size()
        return message[:-1].reshape(gradient.shape) if message[-1] else None


def allreduce(comm: Any = None, op: str = "mean") -> Collective:
    """A gradient callback that gives every rank the "mean" or the "sum" of their gradients.

    A rank that has not used a tensor adds zeros. If none has, its `.grad` stays None.
    """
    if op not in ("mean", "sum"):
        raise ValueError(located(f'op must be "mean" or "sum", not {op!r}'))
    return _Allreduce(_mpi().COMM_WORLD if comm is None else comm, op == "mean")


def broadcast(tensors: Tensor | Iterable[Tensor], comm: Any = None) -> None:
    """Overwrite the tensors of every rank with those of rank 0."""
    if is_staging():
        raise unsupported("broadcast cannot be compiled.", "Call it once, before training.")
    comm = _mpi().COMM_WORLD if comm is None else comm
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    # All ranks raise, or none: one that raised alone would leave the others waiting.
    types = comm.allgather([x.type if isinstance(x, Tensor) else None for x in listed])
    if any(None in own for own in types):
        raise TypeError(located("broadcast needs Tensors, such as nt.parameters(model) gives."))
    if others := [rank for rank, own in enumerate(types) if own != types[0]]:
        message = f"the tensors of rank {others[0]} differ from rank 0's in number, shape or dtype."
        raise ValueError(located(message))
    with no_grad():
        for tensor in listed:
            comm.Bcast(array := tensor.numpy())
            tensor[...] = array
