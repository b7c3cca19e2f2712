"""Between the objects that user code holds and the values that primitives take."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.autodiff.reverse import NoGrad
from nbtrace.core import pytree
from nbtrace.core.errors import DeviceError, located, unsupported
from nbtrace.core.nans import nan_origins
from nbtrace.core.primitive import (
    CUDA,
    Array,
    Wrapper,
    current_interpreter,
    is_staging,
    settled,
    shape_of,
    type_of,
)
from nbtrace.core.staging import Folding
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.casts import converted
from nbtrace.frontend.tracers.cells import View
from nbtrace.frontend.tracers.deferred import Proxy
from nbtrace.frontend.tracers.dispatch import plugin_of, tensor_device, tracers_among
from nbtrace.frontend.tracers.long_lists import as_one_array
from nbtrace.frontend.tracers.nans import refuse_nans
from nbtrace.frontend.tracers.numbers import PYTHON_NUMBERS, PYTHON_TYPES, Number
from nbtrace.frontend.tracers.rows import Row, blocks
from nbtrace.frontend.tracers.tensor import Tensor, placed
from nbtrace.frontend.tracers.tracer import Form, Tracer, in_form
from nbtrace.frontend.tracers.unavailable import definite, present
from nbtrace.ir import dims, guards
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.types import DTYPE_NAMES, DType, Type
from nbtrace.ops.elementwise import as_dtype
from nbtrace.ops.reductions import broadcast_to
from nbtrace.ops.sources import filled
from nbtrace.runtime.exchange import DLPACK_CUDA, borrowed, is_foreign
from nbtrace.runtime.transfers import moved


def supported_dtype(dtype: Any) -> DType:
    native = np.dtype(dtype)
    native = native if native.isnative else native.newbyteorder("=")
    if native not in DTYPE_NAMES:
        raise unsupported(
            f"this needs an array of dtype {native}, which cannot be traced.",
            "Convert it to single or double precision, or to integers, with astype.",
        )
    return native


def plain_array(x: Any) -> np.ndarray:
    """An ndarray, unless `x` is of an array class whose operators mean something else."""
    kind = type(x)
    is_converted = issubclass(kind, Proxy) and not hasattr(kind, "__array_ufunc__")
    if hasattr(kind, "__array__") and not (
        kind in (np.ndarray, np.memmap) or is_converted or np.isscalar(x)
    ):
        raise unsupported(
            f"a {x.__class__.__module__}.{x.__class__.__name__} cannot be traced: "
            "only a plain ndarray can.",
            "Convert it with np.asarray, and pass a mask as an array of its own.",
        )
    return np.asarray(x)


def unlabelled(x: Any) -> Any:
    """The values of a plug-in's type, such as a Series; and anything else as it is."""
    return plugin.values(x) if not isinstance(x, Tracer) and (plugin := plugin_of(x)) else x


def _holds_tracers(x: Any) -> bool:
    return type(x) in (list, tuple) and any(True for _ in tracers_among(x))


def lift(x: Any) -> Array:
    """As `np.asarray`. A plain array is copied: the user may change it before it is read."""
    if type(x) is not np.ndarray:
        if isinstance(x := present(x), Tracer):
            return x.value
        if _holds_tracers(x := unlabelled(x)) or isinstance(x, Tracer):
            return as_array(x).value
        if is_foreign(x):
            return borrowed(x).copy()
        x = plain_array(x)
    dtype = x.dtype if x.dtype in DTYPE_NAMES else supported_dtype(x.dtype)
    if x.size and not any(x.strides):
        return np.broadcast_to(np.array(x.flat[0], dtype), x.shape)
    return np.array(x, dtype)


def form_of(x: Any) -> Form:
    if isinstance(x, Tracer):
        return x.form
    if isinstance(x, np.generic):
        return Form.SCALAR
    return Form.WEAK if type(x) in PYTHON_NUMBERS else Form.ARRAY


def wrap(value: Array, form: Form = Form.SCALAR) -> Any:
    """What user code gets. Like most of NumPy, by default it gives a scalar for no dimensions."""
    interpreter = current_interpreter()
    value = interpreter.stopped(value) if isinstance(interpreter, NoGrad) else settled(value)
    if origins := nan_origins.get():
        refuse_nans(origins, value)
    device = tensor_device.get()
    is_recorded = isinstance(value, Wrapper) and not interpreter.is_transform  # by a manager
    if form is Form.TENSOR or (form is not Form.WEAK and (device or is_recorded)):
        return Tensor(moved(value, device) if device == CUDA else value, form is Form.SCALAR)
    form = Form.ARRAY if shape_of(value) else form
    is_cell = form is Form.ARRAY and type(interpreter) is Folding
    if isinstance(value, np.ndarray) and not (is_staging() or is_cell):
        return in_form(value.copy(), form)  # nothing follows it, so it needs no tracer
    return Number(value) if form is Form.WEAK else ArrayTracer(value, form)


