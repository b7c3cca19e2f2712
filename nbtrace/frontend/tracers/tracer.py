"""What user code holds in place of a value, while it is traced or differentiated.

It only translates: each operator becomes the NumPy function of the same meaning, and NumPy's
dispatch protocols bring that back to `dispatch`.
"""

from __future__ import annotations

import enum
import operator
import re
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.autodiff.reverse import NoGrad, Tape
from nbtrace.autodiff.taped import Taped
from nbtrace.core.errors import TraceError, leaked_tracer, unsupported
from nbtrace.core.primitive import (
    Array,
    Wrapper,
    current_interpreter,
    innermost,
    is_concrete,
    is_staging,
    on_host,
    settled,
    type_of,
)
from nbtrace.core.staging import Folding
from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.tracers.context import current_trace, eager_run, is_unconverted
from nbtrace.frontend.tracers.deferred import Proxy
from nbtrace.frontend.tracers.dispatch import LibraryTracer, dispatch, tensor_device
from nbtrace.ir.printer import format_type
from nbtrace.ir.types import Type

HASHING, AS_TEXT, BRANCHING = "hashing", "this use of text", "a branch on this array"
_FOR_FOREIGN_CODE = "For foreign code, use nt.register or nt.Function."


class NeedsPlainValue(TraceError):
    """Code has converted a tracer to a number or an ndarray, as foreign code does."""


class Form(enum.Enum):
    """What the plain function would hold in a tracer's place."""

    ARRAY = "an ndarray"
    SCALAR = "a NumPy scalar"
    WEAK = "a Python number, which takes the dtype of the array that it meets"
    TENSOR = "a Tensor"


def in_form(array: np.ndarray, form: Form) -> Any:
    return array if form is Form.ARRAY else array[()] if form is Form.SCALAR else array.item()


NUMERAL = re.compile(r"\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+")


# Python's operator for each ufunc that has one.
OPERATORS: dict[np.ufunc, Callable[..., Any]] = {}


