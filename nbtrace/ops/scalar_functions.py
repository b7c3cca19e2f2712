"""`scipy_special`: any ufunc of `scipy.special`, by its name.

The CPU calls SciPy's compiled scalar function from native code, where SciPy exports it for real
numbers. Otherwise the ufunc runs on the host. `special_slopes.py` has the derivatives.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.core.rules import Partials, Slope
from nbtrace.ir.loops import require
from nbtrace.ir.types import DType, Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops import holomorphic
from nbtrace.ops.exports import address_in, signatures
from nbtrace.ops.special_slopes import SLOPES
from nbtrace.ops.terms import Term

_IN_C = {"d": "double", "l": "long"}


class Special(NamedTuple):
    """One result of one of a ufunc's loops.

    Attributes:
        kinds: How each operand is passed: as an integer (l), a real (d) or a complex number (D).
    """

    name: str
    kinds: str
    output: int = 0

    def __repr__(self) -> str:
        return self.name + f"[{self.output}]" * bool(self.output)

    @property
    def ufunc(self) -> np.ufunc:
        return ufunc_named(self.name)

    @property
    def address(self) -> int | None:
        """That of the compiled function, which takes a last int that means nothing."""
        return _address(self.name, self.kinds) if self.ufunc.nout == 1 else None


def ufunc_named(name: str) -> Any:
    return getattr(importlib.import_module("scipy.special._ufuncs"), name, None)


@functools.cache
def _address(name: str, kinds: str) -> int | None:
    module = "scipy.special.cython_special"
    parameters = ", ".join(_IN_C.get(kind, kind) for kind in kinds)
    for key, signature in signatures(module).items():
        signature = signature.replace("Py_ssize_t", "long")
        is_named = key.removeprefix("__pyx_fuse_").lstrip("0123456789_") == name
        if is_named and signature == f"double ({parameters}, int __pyx_skip_dispatch)":
            return address_in(module, key)
    return None


def _evaluate(*operands: np.ndarray, function: Special) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        results = function.ufunc(
            *(
                x if kind == "D" else x.real.astype("i8") if kind == "l" else x.real
                for x, kind in zip(operands, function.kinds, strict=True)
            )
        )
    result = results[function.output] if function.ufunc.nout > 1 else results
    return np.asarray(result, operands[0].dtype)


def _infer(*operands: Type, function: Special) -> Type:
    require(len(operands) == len(function.kinds) and len({*operands}) == 1, "the types differ")
    require(operands[0].dtype in (float, complex), "it computes in double precision")
    return operands[0]


class _Missing(Term):
    """A partial that is not known. It is refused only if it is computed."""

    __slots__ = ("function", "position")

    def __init__(self, function: Special, position: int) -> None:
        super().__init__(None, (), position)
        self.function, self.position = function, position

    def evaluate(self, apply: Any, number: Any, dtype: DType) -> Any:
        name, number = self.function.name.lstrip("_"), self.position + 1
        raise unsupported(
            f"the derivative of scipy.special.{name} by its argument {number} is not known.",
            "Use nt.stop_gradient on that argument, or give a formula with nt.register.",
        )


class _Functions:
    """What the formula of a slope calls: `s.jv(v, x)`, on real or complex numbers as its own."""

    def __init__(self, own: Special) -> None:
        self._own, self.is_complex, self.output = own, "D" in own.kinds, own.output

    def exp(self, x: Term) -> Term:
        return (holomorphic.exp if self.is_complex else ew.exp)(x)

    def __getattr__(self, name: str) -> Callable[..., Term]:
        def call(*operands: Any, output: int = 0) -> Term:
            kinds = self._own.kinds
            if name != self._own.name:  # an integer degree stays one, and the last is the variable
                first = "l" if kinds[0] == "l" else "d"
                kinds = f"{first}{'d' * len(operands)}"[: len(operands) - 1] + kinds[-1]
            return Term(scipy_special, operands, attrs={"function": Special(name, kinds, output)})

        return call


def _partials(*values: Term, function: Special) -> Sequence[Any]:
    count, (rule, takes_complex) = len(function.kinds), SLOPES.get(function.name, (None, False))
    is_known = rule and (takes_complex or "D" not in function.kinds)
    known = rule(_Functions(function), *values) if rule and is_known else None
    known = known if type(known) is tuple else (*[None] * (count - 1), known)
    is_pole = ew.isinf(values[-1])
    return [
        _Missing(function, position) if x is None else x if type(x) is int else _slope(x, is_pole)
        for position, x in enumerate(known)
    ]


def _slope(partial: Term, is_pole: Term) -> Slope:
    return Slope(partial, steep=ew.isinf(partial), pole=is_pole)


@dataclass(eq=False, repr=False)
class _ScipySpecial(ew.Elementwise):
    is_lowered = is_cheap = False

    def _expand(self, apply: Callable[..., Any], values: list[Any], dtype: DType) -> Any:
        return apply("special", *values)


scipy_special = _ScipySpecial(
    "scipy_special",
    _infer,
    _evaluate,
    lambda rng: [
        ([rng.uniform(1, 9, 21), rng.uniform(1, 9, 21)], {"function": Special("beta", "dd")})
    ],
    Partials(_partials),
)
