"""The exception that a failed `check` stands for."""

from collections.abc import Iterable

from nbtrace.core.errors import located
from nbtrace.core.rooms import Room
from nbtrace.ir import Node


def failure(check: Node, details: Iterable[int]) -> BaseException:
    if type(room := check.attrs["error"]) is Room:
        return room.outgrown(int(next(iter(details))))
    message = check.attrs["message"].format(*details)
    return check.attrs["error"](
        f"{check.location}: {message}" if check.location else located(message)
    )
