"""List the traced functions in the manual.

python scripts/list_functions.py            # write docs/functions.md
python scripts/list_functions.py --check    # fail if that file is not current
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np

from nbtrace.frontend.overloads.numpy.table import traced_names
from nbtrace.frontend.tracers.arrays import ArrayTracer

OUTPUT = Path(__file__).resolve().parent.parent / "docs/functions.md"

HEADER = """# Traced functions

These {count} functions are traced, under their aliases too. [What is traced](numpy.md) has the
rules and the limits. `scripts/list_functions.py` writes this page.

| Of | Names |
|---|---|
"""


def owner(name: str) -> str:
    module, _, own = name.rpartition(".")
    if module == "np.ufunc":
        return "Each ufunc's methods"
    is_ufunc = module == "np" and isinstance(getattr(np, own), np.ufunc)
    return "`np`, ufuncs" if is_ufunc else f"`{module}`"


def page() -> str:
    names = sorted(traced_names(), key=owner)
    rows = {
        key: [x.rpartition(".")[2] for x in own] for key, own in itertools.groupby(names, owner)
    }
    members = (name for name in dir(np.ndarray) if name[0] != "_" and hasattr(ArrayTracer, name))
    rows["An ndarray's members"] = [*members]
    lines = (f"| {key} | {' '.join(f'`{x}`' for x in own)} |\n" for key, own in rows.items())
    return HEADER.format(count=len(names)) + "".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="fail if the file is not current")
    if not parser.parse_args().check:
        OUTPUT.write_text(page())
    elif not OUTPUT.exists() or OUTPUT.read_text() != page():
        sys.exit(f"{OUTPUT} is not current: run scripts/list_functions.py")


if __name__ == "__main__":
    main()
