"""A primitive is one record, and `bind` hands it to the current interpreter.

The values that interpreters exchange are ndarrays and arrays on a device (concrete), IR values
(staged) and wrappers around either, which have a `type` too. Each interpreter runs its rules under
its parent, so transforms nest.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtrace.core.errors import leaked_tracer
from nbtrace.core.nans import nan_origins
from nbtrace.core.rooms import present_sizes, with_enough_room
from nbtrace.core.rules import Batching, Derivative, Lowering
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Variable
from nbtrace.ir.graph import Attrs, Graph, Op, Value
from nbtrace.ir.rewriting import free_symbols, with_sizes
from nbtrace.ir.scopes import setting
from nbtrace.ir.sizes import attribute_symbols
from nbtrace.ir.types import Type

Array = Any  # a value of any interpreter
Sample = tuple[Sequence[Any], Attrs]

CPU, CUDA = DEVICES = "cpu", "cuda"


@dataclass(eq=False, repr=False)
class Primitive(Op):
    """An array-level op, with all that the compiler knows of it.

    Attributes:
        evaluate: The NumPy implementation, which defines its meaning.
        samples: From a random generator to operands and attributes that generic tests try.
        lowering: None only for the ops that a pass knows by name.
        batching: None only for ops that have no operands, or that passes make.
        variadic: `evaluate` returns a sequence of results.
        inlined: From the attributes to a graph that a stage records in this op's place.
        portable: `evaluate` takes operands on any device, and may give results on any.
    """

    evaluate: Callable[..., Any]
    samples: Callable[[np.random.Generator], Iterator[Sample] | Sequence[Sample]]
    derivative: Derivative | None = None
    lowering: Lowering | None = None
    batching: Batching | None = None
    variadic: bool = False
    inlined: Callable[..., Graph] | None = None
    portable: bool = False

    def __post_init__(self) -> None:
        assert self.name not in Op.by_name, f"two primitives are called {self.name}"
        Op.by_name[self.name] = self

    def __call__(self, *operands: Array, **attrs: Any) -> Array:
        results = bind(self, operands, attrs)
        return results if self.variadic else results[0]

    def compute(self, operands: Sequence[np.ndarray], attrs: Attrs) -> list[np.ndarray]:
        if origins := nan_origins.get():
            return origins.follow(self.name, operands, lambda: self._computed(operands, attrs))
        return self._computed(operands, attrs)

    def _computed(self, operands: Sequence[np.ndarray], attrs: Attrs) -> list[np.ndarray]:
        results = self.evaluate(*operands, **attrs)
        listed = results if self.variadic else (results,)
        return list(listed) if self.portable else [np.asarray(result) for result in listed]


class Resident(ABC):
    """A concrete value in the memory of a device. An op that reads one runs there."""

    device: str
    type: Type

    shape = property(lambda self: self.type.shape)
    dtype = property(lambda self: self.type.dtype)

    @abstractmethod
    def numpy(self) -> np.ndarray:
        """A copy on the host."""

    @abstractmethod
    def compute(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        """An op on this value and others, of which some may be ndarrays."""


def primitive_of(op: Op) -> Primitive:
    assert isinstance(op, Primitive), f"{op} is not an array-level op"
    return op


def type_of(value: Array) -> Type:
    if isinstance(value, np.ndarray):  # `Type(...)` would take twice as long
        return tuple.__new__(Type, (value.dtype, value.shape, False))
    return value.type


def shape_of(value: Array) -> Any:
    return value.shape if isinstance(value, np.ndarray) else value.type.shape


class Wrapper:
    """A value of one interpreter that stands for a value of its parent.

    If it `is_opaque`, that value is not simply its own.
    """

    __slots__ = ("interpreter", "primal", "type")
    is_opaque = False
    has_derivative: Any = True

    def __init__(self, primal: Array, interpreter: Interpreter) -> None:
        self.primal, self.interpreter, self.type = primal, interpreter, type_of(primal)

    def afterwards(self) -> Array:
        """What it is once its interpreter has ended."""
        return self.primal


def settled(value: Array) -> Array:
    """A value without the outer wrappers whose interpreters have ended."""
    while isinstance(value, Wrapper) and not value.interpreter.is_active:
        value = value.afterwards()
    return value


def innermost(value: Array) -> Array:
    """The concrete or staged value under all wrappers. One that is not known counts as staged."""
    while isinstance(value, Wrapper):
        value = Value(value.type) if value.is_opaque else value.primal
    return value


def is_concrete(value: Array) -> bool:
    return isinstance(value, np.ndarray | Resident)


def device_of(value: Array) -> str:
    """A staged value counts as on the CPU: it is its whole program that has a device."""
    while isinstance(value, Wrapper):
        value = value.primal
    return CPU if type(value) is np.ndarray or not isinstance(value, Resident) else value.device


def on_host(value: Array) -> Array:
    """What lies under all wrappers, copied to the host if it is on a device."""
    value = innermost(value)
    return value.numpy() if isinstance(value, Resident) else value


_is_ndarray = np.ndarray.__instancecheck__


class Interpreter:
    """The base interpreter evaluates with NumPy, or on the device that an operand is on."""

    parent: Interpreter | None = None
    stage: Interpreter | None = None  # the one whose graph gets what is bound, if any does
    scope: Interpreter | None = None  # the innermost stage or batch, whose values cannot leave it
    is_transform = False  # whether this one or one around it runs a function of the user's
    is_active = True
    is_eager = False  # whether it is a tape that is recording, with only NumPy beneath it
    # Of a stage: the late sizes that checks have found to equal others. See `bind`.
    equal_sizes: Mapping[Variable, Dim] = {}

    def nest_in(self, parent: Interpreter) -> None:
        self.parent, self.stage, self.scope = parent, parent.stage, parent.scope
        self.is_transform = self.is_transform or parent.is_transform

    def apply(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        if all(map(_is_ndarray, operands)):
            if not (primitive.variadic or primitive.portable or nan_origins.get()):
                return [np.asarray(primitive.evaluate(*operands, **attrs))]
        else:
            operands = [settled(operand) for operand in operands]
            if not all(map(is_concrete, operands)):
                raise leaked_tracer()
            resident = next((x for x in operands if not isinstance(x, np.ndarray)), None)
            if resident and not primitive.portable:
                compute = functools.partial(resident.compute, primitive, operands, attrs)
                origins = nan_origins.get()
                return origins.follow(primitive.name, operands, compute) if origins else compute()
        if primitive.variadic and any(type(attr) is Graph for attr in attrs.values()):
            return _in_rooms(primitive, operands, attrs)
        return primitive.compute(operands, attrs)

    def lineage(self) -> Iterator[Interpreter]:
        interpreter: Interpreter | None = self
        while interpreter:
            yield interpreter
            interpreter = interpreter.parent


def _in_rooms(primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
    regions = (attr for attr in attrs.values() if type(attr) is Graph)
    symbols = [
        *attribute_symbols(tuple(attrs.values())),
        *(x for r in regions for x in free_symbols(r)),
    ]
    if not (rooms := present_sizes(symbols)):
        return primitive.compute(operands, attrs)
    return with_enough_room(
        lambda: primitive.compute(operands, with_sizes(attrs, present_sizes(rooms)))
    )


EVALUATE = Interpreter()

_current: ContextVar[Interpreter] = ContextVar("interpreter", default=EVALUATE)
current_interpreter, set_interpreter = _current.get, _current.set


def is_staging() -> bool:
    return _current.get().stage is not None


def bind(primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
    interpreter = _current.get()
    if interpreter.stage and interpreter.stage.equal_sizes and not sizes_as_they_are.get():
        return _with_equal_sizes(interpreter.stage.equal_sizes, primitive, operands, attrs)
    return interpreter.apply(primitive, operands, attrs)


# While rules run. They were given operands and attributes that agree, under whichever names.
sizes_as_they_are: ContextVar[bool] = ContextVar("sizes_as_they_are", default=False)


def _with_equal_sizes(
    equal: Mapping[Variable, Dim], primitive: Primitive, operands: Sequence[Array], attrs: Attrs
) -> list[Array]:
    """Sizes that must agree are one expression in a graph, so older names for them are replaced."""

    def renamed(x: Array) -> Array:
        shape = tuple(dims.substitute(size, equal) for size in shape_of(x))
        return x if shape == shape_of(x) else primitive_of(Op.by_name["resize"])(x, shape=shape)

    with setting(sizes_as_they_are, True):
        return bind(primitive, [*map(renamed, operands)], with_sizes(attrs, equal))


def interpreting(interpreter: Interpreter) -> AbstractContextManager[Interpreter]:
    return setting(_current, interpreter)
