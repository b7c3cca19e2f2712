"""Random generators' states: the only sign of draws that code has made where a trace cannot see."""

import pickle
import random
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nbtrace.backends.cpu.pool import WORKER_NAME

GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
GLOBAL_GENERATORS = np.random.random.__self__, random.random.__self__  # type: ignore[attr-defined]

States = Sequence[tuple[Any, Any]]  # generators, each with a state


def _state(rng: Any) -> Any:
    if isinstance(rng, random.Random):
        return None if isinstance(rng, random.SystemRandom) else rng.getstate()
    if isinstance(rng, np.random.RandomState):
        return rng.get_state(legacy=False)
    return getattr(rng, "bit_generator", rng).state


def states_of(generators: Iterable[Any]) -> States:
    return [(generator, _state(generator)) for generator in generators]


def moved(states: States) -> States:
    return [(rng, old) for rng, old in states if pickle.dumps(_state(rng)) != pickle.dumps(old)]


def restore(states: States) -> bool:
    """Put the generators back, and say whether any had moved."""
    for rng, state in (found := moved(states)):
        if isinstance(rng, random.Random):
            rng.setstate(state)
        elif isinstance(rng, np.random.RandomState):
            rng.set_state(state)
        else:
            bits: Any = getattr(rng, "bit_generator", rng)
            bits.state = state
    return bool(found)


def is_alone() -> bool:
    """Whether no other thread can draw."""
    return sum(not thread.name.startswith(WORKER_NAME) for thread in threading.enumerate()) == 1
