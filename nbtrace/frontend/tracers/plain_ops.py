"""Short ways from a call to an eager tape, past the overloads.

An overload spends most of its time on promotion, broadcasting and checking. A ufunc whose operands
agree needs none of that, nor does an element. Any other call comes to the same primitives whenever
its operands have the same types, so those are looked up by its signature.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nbtrace.autodiff.reverse import Tape
from nbtrace.autodiff.taped import Taped
from nbtrace.core.nans import nan_origins
from nbtrace.core.primitive import current_interpreter, type_of
from nbtrace.core.rules import Partials
from nbtrace.frontend.tracers.registry import REGISTERED
from nbtrace.ir.graph import Op
from nbtrace.ops import elementwise as ew
from nbtrace.ops.indexing import gather, scatter
from nbtrace.ops.sources import uniform

# NumPy computes some powers in other ways.
_PRIMITIVES = {
    op.evaluate: op
    for op in Op.by_name.values()
    if type(op) is ew.Elementwise and type(op.derivative) is Partials
    if isinstance(op.evaluate, np.ufunc) and op is not ew.power
}

# By the signature of a call: from the tape and the arrays among the arguments, to the result.
EXPANSIONS: dict[Any, Callable[[Tape, list[Any]], Any]] = {}


def eager_tape() -> Any:
    """The current tape, if it is recording and nothing else is at work. Otherwise None."""
    tape = current_interpreter()
    return tape if tape.is_eager and not nan_origins.get() else None


def _element(x: Any, key: Any) -> tuple[Tape, list[np.ndarray]] | None:
    """The tape and the indices, if a key names one element of an array that is no view."""
    key = key if type(key) is tuple else (key,)
    if not key or x.viewing or not (tape := eager_tape()):
        return None
    if type(value := x.value_on(tape)) is not Taped or len(key) != len(shape := value.type.shape):
        return None
    for i, size in zip(key, shape, strict=True):
        if type(i) is not int or i not in range(size):  # type: ignore[arg-type]
            return None
    return tape, [*map(np.array, key)]


def taped_element(x: Any, key: Any) -> Taped | None:
    found = _element(x, key)
    return found and found[0].apply(gather, [x._value, *found[1]], {})[0]


def with_element(x: Any, key: Any, new: Any) -> Taped | None:
    """The value of `x` after `x[key] = new`."""
    if type(new) is not type(x) or not (found := _element(x, key)):
        return None
    tape, indices = found
    if type(value := new.value_on(tape)) is not Taped or value.type != x.type.with_shape(()):
        return None
    return tape.apply(scatter, [x._value, value, *indices], {})[0]


def taped_result(ufunc: np.ufunc, operands: Sequence[Any], like: Any) -> Taped | None:
    """`like` is a tracer among the operands."""
    if not (primitive := _PRIMITIVES.get(ufunc)) or not (tape := eager_tape()):
        return None
    if type(first := like.value_on(tape)) is not Taped or len(operands) != ufunc.nin:
        return None
    dtype, shape, _ = first.type
    if dtype.kind != "f" or ufunc in REGISTERED:
        return None
    values: list[Any] = []
    for x in operands:
        kind = type(x)
        if x is like:
            values.append(first)
        elif kind is float or kind is int or kind is dtype.type:
            values.append(uniform(dtype.type(x), shape) if shape else np.array(x, dtype))
        elif kind is type(like):
            if type(x := x.value_on(tape)) is not Taped or x.type != first.type:
                return None
            values.append(x)
        elif kind is np.ndarray and x.dtype is dtype and x.shape == shape and any(x.strides):
            values.append(x.copy())  # the user may change it before the backward reads it
        else:
            return None
    return tape.apply_eagerly(primitive, values, {})[0]


def expanded(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of a call whose expansion is known, or None."""
    if (tape := eager_tape()) and (found := signature_of(tape, function, args, kwargs)):
        expansion = EXPANSIONS.get(found[0])
        return expansion(tape, found[1]) if expansion and function not in REGISTERED else None
    return None


def signature_of(
    tape: Tape, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, list[Any]] | None:
    """All that an overload can learn of a call but the arrays' elements; and those arrays."""
    parts, arrays = [function, *kwargs], list[Any]()
    is_described = _describe((*args, *kwargs.values()), tape, parts, arrays)
    return (tuple(parts), arrays) if is_described else None


def _describe(things: Iterable[Any], tape: Tape, parts: list[Any], arrays: list[Any]) -> bool:
    """Add to `parts` and to `arrays`, and say whether every thing was of a kind that is known."""
    for x in things:
        kind = type(x)
        if kind in _LITERALS:
            parts += kind, repr(x) if kind is float else x  # -0.0 equals 0.0
        elif kind is np.ndarray or kind in _SCALARS:
            parts += kind, x.dtype, x.shape, x.flags.c_contiguous
            arrays.append(x)
        elif kind is tuple or kind is list or kind is slice:
            items = (x.start, x.stop, x.step) if kind is slice else x
            parts += kind, len(items)
            if len(items) > MOST_ITEMS or not _describe(items, tape, parts, arrays):
                return False
        elif hasattr(kind, "value_on") and (value := x.value_on(tape)) is not None:
            parts += kind, type(value), type_of(value), x.is_scalar, x.is_contiguous
            arrays.append(x)
        else:
            return False
    return True


_LITERALS = frozenset({int, float, bool, str, type(None), type(...)})
_SCALARS = frozenset({np.float64, np.float32})

# A longer list is data, and is seldom the same twice.
MOST_ITEMS = 16
