"""What a variable holds where a compiled program cannot give it one value."""

from typing import Any, NoReturn

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.frontend.guards.choices import Retrace
from nbtrace.frontend.tracers.context import active_trace, current_trace

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift divmod"
_PROTOCOLS = (
    "bool int float index len iter call getitem setitem contains hash format str repr neg pos abs "
    "invert round lt le gt ge eq ne array_ufunc array_function getattr"
)


class Unavailable:
    """Any use of it is refused. Most such variables are never used again.

    Attributes:
        length: If it stands for a list's earlier items in a loop that appends to it, their number.
    """

    recent: tuple[Any, ...] = ()

    def __init__(self, cause: str, way_out: str, length: Any = None) -> None:
        self.reason, self.length = (cause, way_out), length

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(*self.reason)


class Items(Unavailable):
    """In a list, any number of items that a `Table` holds. See `grown_lists.py`.

    Attributes:
        recent: The last few items of the list up to here, as far as they are known one by one.
    """

    def __init__(self, table: Any, recent: tuple[Any, ...]) -> None:
        self.table, self.recent = table, recent

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        expand_lists()


class Maybe(Unavailable):
    """A variable that has a value on some paths. On the others it is None, or has none at all.

    Attributes:
        presence: The bool that says which.
    """

    def __init__(self, value: Any, presence: Any, is_else_none: bool) -> None:
        cause = "this variable is None, or is not assigned, on some of the paths that lead here."
        super().__init__(cause, "Give it a value before the loop or the branch.")
        self.value, self.presence, self.is_else_none = value, presence, is_else_none


def present(x: Any) -> Any:
    """The value of a `Maybe`, where it is used. A check finds the calls in which it has none."""
    if type(x) is not Maybe:
        return x
    return x.value if active_trace().late.hopes_for(x.presence) else x.refuse()


def definite(tree: Any) -> Any:
    """For a transform, which must see each array that a `Maybe` or an `Items` would hide."""
    if not (trace := current_trace()) or not (trace.has_grown_lists or trace.choices.joins_absent):
        return tree
    if not any(type(leaf) in (Maybe, Items) for leaf in pytree.flatten(tree)[0]):
        return tree
    return pytree.tree_map(
        lambda x: expand_lists() if type(x) is Items else definite(present(x)), tree
    )


def expand_lists() -> NoReturn:
    """Trace again, with an object for each item."""
    if (choices := active_trace().choices).expands_lists:
        cause = "Python needs each item of a list whose length depends on values."
        raise unsupported(cause, "Make an array of it with np.array, or use partial_trace.")
    choices.expands_lists = True
    raise Retrace


for _name in [*_PROTOCOLS.split(), *(side + x for x in _OPERATORS.split() for side in ("", "r"))]:
    setattr(Unavailable, f"__{_name}__", lambda self, *args, **kwargs: self.refuse())


def is_unavailable(x: Any) -> bool:
    return issubclass(type(x), Unavailable)


def assigned(x: Any) -> Any:
    """For what asks about an object without calling one of its methods, as `is` does."""
    return x.refuse() if is_unavailable(x) else x


def available(x: Any) -> Any:
    """As `assigned`, for what looks at all of a container."""
    if is_growing(assigned(x)):
        x[0].refuse()
    if is_grown(x):
        expand_lists()
    for value in dict.values(x) if issubclass(type(x), dict) else ():
        assigned(value)  # even whether it has that key is unknown
    return x


def is_grown(x: Any) -> bool:
    """Whether it is a list with `Items` in it."""
    trace = current_trace() if type(x) is list else None
    return bool(trace and trace.has_grown_lists and Items in map(type, x))


def is_growing(x: Any) -> bool:
    """Whether it is a list that the loop around us appends to, of which only the end is at hand."""
    return type(x) is list and bool(x) and type(x[0]) is Unavailable
