"""Programs for Hypothesis: a list of seeds, each of which becomes one statement.

A statement is kept if NumPy runs it. It picks variables by their names and not by their places, so
it mostly stays the same when Hypothesis shrinks the list.
"""

import ast
import contextlib
import hashlib
import linecache
import math
import random
import re
import textwrap
import warnings
from typing import NamedTuple

import numpy as np
import scipy.spatial
import scipy.special
from function_samples import written
from hypothesis import strategies as st

import nbtrace as nt
from fuzzing.degenerate import DEGENERATE
from fuzzing.inputs import COMPLEX, DATA, FLOATS, LAYOUTS, OTHER_DTYPES, PARAMETERS, SIZES, Input
from fuzzing.statements import STATEMENTS, is_float
from nbtrace.core import pytree

MOST_STATEMENTS, MOST_ELEMENTS, TRIES = 10, 60_000, 6

# A degenerate program is small, since each of its parameters' entries is differenced.
DEGENERATE_STATEMENTS, DEGENERATE_ELEMENTS = 4, 150

# Where derivatives are checked, a finite float is a double below this, so that differences work.
SMOOTH_LIMIT = 1e4

EXACT = dict.fromkeys("JKFST", lambda x: x)


def defined(source, **names):
    """The function `f` of some source, in a file that nbtrace can read."""
    file = f"<fuzzed {hashlib.md5(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names |= {"np": np, "nt": nt, "scipy": scipy, "written": written, "__name__": "fuzzed"}
    exec(compile(source, file, "exec"), names)
    return names["f"]


@contextlib.contextmanager
def quietly():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


class Program(NamedTuple):
    """`marked` is the source with its `J(...)`.

    The `kind` is "smooth" or "degenerate" if its derivatives are checked, and otherwise "any".
    """

    marked: str
    inputs: list
    kind: str
    seed: int

    @property
    def source(self):
        return ast.unparse(ast.parse(re.sub(r"\b[JKFST]\(", "(", self.marked))) + "\n"

    def arguments(self):
        return [recipe.array() for recipe in self.inputs]

    def __repr__(self):
        return f'Program("""\n{self.marked}""", {self.inputs}, {self.kind!r}, {self.seed})'


class Draw:
    """The choices of one statement. Indexed by a variable's name, it gives that one's value."""

    def __init__(self, seed, values, style):
        self._random, self._values, self._style = random.Random(seed), dict(values), style
        self.inputs = {}
        self.choice = self._random.choice

    def __getitem__(self, name):
        return self._values[name]

    def evaluate(self, expression):
        return eval(expression, {"np": np, **EXACT}, self._values)

    def rehearse(self, statement):
        exec(statement, {"np": np, **EXACT}, self._values)

    def chance(self, probability):
        return self._random.random() < probability

    def below(self, n):
        return self._random.randrange(n)

    def permutation(self, n):
        return self._random.sample(range(n), n)

    def size(self):
        return self.choice(self._style.sizes)

    def float_dtype(self):
        return self.choice(self._style.floats)

    def name(self, prefix):
        return f"{prefix}{self.below(1 << 40):x}_"

    def new_input(self, shape, dtype=None, values=None):
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError("too large")
        if dtype is None:
            is_float = not self.chance(self._style.integers)
            dtype = self.float_dtype() if is_float else self.choice(OTHER_DTYPES)
        if values is None and self._style.kind == "degenerate":
            values = self.choice(PARAMETERS)
        elif values is None:
            values = "special" if self.chance(self._style.special) else "normal"
        name, dtype = self.name("d" if values in DATA else "a"), np.dtype(dtype).str[1:]
        self.inputs[name] = Input(shape, dtype, values, self.choice(LAYOUTS), self.below(1000))
        self._values[name] = self.inputs[name].array()
        return name

    def variable(self, fits=lambda x: True, or_new=True, dtype=None):
        """Results come before inputs, so that statements build on each other. Data never do."""
        salt = self.below(1 << 40)

        def rank(name):
            return random.Random(f"{salt}{name}").random() + 0.4 * name.startswith("v")

        found = [name for name, value in self._values.items() if name[0] != "d" and fits(value)]
        if found or not or_new:
            return max(found, key=rank, default=None)
        ranks = [1, 2, 2] if self._style.kind == "degenerate" else [1, 2, 2, 2, 3, 3, 4]
        shape = tuple(self.size() for _ in range(self.choice(ranks)))
        name = self.new_input(shape, dtype and self.float_dtype())
        if not fits(self[name]):
            raise ValueError("no variable fits")
        return name

    def shaped(self, shape, dtype=None):
        def fits(x):
            return x.shape == shape and (dtype is None or x.dtype == dtype)

        found = self.variable(fits, or_new=False)
        return found if found and self.chance(0.8) else self.new_input(shape, dtype)


