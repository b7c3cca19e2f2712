"""`complex` and `cmath`, on traced numbers."""

import cmath
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.frontend.overloads.builtins import ON_TRACED, as_scalar, checked, on_numbers
from nbtrace.frontend.overloads.numpy.complex_numbers import from_parts
from nbtrace.frontend.tracers.registry import overload
from nbtrace.frontend.tracers.values import python_number


def _complex(real: Any, imag: Any = None) -> Any:
    x, y = (as_scalar(part) for part in (real, 0 if imag is None else imag))
    first = x.real.astype(float) - y.imag if y.type.is_complex else x.real
    second = y.real.astype(float) + x.imag if x.type.is_complex else y.real
    return python_number(from_parts(first.astype(float), x.imag if imag is None else second))


def _rect(r: Any, phi: Any) -> Any:
    return from_parts(r * np.cos(phi), r * np.sin(phi))


_of_complex = functools.partial(checked, dtype=complex)
_phase, _size = _of_complex(np.angle), _of_complex(abs, OverflowError)

_TOTAL = "sqrt tanh asin acos asinh acosh isnan isinf isfinite"
_PARTIAL = "log10 atan atanh"
_GROWING = "exp sin cos tan sinh cosh"

_OVERLOADS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(cmath, name): _of_complex(getattr(np, name), at_pole)
        for names, at_pole in [(_TOTAL, None), (_PARTIAL, ValueError), (_GROWING, OverflowError)]
        for name in names.split()
    },
    cmath.log: _of_complex(lambda z, *b: np.log(z) / np.log(*b) if b else np.log(z), ValueError),
    cmath.phase: _phase,
    cmath.polar: lambda z: (_size(z), _phase(z)),
    cmath.rect: checked(_rect, ValueError),
    cmath.isclose: ON_TRACED[math.isclose],
    complex: _complex,
}
for _function, _own in _OVERLOADS.items():
    overload(_function)(functools.partial(on_numbers, _function, _own))
