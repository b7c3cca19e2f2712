"""Tracers for Python numbers: those that are run-time inputs, and symbolic sizes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array
from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.tracers.context import active_trace
from nbtrace.frontend.tracers.dispatch import dispatch, plugin_of
from nbtrace.frontend.tracers.plain_ops import eager_tape, taped_result
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.ir import bounds, dims, guards
from nbtrace.ir.dims import Dim
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops.complex_parts import conjugate, imag, real
from nbtrace.ops.sources import size_as_array

PYTHON_TYPES = {"b": bool, "i": int, "f": float, "c": complex}
PYTHON_NUMBERS = (bool, int, float, complex)


def _on_value(function: Any, keeps_gradient: bool = False) -> Callable[..., Any]:
    def method(self: "Number", *args: Any) -> Any:
        way_out = "Use the NumPy function of that meaning, or pass a Python int."
        return function(
            self.concrete(f"{function.__name__}()", way_out, keeps_gradient).item(), *args
        )

    return method


# On Python's floats.
_NEVER_RAISING = (np.add, np.subtract, np.multiply, np.negative)


class Number(Tracer):
    """A Python number. If it has a source, a compiled call computes it in Python before it runs.

    Whatever needs the value of such a number gets it, and later calls must have the same.
    """

    form = Form.WEAK

    def __init__(self, value: Array | None, source: Source | None = None) -> None:
        super().__init__(value)
        self.source = source

    @property
    def value(self) -> Array:
        self._check_alive()
        if self._value is None:
            self._value = active_trace().inputs.number_input(self._known_source)
        return super().value

    @property
    def type(self) -> Type:
        if self._value is None:
            return Type(np.dtype(type(active_trace().recorder.values[self._known_source])))
        return super().type

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` must answer as for the real thing, or user code would take another path."""
        return PYTHON_TYPES[self.type.dtype.kind]

    @property
    def _known_source(self) -> Source:
        assert self.source
        return self.source

    @property
    def is_known(self) -> bool:
        """Whether `concrete` will give its value while tracing."""
        return self.source is not None

    @property
    def is_settled(self) -> bool:
        return self.is_known or super().is_settled

    def concrete(self, use: str, way_out: str, *more: Any, **options: Any) -> Any:
        self._check_alive()
        if self.source is None:
            return super().concrete(use, way_out, *more, **options)
        return np.asarray(active_trace().inputs.specialise(self.source))

    def _operate(self, ufunc: np.ufunc, python: Callable[..., Any], *operands: Any) -> Any:
        self._check_alive()
        if not all(type(x) in PYTHON_NUMBERS or isinstance(x, Number) for x in operands):
            is_array = any(isinstance(x, np.ndarray | np.generic) or plugin_of(x) for x in operands)
            return super()._operate(ufunc, python, *operands) if is_array else NotImplemented
        if are_known_numbers(operands):
            return active_trace().inputs.computed(python, operands)
        if ufunc in _NEVER_RAISING and eager_tape():
            with np.errstate(all="ignore"):
                if result := taped_result(ufunc, operands, self):
                    return Number(result)
        return dispatch(python, operands, {})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's functions take a number that comes first as an array, unless they promote it."""
        if args and args[0] is self and function is not np.result_type:
            args = (np.where(True, self, self)[()], *args[1:])
        return dispatch(function, args, kwargs)

    def __bool__(self) -> bool:
        """Later calls need only have the same truth, not the same value."""
        return super().__bool__() if self.source is None else bool((self != 0).concrete("", ""))

    def __format__(self, spec: str) -> str:
        return (
            format(self.concrete("", "").item(), spec)
            if self.is_known
            else super().__format__(spec)
        )

    def __repr__(self) -> str:
        return f"{self}"

    def _part(self, function: Callable[[Any], Any], op: Callable[[Array], Array]) -> Any:
        if self.source is not None:
            return active_trace().inputs.computed(function, [self])
        if self.type.is_complex:
            return Number(op(self.value))
        return self.__class__() if op is imag else self

    real = property(lambda self: self._part(operator.attrgetter("real"), real))
    imag = property(lambda self: self._part(operator.attrgetter("imag"), imag))

    def conjugate(self) -> Any:
        return self._part(operator.methodcaller("conjugate"), conjugate)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return _on_value(getattr, keeps_gradient=True)(self, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Number":
        return self

    __hash__, __round__ = _on_value(hash, keeps_gradient=True), _on_value(round)
    __trunc__, __floor__, __ceil__ = map(_on_value, (math.trunc, math.floor, math.ceil))


def are_known_numbers(operands: Sequence[Any]) -> bool:
    """Whether they are constants and at least one `Number`, which a call knows before it runs."""
    varying = [x for x in operands if type(x) not in PYTHON_NUMBERS]
    return bool(varying) and all(isinstance(x, Number) and x.source is not None for x in varying)


def _divides(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Any]:
    def divide(a: Dim, b: Dim) -> Any:
        if isinstance(b, int) and b < 0:  # as for a range that counts down
            return function(-a, -b) * (1 if function is operator.floordiv else -1)
        if not guards.at_least(b, 1):
            a, b = guards.concrete(a), guards.concrete(b)
        return function(a, b)

    return divide


def _power(a: Dim, b: Dim) -> Any:
    return a * a if b == 2 else guards.concrete(a) ** guards.concrete(b)


_ON_DIMS: dict[Any, Callable[..., Any]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.neg)},
    **{op: _divides(op) for op in (operator.floordiv, operator.mod)},
    operator.pow: _power,
    operator.pos: lambda a: a,
    abs: lambda a: guards.larger(a, -a),
    operator.eq: guards.equal,
    operator.ne: lambda a, b: not guards.equal(a, b),
    operator.le: lambda a, b: guards.at_least(b, a),
    operator.lt: lambda a, b: guards.at_least(b, a + 1),
}


