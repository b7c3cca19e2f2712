"""One plug-in for each library. Importing this package registers them all."""

from nbtrace.frontend.overloads import (  # noqa: F401
    builtins,
    cmath,
    numba,
    numpy,
    pandas,
    random,
    reflection,
    scipy,
    solvers,
    sparse,
    standard,
)
