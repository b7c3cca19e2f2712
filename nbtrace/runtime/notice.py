"""Say on a terminal why a first call is taking long."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from nbtrace.ir.scopes import setting

PATIENCE_SECONDS = 3.0

_is_due: ContextVar[bool] = ContextVar("notice", default=False)


@contextmanager
def noticed(activity: str, name: str) -> Iterator[None]:
    stream = sys.stderr
    if _is_due.get() or not _is_terminal(stream):
        yield
        return
    start, said = time.perf_counter(), threading.Event()

    def say() -> None:
        said.set()
        print(f"nbtrace: {activity} {name!r} ...", end="", file=stream, flush=True)

    timer = threading.Timer(PATIENCE_SECONDS, say)
    timer.daemon = True
    timer.start()
    try:
        with setting(_is_due, True):
            yield
    finally:
        timer.cancel()
        timer.join()
        if said.is_set():
            print(f" {time.perf_counter() - start:.1f} s", file=stream, flush=True)


def _is_terminal(stream: object) -> bool:
    try:
        return bool(stream.isatty())  # type: ignore[attr-defined]
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False
