"""Loads and stores of several elements in one instruction, which numba-cuda has no words for.

Only kernels import this. An address must be aligned to the size of the whole vector.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.cuda.extending import intrinsic


def _vector_at(builder: Any, pointer: Any, index: Any, lanes: int) -> Any:
    vector = ir.VectorType(pointer.type.pointee, lanes)
    return builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())


def _loading(lanes: int) -> Any:
    def load(typing: Any, pointer: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            place = _vector_at(builder, arguments[0], arguments[1], lanes)
            vector = builder.load(place, align=lanes * pointer.dtype.bitwidth // 8)
            parts = [builder.extract_element(vector, ir.IntType(32)(i)) for i in range(lanes)]
            return context.make_tuple(builder, signature.return_type, parts)

        return types.UniTuple(pointer.dtype, lanes)(pointer, types.int64), generate

    return intrinsic(load)


@intrinsic
def store_vector(typing: Any, pointer: Any, index: Any, values: Any) -> Any:
    lanes = len(values)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _vector_at(builder, arguments[0], arguments[1], lanes)
        vector = place.type.pointee(ir.Undefined)
        for i in range(lanes):
            part = builder.extract_value(arguments[2], i)
            vector = builder.insert_element(vector, part, ir.IntType(32)(i))
        builder.store(vector, place, align=lanes * pointer.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.void(pointer, types.int64, types.UniTuple(pointer.dtype, lanes)), generate


load_2, load_4 = _loading(2), _loading(4)
