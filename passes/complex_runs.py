"""Products and recurrences of complex numbers as loops, for the `decompose` pass.

A reduction in a kernel combines one scalar, and a complex product mixes two.
"""

from nbtrace.control.scan import scan_over
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.ir import dims
from nbtrace.ops import cumulative
from nbtrace.ops import elementwise as ew
from nbtrace.ops.complex_parts import complex_, imag, real
from nbtrace.ops.reductions import Axes, without
from nbtrace.ops.shapes import reshaped, transposed, untransposed
from nbtrace.ops.sources import filled


def running_sum(ones: Array, terms: Array, *, axis: int) -> list[Array]:
    parts = real(terms), imag(terms)
    return [complex_(*(cumulative.recurrence(filled(type_of(x), 1), x, axis=axis) for x in parts))]


def prod(z: Array, *, axes: Axes) -> list[Array]:
    shape = shape_of(z)
    kept, count = without(shape, axes), dims.product(shape[axis] for axis in axes)
    rows = reshaped(transposed(z, (*axes, *without(range(len(shape)), axes))), (count, *kept))
    one = filled(type_of(z).with_shape(kept), 1)
    return scan_over("prod", lambda *two: [ew.multiply(*two)], [one], [rows], (), count, False)


def recurrence(factors: Array, terms: Array, *, axis: int) -> list[Array]:
    def step(last: Array, is_first: Array, factor: Array, term: Array) -> list[Array]:
        return [ew.where(is_first, term, ew.add(ew.multiply(factor, last), term))] * 2

    shape = shape_of(terms)
    order = (axis, *without(range(len(shape)), (axis,)))
    arrays = [transposed(x, order) for x in (cumulative.is_first(terms, axis), factors, terms)]
    zero = filled(type_of(terms).with_shape(without(shape, (axis,))), 0)
    rows = scan_over("recurrence", step, [zero], arrays, (), shape[axis], False)[1]
    return [untransposed(rows, order)]
