"""AVX-512's instructions on exponents. Each does the work of several portable ones."""

from collections.abc import Callable

from nbtrace.backends.cpu.assembler import I32, Register, Type

_BITS = 512

# Operands of the instructions: the current rounding; and a significand from 1 to 2, or NaN for a
# negative number.
_AS_SET, _UNSIGNED_OR_NAN = 4, 0b1100


def serves(x: Register) -> bool:
    """Whether the CPU has them, and `x` fills whole registers."""
    return x.function.module.has_avx512 and x.type.lanes * x.type.bits % _BITS == 0


def scaled(x: Register, exponent: Register, is_zero: Register) -> Register:
    """`x * 2**exponent`, rounded once. Lanes that are to be zero meet no slow subnormal."""
    return _by_register(
        lambda x, k, zero: _call("scalef", x, k, active=~zero), x, exponent, is_zero
    )


def exponent(x: Register) -> Register:
    """`floor(log2(abs(x)))`, also of subnormals, zeros and infinities."""
    return _by_register(lambda x: _call("getexp", x), x)


def significand(x: Register) -> Register:
    """`x / 2**exponent(x)`. It is 1 for zeros and infinity, and NaN below zero."""
    return _by_register(
        lambda x: _call("getmant", x, x.function.constant(I32, _UNSIGNED_OR_NAN)), x
    )


def _call(name: str, x: Register, *others: Register, active: Register | None = None) -> Register:
    function, bits = x.function, Type(f"i{x.type.lanes}")
    if active is None:
        mask = function.constant(bits, -1)
    else:
        mask = function.emit(bits, f"bitcast {active} to {bits}")
    symbol = f"llvm.x86.avx512.mask.{name}.p{'s' if x.type.bits == 32 else 'd'}.{_BITS}"
    rest = x.like(0), mask, function.constant(I32, _AS_SET)
    return function.call(x.type, symbol, x, *others, *rest)


def _by_register(emit: Callable[..., Register], *operands: Register) -> Register:
    lanes = operands[0].type.lanes
    if lanes * operands[0].type.bits == _BITS:
        return emit(*operands)
    halves = range(lanes // 2), range(lanes // 2, lanes)
    low, high = (_by_register(emit, *(x.shuffle(half) for x in operands)) for half in halves)
    return low.shuffle(range(lanes), high)
