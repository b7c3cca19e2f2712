"""Between the objects that user code holds and the values that primitives take."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import Array, is_staging, shape_of, type_of
from nbtrace.frontend.tracer import PYTHON_TYPES, Form, Size, Tracer
from nbtrace.ir import guards
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.types import DTYPE_NAMES, DType, Type
from nbtrace.ops.elementwise import as_dtype
from nbtrace.ops.reductions import broadcast_to
from nbtrace.ops.sources import filled

PYTHON_NUMBERS = (bool, int, float)


def supported_dtype(dtype: Any) -> DType:
    native = np.dtype(dtype)
    native = native if native.isnative else native.newbyteorder("=")
    if native not in DTYPE_NAMES:
        raise unsupported(
            f"arrays of dtype {native} cannot be traced.",
            "Convert to float32, float64, an integer type or bool first, with astype.",
        )
    return native


def plain_array(x: Any) -> np.ndarray:
    """An ndarray, unless `x` is of an array class whose operators mean something else."""
    kind = type(x)
    if kind not in (np.ndarray, np.memmap) and hasattr(kind, "__array__") and not np.isscalar(x):
        raise unsupported(
            f"a {kind.__module__}.{kind.__name__} cannot be traced: only a plain ndarray can.",
            "Convert it with np.asarray, and pass a mask as an array of its own.",
        )
    return np.asarray(x)


def lift(x: Any) -> Array:
    """As `np.asarray`. A plain array is copied: the user may change it before it is read."""
    if isinstance(x, Tracer):
        return x.value
    array = plain_array(x)
    dtype = supported_dtype(array.dtype)
    if array.size and not any(array.strides):
        return np.broadcast_to(np.array(array.flat[0], dtype), array.shape)
    return np.array(array, dtype)


def form_of(x: Any) -> Form:
    if isinstance(x, Tracer):
        return x.form
    if isinstance(x, np.generic):
        return Form.SCALAR
    return Form.WEAK if type(x) in PYTHON_NUMBERS else Form.ARRAY


def wrap(value: Array, form: Form = Form.SCALAR, is_shared: bool = False) -> Any:
    """What user code gets. Like most of NumPy, by default it gives a scalar for no dimensions."""
    form = Form.ARRAY if shape_of(value) else form
    if isinstance(value, np.ndarray) and not is_staging():
        return in_form(value.copy(), form)  # nothing follows it, so it needs no tracer
    return Tracer(value, form, is_shared)


def in_form(array: np.ndarray, form: Form) -> Any:
    return array if form is Form.ARRAY else array[()] if form is Form.SCALAR else array.item()


def wrap_view(value: Array, base: Any, form: Form | None = None) -> Any:
    """For a result that NumPy may return as a view of `base`."""
    if isinstance(base, Tracer):
        base.is_shared = True
    own = Form.SCALAR if form_of(base) is Form.SCALAR else Form.ARRAY
    return wrap(value, form or own, is_shared=True)


# NumPy's promotion and broadcasting


def operand(x: Any) -> Any:
    """A tracer, a Python number or a plain array: something that `promotion_type` takes."""
    return x if isinstance(x, Tracer) or type(x) in PYTHON_NUMBERS else lift(x)


def promotion_type(x: Any) -> Any:
    """An operand's dtype, or `int` or `float` if it is weakly typed."""
    if form_of(x) is not Form.WEAK:
        return x.dtype
    kind = PYTHON_TYPES[x.dtype.kind] if isinstance(x, Tracer) else type(x)
    return np.dtype(bool) if kind is bool else kind


def promotion_sample(x: Any) -> Any:
    """What `np.result_type` takes in an operand's place."""
    kind = promotion_type(x)
    return kind() if isinstance(kind, type) else kind


def result_dtype(*operands: Any) -> DType:
    return np.result_type(*map(promotion_sample, operands))


def operand_shape(x: Any) -> Shape:
    return x.type.shape if isinstance(x, Tracer) else np.shape(x)


def converted(x: Any, dtype: DType, shape: Shape) -> Array:
    """An operand cast and broadcast. A Python int that does not fit raises, as in NumPy."""
    if type(x) is Size and dtype.kind in "iu" and dtype != np.int64:
        x = int(x)
    if type(x) in PYTHON_NUMBERS:
        return filled(Type(dtype, shape), x)
    return broadcast_to(as_dtype(x.value if isinstance(x, Tracer) else x, dtype), shape)


def shown(shape: Iterable[Dim]) -> str:
    return str(tuple(map(guards.current_value, shape))).replace(" ", "")


def broadcast_shapes(*shapes: Shape, error: type[Exception] = ValueError) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size == 1 or size == result[axis]:
                continue
            if result[axis] != 1 and not any(
                guards.equal(*pair) for pair in [(size, result[axis]), (size, 1), (result[axis], 1)]
            ):
                listed = " ".join(map(shown, shapes))
                raise error(
                    located(f"operands could not be broadcast together with shapes {listed}")
                )
            result[axis] = size
    return tuple(result)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(guards.equal, a, b))


# Containers that cross the boundary of a transform


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | int | float)


class Packing(NamedTuple):
    """How to put values back into a container. A slot is a value's form, or a leaf to keep."""

    structure: pytree.Structure
    slots: list[Any]

    def leaves(self, values: Iterable[Array], is_shared: bool = False) -> list[Any]:
        rest = iter(values)
        return [wrap(next(rest), s, is_shared) if type(s) is Form else s for s in self.slots]

    def rebuild(self, values: Iterable[Array], is_shared: bool = False) -> Any:
        return pytree.unflatten(self.structure, self.leaves(values, is_shared))


def unpack(tree: Any, is_value: Any = is_numeric) -> tuple[list[Array], Packing]:
    leaves, structure = pytree.flatten(tree)
    slots = [form_of(leaf) if is_value(leaf) else leaf for leaf in leaves]
    return [lift(leaf) for leaf in leaves if is_value(leaf)], Packing(structure, slots)


def values_like(packing: Packing, tree: Any) -> Sequence[Any] | None:
    """The leaves of `tree` that stand where the packing has values, if it is built alike."""
    leaves = pytree.leaves_like(packing.structure, tree)
    if leaves is None:
        return None
    pairs = list(zip(leaves, packing.slots, strict=True))
    if not all(is_numeric(leaf) if type(s) is Form else leaf is s for leaf, s in pairs):
        return None
    return [leaf for leaf, slot in pairs if type(slot) is Form]


def describe(value: Array) -> str:
    type = type_of(value)
    return f"{type.dtype} of shape {shown(type.shape)}"
