"""The forms in which a primitive states its derivative, its batching and its lowering.

These are data: `autodiff` and the passes give them their meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.types import DType

# Derivatives. A primitive without one is constant wherever it is differentiable.


@dataclass(frozen=True)
class Partials:
    """For elementwise ops: `rule(*operands, result)` gives one factor per operand."""

    rule: Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Selection:
    """For ops that copy elements: `rule(position, *operands)` is where that operand is taken."""

    rule: Callable[..., Any]


@dataclass(frozen=True)
class Weights:
    """For reductions over `axes`: `rule(operand, result, axes)` is each element's partial."""

    rule: Callable[..., Any]


@dataclass(frozen=True)
class Linear:
    """For ops that are linear in each float operand, or in all of them together.

    `transpose(cotangent, position, *operands, **attrs)` is one operand's cotangent. If the op only
    repeats or converts its operand, `carry_mask` maps a mask over the result in the same way.
    Of the float operands it reads only the types, unless the op is `bilinear`.
    """

    transpose: Callable[..., Any]
    carry_mask: Callable[..., Any] | None = None
    bilinear: bool = False


Pullback = Callable[[Sequence[Any]], Sequence[Any]]


class Linearized(NamedTuple):
    """The pullback maps the results' cotangents to the operands'. An absent one is None.

    Attributes:
        varies: Which results depend on the needed operands, if not all do.
    """

    results: Sequence[Any]
    pullback: Pullback
    varies: Sequence[bool] | None = None


# Results, and their tangents. One that is absent is None, and one that may never be needed can be
# given as a function.
Pushed = tuple[Sequence[Any], Sequence[Any]]


@dataclass(frozen=True)
class Custom:
    """`linearize(operands, needed, **attrs)` computes the results, and a pullback for them.

    Forward mode transposes that, unless there is a `forward(operands, tangents, **attrs)`.
    """

    linearize: Callable[..., Linearized]
    forward: Callable[..., Pushed] | None = None


Derivative = Partials | Selection | Weights | Linear | Custom


@dataclass(frozen=True)
class Batching:
    """`rule(*operands, **attrs)` does the op for each entry along a new first axis of them all.

    If it is `selective`, only some operands have that axis, and it first gets a flag for each. If
    it is `mixed`, only some results have it, and it returns a flag for each beside them.
    """

    rule: Callable[..., Any]
    selective: bool = False
    mixed: bool = False


# Values, and which of them have the new axis.
Mapped = tuple[Sequence[Any], Sequence[bool]]


# Lowerings. A rule describes one iteration. Fusion runs it to learn what that reads, and lowering
# runs it to emit the code, so the two cannot disagree.


class Scalars(Protocol):
    """What a lowering rule can emit."""

    def apply(self, name: str, *operands: Any, **attrs: Any) -> Any:
        """An op of the loop vocabulary."""

    def as_index(self, scalar: Any) -> Dim:
        """A computed integer, for use in an index."""

    def branch(
        self, nonnegative: Dim, then: Callable[[], Any], otherwise: Callable[[], Any]
    ) -> Any:
        """The scalar from one side. The other side's reads may be out of bounds."""


class Elements(Protocol):
    """An operand as a lowering rule sees it."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    def __getitem__(self, index: Shape) -> Any: ...


@dataclass(frozen=True)
class View:
    """No work at all: `rule(index, operand_shape, **attrs)` is where an element comes from."""

    rule: Callable[..., Shape]


@dataclass(frozen=True)
class Map:
    """`rule(scalars, index, *operands, **attrs)` is the result's element at `index`.

    Attributes:
        recurrent: The result is passed as a last operand, and the rule reads its earlier elements
            along the attribute `axis`.
    """

    rule: Callable[..., Any]
    recurrent: bool = False


@dataclass(frozen=True)
class Fold:
    """For each index in `domain(*operand_types, **attrs)`, combine a scalar into the result.

    `rule(scalars, index, *operands, **attrs)` returns the place in the result and the scalar.

    Attributes:
        combine: A loop-level op; or None if each place gets one scalar, which replaces the old.
        onto_operand: The result starts as the first operand, not as the identity of `combine`.
    """

    combine: str | None
    domain: Callable[..., Shape]
    rule: Callable[..., tuple[Shape, Any]]
    onto_operand: bool = False


@dataclass(frozen=True)
class OnDemand:
    """The operand is never stored: its own `Map` rule is run for each element that is read."""


Lowering = View | Map | Fold | OnDemand
