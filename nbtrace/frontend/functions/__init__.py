"""NumPy's functions, written over the primitives. Importing this package registers them."""

from nbtrace.frontend.functions import (  # noqa: F401
    assembling,
    assigning,
    bits,
    calculus,
    elementary,
    incomplete,
    indexing,
    linalg,
    others,
    padding,
    polynomials,
    products,
    reductions,
    searching,
    shapes,
    special,
    statistics,
    ufunc_methods,
    ufuncs,
    writes,
)
