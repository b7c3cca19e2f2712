"""Overloads of those of SciPy's functions that are no ufuncs. Importing this registers them."""

from nbtrace.frontend.overloads.scipy import distributions, fft, linalg, spatial, special  # noqa: F401
