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


class Slope(NamedTuple):
    """A partial, with what it means where that is zero or not finite.

    By default a zero tangent or cotangent beats a partial that is not finite, which then stems from
    a NaN or an infinity that the result has dropped. A zero partial beats nothing. Each kind below
    changes that. It is a condition, or for a kind of zero it may be True: wherever `value` is 0.

    Attributes:
        flat: The result stays the same as the operand moves. This zero beats anything.
        flat_if_constant: All zeros are flat if no other operand varies.
        even: The op is symmetric about this point, so this zero beats what comes after the op.
        level: The op levels off towards an infinite operand. This zero beats an infinite tangent.
        steep: The slope is infinite at a finite result. Only a masked zero beats it.
        root: Steep, but no more than a square root. So any zero tangent beats it too.
        pole: Steep, and the result is infinite too.
        nested: The partial is itself a tangent or a cotangent, of an inner derivative.
        is_transposed: The op is a step of reverse mode, so "after" and "before" change places.
        inner: A further factor, as if of an op before this one. It has its own kinds.
    """

    value: Any
    flat: Any = False
    flat_if_constant: bool = False
    even: Any = False
    level: Any = False
    steep: Any = False
    root: Any = False
    pole: Any = False
    nested: bool = False
    is_transposed: bool = False
    inner: Slope | None = None


KINDS = ("flat", "even", "level", "steep", "root", "pole", "nested")


@dataclass(frozen=True)
class Partials:
    """For elementwise ops: `rule(*operands, result, **attrs)` gives one factor per operand.

    That is a term, a `Slope` of one, or -1, 0 or 1.
    """

    rule: Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Selection:
    """For ops that copy elements: `rule(position, *operands)` is where that operand is taken.

    If it `is_branch`, it stands for an `if`: an operand that is taken nowhere has no gradient.
    """

    rule: Callable[..., Any]
    is_branch: bool = False


@dataclass(frozen=True)
class Weights:
    """For reductions over `axes`: `rule(operand, result, axes)` is the elements' `Slope`."""

    rule: Callable[..., Slope]


@dataclass(frozen=True)
class Linear:
    """For ops that copy and add up the elements of their float operands.

    `transpose(cotangent, position, *operands, **attrs)` is one operand's cotangent. Of the float
    operands it reads only the types, and it must work on bools too. If the op `drops`, its result
    may leave out elements of its first operand.
    """

    transpose: Callable[..., Any]
    drops: bool = False


@dataclass(frozen=True)
class Bilinear:
    """For matrix products, which have the attributes of `matmul`."""


Pullback = Callable[[Sequence[Any]], Sequence[Any]]


class Linearized(NamedTuple):
    """The pullback maps the results' cotangents to the operands'. An absent one is None.

    Attributes:
        varies: Which results depend on the needed operands, if not all do.
        mask: For a pullback of plain arrays: from the mask of the first result's cotangent, and the
            position of an operand, to that operand's.
        has_branch: For a pullback of masked cotangents: whether it may find an operand unreached.
    """

    results: Sequence[Any]
    pullback: Pullback
    varies: Sequence[bool] | None = None
    mask: Callable[[Any, int], Any] | None = None
    has_branch: bool = False


# Results, and their tangents. One that is absent is None, and one that may never be needed can be
# given as a function.
Pushed = tuple[Sequence[Any], Sequence[Any]]


@dataclass(frozen=True)
class Custom:
    """`linearize(operands, needed, **attrs)` computes the results, and a pullback for them.

    Forward mode transposes that, unless there is a `forward(operands, tangents, **attrs)`. Both
    deal in plain arrays, or if the rule `takes_masks` in those of `autodiff/masks.py`.
    """

    linearize: Callable[..., Linearized]
    forward: Callable[..., Pushed] | None = None
    takes_masks: bool = False


Derivative = Partials | Selection | Weights | Linear | Bilinear | Custom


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
        in_any_order: Of the scalars for one place, any may win.
    """

    combine: str | None
    domain: Callable[..., Shape]
    rule: Callable[..., tuple[Shape, Any]]
    onto_operand: bool = False
    in_any_order: bool = False


@dataclass(frozen=True)
class OnDemand:
    """The operand is never stored: its own `Map` rule is run for each element that is read."""


Lowering = View | Map | Fold | OnDemand