def _binary(ufunc: np.ufunc, python: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    """The plain and the reflected method."""
    OPERATORS[ufunc] = python
    return (
        lambda self, other: self._operate(ufunc, python, self, other),
        lambda self, other: self._operate(ufunc, python, other, self),
    )


def _unary(ufunc: np.ufunc, python: Callable[..., Any]) -> Callable[..., Any]:
    OPERATORS[ufunc] = python
    return lambda self: self._operate(ufunc, python, self)


def _takes_the_operator(x: Any) -> bool:
    """Whether ndarray would leave an operator to this operand, or it has its own in Python."""
    kind = type(x)
    if getattr(kind, "__array_ufunc__", ...) is None:
        return True
    if not hasattr(kind, "__array_ufunc__"):
        priority = getattr(kind, "__array_priority__", 0)
        return isinstance(priority, int | float) and priority > 0
    if issubclass(kind, Proxy | np.matrix):
        return True
    return issubclass(kind, LibraryTracer) and isinstance(x, np.ndarray)


def note_tracer(tracer: Any) -> None:
    if (run := eager_run.get()) and run.tracers is not None:
        run.tracers.append(weakref.ref(tracer))


class Tracer:
    """
    Attributes:
        source: Where a compiled call finds this very value before it runs, if it can.
    """

    form: Form
    source: Source | None = None

    is_scalar: Any = True
    is_contiguous = False

    # Above pandas' own, so that it leaves operators and ufuncs to a tracer.
    __pandas_priority__ = __array_priority__ = 10_000

    def __init__(self, value: Array) -> None:
        current = current_interpreter()
        self._value, self.interpreter = (
            value,
            current.parent if type(current) is Folding else current,
        )
        note_tracer(self)

    @property
    def is_constant(self) -> bool:
        """Whether it stands for a plain array, to which nothing traced has been written yet."""
        return False

    @property
    def is_settled(self) -> bool:
        """Whether Python can have its value."""
        return is_concrete(innermost(self.value))

    @property
    def value(self) -> Array:
        self._check_alive()
        self._value = settled(self._value)
        return self._value

    @property
    def type(self) -> Type:
        return type_of(self._value)

    def value_on(self, tape: Tape) -> Array | None:
        """Its value, if that is at hand, and is an ndarray or one that this eager tape follows."""
        if type(value := self._value) is not Taped:
            return value if type(value) is np.ndarray else None
        if value.interpreter is not tape or type(value.primal) is not np.ndarray:
            return None
        # What a manager records becomes a Tensor, and so does whatever is computed from one.
        if (tape.is_transform and not tensor_device.get()) or self.form is Form.TENSOR:
            return value
        return None

    def _check_alive(self) -> None:
        if self.interpreter.is_eager and self.interpreter.is_active:
            return
        inner = [x for x in self.interpreter.lineage() if x.is_transform]
        if inner and not (self.interpreter.stage or inner[-1]).is_active:
            raise leaked_tracer()

    def __repr__(self) -> str:
        if self.is_constant:
            return repr(self.value)
        known = on_host(self._value)
        return f"Tracer({known})" if isinstance(known, np.ndarray) else self._placeholder("Tracer")

    def _placeholder(self, name: str) -> str:
        """For a debugger. Converted code makes its text at run time, and does not come here."""
        if is_unconverted.get():
            cause = "code that is not converted makes text of a value that is not known yet."
            raise unsupported(cause, "Format it in a function that has a source file.")
        return f"{name}({format_type(self.type)})"

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        known = on_host(self.value if self.is_constant else self._value)
        if not isinstance(known, np.ndarray):
            return self._placeholder("Tracer")
        text = format(known, spec) if spec else str(known)
        if (run := eager_run.get()) and self.carries_gradient:
            run.taints.update(NUMERAL.findall(text))
        return text

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.form is Form.TENSOR:
            return self.__reduce__()
        known = self.concrete("pickling", "Keep it as an array.", True, NeedsPlainValue)
        return (
            in_form(known, self.form).__reduce_ex__(protocol)
            if self.form is not Form.WEAK
            else (self.__class__, (known.item(),))
        )

    # What needs the value

    @property
    def carries_gradient(self) -> bool:
        is_followed = isinstance(value := self.value, Wrapper) and value.has_derivative
        return is_followed and not isinstance(current_interpreter(), NoGrad)

    def concrete(
        self,
        use: str,
        way_out: str,
        keeps_gradient: bool = False,
        error: Any = TraceError,
    ) -> Any:
        """The value as an ndarray. The result of `use` would need its gradient or not."""
        return on_host(self._known_value(use, way_out, keeps_gradient, error))

    def _known_value(
        self, use: str, way_out: str, keeps_gradient: bool, error: Any = TraceError
    ) -> Any:
        known, trace = innermost(self.value), current_trace()
        if is_concrete(known) and not (keeps_gradient and self.carries_gradient):
            return known
        if is_concrete(known):
            way_out += " If no gradient should flow here, use nt.stop_gradient."
            raise unsupported(f"{use} would drop this value's gradient.", way_out, error)
        if trace and self.source is not None:
            return np.asarray(trace.inputs.specialise(self.source))
        if trace:
            trace.inputs.freeze([self.value])
            # A float changes from call to call. Foreign code gets its values from the program.
            is_key = use in (HASHING, "hash()", AS_TEXT)
            is_steady = not self.type.is_inexact or use in (HASHING, "hash()", BRANCHING)
            if error is TraceError and is_steady:
                needed = (self != 0).value if use == BRANCHING else self.value
                if (found := trace.late.value_of(needed, is_key)) is not None:
                    return found
        when = "while tracing" if trace or is_staging() else "under vmap"
        raise unsupported(f"{use} needs a value that is not known {when}.", way_out, error)

    def __bool__(self) -> bool:
        way_out = (
            "Use np.where, or a plain `if` in a function that has a source file. In a long loop,"
            " generators, `match`, `:=` and searches of lists cannot branch on values."
        )
        return bool(self.concrete(BRANCHING, way_out))

    def __int__(self) -> int:
        return int(self.concrete("int()", "Use x.astype(int), or pass a Python int."))

    def __index__(self) -> int:
        if self.type.is_inexact:
            raise TypeError(f"a {self.type.dtype} cannot be interpreted as an integer")
        way_out = (
            "Pass a Python int, or pass the indexed array as an argument so that it is traced."
        )
        return operator.index(self.concrete("a size, a slice or a plain index", way_out))

    def __float__(self) -> float:
        use = "conversion to a Python number"
        return float(self.concrete(use, _FOR_FOREIGN_CODE, True, NeedsPlainValue))

    def __complex__(self) -> complex:
        use = "conversion to a Python number"
        return complex(self.concrete(use, _FOR_FOREIGN_CODE, True, NeedsPlainValue))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        use = "conversion to a plain array"
        return np.array(self.concrete(use, _FOR_FOREIGN_CODE, True, NeedsPlainValue), dtype)

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch(function, args, kwargs)

    # Operators

    defers_to = staticmethod(_takes_the_operator)

    def _operate(self, ufunc: np.ufunc, python: Callable[..., Any], *operands: Any) -> Any:
        if any(map(self.defers_to, operands)):
            return NotImplemented
        is_count = self.form is Form.SCALAR and self.type.dtype.kind in "iu"
        if is_count and ufunc is np.multiply and any(type(x) in (list, tuple) for x in operands):
            return NotImplemented  # Python repeats the sequence
        return ufunc(*operands)

    __add__, __radd__ = _binary(np.add, operator.add)
    __sub__, __rsub__ = _binary(np.subtract, operator.sub)
    __mul__, __rmul__ = _binary(np.multiply, operator.mul)
    __truediv__, __rtruediv__ = _binary(np.divide, operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide, operator.floordiv)
    __mod__, __rmod__ = _binary(np.remainder, operator.mod)
    __pow__, __rpow__ = _binary(np.power, operator.pow)
    __matmul__, __rmatmul__ = _binary(np.matmul, operator.matmul)
    __and__, __rand__ = _binary(np.bitwise_and, operator.and_)
    __or__, __ror__ = _binary(np.bitwise_or, operator.or_)
    __xor__, __rxor__ = _binary(np.bitwise_xor, operator.xor)
    __lshift__, __rlshift__ = _binary(np.left_shift, operator.lshift)
    __rshift__, __rrshift__ = _binary(np.right_shift, operator.rshift)
    __lt__, __gt__ = _binary(np.less, operator.lt)
    __le__, __ge__ = _binary(np.less_equal, operator.le)
    __eq__ = _binary(np.equal, operator.eq)[0]
    __ne__ = _binary(np.not_equal, operator.ne)[0]
    __neg__, __pos__ = _unary(np.negative, operator.neg), _unary(np.positive, operator.pos)
    __abs__, __invert__ = _unary(np.absolute, abs), _unary(np.invert, operator.invert)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self
