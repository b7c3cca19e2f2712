"""Stand-ins for those of SciPy's functions that are no ufuncs. Importing this registers them."""

from nbtrace.frontend.scipy import distributions, linalg, spatial, special  # noqa: F401
