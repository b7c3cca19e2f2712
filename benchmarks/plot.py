"""Draw how many times as fast as its best peer nbtrace is, from the JSON that compare.py writes."""

import argparse
import json
from pathlib import Path

from compare import speedup
from matplotlib import rcParams
from matplotlib.figure import Figure

TICKS = (1, 2, 3, 5, 10, 20, 30)


def draw(axes, title, rows):
    ratios = sorted((speedup(row), name) for name, row in rows.items())
    values, names = zip(*ratios, strict=True)
    bars = axes.barh(names, [value - 1 for value in values], left=1, color="#3b6ea5")
    axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=3)
    axes.set(
        title=title,
        xscale="log",
        xlim=(0.9 if values[0] > 1 else values[0] / 2, 1.5 * max(*values, 30)),
    )
    axes.set_xticks(TICKS, map(str, TICKS))
    axes.minorticks_off()
    axes.margins(y=0.02)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("times as fast as the best peer")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("json", type=Path, nargs="+")
    args = parser.parse_args()
    suites = {k: v for path in args.json for k, v in json.loads(path.read_text()).items()}
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nbtrace", "font.size": 9})
    figure = Figure((4.5 * len(suites), 4.8), layout="constrained")
    for axes, suite in zip(figure.subplots(1, len(suites), squeeze=False)[0], suites, strict=True):
        draw(axes, suite.capitalize(), suites[suite])
    figure.savefig(args.picture)


if __name__ == "__main__":
    main()
