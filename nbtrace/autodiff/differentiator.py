"""What both modes share: each op is offered to the idioms, around its own derivative rule."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nbtrace.autodiff.idioms import jumps, squares
from nbtrace.autodiff.idioms.kinks import CHOOSING, COMPARING, Kinks, with_twins
from nbtrace.autodiff.idioms.numbering import Numbering, key_of
from nbtrace.autodiff.idioms.spectra import Differentiate, Spectra
from nbtrace.autodiff.idioms.steps import Followed, Level, Step
from nbtrace.autodiff.slopes import known_number
from nbtrace.core.primitive import Array, Primitive, current_interpreter, interpreting, type_of
from nbtrace.core.rules import Bilinear, Custom, Linear, Partials, Selection, Weights
from nbtrace.ir.graph import Attrs
from nbtrace.ops import elementwise as ew
from nbtrace.ops.complex_parts import complex_
from nbtrace.ops.linalg import eig
from nbtrace.ops.products import matmul
from nbtrace.ops.terms import compute, term

# An idiom may begin at these ops, and at the others once a value has been compared with 0.
_BEGINNING = {*squares.ROOTS, ew.arctan2, ew.power, ew.cast, ew.derived_as}
_AFTER_TESTS = {*COMPARING, *CHOOSING}

_PLAIN_RULES = (Partials, Linear, Bilinear, Selection, Weights)


def _is_complex(step: Step) -> bool:
    if step.primitive is complex_ or step.primitive is eig:
        return True
    if step.primitive is ew.cast and step.attrs["dtype"].kind == "c":
        return True
    return any(type_of(operand).is_complex for operand in step.operands)


class Differentiator(Level):
    def __init__(self, differentiate: Differentiate) -> None:
        self.nest_in(current_interpreter())
        self.is_paused = self._is_modelling = False
        self._is_inner = any(isinstance(outer, Differentiator) for outer in self.parent.lineage())
        self._numbering, self._kinks, self._spectra = Numbering(), Kinks(), Spectra(differentiate)

    def end(self) -> None:
        """Its values may live on, and must not keep alive what the idioms remember."""
        self.is_active, self._numbering, self._kinks = False, Numbering(), Kinks()

    @abstractmethod
    def differentiated(self, step: Step) -> list[Array]:
        """A step's results, by its own rule."""

    def apply(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        if self.is_paused or not any(own := [*map(self.own, operands)]):
            return self.parent.apply(primitive, [*map(self.primal, operands)], attrs)
        step = Step(primitive, [x or y for x, y in zip(own, operands, strict=True)], attrs)
        if self._is_modelling:
            return self.differentiated(step)
        if primitive is ew.multiply and self.is_square(*own):
            return self.apply(ew.square, own[:1], {})
        keys, are_plain = [*map(key_of, step.operands)], all(x.is_plain_real() for x in own if x)
        if are_plain and self.is_plain(primitive, step.operands, keys):
            (result,) = results = self.differentiated(step)
            if isinstance(result, Followed):  # not if all its partials are 0
                self._numbering.note(primitive, keys, attrs, result)
            return results
        if current_interpreter() is self:
            return self._with_jumps(step)
        with interpreting(self):
            return self._with_jumps(step)

    def is_square(self, x: Array, y: Array) -> bool:
        """Whether their product is the square of a real value of this level."""
        return squares.are_same(self, x, y) and x.type.is_float

    def is_plain(self, primitive: Primitive, operands: Sequence[Array], keys: list[Any]) -> bool:
        """Whether no idiom can begin at this op. `keys` tell which operands are equal."""
        if primitive in _BEGINNING or type(primitive.derivative) not in _PLAIN_RULES:
            return primitive is ew.power and known_number(operands[1]) != 0.5
        if (primitive is ew.multiply or primitive is matmul) and keys[0] is keys[1]:
            return False
        return not (primitive.portable or (self._kinks.comparisons and primitive in _AFTER_TESTS))

    def _with_jumps(self, step: Step) -> list[Array]:
        results = self._with_idioms(step)
        if not jumps.may_jump(self, step) or not (own := self.own(results[0])) or own.spectra:
            return results
        with self._modelling():
            return [jumps.noted(self, step, own)]

    def _with_idioms(self, step: Step) -> list[Array]:
        primitive, kink = step.primitive, None
        if _is_complex(step):  # kinks and roots are those of real numbers
            results = self.differentiated(step)
            if type(primitive.derivative) is Custom or not self.own(results[0]):
                self._spectra.note(self, step, results)
                return results
            return [self._noted(step, results[0])]
        if isinstance(primitive, ew.Elementwise) and (primitive.derivative or primitive is ew.sign):
            step, kink = self._kinks.rewritten(self, step)
        results = self.differentiated(step)
        if primitive in COMPARING:
            self._kinks.note_comparison(self, step, results[0])
        if type(primitive.derivative) is Custom:
            self._spectra.note(self, step, results)
            return results
        (result,) = results
        if not self.own(result):
            if not (kink and kink.ops and type_of(result).is_float):
                return results
            result = Followed(result, self)  # a multiple of `sign(x)`
        elif self._is_inner and kink and ew.absolute in kink.ops:
            with self._modelling():
                kink = with_twins(self, step, kink)
                mean = compute((term(kink.twins[0]) + term(kink.twins[1])) * 0.5, result.type)
            result = result if primitive is ew.absolute else self.derived_as(result, mean)
        elif (model := squares.model(self, step, result)) is not None:
            result = self.derived_as(result, model)
        else:
            squares.note(self, step, result)
        result.kink = kink
        return [self._noted(step, result)]

    def _noted(self, step: Step, result: Followed) -> Followed:
        self._numbering.note(step.primitive, map(key_of, step.operands), step.attrs, result)
        self._spectra.note(self, step, [result])
        if not result.spectra:
            return result
        with self._modelling():
            return self._spectra.completed(self, step, result)

    def finished(self, output: Array) -> Array:
        if not ((own := self.own(output)) and own.spectra):
            return output
        with self._modelling():
            return self._spectra.finished(self, own)

    @contextmanager
    def _modelling(self) -> Iterator[None]:
        """Steps that are taken again meet no idiom. Their values are not the user's to hear of."""
        self._is_modelling = True
        try:
            with interpreting(self), np.errstate(all="ignore"):
                yield
        finally:
            self._is_modelling = False
