"""Overloads of SciPy's solvers, which take the user's functions. Importing this registers them."""

from nbtrace.frontend.overloads.solvers import (  # noqa: F401
    bracketing,
    ivp,
    minima,
    quadrature,
    roots,
)
