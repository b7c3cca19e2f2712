"""The discrete Fourier transform. The real, cosine and sine transforms are formulas over it."""

import importlib
import importlib.util
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, Primitive
from nbtrace.core.rules import Batching, Custom, Linearized, Pushed
from nbtrace.core.thread_count import get_num_threads
from nbtrace.ir.loops import require
from nbtrace.ir.types import Type
from nbtrace.ops.effects import paired
from nbtrace.ops.sampling import draw
from nbtrace.ops.shapes import shifted

Axes = tuple[int, ...]


# A CPU has butterflies of these sizes, and takes them in this order.
RADICES = (8, 4, 2, 3, 5, 7, 11, 13)

# SciPy's threads take longer to start than a transform of fewer elements does.
FEWEST_FOR_THREADS = 1 << 15


@cache
def _scipy_fft() -> Any:
    return importlib.util.find_spec("scipy") and importlib.import_module("scipy.fft")


def _transform(z: np.ndarray, *, axes: Axes, inverse: bool) -> np.ndarray:
    """SciPy's is quicker than NumPy's, and has threads."""
    if not z.size:
        return z
    name, norm = ("ifftn", "forward") if inverse else ("fftn", "backward")
    options = (
        {"workers": get_num_threads()} if _scipy_fft() and z.size >= FEWEST_FOR_THREADS else {}
    )
    return getattr(_scipy_fft() or np.fft, name)(z, axes=axes, norm=norm, **options)


def _fft_type(z: Type, *, axes: Axes, inverse: bool) -> Type:
    require(z.is_complex, "it takes complex numbers")
    require(list(axes) == sorted(set(axes) & set(range(len(z.shape)))), "the axes are invalid")
    return z


def _linearize(operands: Sequence[Array], needed: Any, *, axes: Axes, inverse: bool) -> Linearized:
    return Linearized(
        [fft(*operands, axes=axes, inverse=inverse)],
        lambda cotangents: [fft(*cotangents, axes=axes, inverse=not inverse)],
    )


def _push(operands: Sequence[Array], tangents: Sequence[Array], **attrs: Any) -> Pushed:
    return [fft(*operands, **attrs)], [fft(*tangents, **attrs)]


# Neither direction divides by the length, so each is the other's adjoint.
fft: Primitive = Primitive(
    "fft",
    infer=_fft_type,
    evaluate=_transform,
    derivative=Custom(_linearize, _push),
    batching=Batching(lambda z, *, axes, inverse: fft(z, axes=shifted(axes), inverse=inverse)),
    samples=lambda rng: [
        ([draw(rng, *shape, dtype=dtype)], {"axes": axes, "inverse": inverse})
        for shape, axes, inverse, dtype in [
            ((12, 10), (0, 1), False, "c16"),
            ((3, 35, 2), (1,), True, "c16"),
            ((17,), (0,), False, "c8"),
        ]
    ],
)


def _whole_type(z: Type, *, axes: Axes, inverse: bool, turns: bool = False) -> list[Type]:
    return [z.with_shape((*z.shape[:-2], *z.shape[:-3:-1])) if turns else z]


def _whole(z: np.ndarray, *, turns: bool = False, **attrs: Any) -> list[np.ndarray]:
    return [_transform(z, **attrs).mT if turns else _transform(z, **attrs)]


# An `fft` in the form that a back end runs, which `passes/fft_plans.py` gives it. If it `turns`,
# the result's last two axes have changed places.
whole_fft = Primitive(
    "whole_fft",
    infer=paired(_whole_type),
    evaluate=paired(_whole),
    samples=lambda rng: [
        ([draw(rng, 2, 24, 9, dtype="c16")], {"axes": (1,), "inverse": False}),
        ([draw(rng, 2, 9, 24, dtype="c16")], {"axes": (2,), "inverse": False}),
        ([draw(rng, 2, 11, 26, dtype="c8")], {"axes": (2,), "inverse": True, "turns": True}),
    ],
    variadic=True,
)


def radices(length: int) -> list[int]:
    """Factors of a length, or none if it is not smooth enough."""
    found = []
    for radix in RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    if found[-1:] == [2] and found[0] == 8:  # two fours take fewer products
        found = [*found[1:-1], 4, 4]
    return found if length == 1 else []


def unit_roots(powers: np.ndarray, count: int) -> np.ndarray:
    """`exp(-2j * pi * powers / count)` for integers. Quarter turns are exact."""
    quarters = (8 * (powers % count) + count) // (2 * count)
    angle = (4 * (powers % count) - quarters * count) / count * (np.pi / 2)
    return (np.cos(angle) - 1j * np.sin(angle)) * np.array([1, -1j, -1, 1j])[quarters % 4]
