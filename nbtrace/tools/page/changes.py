"""Which lines of one stage live on in the next, however their values are renumbered."""

import re
from collections.abc import Hashable, Sequence

from nbtrace.ir import Value
from nbtrace.ir.printer import Line
from nbtrace.ops.fused import fused
from nbtrace.tools.diffs import Pair, common, gaps

# A value's name, or the number that makes a symbol's name unique. `f64[` is neither.
_NUMBERING = re.compile(r"(?<=%)[\w.]+|(?<=[a-z])\d+\b(?!\[)")


class Keyed:
    """A listing's lines, in the forms in which they are compared.

    Attributes:
        keys: Three lists, to be tried in turn. In the last is what each line does, and for which
            line of the source. To tell apart lines that read alike, the first adds what their
            operands' lines do, and the second what their last reader's does.
        uses: Each line's operands, followed through the borders of fused regions.
    """

    def __init__(self, lines: Sequence[Line]) -> None:
        self.lines = lines
        loose: list[Hashable] = []
        strict: list[Hashable] = []
        readers: dict[Value, Hashable] = {}
        self.uses: list[list[Value]] = []
        same: dict[Value, Value] = {}
        origins: dict[Value, Hashable] = {}
        for text, node, defines, operands in lines:
            key = (
                _NUMBERING.sub("", text.lstrip()),
                node and (node.op, node.location and node.location[:3]),
            )
            if node and node.op is fused:
                (body,) = node.regions
                same.update(zip(body.inputs, (same.get(v, v) for v in operands), strict=True))
                same.update(zip(node.results, body.outputs, strict=True))
            uses = [same.get(value, value) for value in operands]
            loose.append(key)
            strict.append((key, *map(origins.get, uses)) if node or uses else text)
            self.uses.append(uses)
            readers.update(dict.fromkeys(uses, key[0]))
            for value in defines:
                origins[value] = key[0] if value.node else value.name
        read = [
            (key, *map(readers.get, line.defines)) for key, line in zip(loose, lines, strict=True)
        ]
        self.keys: list[Sequence[Hashable]] = [strict, read, loose]


def changes(old: Keyed, new: Keyed) -> dict[str, list[int] | list[list[int]]]:
    """Runs of `kept` lines as [old, new, length], and those `rewired` to other operands."""
    pairs: list[Pair] = []
    for was, now in zip(old.keys, new.keys, strict=True):
        for removed, added in list(gaps(pairs, len(was), len(now))):
            if removed and added:
                more = common([was[i] for i in removed], [now[j] for j in added])
                pairs += [(removed[i], added[j]) for i, j in more]
        pairs.sort()
    kept: list[list[int]] = []
    for i, j in pairs:
        if kept and (i - kept[-1][0], j - kept[-1][1]) == (kept[-1][2],) * 2:
            kept[-1][2] += 1
        else:
            kept.append([i, j, 1])
    return {"kept": kept, "rewired": _rewired(old, new, pairs)}


def _rewired(old: Keyed, new: Keyed, pairs: Sequence[Pair]) -> list[int]:
    """Where a new value only takes the place of one that is gone, its readers have not changed."""
    heirs: dict[Value, Value] = {}
    for i, j in pairs:
        heirs.update(zip(old.lines[i].defines, new.lines[j].defines, strict=False))
    taken, rewired = set(heirs.values()), set()
    for i, j in pairs:
        for was, now in zip(old.uses[i], new.uses[j], strict=False):
            if was not in heirs and now not in taken:
                heirs[was] = now
            if heirs.get(was) is not now:
                rewired.add(j)
    return sorted(rewired)
