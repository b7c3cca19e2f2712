"""Call SciPy from the native code: LAPACK for each matrix, and a special function for each lane."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrace.backends.cpu.arithmetic import cast
from nbtrace.backends.cpu.assembler import I32, VOID, Register, Type
from nbtrace.backends.cpu.frame import Frame
from nbtrace.backends.cpu.maths import for_each_lane
from nbtrace.ir import Node
from nbtrace.ir.types import INDEX
from nbtrace.ops.lapack import address_of
from nbtrace.ops.scalar_functions import Special


def emit_routine(frame: Frame, node: Node, pointers: Sequence[Register]) -> None:
    """The code names the routine, and gets its address when it is loaded. So it can be cached."""
    function, name = frame.function, f"scipy_{node.attrs['name']}"
    function.module.imports[name] = address_of(node.attrs["name"])

    def reference(argument: Any, number: Register) -> Register:
        if isinstance(argument, tuple):
            position, stride = argument
            step = frame.scalar(stride * node.operands[position].type.dtype.itemsize)
            return pointers[position].offset("i8", step * number)
        if isinstance(argument, str):
            value = function.constant(Type("i8"), ord(argument))
        elif isinstance(argument, float):
            value = function.constant(Type("double"), argument)
        else:
            value = frame.scalar(argument).convert("trunc", I32.scalar)
        place = function.allocate(value.type)
        place.store(value)
        return place

    with function.loop(0, frame.scalar(node.attrs["count"])) as number:
        function.call(VOID, name, *(reference(x, number) for x in node.attrs["arguments"]))


def call_special(special: Special, *operands: Register) -> Register:
    function, name = operands[0].function, f"scipy_{special.name}_{special.kinds}"
    assert special.address
    function.module.imports[name] = special.address

    def call(*lane: Register) -> Register:
        pairs = zip(lane, special.kinds, strict=True)
        own = (cast(x, np.dtype(float), INDEX) if kind == "l" else x for x, kind in pairs)
        return function.call(lane[0].type, name, *own, function.constant(I32, 0))

    return for_each_lane(call, *operands)
