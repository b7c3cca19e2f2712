"""`profile`: the time that each kernel takes, with the lines that it comes from."""

import dataclasses
import itertools
import linecache
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nbtrace.backends.nests import within
from nbtrace.backends.timings import Timing
from nbtrace.ir import Node
from nbtrace.runtime.watching import Watcher, refuse_while_tracing, watching

MOST_ROWS_SHOWN, MOST_LINES_SHOWN = 20, 6


@dataclasses.dataclass(frozen=True)
class Row:
    """A kernel of `function`, or another of its steps. Each of `lines` is `file:line`."""

    function: str
    name: str
    calls: int
    seconds: float
    lines: tuple[str, ...]


class _Totals(Watcher):
    wants_timings = True

    def __init__(self) -> None:
        self.rows: dict[Node, Row] = {}

    def timed(self, program: str, timings: Iterable[tuple[str, Timing]]) -> None:
        for name, (step, runs, seconds) in timings:
            row = self.rows.get(step) or Row(program, name, 0, 0.0, _lines(step))
            self.rows[step] = Row(program, name, row.calls + runs, row.seconds + seconds, row.lines)


def _lines(step: Node) -> tuple[str, ...]:
    places = {node.location[:2] for node in within([step]) if node.location}
    return tuple(f"{file}:{line}" for file, line in sorted(places))


class Profile:
    """What has run so far. Its text is a table of the slowest rows."""

    def __init__(self, totals: _Totals) -> None:
        self._totals = totals

    @property
    def rows(self) -> list[Row]:
        """The slowest first."""
        return sorted(self._totals.rows.values(), key=lambda row: -row.seconds)

    def __repr__(self) -> str:
        if not (rows := self.rows):
            return "No compiled kernel has run."
        total = sum(row.seconds for row in rows)
        text = [f"{'ms':>10} {'share':>6} {'calls':>7}  kernel"]
        for row in rows[:MOST_ROWS_SHOWN]:
            figures = f"{row.seconds * 1e3:10.3f} {row.seconds / (total or 1):6.1%} {row.calls:7}"
            text.append(f"{figures}  {row.name} of {row.function}")
            text += (f"{'':29}{line}" for line in _sources(row.lines))
        if rest := rows[MOST_ROWS_SHOWN:]:
            seconds = sum(row.seconds for row in rest)
            text.append(f"{seconds * 1e3:10.3f} {seconds / (total or 1):6.1%} in {len(rest)} more")
        return "\n".join([*text, f"{total * 1e3:10.3f} in all"])


def _sources(lines: tuple[str, ...]) -> Iterator[str]:
    for line in itertools.islice(lines, MOST_LINES_SHOWN):
        file, _, number = line.rpartition(":")
        code = linecache.getline(file, int(number)).strip()
        yield f"{os.path.basename(file)}:{number}  {code}".rstrip()
    if len(lines) > MOST_LINES_SHOWN:
        yield f"and {len(lines) - MOST_LINES_SHOWN} more lines"


@contextmanager
def profile() -> Iterator[Profile]:
    """Time the kernels of the compiled calls that this thread makes within the block.

    Each program is compiled once more for that, with a clock. Compiling is not counted.
    """
    refuse_while_tracing()
    with watching(totals := _Totals()):
        yield Profile(totals)
