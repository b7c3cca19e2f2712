"""Do an op for every entry along a new first axis at once."""

from collections.abc import Sequence

from nbtrace.core.primitive import Array, Primitive, shape_of
from nbtrace.ir.graph import Attrs
from nbtrace.ops.reductions import broadcast_to


def bind_batched(
    primitive: Primitive, operands: Sequence[Array], flags: Sequence[bool], attrs: Attrs
) -> Array:
    """The flagged operands, one at least, have the new axis. The others serve every entry."""
    assert primitive.batching
    if primitive.batching.selective:
        return primitive.batching.rule(flags, *operands, **attrs)
    size = shape_of(operands[flags.index(True)])[0]
    pairs = zip(operands, flags, strict=True)
    return primitive.batching.rule(
        *(x if flag else broadcast_to(x, (size, *shape_of(x))) for x, flag in pairs), **attrs
    )
