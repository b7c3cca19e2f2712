"""NumPy's functions, written over the primitives. Importing this package registers them."""

from nbtrace.frontend.functions import indexing, products, reductions, shapes, ufuncs

__all__ = ["indexing", "products", "reductions", "shapes", "ufuncs"]
