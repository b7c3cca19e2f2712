"""Derive the polynomials and split constants of the CPU back end's maths functions.

    python scripts/derive_coefficients.py            # write nbtrace/backends/cpu/coefficients.py
    python scripts/derive_coefficients.py --check    # fail if that file is not current

Each polynomial is a weighted minimax fit, found by the Remez exchange. Its weight turns an error in
the polynomial into the relative error of the function that it serves. All arithmetic is mpmath's,
so every machine writes the same file.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
from mpmath import mpf

OUTPUT = Path(__file__).resolve().parent.parent / "nbtrace/backends/cpu/coefficients.py"

WORKING_BITS = 256  # the monomial basis is ill-conditioned, and the targets cancel near zero
POINTS_PER_TERM = 24  # enough to find each peak of the error to about 1%
SLACK = 1.02  # a reduction picks its multiple in rounded arithmetic, so it overshoots a little
FLOAT_BITS, DOUBLE_BITS = 24, 53


class Problem(NamedTuple):
    """Minimise the largest `|weight(x) * (polynomial(x) - target(x))|` from `low` to `high`."""

    target: Callable[[mpf], mpf]
    weight: Callable[[mpf], mpf]
    low: mpf
    high: mpf


class Constant(NamedTuple):
    """Numbers to write out, and a remark on them."""

    values: Sequence[mpf]
    remark: str


def exp_problem() -> Problem:
    reach = mp.ln2 / 2 * SLACK
    return Problem(lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.exp(r), -reach, reach)


def expm1_problem() -> Problem:
    reach = mp.ln2 / 2 * SLACK
    return Problem(lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r), -reach, reach)


def series_problem(function: Callable, leading: Callable, power: int, reach: mpf) -> Problem:
    """`function(r) = leading(r) + r**power * P(r**2)`, for `|r| <= reach`."""

    def target(square: mpf) -> mpf:
        r = mp.sqrt(square)
        return (function(r) - leading(r)) / r**power

    def weight(square: mpf) -> mpf:
        r = mp.sqrt(square)
        return r**power / function(r)

    return Problem(target, weight, mpf(0), reach**2)


def log_problem(leading: Callable, power: int) -> Problem:
    reach = (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)
    return series_problem(lambda s: 2 * mp.atanh(s), leading, power, reach)


def erf_problem(limit: float) -> Problem:
    # Where erfc is below rounding error, its true weight would let the exponent stray too far for
    # the error to be linear in it. The floor holds it close enough for erf to reach exactly 1.
    floor = 16 * mp.erfc(limit)
    return Problem(
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        lambda x: x * max(mp.erfc(x), floor) / mp.erf(x),
        mpf(0),
        mpf(limit),
    )


def alternating_peaks(errors: Sequence[mpf], count: int) -> list[int]:
    """The positions of `count` peaks of alternating sign, the highest among them."""
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def fit(problem: Problem, terms: int, bits: int) -> Constant:
    """The best polynomial of so many terms, lowest power first, rounded to `bits`."""
    # An even number of Chebyshev nodes avoids the ends and the middle, where targets are 0 / 0.
    count = POINTS_PER_TERM * terms
    middle, radius = (problem.high + problem.low) / 2, (problem.high - problem.low) / 2
    points = [middle - radius * mp.cospi((i + mpf(0.5)) / count) for i in range(count)]
    samples = [(x, problem.target(x), abs(problem.weight(x))) for x in points]

    def errors(coefficients: Sequence[mpf]) -> list[mpf]:
        highest_first = coefficients[::-1]
        return [weight * (mp.polyval(highest_first, x) - target) for x, target, weight in samples]

    # Make the error equal and alternating at the reference points, then move those to its peaks.
    # Each exchange raises that level, so on a finite grid the loop ends.
    previous, reference = None, [(2 * i + 1) * count // (2 * terms + 2) for i in range(terms + 1)]
    while reference != previous:
        chosen = [samples[i] for i in reference]
        rows = [
            [*(x**power for power in range(terms)), (-1) ** row / weight]
            for row, (x, _, weight) in enumerate(chosen)
        ]
        *coefficients, _ = mp.lu_solve(rows, [target for _, target, _ in chosen])
        previous, reference = reference, alternating_peaks(errors(coefficients), terms + 1)

    rounded = [round_to(bits, coefficient) for coefficient in coefficients]
    worst = max(map(abs, errors(rounded)))
    return Constant(rounded, f"relative error 2**{float(mp.log(worst, 2)):.1f}")


def round_to(bits: int, value: mpf, rounding: str = "n") -> mpf:
    return mp.fadd(value, 0, prec=bits, rounding=rounding)


def split(value: mpf, *widths: int) -> Constant:
    """Pieces of so many bits each that sum to `value`.

    All are positive, so that subtracting zero times each keeps the sign of a zero.
    """
    pieces: list[mpf] = []
    for position, bits in enumerate(widths, 1):
        pieces.append(round_to(bits, value - sum(pieces), "n" if position == len(widths) else "d"))
    return Constant(pieces, f"pieces of {', '.join(map(str, widths))} bits")


def precision(bits: int, exponent_bits: int, erf_limit: float, **terms: int) -> dict:
    """The fields of one `Coefficients` record."""
    problems = {
        "expm1": expm1_problem(),
        "log": log_problem(lambda s: 2 * s, 3),
        "tanh": series_problem(mp.tanh, lambda r: r, 3, mp.ln2 / 4 * SLACK),
        "sin": series_problem(mp.sin, lambda r: r, 3, mp.pi / 4 * SLACK),
        "cos": series_problem(mp.cos, lambda r: 1, 2, mp.pi / 4 * SLACK),
        "arctan": series_problem(mp.atan, lambda r: r, 3, mpf(0.5)),
        "erf": erf_problem(erf_limit),
    }
    return {
        **{name: fit(problem, terms[name], bits) for name, problem in problems.items()},
        "erf_limit": erf_limit,
        "ln2": split(mp.ln2, bits - exponent_bits, bits),
        "half_pi": split(mp.pi / 2, bits, bits, bits),
    }


HEADER = '''\
"""Constants of the maths functions. Written by scripts/derive_coefficients.py: do not edit.