class _Style(NamedTuple):
    """What all statements of a program share. `integers` and `special` are shares of its inputs."""

    sizes: list
    floats: list
    integers: float
    special: float
    kind: str


def _style(rng, is_degenerate):
    sizes = [rng.choice(SIZES) for _ in range(4)]
    if (share := rng.random()) < 0.25 or is_degenerate:
        return _Style([rng.choice([2, 3, 3, 4, 5]) for _ in range(2)], ["f8"], 0, 0, "degenerate")
    if share < 0.5:
        return _Style(sizes, ["f8"], 0.05, 0, "smooth")
    if share < 0.6:
        return _Style(sizes, ["c16", "c16", "f8"], 0.05, 0, "smooth")
    if share < 0.7:
        return _Style(sizes, rng.choice([["c8"], ["c16"], COMPLEX + FLOATS]), 0.1, 0, "any")
    floats = rng.choice([["f4"], ["f4"], ["f8"], FLOATS])
    return _Style(sizes, floats, rng.choice([0, 0.2, 0.8]), rng.choice([0, 0, 0.6]), "any")


def _source(inputs, statements, result):
    body = textwrap.indent("\n".join([*statements, f"return {result}"]), "    ")
    return f"def f({', '.join(inputs)}):\n{body}\n"


def _is_array(x):
    return isinstance(x, np.ndarray | np.generic)


def _is_allowed(x, style):
    if x.size > MOST_ELEMENTS or x.ndim > 5 or x.dtype.char == "e":
        return False
    if x.dtype.kind == "c" and not (set(COMPLEX) & set(style.floats) and np.isfinite(x).all()):
        return False
    if style.kind == "degenerate":
        if x.size > DEGENERATE_ELEMENTS:
            return False
        x = np.asarray(x)[np.isfinite(x)]
    is_tame = not is_float(x) or (x.real.itemsize == 8 and np.all(abs(x) < SMOOTH_LIMIT))
    return is_tame or style.kind == "any"


def _extended(seed, style, inputs, statements, values):
    """The program with one more statement. It raises if NumPy does."""
    draw = Draw(seed, values, style)
    choices = DEGENERATE if style.kind == "degenerate" else STATEMENTS
    name, text = draw.name("v"), draw.choice(choices)(draw)
    text = re.sub(r"\b(n|i|j|out|carry|other|total|row|states)\b(?![=\"])", rf"\1{name}", text)
    inputs = inputs | {key: recipe for key, recipe in draw.inputs.items() if key in text}

    def run(text):
        function = defined(_source(inputs, [*statements, text], "locals()"), **EXACT)
        return function(*(recipe.array() for recipe in inputs.values()))

    found = run(text := text.replace("NEW", name))
    if name in found and not _is_array(found[name]):
        parts = [i for i, x in enumerate(found[name]) if _is_array(x)]
        found = run(text := f"{text}\n{name} = {name}[{draw.choice(parts)}]")
    values = {key: x for key, x in found.items() if re.fullmatch(r"[adv][0-9a-f]+_", key)}
    if not all(_is_allowed(x, style) for x in pytree.flatten(values)[0]):
        raise ValueError("out of bounds")
    return inputs, [*statements, text], values


def program(seed, seeds, is_degenerate=False):
    style, inputs, statements, values = _style(random.Random(seed), is_degenerate), {}, [], {}
    for own in seeds[: DEGENERATE_STATEMENTS if style.kind == "degenerate" else None]:
        for attempt in range(TRIES):
            with quietly(), contextlib.suppress(Exception):
                state = _extended(f"{seed} {own} {attempt}", style, inputs, statements, values)
                inputs, statements, values = state
                break
    text = "\n".join(statements)
    results = [
        name
        for name in values
        if name.startswith("v")
        and (sum(name in x for x in statements) == 1 or random.Random(name).random() < 0.15)
    ]
    text = _source(inputs, statements, f"[{', '.join(results)}]")
    for number, name in enumerate(values):
        text = re.sub(rf"\b{name}", f"{name[0]}{number}", text).replace(name, f"_{number}")
    text = re.sub(r"v([0-9a-f]{3})[0-9a-f]+_", r"_\1", text)
    return Program(text, list(inputs.values()), style.kind, seed)


def programs(only_degenerate=False):
    seed = st.integers(0, 2**40)
    seeds = st.lists(seed, min_size=1, max_size=MOST_STATEMENTS, unique=True)
    return st.builds(program, seed, seeds, st.just(only_degenerate))
