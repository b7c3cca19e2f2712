"""What the idioms see of a differentiating interpreter: its values, and the ops that made them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtrace.core.primitive import Array, Interpreter, Primitive, Wrapper, bind, settled, type_of
from nbtrace.ir.graph import Attrs


class Step(NamedTuple):
    primitive: Primitive
    operands: Sequence[Array]
    attrs: Attrs

    def again(self, operands: Sequence[Array]) -> list[Array]:
        return bind(self.primitive, operands, self.attrs)


class Followed(Wrapper):
    """A value of a differentiating interpreter. One of this very class has no derivative.

    Attributes:
        number: Values that share it are the same function of the inputs.
        jumps, kink, root, spectra: What the idioms of those names know of how it was made.
    """

    __slots__ = ("jumps", "kink", "number", "root", "spectra")
    jumps: Any
    kink: Any
    root: Any
    spectra: Any

    def __init__(self, primal: Array, interpreter: Interpreter) -> None:
        self.primal, self.interpreter, self.type = primal, interpreter, type_of(primal)
        self.number: object = object()
        self.jumps = self.kink = self.root = self.spectra = None

    def is_plain_real(self) -> bool:
        """Whether it is real, has a derivative, and is no part of an idiom so far."""
        has_history = self.jumps or self.kink or self.root or self.spectra
        return not has_history and self.type.dtype.kind == "f" and type(self) is not Followed

    @property
    def has_derivative(self) -> bool:
        is_inner = isinstance(self.primal, Wrapper) and self.primal.has_derivative
        return type(self) is not Followed or is_inner


class Level(Interpreter, ABC):
    """One level of differentiation, in either mode."""

    parent: Interpreter

    def own(self, value: Array) -> Any:
        while isinstance(value, Wrapper):
            if value.interpreter.is_active:
                return value if value.interpreter is self else None
            value = value.afterwards()
        return None

    def primal(self, value: Array) -> Array:
        return own.primal if (own := self.own(value)) else settled(value)

    @abstractmethod
    def derived_as(self, value: Array, model: Array) -> Followed:
        """`value`, with the derivative that `model` has at this level."""

    def bare(self, value: Array, kink: bool = False, root: bool = False) -> Array:
        """The value with only the history that is named: all of it would grow with a loop."""
        if not (own := self.own(value)) or not ((own.kink and not kink) or (own.root and not root)):
            return value
        copy = Followed(own.primal, self) if type(own) is Followed else self.derived_as(own, own)
        copy.number, copy.jumps, copy.spectra = own.number, own.jumps, own.spectra
        copy.kink, copy.root = own.kink if kink else None, own.root if root else None
        return copy


def replayed(
    value: Array, step_of: Callable[[Array], Step | None], leaf: Callable[[Array], Array]
) -> Array:
    """Compute a value again by the steps that made it. `leaf` replaces what has no step."""
    done: dict[int, Array] = {}
    waiting = [value]
    while waiting:
        x = waiting[-1]
        step = step_of(x)
        if step and (missing := [y for y in step.operands if id(y) not in done]):
            waiting.append(missing[0])
            continue
        done[id(x)] = step.again([done[id(y)] for y in step.operands])[0] if step else leaf(x)
        waiting.pop()
    return done[id(value)]
