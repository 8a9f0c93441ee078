"""Turn pairs into the named columns of a table, for every output that has columns."""

import dataclasses
from collections.abc import Sequence
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.inference import aware_instants, fields_of, transpose
from mapmill.columns.objects import Map
from mapmill.columns.pairs import Pairs
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import show
from mapmill.spec.table import OutputTable
from mapmill.spec.units import plural

# Each column is a list of values, or is encoded as `columns.values` describes.
Columns = dict[str, Column | list[Any]]


class Mismatch(BadValue):
    """A pair does not suit the job's `output_columns` or `output_schema`, in any format."""


def _fields(value: Any) -> dict[Any, Any] | None:
    if dataclasses.is_dataclass(value):
        return fields_of(value)
    return value if isinstance(value, dict) else None


def row_of(key: Any, value: Any, names: Sequence[str] = ()) -> dict[Any, Any]:
    """One pair as a row. Raises Mismatch if it does not suit the `names`.

    With names, tuples are flattened by one level, and the fields of a dict or dataclass go by
    their own names. A key or value of None takes a column only if one would be left over.
    """
    fields = _fields(value)
    if not names:
        if key is not None:
            return {"key": key, "value": value}
        return {"value": value} if fields is None else fields
    left = [] if key is None else list(key) if isinstance(key, tuple) else [key]
    rest = names[len(left) :]
    # With one name left after the key, a dict that has other fields is that column's value.
    if fields is not None and rest and (rest[1:] or not left or fields.keys() == set(rest)):
        if unknown := [name for name in fields if name not in rest]:
            raise Mismatch(
                f"the field {show(unknown[0])} is not among the columns "
                f"({', '.join(rest)}): name it, or leave it out"
            )
        return dict(zip(names, [*left, *map(fields.get, rest)], strict=True))
    right = [] if value is None else list(value) if isinstance(value, tuple) else [value]
    if key is None and len(right) < len(names):
        left = [None]
    if value is None and len(left) < len(names):
        right = [None]
    if (width := len(left) + len(right)) != len(names):
        raise Mismatch(
            f"the key and value make {plural(width, 'column')}, but the job names "
            f"{len(names)} ({', '.join(names)})"
        )
    return dict(zip(names, left + right, strict=True))


def _outline(column: Column) -> Any:
    """One key or value that stands for all the rows, with columns in place of its items.

    Raises LookupError if the rows may differ in form.
    """
    if aware_instants(column) is not None:
        return column
    if column.type == values.PICKLES or values.is_mixed(column):
        raise LookupError
    if values.is_tuples(column):
        return tuple(values.fields(column))
    if header := values.header_of(column):
        return dict(zip(header.names, values.fields(column.field(0)), strict=True))
    return None if column.type == arrays.NONE else column


def record_fields(column: Column | list[Any]) -> tuple[Column | list[Any], Columns, Column | None]:
    """The column, its fields if it holds only dicts, dataclasses and None, and which rows are None.

    The column is given back decoded if that had to be done to find out.
    """
    if not isinstance(column, list):
        if named := values.dict_fields(column):
            return column, dict(named), None
        if not (
            column.type == values.PICKLES or values.is_mixed(column) or values.header_of(column)
        ):
            return column, {}, None
        column = values.decode(column)
    samples = dict(zip(map(type, column), column, strict=True))
    if Map in samples or any(s is not None and _fields(s) is None for s in samples.values()):
        return column, {}, None
    missing = arrays.from_numpy(np.array([item is None for item in column], bool))
    rows = column if samples.keys() <= {dict, NoneType} else list(map(_fields, column))
    return column, dict(transpose(rows)), missing


def _named(pairs: Pairs, names: Sequence[str]) -> Columns:
    try:
        key, value = _outline(pairs.keys), _outline(pairs.values)
    except LookupError:
        pairs_read = zip(values.decode(pairs.keys), values.decode(pairs.values), strict=True)
        rows = [row_of(key, value, names) for key, value in pairs_read]
        return {name: [row[name] for row in rows] for name in names}
    return {
        name: pa.nulls(len(pairs)) if item is None else pairs.values if item is value else item
        for name, item in row_of(key, value, names).items()
    }


def named_columns(pairs: Pairs, table: OutputTable, null_keys: bool = False) -> Columns:
    """The columns that these pairs have in the output. Raises Mismatch if a pair does not suit.

    With `null_keys`, None is a key like any other, and does not mark a bare record.
    """
    if table.columns:
        return _named(pairs, table.columns)
    kind = pairs.keys.type
    may_be_none = kind in (arrays.NONE, values.PICKLES) or values.is_mixed(pairs.keys)
    if null_keys or not may_be_none or aware_instants(pairs.keys) is not None:
        return {"key": pairs.keys, "value": pairs.values}
    if kind == arrays.NONE and (named := values.dict_fields(pairs.values)):
        return dict(named)
    rows = list(map(row_of, values.decode(pairs.keys), values.decode(pairs.values)))
    return dict(transpose(rows))
