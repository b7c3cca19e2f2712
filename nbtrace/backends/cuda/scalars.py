"""The loop vocabulary's scalar ops, with NumPy's meaning, as expressions of numba CUDA Python.

numba widens integers, and computes in float64 wherever a float32 meets a bare literal. So every
literal has a type, and every integer result is narrowed again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nbtrace.ir.types import BOOL, DTYPE_NAMES, DType

_INT16, _INT64, _UINT64 = np.dtype(np.int16), np.dtype(np.int64), np.dtype(np.uint64)

_RELATIONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
_BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_ON_BOOLS = {**_BITWISE, "add": "|", "maximum": "|", "multiply": "&", "minimum": "&"}
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}

# The functions of `math`, by the names of the ufuncs that they stand for.
MATH = {
    **{name: name for name in ("sqrt", "hypot", "exp", "expm1", "log", "log1p", "log2", "log10")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "erf")},
    **{name: name for name in ("floor", "ceil", "trunc", "copysign", "fmod")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "power": "pow",
    "absolute": "fabs",
}

# Those of libdevice, in float32 and in float64. A plain product could be contracted with a sum into
# one rounding, so that `a*a - b*b` is not 0 where `a == b`.
LIBDEVICE = {
    "multiply": ("fmul_rn", "dmul_rn"),
    "rint": ("rintf", "rint"),
    "cbrt": ("cbrtf", "cbrt"),
}


# By the dtype that they give.
REINTERPRETING: dict[DType, str] = {
    np.dtype(np.int32): "float_as_int",
    np.dtype(np.int64): "double_as_longlong",
    np.dtype(np.float32): "int_as_float",
    np.dtype(np.float64): "longlong_as_double",
}


def type_name(dtype: DType) -> str:
    return "bool_" if dtype == BOOL else dtype.name


TYPES = {type_name(dtype): dtype.type for dtype in DTYPE_NAMES if dtype.kind != "c"}


ATOMICS = {"add": "add", "maximum": "max", "minimum": "min"}


def has_atomic(combine: str, dtype: DType) -> bool:
    """numba's extremes of floats would drop a NaN."""
    return combine in ATOMICS and dtype.itemsize >= 4 and (combine == "add" or dtype.kind != "f")


def literal(value: Any, dtype: DType) -> str:
    number = dtype.type(value).item()
    if number == -np.inf:
        return f"(-{type_name(dtype)}(inf))"
    return f"{type_name(dtype)}({number!r})"


def select(dtype: DType, condition: str, if_true: str, if_false: str) -> str:
    """Without a branch, each of which adds to numba's compile time."""
    if dtype.itemsize > 1:
        return f"cuda.selp({condition}, {if_true}, {if_false})"
    wide = select(_INT16, condition, f"int16({if_true})", f"int16({if_false})")
    return f"{type_name(dtype)}({wide})"


