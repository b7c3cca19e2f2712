"""`to_torch`: PyTorch's tape takes the place of ours, and a compiled call is one node on it."""

import functools
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any

import numpy as np

from nbtrace.autodiff.masks import Masked
from nbtrace.autodiff.reverse import spread
from nbtrace.core import pytree
from nbtrace.core.errors import DeviceError, located, optional, unsupported
from nbtrace.core.primitive import Array, Interpreter, Primitive, interpreting, on_host, type_of
from nbtrace.core.rooms import rooms_taken
from nbtrace.frontend.jit.traced import strictly_traced
from nbtrace.frontend.tracers.context import eagerly
from nbtrace.frontend.tracers.tensor import Tensor
from nbtrace.frontend.transforms.pickling import with_recipe
from nbtrace.ir.graph import Attrs
from nbtrace.ir.types import DTYPE_NAMES
from nbtrace.ops.shapes import reshape
from nbtrace.ops.slicing import slice_
from nbtrace.runtime.call import Program, Sizes, call, is_ordinary

_DTYPES = {f"torch.{dtype}" for dtype in DTYPE_NAMES}


@with_recipe
def to_torch(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, compiled, as a function of PyTorch's CPU tensors that is one `torch.autograd` node.

    It reads and returns tensors without copying them, and can be differentiated to any order.
    """
    torch, traced = optional("torch", "torch"), strictly_traced(fn)

    def bridged(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.flatten((args, kwargs))
        bridge = _Bridge(torch)
        with interpreting(bridge):
            own = [bridge.wrap_input(x) if isinstance(x, torch.Tensor) else x for x in leaves]
            args, kwargs = pytree.unflatten(structure, own)
            result = traced(*args, **kwargs)
            bridge.refuse_writes()
            return pytree.tree_map(bridge.release, result)

    return bridged


class _Bridge(Interpreter):
    """Values are ndarrays, as ever. It knows which of them are the memory of PyTorch's tensors."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._tensors: dict[int, tuple[np.ndarray, Any]] = {}
        self._arguments: list[tuple[Tensor, np.ndarray]] = []

    def _noted(self, tensor: Any) -> np.ndarray:
        array = _array(tensor)
        self._tensors[id(array)] = array, tensor
        return array

    def wrap_input(self, tensor: Any) -> Tensor:
        if tensor.device.type != "cpu":
            cause = f"to_torch takes tensors on the CPU, and this one is on {tensor.device}."
            raise DeviceError(located(f"{cause}\nMove it with `.cpu()`."))
        if str(tensor.dtype) not in _DTYPES:
            cause = f"to_torch cannot take a tensor of dtype {tensor.dtype}."
            raise unsupported(cause, "Convert it to single or double precision.")
        if tensor.layout is not self._torch.strided or tensor.is_nested:
            raise unsupported(
                "to_torch takes only dense tensors.", "Convert it with `.to_dense()`."
            )
        array = self._noted(tensor)
        self._arguments.append((Tensor(array), array))
        return self._arguments[-1][0]

    def refuse_writes(self) -> None:
        if any(own.value is not array for own, array in self._arguments):
            cause = "the function writes to an argument, which PyTorch's tape would not see."
            raise unsupported(cause, "Write to a copy of it, and return that.")

    def release(self, leaf: Any) -> Any:
        value = leaf.value if isinstance(leaf, Tensor) else leaf
        if id(value) in self._tensors:
            return self._tensors[id(value)][1]
        is_array = isinstance(leaf, Tensor | np.ndarray | np.generic)
        return self._torch.from_numpy(np.array(on_host(value), order="C")) if is_array else leaf

    def apply(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        if primitive in (slice_, reshape) and id(operands[0]) in self._tensors:
            return [self._noted(_part(self._tensors[id(operands[0])][1], **attrs))]
        if primitive is not call:
            return super().apply(primitive, operands, attrs)
        given = [self._tensors[id(x)][1] if id(x) in self._tensors else x for x in operands]
        results = _apply(attrs["program"], attrs["sizes"], attrs["borrowed"], given)
        return [*map(self._noted, results)]


def _part(tensor: Any, shape: Any, starts: Any = None, **_: Any) -> Any:
    """Takes a result out of its room, or an item out of a list's array, on PyTorch's tape."""
    if starts is None:
        return tensor.reshape(shape)
    return tensor[tuple(slice(at, at + n) for at, n in zip(starts, shape, strict=True))].clone()


def _array(x: Any) -> Array:
    try:
        return x.detach().resolve_conj().resolve_neg().numpy() if hasattr(x, "requires_grad") else x
    except RuntimeError as error:
        cause = "this tensor has no memory of its own, as under torch.func and torch.vmap."
        raise unsupported(cause, "Use torch.autograd, or nt.grad and nt.vmap inside.") from error


def _run(program: Program, sizes: Sizes, operands: Sequence[Any]) -> list[Any]:
    with eagerly():
        results = call(*map(_array, operands), program=program, sizes=sizes)
    return [optional("torch", "torch").from_numpy(on_host(result)) for result in results]


def _apply(
    program: Program, sizes: Sizes, borrowed: Collection[int], operands: Sequence[Any]
) -> Sequence[Any]:
    """Operands are PyTorch's tensors or our values. The `borrowed` ones may change later."""
    needed = tuple(getattr(x, "requires_grad", False) for x in operands)
    if not (any(needed) and optional("torch", "torch").is_grad_enabled()):
        return _run(program, sizes, operands)
    kept = [x.copy() if position in borrowed else x for position, x in enumerate(operands)]
    return _node().apply(program, sizes, needed, *kept)


@functools.cache
def _node() -> Any:
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    return type("Compiled", (optional("torch", "torch").autograd.Function,), methods)


def _forward(
    context: Any, program: Program, sizes: Sizes, needed: tuple[bool, ...], *operands: Any
) -> tuple[Any, ...]:
    """All operands are kept, since a second derivative starts from them again."""
    with eagerly():
        derivative = program.derivative(needed)
    results = _run(derivative.forward, sizes, operands)
    outputs = results[: len(program.graph.outputs)]
    kept = {
        position: x
        for position, x in enumerate([*operands, *results])
        if position < len(operands) or position in derivative.split.saved
    }
    tensors = {position: x for position, x in kept.items() if hasattr(x, "requires_grad")}
    context.save_for_backward(*tensors.values())  # PyTorch then notices a write to one
    context.others = {position: x for position, x in kept.items() if position not in tensors}
    declared = (x.type for x in derivative.forward.graph.outputs)
    rooms = rooms_taken(declared, (type_of(_array(x)) for x in results))
    context.call = program, {**sizes, **rooms}, needed, list(tensors)
    context.set_materialize_grads(False)
    varies = derivative.joint.has_cotangent
    context.mark_non_differentiable(*(y for y, v in zip(outputs, varies, strict=True) if not v))
    return tuple(outputs)


def _backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
    program, sizes, needed, positions = context.call
    kept = context.others | dict(zip(positions, context.saved_tensors, strict=True))
    present = tuple(cotangent is not None for cotangent in cotangents)
    given = list(compress(cotangents, present))
    with eagerly():
        if not given:
            return (None,) * (3 + len(needed))
        if not optional("torch", "torch").is_grad_enabled():
            derivative = program.derivative(needed)
            is_seeded = not all(is_ordinary(Masked(_array(x))) for x in given)
            parts = ((False, False),) * len(given)
            backward, _, has_gradient = derivative.backward(present, parts, is_seeded)
            saved = [kept[position] for position in derivative.split.saved]
            gradients: Sequence[Any] = _run(backward, sizes, saved + given)
        elif program.calls_python:
            cause = "create_graph=True would repeat the function's draws, prints or foreign calls."
            raise unsupported(cause, "Do those outside, and pass what they give as an argument.")
        else:
            whole, has_gradient = program.pulled(needed, present)
            gradients = _apply(whole, sizes, (), [*map(kept.get, range(len(needed))), *given])
    return None, None, None, *spread(gradients, has_gradient)
