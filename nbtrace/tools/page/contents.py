"""All that the page shows, as JSON's types. What repeats is stored once, and named by position."""

import re
import time
from typing import Any

from nbtrace.core.errors import DeviceError
from nbtrace.ir import Graph
from nbtrace.ir.printer import Listing, listing
from nbtrace.tools.page.changes import Keyed, changes
from nbtrace.tools.page.drawing import drawing
from nbtrace.tools.page.sources import Sources
from nbtrace.tools.parts import Parts, Stage

Json = dict[str, Any]


def contents(report: Parts, compile_seconds: float) -> Json:
    sources = Sources()
    listings = _Listings(sources)
    stages, drawings = _stages(report.stages, listings)
    kernels, codes = _kernels(report, listings, compile_seconds)
    saved = [
        {
            "name": value.name,
            "type": f"{value.dtype}{list(value.shape)}",
            "bytes": value.bytes,
            "reason": value.reason,
            "place": sources.place_named(value.source),
        }
        for value in report.saved
    ]
    return {
        "name": report.stages[0].graph.name,
        "stages": stages,
        "drawings": drawings,
        "kernels": kernels,
        "codes": codes,
        "saved": saved if report.stages[-1].program != "main" else None,
        "hosted": list(report._through_host),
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
        places = tuple(self._sources.place(line.node) for line in printed.lines)
        return self.numbers.setdefault((texts, places), len(self.numbers))


def _stages(stages: list[Stage], listings: _Listings) -> tuple[list[Json], dict[int, Json]]:
    entries: dict[int, Json] = {}
    keyed: dict[int, Keyed] = {}
    drawings: dict[int, Json] = {}
    for position, stage in enumerate(stages):
        previous = stage._previous
        before = entries[id(previous)] if previous else None
        if previous and before and _is_same(previous.graph, stage.graph):
            number = before["listing"]
        else:
            printed = listing(stage.graph)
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
        }
    return list(entries.values()), drawings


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
        kernels.append({"name": kernel.name, "listing": listings.number(printed), "code": code})
    return kernels, codes


def _nameless(printed: Listing) -> str:
    """With numbers for the values' names, which tell only what arrays a kernel is given."""
    numbers: dict[str, str] = {}
    text = "\n".join(line.text for line in printed.lines)
    return re.sub(r"%[\w.]+", lambda name: numbers.setdefault(name[0], f"%{len(numbers)}"), text)
