"""`main(arrays, context)`: a program's entry from Python, which gives it a tuple of ndarrays.

Their data pointers and layouts are read natively, which costs far less than asking NumPy for each.
"""

import sys

from nbtrace.backends.cpu.assembler import I32, I64, POINTER, Function, Module, Register, Type

# Where a tuple's items and the fields of an ndarray lie. They are fixed by C interfaces' macros.
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__
_ARRAY_DTYPE, _ARRAY_FLAGS = _ARRAY_DATA + 40, _ARRAY_DATA + 48
_DTYPE_BYTE_ORDER = object.__basicsize__ + 10
_CONTIGUOUS_AND_ALIGNED = 0x101
_SWAPPED = ord(">" if sys.byteorder == "little" else "<")

# Why a program stopped, other than for a failed check.
HOST_FAILED, NOT_DENSE = -1, -2


def emit_main(module: Module, arguments: int, count: int) -> None:
    """Of the `count` arrays, the first are the caller's `arguments`, which may lie in any way."""
    main = Function(module, "main", I64, [POINTER, POINTER], exported=True)
    arrays, context = main.parameters

    def field(position: Register, offset: int) -> Register:
        array = arrays.offset("i8", _TUPLE_ITEMS).offset("ptr", position).load(POINTER)
        return array.offset("i8", offset)

    with main.loop(0, arguments) as position:
        flags = field(position, _ARRAY_FLAGS).load(I32) & _CONTIGUOUS_AND_ALIGNED
        dtype = field(position, _ARRAY_DTYPE).load(POINTER)
        order = dtype.offset("i8", _DTYPE_BYTE_ORDER).load(Type("i8"))
        with main.when(flags.ne(_CONTIGUOUS_AND_ALIGNED) | order.eq(_SWAPPED)):
            main.finish(main.integer(NOT_DENSE))
    table = main.allocate(POINTER, count)
    with main.loop(0, count) as position:
        table.offset("ptr", position).store(field(position, _ARRAY_DATA).load(POINTER))
    main.finish(main.call(I64, "run", table, context))
