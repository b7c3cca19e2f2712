"""How far rounding can move a program's results.

The plain program runs again and again with noise of a few ULP at each `J(...)`. So the tolerance of
each element is its own, and is 0 where nothing inexact leads to it.
"""

import ast
import functools

import numpy as np

from fuzzing.generator import EXACT, defined, quietly
from fuzzing.inputs import COMPLEX

ULPS, MARGIN = 16, 4
RUNS = 0, 4, 32, 256


class Unstable(Exception):
    """Noise changes a shape, or whether the program raises."""


def jitter(rng, terms=0, is_normwise=False, is_shared=False):
    """NumPy adds along an outer axis in order, so its own error grows with the `terms`.

    Noise that an array's elements share keeps equal ones equal, as rounding does.
    """

    def noisy(x):
        if isinstance(x, tuple | list):
            return [*map(noisy, x)]
        if not isinstance(x, np.ndarray | np.generic) or x.dtype.kind not in "fc":
            return x
        size = np.where(np.isfinite(x), abs(x), 0)
        size = size.max(initial=0) if is_normwise else size
        result = moved(x.real, size).astype(x.dtype)
        if x.dtype.kind == "c":
            result.imag = moved(x.imag, size)
        return result if isinstance(x, np.ndarray) else result[()]

    def moved(x, size):
        noise = ULPS * rng.uniform(-1, 1, () if is_shared else x.shape) + terms * rng.uniform(-1, 1)
        x = x + float(np.finfo(x.dtype).eps) * noise * size
        return np.where(x == 0, rng.choice([-0.0, 0.0], x.shape), x)

    return noisy


def noisy_marks(rng):
    """Marks that can be differentiated. They keep the zeros and ties that no rounding leads to."""

    def noisy(x, absolute=0):
        if isinstance(x, tuple | list):
            return [noisy(part, absolute) for part in x]
        if not hasattr(x, "dtype") or x.dtype.kind not in "fc":
            return x
        noise = ULPS * np.finfo(float).eps * rng.uniform(-1, 1, (2, *x.shape))
        return x * (1 + noise[0]) + absolute * noise[1]

    return EXACT | {"J": noisy, "F": noisy, "K": functools.partial(noisy, absolute=1)}


class InAnyOrder:
    """A sum whose terms cancel is a multiple of the ULP of its last two parts, however the terms
    move. Another order gives values in between, and so does a wider sum."""

    def __init__(self, terms):
        self._terms = terms

    def __getattr__(self, name):
        def reduced(*args, **options):
            wide = getattr(self._terms.astype(np.longdouble), name)(*args, **options)
            return wide.astype(self._terms.dtype.type)

        return reduced if self._terms.dtype.kind == "f" else getattr(self._terms, name)


class Envelope:
    """`exact` is a list of arrays, and `noisy(rng)` gives another."""

    def __init__(self, exact, noisy, floor=0.0, runs=RUNS):
        self.exact, self._noisy, self._floor, self._stages = exact, noisy, floor, runs
        self._rng, self._runs, self._reals = np.random.default_rng(0), 0, [*map(_real, exact)]
        self._low, self._high = ([np.array(x) for x in self._reals] for _ in range(2))
        self._is_free = [np.zeros(np.shape(x), bool) for x in self._reals]

    def _widen(self, runs):
        for _ in range(runs - self._runs):
            try:
                found = self._noisy(self._rng)
                for i, (x, truth) in enumerate(zip(map(_real, found), self._reals, strict=True)):
                    is_number = np.isfinite(x) & np.isfinite(truth) & (truth.dtype.kind == "f")
                    self._is_free[i] |= ~is_number & ~_equal(x, truth)
                    self._low[i] = np.fmin(self._low[i], x)
                    self._high[i] = np.fmax(self._high[i], x)
            except Exception as error:
                raise Unstable from error
        self._runs = max(runs, self._runs)

    def _outside(self, number, got):
        truth, low, high = self._reals[number], self._low[number], self._high[number]
        holds = _equal(got, truth) | self._is_free[number]
        if truth.dtype.kind == "f":
            room = MARGIN * (high - low) + self._floor + ULPS * np.finfo(truth.dtype).tiny
            holds |= (low - room <= got) & (got <= high + room)
        return ~holds

    def check(self, results, how):
        assert len(results) == len(self.exact), how
        for number, (got, truth) in enumerate(zip(results, self.exact, strict=True)):
            found, expected = ((x.dtype.str[1:], x.shape) for x in (got, truth))
            assert found == expected, f"{how}: result {number} is {found}, not {expected}"
            got, truth = _real(got), self._reals[number]
            with quietly():
                for runs in self._stages:
                    self._widen(runs)
                    if not (wrong := self._outside(number, got)).any():
                        break
            assert not wrong.any(), (
                f"{how}: result {number} has {got[wrong][:4]} for {truth[wrong][:4]}, "
                f"at {np.argwhere(wrong)[:4].tolist()} of {wrong.sum()} places in {truth.shape}"
            )


def _real(x):
    """A complex array as pairs of reals along a new axis."""
    return np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x


def _equal(a, b):
    return (a == b) | ((a != a) & (b != b))


def outcome(function, arguments):
    """The results, and then the arguments, which may have been written to."""
    with quietly():
        return [*function(*arguments), *arguments]


class _MarkArithmetic(ast.NodeTransformer):
    """A complex product, quotient or magnitude rounds several times, in any order."""

    def _marked(self, node):
        return ast.Call(ast.Name("J"), [node], [])

    def visit_BinOp(self, node):
        is_inexact = isinstance(node.op, ast.Mult | ast.Div | ast.Pow)
        return self._marked(self.generic_visit(node)) if is_inexact else self.generic_visit(node)

    def visit_Call(self, node):
        is_inexact = ast.unparse(node.func) == "abs"
        return self._marked(self.generic_visit(node)) if is_inexact else self.generic_visit(node)

    def visit_AugAssign(self, node):
        self.generic_visit(node).value = self._marked(node.value)
        return node


def of_program(program):
    marked = program.marked
    if "1j" in marked or "fft" in marked or any(x.dtype in COMPLEX for x in program.inputs):
        marked = ast.unparse(_MarkArithmetic().visit(ast.parse(marked)))
    longest = max((max(recipe.shape, default=0) for recipe in program.inputs), default=0)

    def noisy(rng):
        terms = rng.choice([0, longest // 4])
        noise = functools.partial(jitter, rng, is_shared=rng.random() < 0.25)
        marks = {"J": noise(terms), "K": noise(terms, is_normwise=True)}
        marks["S"] = InAnyOrder if rng.random() < 0.5 else lambda x: x
        function = defined(marked, F=lambda x: noise()(x * 1.0), **marks)
        return outcome(function, program.arguments())

    return Envelope(outcome(defined(program.source), program.arguments()), noisy)