class Lines:
    """The body of a Python function. The operands of the ops are names."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth, self._count = 1, 0

    def add(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def fresh(self, stem: str = "v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def named(self, expression: str) -> str:
        self.add(f"{(name := self.fresh())} = {expression}")
        return name

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.add(f"{head}:")
        self._depth, count = self._depth + 1, len(self.lines)
        yield
        if len(self.lines) == count:
            self.add("pass")
        self._depth -= 1

    def apply(self, name: str, dtype: DType, *operands: str) -> str:
        """An op's expression. `dtype` is that of the last operand."""
        x, y = operands[0], operands[-1]
        if name == "where":
            return select(dtype, *operands)
        if name in _RELATIONS:
            return f"{x} {_RELATIONS[name]} {y}"
        if dtype == BOOL:
            unary = {"invert": f"not {x}", "absolute": x}
            return unary.get(name) or f"{x} {_ON_BOOLS[name]} {y}"
        if name in ("maximum", "minimum"):
            wins = f"{x} {'>' if name == 'maximum' else '<'} {y}"
            return select(dtype, f"({wins}) | ({x} != {x})" if dtype.kind == "f" else wins, x, y)
        if dtype.kind == "f":
            return self._on_floats(name, dtype, *operands)
        return self._on_integers(name, dtype, x, y)

    def _on_floats(self, name: str, dtype: DType, *operands: str) -> str:
        listed = ", ".join(operands)
        if name in LIBDEVICE:
            return f"libdevice.{LIBDEVICE[name][dtype.itemsize == 8]}({listed})"
        if name == "hypot":  # beside the largest float, libdevice's last digit may overflow
            a, b = (self.named(f"math.fabs({x})") for x in operands)
            result, tiny = f"math.hypot({listed})", literal(np.finfo(dtype).eps, dtype)
            result = select(dtype, f"{b} < {a} * {tiny}", a, result)
            return select(dtype, f"{a} < {b} * {tiny}", b, result)
        if name in MATH:
            return f"math.{MATH[name]}({listed})"
        if name == "tanh_slope":
            inverse = self.named(f"{literal(1, dtype)} / math.cosh({listed})")
            return self._on_floats("multiply", dtype, inverse, inverse)
        if name in _OPERATORS:
            return f" {_OPERATORS[name]} ".join(operands)
        if name in ("floor_divide", "remainder"):
            return self._float_divmod(name, dtype, *operands)
        return {"negative": f"-{listed}", "multiply_add": f"cuda.fma({listed})"}[name]

    def _float_divmod(self, name: str, dtype: DType, x: str, y: str) -> str:
        """Python's rule: the remainder is exact and has the divisor's sign."""
        zero, half, one = (literal(number, dtype) for number in (0, 0.5, 1))
        rest = self.named(f"math.fmod({x}, {y})")
        wraps = self.named(f"({rest} != {zero}) & (({y} < {zero}) ^ ({rest} < {zero}))")
        if name == "remainder":
            moved = select(dtype, wraps, f"{rest} + {y}", rest)
            return select(dtype, f"{rest} == {zero}", f"math.copysign({zero}, {y})", moved)
        multiple = self.named(f"({x} - {rest}) / {y} - {select(dtype, wraps, one, zero)}")
        whole = self.named(f"math.floor({multiple})")
        nearest = select(dtype, f"{multiple} - {whole} > {half}", f"{whole} + {one}", whole)
        signed = select(
            dtype, f"{multiple} == {zero}", f"math.copysign({zero}, {x} / {y})", nearest
        )
        return select(dtype, f"{y} == {zero}", f"{x} / {y}", signed)

    def _on_integers(self, name: str, dtype: DType, x: str, y: str) -> str:
        narrow, zero = type_name(dtype), literal(0, dtype)

        def wrapping(a: str, operator: str, b: str) -> str:
            """numba lets LLVM assume that an int64 never overflows."""
            a, b = (f"uint64({v})" if dtype == _INT64 else v for v in (a, b))
            return f"{narrow}({a} {operator} {b})"

        match name:
            case "add" | "subtract" | "multiply":
                return wrapping(x, _OPERATORS[name], y)
            case "bitwise_and" | "bitwise_or" | "bitwise_xor":
                return f"{narrow}({x} {_BITWISE[name]} {y})"
            case "invert":
                return f"{narrow}(~{x})"
            case "negative":
                return wrapping(zero, "-", x)
            case "absolute":
                return select(dtype, f"{x} < {zero}", wrapping(zero, "-", x), x)
            case "left_shift" | "right_shift":
                return self._shift(name, dtype, x, y)
            case "power":
                result, base = self.named(literal(1, dtype)), self.named(x)
                exponent = self.named(f"uint64({y})")
                with self.block(f"while {exponent} != uint64(0)"):
                    with self.block(f"if {exponent} & uint64(1)"):
                        self.add(f"{result} = {wrapping(result, '*', base)}")
                    self.add(f"{base} = {wrapping(base, '*', base)}")
                    self.add(f"{exponent} = {exponent} >> uint64(1)")
                return result
        # Division is undefined for 0, and for the least integer over -1. Both divide by 1 instead.
        by_minus_one = f"{y} == {literal(-1, dtype) if dtype.kind == 'i' else zero}"
        is_special = f"({y} == {zero}) | ({by_minus_one})"
        divisor = self.named(select(dtype, is_special, literal(1, dtype), y))
        if name == "floor_divide":
            negated = wrapping(zero, "-", x)
            quotient = select(dtype, by_minus_one, negated, f"{narrow}({x} // {divisor})")
            return select(dtype, f"{y} == {zero}", zero, quotient)
        rest = self.named(f"{narrow}({x} % {divisor})")
        is_wrapped = f"({rest} != {zero}) & (({x} < {zero}) ^ ({y} < {zero}))"
        truncated = select(dtype, is_wrapped, wrapping(rest, "-", y), rest)
        return {"remainder": rest, "fmod": truncated}[name]

    def _shift(self, name: str, dtype: DType, x: str, y: str) -> str:
        """A shift by the width or more is undefined. NumPy shifts everything out."""
        narrow, fits = type_name(dtype), f"uint64({y}) < uint64({8 * dtype.itemsize})"
        if name == "right_shift" and dtype.kind == "i":
            return f"{narrow}(int64({x}) >> {select(_INT64, fits, f'int64({y})', 'int64(63)')})"
        operator = "<<" if name == "left_shift" else ">>"
        shifted = f"{narrow}(uint64({x}) {operator} (uint64({y}) & uint64(63)))"
        return select(dtype, fits, shifted, literal(0, dtype))

    def cast(self, x: str, source: DType, target: DType) -> str:
        if target == BOOL:
            return f"{x} != {literal(0, source)}"
        if source.kind != "f" or target.kind == "f":
            return f"{type_name(target)}({x})"
        # C leaves a value that is out of range undefined. This gives what the CPU back end does.
        wide = np.dtype(np.int32 if np.can_cast(target, np.int32) else np.int64)
        low, high = (literal(sign * 2 ** (8 * wide.itemsize - 1), source) for sign in (-1, 1))
        whole = f"{wide.name}({select(source, f'math.fabs({x}) < {high}', x, low)})"
        if target != _UINT64:
            return f"{target.name}({whole})"
        is_large = self.named(f"({x} >= {high}) & ({x} < {literal(2**64, source)})")
        large = f"uint64({select(source, is_large, x, high)})"
        rest = select(target, f"{x} >= {high}", literal(0, target), f"uint64({whole})")
        return select(target, is_large, large, rest)
