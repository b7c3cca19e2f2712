"""Parts of an array, and arrays made of parts."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, Primitive, shape_of, type_of
from nbtrace.core.rules import Batching, Elements, Fold, Linear, Map, Scalars, View
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.graph import Node
from nbtrace.ir.loops import require
from nbtrace.ir.types import Type
from nbtrace.ops.sampling import draw
from nbtrace.ops.shapes import replaced
from nbtrace.ops.sources import filled

Steps = tuple[int, ...]


def _part_type(x: Type, *, starts: Shape, steps: Steps, shape: Shape) -> Type:
    require(len(x.shape) == len(starts) == len(steps) == len(shape), "the ranks differ")
    return x.with_shape(shape)


def _part(x: np.ndarray, *, starts: Steps, steps: Steps, shape: Steps) -> np.ndarray:
    onwards: Any = *map(slice, starts, itertools.repeat(None), steps), ...
    return x[onwards][(*map(slice, shape), ...)]


def _within(index: Shape, *, starts: Shape, steps: Steps) -> Shape:
    return tuple(start + i * step for start, i, step in zip(starts, index, steps, strict=True))


def _each_part(x: Array, *, starts: Shape, steps: Steps, shape: Shape) -> dict[str, Shape]:
    return {"starts": (0, *starts), "steps": (1, *steps), "shape": shape_of(x)[:1] + shape}


# result[i] = x[start + i * step] along each axis.
slice_: Primitive = Primitive(
    "slice",
    infer=_part_type,
    evaluate=_part,
    derivative=Linear(
        lambda cotangent, _, x, *, shape, **place: pad(cotangent, shape=shape_of(x), **place),
        drops=True,
    ),
    lowering=View(lambda index, _, *, shape, **place: _within(index, **place)),
    batching=Batching(lambda x, **place: slice_(x, **_each_part(x, **place))),
    samples=lambda rng: [
        ([draw(rng, 6, 25)], {"starts": (1, 2), "steps": (2, 1), "shape": (3, 20)}),
        ([draw(rng, 6, 25)], {"starts": (5, 24), "steps": (-1, -2), "shape": (6, 13)}),
    ],
)


def sliced(x: Array, axis: int, start: Dim, count: Dim, step: int = 1) -> Array:
    shape = shape_of(x)
    if count == shape[axis] and step == 1:
        return x
    starts, steps = replaced((0,) * len(shape), axis, start), (1,) * len(shape)
    return slice_(
        x, starts=starts, steps=replaced(steps, axis, step), shape=replaced(shape, axis, count)
    )


def flipped(x: Array, axis: int) -> Array:
    count = shape_of(x)[axis]
    return x if count in (0, 1) else sliced(x, axis, count - 1, count, step=-1)


def _pad(x: np.ndarray, *, starts: Steps, steps: Steps, shape: Steps) -> np.ndarray:
    result = np.zeros(shape, x.dtype)
    _part(result, starts=starts, steps=steps, shape=x.shape)[...] = x
    return result


def _pad_element(
    scalars: Scalars, index: Shape, x: Elements, *, starts: Shape, steps: Steps, shape: Shape
) -> Any:
    source: list[Dim] = []
    inside: list[Dim] = []
    for i, start, step, count, size in zip(index, starts, steps, x.shape, shape, strict=True):
        distance = i - start if step > 0 else start - i
        source.append(distance // abs(step))
        if count != size:
            inside += [distance, (count - 1) * abs(step) - distance, -(distance % abs(step))]

    def element(conditions: list[Dim]) -> Any:
        if not conditions:
            return x[tuple(source)]
        return scalars.branch(
            conditions[0],
            lambda: element(conditions[1:]),
            lambda: scalars.apply("constant", value=x.dtype.type(0)),
        )

    return element(inside)


# The transpose of `slice`: result[start + i * step] = x[i], and zero elsewhere.
pad: Primitive = Primitive(
    "pad",
    infer=_part_type,
    evaluate=_pad,
    derivative=Linear(
        lambda cotangent, _, x, *, shape, **place: slice_(cotangent, shape=shape_of(x), **place)
    ),
    lowering=Map(_pad_element),
    batching=Batching(lambda x, **place: pad(x, **_each_part(x, **place))),
    samples=lambda rng: [
        ([draw(rng, 3, 20)], {"starts": (1, 2), "steps": (2, 1), "shape": (6, 25)}),
        ([draw(rng, 6, 13)], {"starts": (5, 24), "steps": (-1, -2), "shape": (6, 25)}),
    ],
)


def pad_place(node: Node) -> Hashable:
    """Equal for pads that put parts of one type in the same place."""
    return node.attrs["starts"], node.attrs["steps"], node.operands[0].type, node.result.type


def _update_type(base: Type, part: Type, *, starts: Shape, steps: Steps) -> Type:
    require(
        part == _part_type(base, starts=starts, steps=steps, shape=part.shape), "the dtypes differ"
    )
    return base


def _update(base: np.ndarray, part: np.ndarray, *, starts: Steps, steps: Steps) -> np.ndarray:
    result = base.copy()
    _part(result, starts=starts, steps=steps, shape=part.shape)[...] = part
    return result


def _update_transpose(
    cotangent: Array, position: int, _: Array, part: Array, **place: Any
) -> Array:
    if position == 1:
        return slice_(cotangent, shape=shape_of(part), **place)
    return update(cotangent, filled(type_of(part), 0), **place)


# A copy of `base` with a slice replaced. It is compiled to stores into `base` if that is then dead.
update: Primitive = Primitive(
    "update",
    infer=_update_type,
    evaluate=_update,
    derivative=Linear(_update_transpose, drops=True),
    lowering=Fold(
        None,
        domain=lambda base, part, **place: part.shape,
        rule=lambda scalars, index, _, part, **place: (_within(index, **place), part[index]),
        onto_operand=True,
    ),
    batching=Batching(
        lambda base, part, *, starts, steps: update(
            base, part, starts=(0, *starts), steps=(1, *steps)
        )
    ),
    samples=lambda rng: [
        ([draw(rng, 6, 25), draw(rng, 3, 20)], {"starts": (1, 2), "steps": (2, 1)}),
        ([draw(rng, 6, 25), draw(rng, 6, 13)], {"starts": (5, 24), "steps": (-1, -2)}),
    ],
)


def _concatenate_type(*parts: Type, axis: int) -> Type:
    others = {part.with_shape(replaced(part.shape, axis, 0)) for part in parts}
    require(len(others) == 1, "the parts' types differ")
    size = dims.total(part.shape[axis] for part in parts)
    return parts[0].with_shape(replaced(parts[0].shape, axis, size))


def _concatenate_element(scalars: Scalars, index: Shape, *parts: Elements, axis: int) -> Any:
    def among(parts: tuple[Elements, ...], position: Dim) -> Callable[[], Any]:
        if len(parts) == 1:
            return lambda: parts[0][replaced(index, axis, position)]
        first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        beyond = position - dims.total(part.shape[axis] for part in first)
        return lambda: scalars.branch(beyond, among(second, beyond), among(first, position))

    return among(parts, index[axis])()


def _concatenate_transpose(cotangent: Array, position: int, *parts: Array, axis: int) -> Array:
    start = dims.total(shape_of(part)[axis] for part in parts[:position])
    return sliced(cotangent, axis, start, shape_of(parts[position])[axis])


concatenate: Primitive = Primitive(
    "concatenate",
    infer=_concatenate_type,
    evaluate=lambda *parts, axis: np.concatenate(parts, axis),
    derivative=Linear(_concatenate_transpose),
    lowering=Map(_concatenate_element),
    batching=Batching(lambda *parts, axis: concatenate(*parts, axis=axis + 1)),
    samples=lambda rng: [
        ([draw(rng, 5, n) for n in (3, 0, 19, 1)], {"axis": 1}),
        ([draw(rng, n, 9, dtype=np.int8) for n in (3, 4)], {"axis": 0}),
    ],
)


def _roll_element(scalars: Scalars, index: Shape, x: Elements, *, shift: Dim, axis: int) -> Any:
    position = index[axis] - shift
    return scalars.branch(
        position,
        lambda: x[replaced(index, axis, position)],
        lambda: x[replaced(index, axis, position + x.shape[axis])],
    )


# The shift is between 0 and the size of the axis.
roll: Primitive = Primitive(
    "roll",
    infer=lambda x, *, shift, axis: x,
    evaluate=np.roll,
    derivative=Linear(
        lambda cotangent, _, x, *, shift, axis: roll(
            cotangent, shift=shape_of(x)[axis] - shift, axis=axis
        )
    ),
    lowering=Map(_roll_element),
    batching=Batching(lambda x, *, shift, axis: roll(x, shift=shift, axis=axis + 1)),
    samples=lambda rng: [
        ([draw(rng, 5, 37)], {"shift": shift, "axis": axis})
        for shift, axis in [(1, 0), (1, 1), (36, 1), (17, 1)]
    ],
)
