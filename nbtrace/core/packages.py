"""Whose code something is: nbtrace's, a library's or the user's."""

import sys

# An error names the innermost line that is in none of these.
LIBRARIES = frozenset({"nbtrace", "numpy", "scipy", "contextlib", "functools"})

# Their source is never converted.
_FOREIGN = LIBRARIES | sys.stdlib_module_names | {"numba", "pandas", "sklearn", "torch", "jax"}


def package_of(module: object) -> str:
    """From a module's name, which for a class of Cython's need not be a string."""
    return str(module).partition(".")[0]


def is_users(module: object) -> bool:
    return package_of(module) not in _FOREIGN
