"""Take apart an object that the function has made, so that each call can make its own."""

import types
from collections.abc import Sequence
from typing import Any

from nbtrace.frontend.guards.objects import MISSING, attributes_of, is_python_class

_COMPILED_BASES = ([object], [dict, object], [types.SimpleNamespace, object])
_WITH_MORE_STATE = (BaseExceptionGroup, OSError, StopIteration, SyntaxError, UnicodeError)


def can_be_taken_apart(kind: type) -> bool:
    """Whether its instances hold only attributes, a dict's entries or an exception's arguments."""
    if issubclass(kind, BaseException):
        return not issubclass(kind, _WITH_MORE_STATE)
    return [base for base in kind.__mro__ if not is_python_class(base)] in _COMPILED_BASES


def parts_of(x: Any) -> dict[str, Any]:
    """Its attributes by their names, and last of all a dict's entries."""
    own = {name: value for name, value in attributes_of(x).items() if value is not MISSING}
    own |= {"args": x.args} if isinstance(x, BaseException) else {}
    return own | ({"its entries": dict(dict.items(x))} if isinstance(x, dict) else {})


def from_parts(kind: type, names: Sequence[str], values: Sequence[Any]) -> Any:
    """A new instance with these parts. Its `__init__` has run already, and does not run again."""
    base: Any = next(base for base in kind.__mro__ if not is_python_class(base))
    new, pairs = base.__new__(kind), [*zip(names, values, strict=True)]
    if base is dict:
        dict.update(new, pairs.pop()[1])
    for name, value in pairs:
        object.__setattr__(new, name, value)
    return new