def python_number(x: Any) -> Any:
    """As `x.item()`, with the gradient."""
    value = lift(x)
    kind = PYTHON_TYPES[type_of(value).dtype.kind.replace("u", "i")]
    return wrap(as_dtype(value, np.dtype(kind)), Form.WEAK)


def tensor(data: Any, dtype: Any = None, device: str = "cpu") -> Tensor:
    """A `Tensor` with a copy of `data`. If that is a tensor, gradients flow back to it."""
    if not isinstance(data, Tracer) and not is_foreign(data):
        is_exporter = hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)
        if is_exporter and data.__dlpack_device__()[0] == DLPACK_CUDA:
            cause = "an array on the GPU can be read only by its __cuda_array_interface__."
            raise DeviceError(located(f"{cause}\nConvert it to a PyTorch or CuPy array first."))
        data = np.from_dlpack(data) if is_exporter else data
        data = np.asarray(plain_array(data) if isinstance(data, np.ndarray) else data, dtype)
    value = lift(data)
    value = value if dtype is None else converted(value, supported_dtype(dtype))
    return wrap(placed(value, device), Form.TENSOR)


def wrap_view(
    base: Any,
    read: Callable[[Array], Array],
    form: Form = Form.ARRAY,
    certain: bool = True,
    write: Callable[[Array, Array], Array] | None = None,
) -> Any:
    """`read` of the base's value, as a view that follows later writes."""
    value = lift(base)
    result = wrap(read(value), Form.SCALAR if form_of(base) is Form.SCALAR else form)
    if isinstance(base, ArrayTracer) and isinstance(result, ArrayTracer):
        result.is_contiguous = False
        if Form.SCALAR not in (base.form, result.form):
            result.become_view(View(base.cell, read, certain, write), value)
    return result


# NumPy's promotion and broadcasting


def operand(x: Any) -> Any:
    """A tracer, a Python number or a plain array: something that `promotion_type` takes."""
    if isinstance(x, Tracer) or type(x) in PYTHON_NUMBERS:
        return x
    return as_array(x) if _holds_tracers(x) else lift(x)


def promotion_type(x: Any) -> Any:
    """An operand's dtype, or a Python type if it is weakly typed."""
    if form_of(x) is not Form.WEAK:
        return x.dtype
    kind = PYTHON_TYPES[x.type.dtype.kind] if isinstance(x, Tracer) else type(x)
    return np.dtype(bool) if kind is bool else kind


def promotion_sample(x: Any) -> Any:
    """What `np.result_type` takes in an operand's place."""
    kind = promotion_type(x)
    return kind() if isinstance(kind, type) else kind


def result_dtype(*operands: Any) -> DType:
    return np.result_type(*map(promotion_sample, operands))


def operand_shape(x: Any) -> Shape:
    return x.type.shape if isinstance(x, Tracer) else np.shape(x)


def cast_operand(x: Any, dtype: DType, shape: Shape) -> Array:
    """An operand cast and broadcast. A Python int that does not fit raises, as in NumPy."""
    if isinstance(x, Number) and x.is_known and dtype.kind in "iu" and dtype != np.int64:
        x = int(x)
    if dtype.kind not in "bc" and promotion_type(x) is complex:
        raise TypeError(located(f"a Python complex cannot be converted to {dtype}"))
    if type(x) in PYTHON_NUMBERS:
        return filled(Type(dtype, shape), x)
    return broadcast_to(converted(x.value if isinstance(x, Tracer) else x, dtype), shape)


def shown(shape: Iterable[Dim]) -> str:
    sizes = ("?" if guards.is_late(size) else guards.current_value(size) for size in shape)
    return str(tuple(sizes)).replace(" ", "").replace("'", "")


def _likely_size(size: Dim) -> Dim:
    """That of `x[:1]` is 1, unless `x` turns out to be empty. A mask's count may be either."""
    is_clipped = guards.is_late(size) and not dims.is_symbol(size) and guards.surely(1 - size)
    is_one = is_clipped and guards.equal(size, 1)
    return 1 if is_one else guards.simplest(size)


