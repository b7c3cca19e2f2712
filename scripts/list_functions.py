"""Try the public functions of NumPy and SciPy, and list in the manual which are traced.

Each gets the first few of some arguments that suit it. Its traced value is compared with its own,
and its gradient with finite differences. This takes some minutes. With names, it reports on those
alone and writes nothing.
"""

import argparse
import importlib
import itertools
import multiprocessing
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import scipy

import nbtrace as nt
from nbtrace.core import pytree
from nbtrace.frontend.calls.resolver import Answer, resolve
from nbtrace.frontend.overloads.numpy.table import traced_names
from nbtrace.frontend.tracers.registry import full_name

ROOT = Path(__file__).resolve().parent.parent
PAGE, REFUSED_NAMES = ROOT / "docs/functions.md", ROOT / "nbtrace/frontend/calls/untraced.txt"

SERIES = "polynomial chebyshev legendre laguerre hermite hermite_e"
MODULES = [
    *("numpy", "numpy.emath", "numpy.fft", "numpy.linalg"),
    *(f"numpy.polynomial.{kind}" for kind in SERIES.split()),
    *(f"scipy.{x}" for x in "fft integrate interpolate linalg ndimage signal".split()),  # noqa: SIM905
    *("scipy.spatial.distance", "scipy.special", "scipy.stats"),
]

SECONDS_FOR_EACH, MOST_TRIES = 20, 4
STEPS = (1e-6, -1e-6, 1e-3, -1e-3)

DIFFERENTIATED, PARTLY, VALUES, REFUSED, WRONG = OUTCOMES = (
    "Traced, with all derivatives",
    "With derivatives by some arguments",
    "Compiled without a derivative",
    "Not traced",
    "Wrong",
)

HEADER = f"""# Traced functions

`scripts/list_functions.py` has called each public function of these modules, of NumPy
{np.__version__} and SciPy {scipy.__version__}, with a few arguments that suit it. Other
arguments may fare otherwise, and a function that none of its arguments suit is left out. A
distribution is listed for its density. [What is traced](numpy.md) and [SciPy](scipy.md) have the
rules, the classes and the limits.

A function that is compiled without a derivative is called by the program. Any function can be
called on constants.
"""


def candidates():
    """Floats and arrays of floats are traced, and the rest are constants."""
    rng = np.random.default_rng(0)
    u, v, w, z = np.sort(rng.uniform(0.1, 0.9, (4, 5)))
    long, other = rng.uniform(0.1, 0.9, (2, 24))
    a, b, c, d = (x @ x.T / 4 + np.eye(5) / 2 for x in rng.uniform(-0.5, 1, (4, 5, 5)))
    return [
        *[(u,), (a,), (long,), (u + 1,), (u, v), (2, u), (a, u), (a, b), (u, 2), (a, 2), (long, 3)],
        *[(u + 1, v), (long, other), (u, v, w), (a, b, c), (2, u, v), (1, 2, u), (u, v, 2)],
        *[(u + 1, v + 1, w), (long, 5, 2), (u[:3], v[:3] + np.eye(3)[0], long), (a, b[:2] * 4)],
        *[(u, v, w, z), (u, v, w + 2, z), (2, u, v, w), (a, b, c, d), ((1, 1), a[:3] + 1, u)],
        *[(2, 0.3), ([u, v],), (u, v, a), (u, v, w, z, u)],
    ]


def function_named(name):
    module, _, own = name.rpartition(".")
    function = getattr(np.emath if "emath" in module else importlib.import_module(module), own)
    is_distribution = isinstance(function, scipy.stats.rv_continuous | scipy.stats.rv_discrete)
    if not is_distribution:
        return function
    if isinstance(function, scipy.stats.rv_continuous):
        return lambda x, *shapes: (
            function.logpdf(x, *shapes) if len(shapes) == function.numargs else None
        )
    return lambda *shapes: function.logpmf(1, *shapes) if len(shapes) == function.numargs else None


def public_names():
    for module in MODULES:
        members = np.emath if "emath" in module else importlib.import_module(module)
        for name in sorted(members.__all__):
            own = getattr(members, name)
            is_function = hasattr(own, "__name__") and callable(own) and not isinstance(own, type)
            is_pure = is_function and resolve(own) is Answer.FOLD and name != "empty_like"
            if is_pure or hasattr(own, "numargs"):
                yield f"{module}.{name}"


def numbers_of(result):
    """All of a result's numbers, as real ones in one array."""
    leaves = pytree.flatten([*result] if isinstance(result, tuple) else result)[0]
    arrays = [
        np.ravel(x) for x in leaves if isinstance(x, np.ndarray | np.number | float | complex)
    ]
    return np.concatenate([part * 1.0 for x in arrays for part in (x.real, x.imag)])


def is_traced(x):
    return isinstance(x, np.ndarray | float | list)


