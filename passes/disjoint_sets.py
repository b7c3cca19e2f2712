"""Sets of values that grow by being joined: a union-find structure."""

from nbtrace.ir import Value


class DisjointSets:
    """Each value starts in a set of its own."""

    def __init__(self) -> None:
        self._parents: dict[Value, Value] = {}

    def of(self, x: Value) -> Value:
        """The member that stands for its set."""
        while (parent := self._parents.get(x, x)) is not x:
            self._parents[x] = self._parents.get(parent, parent)
            x = parent
        return x

    def join(self, old: Value, new: Value) -> None:
        self._parents[self.of(new)] = self.of(old)
