"""The copies of arrays and containers that a call to Python gets, and what becomes of them.

A list can have no weak reference, and an array's would not tell what was written before it died.
So a copy is held here, and the count of its references tells who else holds it.
"""

import gc
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from nbtrace.frontend.guards.objects import contents_of, has_contents
from nbtrace.frontend.guards.sources import checksum_of


class Lent:
    """One copy, and what it holds now."""

    def __init__(self, copy: Any) -> None:
        self.copy = copy
        self._contents = checksum_of(copy) if type(copy) is np.ndarray else contents_of(copy)

    @property
    def has_changed(self) -> bool:
        if type(self.copy) is np.ndarray:
            return checksum_of(self.copy) != self._contents
        return not has_contents(self.copy, self._contents)

    @property
    def is_held(self) -> bool:
        """By more than garbage. The young objects are quickly collected, and mostly suffice."""
        for generation in (1, 2):
            if self._references() > _ALONE:
                gc.collect(generation)
        return self._references() > _ALONE

    def _references(self) -> int:
        return sys.getrefcount(self.copy)


# Which references are counted differs between versions of Python, so this is measured.
_ALONE = Lent([])._references()


class Lending:
    """All that is built for one call.

    The `operands` are the copies of the graph's values, and the `objects` are the tuples, lists,
    methods and so on. Of each object, `named` says whether the function could see a change to it.
    """

    def __init__(
        self,
        operands: Sequence[np.ndarray] = (),
        objects: Sequence[Any] = (),
        named: Sequence[bool] = (),
    ) -> None:
        self._operands, self._objects, self._named = operands, objects, named

    def begin(self, arguments: Iterable[np.ndarray], may_write: bool) -> None:
        """A write to one of the arrays that are `arguments` themselves reaches the function."""
        direct = {*map(id, arguments)}
        inner = (x for x in self._operands if may_write and x.ndim and id(x) not in direct)
        self._inner = [*map(Lent, inner)]
        self._containers = {
            at: Lent(x) for at, x in compress(enumerate(self._objects), self._named)
        }
        self._references = self._counts()

    def end(self) -> tuple[Mapping[int, Lent], Mapping[int, Lent], bool]:
        """The operands and the containers that are kept, and whether a change has been lost."""
        kept = self._kept()
        operands = {at: Lent(x) for at, x in enumerate(self._operands) if x.ndim and id(x) in kept}
        containers = {at: x for at, x in self._containers.items() if id(x.copy) in kept}
        is_lost = any(x.has_changed for x in (*self._inner, *self._containers.values()))
        return operands, containers, is_lost

    def _counts(self) -> list[int]:
        return [*map(sys.getrefcount, self._operands), *map(sys.getrefcount, self._objects)]

    def _kept(self) -> set[int]:
        """The identities of what has gained a reference, and of what lies inside that."""
        gains = [now > before for now, before in zip(self._counts(), self._references, strict=True)]
        built = [*self._operands, *self._objects]
        stack, own, kept = [*compress(built, gains)], {*map(id, built)}, set[int]()
        while stack:
            if id(thing := stack.pop()) not in kept:
                kept.add(id(thing))
                # An instance's attributes and a partial's arguments are one step further away.
                parts = gc.get_referents(thing)
                parts += gc.get_referents(*(x for x in parts if type(x) in (dict, tuple)))
                stack += (x for x in parts if id(x) in own)
        return kept