Polynomials are listed from the lowest power up. Errors are those of exact evaluation.
"""

from typing import NamedTuple


class Coefficients(NamedTuple):
    """The polynomials P and the split constants of one precision."""

    expm1: tuple[float, ...]  # expm1(r) = r + r**2 P(r), for |r| <= ln 2 / 2
    log: tuple[float, ...]  # log((1 + s) / (1 - s)) = 2 s + s**3 P(s**2), for |s| <= 3 - sqrt 8
    tanh: tuple[float, ...]  # tanh(r) = r + r**3 P(r**2), for |r| <= ln 2 / 4
    sin: tuple[float, ...]  # sin(r) = r + r**3 P(r**2), for |r| <= pi / 4
    cos: tuple[float, ...]  # cos(r) = 1 + r**2 P(r**2), for |r| <= pi / 4
    arctan: tuple[float, ...]  # arctan(r) = r + r**3 P(r**2), for |r| <= 1 / 2
    erf: tuple[float, ...]  # erf(x) = 1 - exp(-x - x P(x)), for 0 <= x <= erf_limit
    erf_limit: float  # from here on, erf rounds to 1
    ln2: tuple[float, ...]  # the first piece times any exponent is exact
    half_pi: tuple[float, ...]  # for fused multiply-adds, which make each product exact

'''


def assignment(target: str, value: Constant | float, indent: str = "") -> str:
    """`target` and a value, with one number to a line."""
    if not isinstance(value, Constant):
        return f"{indent}{target}{value!r}"
    numbers = [f"{indent}    {float(number)!r}," for number in value.values]
    return "\n".join([f"{indent}{target}(  # {value.remark}", *numbers, f"{indent})"])


def record(name: str, fields: dict) -> str:
    lines = [assignment(f"{field}=", value, "    ") + "," for field, value in fields.items()]
    return "\n".join([f"{name} = Coefficients(", *lines, ")"])


def constant(name: str, purpose: str, value: Constant) -> str:
    return f"# {purpose}\n{assignment(f'{name} = ', value)}"


@mp.workprec(WORKING_BITS)
def source() -> str:
    """The text of the file."""
    # Each polynomial is the shortest that keeps its function to about 3 ULP. The logarithm's has
    # one term more, without which log(e) is not 1.
    single = precision(FLOAT_BITS, 8, 4.0, expm1=5, log=3, tanh=2, sin=3, cos=3, arctan=5, erf=8)
    double = precision(
        DOUBLE_BITS, 11, 6.0, expm1=10, log=7, tanh=6, sin=6, cos=6, arctan=12, erf=23
    )
    sections = [
        record("FLOAT", single),
        record("DOUBLE", double),
        constant(
            "UNFUSED_HALF_PI",
            "Doubles. All but the last, times an integer below 2**20, are exact without fusing.",
            split(mp.pi / 2, *[DOUBLE_BITS - 20] * 3, DOUBLE_BITS),
        ),
        constant(
            "FLOAT_POWER_LOG",
            "As `Coefficients.log`, in doubles, but only as accurate as a power of floats needs.",
            fit(log_problem(lambda s: 2 * s, 3), 4, DOUBLE_BITS),
        ),
        constant(
            "FLOAT_POWER_EXP",
            "The same for `Coefficients.expm1`.",
            fit(exp_problem(), 6, DOUBLE_BITS),
        ),
        constant(
            "DOUBLE_POWER_LOG",
            "log((1 + s) / (1 - s)) = 2 s + 2/3 s**3 + s**5 P(s**2), for |s| <= 3 - sqrt 8.",
            fit(log_problem(lambda s: 2 * s + 2 * s**3 / 3, 5), 7, DOUBLE_BITS),
        ),
        constant("LOG10_OF_E", "1 / ln 10.", split(1 / mp.ln10, DOUBLE_BITS, DOUBLE_BITS)),
        constant(
            "TWO_THIRDS",
            "The coefficient of s**3 there, which one double cannot hold well enough.",
            split(mpf(2) / 3, DOUBLE_BITS, DOUBLE_BITS),
        ),
    ]
    return HEADER + "\n" + "\n\n".join(sections) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="fail if the file is not current")
    if not parser.parse_args().check:
        OUTPUT.write_text(source())
    elif not OUTPUT.exists() or OUTPUT.read_text() != source():
        sys.exit(f"{OUTPUT} is not current: run scripts/derive_coefficients.py")


if __name__ == "__main__":
    main()
