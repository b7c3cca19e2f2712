"""Whose code something is: nbtrace's, a library's or the user's."""

import sys

# Their source is never converted, and no error names a line of theirs.
_FOREIGN = sys.stdlib_module_names | {
    *("nbtrace", "numpy", "scipy", "numba", "pandas", "sklearn", "torch", "jax", "tqdm")
}


def package_of(module: object) -> str:
    """From a module's name, which for a class of Cython's need not be a string."""
    return str(module).partition(".")[0]


def is_users(module: object) -> bool:
    return package_of(module) not in _FOREIGN
