"""The code that numba emits where it calls a program, and all use of its internals for that.

It has the addresses of Python objects, and says so to numba, which then keeps no copy of the caller
on disk. Such a copy would go on running the program of an earlier day.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from nbtrace.core import pytree
from nbtrace.ir.dims import Shape
from nbtrace.ir.types import DType

_WORD = ir.IntType(64)


class Leaf(NamedTuple):
    dtype: DType
    shape: Shape
    is_array: bool


class Side(NamedTuple):
    """The arguments or the results."""

    structure: pytree.Structure
    leaves: Sequence[Leaf | None]


class Interface(NamedTuple):
    """
    Attributes:
        prepare: Gives the address of some words: those of `run`, of its table and of its context,
            and then for each argument and result that of its entry in the table. One more word
            follows, which each call sets.
        fail: Raises the exception for what `run` has returned, or makes room to run again.
    """

    name: str
    arguments: Side
    results: Side
    prepare: Callable[[], int]
    fail: Callable[[int], None]


def _numba(module: str = "") -> Any:
    return importlib.import_module(f"numba.{module}".rstrip("."))


def numba_function(interface: Interface) -> tuple[Any, Callable[..., Any]]:
    """numba's type of the function, and the same function for Python to call."""
    numba = _numba()
    result = _type_of(interface.results.structure, iter(interface.results.leaves))

    def typed(typing_context: Any, *args: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _Call(interface, context, builder).emit(signature, values[0])

        given = numba.types.StarArgTuple.from_types([*map(numba.types.unliteral, args)])
        return result(given), generate

    function = _numba("extending").intrinsic(typed)
    typing_context = _numba("core.registry").cpu_target.typing_context
    typing_context.refresh()
    return typing_context.resolve_value_type(function), numba.njit(lambda *args: function(*args))


def _type_of(structure: pytree.Structure, leaves: Iterator[Leaf | None]) -> Any:
    types = _numba().types
    if structure is not None:
        kind, _, children = structure
        items = [_type_of(child, leaves) for child in children]
        return types.BaseTuple.from_types(items, kind if hasattr(kind, "_fields") else None)
    if (leaf := next(leaves)) is None:
        return types.none
    element = _numba().from_dtype(leaf.dtype)
    return types.Array(element, len(leaf.shape), "C") if leaf.is_array else element


class _Mismatch(Exception):
    """With the exception to raise when the call is reached, where numba's would bury the cause."""


class _Call:
    def __init__(self, interface: Interface, context: Any, builder: Any) -> None:
        self._interface, self._context, self._builder = interface, context, builder
        self._types, self._utilities = _numba().types, _numba("core.cgutils")

    def emit(self, signature: Any, arguments: Any) -> Any:
        context, builder = self._context, self._builder
        structure, leaves = self._interface.arguments
        try:
            given = [*self._leaves(structure, iter(leaves), signature.args[0], arguments, "args")]
        except _Mismatch as mismatch:
            with builder.if_then(self._utilities.true_bit):
                self._raise(*mismatch.args)
            return context.get_constant_null(signature.return_type)
        plan = self._plan()
        temporaries: list[tuple[Any, Any]] = []
        pointers = [self._data(*argument, temporaries) for argument in given]
        results = [self._result(leaf) for leaf in self._interface.results.leaves if leaf]
        pointers += [pointer for _, _, pointer in results]

        def word(position: int) -> Any:
            return builder.load(builder.gep(plan, [_WORD(position)]))

        # If `fail` returns, a room has grown, and the program starts again.
        builder.store(_WORD(1), builder.gep(plan, [_WORD(3 + len(pointers))]))  # a new call
        attempt, done = (builder.append_basic_block(name) for name in ("attempt", "done"))
        builder.branch(attempt)
        builder.position_at_end(attempt)
        for position, pointer in enumerate(pointers, 3):
            entry = builder.inttoptr(word(position), _WORD.as_pointer())
            builder.store(builder.ptrtoint(pointer, _WORD), entry)
        run = builder.inttoptr(word(0), ir.FunctionType(_WORD, [_WORD] * 2).as_pointer())
        code = builder.call(run, [word(1), word(2)])
        with builder.if_then(builder.icmp_signed("!=", code, _WORD(0)), likely=False):
            owned = [*temporaries, *(result[:2] for result in results if result[1] is not None)]
            self._call_python(self._interface.fail, code, owned=owned)
            builder.branch(attempt)
        builder.branch(done)
        builder.position_at_end(done)
        for type, array in temporaries:
            context.nrt.decref(builder, type, array)
        values = (
            context.unpack_value(builder, type, pointer) if array is None else array
            for type, array, pointer in results
        )
        return self._built(signature.return_type, values)

    def _raise(self, error: type[Exception], message: str) -> None:
        text = f"{self._interface.name}: {message}\nCall to_numba with such arguments."
        self._context.call_conv.return_user_exc(self._builder, error, (text,))

    def _leaves(
        self, structure: pytree.Structure, leaves: Iterator[Any], type: Any, value: Any, name: str
    ) -> Iterator[tuple[Leaf, Any, Any]]:
        """Check an argument, and give its arrays and numbers with their types."""
        if structure is not None:
            children = structure[2]
            if not isinstance(type, self._types.BaseTuple) or len(type) != len(children):
                raise _Mismatch(
                    TypeError, f"{name} must be a tuple of {len(children)}, not {type}."
                )
            for i, child in enumerate(children):
                item = self._builder.extract_value(value, i)
                yield from self._leaves(child, leaves, type[i], item, f"{name}[{i}]")
        elif (leaf := next(leaves)) is None:
            if type != self._types.none:
                raise _Mismatch(TypeError, f"{name} must be None, not {type}.")
        else:
            (self._check_array if leaf.is_array else self._check_number)(leaf, type, value, name)
            yield leaf, type, value

    def _check_number(self, leaf: Leaf, type: Any, value: Any, name: str) -> None:
        is_number = isinstance(type, self._types.Number | self._types.Boolean)
        if not (is_number and np.can_cast(str(self._types.unliteral(type)), leaf.dtype)):
            raise _Mismatch(
                TypeError, f"{name} must be a number of dtype {leaf.dtype}, not {type}."
            )

    def _check_array(self, leaf: Leaf, type: Any, value: Any, name: str) -> None:
        if not isinstance(type, self._types.Array) or type.dtype != _numba().from_dtype(leaf.dtype):
            raise _Mismatch(TypeError, f"{name} must be an array of {leaf.dtype}, not {type}.")
        wrong = ValueError, f"{name} must have the shape {leaf.shape}, as its example has."
        if type.ndim != len(leaf.shape):
            raise _Mismatch(*wrong)
        builder, array = self._builder, self._array(type, value)
        sizes = self._utilities.unpack_tuple(builder, array.shape, type.ndim)
        for size, expected in zip(sizes, leaf.shape, strict=True):
            with builder.if_then(
                builder.icmp_signed("!=", size, size.type(expected)), likely=False
            ):
                self._raise(*wrong)

    def _array(self, type: Any, value: Any) -> Any:
        return self._context.make_array(type)(self._context, self._builder, value)

    def _plan(self) -> Any:
        """Python can change nothing while the calling function runs, so that asks it only once."""
        builder = self._builder
        known = self._utilities.alloca_once(builder, _WORD)
        with builder.goto_entry_block():
            builder.store(_WORD(0), known)
        with builder.if_then(
            builder.icmp_signed("==", builder.load(known), _WORD(0)), likely=False
        ):
            builder.store(self._call_python(self._interface.prepare), known)
        return builder.inttoptr(builder.load(known), _WORD.as_pointer())

    def _call_python(self, function: Callable[..., Any], *words: Any, owned: Any = ()) -> Any:
        """It gives an int, or its exception ends the calling function and frees the `owned`."""
        context, builder = self._context, self._builder
        python = context.get_python_api(builder)
        state = python.gil_ensure()
        callee = context.add_dynamic_addr(builder, id(function), info="nbtrace")
        objects = [*map(python.long_from_longlong, words)]
        result = python.call_function_objargs(callee, objects)
        for argument in objects:
            python.decref(argument)
        with builder.if_then(self._utilities.is_null(builder, result), likely=False):
            python.gil_release(state)
            for type, array in owned:
                context.nrt.decref(builder, type, array)
            context.call_conv.return_exc(builder)
        number = python.long_as_longlong(result)
        python.decref(result)
        python.gil_release(state)
        return number

    def _data(self, leaf: Leaf, type: Any, value: Any, temporaries: list[tuple[Any, Any]]) -> Any:
        """Where an argument's elements lie in row-major order."""
        context, builder, dense = self._context, self._builder, _type_of(None, iter([leaf]))
        if not leaf.is_array:
            place = self._utilities.alloca_once(builder, context.get_data_type(dense))
            context.pack_value(builder, dense, context.cast(builder, value, type, dense), place)
            return place
        if type.layout != "C" or not type.aligned:
            value = context.compile_internal(builder, _dense, dense(type), [value])
            temporaries.append((type := dense, value))
        return self._array(type, value).data

    def _result(self, leaf: Leaf) -> tuple[Any, Any, Any]:
        """Its type, its array unless it is a number, and where its elements go."""
        context, builder, type = self._context, self._builder, _type_of(None, iter([leaf]))
        if not leaf.is_array:
            return type, None, self._utilities.alloca_once(builder, context.get_data_type(type))
        sizes = [context.get_constant(self._types.intp, size) for size in leaf.shape]
        array = _numba("np.arrayobj")._empty_nd_impl(context, builder, type, sizes)
        return type, array._getvalue(), array.data

    def _built(self, type: Any, values: Iterator[Any]) -> Any:
        if isinstance(type, self._types.BaseTuple):
            items = [self._built(item, values) for item in type]
            return self._context.make_tuple(self._builder, type, items)
        return self._context.get_dummy_value() if type == self._types.none else next(values)


def _dense(array: Any) -> Any:
    copy = np.empty(array.shape, array.dtype)
    for position, element in enumerate(array.flat):
        copy.flat[position] = element
    return copy