def suited(function):
    """For each set of arguments that suits it: the function of the traced ones alone, and those."""
    for args in candidates():
        own = [np.array(x) for x in args if is_traced(x)]

        def called(*parts, args=args):
            rest = iter(parts)
            return numbers_of(function(*(next(rest) + 0 if is_traced(x) else x for x in args)))

        try:
            with warnings.catch_warnings(action="error"):
                first, again = called(*own), called(*own)
                second = called(*(x * 1.01 for x in own))
        except Exception:
            continue
        varies = first.shape == second.shape and (first != second).any()
        if varies and np.isfinite(first).all() and np.array_equal(first, again):
            yield called, own


def outcome_of(function, args):
    expected = function(*args)
    got = nt.trace(function, backend="numpy")(*args)
    scale = abs(expected).max()
    if got.shape != expected.shape or not np.allclose(got, expected, 1e-8, 1e-9 * scale):
        return WRONG, "its value"
    rng, refusal, differentiated = np.random.default_rng(1), "", 0
    weights = rng.uniform(0.5, 1, expected.shape)

    def loss(*args):
        return np.sum(function(*args) * weights)

    for at, x in enumerate(args):
        try:
            gradient = nt.trace(nt.grad(loss, at), backend="numpy")(*args)
        except nt.TraceError as error:
            refusal = str(error)
            continue
        direction = rng.uniform(-1, 1, x.shape)
        direction = direction + direction.T if np.array_equal(x, x.T) else direction
        if np.isnan(slope := np.sum(gradient * direction)):
            refusal = f"its slope by argument {at} is NaN"
            continue
        # The longer step is for results that an iteration gives only to some digits.
        ends = (loss(*args[:at], x + h * direction, *args[at + 1 :]) for h in STEPS)
        estimates = -np.diff(np.reshape([*ends], (-1, 2)))[:, 0] / (2 * np.array(STEPS[::2]))
        if not np.isclose(slope, estimates, 2e-4, 1e-7 * max(scale, 0.1) * expected.size).any():
            return WRONG, f"its slope by argument {at} is {slope}, not {estimates[0]}"
        differentiated += 1
    if differentiated == len(args):
        return DIFFERENTIATED, ""
    return PARTLY if differentiated else VALUES, refusal


def give_up(*_):
    raise KeyboardInterrupt


def tried(name):
    """The best outcome, or None if no arguments suit the function; and the reason."""
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(SECONDS_FOR_EACH)
    found = []
    with warnings.catch_warnings(action="ignore"), suppress(KeyboardInterrupt):
        for case in itertools.islice(suited(function_named(name)), MOST_TRIES):
            found.append((REFUSED, "it takes too long"))
            try:
                found[-1] = outcome_of(*case)
            except Exception as error:
                found[-1] = REFUSED, f"{type(error).__name__}: {error}"
            if found[-1][0] in (DIFFERENTIATED, PARTLY, WRONG):
                found = found[-1:]
                break
    signal.alarm(0)
    return min(found, key=lambda x: OUTCOMES.index(x[0]), default=(None, ""))


def page(outcomes):
    """Those with overloads count as traced though no arguments suit them. They have tests."""
    with_overloads = {name.replace("np.", "numpy.", 1) for name in traced_names()}
    outcomes = {x: own or (x in with_overloads and DIFFERENTIATED) for x, own in outcomes.items()}
    text = HEADER
    for module, group in itertools.groupby(outcomes, lambda name: name.rpartition(".")[0]):
        text, names = f"{text}\n## `{module}`\n\n", [*group]
        for outcome in OUTCOMES:
            if own := [f"`{x.rpartition('.')[2]}`" for x in names if outcomes[x] == outcome]:
                text += f"- **{outcome} ({len(own)}):** {' '.join(own)}\n"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="name", help="a function or a module")
    chosen = parser.parse_args().names
    names = [x for x in public_names() if not chosen or {x, x.rpartition(".")[0]} & {*chosen}]
    outcomes = {}
    with multiprocessing.Pool() as pool:
        for name, task in [(name, pool.apply_async(tried, [name])) for name in names]:
            try:
                outcome, reason = task.get(SECONDS_FOR_EACH + 5)
            except multiprocessing.TimeoutError:  # SciPy crashes on some arguments
                outcome, reason = None, ""
                print(f"{name}: its process has stopped", file=sys.stderr)
            outcomes[name] = outcome
            if outcome not in (None, DIFFERENTIATED):
                print(f"{name}: {outcome}: {' '.join(reason.split())}", flush=True)
    if wrong := [name for name, outcome in outcomes.items() if outcome == WRONG]:
        sys.exit(f"wrong results: {', '.join(wrong)}")
    if not chosen:
        PAGE.write_text(page(outcomes), encoding="utf-8")
        refused = (function_named(x) for x, own in outcomes.items() if own in (VALUES, REFUSED))
        lines = sorted({full_name(x) for x in refused if x.__name__ != "<lambda>"})
        REFUSED_NAMES.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
