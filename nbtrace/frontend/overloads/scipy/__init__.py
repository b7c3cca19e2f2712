"""Overloads of SciPy's compiled functions, and of some others. Importing this registers them."""

from nbtrace.frontend.overloads.scipy import (  # noqa: F401
    banded,
    distributions,
    factorisations,
    fft,
    interpolate,
    linalg,
    matrix_equations,
    multivariate,
    ndimage,
    signal,
    spatial,
    special,
    ufuncs,
)
