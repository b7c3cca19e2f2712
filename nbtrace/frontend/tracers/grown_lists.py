"""A list that a compiled loop or branch has appended to, without an object for each item.

In the real list, one `Items` stands for many. The usual things that are done with such a list take
it as arrays. Anything else starts the trace again, with each item by itself.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import located
from nbtrace.core.primitive import Array
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import active_trace
from nbtrace.frontend.tracers.numbers import Number, as_dim
from nbtrace.frontend.tracers.sizes import as_size
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.unavailable import (
    Items,
    expand_lists,
    is_growing,
    is_grown,
    is_unavailable,
)
from nbtrace.frontend.tracers.values import as_array, form_of, is_numeric, lift, result_dtype, wrap
from nbtrace.ir import dims, guards
from nbtrace.ir.types import INDEX, DType
from nbtrace.ops.elementwise import add, as_dtype
from nbtrace.ops.reductions import sum_
from nbtrace.ops.sources import size_as_array

# Where items differ, the whole has the first of these that any has.
_FORMS = (Form.TENSOR, Form.ARRAY, Form.SCALAR, Form.WEAK)


class Table(NamedTuple):
    """Items that are built alike.

    Attributes:
        leaves: For each leaf of an item, its `Form` if it has a column, or else what it always is.
        columns: Arrays with a row for each item. In a table of one, that axis may be left out.
        mask: Which of the rows are items, if not all are.
    """

    structure: pytree.Structure
    leaves: Sequence[Any]
    columns: Sequence[Any]
    mask: Any = None

    @property
    def is_single(self) -> bool:
        return self.mask is not None and not np.ndim(self.mask)

    @property
    def count(self) -> Any:
        """Of the rows."""
        return self.columns[0].shape[0]

    def item(self, position: Any) -> Any:
        """A copy, since the table may be one."""
        rows = (lift(column[position]) for column in self.columns)
        leaves = [wrap(next(rows), x) if type(x) is Form else x for x in self.leaves]
        for leaf in (leaf for leaf in leaves if isinstance(leaf, ArrayTracer)):
            leaf.protected_as = "an item of a list that a compiled loop or branch has filled"
        return pytree.unflatten(self.structure, leaves)

    def as_items(self, recent: tuple[Any, ...] = ()) -> Items:
        active_trace().has_grown_lists = True
        return Items(self, recent)


def table_of_one(item: Any, is_there: Any) -> Table:
    leaves, structure = pytree.flatten(item)
    forms = [form_of(x) if is_numeric(x) else x for x in leaves]
    return Table(structure, forms, [x for x in leaves if is_numeric(x)], is_there)


def _table_of_plain(items: Sequence[Any]) -> Table:
    tables = [table_of_one(item, None) for item in items]
    rows = zip(*(table.columns for table in tables), strict=True)
    return _common(tables)._replace(columns=[as_array(list(row)) for row in rows])


def _common(tables: Sequence[Table]) -> Table:
    if not tables[0].columns or any(x.structure != tables[0].structure for x in tables):
        expand_lists()
    leaves = []
    for own in zip(*(table.leaves for table in tables), strict=True):
        if all(type(x) is Form for x in own):
            leaves.append(min(own, key=_FORMS.index))
        else:
            leaves.append(own[0] if all(x is own[0] for x in own) else expand_lists())
    return tables[0]._replace(leaves=leaves)


def _with_rows(table: Table) -> Table:
    if not table.is_single:
        return table
    columns = [as_array(column)[None] for column in table.columns]
    return table._replace(columns=columns, mask=as_array(table.mask)[None])


def _kinds(items: Sequence[Any]) -> Iterator[tuple[tuple[Form, DType], ...]]:
    """For each column, the form and the dtype that it has in each entry of the list."""
    tables = (x.table if type(x) is Items else table_of_one(x, None) for x in items)
    forms = (([x for x in own.leaves if type(x) is Form], own.columns) for own in tables)
    rows = ([*zip(own, map(result_dtype, columns), strict=True)] for own, columns in forms)
    return zip(*rows, strict=False)


def _keep_their_dtypes(kinds: Iterable[tuple[Form, DType]]) -> bool:
    """Whether one array can hold such numbers. As in a branch, Python's take the others' type."""
    whole = np.result_type(*(dtype for _, dtype in set(kinds)))
    return all(own == whole or (form is Form.WEAK and own.kind != "b") for form, own in kinds)


def joined_table(items: Sequence[Any], promotes: bool = False) -> Table:
    """Of all the items, and perhaps of rows that its mask leaves out."""
    fit_floats = all(type(x) is not int or float(x) == x for x in items)
    if not (promotes or (fit_floats and all(map(_keep_their_dtypes, _kinds(items))))):
        expand_lists()
    tables: list[Table] = []
    for is_many, group in itertools.groupby(items, lambda x: type(x) is Items):
        run = list(group)
        tables += [_with_rows(x.table) for x in run] if is_many else [_table_of_plain(run)]
    if len(tables) == 1:
        return tables[0]
    common, mask = _common(tables), None
    if any(table.mask is not None for table in tables):
        every = (np.ones_like(x.columns[0], bool, shape=x.count) for x in tables)
        masks = [own if x.mask is None else x.mask for x, own in zip(tables, every, strict=True)]
        mask = as_array(np.concatenate(masks))
    parts = zip(*(table.columns for table in tables), strict=True)
    return common._replace(columns=[as_array(np.concatenate(x)) for x in parts], mask=mask)


def table_of(items: list[Any], promotes: bool = False) -> Table:
    """Of just the items."""
    if is_growing(items):
        items[0].refuse()
    if (table := joined_table(items, promotes)).mask is None:
        return table
    return table._replace(columns=[as_array(x[table.mask]) for x in table.columns], mask=None)


def length_of(items: list[Any]) -> Any:
    """Also of a list that the loop around us appends to."""
    plain: dims.Dim = sum(not is_unavailable(x) for x in items)
    counts: list[Array] = [lift(items[0].length)] if is_growing(items) else []
    for table in (x.table for x in items if type(x) is Items):
        if table.mask is None:
            plain += as_dim(table.count)
        else:
            mask = as_dtype(lift(table.mask), INDEX)
            counts.append(mask if table.is_single else sum_(mask, axes=(0,)))
    if counts or not isinstance(plain, int):
        return Number(functools.reduce(add, counts, size_as_array(plain)))
    return plain


def recent(items: Sequence[Any], count: int) -> tuple[Any, ...]:
    """So many of the last items, or as many as are known one by one."""
    found: tuple[Any, ...] = ()
    for item in items[: -count - 1 : -1]:
        if is_unavailable(item):
            return (*item.recent, *found)[-count:]
        found = (item, *found)
    return found


def subscript(items: list[Any], key: Any) -> Any:
    if type(key) is int:
        if key < 0 and len(last := recent(items, -key)) == -key:
            return last[0]
        if 0 <= key < len(items) and not any(map(is_unavailable, items[: key + 1])):
            return items[key]
    table = table_of(items)
    if isinstance(key, slice):
        return [table._replace(columns=[x[key].copy() for x in table.columns]).as_items()]
    if np.ndim(key):
        raise TypeError(located("list indices must be integers or slices"))
    return table.item(key)


def with_arrays(x: Any, may_be_empty: bool = True) -> Any:
    """With what `np.asarray` gives in the place of each such list."""
    if not is_grown(x):
        if type(x) in (list, tuple) and active_trace().has_grown_lists:
            inner = [with_arrays(item, may_be_empty) for item in x]
            return x if all(a is b for a, b in zip(inner, x, strict=True)) else type(x)(inner)
        return x
    table = table_of(x, promotes=True)
    if len(table.columns) < len(table.leaves):
        expand_lists()
    for kinds, column in zip(_kinds(x), table.columns, strict=True):
        widest = [item for item, (_, own) in zip(x, kinds, strict=True) if own == column.dtype]
        if len(widest) < len(x):  # only items that are there decide the dtype
            guards.at_least(as_size(length_of(widest)), 1) or expand_lists()
    array = _stacked(pytree.unflatten(table.structure, table.columns))
    if not (may_be_empty and array.ndim == 1 and array.dtype == float):
        # Of an empty list, NumPy would know neither the shape nor the dtype.
        guards.at_least(as_dim(table.count), 1) or expand_lists()
    return array.copy()


def as_item(items: Any, number: Any) -> Any:
    """What is computed from a list of Python's numbers is one too."""
    is_weak = is_grown(items) and all(x is Form.WEAK for x, _ in next(_kinds(items)))
    return Number(lift(number)) if is_weak else number


def _stacked(columns: Any) -> Any:
    if isinstance(columns, list | tuple):
        return as_array(np.stack([*map(_stacked, columns)], 1))
    return columns if isinstance(columns, ArrayTracer) else expand_lists()
