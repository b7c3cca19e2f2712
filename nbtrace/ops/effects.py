"""Ops that act at run time, in program order: checks, and calls back into Python."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from nbtrace.core.errors import refuse_ragged, unsupported
from nbtrace.core.primitive import Array, Primitive, shape_of
from nbtrace.core.rooms import Rooms, once
from nbtrace.core.rules import Batching, Custom, Elements, Linearized, Map, Pushed, Scalars
from nbtrace.ir import guards
from nbtrace.ir.dims import Shape
from nbtrace.ir.types import Type, complex_dtype, in_pairs, real_dtype


def _check(holds: np.ndarray, *, error: type[Exception], message: str) -> np.ndarray:
    if not holds.all():
        raise error(message)
    return holds


def _check_element(scalars: Scalars, index: Shape, holds: Elements, **attrs: Any) -> Any:
    scalars.apply("check", holds[index], **attrs)
    return holds[index]


# Raises `error` unless every element is true, and gives its operand back.
check: Primitive = Primitive(
    "check",
    effect=True,
    infer=lambda holds, *, error, message: holds,
    evaluate=_check,
    lowering=Map(_check_element),
    batching=Batching(lambda holds, **attrs: check(holds, **attrs)),
    samples=lambda rng: [([np.ones(9, bool)], {"error": ValueError, "message": "never"})],
)


def in_room(x: np.ndarray, *, shape: Any, rooms: Rooms = ()) -> np.ndarray:
    """The array in the first corner of one of this shape."""
    for size, most, room in zip(x.shape, shape, rooms, strict=False):
        if room and size > most:
            raise room.outgrown(size)
    result = np.zeros(shape, x.dtype)
    result[tuple(map(slice, x.shape))] = x
    return result


def as_pairs(z: np.ndarray) -> np.ndarray:
    """A complex array as floats, with its two parts along a last axis. Any other as it is."""
    return np.asarray(z)[..., None].view(real_dtype(z.dtype)) if z.dtype.kind == "c" else z


def as_complex(pairs: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pairs).view(complex_dtype(pairs.dtype))[..., 0]


def paired(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the type rule or the implementation of an op that takes complex arrays whole.

    With the attribute `paired`, the flagged operands and all complex results are pairs of floats.
    """

    def whole(x: Any) -> Any:
        return Type(complex_dtype(x.dtype), x.shape[:-1]) if type(x) is Type else as_complex(x)

    def run(*operands: Any, paired: Sequence[bool] | None = None, **attrs: Any) -> Any:
        if paired is None:
            return function(*operands, **attrs)
        own = (whole(x) if flag else x for x, flag in zip(operands, paired, strict=True))
        return [in_pairs(x) if type(x) is Type else as_pairs(x) for x in function(*own, **attrs)]

    return run


def _host_call(
    *operands: np.ndarray,
    function: Callable[..., Sequence[Any]],
    types: Any,
    name: str,
    rooms: Sequence[Rooms] = (),
) -> list[np.ndarray]:
    """Both sides get copies, so that neither can change what the other holds."""
    results = [np.array(result) for result in once(function, [*map(np.array, operands)])]
    for position, own in enumerate(rooms):
        if any(own):
            results[position] = in_room(results[position], shape=types[position][1], rooms=own)
    found = tuple((result.dtype, result.shape) for result in results)
    if found != types:
        cause = f"{name} gave {found} when it was called, but {types} while it was traced."
        raise unsupported(cause, "Its results' dtypes and shapes must not depend on values.")
    return results


def _refuse_derivative(name: str, function: Any, *_: Any) -> NoReturn:
    """A function that was left to the program since its trace was refused has that `refusal`."""
    cause = f"a gradient would have to pass through {name}, which is foreign code."
    error = unsupported(cause, "Use nt.stop_gradient on its arguments, or write an nt.Function.")
    error.args = (getattr(function, "refusal", "") or str(error),)
    raise error


def _linearize_host_call(operands: Sequence[Array], needed: Any, **attrs: Any) -> Linearized:
    refuse = partial(_refuse_derivative, attrs["name"], attrs["function"])
    return Linearized(host_call(*operands, **attrs), refuse)


def _push_host_call(operands: Sequence[Array], tangents: Any, **attrs: Any) -> Pushed:
    results = host_call(*operands, **attrs)
    return results, [partial(_refuse_derivative, attrs["name"], attrs["function"])] * len(results)


def _batch_host_call(
    *operands: Array, function: Any, types: Any, name: str, **rooms: Any
) -> list[Array]:
    if rooms:
        refuse_ragged()
    size = guards.concrete(shape_of(operands[0])[0])
    types = tuple((dtype, tuple(map(guards.concrete, shape))) for dtype, shape in types)
    stacked = tuple((dtype, (size, *shape)) for dtype, shape in types)

    def each(*arrays: np.ndarray) -> list[np.ndarray]:
        stacks = [np.empty(shape, dtype) for dtype, shape in stacked]
        for i in range(size):
            entries = (array[i, ...] for array in arrays)
            results = _host_call(*entries, function=function, types=types, name=name)
            for stack, result in zip(stacks, results, strict=True):
                stack[i] = result
        return stacks

    return host_call(*operands, function=each, types=stacked, name=name)


# Calls `function` on ndarrays. `types` has the dtype and the shape of each of its results. Those
# that have `rooms` are stowed in them.
host_call: Primitive = Primitive(
    "host_call",
    effect=True,
    infer=paired(lambda *operands, types, **attrs: [Type(*type) for type in types]),
    evaluate=paired(_host_call),
    derivative=Custom(_linearize_host_call, _push_host_call),
    batching=Batching(_batch_host_call),
    samples=lambda rng: [
        (
            [rng.integers(0, 9, (4, 5))],
            {"function": lambda x: [x.T], "types": ((np.dtype(int), (5, 4)),), "name": "T"},
        )
    ],
    variadic=True,
)


def _host_op_type(*operands: Type, op: Primitive, attrs: Any) -> Any:
    types = op.infer(*operands, **dict(attrs))
    return types if op.variadic else [types]


# Runs another op's NumPy implementation. Unlike a call of the user's code, that is pure.
host_op = Primitive(
    "host_op",
    infer=paired(_host_op_type),
    evaluate=paired(lambda *operands, op, attrs: op.compute(operands, dict(attrs))),
    samples=lambda rng: [
        (
            [rng.integers(0, 9, 30)],
            {"op": Primitive.by_name["argsort"], "attrs": (("stable", True),)},
        )
    ],
    variadic=True,
)
