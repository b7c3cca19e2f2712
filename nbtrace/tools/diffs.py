"""Compare long listings. difflib takes quadratic time or worse where lines repeat, as IR's do."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

Pair = tuple[int, int]

# The table of a comparison has a bit for each two lines. Beyond 128 MB, halves are compared.
_MOST_BITS = 1 << 30
_CONTEXT = 3


def common(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[Pair]:
    """The positions, in both, of a longest common subsequence."""
    head, tail, most = 0, 0, min(len(old), len(new))
    while head < most and old[head] == new[head]:
        head += 1
    while head + tail < most and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    shared = set(old[head : len(old) - tail]) & set(new[head : len(new) - tail])
    left = [i for i in range(head, len(old) - tail) if old[i] in shared]
    right = [j for j in range(head, len(new) - tail) if new[j] in shared]
    middle = _subsequence([old[i] for i in left], [new[j] for j in right])
    return [
        *((i, i) for i in range(head)),
        *((left[i], right[j]) for i, j in middle),
        *((len(old) - back, len(new) - back) for back in range(tail, 0, -1)),
    ]


def _subsequence(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[Pair]:
    """A row of the usual table is one integer, with a zero bit where the length steps up."""
    if len(old) * len(new) > _MOST_BITS:
        a, b = len(old) // 2, len(new) // 2
        return common(old[:a], new[:b]) + [(a + i, b + j) for i, j in common(old[a:], new[b:])]
    places: dict[Hashable, int] = {}
    for j, item in enumerate(new):
        places[item] = places.get(item, 0) | 1 << j
    row = ones = (1 << len(new)) - 1
    rows = []
    for item in old:
        matches = row & places[item]
        row = ((row + matches) | (row - matches)) & ones
        rows.append(row)
    pairs, i, j = [], len(old) - 1, len(new) - 1
    while i >= 0 and j >= 0:
        if old[i] == new[j]:
            pairs.append((i, j))
            i, j = i - 1, j - 1
        elif rows[i] >> j & 1:
            j -= 1
        else:
            i -= 1
    return pairs[::-1]


def gaps(pairs: Iterable[Pair], old_length: int, new_length: int) -> Iterator[tuple[range, range]]:
    """The stretches between the pairs: what is removed, and what is added in its place."""
    a = b = 0
    for i, j in (*pairs, (old_length, new_length)):
        if i > a or j > b:
            yield range(a, i), range(b, j)
        a, b = i + 1, j + 1


def unified_diff(old: Sequence[str], new: Sequence[str], old_name: str, new_name: str) -> str:
    hunks: list[list[tuple[range, range]]] = []
    for removed, added in gaps(common(old, new), len(old), len(new)):
        if not hunks or removed.start - hunks[-1][-1][0].stop > 2 * _CONTEXT:
            hunks.append([])
        hunks[-1].append((removed, added))
    lines = [f"--- {old_name}", f"+++ {new_name}"] if hunks else []
    for hunk in hunks:
        before, after = min(_CONTEXT, hunk[0][0].start), min(_CONTEXT, len(old) - hunk[-1][0].stop)
        spans = [
            range(first.start - before, last.stop + after)
            for first, last in zip(hunk[0], hunk[-1], strict=True)
        ]
        lines.append(f"@@ -{_span(spans[0])} +{_span(spans[1])} @@")
        done = spans[0].start
        for removed, added in hunk:
            lines += [f" {line}" for line in old[done : removed.start]]
            lines += [f"-{old[i]}" for i in removed] + [f"+{new[j]}" for j in added]
            done = removed.stop
        lines += [f" {line}" for line in old[done : done + after]]
    return "\n".join(lines)


def _span(lines: range) -> str:
    return str(lines.stop) if len(lines) == 1 else f"{lines.start + bool(lines)},{len(lines)}"
