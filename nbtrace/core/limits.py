"""How large a program may be. Each limit is far above real use, and ends a runaway quickly."""

from contextvars import ContextVar

from nbtrace.core.errors import BeyondLimit, unsupported

# Of one trace, with the bodies that are traced more than once.
MOST_NODES = 100_000
# A backward pass makes several nodes for each of the function's own, so they count for less.
BACKWARD_WEIGHT = 0.125
node_weight: ContextVar[float] = ContextVar("node_weight", default=1)

# Of loops and branches on values. Passes recurse over these, on Python's stack.
MOST_NESTING = 48

MOST_CONTAINER_DEPTH = 100

# Of one function, over its life.
MOST_VARIANTS = 1024

# Of a loop that is unrolled because it cannot be staged.
MOST_UNROLLED = 512


def beyond_limit(cause: str, way_out: str) -> Exception:
    return unsupported(cause, way_out, BeyondLimit)


class Tally:
    """The nodes that one trace has made."""

    def __init__(self) -> None:
        self.nodes = 0.0

    def add(self, nodes: int) -> None:
        self.nodes += nodes * node_weight.get()
        if self.nodes > MOST_NODES:
            cause = f"this function makes more than {MOST_NODES:,} operations."
            way_out = "Loop over a range or an array, which is traced once; or use partial_trace."
            raise beyond_limit(cause, way_out)
