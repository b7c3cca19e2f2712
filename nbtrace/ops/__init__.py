"""The primitives, by family. Importing this package fills the table `Op.by_name`."""

from nbtrace.ops import (
    cumulative,
    effects,
    elementwise,
    fused,
    indexing,
    lapack,
    linalg,
    products,
    reductions,
    shapes,
    slicing,
    sorting,
    sources,
    special,
    windows,
)

__all__ = [
    "cumulative",
    "effects",
    "elementwise",
    "fused",
    "indexing",
    "lapack",
    "linalg",
    "products",
    "reductions",
    "shapes",
    "slicing",
    "sorting",
    "sources",
    "special",
    "windows",
]
