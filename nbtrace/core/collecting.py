"""Keep Python's garbage collector from going over a growing graph again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Nodes and their results are cycles, so the collector must still run: each pass drops a graph.
OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """At Python's own rate, collections take a sixth of the time of a long compile."""
    first, *others = gc.get_threshold()
    if not 0 < first < OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    try:
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS, *others)
        yield
    finally:
        if gc.get_threshold()[0] == OBJECTS_BETWEEN_COLLECTIONS:
            gc.set_threshold(first, *gc.get_threshold()[1:])
