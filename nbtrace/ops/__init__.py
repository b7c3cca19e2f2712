"""The primitives, by family. Importing this package fills the table `Op.by_name`."""

from nbtrace.ops import (
    cumulative,
    effects,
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
    "cumulative",
    "effects",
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
