"""All the derivatives of an elementwise function, in each mode."""

import itertools

import numpy as np

import nbtrace as nt

# Reverse and forward. Of two letters, the first is the outer derivative's.
MODES = ("r", "f", "fr", "rr", "rf", "ff")


def reverse(function):
    """The function that gives the list of its derivatives by each argument."""
    return lambda *args: nt.grad(lambda *xs: function(*xs).sum(), range(len(args)))(*args)


def forward(function, by):
    """The function that gives its derivative by one argument."""

    def slope(*args):
        def along(x):
            return function(*args[:by], x, *args[by + 1 :])

        return nt.jvp(along, [args[by]], [np.ones_like(args[by])])[1]

    return slope


def to_second_order(function, modes):
    """The function that gives a dict of derivatives, by mode and by the arguments' positions."""

    def row(mode, i, args):
        match mode:
            case "f":
                return {(i,): forward(function, i)(*args)}
            case "fr":
                slopes = forward(reverse(function), i)(*args)
            case "rr":
                slopes = reverse(lambda *xs: reverse(function)(*xs)[i])(*args)
            case "rf":
                slopes = reverse(forward(function, i))(*args)
            case "ff":
                slopes = [forward(forward(function, i), j)(*args) for j in range(i + 1)]
        return {(i, j): slope for j, slope in enumerate(slopes)}

    def derivatives(*args):
        found = {("r", (i,)): slope for i, slope in enumerate(reverse(function)(*args))}
        for mode, i in itertools.product(modes, range(len(args))):
            if mode != "r":
                found |= {(mode, axes): slope for axes, slope in row(mode, i, args).items()}
        return found

    return derivatives


def sweep(function, args, config, eager, compiled):
    """Yield the way, the positions and the values of the gradient, and of the given modes.

    With `--long` it takes all the modes, and `--table-backend=cpu` compiles them to native code.
    """
    if config.getoption("--long", False):
        eager = compiled = MODES
    runs = {"eager": to_second_order(function, eager)} if eager else {}
    if compiled:
        backend = config.getoption("--table-backend")
        runs["compiled"] = nt.trace(to_second_order(function, compiled), backend=backend)
    for way, run in runs.items():
        with np.errstate(all="ignore"):
            found = run(*args)
        for (mode, axes), slopes in found.items():
            yield f"{way} {mode}", tuple(sorted(axes)), slopes
