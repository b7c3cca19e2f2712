"""Whose code something is: nbtrace's, a known library's, or anyone else's.

A module's name alone does not say, since a user's `wave.py` hides the standard one.
"""

import os
import sys

_PACKAGES = frozenset({"numpy", "scipy", "numba", "pandas", "sklearn", "torch", "jax", "tqdm"})
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep

# Their Python is converted like the user's, where a call involves what is traced.
CONVERTED_AT_NEED = frozenset({"numpy", "scipy", "sklearn"})


def package_of(module: object) -> str:
    """From a module's name, which for a class of Cython's need not be a string."""
    return str(module).partition(".")[0]


def library_of(module: object) -> str | None:
    """The module's package, if that is nbtrace, a known one, or in the standard library."""
    package = package_of(module)
    if package == "nbtrace":
        return package
    if package not in _PACKAGES and package not in sys.stdlib_module_names:
        return None
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    if package in _PACKAGES:
        return package if not file or file.endswith("__init__.py") else None
    return package if not file.endswith(".py") or file.startswith(_STANDARD_FOLDER) else None


def is_users(module: object) -> bool:
    """Whether an error may name a line of this module."""
    return library_of(module) is None


def is_installed(module: object) -> bool:
    """Whether it came from a package index, and not from the user's own folders."""
    file = getattr(sys.modules.get(package_of(module)), "__file__", None) or ""
    return "site-packages" in file or "dist-packages" in file
