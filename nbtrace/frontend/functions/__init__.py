"""NumPy's functions, written over the primitives. Importing this package registers them."""

from nbtrace.frontend.functions import (
    indexing,
    others,
    products,
    reductions,
    shapes,
    ufuncs,
    writes,
)

__all__ = ["indexing", "others", "products", "reductions", "shapes", "ufuncs", "writes"]
