"""The primitives, by family. Importing this package fills the table `Op.by_name`."""

from nbtrace.ops import (
    checks,
    cumulative,
    elementwise,
    fused,
    indexing,
    products,
    reductions,
    shapes,
    slicing,
    sources,
    windows,
)

__all__ = [
    "checks",
    "cumulative",
    "elementwise",
    "fused",
    "indexing",
    "products",
    "reductions",
    "shapes",
    "slicing",
    "sources",
    "windows",
]
