"""All that the page shows, as JSON's types. What repeats is stored once, and named by position."""

import re
import time
from collections.abc import Sequence
from typing import Any

from nbtrace.core.errors import DeviceError
from nbtrace.ir import Graph
from nbtrace.ir.printer import Line, Listing, listing
from nbtrace.tools.lineage import Lineage
from nbtrace.tools.page.changes import Keyed, changes
from nbtrace.tools.page.drawing import drawing
from nbtrace.tools.page.sources import Sources
from nbtrace.tools.parts import Parts, Stage

Json = dict[str, Any]


def contents(report: Parts, compile_seconds: float) -> Json:
    sources = Sources(report._sources)
    listings = _Listings(sources)
    stages, drawings = _stages(report.stages, listings, report._lineage)
    kernels, codes = _kernels(report, listings, compile_seconds)
    first = next((i for i, x in enumerate(report.stages) if x.program == "forward"), 0)
    forward = listing(report.stages[first].graph)
    defining = {value: number for number, x in enumerate(forward.lines) for value in x.defines}
    saved = [
        {
            "name": value.name,
            "value": f"%{forward.name_of(value._value)}",
            "op": {"stage": first, "line": defining[value._value]},
            "type": f"{value.dtype}{list(value.shape)}",
            "bytes": value.bytes,
            "reason": value.reason,
            "place": sources.place_named(value.source),
        }
        for value in report.saved
        if value._value
    ]
    decisions = [
        {"kind": kind, "subject": subject, "reason": reason, "place": sources.place(location)}
        for kind, subject, reason, location in report._decisions
    ]
    return {
        "name": report.stages[0].graph.name,
        "stages": stages,
        "drawings": drawings,
        "kernels": kernels,
        "codes": codes,
        "saved": saved if report.stages[-1].program != "main" else None,
        "decisions": decisions,
        "listings": [{"lines": lines, "places": places} for lines, places in listings.numbers],
        "files": sources.files(),
    }


class _Listings:
    """The different listings of IR: the text of each line, and its place in the source."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self.numbers: dict[tuple[tuple[str, ...], tuple[int, ...]], int] = {}

    def number(self, printed: Listing) -> int:
        texts = tuple(line.text for line in printed.lines)
        places = tuple(
            self._sources.place(line.node.location if line.node else None) for line in printed.lines
        )
        return self.numbers.setdefault((texts, places), len(self.numbers))


def _stages(
    stages: list[Stage], listings: _Listings, lineage: Lineage
) -> tuple[list[Json], dict[int, Json]]:
    entries: dict[int, Json] = {}
    lines: dict[int, Sequence[Line]] = {}
    keyed: dict[int, Keyed] = {}
    drawings: dict[int, Json] = {}
    for position, stage in enumerate(stages):
        previous = stage._previous
        before = entries[id(previous)] if previous else None
        if previous and before and _is_same(previous.graph, stage.graph):
            number, lines[id(stage)] = before["listing"], lines[id(previous)]
        else:
            printed = listing(stage.graph)
            lines[id(stage)] = printed.lines
            number = listings.number(printed)
            if number not in keyed:
                keyed[number] = Keyed(printed.lines)
                if not any(value.type.is_buffer for value in stage.graph.inputs):
                    drawings[number] = drawing(stage.graph, printed)
        is_changed = before and before["listing"] != number
        entries[id(stage)] = {
            "position": position,
            "name": str(stage.name),
            "program": stage.program,
            "nodes": sum(1 for _ in stage.graph.walk()),
            "seconds": stage.seconds,
            "listing": number,
            "previous": before["position"] if before else None,
            "changes": changes(keyed[before["listing"]], keyed[number])
            if before and is_changed
            else None,
            "parents": _parents(lines[id(previous)], lines[id(stage)], lineage)
            if is_changed
            else None,
        }
    return list(entries.values()), drawings


def _parents(old: Sequence[Line], new: Sequence[Line], lineage: Lineage) -> list[int]:
    """For each line, the one in the last stage that it was made from, or -1. The heads match."""
    numbers = _line_numbers(old)
    found = ((numbers[x] for x in lineage.ancestry(line.node) if x in numbers) for line in new[1:])
    return [0, *(next(own, -1) for own in found)]


def _line_numbers(lines: Sequence[Line]) -> dict[Any, int]:
    """Each node's first."""
    return {line.node: number for number, line in reversed([*enumerate(lines)])}


def _is_same(a: Graph, b: Graph) -> bool:
    return all(getattr(a, part) == getattr(b, part) for part in Graph.__slots__)


def _kernels(
    report: Parts, listings: _Listings, compile_seconds: float
) -> tuple[list[Json], list[Json]]:
    """Kernels whose loop IR reads alike share the code of the first."""
    kernels: list[Json] = []
    codes: list[Json] = []
    numbers: dict[str, int] = {}
    deadline = time.monotonic() + compile_seconds
    lasts = {stage.program: position for position, stage in enumerate(report.stages)}
    places = {
        node: {"stage": stage, "line": line}
        for stage in lasts.values()
        for node, line in _line_numbers(listing(report.stages[stage].graph).lines).items()
    }
    for position, kernel in enumerate(report.kernels):
        printed = listing(kernel._node)
        code = numbers.setdefault(_nameless(printed), len(codes))
        if code == len(codes):
            forms, is_late = {}, time.monotonic() >= deadline
            for form in kernel._FORMS:
                try:
                    is_left_out = is_late and form != "source"
                    forms[form] = {"text": None if is_left_out else getattr(kernel, form)}
                except DeviceError as error:
                    forms[form] = {"error": str(error)}
            codes.append({"kernel": position, "forms": forms})
        own = {"name": kernel.name, "listing": listings.number(printed), "code": code}
        kernels.append(own | places[kernel._node])
    return kernels, codes


def _nameless(printed: Listing) -> str:
    """With numbers for the values' names, which tell only what arrays a kernel is given."""
    numbers: dict[str, str] = {}
    text = "\n".join(line.text for line in printed.lines)
    return re.sub(r"%[\w.]+", lambda name: numbers.setdefault(name[0], f"%{len(numbers)}"), text)
