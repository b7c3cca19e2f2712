"""Tracers for arrays, with NumPy's methods, views and writes.

Values never change. An array is a cell that holds one, and a write puts another in it. A view holds
its base and a function of the base's value: reading it applies that function again if the base has
changed, and writing it sends the new value back through the function's inverse.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core.errors import located, unsupported
from nbtrace.core.primitive import (
    CUDA,
    Array,
    current_interpreter,
    device_of,
    settled,
    shape_of,
    type_of,
)
from nbtrace.core.staging import folding, replay, stage
from nbtrace.frontend.guards.choices import Retrace
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.dispatch import dispatch
from nbtrace.frontend.tracers.numbers import python_size
from nbtrace.frontend.tracers.plain_ops import taped_element, taped_result, with_element
from nbtrace.frontend.tracers.regions import Region, can_write
from nbtrace.frontend.tracers.tracer import HASHING, Form, Tracer
from nbtrace.ir import Value, guards
from nbtrace.ir.rewriting import needed_nodes
from nbtrace.ir.types import DType
from nbtrace.ops.indexing import gather, scatter
from nbtrace.ops.reductions import broadcast
from nbtrace.ops.shapes import reshape, reshaped, transpose, untransposed
from nbtrace.ops.sizes import resize
from nbtrace.ops.slicing import slice_, update
from nbtrace.ops.windows import windows
from nbtrace.runtime.exchange import interface_of
from nbtrace.runtime.transfers import moved

_REBIND = "Write `a = a + b` in place of `a += b`, or work on a copy."


class View(NamedTuple):
    """If it is not `certain`, NumPy may have made a copy instead, depending on the layout.

    `write(base, new)` gives the base's new value, where undoing the ops of `read` would not.
    """

    base: ArrayTracer
    read: Callable[[Array], Array]
    certain: bool = True
    write: Callable[[Array, Array], Array] | None = None


# Each in-place operator, and the plain one.
IN_PLACE = {
    getattr(operator, f"i{name.rstrip('_')}"): getattr(operator, name)
    for name in "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift".split()  # noqa: SIM905
}


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: dispatch(function, (self, *args), kwargs)


def _part_setter(part: Callable[[Any], Any]) -> Callable[[Any, Any], None]:
    def set_part(self: ArrayTracer, value: Any) -> None:
        if self.is_scalar:
            raise AttributeError(located(f"`{part.__name__}` of a scalar is not writable"))
        if part is np.imag and not self.type.is_complex:
            raise TypeError(located("array does not have imaginary part to set"))
        part(self)[...] = value

    return set_part


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: ArrayTracer, other: Any) -> Any:
        if self.is_scalar:
            return NotImplemented  # scalars are immutable: Python rebinds the name instead
        return dispatch(function, (self, other), {})

    return method


class ArrayTracer(Tracer):
    """
    Attributes:
        is_contiguous: Whether it is certain to be in row-major order.
        maybe_same: The arrays that it is on some paths through the program, but not on all.
        protected_as: What it is, if that is something that must not be written.
        is_overwritten: Whether every element is certain to have been written.
        shadow: Zeros that lie as its elements would, if a trace needs to know that.
        taken_by: The function, arguments and keywords that have given this view, in a trace.
    """

    viewing: View | None = None
    taken_by: tuple[Any, Any, Any] | None = None
    shadow: np.ndarray | None = None
    is_contiguous = is_overwritten = False
    holds_its_value = True  # unless a subclass computes it when it is asked for
    protected_as: str | None = None
    _writes = 0
    _is_in_doubt = _has_views = False
    _exports: Collection[Array] = ()
    maybe_same: Sequence[ArrayTracer] = ()

    def __init__(self, value: Array, form: Form = Form.ARRAY) -> None:
        super().__init__(value)
        self.form = form

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` must answer as for the real thing, or user code would take another path."""
        return {Form.ARRAY: np.ndarray, Form.TENSOR: type(self)}.get(self.form) or self.dtype.type

    # The cell

    @property
    def cell(self) -> ArrayTracer:
        """The object that holds this array's value for now."""
        return self

    def become_view(self, view: View, of_value: Array) -> None:
        self.viewing, self._seen, self._writes = view, of_value, view.base.root._writes
        view.base._has_views = True

    def _chain(self) -> list[ArrayTracer]:
        """From the array that owns the memory to this one."""
        chain = [self.cell]
        while view := chain[-1].viewing:
            chain.append(view.base)
        return chain[::-1]

    @property
    def is_scalar(self) -> bool:
        return self.form is Form.SCALAR

    chain = property(_chain)
    writes = property(lambda self: self._writes)
    was_written = property(lambda self: self._writes > 0)

    def may_be(self, other: ArrayTracer) -> None:
        if other is not self and not any(other is known for known in self.maybe_same):
            self.maybe_same, other.maybe_same = [*self.maybe_same, other], [*other.maybe_same, self]

    @property
    def is_constant(self) -> bool:
        if type(self) is not ArrayTracer or type(self.root._value) is not np.ndarray:
            return False
        return type(self.value) is np.ndarray

    def _check_alive(self) -> None:
        if type(self._value) is not np.ndarray:
            super()._check_alive()

    @property
    def root(self) -> ArrayTracer:
        return self._chain()[0]

    @property
    def value(self) -> Array:
        self.cell._check_alive()
        root, *views = self._chain()
        root._value = value = settled(root._value)
        for array in views:
            assert array.viewing
            array._is_in_doubt |= not array.viewing.certain and array._writes != root._writes
            if settled(array._seen) is not value:
                with folding() if type(value) is np.ndarray else nullcontext():
                    seen, value = value, array.viewing.read(value)
                if array.interpreter is current_interpreter() or type(value) is np.ndarray:
                    array._seen, array._value = seen, value
            else:
                array._value = value = settled(array._value)
        if any(array._is_in_doubt for array in (root, *views)):
            if (trace := current_trace()) and not trace.choices.follows_layouts:
                trace.choices.follows_layouts = True
                raise Retrace
            cause = "this array may share memory with another, and one of them was written."
            raise unsupported(
                cause, "Copy what a reshape, a loop or a branch gives, before the write."
            )
        return value

    @property
    def held(self) -> Array:
        """Its value, also if that is in doubt. Whoever takes it must keep the doubt too."""
        return self._value if self._is_in_doubt else self.value

    def doubt(self) -> None:
        """Make it unreadable. A loop or a branch notes that, to take it back with its writes."""
        scope, home = current_interpreter().scope, self.interpreter.scope
        is_outer = home is None or (home.is_active and home is not scope)
        if isinstance(scope, Region) and is_outer and not self._is_in_doubt:
            scope.doubted.append(self)
        self.set_doubt(True)

    def set_doubt(self, is_in_doubt: bool) -> None:
        self._is_in_doubt = is_in_doubt

    def hold(self, value: Array) -> None:
        """Take the same value in another wrapper. That is no write."""
        cell = self.cell
        cell._value = value
        if cell.viewing:
            cell._seen = cell.viewing.base.value

    def write(self, value: Array, is_whole: bool = False) -> None:
        """Unless it `is_whole`, some elements may only have been carried over."""
        chain = self._chain()
        root, scope = chain[0], current_interpreter().scope
        if not can_write(scope, root.interpreter.scope):
            cause = "a loop's step, a branch or a mapped function cannot write to an outer array."
            raise unsupported(cause, _REBIND)
        for array in (*chain, *root.maybe_same):
            if array.protected_as:
                raise unsupported(f"a write to {array.protected_as} cannot be traced.", _REBIND)
        for array in reversed(chain[1:]):
            assert array.viewing
            if not array.viewing.certain:
                root._is_in_doubt, array.viewing, root = True, None, array
                break
            write = array.viewing.write or partial(_written_back, array.viewing.read)
            value = write(array.viewing.base.value, value)
        for other in chain[0].maybe_same:
            other.doubt()
        if isinstance(scope, Region) and scope is not root.interpreter.scope:
            scope.journal.setdefault(id(root), (root, root._value))
        elif is_whole and self.type.nbytes == root.type.nbytes:
            root.is_overwritten = True
        root._value, root._writes = moved(value, device_of(root._value)), root._writes + 1
        for array in chain:
            array._was_written()

    def _was_written(self) -> None:
        pass

    # What is known while tracing

    @property
    def type(self) -> Any:
        return Tracer.type.fget(self.cell)  # type: ignore[attr-defined]

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(python_size, self.type.shape))

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    size = property(lambda self: python_size(self.type.size))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: python_size(self.type.nbytes))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return guards.concrete(self.type.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return (self[i] for i in range(len(self)))

    # What needs the value

    def item(self, *index: int) -> Any:
        return dispatch(np.ndarray.item, (self, *index), {})

    def exported(self) -> Any:
        """The value, for another library to read where it is."""
        return self._known_value("handing it to another library", "Do that outside.", True)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if device_of(self._value) != CUDA:
            raise AttributeError("only an array on the GPU has __cuda_array_interface__")
        # A consumer keeps only this object alive, and a write would give it other memory.
        self._exports = {*self._exports, value := self.exported()}
        return interface_of(value)

    def __hash__(self) -> int:
        if self.form is Form.ARRAY:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self.concrete(HASHING, "Use a Python int or a string as the key.", True).item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.concrete("round()", "Use np.rint.")[()], digits)

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    # Indexing and attributes

    def __setitem__(self, key: Any, new: Any) -> None:
        if self.form is Form.ARRAY and (written := with_element(self, key, new)):
            self.write(written)
        else:
            dispatch(operator.setitem, (self, key, new), {})

    def __getitem__(self, key: Any) -> Any:
        if element := taped_element(self, key):
            return self._like(element)
        return dispatch(operator.getitem, (self, key), {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        attribute = getattr(np.ndarray, name)
        if callable(attribute):
            return lambda *args, **kwargs: dispatch(attribute, (self, *args), kwargs)
        return dispatch(attribute.__get__, (self,), {})

    def __array_namespace__(self, **version: Any) -> Any:
        return np.empty(0).__array_namespace__(**version)

    @property
    def _is_private(self) -> bool:
        """Whether the function has made it, in this very block, and no other array shares it."""
        trace = current_trace()
        is_input = trace and any(x.tracer is self for x in trace.effects.arrays)
        is_shared = self.viewing or self._has_views or self.maybe_same or self.protected_as
        is_here = self.interpreter.scope is current_interpreter().scope
        return (
            type(self) is ArrayTracer
            and self.form is Form.ARRAY
            and is_here
            and not (is_input or is_shared)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "shape" and self._is_private:
            self._value = ArrayTracer(self.value).reshape(value).value
        elif name in _SETTABLE_IN_NUMPY:
            raise unsupported(f"setting `{name}` of an array cannot be traced.", _REBIND)
        elif name == "flat":
            self.flat[:] = value
        else:
            super().__setattr__(name, value)

    # Operators and methods

    __iadd__, __isub__, __imul__, __itruediv__, __ifloordiv__, __imod__, __ipow__ = map(
        _in_place, list(IN_PLACE)[:7]
    )
    __imatmul__, __iand__, __ior__, __ixor__, __ilshift__, __irshift__ = map(
        _in_place, list(IN_PLACE)[7:]
    )

    def _like(self, value: Array) -> ArrayTracer:
        """The result of an op on it, which is a scalar if it has no dimensions."""
        return ArrayTracer(value, Form.ARRAY if value.type.shape else Form.SCALAR)

    def _operate(self, ufunc: np.ufunc, python: Callable[..., Any], *operands: Any) -> Any:
        if result := taped_result(ufunc, operands, self):
            return self._like(result)
        return super()._operate(ufunc, python, *operands)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and (result := taped_result(ufunc, inputs, self)):
            return self._like(result)
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def __pow__(self, other: Any) -> Any:
        is_square = type(other) is int and other == 2 and self.form is not Form.SCALAR
        sample = np.ones(1, bool) if self.dtype == bool else None
        if is_square and (sample is None or np.square(sample).dtype == (sample**2).dtype):
            return np.square(self)  # for bools, that is not the power in every version of NumPy
        return super().__pow__(other)

    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, argmax, argmin = map(_method, (np.max, np.min, np.argmax, np.argmin))
    any, all, cumsum, dot = map(_method, (np.any, np.all, np.cumsum, np.dot))
    ravel, squeeze, swapaxes, take = map(_method, (np.ravel, np.squeeze, np.swapaxes, np.take))
    argsort, argpartition, cumprod = map(_method, (np.argsort, np.argpartition, np.cumprod))
    choose, diagonal, nonzero, put = map(_method, (np.choose, np.diagonal, np.nonzero, np.put))
    repeat, round, trace = map(_method, (np.repeat, np.round, np.trace))
    searchsorted = _method(np.searchsorted)
    T, mT = (property(_method(f)) for f in (np.transpose, np.matrix_transpose))
    real, imag = (property(_method(f), _part_setter(f)) for f in (np.real, np.imag))

    def conjugate(self) -> Any:
        return np.conjugate(self) if self.type.is_complex else self

    conj = conjugate

    @property
    def flat(self) -> Any:
        return _Flat(self)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return dispatch(np.reshape, (self, shape[0] if len(shape) == 1 else shape), kwargs)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def clip(self, min: Any = None, max: Any = None, **kwargs: Any) -> Any:
        return dispatch(np.clip, (self, min, max), kwargs)

    def astype(self, dtype: Any, *, casting: Any = "unsafe", **kwargs: Any) -> Any:
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(located(f"cannot cast {self.dtype} to {dtype} by the rule {casting!r}"))
        return dispatch(np.astype, (self, dtype), kwargs)

    def flatten(self, order: str = "C") -> Any:
        return dispatch(np.ravel, (self, order), {}).copy()

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return dispatch(np.compress, (condition, self, *args), kwargs)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, *args, **kwargs)

    view = _method(np.ndarray.view)

    def tolist(self) -> Any:
        return dispatch(np.ndarray.tolist, (self,), {})

    def fill(self, value: Any) -> None:
        self[...] = value

    def copy(self, order: str = "C") -> Any:
        if order not in ("C", "K", "F"):
            raise unsupported(f"order={order!r} of copy cannot be traced.", 'Use "C" or "F".')
        if order == "F" and self.ndim > 1:
            return self.T.copy().T
        own = self.astype(self.dtype)
        if order != "K" and isinstance(own, ArrayTracer):
            own.is_contiguous, own.shadow = True, None
        return own

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.copy("K")


class _Flat:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        return self._array.size

    def __getitem__(self, key: Any) -> Any:
        return self._array.flatten()[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        self._array.put(ArrayTracer(np.arange(len(self)))[key], values)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._array, dtype).flatten()


_SETTABLE_IN_NUMPY = frozenset({"shape", "dtype", "strides", "data"})


def _written_back(read: Callable[[Array], Array], base: Array, new: Array) -> Array:
    """The base's value once the view that `read` takes of it is `new`."""
    graph, captured = stage("view", lambda x: [read(x)], [Value(type_of(base))])
    path, value = [], graph.outputs[0]
    while value.node:
        path += [value.node] * (value.node.op is not resize)
        value = value.node.operands[0]
    if any(node.op in (broadcast, windows) for node in path):
        raise ValueError(located("assignment destination is read-only"))
    if any(node.op not in (slice_, reshape, transpose, gather) for node in path):
        raise unsupported("a write through this kind of view cannot be traced.", _REBIND)
    wanted = [operand for node in path for operand in node.operands]
    earlier = graph.replace(nodes=needed_nodes(graph.nodes, wanted), outputs=wanted)
    known = dict(zip(wanted, replay(earlier, [base, *captured]), strict=True))
    for node in path:
        before, *indices = (known[operand] for operand in node.operands)
        if node.op is slice_:
            new = update(before, new, starts=node.attrs["starts"], steps=node.attrs["steps"])
        elif node.op is gather:
            new = scatter(before, new, *indices)
        elif node.op is reshape:
            new = reshaped(new, shape_of(before))
        else:
            new = untransposed(new, node.attrs["axes"])
    return new
