"""Derive the polynomials of the special functions.

    python scripts/derive_special.py            # write nbtrace/ops/special_coefficients.py
    python scripts/derive_special.py --check    # fail if that file is not current

Each is a Chebyshev fit from -1 to 1, of a function that varies little there. So its absolute error
is about the relative error of the function that it serves.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import mpmath as mp
from mpmath import mpf

OUTPUT = Path(__file__).resolve().parent.parent / "nbtrace/ops/special_coefficients.py"

HEADER = '''"""Polynomials in t from -1 to 1, highest power first, by the size of a float in bytes.

Written by scripts/derive_special.py.
"""

# fmt: off
'''


def erfcx(t: mpf) -> mpf:
    if t == 1:
        return 1 / mp.sqrt(mp.pi)
    x = 4 * (1 + t) / (1 - t)
    return (x + 0.5) * mp.exp(x * x) * mp.erfc(x)


def erfcx_gap(t: mpf) -> mpf:
    if t == 1:
        return mpf(0.5)
    x = 4 * (1 + t) / (1 - t)
    return (x + 1) * (mp.exp(-x * x) / mp.erfc(x) / mp.sqrt(mp.pi) - x)


def quantile_centre(t: mpf) -> mpf:
    y = mp.sqrt(-mp.expm1(-(t + 1) * 3.125))
    return mp.sqrt(2) * mp.erfinv(y) / y if y else mp.sqrt(mp.pi / 2)


def quantile_tail(t: mpf) -> mpf:
    s = mp.exp(2.5 + 1.25 * t)
    return mp.findroot(lambda x: mp.log(mp.ncdf(-x)) + s * s / 2, s) / s


def gammaln(t: mpf) -> mpf:
    f = (t + 1) / 2
    return mp.loggamma(1 + f) / (f * (f - 1)) if 0 < f < 1 else abs(mp.digamma(1 + f))


# The name, the function, the terms for float32 (if it has its own) and for float64, and what it is.
FITS: list[tuple[str, Callable[[mpf], mpf], tuple[int, ...], str]] = [
    ("ERFCX", erfcx, (12, 24), "(x + 1/2) exp(x**2) erfc(x), with t = (x - 4) / (x + 4)"),
    ("ERFCX_GAP", erfcx_gap, (28,), "(x + 1) (1 / (sqrt(pi) erfcx(x)) - x), with the same t"),
    (
        "CENTRE",
        quantile_centre,
        (12, 26),
        "ndtri((1 + y) / 2) / y, with t = -log(1 - y**2) / 3.125 - 1",
    ),
    ("TAIL", quantile_tail, (10, 24), "-ndtri(exp(-s**2 / 2)) / s, with t = (log(s) - 2.5) / 1.25"),
    ("GAMMALN", gammaln, (10, 22), "gammaln(1 + f) / (f (f - 1)), with t = 2 f - 1"),
]


def source() -> str:
    mp.mp.prec = 160
    lines = [HEADER]
    for name, function, counts, meaning in FITS:
        lines += [f"# {meaning}", f"{name} = {{"]
        for size, count in zip((4, 8)[-len(counts) :], counts, strict=True):
            coefficients = [repr(float(c)) for c in mp.chebyfit(function, [-1, 1], count)]
            rows = (", ".join(coefficients[i : i + 3]) for i in range(0, count, 3))
            lines += [f"    {size}: (", *(f"        {row}," for row in rows), "    ),"]
        lines += ["}", ""]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="fail if the file is not current")
    if not parser.parse_args().check:
        OUTPUT.write_text(source())
    elif not OUTPUT.exists() or OUTPUT.read_text() != source():
        sys.exit(f"{OUTPUT} is not current: run scripts/derive_special.py")


if __name__ == "__main__":
    main()
