"""A plan's launches as CUDA graphs, each of which is replayed as one.

A graph's addresses are fixed. But a loop's calls get the same few blocks from the pool again and
again, so each set of addresses gets a graph, and nothing is copied. Only a buffer that keeps moving
gets a place of its own, to or from which each call copies it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtrace.backends.cuda.device import Device
from nbtrace.backends.cuda.plan import Arguments, Plan
from nbtrace.backends.cuda.pool import Memory

MOST_GRAPHS = 8


class _Graph(NamedTuple):
    """Its `stages` are graphs, and the calls to the host between them."""

    arguments: Arguments
    stages: list[Any]


class Graphs:
    """Buffers of these `sizes` are `count` inputs and then the results. The tables never move."""

    def __init__(
        self, device: Device, plan: Plan, sizes: Sequence[int], count: int, tables: Sequence[int]
    ) -> None:
        self._device, self._plan, self._tables = device, plan, tables
        self._sizes, self._count = sizes, count
        self.arena = device.allocate(plan.arena_bytes)
        self._graphs: dict[tuple[int, ...], _Graph] = {}
        self._places: dict[int, Memory] = {}

    def stages(self, addresses: Sequence[int]) -> list[Any]:
        """With the inputs copied in, where they have to be. `copy_out` must follow."""
        if (key := self._key(addresses)) not in self._graphs:
            if len(self._graphs) == MOST_GRAPHS:
                self._settle([*self._graphs, key])
            self._graphs[key] = self._captured(key := self._key(addresses))
        for position, place in self._places.items():
            if position < self._count:
                self._copy(position, place.address, addresses[position])
        return self._graphs[key].stages

    def copy_out(self, addresses: Sequence[int]) -> None:
        for position, place in self._places.items():
            if position >= self._count:
                self._copy(position, addresses[position], place.address)

    def _copy(self, position: int, destination: int, source: int) -> None:
        if size := self._sizes[position]:
            self._device.copy(destination, source, size)

    def _key(self, addresses: Sequence[int]) -> tuple[int, ...]:
        own = list(addresses)
        for position, place in self._places.items():
            own[position] = place.address
        return tuple(own)

    def _settle(self, keys: Sequence[tuple[int, ...]]) -> None:
        """Give places to the buffers that have had the most addresses."""
        counts = [len(set(column)) for column in zip(*keys, strict=True)]
        for position, count in enumerate(counts):
            if 2 * count > max(counts) and count > 1:
                self._places[position] = self._device.allocate(self._sizes[position])
        self._graphs.clear()

    def _captured(self, addresses: Sequence[int]) -> _Graph:
        arguments = self._plan.arguments()
        arguments.bind(self.arena.address, [*addresses, *self._tables])
        stages = [self._device.capture(x) if isinstance(x, list) else x for x in arguments.stages]
        return _Graph(arguments, stages)