# From the right side less the left.
_CONDITIONS: dict[Any, Callable[[Dim], tuple[Dim, str]]] = {
    operator.eq: lambda gap: (gap, "=="),
    operator.ne: lambda gap: (gap, "!="),
    operator.le: lambda gap: (gap, ">="),
    operator.lt: lambda gap: (gap - 1, ">="),
}


class SizeTest(Number):
    """A comparison of a late size. An `if` branches on it, and other code gets a checked guess."""

    def __init__(self, value: Array, condition: guards.Condition) -> None:
        super().__init__(value)
        self._condition = condition

    def __bool__(self) -> bool:
        return guards.holds(*self._condition)


class Size(Number):
    """A symbolic size, as `x.shape[0]` gives it.

    Comparing it records a guard, and whatever needs its value makes it static. So does a loop's
    index, as far as the answer is the same in every step. Any other is computed at run time.
    """

    type = Type(INDEX)

    @property
    def is_known(self) -> bool:
        return not bounds.unknowns(self.dim)

    def __init__(self, dim: dims.Expr) -> None:
        super().__init__(None)
        self.dim = dim

    @property
    def value(self) -> Array:
        self._check_alive()
        return size_as_array(self.dim)

    def concrete(self, use: str, way_out: str, *more: Any, **options: Any) -> Any:
        self._check_alive()
        return np.asarray(guards.concrete(self.dim))

    def _operate(self, ufunc: np.ufunc, python: Callable[..., Any], *operands: Any) -> Any:
        if python is operator.truediv or not all(type(x) in (int, bool, Size) for x in operands):
            return super()._operate(ufunc, python, *operands)
        if python is operator.pow and not guards.decide(as_dim(operands[1]), ">="):
            return (operands[0] * 1.0) ** operands[1]  # as a negative exponent gives a float
        sides = [*map(as_dim, operands)]
        if python in _CONDITIONS and guards.is_late(*sides):
            condition = guards.Condition(*_CONDITIONS[python](sides[1] - sides[0]))
            if (decided := guards.decide(*condition)) is not None:
                return decided
            return SizeTest(super()._operate(ufunc, python, *operands).value, condition)
        if python not in _ON_DIMS and guards.is_late(*sides):
            return super()._operate(ufunc, python, *operands)
        try:
            if python in _ON_DIMS:
                return python_size(_ON_DIMS[python](*map(as_dim, operands)))
            return python(*map(int, operands))
        except guards.Undecided:
            return super()._operate(ufunc, python, *operands)

    def __bool__(self) -> bool:
        return not guards.equal(self.dim, 0)


def python_size(dim: Any) -> Any:
    return Size(dim) if isinstance(dim, dims.Expr) else dim


def as_dim(size: Any) -> Dim:
    return size.dim if type(size) is Size else operator.index(size)
