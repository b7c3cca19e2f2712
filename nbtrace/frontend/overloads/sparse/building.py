"""Make a sparse matrix of traced entries."""

import functools
from typing import Any

import numpy as np

from nbtrace.frontend.overloads.sparse.matrices import Sparse, as_sparse, indices, is_sparse
from nbtrace.frontend.overloads.sparse.storage import FORMATS, parts_of, rearranged, scipy_sparse
from nbtrace.frontend.tracers.constants import mapped
from nbtrace.frontend.tracers.deferred import unwrapped
from nbtrace.frontend.tracers.registry import register_name
from nbtrace.frontend.tracers.values import as_array, unlabelled
from nbtrace.ops.sparse import Pattern


def _constructed(
    name: str, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False
) -> Any:
    """From triplets, from compressed rows or columns, from diagonals, or from another matrix."""
    kind, shape = getattr(scipy_sparse(), name), indices(shape)
    if is_sparse(arg1):
        own = as_sparse(arg1)
        is_same = own.format == name[:3] and not copy
        made = (Sparse if is_same else Sparse.of_kind)(
            kind, own.pattern, own.entries if is_same else own.entries.copy()
        ).dropping(own.may_drop or own.format not in FORMATS[:3])
    elif type(arg1) is not tuple:
        made = as_sparse(arg1, kind)
    elif name.startswith(("dia", "bsr")) and not (len(arg1) == 2 and type(arg1[1]) is tuple):
        made = rearranged(
            Sparse, lambda data: kind((data, *indices(arg1[1:])), shape), as_array(arg1[0])
        )
    elif len(arg1) == 2 and all(np.ndim(x) == 0 for x in arg1[:1]):
        return kind(indices(arg1), shape, dtype)
    else:
        entries, places = as_array(arg1[0]), indices(mapped(unlabelled, arg1[1:]))
        plain = kind if len(places) == 2 else scipy_sparse().coo_array
        pattern = parts_of(plain((np.ones(len(entries)), *places), shape))[0]
        made = (Sparse if len(places) == 2 else Sparse.of_kind)(kind, pattern, entries)
    return made if dtype is None else made.astype(dtype)


for _name in (f"{format}_{family}" for format in FORMATS for family in ("array", "matrix")):
    register_name(f"scipy.sparse.{_name}")(functools.partial(_constructed, _name))


def _moved(name: str, first: Any = None, /, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """For a function that only places the numbers in its first argument."""
    function = getattr(scipy_sparse(), name)
    own = functools.partial(function, **{key: indices(x) for key, x in kwargs.items()})
    made = rearranged(Sparse, lambda x: own(x, *indices(args)), mapped(unwrapped, first))
    return made if dtype is None else made.astype(dtype)


for (
    _name
) in "diags diags_array spdiags hstack vstack bmat block_array block_diag tril triu".split():  # noqa: SIM905
    register_name(f"scipy.sparse.{_name}")(functools.partial(_moved, _name))


@register_name("scipy.sparse.kron")
def kron(A: Any, B: Any, format: Any = None) -> Any:
    sparse = scipy_sparse()
    is_array = any(isinstance(unwrapped(x), sparse.sparray) for x in (A, B))
    kind = sparse.coo_array if is_array else sparse.coo_matrix
    (a, of_a), (b, of_b) = (
        (own.pattern, own.entries) for own in (as_sparse(x, kind) for x in (A, B))
    )
    rows, columns = (
        a.rows[:, None] * b.shape[0] + b.rows,
        a.columns[:, None] * b.shape[1] + b.columns,
    )
    pattern = Pattern(np.multiply(a.shape, b.shape).tolist(), rows.ravel(), columns.ravel())
    return Sparse(kind, pattern, (of_a[:, None] * of_b).ravel()).asformat(format)
