"""The loop vocabulary's scalar ops, with NumPy's meaning, on scalars and vectors alike."""

import operator
from collections.abc import Callable

import numpy as np

from nbtrace.backends.cpu import maths
from nbtrace.backends.cpu.assembler import Register, Type, Variable
from nbtrace.backends.cpu.functions import FUNCTIONS
from nbtrace.ir.types import BOOL, DType

_RELATIONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}

_OPERATORS: dict[str, Callable[..., Register]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "where": Register.select,
}

_ON_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_INTRINSICS = ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")


def register_type(dtype: DType, lanes: int = 1) -> Type:
    return Type("i1" if dtype == BOOL else memory_scalar(dtype), lanes)


def memory_scalar(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return f"i{8 * dtype.itemsize}"


def apply(name: str, dtype: DType, *operands: Register) -> Register:
    """`dtype` is that of the last operand. All operands have the same number of lanes."""
    x = operands[0]
    if dtype == BOOL and name in _ON_BOOLS:
        return x.binary(_ON_BOOLS[name], operands[1])
    if name in _OPERATORS:
        return _OPERATORS[name](*operands)
    if name in _RELATIONS:
        return x.compare(_RELATIONS[name], operands[1], signed=dtype.kind == "i")
    if dtype.kind == "f":
        return _on_floats(name, *operands)
    return _on_integers(name, dtype.kind == "i", *operands)


def _on_floats(name: str, x: Register, *others: Register) -> Register:
    if name in _INTRINSICS:
        return x.intrinsic(name, *others)
    if name in FUNCTIONS:
        return FUNCTIONS[name](x, *others)
    match name, others:
        case "absolute", ():
            return abs(x)
        case (("maximum" | "minimum"), (y,)):
            # One instruction on x86, which gives y if either is NaN; so only x is left to check.
            # Without the fence LLVM joins the two choices, which takes three times as long.
            chosen = (x > y if name == "maximum" else x < y).select(x, y)
            return x.ne(x).select(x, chosen.intrinsic("arithmetic.fence"))
        case (("floor_divide" | "remainder"), (y,)):
            return _float_divmod(x, y)[name == "remainder"]
    return maths.by_lane(name, x, *others)


def _float_divmod(x: Register, y: Register) -> tuple[Register, Register]:
    """Python's rule: the remainder is exact and has the divisor's sign."""
    zero = x.like(0)
    rest = maths.by_lane("fmod", x, y)
    wraps = rest.ne(0) & ((y < 0) ^ (rest < 0))
    multiple = (x - rest) / y - wraps.select(x.like(1), zero)  # whole, but for rounding
    whole = multiple.intrinsic("floor")
    whole = (multiple - whole > 0.5).select(whole + 1, whole)
    quotient = multiple.eq(0).select(zero.intrinsic("copysign", x / y), whole)
    remainder = rest.eq(0).select(zero.intrinsic("copysign", y), wraps.select(rest + y, rest))
    return y.eq(0).select(x / y, quotient), remainder


def _on_integers(name: str, signed: bool, x: Register, *others: Register) -> Register:
    if name == "absolute":
        return (x < 0).select(-x, x) if signed else x
    (y,) = others
    bits = x.type.bits
    match name:
        case "maximum" | "minimum":
            return x.compare(">" if name == "maximum" else "<", y, signed).select(x, y)
        case "left_shift" | "right_shift":
            # LLVM leaves a shift by the width or more undefined. NumPy shifts everything out.
            fits = y.compare("<", bits, signed=False)
            if name == "right_shift" and signed:
                return x >> fits.select(y, bits - 1)
            return fits.select(x.binary("shl" if name == "left_shift" else "lshr", y), 0)
        case "power":
            return _integer_power(x, y)
    # Division traps on 0, and on the least integer over -1. Both divide by 1 here instead.
    by_minus_one = y.eq(-1) if signed else y.eq(0)
    divisor = (y.eq(0) | by_minus_one).select(1, y)
    quotient = x.binary("sdiv" if signed else "udiv", divisor)
    rest = x - quotient * divisor
    if signed and name != "fmod":
        wraps = rest.ne(0) & ((rest ^ y) < 0)
        quotient, rest = wraps.select(quotient - 1, quotient), wraps.select(rest + y, rest)
    if name == "floor_divide":
        return y.eq(0).select(0, by_minus_one.select(-x, quotient))
    return rest


def _integer_power(x: Register, y: Register) -> Register:
    result, base, exponent = Variable(x.like(1)), Variable(x), Variable(y)
    largest = reduce_lanes("bitwise_or", np.dtype(f"u{y.type.bits // 8}"), y)
    zeros = x.function.call(
        largest.type,
        f"llvm.ctlz.{largest.type.suffix}",
        largest,
        x.function.constant(Type("i1"), 0),
    )
    bits = cast(y.type.bits - zeros, np.dtype(f"u{y.type.bits // 8}"), np.dtype(np.int64))
    with x.function.loop(0, bits):
        result.set((exponent.get() & 1).ne(0).select(result.get() * base.get(), result.get()))
        base.set(base.get() * base.get())
        exponent.set(exponent.get().binary("lshr", 1))
    return result.get()


def cast(x: Register, source: DType, target: DType) -> Register:
    scalar = register_type(target).scalar
    if source == target:
        return x
    if target == BOOL:
        return x.ne(0)
    if source.kind == "f" and target.kind == "f":
        return x.convert("fpext" if target.itemsize > source.itemsize else "fptrunc", scalar)
    if source.kind == "f":
        return _float_to_integer(x, target)
    if source == BOOL and target.kind == "f":  # one `and`, where a conversion would narrow the mask
        return x.select(x.function.constant(x.type.of(scalar), 1), 0)
    if target.kind == "f":
        return x.convert("sitofp" if source.kind == "i" else "uitofp", scalar)
    if x.type.bits > 8 * target.itemsize:
        return x.convert("trunc", scalar)
    return (
        x
        if x.type.scalar == scalar
        else x.convert("sext" if source.kind == "i" else "zext", scalar)
    )


def _float_to_integer(x: Register, target: DType) -> Register:
    """C leaves a value that is out of range undefined. This is x86-64's scalar conversion."""
    wide = np.dtype(np.int32 if np.can_cast(target, np.int32) else np.int64)
    scalar, limit = memory_scalar(wide), 2 ** (8 * wide.itemsize - 1)
    whole = (abs(x) < limit).select(x.convert("fptosi", scalar), -limit)
    if target == np.uint64:
        large = (x < 2 * limit).select(x.convert("fptoui", scalar), 0)
        return (x >= limit).select(large, whole)
    return cast(whole, wide, target)


def reduce_lanes(name: str, dtype: DType, x: Register, lanes: int = 1) -> Register:
    """Combine the lanes of a vector pairwise, until so many are left."""
    while x.type.lanes > max(lanes, 2):
        half = x.type.lanes // 2
        x = apply(name, dtype, x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
    return x if x.type.lanes == lanes else apply(name, dtype, x.lane(0), x.lane(1))