def broadcast_shapes(*shapes: Shape, error: type[Exception] = ValueError) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(map(_likely_size, shape), len(result) - len(shape)):
            if size == 1 or size == result[axis]:
                continue
            if result[axis] != 1 and not any(
                guards.equal(*pair) for pair in [(size, result[axis]), (size, 1), (result[axis], 1)]
            ):
                listed = " ".join(map(shown, shapes))
                raise error(
                    located(f"operands could not be broadcast together with shapes {listed}")
                )
            result[axis] = result[axis] if guards.simplest(size) == 1 else size
    return tuple(result)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(guards.equal, a, b))


# Containers that cross the boundary of a transform


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, (Tracer, np.ndarray, np.generic, *PYTHON_NUMBERS)) or is_foreign(leaf)


def is_array(leaf: Any) -> bool:
    return is_numeric(leaf) and type(leaf) not in PYTHON_NUMBERS


def as_array(x: Any) -> Any:
    """As `np.asarray`, but a tracer in any case: so it takes traced indices and assignments."""
    if isinstance(x := unlabelled(x), ArrayTracer):
        return x
    if _holds_tracers(x):
        return as_array(_stacked(x))
    return ArrayTracer(lift(x), Form.ARRAY if form_of(x) is Form.ARRAY else Form.SCALAR)


def _stacked(items: Sequence[Any]) -> Any:
    """What a compiled loop has appended is one array already, or one for each entry."""
    if (whole := as_one_array(items)) is not None:
        return whole
    last = items[-1]
    if type(last) in (list, tuple) and any(type(x) is Row for x in tracers_among(last)):
        return np.stack([as_array(column) for column in zip(*items, strict=True)], 1)
    if type(last) is not Row and type(items[len(items) // 2]) is not Row:
        return np.stack([as_array(item) for item in items])
    return np.concatenate([x if is_run else as_array(x)[None] for x, is_run in blocks(items)])


def writable(x: Any) -> Any:
    """An array that can be assigned what a transform follows."""
    is_plain = type(x) is np.ndarray and x.dtype in DTYPE_NAMES
    return as_array(x) if is_plain and current_interpreter().is_transform else x


def own_copies(tree: Any) -> Any:
    """A step or a branch may write to what it is given, which must not reach the caller."""
    forms = (Form.ARRAY, Form.TENSOR)
    return pytree.tree_map(
        lambda x: writable(x.copy()) if is_numeric(x) and form_of(x) in forms else x, tree
    )


def released(tree: Any) -> Any:
    """With ndarrays again for those of `own_copies` that nothing has come to follow."""
    return pytree.tree_map(lambda x: wrap(x.value, x.form) if type(x) is ArrayTracer else x, tree)


class Packing(NamedTuple):
    """How to put values back into a container. A slot is a value's form, or a leaf to keep."""

    structure: pytree.Structure
    slots: list[Any]

    def strong(self) -> "Packing":
        """For derivatives: that of a Python float has a dtype, float64."""
        return Packing(self.structure, [Form.SCALAR if s is Form.WEAK else s for s in self.slots])

    def rebuild(self, values: Iterable[Array], protected_as: str | None = None) -> Any:
        rest, leaves = iter(values), self.slots.copy()
        for position, slot in enumerate(self.slots):
            if type(slot) is Form:
                leaves[position] = leaf = wrap(next(rest), slot)
                if protected_as and isinstance(leaf, ArrayTracer):
                    leaf.protected_as = protected_as
        return pytree.unflatten(self.structure, leaves)


def unpack(tree: Any, is_value: Any = is_numeric) -> tuple[list[Array], Packing]:
    leaves, structure = pytree.flatten(definite(tree))
    values, slots = [], leaves.copy()
    for position, leaf in enumerate(leaves):
        if is_value(leaf):
            values.append(lift(leaf))
            is_ours = type(leaf) is np.ndarray or isinstance(leaf, Tracer)
            slots[position] = form_of(leaf) if is_ours or not is_foreign(leaf) else Form.TENSOR
    return values, Packing(structure, slots)


def values_like(packing: Packing, tree: Any) -> Sequence[Any] | None:
    """The leaves of `tree` that stand where the packing has values, if it is built alike."""
    leaves = pytree.leaves_like(packing.structure, definite(tree))
    if leaves is None:
        return None
    pairs = list(zip(leaves, packing.slots, strict=True))
    if not all(is_numeric(leaf) if type(s) is Form else leaf is s for leaf, s in pairs):
        return None
    return [leaf for leaf, slot in pairs if type(slot) is Form]


def describe(value: Array) -> str:
    type = type_of(value)
    return f"{type.dtype} of shape {shown(type.shape)}"
