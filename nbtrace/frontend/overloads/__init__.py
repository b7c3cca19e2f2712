"""One plug-in for each library. Importing this package registers them all."""

from nbtrace.frontend.overloads import (  # noqa: F401
    builtins,
    numba,
    numpy,
    pandas,
    random,
    reflection,
    scipy,
    standard,
)
