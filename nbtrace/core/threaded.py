"""Share out work that releases the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def for_each(function: Callable[[T], None], items: Iterable[T], threads: int) -> None:
    """On so many threads, the calling one included. After an error or Ctrl-C no item is begun.

    `concurrent.futures` would refuse once the main thread has ended, while others may still run.
    """
    waiting, errors = deque(items), list[BaseException]()

    def work() -> None:
        while not errors:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                function(item)
            except BaseException as error:
                errors.append(error)

    started = []
    try:
        for _ in range(min(threads, len(waiting)) - 1):
            thread = threading.Thread(target=work)
            thread.start()
            started.append(thread)
        work()
    finally:
        waiting.clear()
        for thread in started:
            thread.join()
    if errors:
        raise errors[0]
