"""What a variable holds where a compiled program cannot give it one value."""

from typing import Any, NoReturn

from nbtrace.core.errors import unsupported

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift divmod"
_PROTOCOLS = (
    "bool int float index len iter call getitem setitem contains hash format str repr neg pos abs "
    "invert round lt le gt ge eq ne array_ufunc array_function getattr"
)


class Unavailable:
    """Any use of it is refused. Most such variables are never used again."""

    def __init__(self, cause: str, way_out: str) -> None:
        self.reason = cause, way_out

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(*self.reason)


for _name in [*_PROTOCOLS.split(), *(side + x for x in _OPERATORS.split() for side in ("", "r"))]:
    setattr(Unavailable, f"__{_name}__", Unavailable.refuse)


def assigned(x: Any) -> Any:
    """For what asks about an object without calling one of its methods, as `is` does."""
    return x.refuse() if type(x) is Unavailable else x


def available(x: Any) -> Any:
    """As `assigned`, for what looks at all of a container."""
    if is_growing(assigned(x)):
        x[0].refuse()
    for value in dict.values(x) if issubclass(type(x), dict) else ():
        assigned(value)  # even whether it has that key is unknown
    return x


def is_growing(x: Any) -> bool:
    """Whether it is a list that the loop around us appends to, of which only the end is at hand."""
    return type(x) is list and bool(x) and type(x[0]) is Unavailable
